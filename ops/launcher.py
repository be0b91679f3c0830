"""Make a plan's launches on real buffers."""

from collections.abc import Callable, Sequence
from typing import Any

from triton import knobs

from .launch import Launch
from .primitive import Array

Buffers = Sequence[Any]
"""By slot. For an array that is `on_host`, its float64 `float_parts`."""


class Launcher:
    """Triton chooses the kernel at the first call, and the later ones launch that kernel again.

    Triton's choice rests on the device, the integers, the length of each tuple, and each buffer's type and 16-byte
    alignment. The launch fixes its integers, and the caller must keep the rest the same. On ROCm, Triton also infers
    from a storage's size that offsets fit 32 bits, which the same shapes and strides keep true.
    """

    def __init__(self, launch: Launch) -> None:
        self.launch, names = launch, launch.kernel.arg_names
        # Capitals name what is compiled in, which is no buffer.
        self._arguments = _filler([launch.arguments[name] for name in names], [not name.isupper() for name in names])
        self._chosen: tuple[object, Any] = None, None

    def __call__(self, buffers: Buffers) -> None:
        switches = knobs.runtime.debug, knobs.compilation.instrumentation_mode
        chosen_under, again = self._chosen
        if switches == chosen_under:
            again(*self._arguments(buffers))
            return
        launch = self.launch
        compiled = launch.kernel[(launch.programs,)](*self._arguments(buffers), **launch.options())
        if compiled is not None:  # the interpreter compiles nothing
            self._chosen = switches, compiled.__getitem__((launch.programs, 1, 1))  # a future passes this on


def _holds_arrays(values: tuple[object, ...]) -> bool:
    for value in values:  # noqa: SIM110  (a new shape pays for this, and a generator takes twice as long)
        if isinstance(value, tuple) and (type(value) is Array or _holds_arrays(value)):
            return True
    return False


def _filler(values: Sequence[Any], searched: Sequence[bool]) -> Callable[[Buffers], list[Any]]:
    """A function that gives `values`, with its buffer in place of each Array."""
    arrays, tuples = [], []
    for place, value in enumerate(values):
        if type(value) is Array:
            arrays.append((place, value.slot))
        elif isinstance(value, tuple) and searched[place] and _holds_arrays(value):
            tuples.append((place, type(value), _filler(value, [True] * len(value))))

    def fill(buffers: Buffers) -> list[Any]:
        filled = [*values]
        for place, slot in arrays:
            filled[place] = buffers[slot]
        for place, kind, inner in tuples:
            filled[place] = tuple.__new__(kind, inner(buffers))
        return filled

    return fill
