"""A hash of what a row of ours launches, which tells whether a stored figure is of the current kernels.

It needs no GPU. `python -m bench.fingerprint RUN` is the process that `current` starts.
"""

import hashlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import triton

from tricaffe.ops import offline
from tricaffe.ops.launch import Launch, Machine
from tricaffe.ops.primitive import Array

from . import report, store
from .cases import SUITES, Case, suite

# Comments, source positions, the labels that mark them, and the debug sections at the end; in PTX and AMD's assembly.
DEBUG_INFO = re.compile(
    r"//.*|(?<!\S);.*|^\s*\.(loc|file)\s.*|^(\$L__|\.L)(tmp|func_begin|func_end)\d+:|\.section\s+\.debug(?s:.*)",
    re.MULTILINE,
)


def _numbers(value: object) -> list[float]:
    if isinstance(value, tuple) and not isinstance(value, Array):
        return [number for item in value for number in _numbers(item)]
    return [value] if isinstance(value, int | float) else []


def of_launches(launches: Sequence[Launch], arch: str) -> str:
    """The numbers passed at run time count too, since they set how long a kernel's loops are."""
    digest = hashlib.sha256()
    for launch in launches:
        compiled = offline.compile_launch(launch, arch)
        assembly = compiled.asm["ptx" if arch.startswith("sm_") else "amdgcn"]
        code = DEBUG_INFO.sub("", assembly).replace(launch.kernel.__name__, "kernel").split()
        numbers = _numbers(tuple(launch.arguments[p.name] for p in launch.kernel.params if not p.is_constexpr))
        settings = launch.programs, launch.warps, launch.fuse_multiply_add, compiled.metadata.shared
        digest.update(json.dumps([code, numbers, settings]).encode())
    return digest.hexdigest()[:12]


def of_row(case: Case, direction: str, by: str, machine: Machine) -> str:
    if by == "tricaffe.jax":
        from .jax_runner import launches_in_jax

        return of_launches(launches_in_jax(case, machine, direction), machine.arch)
    return of_launches(report.launches(case, machine, direction), machine.arch)


def rows(cases: Sequence[Case], machine: Machine, in_jax: bool) -> Iterator[dict[str, str]]:
    for case in cases:
        for by in store.OURS if in_jax and case.in_jax else ("tricaffe",):
            for direction in case.passes:
                found = of_row(case, direction, by, machine)
                yield {"case": case.name, "pass": direction, "by": by, "fingerprint": found}


def current(path: Path) -> set[store.Key]:
    """The rows of a stored run that would launch the same today.

    Only the run's own Triton can tell, so a process of its own compiles them. If that Triton is not the installed one,
    it must be where the Makefile puts other versions, such as .venv/triton-3.6.
    """
    head, stored = store.load(path)
    if not any("fingerprint" in row for row in stored.values()):
        return set()
    version = head["versions"]["triton"]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRICAFFE_TUNING": ""}
    if version != triton.__version__:
        search_path = [str(_triton_folder(version)), os.environ.get("PYTHONPATH", "")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
    command = [sys.executable, "-m", __name__, str(path.resolve())]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"cannot check the fingerprints in {path.name}: {result.stderr}")
    return {tuple(key) for key in json.loads(result.stdout.splitlines()[-1])}


def _triton_folder(version: str) -> Path:
    return Path(sys.prefix, "triton-" + ".".join(version.split(".")[:2]))


def _unchanged(path: Path) -> Iterator[store.Key]:
    head, stored = store.load(path)
    version = head["versions"]["triton"]
    if version != triton.__version__:
        install = f"pip install --upgrade --no-deps --target {_triton_folder(version)} triton=={version}"
        sys.exit(f"they need Triton {version}, got {triton.__version__}. Run: {install}")
    cases, machine = {case.name: case for name in SUITES for case in suite(name)}, Machine(**head["machine"])
    for (name, direction, by), row in stored.items():
        if "fingerprint" in row and name in cases and row["fingerprint"] == of_row(cases[name], direction, by, machine):
            yield name, direction, by


if __name__ == "__main__":
    print(json.dumps(list(_unchanged(Path(sys.argv[1])))))
