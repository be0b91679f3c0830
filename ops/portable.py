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
    """Within this block, run every op as its formula in the framework's own functions.

    Use it around `torch.export`, `torch.jit.trace`, `torch.compile` or `jax.export`. A graph made here names no
    tricaffe op and no callback, so it runs on any device and without tricaffe. The block affects only the calling
    thread.

    Values and first derivatives are the op's. Bad boxes and labels give NaN, and no memory bound holds. Adaptive
    sampling with `reduction="max"` or with rotated boxes raises, and asks for a `sampling_ratio`.

    Examples:
        >>> with tricaffe.portable():
        ...     program = torch.export.export(tc.nn.Tile(2), (torch.ones(1, 2),))
        >>> program.module()(torch.tensor([[1.0, 2.0]]))
        tensor([[1., 2., 1., 2.]])
    """
    before, SWITCH.on = SWITCH.on, True
    try:
        with ExitStack() as stack:
            for context in CACHE_KEYS:
                stack.enter_context(context())
            yield
    finally:
        SWITCH.on = before


@contextmanager
def as_ops() -> Iterator[None]:
    """For the derivatives of a call that was made outside `portable()`. They are ops, as the call was."""
    before, SWITCH.on = SWITCH.on, False
    try:
        yield
    finally:
        SWITCH.on = before
