"""The loss with its classes split over several devices: what PyTorch and JAX share.

Every shard sees the whole batch, and gives two numbers per row: the loss and the log-sum-exp over its own classes.
A search for the nearest classes takes each shard's nearest, and then the nearest of those.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .. import checks
from ..cosines.spec import OPERANDS
from ..margin import spec as margin_spec
from ..primitive import Framework, Tensor, accumulator, outline
from ..top_k import spec as top_k_spec
from . import spec, whole
from .spec import ABSENT

OnCentres = Callable[[Tensor], Sequence[Tensor]]


class Split(NamedTuple):
    """Consecutive classes, `size` to a shard until they run out, as `torch.chunk` and a padded JAX array have them."""

    classes: int
    size: int

    def count(self, shard: int) -> int:
        return min(max(self.classes - shard * self.size, 0), self.size)


class Shard(NamedTuple):
    """One device's part, and its ways to the others. Those carry no gradient."""

    split: Split
    index: Tensor
    to_all: Callable[[Tensor], Tensor]  # [...] on each shard becomes [shards, ...]
    to_owners: Callable[[Tensor], Tensor]  # [all rows, ...] on each shard becomes [shards, own rows, ...]
    # Calls a function with the weight less its padding. The function may not reach other shards.
    unpadded: Callable[[OnCentres, Tensor], Sequence[Tensor]] = lambda function, weight: function(weight)
    chosen: Tensor = None  # under sampling: the local classes in use, rising

    def class_numbers(self, xp: Framework, found: Tensor) -> Tensor:
        """Numbers over all classes, from those among the centres in use. -1 stays."""
        local = found if self.chosen is None else self.chosen[found]
        return xp.np.where(found < 0, -1, local + self.index * self.split.size)


def _described(xp: Framework, *arrays: Tensor) -> list[Tensor]:
    return [x if x is None else outline(xp, x) for x in arrays]


def checked(
    xp: Framework,
    embeddings: Tensor,
    weight: Tensor,
    labels: Tensor,
    values: margin_spec.Values,
    options: spec.Options,
    rule: whole.Rule,
) -> spec.Inputs:
    """Check one device's arguments before any leaves it."""
    inputs = spec.inputs(xp, embeddings, weight, labels, values)
    spec.outputs(options, *_described(xp, *inputs))
    inputs = whole.with_rule(xp, inputs, rule)
    if rule.name:
        checks.shape(spec.RULES[rule.name], _described(xp, inputs.rule_value)[0])
    return inputs


def checked_search(
    xp: Framework, embeddings: Tensor, weight: Tensor, exclude: Tensor | None, options: top_k_spec.Options
) -> tuple[Tensor, Tensor, Tensor]:
    """As `checked`, for `nearest`."""
    arrays = top_k_spec.inputs(xp, embeddings, weight, exclude)
    top_k_spec.outputs(options, *_described(xp, *arrays))
    return arrays


def widened(xp: Framework, embeddings: Tensor, options: spec.Options) -> tuple[Tensor, spec.Options]:
    """16-bit embeddings as float32, so that the shards' gradients are added before they are rounded.

    The matrix products still read 16 bits.
    """
    dtype = xp.dtype(embeddings)
    if dtype == accumulator(dtype):
        return embeddings, options
    return xp.cast(embeddings, "float32"), options._replace(
        operands=options.operands or checks.choice("operands", dtype, OPERANDS)
    )


def local_labels(xp: Framework, labels: Tensor, split: Split, shard: Tensor) -> Tensor:
    """Labels counted from the shard's first class: `split.size` for another shard's, and -1 if ignored or bad."""
    labelled, _ = margin_spec.sort_labels(labels, split.classes)
    return xp.np.where(labelled, xp.np.where(labels // split.size == shard, labels % split.size, split.size), -1)


def _or_one_class(xp: Framework, weight: Tensor, sub_centers: int, value: float) -> Tensor:
    """The ops need a class, so a shard without any makes one up. No search finds one of NaN."""
    if weight.shape[0]:
        return weight
    return xp.np.concatenate([weight, xp.zeros((sub_centers, weight.shape[1]), xp.dtype(weight), weight) + value])


def _from_label_shard(xp: Framework, stacked: Tensor) -> Tensor:
    """From [shards, ...], which is NaN on all shards but at most one."""
    found = stacked == stacked
    return xp.np.where(found.any(0), xp.np.where(found, stacked, 0).sum(0), math.nan)


def _best(xp: Framework, cosines: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The index of each row's k nearest in the shards' nearest, [shards, rows, k]. NaN comes last.

    Shards hold rising classes and each has broken its own ties, so a stable sort puts the lower class first.
    """
    np, (count, rows, k) = xp.np, cosines.shape
    distances = np.moveaxis(np.where(cosines == cosines, -cosines, math.inf), 0, 1).reshape((rows, count * k))
    order = np.argsort(distances, stable=True)[:, :k]
    return order // k, xp.arange(rows, cosines)[:, None], order % k


def _merged(xp: Framework, shard: Shard, cosines: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    """The device's own rows' nearest over all shards, from all rows' nearest on this one."""
    cosines, classes = shard.to_owners(cosines), shard.to_owners(shard.class_numbers(xp, classes))
    best = _best(xp, cosines)
    return cosines[best], classes[best]


def nearest(
    xp: Framework, shard: Shard, embeddings: Tensor, weight: Tensor, exclude: Tensor | None, options: top_k_spec.Options
) -> tuple[Tensor, Tensor]:
    """`cosine_top_k` for the device's own rows, from all rows' embeddings and signed `exclude`."""
    if exclude is not None:
        embeddings = xp.np.where((exclude >= shard.split.classes)[:, None], math.nan, embeddings)  # it finds no class
        local = local_labels(xp, exclude, shard.split, shard.index)
        exclude = xp.np.where(local == shard.split.size, -1, local)

    def search(centres: Tensor) -> Sequence[Tensor]:
        centres = _or_one_class(xp, centres, options.sub_centers, math.nan)
        return top_k_spec.nearest(xp, embeddings, centres, exclude, options)

    return _merged(xp, shard, *shard.unpadded(search, xp.stopped(weight)))


def label_cosines(xp: Framework, shard: Shard, inputs: spec.Inputs, sub_centers: int) -> tuple[Tensor, Tensor]:
    """`whole.label_cosines` for all rows, on every shard. Here and below, `inputs` hold all rows and local labels."""

    def own(centres: Tensor) -> Sequence[Tensor]:
        centres = _or_one_class(xp, centres, sub_centers, math.nan)
        return whole.label_cosines(xp, inputs._replace(weight=centres), sub_centers)

    both = xp.np.stack(shard.unpadded(own, xp.stopped(inputs.weight)))
    cosines, bounds = _from_label_shard(xp, shard.to_all(both))
    return cosines, bounds


def _picks(xp: Framework, shard: Shard, inputs: spec.Inputs, options: spec.Options, count: int) -> Tensor:
    """Of each row's `count` nearest other classes over all shards, those on this one, and -1 for the rest."""

    def search(centres: Tensor) -> Sequence[Tensor]:
        centres = _or_one_class(xp, centres, options.sub_centers, math.nan)
        return whole.nearest_others(xp, inputs._replace(weight=centres), options, count)

    cosines, classes = shard.unpadded(search, xp.stopped(inputs.weight))
    owners, rows, places = _best(xp, shard.to_all(cosines))
    return xp.np.where(owners == shard.index, classes[rows, places], -1)


def partial(
    xp: Framework, shard: Shard, inputs: spec.Inputs, options: spec.Options, rule: whole.Rule, classes: int
) -> Sequence[Tensor]:
    """A shard's [2, B] losses and log-sum-exps, then its stats if wanted. `classes` counts all shards' in use."""
    options = options._replace(mean=False, shard_of=(classes,), rule=rule.name)
    if rule.name == "top_k":
        inputs = inputs._replace(picks=_picks(xp, shard, inputs, options, rule.picks))
    elif rule.name == "curriculum" and inputs.bounds is None:
        inputs = inputs._replace(bounds=label_cosines(xp, shard, inputs, options.sub_centers)[1])

    def loss(centres: Tensor) -> Sequence[Tensor]:
        # A class that no row uses keeps every input in the graph, and so the shard in backward's collectives.
        empty, weight = centres.shape[0] == 0, _or_one_class(xp, centres, options.sub_centers, 0.0)
        labels = inputs.labels * 0 - 1 if empty else inputs.labels
        results, stats = whole.fused(xp, inputs._replace(weight=weight, labels=labels), options)
        both = xp.np.stack([results.losses, results.log_sums])
        if empty and stats is not None:
            stats = stats._replace(rival_cosine=stats.rival_cosine * math.nan, rival=stats.rival * 0 - 1)
        return both + ABSENT if empty else both, *(stats or ())

    return shard.unpadded(loss, inputs.weight)


def combined_stats(xp: Framework, shard: Shard, stats: whole.Stats, labels: Tensor) -> whole.Stats:
    """The stats of the device's own rows, whose `labels` these are, from the shard's stats of all rows."""
    np, (_, bad) = xp.np, margin_spec.sort_labels(labels, shard.split.classes)
    cosine, rival = (x[:, 0] for x in _merged(xp, shard, stats.rival_cosine[:, None], stats.rival[:, None]))
    cosine = np.where(bad, math.nan, np.where(rival < 0, -math.inf, cosine))
    return whole.Stats(_from_label_shard(xp, shard.to_owners(stats.label_cosine)), cosine, np.where(bad, -1, rival))


def combined(xp: Framework, gathered: Tensor, labels: Tensor, split: Split, options: spec.Options) -> Tensor:
    """Each row's loss over all classes, from every shard's `partial` ones, [shards, 2, rows].

    It is the loss on the label's shard plus what the others add. No large terms cancel in that form, so a
    well-classified row keeps the digits of its loss and of its gradient.
    """
    np = xp.np
    labelled, bad = margin_spec.sort_labels(labels, split.classes)
    owns = xp.arange(gathered.shape[0], labels)[:, None] == labels // split.size
    losses, log_sums = gathered[:, 0], gathered[:, 1]
    own_loss, own_log_sum = np.where(owns[:, None], gathered, 0).sum(0)
    others = np.where(owns, ABSENT, log_sums)
    top = np.amax(others, 0)
    gap = top + np.log(np.exp(others - top).sum(0)) - own_log_sum
    total = own_loss + np.logaddexp(gap, np.zeros_like(gap))
    if options.label_smoothing:  # away from the label, loss minus log-sum-exp is the shard's smoothing term
        total = total + np.where(owns, 0, losses - log_sums).sum(0)
    return np.where(bad, float("nan"), np.where(labelled, total, 0))


def counted(xp: Framework, labels: Tensor, classes: int) -> Tensor:
    """The number of rows that the mean is over."""
    return margin_spec.sort_labels(labels, classes)[0].sum()
