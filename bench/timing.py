"""Clocks, memory meters and the measured ceilings."""

import ctypes
import functools
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from tricaffe._tune.gpu import Work, cool

from . import gpu
from .gpu import GPU, cuda, sized
from .store import Time


def _cool(device: str) -> None:
    cool(device, sized(256 if device == gpu.DEVICE else 64, 0))


def wait(device: str) -> None:
    if device == gpu.DEVICE:
        cuda.synchronize()


def wall_time(work: Work, device: str) -> float:
    """Seconds from the call to the result, Python included, on a cold cache."""
    _cool(device)
    wait(device)
    start = time.perf_counter()
    work()
    wait(device)
    return time.perf_counter() - start


def wall_times(work: Work, device: str, budget: float) -> list[float]:
    times: list[float] = []
    while len(times) < sized(3, 1) or (sum(times) < budget and len(times) < sized(25, 1)):
        times.append(wall_time(work, device))
    return times


def stream_times(work: Work, finish: Callable[[object], object], calls: int) -> list[float]:
    """Seconds per call with `calls` made back to back, as in a training loop."""
    times = []
    for _ in range(sized(5, 1)):
        start = time.perf_counter()
        for _ in range(calls):
            result = work()
        finish(result)
        times.append((time.perf_counter() - start) / calls)
    return times


def summary(times: list[float]) -> Time:
    low, median, high = np.quantile(times, [0.25, 0.5, 0.75]).tolist()
    return {"ms": float(f"{median * 1e3:.4g}"), "spread": round((high - low) / median, 3)}


def peak_bytes(work: Work, device: str) -> int | None:
    """The most memory that `work` holds beyond what was held before it, its results included."""
    if device == gpu.DEVICE:
        cuda.reset_peak_memory_stats()
        before = cuda.memory_allocated()
        work()
        return cuda.max_memory_allocated() - before
    if sys.platform != "linux":
        return None
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the resident peak
    before = _resident_peak()
    work()
    return _resident_peak() - before


def _resident_peak() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def _best_clock(work: Work, device: str) -> float:
    work()
    return statistics.median(
        GPU.device_times(work, 15, 1e-4) if device == gpu.DEVICE else wall_times(work, device, 0.2)
    )


@functools.cache
def copy_seconds(moved: int, device: str) -> float:
    """A copy that reads and writes `moved` bytes in all."""
    source = torch.rand(max(moved // 8, 1), device=device)
    target = torch.empty_like(source)
    return _best_clock(lambda: target.copy_(source), device)


@functools.cache
def product_rate(dtype: torch.dtype, device: str) -> float:
    """FLOP/s of a large matrix product on random data."""
    side = sized(8192 if device == gpu.DEVICE else 1024, 16)
    a, b = torch.randn(2, side, side, device=device, dtype=dtype)
    return 2 * side**3 / _best_clock(lambda: a @ b.T, device)
