"""The GPU at hand, and its clocks."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch

from tricaffe.ops.launch import Machine
from tricaffe.torch._executor import machine_of
from tricaffe.torch._private import TunerNames

Work = Callable[[], object]
CYCLES_PER_SECOND = 2e9


@functools.cache
def _ballast(device: str, megabytes: int) -> torch.Tensor:
    return torch.ones(megabytes * 2**18, device=device)


def cool(device: str, megabytes: int) -> None:
    """Push the inputs out of the cache. Reading leaves no dirty lines for the timed work to write back."""
    _ballast(device, megabytes).sum()


class Gpu:
    """All that the tuner needs of one, so that a subclass can rehearse its part on a CPU."""

    device = "cuda"
    cuda: Any = torch.cuda
    sleep: Any = staticmethod(TunerNames().sleep)
    tiny = False  # whether workloads shrink, and are timed once

    def machine(self) -> Machine:
        return machine_of(torch.device(self.device))

    def device_times(self, work: Work, repeats: int, head_start: float) -> list[float]:
        """Seconds on a cold cache. The GPU idles for `head_start`, so that Python's time is not counted."""
        events = [[self.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
        for start, end in events:
            self.sleep(int(head_start * CYCLES_PER_SECOND))
            cool(self.device, 0 if self.tiny else 256)
            start.record()
            work()
            end.record()
        self.cuda.synchronize()
        return [start.elapsed_time(end) / 1e3 for start, end in events]

    def host_times(self, work: Work, repeats: int) -> list[float]:
        """Seconds that Python takes to queue the work on an idle GPU."""
        times = []
        for _ in range(repeats):
            self.cuda.synchronize()
            start = time.perf_counter()
            work()
            times.append(time.perf_counter() - start)
        return times
