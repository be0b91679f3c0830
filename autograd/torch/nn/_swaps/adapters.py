"""Other libraries' poolers: how to read each one's options, and how to build it again. Only torchvision is imported."""

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.nn import Module

from tricaffe.ops.roi_align.spec import MOST_MAPS

from .._base import Layer
from .._pooling.extractors import Detectron2Pooler, MMDetExtractor, RoIAlignRotatedDegrees
from .._pooling.multiscale import MultiScaleRoIAlign
from .._pooling.planes import RoIAlign, RoIAlignRotated


class Adapter(NamedTuple):
    path: str  # of their class. Pickled models hold it.
    ours: type[Layer]
    read: Callable[[Any], dict[str, Any]]  # our options, from their pooler
    build: Callable[..., Module]  # their pooler, from their class, our pooler and `extras`
    extras: tuple[str, ...] = ()  # their options that ours lacks
    layers: str = ""  # an extractor's attribute that lists a layer per map
    layer_kinds: tuple["Adapter", ...] = ()  # what those may be

    def their_class(self) -> Any:
        """None unless that library is loaded. A model cannot hold a pooler of one that is not."""
        library, _, name = self.path.rpartition(".")
        return getattr(sys.modules.get(library), name, None)

    def takes(self, module: Module) -> bool:
        return type(module) is self.their_class() and not self.objection(module)

    def objection(self, module: Module) -> str:
        """Why one launch cannot do for all the layers of an extractor, or ""."""
        if not self.layers:
            return ""
        layers = getattr(module, self.layers)
        if not 1 <= len(layers) <= MOST_MAPS:
            return f"it has {len(layers)} levels, and tricaffe takes 1 to {MOST_MAPS}"
        kind = next((kind for kind in self.layer_kinds if all(map(kind.takes, layers))), None)
        if kind is None:
            names = " and ".join(sorted({type(layer).__name__ for layer in layers}))
            return f"its layers are {names}, and not all {' or all '.join(kind.path for kind in self.layer_kinds)}"
        first, *others = (kind.read(layer) | {"spatial_scale": None} for layer in layers)
        return "" if all(options == first for options in others) else "its layers differ in more than their scale"


def attributes(pooler: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(pooler, name) for name in names}


def _alike(path: str, ours: type[Layer], *names: str) -> Adapter:
    """For a pooler whose options have our names."""
    return Adapter(
        path, ours, lambda theirs: attributes(theirs, *names), lambda kind, ours: kind(**attributes(ours, *names))
    )


_SAMPLING = ("output_size", "spatial_scale", "sampling_ratio")
_MULTISCALE = ("featmap_names", "output_size", "sampling_ratio", "canonical_scale", "canonical_level")
_DETECTRON2 = ("output_size", "min_level", "max_level", "canonical_box_size", "canonical_level")
_MMDET = ("out_channels", "featmap_strides", "finest_scale")


def _torchvision_multiscale(kind: Any, ours: MultiScaleRoIAlign) -> Module:
    """It takes no scales, but keeps those that it infers, which are powers of two, beside a mapper of their levels."""
    from torchvision.ops.poolers import LevelMapper

    theirs = kind(**attributes(ours, *_MULTISCALE))
    scales = ours.scales or sorted(ours._kept_scales().values(), reverse=True)
    if scales and all(math.log2(scale).is_integer() for scale in scales):
        finest, coarsest = (-int(math.log2(scales[i])) for i in (0, -1))
        theirs.scales = list(scales)
        theirs.map_levels = LevelMapper(finest, coarsest, ours.canonical_scale, ours.canonical_level)
    return theirs


def _read_mmcv(theirs: Any) -> dict[str, Any]:
    """With `use_torchvision`, it ignores `pool_mode`."""
    mean = theirs.use_torchvision or theirs.pool_mode == "avg"
    return attributes(theirs, *_SAMPLING, "aligned") | {"reduction": "mean" if mean else theirs.pool_mode}


def _mmcv(kind: Any, ours: RoIAlign, pool_mode: str, use_torchvision: bool) -> Module:
    if not use_torchvision:
        pool_mode = "max" if ours.reduction == "max" else "avg"
    return kind(**attributes(ours, *_SAMPLING, "aligned"), pool_mode=pool_mode, use_torchvision=use_torchvision)


# The layers that these two give an extractor are placeholders: it gets its own back.
def _detectron2_pooler(kind: Any, ours: Detectron2Pooler) -> Module:
    scales = [2.0**-level for level in range(ours.min_level, ours.max_level + 1)]
    return kind(ours.output_size, scales, 0, "ROIAlign", **attributes(ours, "canonical_box_size", "canonical_level"))


def _mmdet_extractor(kind: Any, ours: MMDetExtractor, init_cfg: Any) -> Module:
    return kind({"type": "RoIAlign", "output_size": 1}, **attributes(ours, *_MMDET), init_cfg=init_cfg)


def _mmdet(path: str, layer_kind: Adapter) -> Adapter:
    return Adapter(
        path,
        MMDetExtractor,
        lambda theirs: attributes(theirs, *_MMDET),
        _mmdet_extractor,
        extras=("init_cfg",),
        layers="roi_layers",
        layer_kinds=(layer_kind,),
    )


_MMCV = Adapter("mmcv.ops.RoIAlign", RoIAlign, _read_mmcv, _mmcv, extras=("pool_mode", "use_torchvision"))
_MMCV_ROTATED = _alike("mmcv.ops.RoIAlignRotated", RoIAlignRotated, *_SAMPLING, "aligned", "clockwise")
_DETECTRON2_LAYERS = (
    _alike("detectron2.layers.ROIAlign", RoIAlign, *_SAMPLING, "aligned"),
    _alike("detectron2.layers.ROIAlignRotated", RoIAlignRotatedDegrees, *_SAMPLING),
)

ADAPTERS = (
    _alike("torchvision.ops.RoIAlign", RoIAlign, *_SAMPLING, "aligned"),
    Adapter(
        "torchvision.ops.MultiScaleRoIAlign",
        MultiScaleRoIAlign,
        lambda theirs: attributes(theirs, *_MULTISCALE, "scales"),
        _torchvision_multiscale,
    ),
    _MMCV,
    _MMCV_ROTATED,
    *_DETECTRON2_LAYERS,
    Adapter(
        "detectron2.modeling.poolers.ROIPooler",
        Detectron2Pooler,
        lambda theirs: attributes(theirs, *_DETECTRON2),
        _detectron2_pooler,
        layers="level_poolers",
        layer_kinds=_DETECTRON2_LAYERS,
    ),
    _mmdet("mmdet.models.roi_heads.roi_extractors.SingleRoIExtractor", _MMCV),
    _mmdet("mmrotate.models.roi_heads.roi_extractors.RotatedSingleRoIExtractor", _MMCV_ROTATED),
)
"""A pooler of ours with no record of its origin goes back to the first one here that it stands in for."""
