"""Make Triton's interpreter fit for our kernels. This file and offline.py hold every use of Triton's private names."""

import dataclasses
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter

from .launch import Machine, size
from .launcher import Launcher
from .primitive import ITEM_SIZE, AnyOptions, Array, Primitive

_LOCK = threading.Lock()  # the interpreter keeps its state in globals, and JAX calls back from many threads
_Builder, _Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
_cast, _dot, _binary = _Builder.cast_impl, _Builder.create_dot, _Builder.binary_op


class _Pointer:
    """A NumPy array with as much of a tensor's interface as the interpreter and memory tracers use."""

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.shape, self.dtype = array, array.shape, array.dtype.name

    def data_ptr(self) -> int:
        return self.array.ctypes.data

    def element_size(self) -> int:
        return self.array.itemsize

    def numel(self) -> int:
        return self.array.size

    def stride(self) -> tuple[int, ...]:
        return tuple(step // self.array.itemsize for step in self.array.strides)


def _without_bfloat16(handle: Any) -> Any:
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return _Handle(handle.data.view(ml_dtypes.bfloat16).astype(np.float32), tl.float32)


def _rounding_cast(builder: Any, source: Any, to: Any) -> Any:
    source = _without_bfloat16(source)
    if to.scalar == tl.bfloat16:
        return _Handle(source.data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)
    return _cast(builder, source, to)


def _decoding_dot(builder: Any, a: Any, b: Any, *rest: Any) -> Any:
    return _dot(builder, _without_bfloat16(a), _without_bfloat16(b), *rest)


def _typed_binary(builder: Any, *args: Any) -> Any:
    """A comparison would keep its operands' type, and Triton 3.9 refuses a mask of that type."""
    result = _binary(builder, *args)
    return _Handle(result.data, tl.int1) if result.data.dtype == np.bool_ else result


def _pow(base: Any, exponent: Any) -> Any:
    return tl.tensor(_Handle(np.power(base.handle.data, exponent.handle.data), base.dtype), base.type)


@contextmanager
def mended() -> Iterator[None]:
    """Correct the interpreter while our kernels run, and leave it as it was for everyone else."""
    if not isinstance(tl.sum, interpreter.InterpretedFunction):
        raise RuntimeError("TRITON_INTERPRET=1 must be set before Triton is imported")
    patch_tensor, builder = interpreter._patch_lang_tensor, interpreter.interpreter_builder

    def patch_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda x: x.handle.data.item())  # Triton 3.6 with NumPy 2.4

    with _LOCK, np.errstate(all="ignore"), ExitStack() as stack:  # masked lanes are computed too
        for owner, name, replacement in (
            (_Builder, "cast_impl", _rounding_cast),
            (_Builder, "create_dot", _decoding_dot),
            (_Builder, "binary_op", _typed_binary),
            (libdevice, "pow", _pow),
            (interpreter, "_patch_lang_tensor", patch_index),
            # Overflow checks are computed at every integer operation, and then ignored unless debugging.
            (builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)),
            # The arrays are on the host already.
            (interpreter.GridExecutor, "_init_args_hst", lambda _, args, kwargs: (args, kwargs)),
            (interpreter.GridExecutor, "_restore_args_dev", lambda *_: None),
            # Each call of a device function would patch the whole language again, which is most of the run time.
            (interpreter.InterpretedFunction, "__call__", lambda f, *args, **kwargs: f.rewrite()(*args, **kwargs)),
        ):
            stack.enter_context(patch.object(owner, name, replacement))
        stack.callback(interpreter._patch_lang(tl.sum.fn).restore)
        yield


def _scratch(array: Array) -> np.ndarray:
    """Aligned as on a GPU. All its bits are set, which is NaN or -1, so that a read before a write shows."""
    length = size(array) * ITEM_SIZE[array.dtype]
    room = np.full(length + 128, 255, np.uint8)
    return room[-room.ctypes.data % 128 :][:length].view(array.dtype)


def run_on_numpy(
    primitive: Primitive,
    machine: Machine,
    options: AnyOptions,
    outputs: Sequence[np.ndarray],
    inputs: Sequence[np.ndarray | None],
) -> None:
    """Fill `outputs` by the primitive's kernels."""
    buffers: list[Any] = [x if x is None else _Pointer(x) for x in (*inputs, *outputs)]
    arrays = [x and Array(x.shape, x.dtype, x.stride(), slot) for slot, x in enumerate(buffers)]
    plan = primitive.plan(machine, options, tuple(arrays[len(inputs) :]), *arrays[: len(inputs)])
    buffers += [_Pointer(_scratch(x)) for x in plan.scratch]
    for x in plan.zeroed:
        buffers[x.slot].array[...] = 0
    with mended():
        for launch in plan.launches:
            Launcher(launch)(buffers)
