"""Share a loop among threads."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress

TAPS_PER_THREAD = 2**20  # starting a thread takes about as long as a tenth of these


def on_threads(loop: Callable[[int, int], None], taps: float, cores: int) -> None:
    """No thread outlives the call, so forking is safe."""
    count = max(min(cores, int(taps // TAPS_PER_THREAD)), 1)
    shares, errors = list(range(count)), list[BaseException]()

    def work(busy: AbstractContextManager[object]) -> None:
        with busy:
            try:
                while True:
                    loop(shares.pop(), count)
            except IndexError:
                return  # no share is left
            except Exception as error:
                errors.append(error)

    locks, threads = [threading.Lock() for _ in range(1, count)], []
    try:
        for lock in locks:
            with suppress(RuntimeError):  # Python starts no thread as it shuts down
                (thread := threading.Thread(target=work, args=(lock,))).start()
                threads.append(thread)
        work(nullcontext())
    finally:
        shares.clear()
        while locks:  # the threads write to bare addresses, so not even Ctrl-C may free the arrays under them
            try:
                with locks[-1]:
                    locks.pop()
            except BaseException as error:
                errors.append(error)
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]


MOST_STAGED = 20 * 2**20  # bytes per thread
