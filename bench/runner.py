"""Check one case, then time our op and its peers on it."""

import contextlib
import statistics
from collections.abc import Callable, Iterator

import torch
import torch._functorch.config

from . import store, timing
from .cases import STREAMING, Case, suite
from .formulas import Array
from .store import Row
from .trial import Trial


@contextlib.contextmanager
def deterministic(on: bool) -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(on)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def contenders(trial: Trial, compiled: bool) -> dict[str, Callable[..., Array]]:
    found = {"tricaffe": trial.ours, **trial.peers()}
    if compiled and trial.case.formula and not trial.case.small:
        torch.compiler.reset()
        found["compiled"] = torch.compile(found["eager"], dynamic=False)
    return found


def precompile(suite_name: str, case_name: str) -> None:
    """Fill the compilers' caches on disk, in a worker process. The largest losses would not fit side by side."""
    (case,) = (case for case in suite(suite_name) if case.name == case_name)
    if case.product_flops < 4e11:
        torch._functorch.config.donated_buffer = False
        trial = Trial(case, "cuda")
        for function in contenders(trial, compiled=True).values():
            trial.both(function)
        del trial
        torch.cuda.empty_cache()


def _timed(trial: Trial, work: timing.Work, budget: float) -> Row:
    work()
    wall = timing.wall_times(work, trial.device, budget)
    row: Row = {"wall": timing.summary(wall), "peak_bytes": timing.peak_bytes(work, trial.device)}
    if trial.case.op in STREAMING:
        row["looped"] = timing.summary(timing.stream_times(work, lambda _: timing.wait(trial.device), len(wall)))
    if trial.device == "cuda":
        head_start = min(1.5 * statistics.median(wall), 5e-3)
        row["device"] = timing.summary(timing.device_times(work, len(wall), head_start))
        # A model pays for waking autograd's GPU thread once per step, and a lone op would pay all of it.
        with torch.autograd.set_multithreading_enabled(False):
            row["wall_one_thread"] = timing.summary(timing.wall_times(work, trial.device, budget / 3))
    return row


def measure(case: Case, device: str, compiled: bool, in_jax: bool, budget: float) -> Iterator[Row]:
    """One row per contender and pass. Nothing is timed unless our result is right."""
    torch._functorch.config.donated_buffer = False  # a compiled backward must be able to run twice
    trial = Trial(case, device)
    expected = trial.expected()
    with deterministic(case.deterministic):
        error = trial.checked(trial.both(trial.ours), expected)
    head: Row = {"case": case.name, "op": case.op, "gradient_bytes": sum(x.nbytes for x in trial.leaves)}
    head["output_bytes"] = trial.output_bytes

    def completed(row: Row) -> Row:
        time = store.clock(row)
        share: Row = {"of_ceiling": round(trial.floor_seconds(row["pass"]) * 1e3 / time["ms"], 3)} if time else {}
        return head | row | share

    for name, function in contenders(trial, compiled).items():
        for direction in case.passes:
            row: Row = {"pass": direction, "by": name}
            if name == "tricaffe":
                row["error"] = error
            try:
                with deterministic(case.deterministic and name == "tricaffe"):
                    row |= _timed(trial, trial.work(function, direction), budget)
            except torch.OutOfMemoryError:
                row["out_of_memory"] = True
            yield completed(row)
    if in_jax and case.in_jax:
        from .jax_runner import measure_in_jax

        release(device)
        yield from map(completed, measure_in_jax(trial, expected, budget))


def release(device: str) -> None:
    """Hand PyTorch's cached memory back, for the next case or for JAX."""
    if device == "cuda":
        torch.cuda.empty_cache()
