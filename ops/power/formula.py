"""The formula."""

import math

from ..arrays import Arrays
from ..primitive import Tensor, accumulator
from .spec import BackwardOptions, Options, working_type

MOST_MULTIPLICATIONS = 4


def _raised(xp: Arrays, x: Tensor, options: Options | BackwardOptions) -> Tensor:
    np, power, real = xp.np, options.power, accumulator(xp.dtype(x))
    base = xp.cast(x, real)
    constant = power == 0 or options.scale == 0
    if constant:
        base = np.zeros_like(base)
    base = xp.unfused(base * options.scale) + options.shift  # fused, 1 − 0.1·10 is below zero and has no root
    if working_type(real, power) != real:
        # The exponent is about to be rounded, so a negative base's sign is settled here.
        sign = math.nan if power % 1 else -1.0 if power % 2 else 1.0
        value = abs(base) ** power * np.where(base < 0, sign, np.ones_like(base))
    else:
        value = base ** (int(power) if power % 1 == 0 and abs(power) <= MOST_MULTIPLICATIONS else power)
    # The input is never chosen, but stays in the graph and gets its zero gradient.
    return np.where(base != base, x, value) if constant and xp.differentiated else value


def power(xp: Arrays, options: Options, x: Tensor) -> list[Tensor]:
    return [xp.piecewise(lambda x: xp.cast(_raised(xp, x, options), xp.dtype(x)), x)]


def power_backward(xp: Arrays, options: BackwardOptions, x: Tensor, grad: Tensor) -> list[Tensor]:
    def times_slope(x: Tensor, grad: Tensor) -> Tensor:
        slope = _raised(xp, x, options) * options.factor
        return xp.cast(slope * xp.cast(grad, xp.dtype(slope)), xp.dtype(x))

    return [xp.piecewise(times_slope, x, grad)]
