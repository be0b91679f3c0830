"""Partial FC's sample of the classes."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tricaffe.ops import checks

from .gradient import sparse_rows


class Sample(NamedTuple):
    chosen: Tensor | None  # this device's classes in use, rising; or None for all of them
    classes: int  # in use, on all devices


def checked_rate(rate: float) -> float:
    if not 0 < checks.real("sample_rate", rate) <= 1:
        raise ValueError(f"sample_rate must be above 0 and at most 1, got {rate}")
    return rate


def sample_size(classes: int, rate: float, rows: int) -> int:
    """A sample has room for a class per row, so its size does not depend on the labels and the host need not wait."""
    return min(classes, max(math.ceil(rate * classes), rows))


def sampled(
    weight: Tensor, labels: Tensor, size: int, sub_centers: int, mesh: Any, sparse: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The centres of `size` classes, the labels among them, and those classes in rising order.

    They are the labels' classes and random others. `labels` are signed, of shape [B]. One that names no class is kept
    as it is, so it names none in the sample either. The ranks of a device `mesh` all get one sample.
    """
    count, labels = weight.shape[0] // sub_centers, labels.long()
    here = (labels >= 0) & (labels < count)
    priority = torch.rand(count + 1, dtype=torch.float32, device=labels.device)
    if mesh is not None:
        from torch.distributed.tensor import DTensor, Partial  # slow to import

        priority = DTensor.from_local(priority, mesh, [Partial("max")] * mesh.ndim).full_tensor()
    priority = priority.scatter(0, torch.where(here, labels, count), 2.0)
    chosen = priority[:count].topk(size, sorted=False).indices.sort().values
    rows = (chosen[:, None] * sub_centers + torch.arange(sub_centers, device=chosen.device)).flatten()
    centres = sparse_rows(weight, rows) if sparse else weight.index_select(0, rows)
    return centres, torch.where(here, torch.searchsorted(chosen, labels.contiguous()), labels), chosen
