"""What `portable()` gains under torch.compile, where a formula can fuse with its neighbours and an op cannot."""

import contextlib
import functools
import statistics
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

import tricaffe

from . import timing
from .cases import Case
from .trial import Trial


def _between_neighbours(ours: Callable[..., Tensor], x: Tensor, *others: Tensor) -> Tensor:
    return ours(x * 0.5, *others).square().sum(-1)


def rows(cases: Sequence[Case], device: str) -> Iterator[dict[str, object]]:
    """Forward and backward, in milliseconds."""
    for case in cases:
        trial = Trial(case, device)
        row: dict[str, object] = {"case": case.name}
        for place, function in (("alone", trial.ours), ("between", functools.partial(_between_neighbours, trial.ours))):
            for form, context in (("op", contextlib.nullcontext), ("portable", tricaffe.portable)):
                torch.compiler.reset()
                compiled = torch.compile(function, dynamic=False, fullgraph=True)
                with context():
                    grad = torch.ones_like(compiled(*trial.inputs))
                    work = functools.partial(_step, compiled, trial, grad)
                    work()
                    row[f"{place}, {form}"] = round(1e3 * statistics.median(timing.wall_times(work, device, 1.0)), 1)
        yield row


def _step(function: Callable[..., Tensor], trial: Trial, grad: Tensor) -> None:
    torch.autograd.grad(function(*trial.inputs), trial.leaves, grad)
