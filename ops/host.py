"""Run the primitives that have loops of their own for the CPU."""

import ctypes
import functools
import mmap
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

from .primitive import AnyOptions

LOOPS = {  # each one's family
    name + ending: name for name in ("roi_align", "roi_align_3d") for ending in ("", "_backward")
} | {"paste_masks": "paste", "locate_keypoints": "keypoints"}
HUGE = 2**22  # bytes, from which NumPy asks for huge pages
MADV_HUGEPAGE = 14


def ask_for_huge_pages(address: int, size: int) -> None:
    """As NumPy does for its own large arrays: faulting in small pages can take as long as computing their contents."""
    if size >= HUGE and sys.platform == "linux" and os.environ.get("NUMPY_MADVISE_HUGEPAGE") != "0":
        skipped = -address % mmap.PAGESIZE
        start, length = ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped)
        ctypes.CDLL(None).madvise(start, length, MADV_HUGEPAGE)


@functools.cache
def _loops(family: str) -> ModuleType | None:
    """Numba is slow to import, so that waits for the first call."""
    try:
        if import_module("numba").config.DISABLE_JIT:  # the loops are part LLVM code, so Python cannot run them
            return None
        return import_module(f"tricaffe.ops.{family}.cpu")
    except (ImportError, OSError, RuntimeError) as error:
        warnings.warn(f"tricaffe cannot load Numba, so RoIAlign on a CPU is much slower: {error}", stacklevel=1)
        return None


def has_loops(name: str) -> bool:
    """If not, the primitive's formula runs."""
    return name in LOOPS and _loops(LOOPS[name]) is not None


def run(
    name: str, options: AnyOptions, outputs: Sequence[np.ndarray], inputs: Sequence[np.ndarray | None], cores: int
) -> None:
    """Fill `outputs`, on up to `cores` threads."""
    for output in outputs:
        if output.nbytes >= HUGE:
            ask_for_huge_pages(output.ctypes.data, output.nbytes)
    getattr(_loops(LOOPS[name]), name)(options, cores, outputs, *inputs)
