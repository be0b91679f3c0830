"""Read a compiled kernel's machine code."""

import re
import subprocess
import tempfile
from typing import NamedTuple

import triton
from triton.compiler import CompiledKernel

from tricaffe.ops.launch import cdiv


class Report(NamedTuple):
    """What one kernel costs on a GPU."""

    registers: int
    spilled_bytes: int
    shared_bytes: int
    load_bits: int  # the widest access to global memory
    store_bits: int
    tensor_cores: bool


def spilled_bytes(compiled: CompiledKernel) -> int:
    """The memory in which each thread keeps what its registers cannot hold. Far cheaper than `report`."""
    if "amdgcn" in compiled.asm:
        return 4 * _number(r"\.vgpr_spill_count: +(\d+)", compiled.asm["amdgcn"])
    # The stack also holds the arrays that the PTX declares, as for the argument reduction in `sin`.
    arrays = sum(map(int, re.findall(r"__local_depot\d+\[(\d+)\]", compiled.asm["ptx"])))
    return max(_resource(compiled, "STACK") - cdiv(arrays, 8) * 8, 0)


def machine_code(compiled: CompiledKernel) -> str:
    if "amdgcn" in compiled.asm:
        return compiled.asm["amdgcn"]
    return _read_cubin(compiled, triton.knobs.nvidia.nvdisasm.path, "-c")


def report(compiled: CompiledKernel) -> Report:
    code = machine_code(compiled)
    if "amdgcn" in compiled.asm:
        registers = _number(r"\.vgpr_count: +(\d+)", code)
        loads, stores = _widest_amd(code, "load"), _widest_amd(code, "store")
    else:
        registers = _resource(compiled, "REG")
        loads, stores = _widest_nvidia(code, "LDG|LDGSTS"), _widest_nvidia(code, "STG|REDG")
    tensor_cores = bool(re.search(r"\b(HG?MMA|UTCHMMA|v_mfma_\w+|v_wmma_\w+)\b", code))
    return Report(registers, spilled_bytes(compiled), compiled.metadata.shared, loads, stores, tensor_cores)


def _number(pattern: str, text: str) -> int:
    return int(re.findall(pattern, text)[0])


def _resource(compiled: CompiledKernel, name: str) -> int:
    return _number(rf"\b{name}:(\d+)", _read_cubin(compiled, triton.knobs.nvidia.cuobjdump.path, "-res-usage"))


def _read_cubin(compiled: CompiledKernel, tool: str, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        return subprocess.run([tool, option, file.name], check=True, text=True, capture_output=True).stdout


def _widest_amd(code: str, access: str) -> int:
    """CDNA spells a width as "dwordx4" or "ushort", and RDNA as "b128" or "u16"."""
    widths = {"x4": 128, "128": 128, "x3": 96, "96": 96, "x2": 64, "64": 64, "short": 16, "16": 16, "byte": 8, "8": 8}
    kinds = re.findall(rf"\b(?:global|buffer)_{access}_([a-z0-9]+)", code)
    return max((next((bits for end, bits in widths.items() if kind.endswith(end)), 32) for kind in kinds), default=0)


def _widest_nvidia(code: str, instructions: str) -> int:
    widths = {"128": 128, "F32x4": 128, "64": 64, "F64": 64, "F32x2": 64, "U16": 16, "S16": 16, "U8": 8, "S8": 8}
    return max(
        (
            next((widths[part] for part in suffix.split(".") if part in widths), 32)
            for suffix in re.findall(rf"\b(?:{instructions})(\.[\w.]+)", code)
        ),
        default=0,
    )
