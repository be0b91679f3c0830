"""Stored results: one JSON-lines file per device, whose first line is the environment."""

import datetime
import importlib.metadata
import json
import os
import platform
import re
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NotRequired, TypedDict

from . import gpu

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "bench" / "results"
UNKNOWN = "unknown"
OURS = ("tricaffe", "tricaffe.jax")
Key = tuple[str, str, str]  # the case, the pass and the contender
Clock = Literal["device", "wall", "stream", "wall_one_thread", "looped"]
MOST_EXACT_FIRST: tuple[Clock, ...] = ("device", "wall", "stream")


class Time(TypedDict):
    ms: float
    spread: float


class Gpu(TypedDict):
    """The fields of `Machine` that are the same throughout a run."""

    arch: str
    processors: int
    allow_tf32: bool


class Head(TypedDict):
    hardware: str
    device: str
    versions: dict[str, str]
    machine: NotRequired[Gpu]


Row = TypedDict(
    "Row",
    {
        "case": str,
        "op": str,
        "pass": str,
        "by": str,
        "date": str,
        "commit": str,
        "note": str,  # shown below the tables that hold the row
        "fingerprint": str,
        "error": float,
        "out_of_memory": bool,
        "gradient_bytes": int,
        "output_bytes": int,
        "peak_bytes": int | None,
        "of_ceiling": float,
        "device": Time,
        "wall": Time,
        "stream": Time,
        "wall_one_thread": Time,
        "looped": Time,
    },
    total=False,
)


def environment(device: str) -> Head:
    if device == gpu.DEVICE:
        hardware = gpu.cuda.get_device_name()
    else:
        info = Path("/proc/cpuinfo")
        named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
        hardware = f"{named[1] if named else platform.machine()}, {os.cpu_count()} cores"
    versions = {"python": platform.python_version()}
    for package in ("torch", "torchvision", "triton", "jax", "jax-triton", "numpy", "numba"):
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    head: Head = {"hardware": hardware, "device": device, "versions": versions}
    if device == gpu.DEVICE:
        import triton

        versions["triton"] = triton.__version__  # PyTorch's ROCm builds install it under another name
        arch, processors, _, allow_tf32 = gpu.GPU.machine()
        head |= {"device": "cuda", "machine": {"arch": arch, "processors": processors, "allow_tf32": allow_tf32}}
    return head


def commit() -> str:
    """Of the code that runs, with "+changes" if that is not all committed. A copy without git's files has none."""

    def git(*arguments: str) -> str:
        return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()

    if not (ROOT / ".git").exists():
        return UNKNOWN
    changes = git("status", "--porcelain", "--", "ops", "autograd", "bench", ":!bench/results")
    return git("rev-parse", "--short", "HEAD") + "+changes" * bool(changes)


def path_in(folder: Path, head: Head) -> Path:
    return folder / f"{re.sub(r'[^a-z0-9]+', '-', head['hardware'].lower())}.jsonl"


def key(row: Row) -> Key:
    return row["case"], row["pass"], row["by"]


def load(path: Path) -> tuple[Head, dict[Key, Row]]:
    head, *rows = map(json.loads, path.read_text().splitlines())
    return head, {key(row): row for row in rows}


class Writer:
    """Saves after every row. Rows of an earlier run stay, if it had the same environment, until they are replaced."""

    def __init__(self, path: Path, head: Head) -> None:
        self.path, self.head = path, head
        earlier, rows = load(path) if path.exists() else (None, {})
        self.rows = rows if earlier == head else {}
        path.parent.mkdir(parents=True, exist_ok=True)

    def add(self, row: Row) -> None:
        self.rows[key(row)] = row | {"date": datetime.date.today().isoformat()}
        draft = self.path.with_suffix(".tmp")
        draft.write_text("".join(json.dumps(line) + "\n" for line in (self.head, *self.rows.values())))
        draft.replace(self.path)


def clock(row: Row) -> Time | None:
    """The row's most exact time."""
    return next((row[name] for name in MOST_EXACT_FIRST if name in row), None)


def regressions(before: Path, after: Path, threshold: float) -> Iterator[str]:
    """Our rows that got slower by more than `threshold` and both runs' spread."""
    (old_head, old_rows), (new_head, new_rows) = load(before), load(after)
    if old_head["hardware"] != new_head["hardware"]:
        raise ValueError(f"the runs are from different hardware: {old_head['hardware']} and {new_head['hardware']}")
    for name, row in new_rows.items():
        old, new = clock(old_rows.get(name, {})), clock(row)
        if row["by"] not in OURS or old is None:
            continue
        if new is None:
            yield f"{' | '.join(name)}: now out of memory"
        elif new["ms"] > old["ms"] * (1 + max(threshold, old["spread"] + new["spread"])):
            yield f"{' | '.join(name)}: {old['ms']} ms -> {new['ms']} ms"


def table(head: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    if not rows:
        return ""
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (head, ["---"] * len(head), *rows))
