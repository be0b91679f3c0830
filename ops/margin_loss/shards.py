"""The loss with its classes split over several devices: what PyTorch and JAX share."""

from collections.abc import Callable
from typing import Any

from ..margin.spec import sort_labels
from ..primitive import Framework, Tensor
from . import spec


def local_labels(xp: Framework, labels: Tensor, first: Any, count: int, classes: int) -> Tensor:
    """Labels counted from `first`: `count` where another shard has the class, and -1 for an ignored or bad row."""
    labelled, _ = sort_labels(xp.np, labels, classes)
    mine = (labels >= first) & (labels < first + count)
    return xp.np.where(labelled, xp.np.where(mine, labels - first, count), -1)


def combined(
    xp: Framework,
    labels: Tensor,
    classes: int,
    row_losses: tuple[Tensor, Tensor],
    gather: Callable[[Tensor], Tensor],
) -> Tensor:
    """Each row's loss over all shards. `gather` stacks an array from every shard; two numbers per row cross it."""
    labelled, bad = sort_labels(xp.np, labels, classes)
    both = gather(xp.np.stack(row_losses))
    losses, log_sums = both[:, 0], both[:, 1]
    top = xp.np.amax(log_sums, 0)
    # A shard's loss is its log-sum-exp minus its own logits' share, and those shares add up.
    total = xp.np.log(xp.np.exp(log_sums - top).sum(0)) + (top + (losses - log_sums).sum(0))
    return xp.np.where(labelled, total, xp.np.where(bad, float("nan"), xp.np.zeros_like(total)))


def shard_options(options: spec.Options, classes: int) -> spec.Options:
    return options._replace(mean=False, shard_of=(classes,))
