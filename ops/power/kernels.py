"""The Power kernel, forward and backward."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ..blocks import load_block, offsets, program_number, root, store_block, widened


@triton.jit
def _by_multiplying(base: tl.tensor, HALVES: tl.constexpr) -> tl.tensor:
    """base^(HALVES / 2). The reciprocal comes first, so nothing overflows on the way to a small result."""
    if HALVES % 2 != 0:
        base = root(base + 0.0)  # adding 0 turns -0 into +0, as pow does
    if HALVES < 0:
        base = 1.0 / base
    value = base
    for _ in tl.static_range(1, (HALVES if HALVES > 0 else -HALVES) // (2 if HALVES % 2 == 0 else 1)):
        value *= base
    return value


@triton.jit
def _by_logarithm(base: tl.tensor, power: tl.tensor, ROUGH: tl.constexpr) -> tl.tensor:
    """Any power. ROUGH is for 16-bit results: good to about 1e-5, at less than half the instructions."""
    tiny = tl.abs(base) < 2.0**-126  # Triton's build of libdevice misreads a subnormal float32
    base = tl.where(tiny, base * 2.0**24, base)
    if ROUGH:
        value = tl.exp2(power * (tl.log2(tl.abs(base)) - tl.where(tiny, 24.0, 0.0)))
        sign = tl.where(tl.floor(power) != power, float("nan"), tl.where(tl.floor(power / 2) * 2 == power, 1.0, -1.0))
        value = tl.where(base < 0, value * sign, value)
    else:
        value = libdevice.pow(base, tl.zeros_like(base) + power)
        value = tl.where(tiny, value * libdevice.pow(tl.full((), 2.0**-24, base.dtype), power), value)
        value = tl.where((base < 0) & (tl.floor(power) != power), float("nan"), value)  # pow gives none for −inf
    return value


@triton.jit(do_not_specialize=["count"])
def power_kernel(
    x: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    x_axes: tl.tuple,
    grad_axes: tl.tuple,
    factor: tl.float64,
    power: tl.float64,
    scale: tl.float64,
    shift: tl.float64,
    HALVES: tl.constexpr,
    REAL: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
    first_program: tl.tensor,
) -> None:
    """out = grad · factor · (shift + scale·x)^power; a program owns BLOCK neighbours of the dense `out`.

    `grad` may be None. HALVES is twice the power where multiplying is exact enough, else None; at 0, x is not read.
    """
    start = widened(program_number(first_program), WIDE) * BLOCK
    index = start + tl.arange(0, BLOCK)
    inside, whole = index < count, start + BLOCK <= count
    value = tl.full((BLOCK,), factor, REAL)
    if HALVES != 0:
        base = load_block(x + offsets(index, x_axes), inside, whole)
    if grad is not None:
        upstream = load_block(grad + offsets(index, grad_axes), inside, whole)
    if HALVES != 0:
        base = tl.full((), shift, REAL) + tl.full((), scale, REAL) * base.to(REAL)
        if HALVES is None:
            value *= _by_logarithm(base, tl.full((), power, REAL), out.dtype.element_ty.primitive_bitwidth == 16)
        else:
            value *= _by_multiplying(base, HALVES)
    if grad is not None:
        value *= upstream.to(REAL)
    store_block(out + index, value.to(out.dtype.element_ty), inside, whole)
