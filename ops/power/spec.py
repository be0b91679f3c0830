"""Options, checks and output shapes."""

import math
from typing import NamedTuple

from .. import checks
from ..primitive import Array, Framework, Output, Tensor, accumulator, to_float32

MOST_POWER = 2.0**52  # so that power − 1 is exact, which decides the sign of a negative base's slope


class Options(NamedTuple):
    power: float
    scale: float
    shift: float


class BackwardOptions(NamedTuple):
    """grad · factor · (shift + scale·x)^power: a form that holds the derivative of every order."""

    factor: float
    power: float
    scale: float
    shift: float


def options(power: float, scale: float, shift: float) -> Options:
    checks.within("power", power := checks.real("power", power), -MOST_POWER, MOST_POWER)
    # Adding 0 turns -0 into 0, which a cache could not tell apart.
    return Options(power, checks.real("scale", scale), checks.real("shift", shift) + 0.0)


def lowered(power: float) -> float:
    """power − 1, but never rounded to a whole number: a negative base that has no value has no slope."""
    less = power - 1
    return less if less % 1 or not power % 1 else math.nextafter(less, 0)


def working_type(dtype: str, power: float) -> str:
    """float64 also where rounding the exponent would change a negative base's result: 2²⁴ + 1 is odd, 2²⁴ is not."""
    rounded = to_float32(power)
    return accumulator(dtype) if rounded == power or (rounded % 1 and power % 1) else "float64"


def power(xp: Framework, x: Tensor, power: float, scale: float, shift: float) -> Tensor:
    return xp.call("power", (checks.array(xp, "x", x),), options(power, scale, shift))[0]


def outputs(options: Options, x: Array) -> list[Output]:
    checks.dtype("x", x)
    return [Output(x.shape, x.dtype, like=0)]


def backward_outputs(options: BackwardOptions, x: Array, grad: Array) -> list[Output]:
    checks.dtype("x", x)
    checks.dtype("grad", grad)
    checks.shape("grad", grad, *x.shape)
    return [Output(x.shape, x.dtype, like=0)]
