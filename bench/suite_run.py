"""Run a suite's cases in worker processes, so that no fault in one case costs the others."""

import contextlib
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, wait
from pathlib import Path
from typing import NamedTuple

from tricaffe._tune.processes import Worker, compilers
from tricaffe.ops.launch import Machine

from . import gpu, runner, store
from .cases import Case, named
from .trial import Trial

Fingerprints = dict[store.Key, str]


class Job(NamedTuple):
    suite: str
    device: str
    head: store.Head
    commit: str
    path: Path
    compiled: bool
    in_jax: bool
    budget: float  # seconds for each row's repeats


def _fingerprints(job: Job, name: str, by: str) -> Fingerprints:
    """Finding them compiles our kernels, so the timed calls find those in Triton's cache."""
    from .fingerprint import of_row

    case, machine = named(job.suite, name), Machine(**job.head["machine"])
    return {(name, direction, by): of_row(case, direction, by, machine) for direction in case.passes}


def _compile_peers(job: Job, name: str) -> None:
    """Fill Inductor's cache on disk."""
    trial = Trial(named(job.suite, name), job.device)
    for function in runner.compiled_peers(trial).values():
        trial.both(function)
    del trial
    runner.release(job.device)


def _room(case: Case) -> float:
    """About the GPU memory that a process needs to run the case's peers. Eager PyTorch keeps 14 bytes for a logit."""
    inputs = case.make("meta")
    logits = case.product_flops / 2 / inputs[0].shape[-1]
    return 2**30 + 6 * sum(x.nbytes for x in inputs) + 14 * logits


def batches(cases: Sequence[Case], room: float) -> Iterator[list[Case]]:
    """Cases whose peers fit side by side."""
    batch: list[Case] = []
    for case in sorted(cases, key=_room):
        if batch and sum(map(_room, [*batch, case])) > room:
            yield batch
            batch = []
        batch.append(case)
    yield batch


def _prepare(job: Job, cases: Sequence[Case]) -> tuple[Fingerprints, list[str]]:
    """Compile side by side, before any of them is timed. Also returns the cases that lack a fingerprint."""
    found: Fingerprints = {}
    failed = []
    with_peers = [case for case in cases if job.compiled and case.formula and not case.small]
    with compilers() as pool:
        ours = [
            (case.name, pool.submit(_fingerprints, job, case.name, by))
            for by in store.OURS
            for case in cases
            if by == "tricaffe" or (job.in_jax and case.in_jax)
        ]
        with contextlib.suppress(BrokenExecutor):  # a fault shows again when the peer is timed
            for batch in batches(with_peers, 0.7 * gpu.cuda.get_device_properties(job.device).total_memory):
                wait([pool.submit(_compile_peers, job, case.name) for case in batch])
        for name, future in ours:
            try:
                found |= future.result()
            except Exception:
                traceback.print_exc()
                failed.append(name)
    return found, failed


def _time(job: Job, name: str, fingerprints: Fingerprints) -> None:
    writer = store.Writer(job.path, job.head)
    for row in runner.measure(named(job.suite, name), job.device, job.compiled, job.in_jax, job.budget):
        if store.key(row) in fingerprints:
            row["fingerprint"] = fingerprints[store.key(row)]
        writer.add(row | {"commit": job.commit})
        time = store.clock(row)
        result = f"{time['ms']:9.4f} ms {row['of_ceiling']:5.0%} of the ceiling" if time else "out of memory"
        print(f"{name:58} {row['pass']:8} {row['by']:20} {result}", flush=True)
    runner.release(job.device)


def run(job: Job, cases: Sequence[Case]) -> list[str]:
    """Returns the cases that failed. Those of RoIAlign are timed before any other is compiled."""
    failed: list[str] = []
    with Worker() as worker:
        for pooling in (True, False):
            part = [case for case in cases if ("roi_align" in case.op) == pooling]
            fingerprints, faulty = _prepare(job, part) if part and "machine" in job.head else ({}, [])
            failed += faulty
            for case in part:
                try:
                    worker.call(_time, job, case.name, fingerprints)
                except Exception:
                    traceback.print_exc()
                    failed.append(case.name)
    return list(dict.fromkeys(failed))
