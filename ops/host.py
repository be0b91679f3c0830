"""Run a primitive's NumPy path."""

import ctypes
import mmap
import os
import sys
from collections.abc import Sequence

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

from . import threads
from .primitive import AnyOptions, Primitive

HUGE = 2**22  # bytes, from which NumPy asks for huge pages
MADV_HUGEPAGE = 14


def summing_type(x: np.ndarray) -> type:
    """`primitive.accumulator` for an array of floats. A NumPy type is slow to tell its name."""
    return np.float64 if x.itemsize == 8 else np.float32


def _ask_for_huge_pages(x: np.ndarray) -> None:
    """As NumPy does for its own large arrays: faulting in small pages takes longer than a streaming op."""
    if sys.platform == "linux" and os.environ.get("NUMPY_MADVISE_HUGEPAGE") != "0":
        address, size = x.ctypes.data, x.nbytes
        skipped = -address % mmap.PAGESIZE
        start, length = ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped)
        ctypes.CDLL(None).madvise(start, length, MADV_HUGEPAGE)


def run(
    primitive: Primitive,
    options: AnyOptions,
    outputs: Sequence[np.ndarray],
    inputs: Sequence[np.ndarray | None],
    cores: int,
) -> None:
    """Fill `outputs`, on up to `cores` threads."""
    for output in outputs:
        if output.nbytes >= HUGE:
            _ask_for_huge_pages(output)
    threads.limit.set(cores)
    with np.errstate(all="ignore"):
        primitive.cpu(options, outputs, *inputs)
