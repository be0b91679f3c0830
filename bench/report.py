"""The kernel report: what each launch of a case compiles to. It needs no GPU."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest.mock import patch

from tricaffe.ops import offline
from tricaffe.ops.launch import Launch, Machine
from tricaffe.ops.registry import PRIMITIVES
from tricaffe.torch._executor import plan_of
from tricaffe.torch._framework import XP

from .cases import Case
from .trial import Trial

# Per multiprocessor, on sm_90.
REGISTERS, SHARED_BYTES, WARPS, BLOCKS = 65536, 228 * 1024, 64, 32


def planned(work: Callable[[], object], machine: Machine) -> list[Launch]:
    """The launches that `work`, which uses meta tensors, would make on `machine`."""
    found, call = [], XP.call

    def record(name: str, inputs: Sequence[Any], options: Any) -> Any:
        outputs = call(name, inputs, options)
        found.extend(plan_of(PRIMITIVES[name], machine, options, outputs, inputs).launches)
        return outputs

    with patch.object(XP, "call", record):
        work()
    return found


def launches(case: Case, machine: Machine, direction: str = "both") -> list[Launch]:
    """Those of the "forward" pass, the "backward" pass or "both"."""
    trial = Trial(case, "meta")
    return planned(trial.work(trial.ours, direction), machine._replace(deterministic=case.deterministic))


def occupancy(report: offline.Report, warps: int) -> float:
    """The share of a multiprocessor's warp slots that the kernel can fill."""
    registers = -(-report.registers // 8) * 8 * 32 * warps
    blocks = min(REGISTERS // registers, SHARED_BYTES // (report.shared_bytes + 1024), WARPS // warps, BLOCKS)
    return blocks * warps / WARPS


def rows(cases: Sequence[Case]) -> Iterator[dict[str, object]]:
    """One row for each distinct sm_90 kernel, under the first case that launches it."""
    seen = set()
    for case in cases:
        for launch in launches(case, Machine()):
            compiled = offline.compile_launch(launch, "sm_90")
            if compiled.hash not in seen:
                seen.add(compiled.hash)
                report = offline.report(compiled)
                head = {"case": case.name, "kernel": launch.kernel.__name__.removesuffix("_kernel")}
                yield head | report._asdict() | {"occupancy": round(occupancy(report, launch.warps), 2)}
