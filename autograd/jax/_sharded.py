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
from tricaffe.ops.margin.spec import Values, signed_labels, verify_labels
from tricaffe.ops.margin_loss import head, shards, spec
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
    inter_top_k: int = 0,
    inter_margin: ArrayLike = 0.06,
    inter_filter: float = 0.0,
    curriculum: ArrayLike | None = None,
    return_stats: bool = False,
) -> Any:
    """`margin_cross_entropy` inside `jax.shard_map`, with the batch and the classes both split over `axis_name`.

    Each device passes its rows of the batch and of the weight; labels count over all classes. The mean and the sum
    cover the whole batch and are the same on every device; "none" and the stats give the device's own rows. Classes
    from `num_classes` on are padding: they are never read, and their gradient is zero.

    As with `lax.psum`, gradients taken inside `jax.pmap` or `check_vma=False` are multiplied by the device count.
    """
    options = spec.options(fallback, straight_through, sub_centers, label_smoothing, reduction)
    rule = head.rule(inter_top_k, inter_margin, inter_filter, curriculum)
    own = shards.checked(XP, embeddings, weight, labels, Values(margin, cos_margin, scale), options, rule)
    options = options._replace(stats=checks.flag("return_stats", return_stats))
    shard = _shard(axis_name, own.weight, options.sub_centers, num_classes)
    split, gather = shard.split, functools.partial(lax.all_gather, axis_name=axis_name, tiled=True)
    if not SWITCH.on and checks.value_checks_on(default=False):
        # On every device: one that failed alone would leave the rest waiting.
        jax.debug.callback(lambda every: verify_labels(np.asarray(every), split.classes), gather(own.labels))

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
    return (loss, shards.combined_stats(XP, shard, head.Stats(*stats), own_labels)) if stats else loss


def sharded_cosine_top_k(
    embeddings: ArrayLike,
    weight: ArrayLike,
    k: int = 1,
    *,
    axis_name: Hashable,
    num_classes: int | None = None,
    sub_centers: int = 1,
) -> tuple[jax.Array, jax.Array]:
    """`cosine_top_k` inside `jax.shard_map`, split as `sharded_margin_cross_entropy` is.

    It gives (cosines, classes) for the device's own rows. Classes count over all devices.
    """
    options = top_k_spec.options(k, sub_centers)
    rows, centres = map(jnp.asarray, shards.checked_search(XP, embeddings, weight, options))
    shard = _shard(axis_name, centres, options.sub_centers, num_classes)
    top_k_spec.check_k(options.k, shard.split.classes)
    rows, centres = _equally_varying([lax.all_gather(rows, axis_name, tiled=True), centres])
    return shards.nearest(XP, shard, rows, centres, options)
