"""The GPU that the benchmark and the GPU tests run on, or a CPU that rehearses its part.

With TRICAFFE_REHEARSAL=1, the same code runs at tiny sizes on Triton's interpreter, and only `torch.cuda` is left out.
"""

import functools
import os
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar
from unittest.mock import create_autospec

import torch

from tricaffe._tune.gpu import Gpu
from tricaffe.ops.launch import Machine

Value = TypeVar("Value")
REHEARSAL = os.environ.get("TRICAFFE_REHEARSAL") == "1"


def sized(real: Value, tiny: Value) -> Value:
    return tiny if REHEARSAL else real


def pin_compiler() -> None:
    """Inductor sets these two when they are unset. Kernels would then miss the cache, or change their `ptxas`."""
    from triton import knobs

    os.environ["TRITON_CACHE_DIR"] = knobs.cache.dir
    if not torch.version.hip:
        os.environ["TRITON_PTXAS_PATH"] = knobs.nvidia.ptxas.path


def compiled(function: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
    """`torch.compile`. A rehearsal stops after tracing: Inductor's code for a CPU is slow to build."""
    if REHEARSAL:
        torch.compile(function, **settings)  # this checks the names of Inductor's options
        settings = {name: value for name, value in settings.items() if name not in ("mode", "options")}
    return torch.compile(function, backend=sized("inductor", "eager"), **settings)


class _Event:
    def __init__(self, enable_timing: bool) -> None:
        self.seconds = 0.0

    def record(self) -> None:
        self.seconds = time.perf_counter()

    def elapsed_time(self, end: "_Event") -> float:
        return 1e3 * (end.seconds - self.seconds)


class _StandIn:
    """`torch.cuda` without a GPU. A call must fit the real function's name and signature, and then does nothing."""

    Event = _Event
    RESULTS = {  # noqa: RUF012
        "device_count": 1,
        "get_device_name": "imaginary GPU",
        "get_device_properties": SimpleNamespace(total_memory=80 * 2**30),
        "is_available": True,
        "max_memory_allocated": 0,
        "memory_allocated": 0,
    }

    @functools.cache  # noqa: B019  (there is only one)
    def __getattr__(self, name: str) -> Any:
        function = create_autospec(getattr(torch.cuda, name))
        if name in self.RESULTS:
            function.return_value = self.RESULTS[name]
        return function


class Rehearsed(Gpu):
    """It compiles for an H100, and runs in the interpreter."""

    device, cuda, tiny = "cpu", _StandIn(), True
    sleep = staticmethod(create_autospec(Gpu.sleep))

    def machine(self) -> Machine:
        return Machine()


GPU = Rehearsed() if REHEARSAL else Gpu()
DEVICE, cuda = GPU.device, GPU.cuda
