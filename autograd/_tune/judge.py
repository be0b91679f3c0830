"""What runs in the tuner's worker processes: compiling, checking and timing a workload under some entries."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

import tricaffe.torch as tc
from tricaffe.ops import tuning
from tricaffe.ops.launch import Machine
from tricaffe.ops.tuning_file import Entries
from tricaffe.torch._buffers import unfilled
from tricaffe.torch._executor import Prepared, path_of, path_without_kernels
from tricaffe.torch._framework import Inputs

from . import workloads
from .calls import intercepted
from .gpu import Gpu
from .trial import TOLERANCE, Trial, WrongResultError, in_float32, launches

Result = TypeVar("Result")


class Timing(NamedTuple):
    device_us: float
    python_us: float
    worst_error: float


def compile_ahead(name: str, tiny: bool, machine: Machine, entries: Entries) -> None:
    """Fill Triton's cache with the kernels that `entries` change; without any, with all of the workload's."""
    from tricaffe.ops import offline

    case = workloads.by_name(tiny)[name]
    if entries:
        usual = launches(case, machine)
        with tuning.overridden(entries):
            wanted = [x for x in launches(case, machine) if x not in usual]
    else:
        wanted = [x for f in (case.ours, *case.modes) for x in launches(dataclasses.replace(case, ours=f), machine)]
    for launch in wanted:
        offline.compile_launch(launch, machine.arch)


def _worst_error(result: Tensor, expected: Tensor) -> float:
    """The largest difference, as a share of its row's largest entry. A norm would hide a few wrong entries."""
    if expected.dtype == torch.bool:  # the share of wrong entries
        return (result != expected).count_nonzero().item() / expected.numel()
    rows = len(expected) if expected.ndim > 1 else 1
    sizes, gaps = (x.abs().reshape(rows, -1).amax(1).float() for x in (expected, result - expected))
    return (gaps / sizes.clamp(min=max(sizes.max().item() / 50, 1e-30))).max().item()


def _without_kernels(call: Prepared, inputs: Inputs) -> list[Tensor]:
    """Not in the interpreter either."""
    return call.run_on(path_without_kernels(call.primitive, call.device), inputs)


def _poisoned(call: Prepared, inputs: Inputs) -> list[Tensor]:
    results = unfilled(call.results, call.device)
    for x in results:
        x.fill_(math.nan if x.is_floating_point() else x.dtype == torch.bool)
    return call.run_on(path_of(call.primitive, call.device), inputs, results)


class _Judge:
    def __init__(self, gpu: Gpu, name: str) -> None:
        self.gpu, self.trial = gpu, Trial(workloads.by_name(gpu.tiny)[name], gpu.device)
        self.python: dict[tuple[str, int], float] = {}  # seconds, by the pass and its number of launches

    @functools.cached_property
    def expected(self) -> list[Tensor]:
        """From the CPU, where no kernel runs."""
        trial = self.trial
        inputs = in_float32([x.cpu() for x in trial.fresh()])
        with intercepted(_without_kernels):
            results = trial.with_gradients(trial.ours(*inputs), inputs[: len(trial.leaves)])
        return [x.to(self.gpu.device) for x in results]

    def repeated(self, function: Callable[..., workloads.Array]) -> list[Tensor]:
        """Every tuned kernel is deterministic, so a bit that moves is a race. An entry that is not written is NaN."""
        with intercepted(_poisoned):
            results = self.trial.both(function)
            if any(x.isnan().any() for x in results):
                raise WrongResultError(f"{self.trial.case.name}: the result holds NaN")
            for _ in range(1 if self.gpu.tiny else 3):
                if not all(map(torch.equal, results, self.trial.both(function))):
                    raise WrongResultError(f"{self.trial.case.name}: the result changes from run to run")
        return results

    def checked(self, usual_error: float) -> float:
        """Candidates differ only in the order of their sums, so none may be much further off than the usual entry."""
        results, case = self.repeated(self.trial.ours), self.trial.case
        self.trial.checked(results, self.expected)
        error = max(map(_worst_error, results, self.expected))
        if error > max(4 * usual_error, TOLERANCE[case.dtype] / 10):
            raise WrongResultError(f"{case.name}: an entry is off by {error:.1e}, where {usual_error:.1e} is usual")
        return error

    def timed(self, function: Callable[..., workloads.Array], direction: str, launch_count: int) -> tuple[float, float]:
        """Microseconds on the GPU, and in Python.

        Python's time is noisy, and candidates differ in it only by their launches, so each count is timed once.
        """
        work, repeats = self.trial.work(function, direction), 1 if self.gpu.tiny else 15
        work()
        if (direction, launch_count) not in self.python:
            self.python[direction, launch_count] = min(self.gpu.host_times(work, repeats))
        python = self.python[direction, launch_count]
        return 1e6 * statistics.median(self.gpu.device_times(work, repeats, 1e-3 + 1.5 * python)), 1e6 * python

    def timed_ours(self, direction: str) -> tuple[float, float]:
        return self.timed(self.trial.ours, direction, len(launches(self.trial.case, self.gpu.machine(), direction)))


_judges: dict[str, _Judge] = {}


def _judges_of(gpu: Gpu, names: Sequence[str]) -> list[_Judge]:
    """They stay while their workloads are in use, since the CPU's result takes seconds."""
    for name in _judges.keys() - set(names):
        del _judges[name]
    for name in set(names) - _judges.keys():
        _judges[name] = _Judge(gpu, name)
    return [_judges[name] for name in names]


def attempt(gpu: Gpu, entries: Entries, task: Callable[..., Result], *arguments: object) -> Result | str:
    """`task(gpu, *arguments)`, or what went wrong. It raises only if this process can no longer use the GPU."""
    try:
        with tuning.overridden(entries):
            return task(gpu, *arguments)
    except Exception as error:
        gpu.cuda.synchronize()
        return f"{type(error).__name__}: {error}"


def time_ours(gpu: Gpu, names: Sequence[str], direction: str, usual_errors: Sequence[float]) -> list[Timing]:
    timings = []
    for judge, usual_error in zip(_judges_of(gpu, names), usual_errors, strict=True):
        error = judge.checked(usual_error)
        timings.append(Timing(*judge.timed_ours(direction), error))
    return timings


def try_modes(gpu: Gpu, names: Sequence[str]) -> bool:
    """An entry also serves other options, whose kernels may need more shared memory."""
    for judge in _judges_of(gpu, names):
        for mode in judge.trial.case.modes:
            judge.repeated(functools.partial(mode, tc))
    return True


def time_again(gpu: Gpu, name: str, direction: str) -> tuple[float, float]:
    (judge,) = _judges_of(gpu, [name])
    return judge.timed_ours(direction)


def time_torchvision(gpu: Gpu, name: str, direction: str) -> tuple[float, float]:
    (judge,) = _judges_of(gpu, [name])
    return judge.timed(judge.trial.case.peers["torchvision"], direction, 0)
