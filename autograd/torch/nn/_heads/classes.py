"""Read a head's classes, and move them into a head with other classes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tricaffe.ops import checks
from tricaffe.ops.arrays import CPU_ENTRIES, DEVICE_ENTRIES
from tricaffe.ops.margin.spec import signed_labels

from ..._framework import XP, describe
from .gradient import sparse_rows

FRESH = -1
# (rows, how many of them go to each rank, how many come from each) -> those that came
Exchange = Callable[[Tensor, list[int], list[int]], Tensor]


def as_classes(classes: Any, count: int, device: torch.device | str) -> Tensor:
    """As int64."""
    try:  # PyTorch takes no NumPy array with a negative stride
        listed = classes.copy() if hasattr(classes, "strides") else classes
        given = classes if isinstance(classes, Tensor) else torch.tensor(listed, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"classes must be a sequence of integers, got {type(classes).__name__}: {error}") from None
    checks.shape("classes", describe(given), "classes")
    if isinstance(classes, Tensor) or len(given):  # an empty list has no type
        checks.dtype("classes", describe(given), checks.INTEGERS)
    return signed_labels(XP, given, count).to(device).contiguous()


def checked_classes(classes: Any, count: int) -> Tensor:
    if not len(signed := as_classes(classes, count, "cpu")):
        raise ValueError("classes must name at least one class, got none")
    if len(bad := ((signed < FRESH) | (signed >= count)).nonzero()):
        raise ValueError(
            f"classes must be from {FRESH} to {count - 1}, got {classes[int(bad[0])]} at index {int(bad[0])}"
        )
    return signed


def checked_fresh(fresh: Any, count: int, sub_centers: int, depth: int) -> Tensor:
    """As [count, 1 or sub_centers, depth]."""
    checks.dtype("fresh", described := describe(fresh := checks.array(XP, "fresh", fresh)))
    checks.shape("fresh", described, count, *[sub_centers] * (fresh.ndim == 3), depth)
    if not fresh.isfinite().all():
        raise ValueError("fresh must be finite, got NaN or an infinity; is it the mean of no embeddings?")
    return fresh.detach() if fresh.ndim == 3 else fresh.detach()[:, None]


def looked_up(weight: Tensor, classes: Tensor, sub_centers: int, sparse: bool) -> Tensor:
    """[classes, sub-centres, D], with zeros for a class that `weight` lacks."""
    here = (classes >= 0) & (classes < weight.shape[0] // sub_centers)
    rows = classes[:, None] * sub_centers + torch.arange(sub_centers, device=classes.device)
    if not sparse and weight.shape[0]:
        return torch.where(here[:, None, None], torch.embedding(weight, rows * here[:, None]), 0)
    rising, places = rows[here].unique(return_inverse=True)  # a lazy step must move no other row
    found = torch.embedding(sparse_rows(weight, rising) if sparse else weight, places)
    return found.new_zeros((len(classes), *found.shape[1:])).index_put((here,), found)


@torch.no_grad()
def move_centres(
    old: Tensor,
    new: Tensor,
    classes: Tensor,
    old_size: int,
    rank: int = 0,
    ranks: int = 1,
    exchange: Exchange = lambda rows, *_: rows,
) -> None:
    """Fill `new` from all ranks' `old`. Both are this rank's [classes, sub-centres, D], of up to `old_size` in `old`.

    In each round, every rank fetches a chunk of its new classes. All know `classes`, so only centres travel.
    """
    size = -(-len(classes) // ranks)
    length = max((CPU_ENTRIES if old.is_cpu else DEVICE_ENTRIES) // (ranks * old.shape[1:].numel()), 1)
    for start in range(0, size, length):
        wanted = [classes[other * size :][:size][start : start + length] for other in range(ranks)]
        sent = [chunk[chunk // old_size == rank] % old_size for chunk in wanted]  # a fresh class's owner is -1
        places = [(wanted[rank] // old_size == other).nonzero()[:, 0] + start for other in range(ranks)]
        rows = exchange(old[torch.cat(sent).to(old.device)], [*map(len, sent)], [*map(len, places)])
        new[torch.cat(places).to(new.device)] = rows
