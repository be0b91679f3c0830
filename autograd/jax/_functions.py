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
    """Compute `(shift + scale * x) ** power` for each element, as Caffe's Power layer does.

    The options are static under `jax.jit`.

    For the other arguments and the errors, see [`tricaffe.torch.power`][].

    Args:
        x: Floats of any shape.

    Returns:
        An array with the shape and type of `x`.

    Examples:
        >>> tj.power(jnp.array([0.0, 1.0, 2.0]), power=2.0, scale=2.0, shift=1.0).tolist()
        [1.0, 9.0, 25.0]
    """
    return power_spec.power(XP, x, power, scale, shift)


def tile(x: ArrayLike, tiles: int, axis: int = 1) -> jax.Array:
    """Join copies of `x` along one axis, as Caffe's Tile layer does.

    The options are static under `jax.jit`.

    For the other arguments and the errors, see [`tricaffe.torch.tile`][].

    Args:
        x: Floats, integers or bools, with at least one axis.

    Returns:
        An array of `x`'s type that is `tiles` times as long along `axis`.

    Examples:
        >>> tj.tile(jnp.array([[1, 2]]), 3).tolist()
        [[1, 2, 1, 2, 1, 2]]
    """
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
    """Give the one-hot code of the bucket that each value falls in, as MyCaffe's OneHot layer does.

    The options are static under `jax.jit`. The gradient is MyCaffe's stand-in, since the true one is 0.

    For the other arguments and the errors, see [`tricaffe.torch.bucket_one_hot`][].

    Args:
        x: Floats of any shape.
        bins: The number of equal buckets between `min` and `max`, or a list of n + 1 rising edges for n buckets. With
            edges, `min` and `max` are not used.

    Returns:
        Zeros and ones of `x`'s type. By default the shape is `[*x.shape, buckets]`.

    Examples:
        >>> tj.bucket_one_hot(jnp.array([-5.0, 0.7]), bins=4).tolist()
        [[1.0, 0.0, 0.0, 0.0], [0.0, 0.0, 0.0, 1.0]]
    """
    return one_hot_spec.bucket_one_hot(XP, x, bins, min, max, axis, min_axes)


def cosin_add_m(cosine: ArrayLike, labels: ArrayLike, m: ArrayLike = 0.5) -> jax.Array:
    """Add an angle to each row's cosine at its label, as Caffe's CosinAddm layer does.

    `m` may be traced. A label that is not below the number of classes gives NaN, unless `TRICAFFE_CHECK=1` makes it
    raise.

    For the formula and the errors, see [`tricaffe.torch.cosin_add_m`][].

    Args:
        cosine: Cosines of shape `[N, classes]`. Further axes of size 1 are allowed.
        labels: Each row's class, as integers or whole floats of shape `[N]`. Further axes of size 1 are allowed. A
            negative label leaves its row unchanged.
        m: The angle added at the label, in radians. It is a number between −π and π, a 0-d array, or an array with one
            value per row.

    Returns:
        An array with the shape and type of `cosine`.

    Examples:
        >>> print(tj.cosin_add_m(jnp.array([[0.5, 0.25]]), jnp.array([0]), m=0.5).round(4))
        [[0.0236 0.25  ]]
    """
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
    """Turn cosines into logits, with an ArcFace or CosFace margin at each row's label.

    `margin`, `cos_margin` and `scale` may be traced, and the other options are static. A label that is not below the
    number of classes gives NaN, unless `TRICAFFE_CHECK=1` makes it raise.

    For the other arguments and the errors, see [`tricaffe.torch.angular_margin`][].

    Args:
        cosine: Cosines of shape `[N, classes]`.
        labels: Each row's class, as integers of shape `[N]` or `[N, 1]`. A row with a negative label gets no margin.
        margin: The angle added at the label, in radians. It is a number between −π and π, a 0-d array, or an array with
            one value per row.

    Returns:
        `scale * cosine`, with `scale * (cos(θ + margin) − cos_margin)` at each label, where θ is that entry's angle.

    Examples:
        >>> print(tj.angular_margin(jnp.array([[0.5, 0.25]]), jnp.array([0]), margin=0.5, scale=4.0).round(4))
        [[0.0944 1.    ]]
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
    """Compute the ArcFace or CosFace loss from embeddings and class centres, in bounded memory.

    `margin`, `cos_margin`, `scale`, `inter_margin` and `curriculum` may be traced, and the other options are static. A
    label that is not below the number of classes gives NaN, unless `TRICAFFE_CHECK=1` makes it raise. The loss has no
    `jvp` and no second derivative.

    For the other arguments and the errors, see [`tricaffe.torch.margin_cross_entropy`][].

    Args:
        embeddings: Floats of shape `[B, D]`. They need not be normalised.
        weight: The class centres, of shape `[classes * sub_centers, D]`. They need not be normalised, and may have
            another float type than `embeddings`.
        labels: Each row's class, as integers of shape `[B]` or `[B, 1]`. A row with a negative label is ignored.
        margin: The angle added at the label, in radians. It is a number between −π and π, a 0-d array, or an array with
            one value per row.

    Returns:
        The loss, in float32, or in float64 if `embeddings` or `weight` is. It is 0-d, or `[B]` with `reduction="none"`.
        With `return_stats=True`, the result is `(loss, stats)`, where `stats` has each row's `label_cosine`,
        `rival_cosine` and `rival`.

    Examples:
        >>> loss = jax.jit(tj.margin_cross_entropy)(jnp.array([[3.0, 4.0]]), jnp.eye(2), jnp.array([1]))
        >>> round(float(loss), 2)
        11.88
    """
    options = loss_spec.options(fallback, straight_through, sub_centers, label_smoothing, reduction)
    inputs = loss_spec.inputs(XP, embeddings, weight, labels, margin_spec.Values(margin, cos_margin, scale))
    rule = head.rule(inter_top_k, inter_margin, inter_filter, curriculum)
    return head.loss(XP, inputs, options, rule, reduction, return_stats)


def cosine_top_k(
    embeddings: ArrayLike, weight: ArrayLike, k: int = 1, *, sub_centers: int = 1
) -> tuple[jax.Array, jax.Array]:
    """Find each embedding's `k` nearest classes by cosine, in bounded memory.

    The options are static under `jax.jit`.

    For the other arguments and the errors, see [`tricaffe.torch.cosine_top_k`][].

    Args:
        embeddings: Floats of shape `[B, D]`. They need not be normalised.
        k: How many classes to return per row, from 1 to 128 and at most the number of classes.
        weight: The class centres, or a gallery of embeddings, of shape `[classes * sub_centers, D]`.

    Returns:
        `(cosines, classes)`, each of shape `[B, k]`, with the nearest class first. They have no gradient.

    Examples:
        >>> top_2 = jax.jit(lambda embeddings: tj.cosine_top_k(embeddings, jnp.eye(3), k=2))
        >>> cosines, classes = top_2(jnp.array([[3.0, 0.0, 4.0]]))
        >>> [round(x, 2) for x in cosines[0].tolist()], classes.tolist()
        ([0.8, 0.6], [[2, 0]])
    """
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
    """Pool boxes of a feature map into a grid of bins, as Caffe's ROIAlign layer does, quirks included.

    The options are static under `jax.jit`. **A bilinear sample on or past the map's last row or column gives 0.** A box
    that is not finite or has an index out of range gives NaN, unless `TRICAFFE_CHECK=1` makes it raise.

    For the other arguments and the errors, see [`tricaffe.torch.caffe_roi_align`][].

    Args:
        input: The feature map, of shape `[N, H, W, C]` by default.
        rois: An array of shape `[K, 5]` whose columns are the image's index, x1, y1, x2 and y2, in image pixels. A list
            with one `[L, 4]` array per image, without the index, also works.
        output_size: The number of bins, as one integer or `(height, width)`.
        layout: The order of the axes of the features and the result: `"NHWC"` or `"NCHW"`.
        deterministic: Whether the features' gradient must have the same bits on every run on a GPU.

    Returns:
        The pooled boxes, of shape `[K, height, width, C]` by default.

    Examples:
        >>> ramp = jnp.broadcast_to(jnp.arange(8.0)[:, None], (1, 8, 8, 1))  # each pixel holds its column
        >>> tj.caffe_roi_align(ramp, jnp.array([[0.0, 1, 1, 5, 5]]), (1, 2)).ravel().tolist()
        [2.25, 4.75]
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
    """Pool boxes of a feature map into a grid of bins, as `torchvision.ops.roi_align` does.

    The options are static under `jax.jit`. A box that is not finite or has an index out of range gives NaN, unless
    `TRICAFFE_CHECK=1` makes it raise.

    For the other arguments and the errors, see [`tricaffe.torch.roi_align`][].

    Args:
        input: The feature map, of shape `[N, H, W, C]` by default.
        boxes: An array of shape `[K, 5]` whose columns are the image's index, x1, y1, x2 and y2, in image pixels. A
            list with one `[L, 4]` array per image, without the index, also works.
        output_size: The number of bins, as one integer or `(height, width)`.
        layout: The order of the axes of the features and the result: `"NHWC"` or `"NCHW"`.
        deterministic: Whether the features' gradient must have the same bits on every run on a GPU.

    Returns:
        The pooled boxes, of shape `[K, height, width, C]` by default.

    Examples:
        >>> ramp = jnp.broadcast_to(jnp.arange(8.0)[:, None], (1, 8, 8, 1))  # each pixel holds its column
        >>> tj.roi_align(ramp, jnp.array([[0.0, 1, 1, 5, 5]]), (1, 2)).ravel().tolist()
        [2.0, 4.0]
    """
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
    """Pool each box from the map of a feature pyramid that suits its size.

    The options are static under `jax.jit`. A box that is not finite or has an index out of range gives NaN, unless
    `TRICAFFE_CHECK=1` makes it raise.

    For the other arguments and the errors, see [`tricaffe.torch.multiscale_roi_align`][].

    Args:
        features: From 1 to 16 maps, of shape `[N, H, W, C]` by default. The finest comes first, unless `levels` is
            given.
        boxes: An array of shape `[K, 5]` whose columns are the image's index, x1, y1, x2 and y2, in image pixels. A
            list with one `[L, 4]` array per image, without the index, also works.
        output_size: The number of bins, as one integer or `(height, width)`.
        scales: For each map, its pixels per image pixel, such as `[1 / 8, 1 / 16]`.
        layout: The order of the axes of the features and the result: `"NHWC"` or `"NCHW"`.
        deterministic: Whether the features' gradient must have the same bits on every run on a GPU.

    Returns:
        The pooled boxes, of shape `[K, height, width, C]` by default.

    Examples:
        >>> features = [jnp.full((1, 64, 64, 1), 8.0), jnp.full((1, 32, 32, 1), 16.0)]
        >>> boxes = jnp.array([[0.0, 0, 0, 100, 100], [0, 0, 0, 300, 300]])
        >>> tj.multiscale_roi_align(features, boxes, 1, scales=[1 / 8, 1 / 16]).ravel().tolist()
        [8.0, 16.0]
    """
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
    """Pool rotated boxes of a feature map into a grid of bins, as mmcv's `roi_align_rotated` does.

    The options are static under `jax.jit`. A box that is not finite or has an index out of range gives NaN, unless
    `TRICAFFE_CHECK=1` makes it raise.

    For the other arguments and the errors, see [`tricaffe.torch.roi_align_rotated`][].

    Args:
        input: The feature map, of shape `[N, H, W, C]` by default.
        boxes: An array of shape `[K, 6]` whose columns are the image's index, the centre's x and y, the width and the
            height in image pixels, and the angle in radians. A list with one `[L, 5]` array per image, without the
            index, also works.
        output_size: The number of bins, as one integer or `(height, width)`.
        layout: The order of the axes of the features and the result: `"NHWC"` or `"NCHW"`.
        deterministic: Whether the features' gradient must have the same bits on every run on a GPU.

    Returns:
        The pooled boxes, of shape `[K, height, width, C]` by default.

    Examples:
        >>> ramp = jnp.broadcast_to(jnp.arange(8.0)[:, None], (1, 8, 8, 1))  # each pixel holds its column
        >>> half_turn = jnp.array([[0, 3, 3, 4, 4, jnp.pi]])
        >>> tj.roi_align_rotated(ramp, half_turn, (1, 2)).round(2).ravel().tolist()
        [3.5, 1.5]
    """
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
    """Pool each rotated box from the map of a feature pyramid that suits its size.

    The options are static under `jax.jit`. A box that is not finite or has an index out of range gives NaN, unless
    `TRICAFFE_CHECK=1` makes it raise.

    For the other arguments and the errors, see [`tricaffe.torch.multiscale_roi_align_rotated`][].

    Args:
        features: From 1 to 16 maps, of shape `[N, H, W, C]` by default. The finest comes first, unless `levels` is
            given.
        boxes: An array of shape `[K, 6]` whose columns are the image's index, the centre's x and y, the width and the
            height in image pixels, and the angle in radians. A list with one `[L, 5]` array per image, without the
            index, also works.
        output_size: The number of bins, as one integer or `(height, width)`.
        scales: For each map, its pixels per image pixel, such as `[1 / 8, 1 / 16]`.
        layout: The order of the axes of the features and the result: `"NHWC"` or `"NCHW"`.
        deterministic: Whether the features' gradient must have the same bits on every run on a GPU.

    Returns:
        The pooled boxes, of shape `[K, height, width, C]` by default.

    Examples:
        >>> features = [jnp.full((1, 64, 64, 1), 8.0), jnp.full((1, 32, 32, 1), 16.0)]
        >>> boxes = jnp.array([[0, 256, 256, 100, 100, 0.5], [0, 256, 256, 300, 300, 0.5]])
        >>> tj.multiscale_roi_align_rotated(features, boxes, 1, scales=[1 / 8, 1 / 16]).round().ravel().tolist()
        [8.0, 16.0]
    """
    options = roi_spec.rotated_options(output_size, 1.0, sampling_ratio, aligned, clockwise)
    options = roi_spec.over_pyramid(options, scales, canonical_scale, canonical_level)
    return _pool(roi_spec.map_list(features), boxes, levels, options, layout, deterministic)
