"""The NumPy path."""

from collections.abc import Sequence

import numpy as np

from ..threads import Index, each_piece
from .spec import BackwardOptions, Options, working_type


def _raise(base: np.ndarray, x: np.ndarray, power: float, scale: float, shift: float) -> None:
    """Write (shift + scale·x)^power to `base`."""
    if power == 0 or scale == 0:
        base[...] = np.power(shift, power)
        return
    np.multiply(x, scale, out=base, dtype=base.dtype)
    base += shift
    # NumPy's `pow` is some thirty times slower than these.
    if power == 3:
        base *= np.square(base)
    elif power in (-0.5, -1.5):
        np.reciprocal(np.sqrt(base, out=base), out=base)
        if power == -1.5:
            base *= np.square(base)
    elif power == -2:
        np.square(np.reciprocal(base, out=base), out=base)
    elif power != 1:
        base **= power


def power(
    options: Options | BackwardOptions, outputs: Sequence[np.ndarray], x: np.ndarray, grad: np.ndarray | None = None
) -> None:
    (out,) = outputs
    if not out.flags.c_contiguous:  # so that each piece is one run of memory
        order = np.argsort(out.strides)[::-1]
        out, x, grad = out.transpose(order), x.transpose(order), None if grad is None else grad.transpose(order)
    real = np.dtype(working_type(out.dtype.name, options.power))

    def work(piece: Index) -> None:
        target = out[piece]
        values = target if out.dtype == real else np.empty(target.shape, real)
        _raise(values, x[piece], options.power, options.scale, options.shift)
        if grad is not None and isinstance(options, BackwardOptions):
            values *= options.factor
            np.multiply(values, grad[piece], out=values, dtype=real)
        if values is not target:
            target[...] = values

    each_piece(work, out.shape)


power_backward = power
