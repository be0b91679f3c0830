"""The public functions. The pages under docs/ give each one's formula and limits.

`torch.fx.wrap` makes each module that calls one a single node of a symbolic trace.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.fx
from torch import Tensor

from tricaffe.ops.boxes.options import Geometry, Interpolation, Reduction
from tricaffe.ops.cosines.spec import Operands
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

from ._framework import XP
from ._remembered import remembered

Size = int | Sequence[int]
Boxes = Tensor | Sequence[Tensor]
_OPERANDS: dict[torch.dtype, Operands] = {torch.float16: "float16", torch.bfloat16: "bfloat16"}
_GEOMETRIES: dict[Geometry, Callable[..., roi_spec.Options]] = {
    "box": roi_spec.box_options,
    "caffe": roi_spec.caffe_options,
    "rotated": roi_spec.rotated_options,
}
loss_options = remembered(loss_spec.options)


def _untraced(name: str, size: Any) -> Any:
    """Under torch.jit.trace, a shape's entries are tensors, and an op would keep the example's values."""
    if type(size) is int:
        return size
    parts = size if isinstance(size, tuple | list) else (size,)
    if torch.jit.is_tracing() and any(isinstance(x, Tensor) for x in parts):
        raise TypeError(
            f"a trace cannot follow {name}, which is a tensor or a traced shape. Use torch.export or dynamo=True, "
            "which can, or fix the size with int()"
        )
    return size


@torch.fx.wrap
def power(x: Tensor, power: float = 1.0, scale: float = 1.0, shift: float = 0.0) -> Tensor:
    """Compute `(shift + scale * x) ** power` for each element, as Caffe's Power layer does.

    A negative base gives NaN unless `power` is whole. If `power` or `scale` is 0, the result is a constant and the
    gradient is 0, even where `x` is NaN.

    Args:
        x: Floats of any shape.
        power: The exponent, from −2⁵² to 2⁵².
        scale: The factor on `x`.
        shift: What is added after scaling.

    Returns:
        A tensor with the shape and type of `x`.

    Raises:
        TypeError: If `x` is not a float tensor, or an option is not a number.
        ValueError: If an option is not finite, or out of range.

    Examples:
        >>> tc.power(torch.tensor([0.0, 1.0, 2.0]), power=2.0, scale=2.0, shift=1.0)
        tensor([ 1.,  9., 25.])
    """
    return power_spec.power(XP, x, power, scale, shift)


@torch.fx.wrap
def tile(x: Tensor, tiles: int, axis: int = 1) -> Tensor:
    """Join copies of `x` along one axis, as Caffe's Tile layer does.

    The gradient of `x` is the sum over its copies.

    Args:
        x: Floats, integers or bools, with at least one axis.
        tiles: The number of copies, at least 1.
        axis: The axis that grows. A negative one counts from the end.

    Returns:
        A tensor of `x`'s type that is `tiles` times as long along `axis`.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If `tiles` or `axis` is out of range.

    Examples:
        >>> tc.tile(torch.tensor([[1, 2]]), 3)
        tensor([[1, 2, 1, 2, 1, 2]])
    """
    return tile_spec.tile(XP, x, _untraced("tiles", tiles), axis)


@torch.fx.wrap
def bucket_one_hot(
    x: Tensor,
    bins: int | Sequence[float] = 16,
    min: float = -1.0,
    max: float = 1.0,
    *,
    axis: int | None = None,
    min_axes: int = 0,
) -> Tensor:
    """Give the one-hot code of the bucket that each value falls in, as MyCaffe's OneHot layer does.

    A bucket includes its lower edge. NaN and values below the range go to the first bucket, and values above it to the
    last. The gradient is MyCaffe's stand-in for a derivative: the upstream gradient at the hot bucket, minus its sum
    over the other buckets, divided by the number of buckets.

    Args:
        x: Floats of any shape.
        bins: The number of equal buckets between `min` and `max`, or a list of n + 1 rising edges for n buckets. With
            edges, `min` and `max` are not used.
        min: The lower edge of the first bucket.
        max: The upper edge of the last bucket.
        axis: The axis that the buckets replace, or `None` for a new last axis. That axis of `x` and all later ones must
            have size 1. MyCaffe's default is 2.
        min_axes: Axes of size 1 are appended until the result has this many. MyCaffe's default is 4.

    Returns:
        Zeros and ones of `x`'s type. By default the shape is `[*x.shape, buckets]`.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If the edges do not rise, an option is out of range, or `x` has a size other than 1 from `axis` on.

    Examples:
        >>> tc.bucket_one_hot(torch.tensor([-5.0, 0.0, 0.7]), bins=4)
        tensor([[1., 0., 0., 0.],
                [0., 0., 1., 0.],
                [0., 0., 0., 1.]])
    """
    return one_hot_spec.bucket_one_hot(XP, x, _untraced("bins", bins), min, max, axis, min_axes)


@torch.fx.wrap
def cosin_add_m(cosine: Tensor, labels: Tensor, m: float | Tensor = 0.5) -> Tensor:
    """Add an angle to each row's cosine at its label, as Caffe's CosinAddm layer does.

    The label's entry `c` becomes `cos(acos(c) + m)`. If `c ≤ cos(π − m)` it becomes `c − m * sin(m)` instead, and if
    `c ≥ 1` it stays. For new models, use [`angular_margin`][tricaffe.torch.angular_margin].

    Args:
        cosine: Cosines of shape `[N, classes]`. Further axes of size 1 are allowed.
        labels: Each row's class, as integers or whole floats of shape `[N]`. Further axes of size 1 are allowed. A
            negative label leaves its row unchanged.
        m: The angle added at the label, in radians. It is a number between −π and π, a 0-d tensor, or a tensor with one
            value per row.

    Returns:
        A new tensor with the shape and type of `cosine`.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If a shape, device or option is wrong. On a CPU, also if a label is not below the number of classes;
            on a GPU that row gives NaN.

    Examples:
        >>> tc.cosin_add_m(torch.tensor([[0.5, 0.25]]), torch.tensor([0]), m=0.5)
        tensor([[0.0236, 0.2500]])
    """
    return margin_spec.cosin_add_m(XP, cosine, labels, m)


@torch.fx.wrap
def angular_margin(
    cosine: Tensor,
    labels: Tensor,
    margin: float | Tensor = 0.5,
    *,
    cos_margin: float | Tensor = 0.0,
    scale: float | Tensor = 1.0,
    fallback: Fallback = "linear",
    straight_through: bool = False,
) -> Tensor:
    """Turn cosines into logits, with an ArcFace or CosFace margin at each row's label.

    The label's entry is clamped to `c` in [−1, 1]. With `θ = acos(c)`, it becomes `cos(θ + margin) − cos_margin`. Then
    all entries are multiplied by `scale`. A margin or scale that is a tensor gets a gradient.

    Past π the cosine rises again, which would reward a worse angle. So `fallback` replaces `cos(θ + margin)`:

        "linear"        c − margin * sin(margin)    where θ + margin ≥ π
        "continuous"    c − (1 − cos(margin))       where θ + margin ≥ π
        "easy"          c                           where c ≤ 0
        "clip"          −1, or 1                    where θ + margin is above π, or below 0
        "none"          nowhere

    Args:
        cosine: Cosines of shape `[N, classes]`.
        labels: Each row's class, as integers of shape `[N]` or `[N, 1]`. A row with a negative label gets no margin.
        margin: The angle added at the label, in radians. It is a number between −π and π, a 0-d tensor, or a tensor
            with one value per row.
        cos_margin: What is then subtracted from the label's cosine, as in CosFace. It is a number, a 0-d tensor, or a
            tensor with one value per row.
        scale: The factor that turns cosines into logits. It is a number or a 0-d tensor.
        fallback: What replaces `cos(θ + margin)` at large angles: `"linear"`, `"continuous"`, `"easy"`, `"clip"` or
            `"none"`.
        straight_through: Whether backward treats the margin as a constant offset, as insightface does. The values do
            not change, and the slope at the label is `scale`.

    Returns:
        The logits, with the shape and type of `cosine`.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If a shape, device or option is wrong. On a CPU, also if a label is not below the number of classes;
            on a GPU that row gives NaN.

    Examples:
        >>> cosine = torch.tensor([[0.5, 0.25], [0.5, 0.25]])
        >>> tc.angular_margin(cosine, torch.tensor([0, -1]), margin=0.5, scale=4.0)
        tensor([[0.0944, 1.0000],
                [2.0000, 1.0000]])
    """
    options = margin_spec.options(fallback, straight_through)
    return margin_spec.angular_margin(XP, cosine, labels, margin_spec.Values(margin, cos_margin, scale), options)


def autocast_type(x: Tensor) -> Operands:
    """The 16-bit type that autocast asks of a matrix product with `x`, or ""."""
    kind = "" if not isinstance(x, Tensor) else "cuda" if x.is_cuda else "cpu" if x.is_cpu else ""
    if kind and torch.is_autocast_enabled(kind):
        return _OPERANDS.get(torch.get_autocast_dtype(kind), "")
    return ""


def margin_cross_entropy(
    embeddings: Tensor,
    weight: Tensor,
    labels: Tensor,
    margin: float | Tensor = 0.5,
    *,
    cos_margin: float | Tensor = 0.0,
    scale: float | Tensor = 64.0,
    fallback: Fallback = "linear",
    straight_through: bool = False,
    sub_centers: int = 1,
    label_smoothing: float = 0.0,
    reduction: LossReduction = "mean",
    inter_top_k: int = 0,
    inter_margin: float | Tensor = 0.06,
    inter_filter: float = 0.0,
    curriculum: float | Tensor | None = None,
    return_stats: bool = False,
) -> Any:
    """Compute the ArcFace or CosFace loss from embeddings and class centres, in bounded memory.

    It is the cross-entropy of [`angular_margin`][tricaffe.torch.angular_margin] applied to
    `normalize(embeddings) @ normalize(weight).T`, but it goes through the classes a chunk at a time. `margin`,
    `cos_margin` and `scale` get gradients if they are tensors. The loss has no forward mode and no second derivative.

    `inter_top_k`, `inter_filter` and `curriculum` are rules that change the cosines of the classes other than the
    label. At most one of them may be on.

    Args:
        embeddings: Floats of shape `[B, D]`. They need not be normalised.
        weight: The class centres, of shape `[classes * sub_centers, D]`. They need not be normalised, and may have
            another float type than `embeddings`.
        labels: Each row's class, as integers of shape `[B]` or `[B, 1]`. A row with a negative label is ignored.
        margin: The angle added at the label, in radians. It is a number between −π and π, a 0-d tensor, or a tensor
            with one value per row.
        cos_margin: What is then subtracted from the label's cosine, as in CosFace. It is a number, a 0-d tensor, or a
            tensor with one value per row.
        scale: The factor that turns cosines into logits. It is a number or a 0-d tensor.
        fallback: What replaces `cos(θ + margin)` at large angles: `"linear"`, `"continuous"`, `"easy"`, `"clip"` or
            `"none"`. [`angular_margin`][tricaffe.torch.angular_margin] describes them.
        straight_through: Whether backward treats the margin as a constant offset, as insightface does. The values do
            not change, and the slope at the label is `scale`.
        sub_centers: The number of centres per class, from 1 to 64. A class's centres are adjacent rows of `weight`, and
            the nearest one counts.
        label_smoothing: The share of the target, from 0 to 1, that is spread evenly over the classes.
        reduction: `"mean"` over the rows that are not ignored, `"sum"`, or `"none"` for a loss per row. The mean of no
            rows is 0.
        inter_top_k: How many of each row's nearest other classes get `inter_margin`, from 0 to 32.
        inter_margin: The angle, in radians, by which those classes are moved nearer. Their cosine becomes
            `cos(θ − inter_margin)`. It is a number or a 0-d tensor, and gets no gradient.
        inter_filter: Another class's cosine counts as 0 if it is above this. 0 turns the filter off.
        curriculum: CurricularFace's `t`, or `None` to turn that rule off. Another class's cosine `c` becomes
            `c * (t + c)` if it is above the label's `cos(θ + margin)`. It is a number or a 0-d tensor, and gets no
            gradient.
        return_stats: Whether to return each row's statistics too.

    Returns:
        The loss, in float32, or in float64 if `embeddings` or `weight` is. It is 0-d, or `[B]` with `reduction="none"`.
        With `return_stats=True`, the result is `(loss, stats)`. `stats` is a named tuple of three `[B]` tensors without
        gradients, taken before any margin or rule. `label_cosine` is the cosine to the row's own class, `rival` is the
        nearest other class, and `rival_cosine` is the cosine to that.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If a shape, device or option is wrong. Two rules at once are wrong too. On a CPU, also if a label is
            not below the number of classes; on a GPU that row's loss is NaN.

    Examples:
        >>> embeddings, weight = torch.tensor([[3.0, 4.0]]), torch.eye(2)
        >>> loss, stats = tc.margin_cross_entropy(embeddings, weight, torch.tensor([1]), return_stats=True)
        >>> round(loss.item(), 2)
        11.88
        >>> stats.label_cosine, stats.rival_cosine, stats.rival
        (tensor([0.8000]), tensor([0.6000]), tensor([0]))
    """
    operands = autocast_type(embeddings)
    options = loss_options(fallback, straight_through, sub_centers, label_smoothing, reduction, operands, return_stats)
    inputs = loss_spec.inputs(XP, embeddings, weight, labels, margin_spec.Values(margin, cos_margin, scale))
    rule = whole.rule(inter_top_k, inter_margin, inter_filter, curriculum)
    return whole.loss(XP, inputs, options, rule, reduction)


def cosine_top_k(
    embeddings: Tensor, weight: Tensor, k: int = 1, *, sub_centers: int = 1, exclude: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Find each embedding's `k` nearest classes by cosine, in bounded memory.

    The cosines are computed in float32, or in float64 if either input is, whatever autocast says. They have no
    gradient. A class with a non-finite centre is never chosen.

    Args:
        embeddings: Floats of shape `[B, D]`. They need not be normalised.
        weight: The class centres, or a gallery of embeddings, of shape `[classes * sub_centers, D]`. They need not be
            normalised.
        k: How many classes to return per row, from 1 to 2,048 and at most the number of classes.
        sub_centers: The number of centres per class, from 1 to 64. A class's centres are adjacent rows of `weight`, and
            the nearest one counts.
        exclude: Integers of shape `[B]`. For each row, a class that it may not choose, such as itself in a gallery, or
            a negative number for none.

    Returns:
        `(cosines, classes)`, each of shape `[B, k]`, with the nearest class first and the lower class first on a tie.
        Where no class can be chosen, as for a non-finite embedding, the cosine is NaN and the class is −1.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If a shape, device or option is wrong.

    Examples:
        >>> tc.cosine_top_k(torch.tensor([[3.0, 0.0, 4.0]]), torch.eye(3), k=2)
        (tensor([[0.8000, 0.6000]]), tensor([[2, 0]]))
    """
    return top_k_spec.cosine_top_k(XP, embeddings, weight, k, sub_centers, exclude)


def checked_memory_format(value: torch.memory_format) -> torch.memory_format:
    if value is not torch.contiguous_format and value is not torch.channels_last:
        raise ValueError(f"memory_format must be torch.contiguous_format or torch.channels_last, got {value}")
    return value


def _is_channels_last(memory_format: torch.memory_format) -> bool:
    return checked_memory_format(memory_format) is torch.channels_last


@remembered
def _pooling(geometry: Geometry, own: tuple[Any, ...], pyramid: tuple[Any, ...], last: bool) -> roi_spec.Options:
    """From the options of that geometry's own, any of a pyramid, and whether the result is channels-last."""
    options = _GEOMETRIES[geometry](XP, *own)
    return (roi_spec.over_pyramid(options, *pyramid) if pyramid else options)._replace(channels_last=last)


@remembered
def _volume_pooling(own: tuple[Any, ...], last: bool) -> volume_spec.Options:
    return volume_spec.checked_options(XP, *own)._replace(channels_last=last)


@torch.fx.wrap
def caffe_roi_align(
    input: Tensor,
    rois: Boxes,
    output_size: Size,
    spatial_scale: float = 1.0,
    pad_ratio: float = 0.0,
    interpolation: Interpolation = "bilinear",
    multi_interpolate: bool = False,
    *,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    """Pool boxes of a feature map into a grid of bins, as Caffe's ROIAlign layer does, quirks included.

    A box includes its last pixel, and each bin has one sample, at its centre. **A bilinear sample on or past the map's
    last row or column gives 0.** Weights trained in Caffe rely on that. For new models, use
    [`roi_align`][tricaffe.torch.roi_align].

    Args:
        input: The feature map, of shape `[N, C, H, W]`.
        rois: A tensor of shape `[K, 5]` whose columns are the image's index, x1, y1, x2 and y2, in image pixels. A list
            with one `[L, 4]` tensor per image, without the index, also works. So does a blob of shape `[K, 5, 1, 1]`.
            The boxes get no gradient.
        output_size: The number of bins, as one integer or `(height, width)`.
        spatial_scale: Map pixels per image pixel, such as 1/16 for a map of stride 16.
        pad_ratio: The share of the box's width or height that is first added on each side. Here the width is
            `x2 − x1 + 1`, and likewise the height.
        interpolation: `"bilinear"` or `"bicubic"`. Bicubic uses Keys' kernel with a = −1, and gives no zeros at the
            edge.
        multi_interpolate: Whether a bin is the largest of four samples, at its quarter points, instead of the one at
            its centre.
        memory_format: The result's order in memory: `torch.contiguous_format` or `torch.channels_last`.

    Returns:
        The pooled boxes, of shape `[K, C, height, width]` and of the features' type.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If a shape, device or option is wrong. On a CPU, also if a box is not finite or has an index out of
            range; on a GPU that box gives NaN.

    Examples:
        >>> ramp = torch.arange(8.0).expand(1, 1, 8, 8)  # each pixel holds its column
        >>> tc.caffe_roi_align(ramp, torch.tensor([[0.0, 1, 1, 5, 5]]), (1, 2))
        tensor([[[[2.2500, 4.7500]]]])
    """
    own = _untraced("output_size", output_size), spatial_scale, pad_ratio, interpolation, multi_interpolate
    return roi_spec.pool(XP, [input], rois, None, _pooling("caffe", own, (), _is_channels_last(memory_format)))


@torch.fx.wrap
def roi_align(
    input: Tensor,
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
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    """Pool boxes of a feature map into a grid of bins, as `torchvision.ops.roi_align` does.

    Each box is cut into equal bins, and each bin is the mean of a regular grid of interpolated samples. On a map W
    pixels wide, a sample outside [−1, W] counts as 0, and any other is moved onto the map; the same holds for the
    height. The keyword-only options go beyond torchvision's.

    Args:
        input: The feature map, of shape `[N, C, H, W]`. It may be uint8, bool, int16 or uint16, which gives float32.
        boxes: A tensor of shape `[K, 5]` whose columns are the image's index, x1, y1, x2 and y2, in image pixels.
            Without the index, they may be a list with one `[L, 4]` tensor per image, or a batch of shape `[N, L, 4]`.
        output_size: The number of bins, as one integer or `(height, width)`.
        spatial_scale: Map pixels per image pixel, such as 1/16 for a map of stride 16.
        sampling_ratio: Samples per bin along each axis, up to 256. With 0 or less, it is the bin's size in map pixels,
            rounded up.
        aligned: Whether to move the scaled box back by half a map pixel, so that pixel i spans i to i + 1. If not,
            pixel i is centred on i, and a box counts as at least one map pixel wide and high.
        interpolation: `"bilinear"` or `"bicubic"`. Bicubic uses Keys' kernel with a = −0.75, as `grid_sample` does.
        pad_ratio: The share of the box's width or height that is first added on each side.
        reduction: Whether a bin is the `"mean"` or the `"max"` of its samples.
        box_grad: Whether the boxes' coordinates get a gradient.
        memory_format: The result's order in memory: `torch.contiguous_format` or `torch.channels_last`.

    Returns:
        The pooled boxes, of shape `[K, C, height, width]` and of the features' type. A batch gives `N, L` in place of
        `K`.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If a shape, device or option is wrong. On a CPU, also if a box is not finite or has an index out of
            range; on a GPU that box gives NaN.

    Examples:
        >>> ramp = torch.arange(8.0).expand(1, 1, 8, 8)  # each pixel holds its column
        >>> boxes = torch.tensor([[0.0, 1, 1, 5, 5]])
        >>> tc.roi_align(ramp, boxes, (1, 2))
        tensor([[[[2., 4.]]]])
        >>> tc.roi_align(ramp, boxes, (1, 2), aligned=True)
        tensor([[[[1.5000, 3.5000]]]])
    """
    own = (
        _untraced("output_size", output_size),
        spatial_scale,
        sampling_ratio,
        aligned,
        interpolation,
        pad_ratio,
        reduction,
        box_grad,
    )
    return roi_spec.pool(XP, [input], boxes, None, _pooling("box", own, (), _is_channels_last(memory_format)))


def multiscale_roi_align(
    features: Sequence[Tensor],
    boxes: Boxes,
    output_size: Size,
    scales: Sequence[float],
    sampling_ratio: int = 2,
    aligned: bool = False,
    *,
    canonical_scale: float = 224,
    canonical_level: int = 4,
    levels: Tensor | None = None,
    interpolation: Interpolation = "bilinear",
    pad_ratio: float = 0.0,
    reduction: Reduction = "mean",
    box_grad: bool = False,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    """Pool each box from the map of a feature pyramid that suits its size.

    This is [`roi_align`][tricaffe.torch.roi_align] over several maps at once. A map's level is `−log2(scale)`, rounded.
    A box goes to the coarsest map whose level is at most `canonical_level + log2(sqrt(area) / canonical_scale)`, or
    else to the finest map. If there are several maps to choose from, a box of negative area gives zeros. A map
    without boxes gets a zero gradient.

    Args:
        features: From 1 to 16 maps of shape `[N, C, H, W]`, which may differ in H and W only. The finest comes first,
            unless `levels` is given. They may be uint8, bool, int16 or uint16, which gives float32.
        boxes: A tensor of shape `[K, 5]` whose columns are the image's index, x1, y1, x2 and y2, in image pixels.
            Without the index, they may be a list with one `[L, 4]` tensor per image, or a batch of shape `[N, L, 4]`.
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
        memory_format: The result's order in memory: `torch.contiguous_format` or `torch.channels_last`.

    Returns:
        The pooled boxes, of shape `[K, C, height, width]` and of the features' type. They keep the order of `boxes`. A
        batch gives `N, L` in place of `K`.

    Examples:
        >>> features = [torch.full((1, 1, 64, 64), 8.0), torch.full((1, 1, 32, 32), 16.0)]
        >>> boxes = torch.tensor([[0.0, 0, 0, 100, 100], [0, 0, 0, 300, 300]])
        >>> tc.multiscale_roi_align(features, boxes, 1, scales=[1 / 8, 1 / 16]).flatten()
        tensor([ 8., 16.])
    """
    own = (
        _untraced("output_size", output_size),
        1.0,
        sampling_ratio,
        aligned,
        interpolation,
        pad_ratio,
        reduction,
        box_grad,
    )
    options = _pooling("box", own, (scales, canonical_scale, canonical_level), _is_channels_last(memory_format))
    return roi_spec.pool(XP, roi_spec.map_list(features), boxes, levels, options)


@torch.fx.wrap
def roi_align_rotated(
    input: Tensor,
    boxes: Boxes,
    output_size: Size,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    aligned: bool = True,
    clockwise: bool = False,
    *,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    """Pool rotated boxes of a feature map into a grid of bins, as mmcv's `roi_align_rotated` does.

    The samples are laid out as in [`roi_align`][tricaffe.torch.roi_align], and then turned about the box's centre. Each
    bin is the mean of its bilinear samples. The boxes get no gradient.

    Args:
        input: The feature map, of shape `[N, C, H, W]`. It may be uint8, bool, int16 or uint16, which gives float32.
        boxes: A tensor of shape `[K, 6]` whose columns are the image's index, the centre's x and y, the width and the
            height in image pixels, and the angle in radians. Without the index, they may be a list with one `[L, 5]`
            tensor per image, or a batch of shape `[N, L, 5]`.
        output_size: The number of bins, as one integer or `(height, width)`.
        spatial_scale: Map pixels per image pixel, such as 1/16 for a map of stride 16.
        sampling_ratio: Samples per bin along each axis, or 0 or less for adaptive sampling.
        aligned: Whether to move the scaled box back by half a pixel.
        clockwise: Whether a positive angle turns the box clockwise, in an image whose y axis points down.
        memory_format: The result's order in memory: `torch.contiguous_format` or `torch.channels_last`.

    Returns:
        The pooled boxes, of shape `[K, C, height, width]` and of the features' type. A batch gives `N, L` in place of
        `K`.

    Examples:
        >>> ramp = torch.arange(8.0).expand(1, 1, 8, 8)  # each pixel holds its column
        >>> half_turn = torch.tensor([[0, 3, 3, 4, 4, torch.pi]])
        >>> tc.roi_align_rotated(ramp, half_turn, (1, 2))
        tensor([[[[3.5000, 1.5000]]]])
    """
    own = _untraced("output_size", output_size), spatial_scale, sampling_ratio, aligned, clockwise
    return roi_spec.pool(XP, [input], boxes, None, _pooling("rotated", own, (), _is_channels_last(memory_format)))


@torch.fx.wrap
def multiscale_roi_align_rotated(
    features: Sequence[Tensor],
    boxes: Boxes,
    output_size: Size,
    scales: Sequence[float],
    sampling_ratio: int = 2,
    aligned: bool = True,
    clockwise: bool = False,
    *,
    canonical_scale: float = 224,
    canonical_level: int = 4,
    levels: Tensor | None = None,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    """Pool each rotated box from the map of a feature pyramid that suits its size.

    This is [`roi_align_rotated`][tricaffe.torch.roi_align_rotated] over several maps at once. Boxes go to their maps as
    in [`multiscale_roi_align`][tricaffe.torch.multiscale_roi_align], with width times height as the area.

    Args:
        features: From 1 to 16 maps of shape `[N, C, H, W]`, which may differ in H and W only. The finest comes first,
            unless `levels` is given. They may be uint8, bool, int16 or uint16, which gives float32.
        boxes: A tensor of shape `[K, 6]` whose columns are the image's index, the centre's x and y, the width and the
            height in image pixels, and the angle in radians. Without the index, they may be a list with one `[L, 5]`
            tensor per image, or a batch of shape `[N, L, 5]`.
        output_size: The number of bins, as one integer or `(height, width)`.
        scales: For each map, its pixels per image pixel, such as `[1 / 8, 1 / 16]`.
        sampling_ratio: Samples per bin along each axis, or 0 or less for adaptive sampling.
        aligned: Whether to move the scaled box back by half a pixel.
        clockwise: Whether a positive angle turns the box clockwise, in an image whose y axis points down.
        canonical_scale: The side, in image pixels, of the smallest square box that belongs to `canonical_level`.
        canonical_level: The level of such a box.
        levels: Integers of shape `[K]`, or `[N, L]` for a batch, that give each box's position in `features`, or `None`
            to choose by area.
        memory_format: The result's order in memory: `torch.contiguous_format` or `torch.channels_last`.

    Returns:
        The pooled boxes, of shape `[K, C, height, width]` and of the features' type. They keep the order of `boxes`. A
        batch gives `N, L` in place of `K`.

    Examples:
        >>> features = [torch.full((1, 1, 64, 64), 8.0), torch.full((1, 1, 32, 32), 16.0)]
        >>> boxes = torch.tensor([[0, 256, 256, 100, 100, 0.5], [0, 256, 256, 300, 300, 0.5]])
        >>> tc.multiscale_roi_align_rotated(features, boxes, 1, scales=[1 / 8, 1 / 16]).round().flatten()
        tensor([ 8., 16.])
    """
    own = _untraced("output_size", output_size), 1.0, sampling_ratio, aligned, clockwise
    options = _pooling("rotated", own, (scales, canonical_scale, canonical_level), _is_channels_last(memory_format))
    return roi_spec.pool(XP, roi_spec.map_list(features), boxes, levels, options)


def is_channels_last_3d(value: torch.memory_format) -> bool:
    if value not in (torch.contiguous_format, torch.channels_last_3d, torch.channels_last):
        raise ValueError(f"memory_format must be torch.contiguous_format or torch.channels_last_3d, got {value}")
    return value is not torch.contiguous_format


@torch.fx.wrap
def roi_align_3d(
    input: Tensor,
    boxes: Boxes,
    output_size: Size,
    spatial_scale: float | Sequence[float] = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    """Pool boxes of a volume into a three-dimensional grid of bins.

    Each bin is the mean of a regular grid of trilinear samples. Along each axis they follow the rules of
    [`roi_align`][tricaffe.torch.roi_align]. The volume's gradient has the same bits on every run, and the boxes get
    none.

    Args:
        input: The volume, of shape `[N, C, D, H, W]`. It may be uint8, bool, int16 or uint16, which gives float32.
        boxes: A tensor of shape `[K, 7]` whose columns are the image's index, x1, y1, z1, x2, y2 and z2, in image
            voxels. x runs along W, and z along D. Without the index, they may be a list with one `[L, 6]` tensor per
            image, or a batch of shape `[N, L, 6]`.
        output_size: The number of bins, as one integer or `(depth, height, width)`.
        spatial_scale: Voxels of `input` per image voxel, as one number or `(depth, height, width)`.
        sampling_ratio: Samples per bin along each axis, or 0 or less for adaptive sampling.
        aligned: Whether to move the scaled box back by half a pixel.
        memory_format: The result's order in memory: `torch.contiguous_format` or `torch.channels_last_3d`.

    Returns:
        The pooled boxes, of shape `[K, C, depth, height, width]` and of the volume's type. A batch gives `N, L` in
        place of `K`.

    Examples:
        >>> ramp = torch.arange(8.0)[:, None, None].expand(1, 1, 8, 8, 8)  # each voxel holds its slice
        >>> tc.roi_align_3d(ramp, torch.tensor([[0.0, 0, 0, 1, 4, 4, 5]]), (2, 1, 1)).flatten()
        tensor([2., 4.])
    """
    options = _volume_pooling(
        (_untraced("output_size", output_size), spatial_scale, sampling_ratio, aligned),
        is_channels_last_3d(memory_format),
    )
    return volume_spec.pool(XP, input, boxes, options)


def paste_masks(
    masks: Tensor, boxes: Tensor, image_size: Sequence[int] | Tensor, *, threshold: float | None = None
) -> Tensor:
    """Stretch each mask over its box, on an image of its own. This is RoIAlign's way back.

    Column `j` reads its mask at `(j + 0.5 − x1) · w / (x2 − x1) − 0.5`, and rows alike. The interpolation is bilinear,
    with zeros beyond the mask, as in `grid_sample`. An empty or inverted box pastes nothing. There is no gradient.

    Args:
        masks: Floats of shape `[K, h, w]` or `[K, 1, h, w]`.
        boxes: Of shape `[K, 4]`: x1, y1, x2 and y2, in the image's pixels.
        image_size: `(H, W)`. A tensor is read on the host.
        threshold: If given, the result is `value >= threshold`, and no float image is made. It must be above 0.

    Returns:
        The images, `[K, H, W]` or `[K, 1, H, W]`. They have the masks' type, or are bool with a `threshold`.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If a shape, device or option is wrong. With value checks on, also if a box is not finite; without
            them, its image is NaN, or all false.

    Examples:
        >>> tc.paste_masks(torch.ones(1, 2, 2), torch.tensor([[1, 0, 3, 1]]), (1, 4), threshold=0.5)
        tensor([[[False,  True,  True, False]]])
    """
    return paste_spec.paste(XP, masks, boxes, _untraced("image_size", image_size), threshold)


def locate_keypoints(heatmaps: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Find the peak that each heatmap would have if it were resized to its box, without storing it so.

    A box's side is `s = max(x2 − x1, 1)`, and has `n = ⌈s⌉` pixels, of which pixel `j` is at `x1 + (j + 0.5) · s / n`.
    The resize is that of `F.interpolate(mode="bicubic")`. The first in row order wins a tie. There is no gradient.

    Args:
        heatmaps: Floats of shape `[K, P, h, w]`. One that is not finite gives NaN.
        boxes: Of shape `[K, 4]`: x1, y1, x2 and y2, in the image's pixels.

    Returns:
        The points as (x, y), of shape `[K, P, 2]`, and their values, of shape `[K, P]`. Both are float32, or float64
        for float64 heatmaps.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If a shape or device is wrong. With value checks on, also if a box is not finite or has a side over
            16,384; without them, its results are NaN.

    Examples:
        >>> tc.locate_keypoints(torch.tensor([[[[0.0, 0, 1]]]]), torch.tensor([[10, 20, 13, 21]]))
        (tensor([[[12.5000, 20.5000]]]), tensor([[1.]]))
    """
    return keypoints_spec.locate(XP, heatmaps, boxes)
