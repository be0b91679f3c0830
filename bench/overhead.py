"""The host's time for a call. Triton's launch is counted on a GPU, and left out without one."""

import functools
import timeit
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from unittest.mock import patch

import torch
from torch import Tensor

import tricaffe.torch as tc
from tricaffe.torch import _executor

from . import gpu, timing
from .cases import suite
from .formulas import Array, outputs
from .trial import Trial

ROUNDS, CALLS = gpu.sized((40, 25), (1, 1))
COLUMNS = ("forward", "with backward", "forward, new shape")


@torch.library.custom_op("tricaffe_bench::allocate", mutates_args=())
def _allocate(x: Tensor) -> Tensor:
    return torch.empty_like(x)


_allocate.register_autograd(lambda _, grad: _allocate(grad))


def _works(forward: Callable[[], Array], leaves: list[Tensor]) -> dict[str, Callable[[], object]]:
    grad = torch.ones_like(outputs(forward())[0])

    def unprepared() -> None:
        _executor._prepared.cache_clear()
        forward()

    backward = {"with backward": lambda: torch.autograd.grad(forward(), leaves, grad)} if leaves else {}
    return {"forward": forward, **backward, "forward, new shape": unprepared}


def rows(device: str) -> Iterator[dict[str, object]]:
    """Microseconds on tiny tensors, allocation included: the least over rounds that take turns, to shed noise."""
    with ExitStack() as stack:
        stack.enter_context(patch.dict("os.environ", TRICAFFE_CHECK="0"))
        # A model wakes autograd's GPU thread once per step, and not once per op.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        if device != gpu.DEVICE:
            stack.enter_context(patch.object(_executor, "_launches_kernels", lambda device: True))
            stack.enter_context(patch.object(torch.cuda, "device", nullcontext))
            stack.enter_context(
                patch("tricaffe.ops.launcher.Launcher.__call__", lambda self, buffers: self._arguments(buffers))
            )
        x = torch.ones(8, device=device, requires_grad=True)
        works = {"a custom_op that only allocates": _works(functools.partial(_allocate, x), [x])}
        for case in suite("quick"):
            trial = Trial(case, device)
            works[case.op] = _works(functools.partial(case.ours, tc, *trial.inputs), trial.leaves)
        times: dict[str, dict[str, list[float]]] = {op: {name: [] for name in works[op]} for op in works}
        for _ in range(ROUNDS):
            for op, named in works.items():
                for name, work in named.items():
                    work()
                    timing.wait(device)  # so that no launch waits for room in the GPU's queue
                    times[op][name].append(timeit.timeit(work, number=CALLS) / CALLS)
    launch = "counted" if device == gpu.DEVICE else "left out"
    for op, named_times in times.items():
        least = {name: round(min(seconds) * 1e6) for name, seconds in named_times.items()}
        yield {"op": op} | {name: least.get(name, "") for name in COLUMNS} | {"Triton's launch": launch}
