"""Moving a head's centres into one with other classes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tricaffe.ops import checks
from tricaffe.ops.arrays import CPU_ENTRIES, DEVICE_ENTRIES
from tricaffe.ops.margin.spec import signed_labels

from ..._framework import XP, describe

FRESH = -1
# (rows, how many of them go to each rank, how many come from each) -> those that came
Exchange = Callable[[Tensor, list[int], list[int]], Tensor]


def checked_classes(classes: Any, count: int) -> Tensor:
    """As int64 on the CPU."""
    try:
        given = classes.cpu() if isinstance(classes, Tensor) else torch.tensor(_listed(classes), device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"classes must be a sequence of integers, got {type(classes).__name__}: {error}") from None
    checks.shape("classes", describe(given), "classes")
    if not len(given):
        raise ValueError("classes must name at least one class, got none")
    checks.dtype("classes", describe(given), checks.INTEGERS)
    signed = signed_labels(XP, given, count).contiguous()
    if len(bad := ((signed < FRESH) | (signed >= count)).nonzero()):
        place = int(bad[0])
        raise ValueError(f"classes must be from {FRESH} to {count - 1}, got {given[place].item()} at index {place}")
    return signed


def _listed(classes: Any) -> Any:
    """PyTorch takes no NumPy array with a negative stride."""
    return classes.copy() if hasattr(classes, "strides") else classes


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
