"""Time each search's candidates on the GPU at hand, and save the quickest right ones."""

import math
import re
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import as_completed
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

import torch
from tqdm import tqdm

import tricaffe
from tricaffe.ops import tuning_file
from tricaffe.ops.launch import interpreting
from tricaffe.ops.searches import SEARCHES, Search
from tricaffe.ops.tuning_file import Entries, Tuned
from tricaffe.torch._private import TunerNames

from . import judge, saving, workloads
from .gpu import Gpu
from .processes import Worker, compilers
from .saving import RefusedError

Result = TypeVar("Result")
NOISE = 0.02  # a candidate must beat the built-in entry by this share of its time on the GPU


def chosen(pattern: str) -> list[Search]:
    try:
        found = [search for key, search in SEARCHES.items() if re.search(pattern, key)]
    except re.error as error:
        raise RefusedError(f"-k {pattern} is no regular expression: {error}") from error
    if not found:
        raise RefusedError(f"-k {pattern} matches none of {', '.join(SEARCHES)}")
    return found


def cases_of(search: Search) -> list[str]:
    return [name for name in workloads.by_name(False) if re.search(search.cases, name)]


def _compile_ahead(gpu: Gpu, searches: Sequence[Search]) -> None:
    """Side by side, and before anything is timed. A failure here shows again when its candidate runs."""
    jobs: list[tuple[str, Entries]] = [(name, {}) for name in {name for x in searches for name in cases_of(x)}]
    jobs += [(name, {**x.given, x.key: point}) for x in searches for point in x.candidates for name in cases_of(x)]
    machine = gpu.machine()._replace(allow_tf32=False)
    with compilers() as pool:
        futures = [pool.submit(judge.compile_ahead, name, gpu.tiny, machine, entries) for name, entries in jobs]
        for _ in tqdm(as_completed(futures), "compiling", len(futures), leave=False, disable=None):
            pass


def timing_worker() -> Worker:
    """Some containers turn TF32 on for everyone, which no float32 check would pass."""
    return Worker(TORCH_ALLOW_TF32_CUBLAS_OVERRIDE="0", TRICAFFE_CHECK="0")


class _Tuner:
    def __init__(self, gpu: Gpu, worker: Worker, entries: Entries) -> None:
        self.gpu, self.worker, self.entries = gpu, worker, entries

    def attempt(self, label: str, entries: Entries, task: Callable[..., Result], *arguments: object) -> Result | None:
        """If it fails, this says why, and returns None."""
        try:
            outcome = self.worker.call(judge.attempt, self.gpu, entries, task, *arguments)
        except Exception as error:
            outcome = f"{type(error).__name__}: {error}"
        if not isinstance(outcome, str):
            return outcome
        reason = " ".join(outcome.split())
        tqdm.write(f"  left out {label}: {reason if len(reason) < 240 else f'{reason[:80]} ... {reason[-160:]}'}")
        return None

    def best(self, search: Search, progress: tqdm) -> dict[str, int] | None:
        """The quickest candidate that passes every check; {} is the built-in entry.

        The score is the GPU's time plus Python's, so that a further launch must earn its cost.
        """
        names, scores = cases_of(search), []
        usual_errors = [math.inf] * len(names)

        def attempt(point: dict[str, int], task: Callable[..., Result], *arguments: object) -> Result | None:
            given = {key: self.entries.get(key, {}) | entry for key, entry in search.given.items()}
            entries = self.entries | given | {search.key: point}
            return self.attempt(f"{search.key} {point or 'as built in'}", entries, task, names, *arguments)

        for point in ({}, *search.candidates):
            if timings := attempt(point, judge.time_ours, search.direction, usual_errors):
                score = statistics.geometric_mean(x.device_us + x.python_us for x in timings)
                if not point:
                    score -= NOISE * min(x.device_us for x in timings)
                    usual_errors = [x.worst_error for x in timings]
                scores.append((score, point))
            progress.update()
        ranked = (point for _, point in sorted(scores, key=lambda pair: pair[0]))
        return next((point for point in ranked if not point or attempt(point, judge.try_modes)), None)

    def report(self, searches: Sequence[Search]) -> str:
        """A Markdown table."""
        passes: dict[str, set[str]] = {}
        for search in searches:
            for name in cases_of(search):
                passes.setdefault(name, set()).add(search.direction)
        lines = ["Case | Pass | Before | After | torchvision | Python, before and after", " | ".join(["---"] * 6)]
        for name, directions in tqdm(passes.items(), "comparing", leave=False, disable=None):
            direction = directions.pop() if len(directions) == 1 else "both"
            before, after = (self.attempt(name, x, judge.time_again, name, direction) for x in ({}, self.entries))
            has_peer = "torchvision" in workloads.by_name(False)[name].peers and find_spec("torchvision")
            peer = self.attempt("torchvision", {}, judge.time_torchvision, name, direction) if has_peer else None
            on_gpu = [f"{x[0]:,.0f}" if x else "" for x in (before, after, peer)]
            python = ", ".join(f"{x[1]:.0f}" for x in (before, after) if x)
            lines.append(" | ".join([name, direction, *on_gpu, python]))
        return "\n".join(f"| {line} |" for line in lines)


def tune(pattern: str, path: Path | None, gpu: Gpu) -> bool:
    """Returns whether every search found an entry that works."""
    searches = chosen(pattern)
    if not gpu.cuda.is_available():
        raise RefusedError("tuning needs an NVIDIA or AMD GPU, and PyTorch sees none")
    if interpreting() and not gpu.tiny:
        raise RefusedError("tuning times compiled kernels, so unset TRITON_INTERPRET")
    if None in TunerNames():
        raise RefusedError(
            f"tuning needs private names that PyTorch {torch.__version__} lacks; a later tricaffe may not"
        )
    import triton

    arch = gpu.machine().arch
    path = (path or Path(f"tricaffe-{arch}.json")).expanduser()
    versions = f"tricaffe {tricaffe.__version__}, torch {torch.__version__}, triton {triton.__version__}"
    tuned, failed = Tuned(arch, gpu.cuda.get_device_name(), versions, {}), []
    entries = saving.add(path, tuned)
    print(f"Tuning for {tuned.hardware} ({arch}). Each result is saved in {path} as it comes.", flush=True)
    _compile_ahead(gpu, searches)
    with timing_worker() as worker:
        tuner = _Tuner(gpu, worker, entries)
        with tqdm(
            desc="timing", total=sum(1 + len(x.candidates) for x in searches), leave=False, disable=None
        ) as progress:
            for search in searches:
                if (winner := tuner.best(search, progress)) is None:
                    failed.append(search.key)
                    continue
                entries[search.key] = winner
                saving.add(path, tuned._replace(entries={search.key: winner}))
                tqdm.write(f"{search.key}: {winner or 'as built in'}")
        table = tuner.report(searches)
    print(f"\n{tuned.hardware} ({arch}); {versions}. Microseconds on the GPU, on a cold cache:\n\n{table}\n")
    print(f"To use the results: export {tuning_file.VARIABLE}={path.resolve()}")
    if failed:
        print(f"FAILED: nothing that was tried works here for {', '.join(failed)}")
    return not failed
