"""The switch behind `tricaffe.portable()`."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager


class _Switch(threading.local):
    def __init__(self) -> None:
        self.on = False  # torch.compile guards on an instance's attribute, but misses a default in the class


SWITCH = _Switch()
CACHE_KEYS: list[Callable[[], AbstractContextManager[object]]] = []
"""Contexts that keep a framework from reusing a trace across the switch."""


@contextmanager
def portable() -> Iterator[None]:
    """Within this block, each op that this thread calls or traces is its formula in the framework's own functions.

    A graph made here names no tricaffe op and no callback, so it runs on any device and without tricaffe. Values and
    first derivatives are the op's. Bad boxes and labels give NaN, and no memory bound holds.
    """
    before, SWITCH.on = SWITCH.on, True
    try:
        with ExitStack() as stack:
            for context in CACHE_KEYS:
                stack.enter_context(context())
            yield
    finally:
        SWITCH.on = before
