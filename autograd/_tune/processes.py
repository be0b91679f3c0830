"""Worker processes. They start afresh, since a fork cannot use a GPU, and Triton picks its mode as it is imported."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.context import SpawnContext, SpawnProcess
from typing import Any, TypeVar

Result = TypeVar("Result")
MOST_COMPILERS = 16  # each takes about a gigabyte


class _Process(SpawnProcess):
    """It has its `environment` from its first instruction, since PyTorch reads some variables as it is imported."""

    def __init__(self, environment: dict[str, str], **options: Any) -> None:
        super().__init__(**options)
        self.environment = environment

    def start(self) -> None:
        before = {name: os.environ[name] for name in self.environment if name in os.environ}
        os.environ.update(self.environment)  # `multiprocessing` takes no environment but ours
        try:
            super().start()
        finally:
            for name in self.environment:
                del os.environ[name]
            os.environ.update(before)


@contextlib.contextmanager
def workers(count: int, **environment: str) -> Iterator[ProcessPoolExecutor]:
    context: Any = SpawnContext()
    context.Process = functools.partial(_Process, environment)
    pool = ProcessPoolExecutor(count, context)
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
