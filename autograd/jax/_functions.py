"""The public functions. The pages under docs/ give each one's formula and limits."""

from collections.abc import Sequence
from typing import Any, Literal

import jax
from jax.typing import ArrayLike

from tricaffe.ops import checks
from tricaffe.ops.boxes.options import Interpolation, Reduction
from tricaffe.ops.keypoints import spec as keypoints_spec
from tricaffe.ops.margin import spec as margin_spec
from tricaffe.ops.margin.spec import Fallback
from tricaffe.ops.margin_loss import spec as loss_spec
from tricaffe.ops.margin_loss import whole
from tricaffe.ops.margin_loss.spec import LossReduction
from tricaffe.ops.one_hot import spec as one_hot_spec
from tricaffe.ops.paste import spec as paste_spec
from tricaffe.ops.power import spec as power_spec
from tricaffe.ops.roi_align import spec as roi_spec
from tricaffe.ops.roi_align_3d import spec as volume_spec
from tricaffe.ops.tile import spec as tile_spec
from tricaffe.ops.top_k import spec as top_k_spec

from ._arrays import XP

Size = int | Sequence[int]
Boxes = ArrayLike | Sequence[ArrayLike]


def power(x: ArrayLike, power: float = 1.0, scale: float = 1.0, shift: float = 0.0) -> jax.Array:
    """Compute `(shift + scale * x) ** power` for each element, as Caffe's Power layer does.

    PyTorch's [`power`][tricaffe.torch.power] describes it in full.

    Args:
        x: Floats of any shape.
        power: The exponent, from −2⁵² to 2⁵².
        scale: The factor on `x`.
        shift: What is added after scaling.

    Returns:
        An array with the shape and type of `x`.

    Raises:
        TypeError: If `x` is not a float array, or an option is not a number.
        ValueError: If an option is not finite, or out of range.

    Examples:
        >>> tj.power(jnp.array([0.0, 1.0, 2.0]), power=2.0, scale=2.0, shift=1.0).tolist()
        [1.0, 9.0, 25.0]
    """
    return power_spec.power(XP, x, power, scale, shift)


def tile(x: ArrayLike, tiles: int, axis: int = 1) -> jax.Array:
    """Join copies of `x` along one axis, as Caffe's Tile layer does.

    PyTorch's [`tile`][tricaffe.torch.tile] describes it in full.

    Args:
        x: Floats, integers or bools, with at least one axis.
        tiles: The number of copies, at least 1.
        axis: The axis that grows.

    Returns:
        An array of `x`'s type that is `tiles` times as long along `axis`.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If `tiles` or `axis` is out of range.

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

    PyTorch's [`bucket_one_hot`][tricaffe.torch.bucket_one_hot] describes it in full.

    Args:
        x: Floats of any shape.
        bins: The number of equal buckets between `min` and `max`, or a list of n + 1 rising edges for n buckets.
        min: The lower edge of the first bucket.
        max: The upper edge of the last bucket.
        axis: The axis that the buckets replace, or `None` for a new last axis.
        min_axes: Axes of size 1 are appended until the result has this many.

    Returns:
        Zeros and ones of `x`'s type. By default the shape is `[*x.shape, buckets]`.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If the edges do not rise, an option is out of range, or `x` has a size other than 1 from `axis` on.

    Examples:
        >>> tj.bucket_one_hot(jnp.array([-5.0, 0.7]), bins=4).tolist()
        [[1.0, 0.0, 0.0, 0.0], [0.0, 0.0, 0.0, 1.0]]
    """
    return one_hot_spec.bucket_one_hot(XP, x, bins, min, max, axis, min_axes)


def cosin_add_m(cosine: ArrayLike, labels: ArrayLike, m: ArrayLike = 0.5) -> jax.Array:
    """Add an angle to each row's cosine at its label, as Caffe's CosinAddm layer does.

    PyTorch's [`cosin_add_m`][tricaffe.torch.cosin_add_m] describes it in full.
    Here a bad label gives NaN, on a CPU too.

    Args:
        cosine: Cosines of shape `[N, classes]`. Further axes of size 1 are allowed.
        labels: Each row's class, as integers or whole floats of shape `[N]`. Further axes of size 1 are allowed. A
            negative label leaves its row unchanged.
        m: The angle added at the label, in radians.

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
    fallback: Fallback = "linear",
    straight_through: bool = False,
) -> jax.Array:
    """Turn cosines into logits, with an ArcFace or CosFace margin at each row's label.

    PyTorch's [`angular_margin`][tricaffe.torch.angular_margin] describes it in full.
    Here a bad label gives NaN, on a CPU too.

    Args:
        cosine: Cosines of shape `[N, classes]`.
        labels: Each row's class, as integers of shape `[N]` or `[N, 1]`. A row with a negative label gets no margin.
        margin: The angle added at the label, in radians.
        cos_margin: What is then subtracted from the label's cosine, as in CosFace.
        scale: The factor that turns cosines into logits.
        fallback: What replaces `cos(θ + margin)` at large angles.
        straight_through: Whether backward treats the margin as a constant offset, as insightface does.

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
    fallback: Fallback = "linear",
    straight_through: bool = False,
    sub_centers: int = 1,
    label_smoothing: float = 0.0,
    reduction: LossReduction = "mean",
    inter_top_k: int = 0,
    inter_margin: ArrayLike = 0.06,
    inter_filter: float = 0.0,
    curriculum: ArrayLike | None = None,
    return_stats: bool = False,
) -> Any:
    """Compute the ArcFace or CosFace loss from embeddings and class centres, in bounded memory.

    PyTorch's [`margin_cross_entropy`][tricaffe.torch.margin_cross_entropy] describes it in full.
    Here a bad label gives NaN, on a CPU too.

    Args:
        embeddings: Floats of shape `[B, D]`. They need not be normalised.
        weight: The class centres, of shape `[classes * sub_centers, D]`. They need not be normalised, and may have
            another float type than `embeddings`.
        labels: Each row's class, as integers of shape `[B]` or `[B, 1]`. A row with a negative label is ignored.
        margin: The angle added at the label, in radians.
        cos_margin: What is then subtracted from the label's cosine, as in CosFace.
        scale: The factor that turns cosines into logits.
        fallback: What replaces `cos(θ + margin)` at large angles.
        straight_through: Whether backward treats the margin as a constant offset, as insightface does.
        sub_centers: The number of centres per class, from 1 to 64.
        label_smoothing: The share of the target, from 0 to 1, that is spread evenly over the classes.
        reduction: `"mean"` over the rows that are not ignored, `"sum"`, or `"none"` for a loss per row.
        inter_top_k: How many of each row's nearest other classes get `inter_margin`, from 0 to 32.
        inter_margin: The angle, in radians, by which those classes are moved nearer.
        inter_filter: Another class's cosine counts as 0 if it is above this.
        curriculum: CurricularFace's `t`, or `None` to turn that rule off.
        return_stats: Whether to return each row's statistics too.

    Returns:
        The loss, in float32, or in float64 if `embeddings` or `weight` is. It is 0-d, or `[B]` with `reduction="none"`.
        With `return_stats=True`, the result is `(loss, stats)`, where `stats` has each row's `label_cosine`,
        `rival_cosine` and `rival`.

    Examples:
        >>> loss = jax.jit(tj.margin_cross_entropy)(jnp.array([[3.0, 4.0]]), jnp.eye(2), jnp.array([1]))
        >>> round(float(loss), 2)
        11.88
    """
    options = loss_spec.options(fallback, straight_through, sub_centers, label_smoothing, reduction, "", return_stats)
    inputs = loss_spec.inputs(XP, embeddings, weight, labels, margin_spec.Values(margin, cos_margin, scale))
    rule = whole.rule(inter_top_k, inter_margin, inter_filter, curriculum)
    return whole.loss(XP, inputs, options, rule, reduction)


def cosine_top_k(
    embeddings: ArrayLike, weight: ArrayLike, k: int = 1, *, sub_centers: int = 1, exclude: ArrayLike | None = None
) -> tuple[jax.Array, jax.Array]:
    """Find each embedding's `k` nearest classes by cosine, in bounded memory.

    PyTorch's [`cosine_top_k`][tricaffe.torch.cosine_top_k] describes it in full.

    Args:
        embeddings: Floats of shape `[B, D]`. They need not be normalised.
        weight: The class centres, or a gallery of embeddings, of shape `[classes * sub_centers, D]`.
        k: How many classes to return per row, from 1 to 2,048 and at most the number of classes.
        sub_centers: The number of centres per class, from 1 to 64.
        exclude: For each row, a class that it may not choose, or a negative number for none.

    Returns:
        `(cosines, classes)`, each of shape `[B, k]`, with the nearest class first. They have no gradient.

    Examples:
        >>> top_2 = jax.jit(lambda embeddings: tj.cosine_top_k(embeddings, jnp.eye(3), k=2))
        >>> cosines, classes = top_2(jnp.array([[3.0, 0.0, 4.0]]))
        >>> [round(x, 2) for x in cosines[0].tolist()], classes.tolist()
        ([0.8, 0.6], [[2, 0]])
    """
    return top_k_spec.cosine_top_k(XP, embeddings, weight, k, sub_centers, exclude)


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
    interpolation: Interpolation = "bilinear",
    multi_interpolate: bool = False,
    *,
    layout: Literal["NHWC", "NCHW"] = "NHWC",
    deterministic: bool = False,
) -> jax.Array:
    """Pool boxes of a feature map into a grid of bins, as Caffe's ROIAlign layer does, quirks included.

    PyTorch's [`caffe_roi_align`][tricaffe.torch.caffe_roi_align] describes it in full.
    Here a bad box gives NaN, on a CPU too.

    Args:
        input: The feature map, of shape `[N, H, W, C]` by default.
        rois: An array of shape `[K, 5]` whose columns are the image's index, x1, y1, x2 and y2, in image pixels. A list
            with one `[L, 4]` array per image, without the index, also works.
        output_size: The number of bins, as one integer or `(height, width)`.
        spatial_scale: Map pixels per image pixel, such as 1/16 for a map of stride 16.
        pad_ratio: The share of the box's width or height that is first added on each side.
        interpolation: `"bilinear"` or `"bicubic"`.
        multi_interpolate: Whether a bin is the largest of four samples.
        layout: The order of the axes of the features and the result: `"NHWC"` or `"NCHW"`.
        deterministic: Whether the features' gradient must have the same bits on every run on a GPU.

    Returns:
        The pooled boxes, of shape `[K, height, width, C]` by default.

    Examples:
        >>> ramp = jnp.broadcast_to(jnp.arange(8.0)[:, None], (1, 8, 8, 1))  # each pixel holds its column
        >>> tj.caffe_roi_align(ramp, jnp.array([[0.0, 1, 1, 5, 5]]), (1, 2)).ravel().tolist()
        [2.25, 4.75]
    """
    options = roi_spec.caffe_options(XP, output_size, spatial_scale, pad_ratio, interpolation, multi_interpolate)
    return _pool([input], rois, None, options, layout, deterministic)


def roi_align(
    input: ArrayLike,
    boxes: Boxes,
    output_size: Size,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    interpolation: Interpolation = "bilinear",
    pad_ratio: float = 0.0,
    reduction: Reduction = "mean",
    box_grad: bool = False,
    layout: Literal["NHWC", "NCHW"] = "NHWC",
    deterministic: bool = False,
) -> jax.Array:
    """Pool boxes of a feature map into a grid of bins, as `torchvision.ops.roi_align` does.

    PyTorch's [`roi_align`][tricaffe.torch.roi_align] describes it in full.
    Here a bad box gives NaN, on a CPU too.

    Args:
        input: The feature map, of shape `[N, H, W, C]` by default. It may be uint8, bool, int16 or uint16, which gives
            float32.
        boxes: An array of shape `[K, 5]` whose columns are the image's index, x1, y1, x2 and y2, in image pixels.
            Without the index, they may be a list with one `[L, 4]` array per image, or a batch of shape `[N, L, 4]`.
        output_size: The number of bins, as one integer or `(height, width)`.
        spatial_scale: Map pixels per image pixel, such as 1/16 for a map of stride 16.
        sampling_ratio: Samples per bin along each axis, or 0 or less for adaptive sampling.
        aligned: Whether to move the scaled box back by half a pixel.
        interpolation: `"bilinear"` or `"bicubic"`.
        pad_ratio: The share of the box's width or height that is first added on each side.
        reduction: Whether a bin is the `"mean"` or the `"max"` of its samples.
        box_grad: Whether the boxes' coordinates get a gradient.
        layout: The order of the axes of the features and the result: `"NHWC"` or `"NCHW"`.
        deterministic: Whether the features' gradient must have the same bits on every run on a GPU.

    Returns:
        The pooled boxes, of shape `[K, height, width, C]` by default. A batch gives `N, L` in place of `K`.

    Examples:
        >>> ramp = jnp.broadcast_to(jnp.arange(8.0)[:, None], (1, 8, 8, 1))  # each pixel holds its column
        >>> tj.roi_align(ramp, jnp.array([[0.0, 1, 1, 5, 5]]), (1, 2)).ravel().tolist()
        [2.0, 4.0]
    """
    options = roi_spec.box_options(
        XP, output_size, spatial_scale, sampling_ratio, aligned, interpolation, pad_ratio, reduction, box_grad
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
    interpolation: Interpolation = "bilinear",
    pad_ratio: float = 0.0,
    reduction: Reduction = "mean",
    box_grad: bool = False,
    layout: Literal["NHWC", "NCHW"] = "NHWC",
    deterministic: bool = False,
) -> jax.Array:
    """Pool each box from the map of a feature pyramid that suits its size.

    PyTorch's [`multiscale_roi_align`][tricaffe.torch.multiscale_roi_align] describes it in full.
    Here a bad box gives NaN, on a CPU too.

    Args:
        features: From 1 to 16 maps, of shape `[N, H, W, C]` by default. The finest comes first, unless `levels` is
            given. They may be uint8, bool, int16 or uint16, which gives float32.
        boxes: An array of shape `[K, 5]` whose columns are the image's index, x1, y1, x2 and y2, in image pixels.
            Without the index, they may be a list with one `[L, 4]` array per image, or a batch of shape `[N, L, 4]`.
        output_size: The number of bins, as one integer or `(height, width)`.
        scales: For each map, its pixels per image pixel, such as `[1 / 8, 1 / 16]`.
        sampling_ratio: Samples per bin along each axis, or 0 or less for adaptive sampling.
        aligned: Whether to move the scaled box back by half a pixel.
        canonical_scale: The side, in image pixels, of the smallest square box that belongs to `canonical_level`.
        canonical_level: The level of such a box.
        levels: Integers of shape `[K]`, or `[N, L]` for a batch, that give each box's position in `features`, or `None`
            to choose by area.
        interpolation: `"bilinear"` or `"bicubic"`.
        pad_ratio: The share of the box's width or height that is first added on each side.
        reduction: Whether a bin is the `"mean"` or the `"max"` of its samples.
        box_grad: Whether the boxes' coordinates get a gradient.
        layout: The order of the axes of the features and the result: `"NHWC"` or `"NCHW"`.
        deterministic: Whether the features' gradient must have the same bits on every run on a GPU.

    Returns:
        The pooled boxes, of shape `[K, height, width, C]` by default. A batch gives `N, L` in place of `K`.

    Examples:
        >>> features = [jnp.full((1, 64, 64, 1), 8.0), jnp.full((1, 32, 32, 1), 16.0)]
        >>> boxes = jnp.array([[0.0, 0, 0, 100, 100], [0, 0, 0, 300, 300]])
        >>> tj.multiscale_roi_align(features, boxes, 1, scales=[1 / 8, 1 / 16]).ravel().tolist()
        [8.0, 16.0]
    """
    options = roi_spec.box_options(
        XP, output_size, 1.0, sampling_ratio, aligned, interpolation, pad_ratio, reduction, box_grad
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
    layout: Literal["NHWC", "NCHW"] = "NHWC",
    deterministic: bool = False,
) -> jax.Array:
    """Pool rotated boxes of a feature map into a grid of bins, as mmcv's `roi_align_rotated` does.

    PyTorch's [`roi_align_rotated`][tricaffe.torch.roi_align_rotated] describes it in full.
    Here a bad box gives NaN, on a CPU too.

    Args:
        input: The feature map, of shape `[N, H, W, C]` by default. It may be uint8, bool, int16 or uint16, which gives
            float32.
        boxes: An array of shape `[K, 6]` whose columns are the image's index, the centre's x and y, the width and the
            height in image pixels, and the angle in radians. Without the index, they may be a list with one `[L, 5]`
            array per image, or a batch of shape `[N, L, 5]`.
        output_size: The number of bins, as one integer or `(height, width)`.
        spatial_scale: Map pixels per image pixel, such as 1/16 for a map of stride 16.
        sampling_ratio: Samples per bin along each axis, or 0 or less for adaptive sampling.
        aligned: Whether to move the scaled box back by half a pixel.
        clockwise: Whether a positive angle turns the box clockwise, in an image whose y axis points down.
        layout: The order of the axes of the features and the result: `"NHWC"` or `"NCHW"`.
        deterministic: Whether the features' gradient must have the same bits on every run on a GPU.

    Returns:
        The pooled boxes, of shape `[K, height, width, C]` by default. A batch gives `N, L` in place of `K`.

    Examples:
        >>> ramp = jnp.broadcast_to(jnp.arange(8.0)[:, None], (1, 8, 8, 1))  # each pixel holds its column
        >>> half_turn = jnp.array([[0, 3, 3, 4, 4, jnp.pi]])
        >>> tj.roi_align_rotated(ramp, half_turn, (1, 2)).round(2).ravel().tolist()
        [3.5, 1.5]
    """
    options = roi_spec.rotated_options(XP, output_size, spatial_scale, sampling_ratio, aligned, clockwise)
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
    layout: Literal["NHWC", "NCHW"] = "NHWC",
    deterministic: bool = False,
) -> jax.Array:
    """Pool each rotated box from the map of a feature pyramid that suits its size.

    PyTorch's [`multiscale_roi_align_rotated`][tricaffe.torch.multiscale_roi_align_rotated] describes it in full.
    Here a bad box gives NaN, on a CPU too.

    Args:
        features: From 1 to 16 maps, of shape `[N, H, W, C]` by default. The finest comes first, unless `levels` is
            given. They may be uint8, bool, int16 or uint16, which gives float32.
        boxes: An array of shape `[K, 6]` whose columns are the image's index, the centre's x and y, the width and the
            height in image pixels, and the angle in radians. Without the index, they may be a list with one `[L, 5]`
            array per image, or a batch of shape `[N, L, 5]`.
        output_size: The number of bins, as one integer or `(height, width)`.
        scales: For each map, its pixels per image pixel, such as `[1 / 8, 1 / 16]`.
        sampling_ratio: Samples per bin along each axis, or 0 or less for adaptive sampling.
        aligned: Whether to move the scaled box back by half a pixel.
        clockwise: Whether a positive angle turns the box clockwise, in an image whose y axis points down.
        canonical_scale: The side, in image pixels, of the smallest square box that belongs to `canonical_level`.
        canonical_level: The level of such a box.
        levels: Integers of shape `[K]`, or `[N, L]` for a batch, that give each box's position in `features`, or `None`
            to choose by area.
        layout: The order of the axes of the features and the result: `"NHWC"` or `"NCHW"`.
        deterministic: Whether the features' gradient must have the same bits on every run on a GPU.

    Returns:
        The pooled boxes, of shape `[K, height, width, C]` by default. A batch gives `N, L` in place of `K`.

    Examples:
        >>> features = [jnp.full((1, 64, 64, 1), 8.0), jnp.full((1, 32, 32, 1), 16.0)]
        >>> boxes = jnp.array([[0, 256, 256, 100, 100, 0.5], [0, 256, 256, 300, 300, 0.5]])
        >>> tj.multiscale_roi_align_rotated(features, boxes, 1, scales=[1 / 8, 1 / 16]).round().ravel().tolist()
        [8.0, 16.0]
    """
    options = roi_spec.rotated_options(XP, output_size, 1.0, sampling_ratio, aligned, clockwise)
    options = roi_spec.over_pyramid(options, scales, canonical_scale, canonical_level)
    return _pool(roi_spec.map_list(features), boxes, levels, options, layout, deterministic)


def roi_align_3d(
    input: ArrayLike,
    boxes: Boxes,
    output_size: Size,
    spatial_scale: float | Sequence[float] = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    layout: Literal["NDHWC", "NCDHW"] = "NDHWC",
    deterministic: bool = False,
) -> jax.Array:
    """Pool boxes of a volume into a three-dimensional grid of bins.

    PyTorch's [`roi_align_3d`][tricaffe.torch.roi_align_3d] describes it in full.
    Here a bad box gives NaN, on a CPU too.

    Args:
        input: The volume, of shape `[N, D, H, W, C]` by default. It may be uint8, bool, int16 or uint16, which gives
            float32.
        boxes: An array of shape `[K, 7]` whose columns are the image's index, x1, y1, z1, x2, y2 and z2, in image
            voxels. x runs along W, and z along D. Without the index, they may be a list with one `[L, 6]` array per
            image, or a batch of shape `[N, L, 6]`.
        output_size: The number of bins, as one integer or `(depth, height, width)`.
        spatial_scale: Voxels of `input` per image voxel, as one number or `(depth, height, width)`.
        sampling_ratio: Samples per bin along each axis, or 0 or less for adaptive sampling.
        aligned: Whether to move the scaled box back by half a pixel.
        layout: The order of the axes of the volume and the result: `"NDHWC"` or `"NCDHW"`.
        deterministic: As in the other RoI functions.

    Returns:
        The pooled boxes, of shape `[K, depth, height, width, C]` by default. A batch gives `N, L` in place of `K`.

    Examples:
        >>> ramp = jnp.broadcast_to(jnp.arange(8.0)[:, None, None, None], (1, 8, 8, 8, 1))  # a voxel holds its slice
        >>> tj.roi_align_3d(ramp, jnp.array([[0.0, 0, 0, 1, 4, 4, 5]]), (2, 1, 1)).ravel().tolist()
        [2.0, 4.0]
    """
    checks.flag("deterministic", deterministic)
    ndhwc = checks.choice("layout", layout, ("NDHWC", "NCDHW")) == "NDHWC"
    options = volume_spec.checked_options(XP, output_size, spatial_scale, sampling_ratio, aligned)
    return volume_spec.pool(XP, input, boxes, options._replace(ndhwc=ndhwc))


def paste_masks(
    masks: ArrayLike, boxes: ArrayLike, image_size: Sequence[int], *, threshold: float | None = None
) -> jax.Array:
    """Stretch each mask over its box, on an image of its own. This is RoIAlign's way back.

    PyTorch's [`paste_masks`][tricaffe.torch.paste_masks] describes it in full.

    Args:
        masks: Floats of shape `[K, h, w]` or `[K, 1, h, w]`.
        boxes: Of shape `[K, 4]`: x1, y1, x2 and y2, in the image's pixels.
        image_size: `(H, W)`.
        threshold: If given, the result is `value >= threshold`, and no float image is made. It must be above 0.

    Returns:
        The images, `[K, H, W]` or `[K, 1, H, W]`. They have the masks' type, or are bool with a `threshold`. They have
        no gradient.

    Examples:
        >>> tj.paste_masks(jnp.ones((1, 2, 2)), jnp.array([[1, 0, 3, 1]]), (1, 4), threshold=0.5).tolist()
        [[[False, True, True, False]]]
    """
    return paste_spec.paste(XP, masks, boxes, image_size, threshold)


def locate_keypoints(heatmaps: ArrayLike, boxes: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Find the peak that each heatmap would have if it were resized to its box, without storing it so.

    PyTorch's [`locate_keypoints`][tricaffe.torch.locate_keypoints] describes it in full.

    Args:
        heatmaps: Floats of shape `[K, P, h, w]`.
        boxes: Of shape `[K, 4]`: x1, y1, x2 and y2, in the image's pixels.

    Returns:
        The points as (x, y), of shape `[K, P, 2]`, and their values, of shape `[K, P]`. They have no gradient.

    Examples:
        >>> [x.tolist() for x in tj.locate_keypoints(jnp.array([[[[0.0, 0, 1]]]]), jnp.array([[10, 20, 13, 21]]))]
        [[[[12.5, 20.5]]], [[1.0]]]
    """
    return keypoints_spec.locate(XP, heatmaps, boxes)
