"""The bytes that each kernel asks for, counted in Triton's interpreter with an H100's block sizes. It needs no GPU."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from unittest.mock import patch

import numpy as np
from torch import Tensor

from tricaffe._tune.processes import workers
from tricaffe.ops.launch import Launch, Machine
from tricaffe.ops.primitive import Array
from tricaffe.torch import _executor

from .cases import Case, named
from .trial import Trial

SECTOR = 32  # bytes: the unit in which a GPU's caches move data
MOST_PROGRAMS, MOST_ACCESSES, MOST_LANES = 256, 4000, 2**23  # a launch's sample ends at any of these


def _span(x: object) -> tuple[int, int]:
    return (x.data_ptr(), x.untyped_storage().nbytes()) if isinstance(x, Tensor) else (0, 0)


def counted(case: Case) -> list[dict[str, object]]:
    """One row per kernel of the forward pass and any backward. The process must be in the interpreter's mode."""
    from tricaffe.ops import interpreter

    totals: dict[str, Counter[str]] = defaultdict(Counter)
    counts: Counter[str] = Counter()
    touched: list[np.ndarray] = []  # the sectors of one program

    def on_access(kind: str, addresses: np.ndarray, mask: np.ndarray, width: int) -> None:
        used = addresses[mask]
        counts["loaded" if kind == "load" else "stored"] += used.size * width
        touched.append(np.unique(used // SECTOR))
        counts.update(sectors=touched[-1].size * SECTOR, used=used.size, lanes=mask.size, accesses=1)

    def run_sample(launch: Launch, buffer: Callable[[Array], object]) -> None:
        name, done = launch.kernel.__name__.removesuffix("_kernel"), 0
        counts.clear()
        spans: dict[tuple[int, int], int] = {}  # by each array's first address and size, the programs' distinct bytes
        launch.bound(lambda x: spans.setdefault(_span(buffer(x)), 0))
        for program in np.random.default_rng(0).permutation(launch.programs).tolist():
            with interpreter.only_program(program):
                launch.kernel[(1,)](**launch.bound(buffer))
            done, addresses = done + 1, np.unique(np.concatenate(touched)) * SECTOR
            touched.clear()
            for start, size in spans:
                spans[start, size] += SECTOR * int(((addresses >= start) & (addresses < start + size)).sum())
            enough = done >= MOST_PROGRAMS or counts["accesses"] >= MOST_ACCESSES or counts["lanes"] >= MOST_LANES
            if enough and name not in ("roi_masks", "roi_order"):  # these decide what the next kernel reads
                break
        totals[name].update({key: round(count * launch.programs / done) for key, count in counts.items()})
        totals[name]["distinct"] += sum(min(count * launch.programs // done, x[1]) for x, count in spans.items())

    with patch.object(_executor, "machine_of", lambda device: Machine(deterministic=case.deterministic)):
        with patch.object(Launch, "run", lambda *_: None):
            trial = Trial(case, "cpu")
        with patch.object(Launch, "run", run_sample), interpreter.watching(on_access):
            trial.both(trial.ours)
    floor = trial.floor_bytes("both")
    return [
        {"case": case.name, "kernel": name}
        | {f"{key} MB": round(total[key] / 1e6) for key in ("loaded", "stored", "sectors", "distinct")}
        | {"lanes in use": round(total["used"] / total["lanes"], 2), "floor MB": round(floor / 1e6)}
        for name, total in totals.items()
        if total["sectors"] > floor / 100
    ]


def _counted_by_name(suite_name: str, case_name: str) -> list[dict[str, object]]:
    warnings.filterwarnings("ignore", "All-NaN")  # from scratch that no sampled program wrote
    return counted(named(suite_name, case_name))


def rows(suite_name: str, cases: Sequence[Case]) -> Iterator[dict[str, object]]:
    with workers(2, TRITON_INTERPRET="1", TRICAFFE_CHECK="0") as pool:
        for job in [pool.submit(_counted_by_name, suite_name, case.name) for case in cases]:
            yield from job.result()
