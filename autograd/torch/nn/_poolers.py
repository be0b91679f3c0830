"""The multi-scale pooler. Importing this imports torchvision, if it is there."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import torch.fx
from torch import Tensor

from tricaffe.ops.roi_align import spec as roi_spec

from .._functions import Size, checked_memory_format
from ._pyramid import pool_named_maps
from ._script import Boxes, Maps, Pooler, Shapes, as_list

try:
    from torchvision.ops import MultiScaleRoIAlign as TorchvisionMultiScale
except (ImportError, RuntimeError):  # the latter from a torchvision built for another torch
    TorchvisionMultiScale = torch.nn.Module

torch.fx.wrap("pool_named_maps")


class MultiScaleRoIAlign(Pooler, TorchvisionMultiScale):
    """A drop-in for `torchvision.ops.MultiScaleRoIAlign`, with the keyword options of `multiscale_roi_align`.

    It derives from torchvision's class only to pass the type check in that library's model constructors.
    """

    __repr__ = torch.nn.Module.__repr__

    if TYPE_CHECKING:  # hidden from TorchScript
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

    def forward(self, x: Maps, boxes: Boxes, image_shapes: Shapes) -> Tensor:
        """`x` holds the maps, finest first. `image_shapes` are the images' (height, width) before padding."""
        if not torch.jit.is_scripting():
            return self._eager(x, boxes, image_shapes)
        parts, listed = as_list(boxes)
        sides: list[int] = []
        for height, width in image_shapes:
            sides += [height, width]
        return torch.ops.tricaffe.scripted_multiscale_roi_align(
            list(x.keys()),
            list(x.values()),
            parts,
            listed,
            sides,
            featmap_names=self.featmap_names,
            scales=self.scales,
            canonical_scale=float(self.canonical_scale),
            canonical_level=float(self.canonical_level),
            output_size=self.output_size,
            sampling_ratio=self.sampling_ratio,
            aligned=self.aligned,
            interpolation=self.interpolation,
            pad_ratio=float(self.pad_ratio),
            reduction=self.reduction,
            box_grad=self.box_grad,
            channels_last=self._channels_last,
        )

    def _eager(self, x: Maps, boxes: Boxes, image_shapes: Shapes) -> Tensor:
        return pool_named_maps(x, boxes, image_shapes, **self._keywords())
