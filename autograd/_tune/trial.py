"""One workload on one device: its inputs, its passes, and the check of a result."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import tricaffe.torch as tc
from tricaffe.ops.launch import Launch, Machine

from .calls import planned
from .gpu import Work
from .workloads import Array, Workload

# On the norm of the error over the norm of the result. float32 box geometry alone gives about 2e-5 on a large map.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}


class WrongResultError(Exception):
    pass


def outputs(result: Array) -> list[Array]:
    """A contender gives an array, or a tuple in which only the first may have a gradient."""
    return list(result) if isinstance(result, tuple) else [result]


def _error(result: Tensor, expected: Tensor) -> Tensor:
    if expected.dtype == torch.bool:  # a few values lie within rounding of their threshold
        return (result != expected).count_nonzero() / expected.count_nonzero().clamp(min=1)
    if not expected.is_floating_point():  # class numbers are right or wrong
        return (result != expected).any().float()
    return (result.float() - expected).norm() / expected.norm().clamp(min=1e-30)


class Trial:
    """Where no input has a gradient, "both" is forward."""

    def __init__(self, case: Workload, device: str) -> None:
        torch.manual_seed(0)
        self.case, self.device, self.inputs = case, device, case.make(device)
        self.leaves = [x for x in self.inputs if x.requires_grad]
        out, *others = outputs(self.forward(self.ours))
        self.output_bytes = sum(x.nbytes for x in (out, *others))
        self.grad = torch.randn_like(out) if out.ndim and self.leaves else out.new_ones(())

    def ours(self, *inputs: Tensor) -> Array:
        return self.case.ours(tc, *inputs)

    def fresh(self) -> list[Tensor]:
        """The inputs, with copies of those that a call changes."""
        return [x.clone() if place < self.case.written else x for place, x in enumerate(self.inputs)]

    def forward(self, function: Callable[..., Array], inputs: Sequence[Tensor] = ()) -> Array:
        inputs = inputs or self.fresh()
        if not self.case.autocast or self.device == "meta":
            return function(*inputs)
        with torch.autocast(self.device, self.case.dtype):
            return function(*inputs)

    def both(self, function: Callable[..., Array]) -> list[Tensor]:
        return self.with_gradients(self.forward(function), self.leaves)

    def with_gradients(self, result: Array, leaves: Sequence[Tensor]) -> list[Tensor]:
        found = outputs(result)
        grads = torch.autograd.grad(found[0], leaves, self.grad.to(found[0])) if leaves else ()
        return [*(x.detach() for x in found), *grads]

    def work(self, function: Callable[..., Array], direction: str) -> Work:
        if direction == "forward":
            return functools.partial(self.forward, function, self.fresh())
        if direction == "both":
            return functools.partial(self.both, function)
        out = outputs(self.forward(function))[0]
        return lambda: torch.autograd.grad(out, self.leaves, self.grad, retain_graph=True)

    def checked(self, results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
        errors = [_error(a, b) for a, b in zip(results, expected, strict=True)]
        error = torch.stack(errors).max().item()
        if not error <= TOLERANCE[self.case.dtype]:
            raise WrongResultError(f"{self.case.name}: relative errors {[float(e) for e in errors]}")
        return float(f"{error:.2g}")


def in_float32(inputs: Sequence[Tensor]) -> list[Tensor]:
    return [x.detach().float().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in inputs]


def launches(case: Workload, machine: Machine, direction: str = "both") -> list[Launch]:
    """Those of the "forward" pass, the "backward" pass or "both"."""
    trial = Trial(case, "meta")
    return planned(trial.work(trial.ours, direction), machine)
