"""Compile a launch for a GPU that need not be present, and read its machine code. Uses Triton's private names."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import MockTensor, create_function_from_signature

from .launch import Launch


class Report(NamedTuple):
    """What one kernel costs on an NVIDIA GPU."""

    registers: int
    spilled_bytes: int
    shared_bytes: int
    load_bits: int  # the widest access to global memory
    store_bits: int
    tensor_cores: bool


def compile_launch(launch: Launch, arch: str) -> Any:
    """The variant that this launch gets on `arch` ("sm_90", "gfx942"), given aligned buffers."""
    target = GPUTarget("cuda", int(arch[3:]), 32) if arch.startswith("sm_") else GPUTarget("hip", arch, 64)
    backend, kernel = make_backend(target), launch.kernel
    arguments = (
        launch.bound(lambda array: (0.5, 0.0, 0.0) if array.on_host else MockTensor(array.dtype)) | launch.options()
    )
    bound, variant, options = create_function_from_signature(kernel.signature, kernel.params, backend)(**arguments)
    options, signature, constants, attributes = kernel._pack_args(backend, launch.options(), bound, variant, options)
    return triton.compile(ASTSource(kernel, signature, constants, attributes), target, options.__dict__)


def report(compiled: Any) -> Report:
    ptx = compiled.asm["ptx"]
    (arch,) = re.findall(r"^\.target (\w+)", ptx, re.MULTILINE)
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        # ptxas tells spills from other uses of the stack, such as the argument reduction in `sin`.
        fusion = [] if compiled.metadata.enable_fp_fusion else ["--fmad=false"]
        usage = _output(triton.knobs.nvidia.ptxas.path, "-v", *fusion, f"--gpu-name={arch}", source, "-o", binary)
        code = _output(triton.knobs.nvidia.nvdisasm.path, "-c", binary)
    return Report(
        registers=int(re.findall(r"Used (\d+) registers", usage)[0]),
        spilled_bytes=sum(map(int, re.findall(r"(\d+) bytes spill stores", usage))),
        shared_bytes=compiled.metadata.shared,
        load_bits=_widest(code, "LDG|LDGSTS"),
        store_bits=_widest(code, "STG|REDG"),
        tensor_cores=bool(re.search(r"\bHG?MMA\b", code)),
    )


def _output(*command: Any) -> str:
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout


def _widest(code: str, instructions: str) -> int:
    widths = {"128": 128, "F32x4": 128, "64": 64, "F64": 64, "F32x2": 64, "U16": 16, "S16": 16, "U8": 8, "S8": 8}
    return max(
        (
            next((widths[part] for part in suffix.split(".") if part in widths), 32)
            for suffix in re.findall(rf"\b(?:{instructions})(\.[\w.]+)", code)
        ),
        default=0,
    )
