"""Run the primitives that have loops of their own for the CPU."""

import ctypes
import mmap
import os
import sys
from collections.abc import Sequence
from importlib import import_module

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

from . import threads
from .primitive import AnyOptions

LOOPS = {"roi_align": "tricaffe.ops.roi_align.cpu", "roi_align_backward": "tricaffe.ops.roi_align.cpu"}
"""Where each one's function is. Those modules are slow to import, so that waits for the first call."""
HUGE = 2**22  # bytes, from which NumPy asks for huge pages
MADV_HUGEPAGE = 14


def ask_for_huge_pages(address: int, size: int) -> None:
    """As NumPy does for its own large arrays: faulting in small pages can take as long as computing their contents."""
    if size >= HUGE and sys.platform == "linux" and os.environ.get("NUMPY_MADVISE_HUGEPAGE") != "0":
        skipped = -address % mmap.PAGESIZE
        start, length = ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped)
        ctypes.CDLL(None).madvise(start, length, MADV_HUGEPAGE)


def run(
    name: str,
    options: AnyOptions,
    outputs: Sequence[np.ndarray],
    inputs: Sequence[np.ndarray | None],
    cores: int,
) -> None:
    """Fill `outputs`, on up to `cores` threads."""
    for output in outputs:
        ask_for_huge_pages(output.ctypes.data, output.nbytes)
    threads.limit.set(cores)
    with np.errstate(all="ignore"):
        getattr(import_module(LOOPS[name]), name)(options, outputs, *inputs)
