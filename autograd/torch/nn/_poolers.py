"""The multi-scale pooler. Importing this imports torchvision, if it is there."""

import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.fx
from torch import Tensor

from tricaffe.ops import checks
from tricaffe.ops.roi_align import spec as roi_spec

from .._functions import Size, checked_memory_format
from ._pyramid import pool_named_maps, read_scales
from ._script import Boxes, Maps, Pooler, Shapes, as_list

try:
    from torchvision.ops import MultiScaleRoIAlign as TorchvisionMultiScale
except (ImportError, RuntimeError):  # the latter from a torchvision built for another torch
    TorchvisionMultiScale = torch.nn.Module

torch.fx.wrap("pool_named_maps")
torch.fx.wrap("read_scales")


class MultiScaleRoIAlign(Pooler, TorchvisionMultiScale):
    """A drop-in for `torchvision.ops.MultiScaleRoIAlign`, with the keyword options of `multiscale_roi_align`.

    Without `scales`, it reads them from each call's sizes. With `keep_scales` it keeps the coarsest reading so far.

    It derives from torchvision's class only to pass the type check in that library's model constructors.
    """

    __repr__ = torch.nn.Module.__repr__

    _seen: dict[str, float]  # by the map's name, the scale that it was last pooled at
    if TYPE_CHECKING:  # hidden from TorchScript
        featmap_names: list[str]
        output_size: tuple[int, int]
        sampling_ratio: int
        canonical_scale: float
        canonical_level: int
        scales: tuple[float, ...] | None
        keep_scales: bool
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
        keep_scales: bool = False,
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
            keep_scales=checks.flag("keep_scales", keep_scales),
            aligned=aligned,
            interpolation=interpolation,
            pad_ratio=pad_ratio,
            reduction=reduction,
            box_grad=box_grad,
            memory_format=checked_memory_format(memory_format),
        )
        self._seen, self._warned = {}, False

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "keep_scales" not in state:  # pickled before that option came
            state = state | {"keep_scales": False, "_seen": {}, "_warned": False}
            state["_options"] = (*state["_options"], "keep_scales")
        super().__setstate__(state)

    def forward(self, x: Maps, boxes: Boxes, image_shapes: Shapes) -> Tensor:
        """`x` holds the maps, finest first. `image_shapes` are the images' (height, width) before padding."""
        if not torch.jit.is_scripting():
            return self._eager(x, boxes, image_shapes)
        parts, listed = as_list(boxes)
        names, maps = list(x.keys()), list(x.values())
        if self.scales is None:
            sides: list[int] = []
            for height, width in image_shapes:
                sides += [height, width]
            scales = self._settle(x, torch.ops.tricaffe.scripted_read_scales(names, maps, sides, self.featmap_names))
        else:
            scales = list(self.scales)
        return torch.ops.tricaffe.scripted_multiscale_roi_align(
            names,
            maps,
            parts,
            listed,
            featmap_names=self.featmap_names,
            scales=scales,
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
        options = self._keywords()
        del options["keep_scales"]
        if self.scales is None:
            options["scales"] = self._infer(x, image_shapes)
        return pool_named_maps(x, boxes, **options)

    def _infer(self, x: Maps, image_shapes: Shapes) -> list[float]:
        symbolic = any(isinstance(y, torch.fx.Proxy) for y in (x.values() if isinstance(x, Mapping) else [x]))
        if not (symbolic or torch.compiler.is_compiling() or torch.jit.is_tracing()):
            return self._settle(x, read_scales(x, image_shapes, self.featmap_names, {}))
        # torch.compile guards on the state that it reads. So a trace reads it only if it is kept, and never changes it
        # but to fill it.
        scales = read_scales(x, image_shapes, self.featmap_names, self._seen if self.keep_scales else {})
        if self.keep_scales and not symbolic:
            for name, scale in zip(self._names(x), scales, strict=True):
                if name not in self._seen:
                    self._seen[name] = scale
        return scales

    def _names(self, x: Maps) -> list[str]:
        names: list[str] = []
        for name in x.keys():  # noqa: SIM118 (TorchScript)
            if name in self.featmap_names:
                names.append(name)
        return names

    def _settle(self, x: Maps, reading: list[float]) -> list[float]:
        """The scales to pool at, given this call's reading."""
        names = self._names(x)
        before = [self._seen.get(name, reading[i]) for i, name in enumerate(names)]
        scales = [min(before[i], scale) for i, scale in enumerate(reading)] if self.keep_scales else reading
        for i, name in enumerate(names):
            self._seen[name] = scales[i]
        if scales != before and not self._warned:
            self._warned = True
            warnings.warn(
                f"MultiScaleRoIAlign pooled at scales {before}, but this call's sizes give {scales}. Padding makes a "
                "map look finer than it is: pass scales" + ("" if self.keep_scales else ", or keep_scales=True"),
                stacklevel=2,
            )
        return scales
