"""Argument checks. Each message names the argument, what was expected and what came."""

import math
import numbers
import os
from collections.abc import Sequence
from typing import Any, TypeVar

from .primitive import ITEM_SIZE, Array, Framework, Holds, Tensor

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = tuple(name for name in ITEM_SIZE if "int" in name)
Choice = TypeVar("Choice", bound=str)


def value_checks_on(default: bool) -> bool:
    """Whether faults in the values (a bad box or label) raise."""
    setting = os.environ.get("TRICAFFE_CHECK")
    if not setting:
        return default
    if setting not in ("0", "1"):
        raise ValueError(f"TRICAFFE_CHECK must be 0 or 1, got {setting!r}")
    return setting == "1"


def unwrapped(value: Any) -> Any:
    """The array inside a wrapper that speaks JAX's protocol, such as a Flax `nnx.Param`."""
    method = None if isinstance(value, int | float) else getattr(value, "__jax_array__", None)  # for torch.compile
    return method() if method else value


def array(xp: Framework, name: str, value: object) -> Tensor:
    if type(value) not in xp.array_types and not isinstance(value := unwrapped(value), xp.array_types):
        raise TypeError(f"{name} must be a {xp.array_name}, got {type(value).__name__}")
    return xp.accept(name, value)


def is_real(value: object) -> bool:
    return type(value) in (float, int) or (isinstance(value, numbers.Real) and not isinstance(value, bool))


def is_integer(value: object) -> bool:
    return type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool))


def is_size(value: object) -> bool:
    return is_integer(value) or type(value).__name__ == "SymInt"


def number(value: Any) -> Any:
    """A NumPy scalar, or a 0-d array that is on the host and needs no gradient, as a Python number. Else `value`."""
    if type(value) in (float, int, bool) or getattr(value, "ndim", None) != 0:
        return value
    if getattr(value, "requires_grad", False) or not getattr(value, "is_cpu", True):
        return value
    try:
        return value.item()
    except TypeError:  # JAX is tracing it
        return value


def _kind(value: object) -> str:
    note = "; this option is static, so an array must be 0-d, on the host, and neither traced nor differentiated"
    return type(value).__name__ + (note if hasattr(value, "ndim") else "")


def real(name: str, value: Any) -> float:
    if type(value) is not float and not is_real(value := number(value)):
        raise TypeError(f"{name} must be a real number, got {_kind(value)}")
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def integer(name: str, value: Any) -> int:
    if type(value) is not int and not is_integer(value := number(value)):
        raise TypeError(f"{name} must be an integer, got {_kind(value)}")
    return int(value)


def size(name: str, value: Any) -> int:
    """An integer that may be symbolic, and stays so."""
    return value if is_size(value) and not is_integer(value) else integer(name, value)


def flag(name: str, value: object) -> bool:
    if type(value) is not bool and type(value := number(value)) is not bool:
        raise TypeError(f"{name} must be a bool, got {value!r}")
    return value


def choice(name: str, value: object, allowed: Sequence[Choice]) -> Choice:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(repr(a) for a in allowed)}, got {value!r}")
    return allowed[allowed.index(value)]


def within(name: str, value: float, least: float, most: float) -> None:
    if not least <= value <= most:
        raise ValueError(f"{name} must be from {least} to {most}, got {value}")


def extent(holds: Holds, name: str, value: int, least: int, most: int) -> None:
    """For an array's size. A symbolic one is checked when the op runs: a test here would narrow an exported range."""
    if type(value) is int and (holds(value < least) or holds(value > most)):
        within(name, value, least, most)


def dtype(name: str, x: Array, allowed: Sequence[str] = FLOATS) -> None:
    if x.dtype not in allowed:
        raise TypeError(f"{name} must have one of the types {', '.join(allowed)}, got {x.dtype}")


def shape(name: str, x: Array, *expected: int | str) -> None:
    """A string stands for any size."""
    fits = len(x.shape) == len(expected)
    for want, got in zip(expected, x.shape, strict=False):
        fits = fits and (isinstance(want, str) or not x.holds(want != got))
    if not fits:
        raise ValueError(f"{name} must have shape [{', '.join(map(str, expected))}], got {list(x.shape)}")


def axis(value: int, rank: int) -> int:
    if not -rank <= value < rank:
        raise ValueError(f"axis must name one of the {rank} axes of x, got {value}")
    return value % rank
