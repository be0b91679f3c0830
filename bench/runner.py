"""Check one case, then time our op and its peers on it."""

import contextlib
import functools
import statistics
import traceback
from collections.abc import Callable, Iterator

import torch
import torch._functorch.config

from . import formulas, gpu, store, timing
from .cases import STREAMING, Case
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


def compiled_peers(trial: Trial) -> dict[str, Callable[..., Array]]:
    case = trial.case
    torch.compiler.reset()
    torch._functorch.config.donated_buffer = False  # a compiled backward must be able to run twice
    forms = {
        "compiled": (trial.peers().get("eager"), {}),
        "compiled where": (case.fused and functools.partial(case.fused, torch), {}),
        "auto-chunked": (case.chunked, formulas.AUTO_CHUNKER),
    }
    # Inductor times its kernels' variants. What it finds while other processes share the GPU must not be kept.
    return {
        name: gpu.compiled(form, dynamic=False, options=options | {"autotune_local_cache": False})
        for name, (form, options) in forms.items()
        if form
    }


def _timed(trial: Trial, work: timing.Work, budget: float) -> Row:
    work()
    wall = timing.wall_times(work, trial.device, budget)
    row: Row = {"wall": timing.summary(wall), "peak_bytes": timing.peak_bytes(work, trial.device)}
    if trial.case.op in STREAMING:
        row["looped"] = timing.summary(timing.stream_times(work, lambda _: timing.wait(trial.device), len(wall)))
    if trial.device == gpu.DEVICE:
        head_start = min(1.5 * statistics.median(wall), 5e-3)
        row["device"] = timing.summary(gpu.GPU.device_times(work, len(wall), head_start))
        # A model pays for waking autograd's GPU thread once per step, and a lone op would pay all of it.
        with torch.autograd.set_multithreading_enabled(False):
            row["wall_one_thread"] = timing.summary(timing.wall_times(work, trial.device, budget / 3))
    return row


def measure(case: Case, device: str, compiled: bool, in_jax: bool, budget: float) -> Iterator[Row]:
    """One row per contender and pass. Nothing is timed unless our result is right.

    A contender that fails costs the others nothing: its error is raised after the last row.
    """
    trial, errors = Trial(case, device), []
    expected = trial.expected()
    with deterministic(case.deterministic):
        error = trial.checked(trial.both(trial.ours), expected)
    head: Row = {"case": case.name, "op": case.op, "gradient_bytes": sum(x.nbytes for x in trial.leaves)}
    head["output_bytes"] = trial.output_bytes

    def completed(row: Row) -> Row:
        time = store.clock(row)
        share: Row = {"of_ceiling": round(trial.floor_seconds(row["pass"]) * 1e3 / time["ms"], 3)} if time else {}
        return head | row | share

    contenders = {"tricaffe": trial.ours, **trial.peers()} | (
        compiled_peers(trial) if compiled and not case.small else {}
    )
    for name, function in contenders.items():
        for direction in case.passes:
            row: Row = {"pass": direction, "by": name}
            if name == "tricaffe":
                row["error"] = error
            try:
                with deterministic(case.deterministic and name == "tricaffe"):
                    row |= _timed(trial, trial.work(function, direction), budget)
            except torch.OutOfMemoryError:
                row["out_of_memory"] = True
            except Exception as fault:
                fault.add_note(f"in the {direction} pass of {name}")
                errors.append(fault)
                traceback.clear_frames(fault.__traceback__)  # they hold its tensors
                continue
            yield completed(row)
    if in_jax and case.in_jax:
        from .jax_runner import measure_in_jax

        release(device)
        try:
            yield from map(completed, measure_in_jax(trial, expected, budget))
        except Exception as fault:
            errors.append(fault)
    if errors:
        raise ExceptionGroup(case.name, errors)


def release(device: str) -> None:
    """Hand PyTorch's cached memory back, for the next case or for JAX."""
    if device == gpu.DEVICE:
        gpu.cuda.empty_cache()
