"""Launch plans: pure descriptions of kernel launches, which an executor then runs or compiles."""

import ctypes
import functools
import math
import os
from collections.abc import Callable, Iterable, Sequence
from operator import mul
from typing import Any, NamedTuple

from .primitive import Array, accumulator

INT32_REACH = 2**31 - 2**20
"""The largest offset left to 32-bit arithmetic, with room for the masked end of a block."""
MOST_PROGRAMS = 2**31 - 1
"""Kernels number their programs in int32."""


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


class Machine(NamedTuple):
    """The device that a plan is for, and the framework's switches that bear on it."""

    arch: str = "sm_90"
    processors: int = 132
    deterministic: bool = False
    allow_tf32: bool = False

    def float32_products(self, tf32: bool = False) -> str:
        """`tl.dot`'s input precision. Three TF32 products are as exact as float32, and on tensor cores."""
        if self.arch.startswith("gfx"):
            return "ieee"
        return "tf32" if tf32 else "tf32x3"

    @property
    def warp_lanes(self) -> int:
        return 64 if self.arch.startswith("gfx9") else 32

    def most_programs(self, warps: int) -> int:
        """In one launch. ROCm counts a grid's threads in 32 bits."""
        return 2**31 // (warps * self.warp_lanes) if self.arch.startswith("gfx") else MOST_PROGRAMS


class Varying(int):
    """An argument that differs between a plan's launches of one kernel. JAX compiles every other integer in."""


class Launch(NamedTuple):
    """One launch on a 1-D grid. An Array among `arguments`, alone or in a tuple, stands for its buffer."""

    kernel: Any
    programs: int
    arguments: dict[str, Any]
    writes: Sequence[Array]
    warps: int = 4
    stages: int = 1
    fuse_multiply_add: bool = True

    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": self.fuse_multiply_add}

    def bound(self, buffer: Callable[[Array], object]) -> dict[str, Any]:
        """The arguments, with `buffer(array)` in place of each Array."""
        return {name: _resolved(value, buffer) for name, value in self.arguments.items()}


def _resolved(value: object, buffer: Callable[[Array], object]) -> object:
    if isinstance(value, Array):
        return buffer(value)
    if not isinstance(value, tuple):
        return value
    return getattr(value, "_make", tuple)([_resolved(item, buffer) for item in value])


class Plan:
    """The launches of one call, the scratch they need and the buffers that start at zero."""

    def __init__(self, outputs: Sequence[Array]) -> None:
        """An op without outputs gives its last input."""
        self.launches: list[Launch] = []
        self.scratch: list[Array] = []
        self.zeroed: list[Array] = []
        self._first_scratch_slot = outputs[-1].slot + 1

    def allocate(self, shape: tuple[int, ...], dtype: str, strides: tuple[int, ...] | None = None) -> Array:
        slot = self._first_scratch_slot + len(self.scratch)
        self.scratch.append(Array(shape, dtype, strides or contiguous(shape), slot))
        return self.scratch[-1]

    def add(self, *launches: Launch) -> "Plan":
        self.launches += [launch for launch in launches if launch.programs]
        return self

    def split(self, machine: Machine) -> "Plan":
        """Cut launches that are too large for the machine into parts, and give every launch its `first_program`."""
        whole, self.launches = self.launches, []
        for launch in whole:
            if launch.programs > MOST_PROGRAMS:
                raise ValueError(
                    f"this call is too large for a GPU: it takes {launch.programs} programs, and the limit is "
                    f"{MOST_PROGRAMS}. Split its rows over several calls"
                )
            most = machine.most_programs(launch.warps)
            for first in range(0, launch.programs, most):
                arguments = launch.arguments | {"first_program": Varying(first) if launch.programs > most else None}
                self.launches.append(Launch(launch.kernel, min(most, launch.programs - first), arguments, *launch[3:]))
        return self


def cdiv(n: int, block: int) -> int:
    return -(-n // block)


def power_of_two(n: int, least: int = 1, most: int = 2**30) -> int:
    """The first power of two at or above `n`, clamped."""
    return min(max(1 << max(n - 1, 0).bit_length(), least), most)


def summing_type(dtype: str, additions: int) -> str:
    """For a running sum. Each addition may lose half a unit in the last place, so a long one needs float64."""
    return accumulator(dtype) if additions <= 64 else "float64"


def size(x: Array) -> int:
    return math.prod(x.shape)


def contiguous(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


def needs_wide_offsets(arrays: Iterable[Array | None]) -> bool:
    return any(x and max(size(x), sum(map(mul, x.shape, x.strides)) - sum(x.strides)) > INT32_REACH for x in arrays)


def walk(shape: Sequence[int], strides: Sequence[int]) -> tuple[tuple[int, int], ...]:
    """(size, stride) pairs for `blocks.offsets`: innermost first, with axes merged wherever they can be."""
    axes: list[tuple[int, int]] = []
    for n, step in zip(reversed(shape), reversed(strides), strict=True):
        if n == 1:
            continue
        if axes and step == axes[-1][0] * axes[-1][1]:
            axes[-1] = (axes[-1][0] * n, axes[-1][1])
        else:
            axes.append((n, step))
    # The outermost size is never used; a constant there saves Triton a variant.
    return (*axes[:-1], (1, axes[-1][1] if axes else 1))


def walk_like(x: Array, dense: Array) -> tuple[tuple[int, int], ...]:
    """Walk `x` in the memory order of `dense`, an array of the same shape."""
    order = sorted(range(len(x.shape)), key=lambda axis: -dense.strides[axis])
    return walk([x.shape[axis] for axis in order], [x.strides[axis] for axis in order])


@functools.lru_cache(1024)
def float_parts(value: float, dtype: str) -> tuple[float, ...]:
    """Float32 numbers that give `value` in `dtype`, for `blocks.exact`: Triton narrows a float inside a tuple.

    A float64 takes three terms. If they would leave float32's range, factors follow them.
    """
    parts: list[float] = []
    factors: list[float] = []
    while dtype == "float64" and 0 < abs(value) < math.inf and not 2.0**-70 <= abs(value) <= 2.0**127:
        factors.append(2.0**100 if abs(value) > 1 else 2.0**-100)
        value /= factors[-1]
    for _ in range(3 if dtype == "float64" else 1):
        parts.append(ctypes.c_float(value).value)
        value = value - parts[-1] if math.isfinite(parts[-1]) else 0.0
    return (*parts, *factors)


def opaque(value: int) -> int:
    """Encode an integer for `blocks.revealed`, so that its value compiles no new variant.

    Triton specialises on 1 and on multiples of 16, inside tuples whatever `do_not_specialize` says.
    """
    return 2 * value + 3
