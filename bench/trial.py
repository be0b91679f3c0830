"""One case on one device, with its peers, its reference and the least time that it could take."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tricaffe._tune import trial
from tricaffe._tune.workloads import Array

from . import timing
from .cases import Case


class Trial(trial.Trial):
    case: Case

    def peers(self) -> dict[str, Callable[..., Array]]:
        formula = self.case.formula
        return self.case.peers | ({"eager": lambda *inputs: formula(torch, *inputs)} if formula else {})

    def _reference(self, inputs: Sequence[Tensor]) -> tuple[Array, list[Tensor]]:
        """Its result in float32, and the leaves."""
        reference = self.case.reference or next(iter(self.peers().values()))
        inputs = trial.in_float32(inputs)
        return reference(*inputs), inputs[: len(self.leaves)]

    def expected(self) -> list[Tensor]:
        return self.with_gradients(*self._reference(self.fresh()))

    @functools.cached_property
    def _read_bytes(self) -> int:
        """Of the leaves. Pooling reads only the pixels that its boxes touch: those with a gradient in one channel."""
        if "roi_align" not in self.case.op:
            return sum(x.nbytes for x in self.leaves)
        out, maps = self._reference([x[:, :1] if x.requires_grad else x for x in self.inputs])
        pixels = sum(int(grad.count_nonzero()) for grad in torch.autograd.grad(out.sum(), maps))
        return pixels * self.leaves[0].shape[1] * self.leaves[0].itemsize

    def floor_bytes(self, direction: str) -> int:
        """Each input that matters read once, and each output written once."""
        if self.case.written:
            _, *tables, _, grad = self.inputs
            return grad.nbytes + 2 * sum((grad if "lazy" in self.case.label else x).nbytes for x in tables)
        if not self.leaves:
            return sum(x.nbytes for x in self.inputs) + self.output_bytes
        leaves, out = sum(x.nbytes for x in self.leaves), self.output_bytes
        moved = {"forward": self._read_bytes + out, "backward": leaves * (1 + self.case.backward_reads_input) + out}
        return moved.get(direction, sum(moved.values()))

    def floor_seconds(self, direction: str) -> float:
        """At the measured ceiling: moving those bytes, or the matrix products, three with gradients."""
        floor = timing.copy_seconds(self.floor_bytes(direction), self.device)
        if self.case.product_flops:
            flops = self.case.product_flops * (3 if self.leaves else 1)
            floor = max(floor, flops / timing.product_rate(self.case.dtype, self.device))
        return floor
