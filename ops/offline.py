"""Compile a launch for a GPU that need not be present. Uses Triton's private names."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel, make_backend
from triton.runtime.jit import MockTensor, create_function_from_signature

from .launch import Launch, Machine


def _target(arch: str) -> GPUTarget:
    if arch.startswith("sm_"):
        return GPUTarget("cuda", int(arch[3:]), 32)
    return GPUTarget("hip", arch, Machine(arch).warp_lanes)


def compile_launch(launch: Launch, arch: str) -> CompiledKernel:
    """The variant that this launch gets on `arch` ("sm_90", "gfx942"), given aligned buffers."""
    target = _target(arch)
    backend, kernel = make_backend(target), launch.kernel
    arguments = (
        launch.bound(lambda array: (0.5, 0.0, 0.0) if array.on_host else MockTensor(array.dtype)) | launch.options()
    )
    bound, variant, options = create_function_from_signature(kernel.signature, kernel.params, backend)(**arguments)
    options, signature, constants, attributes = kernel._pack_args(backend, launch.options(), bound, variant, options)
    return triton.compile(ASTSource(kernel, signature, constants, attributes), target, options.__dict__)
