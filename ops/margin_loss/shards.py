"""The loss with its classes split over several devices: what PyTorch and JAX share.

Every shard sees the whole batch, and gives two numbers per row: the loss and the log-sum-exp over its own classes.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ..margin import spec as margin_spec
from ..primitive import Array, Framework, Tensor, accumulator
from . import head, spec
from .spec import ABSENT


class Split(NamedTuple):
    """Consecutive classes, `size` to a shard until they run out, as `torch.chunk` and a padded JAX array have them."""

    classes: int
    size: int

    def count(self, shard: int) -> int:
        return min(max(self.classes - shard * self.size, 0), self.size)


def checked(
    xp: Framework, embeddings: Tensor, weight: Tensor, labels: Tensor, values: margin_spec.Values, options: spec.Options
) -> spec.Inputs:
    """Check one device's arguments before any leaves it."""
    inputs = spec.inputs(xp, embeddings, weight, labels, values)
    spec.outputs(options, *(x if x is None else Array(tuple(x.shape), xp.dtype(x)) for x in inputs))
    return inputs


def widened(xp: Framework, embeddings: Tensor, options: spec.Options) -> tuple[Tensor, spec.Options]:
    """16-bit embeddings as float32, so that the shards' gradients are added before they are rounded.

    The matrix products still read 16 bits.
    """
    dtype = xp.dtype(embeddings)
    if dtype == accumulator(dtype):
        return embeddings, options
    return xp.cast(embeddings, "float32"), options._replace(operands=options.operands or dtype)


def local_labels(xp: Framework, labels: Tensor, split: Split, shard: Tensor) -> Tensor:
    """Labels counted from the shard's first class: `split.size` for another shard's, and -1 if ignored or bad."""
    labelled, _ = margin_spec.sort_labels(labels, split.classes)
    return xp.np.where(labelled, xp.np.where(labels // split.size == shard, labels % split.size, split.size), -1)


def statistics(
    xp: Framework,
    embeddings: Tensor,
    weight: Tensor,
    labels: Tensor,
    values: Sequence[Tensor],
    options: spec.Options,
    classes: int,
) -> Tensor:
    """A shard's [2, B] losses and log-sum-exps, from local labels. `classes` counts those in use on all shards."""
    empty = weight.shape[0] == 0
    if empty:  # one class that no row uses keeps every input in the graph, and so the shard in backward's collectives
        unused = xp.zeros((options.sub_centers, weight.shape[1]), xp.dtype(weight), weight)
        weight, labels = xp.np.concatenate([weight, unused]), xp.np.full_like(labels, -1)
    options = options._replace(mean=False, shard_of=(classes,))
    results, _ = head.fused(xp, spec.inputs(xp, embeddings, weight, labels, margin_spec.Values(*values)), options)
    both = xp.np.stack([results.losses, results.log_sums])
    return both + ABSENT if empty else both


def combined(xp: Framework, gathered: Tensor, labels: Tensor, split: Split, options: spec.Options) -> Tensor:
    """Each row's loss over all classes, from every shard's statistics [shards, 2, rows].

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
