"""Stand-ins for the poolers of detectron2, mmdetection and mmrotate. Only `replace_poolers` builds them.

Each extractor holds one of our layers per map, under the original's name for that list. It never calls them: it takes
their scales and the first one's other options, and pools all maps in one launch.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tricaffe.ops import checks

from ..._framework import XP
from ..._functions import Boxes, multiscale_roi_align, multiscale_roi_align_rotated
from .._base import Layer
from .planes import RoIAlignRotated
from .pyramid import in_one_type


class RoIAlignRotatedDegrees(RoIAlignRotated):
    """What `replace_poolers` puts in place of detectron2's `ROIAlignRotated`.

    It has the options of `RoIAlignRotated`, but its boxes' angles are in degrees.
    """

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        """Pool each box, as `RoIAlignRotated` does.

        Args:
            input: The feature map, of shape `[N, C, H, W]`.
            rois: A tensor of shape `[K, 6]`, as for `RoIAlignRotated`, but with the angle in degrees.

        Returns:
            The pooled boxes, of shape `[K, C, height, width]` and of the features' type.
        """
        return super().forward(input, _in_radians(_rois(rois, 6), checks.array(XP, "input", input)))


class Extractor(Layer):
    """Picks each box's map in the original's own floating-point steps, so that they agree on the boundaries too."""

    def _checked(self, **options: Any) -> dict[str, Any] | None:
        for name in options.keys() & {"min_level", "max_level", "canonical_level", "out_channels"}:
            checks.real(name, options[name])
        for name in options.keys() & {"canonical_box_size", "finest_scale"}:
            if checks.real(name, options[name]) <= 0:
                raise ValueError(f"{name} must be above 0, got {options[name]}")
        return None


class Detectron2Pooler(Extractor):
    """What `replace_poolers` puts in place of detectron2's `ROIPooler`.

    Attributes:
        level_poolers: One pooler per map, which holds that map's scale. They are read, but never called.
        output_size: The number of bins, as `(height, width)`.
        min_level: The finest map's level, `−log2(scale)`.
        max_level: The coarsest map's level.
        canonical_box_size: The side, in image pixels, of the smallest square box that belongs to `canonical_level`.
        canonical_level: The level of such a box.
    """

    level_poolers: Any
    output_size: tuple[int, int]
    min_level: int
    max_level: int
    canonical_box_size: float
    canonical_level: int

    def forward(self, x: Sequence[Tensor], box_lists: Sequence[Any]) -> Tensor:
        """Pool each box from the map that detectron2 would choose for it.

        Args:
            x: One map of shape `[N, C, H, W]` per level, finest first.
            box_lists: A `Boxes` or `RotatedBoxes` for each image, in image pixels and degrees.

        Returns:
            The pooled boxes, of shape `[K, C, height, width]` and of the features' type.
        """
        maps = _maps("x", x, len(self.level_poolers), len(self.level_poolers))
        rotated = isinstance(self.level_poolers[0], RoIAlignRotated)
        rois = _joined(box_lists, maps[0], 5 if rotated else 4)
        size = _size(rois, rotated)
        level = (size / self.canonical_box_size + 1e-8).log2() + self.canonical_level
        index = level.floor() - self.min_level
        return _pool(self.level_poolers, maps, _in_radians(rois, maps[0]) if rotated else rois, index)


class MMDetExtractor(Extractor):
    """What `replace_poolers` puts in place of `SingleRoIExtractor` and `RotatedSingleRoIExtractor`.

    Those are the extractors of mmdetection and mmrotate.

    Attributes:
        roi_layers: One pooler per map, which holds that map's scale. They are read, but never called.
        out_channels: The maps' channel count, kept for the model to read.
        featmap_strides: Each map's stride, in image pixels.
        finest_scale: A box goes to map `floor(log2(sqrt(area) / finest_scale))`, or the nearest that exists. It is in
            image pixels.
    """

    roi_layers: Any
    out_channels: int
    featmap_strides: Sequence[int]
    finest_scale: float

    @property
    def num_inputs(self) -> int:
        return len(self.featmap_strides)

    def forward(self, feats: Sequence[Tensor], rois: Tensor, roi_scale_factor: Any = None) -> Tensor:
        """Pool each box from the map that mmdetection or mmrotate would choose for it.

        Args:
            feats: Maps of shape `[N, C, H, W]`, finest first, and at most one per layer.
            rois: A tensor of shape `[K, 5]` as for `RoIAlign`, or `[K, 6]` as for `RoIAlignRotated`.
            roi_scale_factor: A factor on each box's sides, applied once its map is chosen. It is ignored if there is
                only one map. Rotated boxes also take a pair, for the height and the width.

        Returns:
            The pooled boxes, of shape `[K, C, height, width]` and of the features' type.
        """
        maps = _maps("feats", feats, 1, len(self.roi_layers))
        rotated = isinstance(self.roi_layers[0], RoIAlignRotated)
        rois = _at_least(_rois(rois, 6 if rotated else 5), maps[0])
        # The original works in the maps' type. We follow it down to float32, but in float16 areas overflow.
        size = _size(rois.to(torch.promote_types(maps[0].dtype, torch.float32)), rotated)
        index = (size / self.finest_scale + 1e-6).log2().floor()
        if roi_scale_factor is not None and len(maps) > 1:
            rois = _grown_rotated(rois, roi_scale_factor) if rotated else _grown(rois, roi_scale_factor)
        return _pool(self.roi_layers, maps, rois, index)


def _maps(name: str, maps: Sequence[Tensor], least: int, most: int) -> list[Tensor]:
    if not isinstance(maps, (list, tuple)):
        raise TypeError(f"{name} must be a list of maps, got {type(maps).__name__}")
    checks.within(f"the number of maps in {name}", len(maps), least, most)
    return in_one_type([checks.array(XP, f"each map in {name}", x) for x in maps])


def _rois(rois: Any, columns: int, name: str = "rois") -> Tensor:
    if checks.array(XP, name, rois).ndim != 2 or rois.shape[1] != columns:
        raise ValueError(f"{name} must have shape [K, {columns}], got {list(rois.shape)}")
    return rois.to(torch.promote_types(rois.dtype, torch.float32))


def _joined(box_lists: Sequence[Any], x: Tensor, columns: int) -> Tensor:
    if not isinstance(box_lists, (list, tuple)) or not all(hasattr(boxes, "tensor") for boxes in box_lists):
        raise TypeError(f"box_lists must be a list of Boxes or RotatedBoxes, got {box_lists!r}")
    if len(box_lists) != x.shape[0]:
        raise ValueError(f"box_lists must have an item for each of the {x.shape[0]} images, got {len(box_lists)}")
    parts = [_rois(boxes.tensor, columns, "each item of box_lists") for boxes in box_lists]
    return XP.with_image_numbers(parts) if parts else x.new_zeros((0, 1 + columns))


def _at_least(rois: Tensor, x: Tensor) -> Tensor:
    return rois.to(torch.promote_types(rois.dtype, x.dtype))


def _in_radians(rois: Tensor, x: Tensor) -> Tensor:
    rois = _at_least(rois, x)
    return torch.cat([rois[:, :5], rois[:, 5:].deg2rad()], 1)


def _size(rois: Tensor, rotated: bool) -> Tensor:
    """The root of the area: NaN where that is negative."""
    rois = rois.detach()
    sides = rois[:, 3:5] if rotated else rois[:, 3:5] - rois[:, 1:3]
    return (sides[:, 0] * sides[:, 1]).sqrt()


def _grown(rois: Tensor, factor: float) -> Tensor:
    low, high = rois[:, 1:3], rois[:, 3:5]
    centre, reach = (low + high) / 2, (high - low) * factor / 2
    return torch.cat([rois[:, :1], centre - reach, centre + reach], 1)


def _grown_rotated(rois: Tensor, factor: float | Sequence[float]) -> Tensor:
    taller, wider = factor if isinstance(factor, (list, tuple)) else (factor, factor)
    return torch.cat([rois[:, :3], rois[:, 3:4] * wider, rois[:, 4:5] * taller, rois[:, 5:]], 1)


def _pool(layers: Any, maps: list[Tensor], rois: Tensor, index: Tensor) -> Tensor:
    """`index` is each box's map, not yet clamped. A box with NaN there has no map, and gives zeros."""
    options, scales = layers[0]._keywords(), [layer.spatial_scale for layer in layers][: len(maps)]
    del options["spatial_scale"]
    if len(maps) > 1:
        mapless = index.isnan()
        options["levels"] = index.masked_fill(mapless, 0).clamp(0, len(maps) - 1).long()
        # Moved this far off the first map, a box of either kind has no sample that counts. A bad box must stay bad.
        moved = mapless[:, None] & rois[:, 1:].isfinite()
        rois = torch.cat([rois[:, :1], rois[:, 1:].masked_fill(moved, -8 / scales[0])], 1)
    pool = multiscale_roi_align_rotated if isinstance(layers[0], RoIAlignRotated) else multiscale_roi_align
    return pool(maps, rois, scales=scales, **options)
