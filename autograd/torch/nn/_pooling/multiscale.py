"""The multi-scale pooler. Importing this imports torchvision, if it is there."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.fx
from torch import Tensor

from tricaffe.ops import checks
from tricaffe.ops.boxes.options import Interpolation, Reduction
from tricaffe.ops.roi_align import spec as roi_spec

from ..._framework import XP
from ..._functions import Size, checked_memory_format
from ..._private import is_exporting
from . import reading
from .pyramid import named, pool_maps, pool_named_maps, read_scales, revised, sizes
from .script import Boxes, Maps, Pooler, Shapes, as_list

try:
    from torchvision.ops import MultiScaleRoIAlign as TorchvisionMultiScale
except (ImportError, RuntimeError):  # the latter from a torchvision built for another torch
    TorchvisionMultiScale = torch.nn.Module

torch.fx.wrap("pool_named_maps")
torch.fx.wrap("read_scales")


@torch.compiler.assume_constant_result  # so torch.compile calls it as it traces the call that warns
def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


class MultiScaleRoIAlign(Pooler, TorchvisionMultiScale):
    """Pools boxes from a feature pyramid. It is a drop-in for `torchvision.ops.MultiScaleRoIAlign`.

    Without `scales`, it reads them from the sizes of the maps and images, and warns if that reading is doubtful or
    changes. It derives from torchvision's class only to pass the type check in that library's model constructors.

    The function [`multiscale_roi_align`][tricaffe.torch.multiscale_roi_align] describes the options in full.

    Args:
        featmap_names: The keys of the maps to pool from.
        output_size: The number of bins, as one integer or `(height, width)`.
        sampling_ratio: Samples per bin along each axis, or 0 or less for adaptive sampling.
        canonical_scale: The side, in image pixels, of the smallest square box that belongs to `canonical_level`.
        canonical_level: The level of such a box.
        scales: For each of those maps, its pixels per image pixel. With `None`, a scale is the map's size over the
            largest image's, rounded to a power of two.
        keep_scales: Whether to keep the coarsest reading of the scales so far, since padding makes a map look finer
            than it is. With `False`, each call is read alone.
        aligned: Whether to move the scaled box back by half a pixel.
        interpolation: `"bilinear"` or `"bicubic"`.
        pad_ratio: The share of the box's width or height that is first added on each side.
        reduction: Whether a bin is the `"mean"` or the `"max"` of its samples.
        box_grad: Whether the boxes' coordinates get a gradient.
        memory_format: The result's order in memory: `torch.contiguous_format` or `torch.channels_last`.

    Examples:
        >>> pooler = tc.nn.MultiScaleRoIAlign(["fine", "coarse"], output_size=7)
        >>> maps = {"fine": torch.randn(1, 3, 16, 16), "coarse": torch.randn(1, 3, 8, 8)}
        >>> pooler(maps, [torch.tensor([[8.0, 8, 96, 64]])], [(128, 128)]).shape
        torch.Size([1, 3, 7, 7])
    """

    __repr__ = torch.nn.Module.__repr__

    _readings: dict[str, tuple[int, bool]]  # by the map's name, the one that it was last pooled at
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
        keep_scales: bool = True,
        aligned: bool = False,
        interpolation: Interpolation = "bilinear",
        pad_ratio: float = 0.0,
        reduction: Reduction = "mean",
        box_grad: bool = False,
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> None:
        super().__init__(
            featmap_names=featmap_names,
            output_size=output_size,
            sampling_ratio=sampling_ratio,
            canonical_scale=canonical_scale,
            canonical_level=canonical_level,
            scales=scales,
            keep_scales=keep_scales,
            aligned=aligned,
            interpolation=interpolation,
            pad_ratio=pad_ratio,
            reduction=reduction,
            box_grad=box_grad,
            memory_format=memory_format,
        )

    def _checked(self, **options: Any) -> dict[str, Any] | None:
        names, scales = options["featmap_names"], options["scales"]
        if not isinstance(names, (list, tuple)):
            raise TypeError(f"featmap_names must be a list of names, got {names!r}")
        checks.flag("keep_scales", options["keep_scales"])
        checked_memory_format(options["memory_format"])
        sampling = [
            options[x] for x in ("sampling_ratio", "aligned", "interpolation", "pad_ratio", "reduction", "box_grad")
        ]
        pooling = roi_spec.over_pyramid(
            roi_spec.box_options(XP, options["output_size"], 1.0, *sampling),
            () if scales is None else scales,
            options["canonical_scale"],
            options["canonical_level"],
        )
        size = pooling.height, pooling.width
        return {"featmap_names": list(names), "output_size": size, "scales": None if scales is None else pooling.scales}

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "scales":
            self._readings, self._warned = {}, False

    def extra_repr(self) -> str:
        kept = self._kept_scales() if self.scales is None else {}
        return super().extra_repr() + (f", kept={kept}" if kept else "")

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "keep_scales" not in state:  # format 1
            state = state | {"keep_scales": True, "_options": (*state["_options"], "keep_scales"), "_warned": False}
        if "_readings" not in state:  # format 2 kept bare scales
            state = dict(state)
            state["_readings"] = {name: (-round(math.log2(x)), True) for name, x in state.pop("_seen", {}).items()}
        super().__setstate__(state)

    def forward(self, x: Maps, boxes: Boxes, image_shapes: Shapes) -> Tensor:
        """Pool each box from the map that suits its size.

        Args:
            x: A dict from names to maps of shape `[N, C, H, W]`, finest first.
            boxes: A tensor of shape `[K, 5]` whose columns are the image's index, x1, y1, x2 and y2, in image pixels.
                Without the index, they may be a list with one `[L, 4]` tensor per image, or a batch of shape
                `[N, L, 4]`.
            image_shapes: Each image's `(height, width)` in pixels, before padding. They serve only to read the scales.

        Returns:
            The pooled boxes, of shape `[K, C, height, width]` and of the features' type. A batch gives `N, L` in place
            of `K`.
        """
        if not torch.jit.is_scripting():
            return self._eager(x, boxes, image_shapes)
        parts, listed = as_list(boxes)
        names, maps = list(x.keys()), list(x.values())
        readings, warning = self._readings, ""
        if self.scales is None:
            sides: list[int] = []
            for height, width in image_shapes:
                sides += [height, width]
            scales, readings, warning = torch.ops.tricaffe.scripted_revise_scales(
                names, maps, sides, self.featmap_names, self._readings, self.keep_scales
            )
        else:
            scales = list(self.scales)
        pooled = torch.ops.tricaffe.scripted_multiscale_roi_align(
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
        self._remember(readings, warning)
        return pooled

    def _eager(self, x: Maps, boxes: Boxes, image_shapes: Shapes) -> Tensor:
        options = self._keywords()
        del options["keep_scales"]
        if self.scales is not None:
            return pool_named_maps(x, boxes, **options)
        symbolic = any(isinstance(y, torch.fx.Proxy) for y in (x.values() if isinstance(x, Mapping) else [x]))
        if symbolic or is_exporting() or torch.jit.is_tracing():  # such a graph has no state
            options["scales"] = read_scales(x, image_shapes, self.featmap_names, self._kept_scales())
            return pool_named_maps(x, boxes, **options)
        maps = named(x, options.pop("featmap_names"))
        options["scales"], readings, warning = revised(*sizes(maps, image_shapes), self._readings, self.keep_scales)
        pooled = pool_maps(maps, boxes, options)
        self._remember(readings, warning)  # only now, so that a call that raises changes nothing
        return pooled

    def _kept_scales(self) -> dict[str, float]:
        return reading.scales(self._readings) if self.keep_scales else {}

    def _remember(self, readings: dict[str, tuple[int, bool]], warning: str) -> None:
        if warning != "" and (self.keep_scales or not self._warned):  # without kept scales, nothing is revised
            self._warned = True
            _warn(warning)
        self._readings.update(readings)
