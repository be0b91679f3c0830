"""The public functions. The pages under docs/ give each one's formula and limits."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.typing import ArrayLike

from tricaffe.ops import checks
from tricaffe.ops.margin import spec as margin_spec
from tricaffe.ops.margin_loss import head
from tricaffe.ops.margin_loss import spec as loss_spec
from tricaffe.ops.one_hot import spec as one_hot_spec
from tricaffe.ops.power import spec as power_spec
from tricaffe.ops.roi_align import spec as roi_spec
from tricaffe.ops.tile import spec as tile_spec
from tricaffe.ops.top_k import spec as top_k_spec

from ._arrays import XP

Size = int | Sequence[int]
Boxes = ArrayLike | Sequence[ArrayLike]


def power(x: ArrayLike, power: float = 1.0, scale: float = 1.0, shift: float = 0.0) -> jax.Array:
    """(shift + scale·x)^power, elementwise."""
    return power_spec.power(XP, x, power, scale, shift)


def tile(x: ArrayLike, tiles: int, axis: int = 1) -> jax.Array:
    """`tiles` copies of `x`, joined along `axis`."""
    return tile_spec.tile(XP, x, tiles, axis)


def bucket_one_hot(
    x: ArrayLike,
    bins: int | Sequence[float] = 16,
    min: float = -1.0,
    max: float = 1.0,
    *,
    axis: int | None = None,
    min_axes: int = 0,
) -> jax.Array:
    """The one-hot code of each value's bucket, with MyCaffe's surrogate gradient.

    `bins` is a number of equal buckets between `min` and `max`, or a sequence of rising edges. The buckets go on a new
    last axis, or replace `axis`, from which on all sizes must be 1.
    """
    return one_hot_spec.bucket_one_hot(XP, x, bins, min, max, axis, min_axes)


def cosin_add_m(cosine: ArrayLike, labels: ArrayLike, m: ArrayLike = 0.5) -> jax.Array:
    """Caffe's CosinAddm: add the angle `m`, in radians, to each row's cosine at its label."""
    return margin_spec.cosin_add_m(XP, cosine, labels, m)


def angular_margin(
    cosine: ArrayLike,
    labels: ArrayLike,
    margin: ArrayLike = 0.5,
    *,
    cos_margin: ArrayLike = 0.0,
    scale: ArrayLike = 1.0,
    fallback: str = "linear",
    straight_through: bool = False,
) -> jax.Array:
    """scale · `cosine` [N, classes], with cos(θ + margin) − cos_margin at each row's label.

    Either margin may be a 0-d or per-row array, which gets a gradient. A negative label leaves its row without one.
    """
    options = margin_spec.options(fallback, straight_through)
    return margin_spec.angular_margin(XP, cosine, labels, margin_spec.Values(margin, cos_margin, scale), options)


def margin_cross_entropy(
    embeddings: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    margin: ArrayLike = 0.5,
    *,
    cos_margin: ArrayLike = 0.0,
    scale: ArrayLike = 64.0,
    fallback: str = "linear",
    straight_through: bool = False,
    sub_centers: int = 1,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    inter_top_k: int = 0,
    inter_margin: ArrayLike = 0.06,
    inter_filter: float = 0.0,
    curriculum: ArrayLike | None = None,
    return_stats: bool = False,
) -> Any:
    """Cross-entropy of `angular_margin(normalize(embeddings) @ normalize(weight).T, ...)`, without that matrix.

    `embeddings` is [B, D] and `weight` is [classes · sub_centers, D]. Rows with a negative label are ignored.
    `return_stats=True` gives (loss, stats), with each row's label_cosine, rival_cosine and rival.
    """
    options = loss_spec.options(fallback, straight_through, sub_centers, label_smoothing, reduction)
    inputs = loss_spec.inputs(XP, embeddings, weight, labels, margin_spec.Values(margin, cos_margin, scale))
    rule = head.rule(inter_top_k, inter_margin, inter_filter, curriculum)
    return head.loss(XP, inputs, options, rule, reduction, return_stats)


def cosine_top_k(
    embeddings: ArrayLike, weight: ArrayLike, k: int = 1, *, sub_centers: int = 1
) -> tuple[jax.Array, jax.Array]:
    """(cosines, classes), each [B, k]: every row's nearest classes, nearest first. No [B, classes] matrix is made."""
    return top_k_spec.cosine_top_k(XP, embeddings, weight, k, sub_centers)


def _pool(
    features: Sequence[ArrayLike],
    boxes: Boxes,
    levels: ArrayLike | None,
    options: roi_spec.Options,
    layout: str,
    deterministic: bool,
) -> jax.Array:
    nhwc = checks.choice("layout", layout, ("NHWC", "NCHW")) == "NHWC"
    options = options._replace(nhwc=nhwc, deterministic=checks.flag("deterministic", deterministic))
    return roi_spec.pool(XP, features, boxes, levels, options)


def caffe_roi_align(
    input: ArrayLike,
    rois: Boxes,
    output_size: Size,
    spatial_scale: float = 1.0,
    pad_ratio: float = 0.0,
    interpolation: str = "bilinear",
    multi_interpolate: bool = False,
    *,
    layout: str = "NHWC",
    deterministic: bool = False,
) -> jax.Array:
    """Caffe's ROIAlign, quirks included: a bilinear sample on the map's last row or column gives 0.

    `rois` is [K, 5]: batch index, x1, y1, x2, y2. `multi_interpolate` takes the largest of four samples per bin.
    """
    options = roi_spec.caffe_options(output_size, spatial_scale, pad_ratio, interpolation, multi_interpolate)
    return _pool([input], rois, None, options, layout, deterministic)


def roi_align(
    input: ArrayLike,
    boxes: Boxes,
    output_size: Size,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    interpolation: str = "bilinear",
    pad_ratio: float = 0.0,
    reduction: str = "mean",
    box_grad: bool = False,
    layout: str = "NHWC",
    deterministic: bool = False,
) -> jax.Array:
    """torchvision's RoIAlign. `boxes` is [K, 5], or a list with one [L, 4] per image."""
    options = roi_spec.box_options(
        output_size, spatial_scale, sampling_ratio, aligned, interpolation, pad_ratio, reduction, box_grad
    )
    return _pool([input], boxes, None, options, layout, deterministic)


def multiscale_roi_align(
    features: Sequence[ArrayLike],
    boxes: Boxes,
    output_size: Size,
    scales: Sequence[float],
    sampling_ratio: int = 2,
    aligned: bool = False,
    *,
    canonical_scale: float = 224,
    canonical_level: int = 4,
    levels: ArrayLike | None = None,
    interpolation: str = "bilinear",
    pad_ratio: float = 0.0,
    reduction: str = "mean",
    box_grad: bool = False,
    layout: str = "NHWC",
    deterministic: bool = False,
) -> jax.Array:
    """`roi_align` over a feature pyramid, in one launch. A box's area picks its map, unless `levels` does."""
    options = roi_spec.box_options(
        output_size, 1.0, sampling_ratio, aligned, interpolation, pad_ratio, reduction, box_grad
    )
    options = roi_spec.over_pyramid(options, scales, canonical_scale, canonical_level)
    return _pool(roi_spec.map_list(features), boxes, levels, options, layout, deterministic)


def roi_align_rotated(
    input: ArrayLike,
    boxes: Boxes,
    output_size: Size,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    aligned: bool = True,
    clockwise: bool = False,
    *,
    layout: str = "NHWC",
    deterministic: bool = False,
) -> jax.Array:
    """mmcv's rotated RoIAlign. `boxes` is [K, 6]: batch index, centre x and y, width, height, angle in radians."""
    options = roi_spec.rotated_options(output_size, spatial_scale, sampling_ratio, aligned, clockwise)
    return _pool([input], boxes, None, options, layout, deterministic)


def multiscale_roi_align_rotated(
    features: Sequence[ArrayLike],
    boxes: Boxes,
    output_size: Size,
    scales: Sequence[float],
    sampling_ratio: int = 2,
    aligned: bool = True,
    clockwise: bool = False,
    *,
    canonical_scale: float = 224,
    canonical_level: int = 4,
    levels: ArrayLike | None = None,
    layout: str = "NHWC",
    deterministic: bool = False,
) -> jax.Array:
    """`roi_align_rotated` over a pyramid, in one launch. A box's area picks its map, unless `levels` does."""
    options = roi_spec.rotated_options(output_size, 1.0, sampling_ratio, aligned, clockwise)
    options = roi_spec.over_pyramid(options, scales, canonical_scale, canonical_level)
    return _pool(roi_spec.map_list(features), boxes, levels, options, layout, deterministic)
