"""The kernel report: what each launch of a case compiles to. It needs no GPU."""

from collections.abc import Iterator, Sequence

from tricaffe._tune import trial
from tricaffe.ops import offline
from tricaffe.ops.launch import Launch, Machine

from . import assembly
from .cases import Case

# Per multiprocessor, on sm_90.
REGISTERS, SHARED_BYTES, WARPS, BLOCKS = 65536, 228 * 1024, 64, 32


def launches(case: Case, machine: Machine, direction: str = "both") -> list[Launch]:
    """Those of the "forward" pass, the "backward" pass or "both"."""
    return trial.launches(case, machine._replace(deterministic=case.deterministic), direction)


def occupancy(report: assembly.Report, warps: int) -> float:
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
                report = assembly.report(compiled)
                head = {"case": case.name, "kernel": launch.kernel.__name__.removesuffix("_kernel")}
                yield head | report._asdict() | {"occupancy": round(occupancy(report, launch.warps), 2)}
