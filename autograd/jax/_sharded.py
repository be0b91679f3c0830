"""The margin loss with its classes split over a mesh axis."""

import functools
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from tricaffe.ops import checks
from tricaffe.ops.margin.spec import Values, signed_labels, verify_labels
from tricaffe.ops.margin_loss import shards, spec
from tricaffe.ops.portable import SWITCH

from ._arrays import XP
from ._framework import _equally_varying


def _device_count(axis_name: Hashable) -> int:
    try:
        return lax.axis_size(axis_name)
    except NameError:
        raise ValueError(f"axis_name must name an axis of an enclosing jax.shard_map, got {axis_name!r}") from None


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
    fallback: str = "linear",
    straight_through: bool = False,
    sub_centers: int = 1,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> jax.Array:
    """`margin_cross_entropy` inside `jax.shard_map`, with the batch and the classes both split over `axis_name`.

    Each device passes its rows of the batch and of the weight; labels count over all classes. The mean and the sum
    cover the whole batch and are the same on every device; "none" gives the device's own rows. Classes from
    `num_classes` on are padding: they are never read, and their gradient is zero.
    """
    options = spec.options(fallback, straight_through, sub_centers, label_smoothing, reduction)
    inputs = shards.checked(XP, embeddings, weight, labels, Values(margin, cos_margin, scale), options)
    labels = inputs.labels
    devices, size = _device_count(axis_name), np.shape(weight)[0] // options.sub_centers
    split = shards.Split(devices * size if num_classes is None else checks.integer("num_classes", num_classes), size)
    checks.within("num_classes", split.classes, 1, devices * size)
    gather = functools.partial(lax.all_gather, axis_name=axis_name, tiled=True)
    if not SWITCH.on and checks.value_checks_on(
        default=False
    ):  # on every device: one that failed alone would leave the rest waiting
        jax.debug.callback(lambda every: verify_labels(np.asarray(every), split.classes), gather(labels))

    shard = lax.axis_index(axis_name)
    own_labels = signed_labels(XP, labels, split.classes)
    embeddings, options = shards.widened(XP, jnp.asarray(embeddings), options)
    # Marking an input as varying puts a sum over devices in backward, which must stay outside the branches.
    operands = _equally_varying(
        [
            gather(embeddings),
            jnp.asarray(weight),
            shards.local_labels(XP, gather(own_labels), split, shard),
            *(gather(x) if x.ndim else jnp.asarray(x) for x in inputs.values),
        ]
    )

    def over(count: int, embeddings: jax.Array, weight: jax.Array, labels: jax.Array, *values: jax.Array) -> jax.Array:
        centres = weight[: count * options.sub_centers]
        return shards.statistics(XP, embeddings, centres, labels, values, options, split.classes)

    # Shapes are static, so each class count that occurs (full, partly padding, all padding) is a branch.
    counts = [split.count(i) for i in range(devices)]
    kinds = sorted(set(counts))
    kind = jnp.asarray([kinds.index(count) for count in counts])[shard]
    statistics = lax.switch(kind, [functools.partial(over, count) for count in kinds], *operands)

    gathered = lax.all_to_all(statistics[None], axis_name, split_axis=2, concat_axis=0, tiled=True)
    losses = shards.combined(XP, gathered, own_labels, split, options)
    if reduction == "none":
        return losses
    total, rows = lax.psum((losses.sum(), shards.counted(XP, own_labels, split.classes)), axis_name)
    return total / jnp.maximum(rows, 1) if options.mean else total
