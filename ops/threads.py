"""Split the NumPy paths' work into pieces that fit the cache, and share them among threads.

NumPy and SciPy release the GIL. The pieces never depend on the number of threads, and so neither do the results.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

Index = tuple[Any, ...]
Item = TypeVar("Item")

limit = ContextVar("limit", default=1)


def each(work: Callable[[Item], object], items: Sequence[Item], most: int) -> None:
    """Do every item, on at most `most` threads, this one included. No thread outlives the call, so forking is safe."""
    count = min(limit.get(), len(items), most)

    def share(thread: int, count: int) -> None:
        for item in items[len(items) * thread // count : len(items) * (thread + 1) // count]:
            work(item)

    if count <= 1:
        share(0, 1)
        return
    with ThreadPoolExecutor(count - 1) as pool:
        others = []
        for thread in range(1, count):
            try:
                others.append(pool.submit(copy_context().run, share, thread, count))
            except RuntimeError:  # Python starts no thread once the main one has ended
                share(thread, count)
        share(0, count)
        for other in others:
            other.result()


def pieces(shape: Sequence[int], entries: int) -> list[Index]:
    """Indices that cover an array in order, each with at most `entries` entries. They keep every axis."""
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= entries)
    steps = [1] * axis + [entries // math.prod(shape[axis + 1 :])]
    cuts = ([slice(i, i + step) for i in range(0, n, step)] for n, step in zip(shape, steps, strict=False))
    return list(itertools.product(*cuts))
