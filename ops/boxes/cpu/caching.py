"""Compile an entry point, with Numba's cache on disk as a help that may fail."""

import contextlib
import hashlib
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba

Loop = Callable[..., Any]
_HERE = Path(__file__).parent
SOURCES = (*sorted(_HERE.glob("*.py")), _HERE.with_name("sampling.py"))
_jit = numba.njit(nogil=True, error_model="numpy")


def _renamed(function: Loop, signature: tuple[object, ...]) -> Loop:
    """A copy whose name, and so whose cache files, belong to this code, signature and processor alone.

    Numba would notice a change to one source file only. And it numbers the variants of a function as they come, so two
    processes can give one number to different ones.
    """
    processor = numba.config.CPU_NAME, numba.config.CPU_FEATURES, llvmlite.binding.get_host_cpu_name()
    features = numba.core.codegen.get_host_cpu_features()
    sources = (*SOURCES, *sorted(Path(function.__code__.co_filename).parent.glob("*.py")))
    facts = [numba.__version__, processor, features, signature, *(path.read_bytes() for path in sources)]
    copy = types.FunctionType(function.__code__, function.__globals__)
    copy.__qualname__ = f"{function.__name__}_{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}"
    return copy


def _compiled(function: Loop, signature: tuple[object, ...]) -> Loop:
    loop = _jit(function)
    with contextlib.suppress(Exception):  # the sources are not files, no folder can be written, or the disk is full
        loop = _jit(_renamed(function, signature))
        loop.enable_caching()
        try:
            loop.compile(signature)
        except Exception:
            if not loop.signatures:  # a file is damaged, so start the cache afresh
                loop.recompile()
                loop.compile(signature)
    return loop if loop.signatures else _jit(function)


class EntryPoint:
    """A function of contiguous vectors and matrices, numbers and None, which is compiled for each set of types."""

    def __init__(self, function: Loop) -> None:
        self.function, self.loops = function, dict[tuple[object, ...], Loop]()

    def __call__(self, *arguments: Any) -> Any:
        key = tuple([getattr(x, "dtype", x is None) for x in arguments])
        try:
            if key not in self.loops:
                self.loops[key] = _compiled(self.function, tuple(map(numba.typeof, arguments)))
            return self.loops[key](*arguments)
        except SystemError as error:  # Numba's, if a signal's handler raises while it makes the result's arrays
            cause: BaseException = error
            while isinstance(cause, SystemError) and cause.__cause__:
                cause = cause.__cause__
            raise cause from None
