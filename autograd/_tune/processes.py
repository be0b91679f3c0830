"""Worker processes. They start afresh, since a fork cannot use a GPU, and Triton picks its mode as it is imported."""

import contextlib
import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")
MOST_COMPILERS = 16  # each takes about a gigabyte


def _set(environment: dict[str, str]) -> None:
    os.environ.update(environment)


@contextlib.contextmanager
def workers(count: int, **environment: str) -> Iterator[ProcessPoolExecutor]:
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _set, (environment,))
    try:
        yield pool
    except BaseException:
        pool.shutdown(cancel_futures=True)
        raise
    pool.shutdown()


def compilers() -> contextlib.AbstractContextManager[ProcessPoolExecutor]:
    """For compiling kernels side by side, each worker on one core."""
    count = min(len(os.sched_getaffinity(0)), MOST_COMPILERS)
    return workers(count, TRITON_INTERPRET="0", JAX_PLATFORMS="cpu", TORCHINDUCTOR_COMPILE_THREADS="1")


class Worker(contextlib.ExitStack):
    """One process. A new one takes over after any error, since a bad launch spoils a GPU's context."""

    def __init__(self, **environment: str) -> None:
        super().__init__()
        self._environment = environment
        self._pool: ProcessPoolExecutor | None = None

    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        self._pool = self._pool or self.enter_context(workers(1, **self._environment))
        try:
            return self._pool.submit(function, *arguments).result()
        except Exception:
            self._pool = None
            self.close()
            raise
