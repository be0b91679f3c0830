"""PyTorch as a formula sees it."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from tricaffe.ops.arrays import CPU_ENTRIES, DEVICE_ENTRIES, State
from tricaffe.ops.host import ask_for_huge_pages
from tricaffe.ops.step import spec as step_spec

from ._framework import DTYPES, Torch

PIECE = 2**18  # entries per thread, which stay in its cache from one elementwise step to the next


@functools.lru_cache(16)
def _remembered(make: Callable[..., Sequence[float]], key: tuple, dtype: str) -> Tensor:
    return torch.tensor(make(*key), dtype=DTYPES[dtype], device="cpu")


def _pieces(x: Tensor, entries: int) -> Iterator[tuple[slice, ...]]:
    """Indices that cover `x`, each with at most `entries` entries that lie close together."""
    steps = [1] * x.ndim
    for axis in sorted(range(x.ndim), key=lambda axis: x.stride(axis) or torch.inf):
        steps[axis] = max(min(entries, x.shape[axis]), 1)
        entries //= steps[axis]
    return itertools.product(*([slice(i, i + k) for i in range(0, n, k)] for n, k in zip(x.shape, steps, strict=True)))


def _about_to_fill(x: Tensor) -> Tensor:
    if x.is_cpu:
        ask_for_huge_pages(x.data_ptr(), x.nbytes)
    return x


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """A formula chooses its own types."""
    enabled = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if enabled else contextlib.nullcontext()


class InOp(Torch):
    """Below autograd, on real tensors."""

    traced = differentiated = False

    def __init__(self, on_cpu: bool) -> None:
        self.entries = CPU_ENTRIES if on_cpu else DEVICE_ENTRIES

    def stopped(self, x: Tensor) -> Tensor:
        return x

    def unfused(self, product: Tensor) -> Tensor:
        return product

    def constant(self, make: Callable[..., Sequence[float]], key: tuple, dtype: str, beside: Tensor) -> Tensor:
        return _remembered(make, key, dtype).to(beside.device, non_blocking=True)

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        if a.is_cuda and not self.traced and torch.backends.cuda.matmul.fp32_precision == "tf32":
            return (a.double() @ b.double()).to(a.dtype)
        return a @ b

    def norms(self, x: Tensor) -> Tensor:
        return torch.linalg.vector_norm(x, dim=-1)

    def take(self, table: Tensor, index: Tensor) -> Tensor:
        return table.index_select(0, index.reshape(-1)).reshape((*index.shape, *table.shape[1:]))

    def pick(self, x: Tensor, index: Tensor, axis: int) -> Tensor:
        return x.gather(axis, index.long().unsqueeze(axis)).squeeze(axis)

    def gather(self, matrix: Tensor, columns: Tensor) -> Tensor:
        return matrix.gather(1, columns)

    def top(self, matrix: Tensor, k: int) -> tuple[Tensor, Tensor]:
        if k == 1:
            return matrix.max(1, keepdim=True)
        if torch.onnx.is_in_onnx_export():  # ONNX's TopK breaks ties as we do
            return matrix.topk(k)
        if not self._may_look(matrix) or matrix.shape[1] == k:
            return self._top_with_ties(matrix, k)
        values, columns = matrix.topk(k + 1)
        if len(tied := (values[:, 1:] == values[:, :-1]).any(1).nonzero()[:, 0]):
            values[tied, :k], columns[tied, :k] = self._top_with_ties(matrix[tied], k)
        return values[:, :k], columns[:, :k]

    def _top_with_ties(self, matrix: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """`topk` breaks ties anyhow, so a second pass takes the entries above the k-th, then the first equal ones."""
        least, count = matrix.topk(k).values[:, -1:], matrix.shape[1]
        rank = count - torch.arange(count, dtype=torch.int32, device=matrix.device)
        columns = torch.where(matrix > least, rank + count, rank * (matrix == least)).topk(k).indices
        values, order = matrix.gather(1, columns).sort(descending=True, stable=True)
        return values, columns.gather(1, order)

    def _may_look(self, x: Tensor) -> bool:
        """Whether a step may depend on its values."""
        return x.is_cpu and not self.traced

    def shortlist(self, matrix: Tensor, k: int) -> Tensor | None:
        """The largest entries lie in the groups with the largest maxima, and a maximum costs far less than `topk`."""
        if not self._may_look(matrix) or (size := math.isqrt(matrix.shape[1] // k)) < 3:
            return None
        groups = matrix.shape[1] // size  # a group's columns are this far apart
        maxima, best = matrix[:, : size * groups].unflatten(1, (size, groups)).amax(1).topk(k + 1, sorted=False)
        kept = maxima > maxima.amin(1, keepdim=True)
        if kept.sum() != len(matrix) * k:  # a tie is cut, or there is a NaN
            return None
        columns = torch.arange(matrix.shape[1], device="cpu")
        chosen = columns[: size * groups : groups, None] + best[kept].view(-1, 1, k).sort().values
        return torch.cat([chosen.flatten(1), columns[size * groups :].expand(len(matrix), -1)], 1)

    def put(self, matrix: Tensor, columns: Tensor, values: Tensor) -> Tensor:
        return matrix.scatter_(1, columns[:, None], values[:, None])

    def fill_rows(self, matrix: Tensor, chosen: Tensor, value: float) -> Tensor:
        return matrix if chosen.is_cpu and not chosen.any() else matrix.masked_fill_(chosen[:, None], value)

    def add_rows(self, table: Tensor, index: Tensor, rows: Tensor) -> Tensor:
        return table.index_add_(0, index, rows)

    def scaled(self, matrix: Tensor, factor: Tensor) -> Tensor:
        return matrix.mul_(factor)

    def as_base(self, x: Tensor) -> Tensor:
        return x.nan_to_num_(nan=torch.nan, posinf=torch.inf, neginf=torch.nan)  # pow sees to the others

    def exp_below(self, matrix: Tensor, top: Tensor, floor: float) -> Tensor:
        return matrix.sub_(top[:, None]).clamp_(min=floor).exp_()

    def piecewise(self, function: Callable[..., Tensor], *arrays: Tensor, weight: int = 1) -> Tensor:
        first, out = arrays[0], None
        entries = max((PIECE * torch.get_num_threads() if first.is_cpu else self.entries) // weight, 1)
        if first.numel() <= entries:
            return function(*arrays)
        for piece in _pieces(first, entries):
            part = function(*(x[piece] for x in arrays))
            if out is None:
                more = part.shape[first.ndim :]
                out = part.new_empty((*first.shape, *more)) if more else torch.empty_like(first, dtype=part.dtype)
                _about_to_fill(out)
            out[piece] = part
        assert out is not None
        return out

    def scan(
        self, step: Callable[..., tuple[State, Sequence[Tensor]]], state: State, arrays: Sequence[Tensor], length: int
    ) -> tuple[State, Sequence[Tensor]]:
        count, results = len(arrays[0]), None
        if count <= length:
            return step(state, 0, *arrays)
        for first in range(0, count, length):
            state, parts = step(state, first, *(x if x is None else x[first : first + length] for x in arrays))
            results = results or [_about_to_fill(x.new_empty((count, *x.shape[1:]))) for x in parts]
            for whole, part in zip(results, parts, strict=True):
                whole[first : first + length] = part
        return state, results or ()

    def repeat(self, count: int | Tensor, step: Callable[[int, State], State], state: State) -> State:
        for number in range(int(count)):
            state = step(number, state)
        return state

    def optimiser(self, options: step_spec.Options, given: step_spec.Inputs) -> Callable[[Tensor, list[Tensor]], None]:
        """A fused step makes one pass and never waits. It alone takes a scaler's flag, but some devices lack it."""
        device = given.grad.device
        fused = device.type in ("cpu", "cuda") or given.found_inf is not None
        settings: dict[str, Any] = {
            "lr": given.lr.item() if given.lr.is_cpu else given.lr.float(),
            "weight_decay": given.weight_decay.item(),
            "maximize": options.maximize,
            "found_inf": None if given.found_inf is None else (given.found_inf != 0).to(device, torch.float32),
            "fused": fused,
            "foreach": False,
        }
        if options.kind == "sgd":
            momentum = 0.0 if given.mean is None else given.beta1.item()
            settings |= {"momentum": momentum, "dampening": given.dampening.item(), "nesterov": options.nesterov}
            return lambda grad, x: sgd(x[:1], [grad], [x[1] if momentum else None], **settings)
        settings |= {name: getattr(given, name).item() for name in ("beta1", "beta2", "eps")}
        settings["amsgrad"] = given.largest is not None
        step = given.step.to(device if fused else "cpu", torch.float32, non_blocking=given.grad.is_cuda)
        return lambda grad, x: adamw(x[:1], [grad], x[1:2], x[2:3], x[3:], [step - 1], **settings)


class Traced(InOp):
    """Under `portable()`, where autograd and tracers see every step."""

    traced = True

    def __init__(self, differentiated: bool) -> None:
        self.differentiated, self.entries = differentiated, DEVICE_ENTRIES

    def stopped(self, x: Tensor) -> Tensor:
        return x.detach() if self.differentiated else x

    def constant(self, make: Callable[..., Sequence[float]], key: tuple, dtype: str, beside: Tensor) -> Tensor:
        return torch.tensor(make(*key), dtype=DTYPES[dtype], device=beside.device)

    def put(self, matrix: Tensor, columns: Tensor, values: Tensor) -> Tensor:
        return matrix.scatter(1, columns[:, None], values[:, None])

    def fill_rows(self, matrix: Tensor, chosen: Tensor, value: float) -> Tensor:
        return matrix.masked_fill(chosen[:, None], value)

    def add_rows(self, table: Tensor, index: Tensor, rows: Tensor) -> Tensor:
        return table.index_add(0, index, rows)

    def scaled(self, matrix: Tensor, factor: Tensor) -> Tensor:
        return matrix * factor

    def as_base(self, x: Tensor) -> Tensor:
        return x + torch.where(x < 0, torch.nan, torch.zeros_like(x))

    def exp_below(self, matrix: Tensor, top: Tensor, floor: float) -> Tensor:
        return (matrix - top[:, None]).clamp(min=floor).exp()

    def piecewise(self, function: Callable[..., Tensor], *arrays: Tensor, weight: int = 1) -> Tensor:
        return function(*arrays)

    def scan(
        self, step: Callable[..., tuple[State, Sequence[Tensor]]], state: State, arrays: Sequence[Tensor], length: int
    ) -> tuple[State, Sequence[Tensor]]:
        return step(state, 0, *arrays)

    def repeat(self, count: int | Tensor, step: Callable[[int, State], State], state: State) -> State:
        if isinstance(count, Tensor) and (torch.jit.is_tracing() or torch.compiler.is_compiling()):
            raise ValueError("this op loops as often as its boxes need, which a portable graph cannot do")
        return super().repeat(count, step, state)
