"""The margin loss and the nearest classes, with the classes split over a mesh axis."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from tricaffe.ops import checks
from tricaffe.ops.margin.spec import Fallback, Values, signed_labels, verify_labels
from tricaffe.ops.margin_loss import shards, spec, whole
from tricaffe.ops.margin_loss.spec import LossReduction
from tricaffe.ops.portable import SWITCH
from tricaffe.ops.top_k import spec as top_k_spec

from ._arrays import XP
from ._framework import _equally_varying


def _device_count(axis_name: Hashable) -> int:
    try:
        return lax.axis_size(axis_name)
    except NameError:
        raise ValueError(f"axis_name must name an axis of an enclosing jax.shard_map, got {axis_name!r}") from None


def _shard(axis_name: Hashable, weight: jax.Array, sub_centers: int, num_classes: int | None) -> shards.Shard:
    devices, size = _device_count(axis_name), weight.shape[0] // sub_centers
    split = shards.Split(devices * size if num_classes is None else checks.integer("num_classes", num_classes), size)
    checks.within("num_classes", split.classes, 1, devices * size)
    index, counts = lax.axis_index(axis_name), [split.count(i) for i in range(devices)]

    def unpadded(function: shards.OnCentres, weight: jax.Array) -> Sequence[jax.Array]:
        """Shapes are static, so each class count that occurs (full, partly padding, all padding) is a branch."""
        kinds = sorted(set(counts))
        branches = [lambda x, count=count: function(x[: count * sub_centers]) for count in kinds]
        return lax.switch(jnp.asarray([kinds.index(count) for count in counts])[index], branches, weight)

    def to_owners(x: jax.Array) -> jax.Array:
        return lax.all_to_all(x[None], axis_name, split_axis=1, concat_axis=0, tiled=True)

    return shards.Shard(split, index, functools.partial(lax.all_gather, axis_name=axis_name), to_owners, unpadded)


def _verify(name: str, labels: ArrayLike, axis_name: Hashable, classes: int) -> None:
    """On every device: one that failed alone would leave the rest waiting."""
    if not SWITCH.on and checks.value_checks_on(default=False):
        every = lax.all_gather(labels, axis_name, tiled=True)
        jax.debug.callback(lambda x: verify_labels(np.asarray(x), classes, name), every)


def sharded_margin_cross_entropy(
    embeddings: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    margin: ArrayLike = 0.5,
    *,
    axis_name: Hashable,
    num_classes: int | None = None,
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
    """Compute the ArcFace or CosFace loss inside `jax.shard_map`, with the batch and the classes split over devices.

    Each device owns consecutive classes. If the devices do not divide the classes, pad the weight at its end and pass
    `num_classes`; the padding gets a zero gradient. As with `lax.psum`, gradients taken inside `jax.pmap` or with
    `check_vma=False` are multiplied by the device count.

    It computes what [`margin_cross_entropy`][tricaffe.jax.margin_cross_entropy] does.

    Args:
        embeddings: This device's rows, as floats of shape `[B, D]`.
        weight: This device's centres, of shape `[classes per device * sub_centers, D]`.
        labels: Each row's class among those of all devices, as integers of shape `[B]` or `[B, 1]`. A row with a
            negative label is ignored.
        margin: The angle added at the label, in radians: one value, or one per row of this device.
        axis_name: The mesh axis, or a tuple of axes, that splits both the batch and the classes.
        num_classes: The number of classes on all devices, or `None` if `weight` has no padding. Classes from this
            number on are never read.
        cos_margin: What is then subtracted from the label's cosine, as in CosFace. It is a number, a 0-d array, or an
            array with one value per row.
        scale: The factor that turns cosines into logits. It is a number or a 0-d array.
        fallback: What replaces `cos(θ + margin)` at large angles: `"linear"`, `"continuous"`, `"easy"`, `"clip"` or
            `"none"`. [`angular_margin`][tricaffe.jax.angular_margin] describes them.
        straight_through: Whether backward treats the margin as a constant offset, as insightface does. The values do
            not change, and the slope at the label is `scale`.
        sub_centers: The number of centres per class, from 1 to 64. A class's centres are adjacent rows of `weight`, and
            the nearest one counts.
        label_smoothing: The share of the target, from 0 to 1, that is spread evenly over the classes.
        reduction: `"mean"` over the rows that are not ignored, `"sum"`, or `"none"` for a loss per row. The mean of no
            rows is 0.
        inter_top_k: How many of each row's nearest other classes get `inter_margin`, from 0 to 32.
        inter_margin: The angle, in radians, by which those classes are moved nearer. Their cosine becomes `cos(θ −
            inter_margin)`. It is a number or a 0-d array, and gets no gradient.
        inter_filter: Another class's cosine counts as 0 if it is above this. 0 turns the filter off.
        curriculum: CurricularFace's `t`, or `None` to turn that rule off. Another class's cosine `c` becomes `c * (t +
            c)` if it is above the label's `cos(θ + margin)`. It is a number or a 0-d array, and gets no gradient.
        return_stats: Whether to return each row's statistics too.

    Returns:
        The mean or sum over the whole batch, which is the same on every device, or this device's `[B]` losses with
        `reduction="none"`. With `return_stats=True`, the result is `(loss, stats)`, and `stats` describes this device's
        rows.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If a shape or option is wrong, or `axis_name` is not an axis of an enclosing `jax.shard_map`.

    Examples:
        >>> mesh = jax.sharding.Mesh(jax.devices()[:1], ("x",))  # or more devices
        >>> @jax.jit
        ... @jax.shard_map(mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P())
        ... def loss(embeddings, weight, labels):
        ...     return tj.sharded_margin_cross_entropy(embeddings, weight, labels, axis_name="x")
        >>> round(float(loss(jnp.array([[3.0, 4.0]]), jnp.eye(2), jnp.array([1]))), 2)
        11.88
    """
    options = spec.options(fallback, straight_through, sub_centers, label_smoothing, reduction)
    rule = whole.rule(inter_top_k, inter_margin, inter_filter, curriculum)
    own = shards.checked(XP, embeddings, weight, labels, Values(margin, cos_margin, scale), options, rule)
    options = options._replace(stats=checks.flag("return_stats", return_stats))
    shard = _shard(axis_name, own.weight, options.sub_centers, num_classes)
    split, gather = shard.split, functools.partial(lax.all_gather, axis_name=axis_name, tiled=True)
    _verify("labels", own.labels, axis_name, split.classes)

    own_labels = signed_labels(XP, own.labels, split.classes)
    embeddings, options = shards.widened(XP, jnp.asarray(own.embeddings), options)
    # Marking an input as varying puts a sum over devices in backward, which must stay outside the branches.
    operands = _equally_varying(
        [
            gather(embeddings),
            jnp.asarray(own.weight),
            shards.local_labels(XP, gather(own_labels), split, shard.index),
            *(gather(x) if x.ndim else jnp.asarray(x) for x in (*own.values, own.rule_value) if x is not None),
        ]
    )
    partial, *stats = shards.partial(XP, shard, spec.Inputs(*operands), options, rule, split.classes)

    gathered = lax.all_to_all(partial[None], axis_name, split_axis=2, concat_axis=0, tiled=True)
    loss = shards.combined(XP, gathered, own_labels, split, options)
    if reduction != "none":
        total, rows = lax.psum((loss.sum(), shards.counted(XP, own_labels, split.classes)), axis_name)
        loss = total / jnp.maximum(rows, 1) if options.mean else total
    return (loss, shards.combined_stats(XP, shard, whole.Stats(*stats), own_labels)) if stats else loss


def sharded_cosine_top_k(
    embeddings: ArrayLike,
    weight: ArrayLike,
    k: int = 1,
    *,
    axis_name: Hashable,
    num_classes: int | None = None,
    sub_centers: int = 1,
    exclude: ArrayLike | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Find each embedding's `k` nearest classes inside `jax.shard_map`, with the classes split over devices.

    This is [`cosine_top_k`][tricaffe.jax.cosine_top_k], with the batch and the weight split as in
    [`sharded_margin_cross_entropy`][tricaffe.jax.sharded_margin_cross_entropy].

    Args:
        embeddings: This device's rows, as floats of shape `[B, D]`.
        weight: This device's centres, of shape `[classes per device * sub_centers, D]`.
        k: How many classes to return per row, from 1 to 2,048 and at most the number of classes.
        axis_name: The mesh axis, or a tuple of axes, that splits both the batch and the classes.
        num_classes: The number of classes on all devices, or `None` if `weight` has no padding. Classes from this
            number on are never read.
        sub_centers: The number of centres per class, from 1 to 64. A class's centres are adjacent rows of `weight`, and
            the nearest one counts.
        exclude: For each of this device's rows, a class that it may not choose, or a negative number for none.

    Returns:
        `(cosines, classes)` for this device's rows, each of shape `[B, k]`, with the nearest class first. Classes are
        numbered over all devices.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If a shape or option is wrong, or `axis_name` is not an axis of an enclosing `jax.shard_map`.

    Examples:
        >>> mesh = jax.sharding.Mesh(jax.devices()[:1], ("x",))  # or more devices
        >>> @jax.jit
        ... @jax.shard_map(mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
        ... def nearest(embeddings, weight):
        ...     return tj.sharded_cosine_top_k(embeddings, weight, k=2, axis_name="x")
        >>> cosines, classes = nearest(jnp.array([[3.0, 0.0, 4.0]]), jnp.eye(3))
        >>> classes.tolist()
        [[2, 0]]
    """
    options = top_k_spec.options(k, sub_centers)
    rows, centres, exclude = shards.checked_search(XP, embeddings, weight, exclude, options)
    shard = _shard(axis_name, centres, options.sub_centers, num_classes)
    top_k_spec.check_k(XP, options.k, shard.split.classes)
    gather = functools.partial(lax.all_gather, axis_name=axis_name, tiled=True)
    arrays = [gather(jnp.asarray(rows)), jnp.asarray(centres)]
    if exclude is not None:
        _verify("exclude", exclude, axis_name, shard.split.classes)
        arrays.append(gather(signed_labels(XP, exclude, shard.split.classes)))
    rows, centres, *excluded = _equally_varying(arrays)
    return shards.nearest(XP, shard, rows, centres, next(iter(excluded), None), options)
