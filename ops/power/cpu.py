"""The NumPy path."""

from collections.abc import Sequence

import numpy as np

from ..primitive import accumulator
from .spec import BackwardOptions, Options


def _raised(x: np.ndarray, power: float, scale: float, shift: float) -> np.ndarray | float:
    if power == 0 or scale == 0:
        return float(np.power(shift, power))
    base = np.asarray(np.multiply(x, scale, dtype=accumulator(x.dtype.name)))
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
    return base


def power(options: Options, outputs: Sequence[np.ndarray], x: np.ndarray) -> None:
    outputs[0][...] = _raised(x, *options)


def power_backward(options: BackwardOptions, outputs: Sequence[np.ndarray], x: np.ndarray, grad: np.ndarray) -> None:
    slope = _raised(x, options.power, options.scale, options.shift)
    slope *= options.factor
    np.multiply(slope, grad, out=outputs[0], dtype=accumulator(x.dtype.name), casting="unsafe")
