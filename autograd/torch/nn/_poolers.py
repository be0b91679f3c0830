"""The multi-scale pooler, and the swap for torchvision's models. Importing this imports torchvision, if it is there."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from tricaffe.ops import checks
from tricaffe.ops.roi_align import spec as roi_spec

from .._framework import XP
from .._functions import Boxes, Size, checked_memory_format, multiscale_roi_align
from ._base import Layer
from ._layers import RoIAlign

try:
    from torchvision.ops import MultiScaleRoIAlign as TorchvisionMultiScale
    from torchvision.ops import RoIAlign as TorchvisionRoIAlign
except (ImportError, RuntimeError):  # the latter from a torchvision built for another torch
    TorchvisionMultiScale, TorchvisionRoIAlign = torch.nn.Module, None

Model = TypeVar("Model", bound=torch.nn.Module)


class MultiScaleRoIAlign(Layer, TorchvisionMultiScale):
    """A drop-in for `torchvision.ops.MultiScaleRoIAlign`, with the keyword options of `multiscale_roi_align`.

    It derives from torchvision's class only to pass the type check in that library's model constructors.
    """

    __repr__ = torch.nn.Module.__repr__

    featmap_names: list[str]
    output_size: tuple[int, int]
    sampling_ratio: int
    canonical_scale: float
    canonical_level: int
    scales: tuple[float, ...] | None
    aligned: bool
    interpolation: str
    pad_ratio: float
    reduction: str
    box_grad: bool
    memory_format: torch.memory_format

    def __init__(
        self,
        featmap_names: Sequence[str],
        output_size: Size,
        sampling_ratio: int = 2,
        *,
        canonical_scale: float = 224,
        canonical_level: int = 4,
        scales: Sequence[float] | None = None,
        aligned: bool = False,
        interpolation: str = "bilinear",
        pad_ratio: float = 0.0,
        reduction: str = "mean",
        box_grad: bool = False,
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> None:
        if not isinstance(featmap_names, (list, tuple)):
            raise TypeError(f"featmap_names must be a list of names, got {featmap_names!r}")
        options = roi_spec.box_options(
            output_size, 1.0, sampling_ratio, aligned, interpolation, pad_ratio, reduction, box_grad
        )
        options = roi_spec.over_pyramid(options, () if scales is None else scales, canonical_scale, canonical_level)
        super().__init__(
            featmap_names=list(featmap_names),
            output_size=(options.height, options.width),
            sampling_ratio=sampling_ratio,
            canonical_scale=canonical_scale,
            canonical_level=canonical_level,
            scales=None if scales is None else options.scales,
            aligned=aligned,
            interpolation=interpolation,
            pad_ratio=pad_ratio,
            reduction=reduction,
            box_grad=box_grad,
            memory_format=checked_memory_format(memory_format),
        )

    def forward(self, x: Mapping[str, Tensor], boxes: Boxes, image_shapes: Sequence[Sequence[int]]) -> Tensor:
        """`x` holds the maps, finest first. `image_shapes` are the images' (height, width) before padding."""
        if not isinstance(x, Mapping):
            raise TypeError(f"x must be a dict from names to maps, got {type(x).__name__}")
        maps = [checks.array(XP, "each map in x", value) for name, value in x.items() if name in self.featmap_names]
        if not maps:
            raise ValueError(f"x must hold a map named in featmap_names, {self.featmap_names}, got {list(x)}")
        dtype = maps[0].dtype  # autocast may leave the levels in different types; torchvision returns the first's
        return multiscale_roi_align(
            [value if value.dtype == dtype else value.to(dtype) for value in maps],
            boxes,
            self.output_size,
            _scales(maps, image_shapes) if self.scales is None else self.scales,
            self.sampling_ratio,
            self.aligned,
            canonical_scale=self.canonical_scale,
            canonical_level=self.canonical_level,
            interpolation=self.interpolation,
            pad_ratio=self.pad_ratio,
            reduction=self.reduction,
            box_grad=self.box_grad,
            memory_format=self.memory_format,
        )


def _is_size(shape: Any) -> bool:
    return not checks.is_real(shape) and len(shape) == 2 and shape[0] >= 1 and shape[1] >= 1


def _scales(maps: Sequence[Tensor], image_shapes: Sequence[Sequence[int]]) -> list[float]:
    """Each map's size over the largest image's, to the nearest power of two."""
    if len(image_shapes) == 0 or not all(map(_is_size, image_shapes)):
        raise ValueError(f"image_shapes must list a positive (height, width) per image, got {image_shapes}")
    height, width = max([shape[0] for shape in image_shapes]), max([shape[1] for shape in image_shapes])
    for x in maps:
        if x.ndim != 4 or x.shape[2] < 1 or x.shape[3] < 1:
            raise ValueError(f"each map in x must have shape [N, C, H, W], with some pixels, got {list(x.shape)}")
    # Padding makes a map look finer than it is, most of all along a short side, so trust the coarser reading.
    return [2.0 ** -max(_halvings(height, x.shape[2]), _halvings(width, x.shape[3])) for x in maps]


def _halvings(image: int, side: int) -> int:
    """round(log2(image / side)), by comparisons alone: torch.compile then guards on a range of sizes, not on one."""
    upper, lower, count = 2 * image * image, side * side, 0
    while upper < lower:
        upper, count = 4 * upper, count - 1
    while upper >= 4 * lower:
        lower, count = 4 * lower, count + 1
    return count


def replace_poolers(model: Model, **options: Any) -> Model:
    """Swap every torchvision `RoIAlign` and `MultiScaleRoIAlign` inside `model` for ours, in place, and return it.

    `options`, such as `memory_format`, go to each new pooler. Subclasses are left alone: they may compute otherwise.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    kinds = (TorchvisionRoIAlign, TorchvisionMultiScale) if TorchvisionRoIAlign else ()
    found = {path: old for path, old in model.named_modules(remove_duplicate=False) if path and type(old) in kinds}
    swapped_before = any(isinstance(module, (RoIAlign, MultiScaleRoIAlign)) for module in model.modules())
    if not found and (options or not swapped_before):
        raise ValueError(
            f"model must contain a torchvision RoIAlign or MultiScaleRoIAlign as a submodule, "
            f"got a {type(model).__name__} with none"
        )
    # All are built first, so that a bad option changes nothing and a shared pooler stays shared.
    new = {old: _stand_in(old, options).train(old.training) for old in found.values()}
    for path, old in found.items():
        model.set_submodule(path, new[old])
    return model


def _stand_in(old: Any, options: dict[str, Any]) -> torch.nn.Module:
    kind: type[torch.nn.Module]
    if type(old) is TorchvisionRoIAlign:
        kind, names = RoIAlign, ["spatial_scale", "aligned"]
    else:
        kind, names = MultiScaleRoIAlign, ["featmap_names", "canonical_scale", "canonical_level", "scales"]
    return kind(**{name: getattr(old, name) for name in ["output_size", "sampling_ratio", *names]} | options)
