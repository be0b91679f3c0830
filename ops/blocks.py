"""Device functions that several kernels share.

Kernels annotate integer arguments as `tl.tensor`: `int` would force int32, and hide from Triton that a stride is 1.
"""

import triton
import triton.language as tl

TYPES = {
    "float16": tl.float16,
    "bfloat16": tl.bfloat16,
    "float32": tl.float32,
    "float64": tl.float64,
}


@triton.jit
def program_number(first_program: tl.tensor) -> tl.tensor:
    """`tl.program_id(0)` within the whole of a launch that `Plan.split` may have cut into parts."""
    program = tl.program_id(0)
    if first_program is not None:
        program += first_program
    return program


@triton.jit
def widened(index: tl.tensor, WIDE: tl.constexpr) -> tl.tensor:
    """An index that is safe to multiply by a stride."""
    if WIDE:
        index = index.to(tl.int64)
    return index


@triton.jit
def offsets(index: tl.tensor, axes: tl.tuple) -> tl.tensor:
    """Where the elements with these flat indices lie; `axes` comes from `launch.walk`."""
    offset = tl.zeros_like(index)
    for axis in tl.static_range(len(axes) - 1):
        offset += index % axes[axis][0] * axes[axis][1]
        index = index // axes[axis][0]
    return offset + index * axes[len(axes) - 1][1]


@triton.jit
def load_block(pointers: tl.tensor, inside: tl.tensor, whole: tl.tensor) -> tl.tensor:
    """Only the last block is masked, since a bound that is no multiple of 16 makes every masked access scalar."""
    if whole:  # noqa: SIM108
        values = tl.load(pointers)
    else:
        values = tl.load(pointers, mask=inside, other=0)
    return values


@triton.jit
def store_block(pointers: tl.tensor, values: tl.tensor, inside: tl.tensor, whole: tl.tensor) -> None:
    if whole:
        tl.store(pointers, values)
    else:
        tl.store(pointers, values, mask=inside)


@triton.jit
def lanes_last(base: tl.tensor, offset: tl.tensor, WANTED: tl.constexpr) -> tl.tensor:
    """base + offset, with a warp's lanes along the last axis, where a gather's neighbours are close but not adjacent.

    Triton puts the lanes on the axis with the longest known run. Claiming a run of 2 picks the axis; claiming no
    alignment keeps it from ever joining two accesses on the strength of that claim.
    """
    pointers = base + offset
    if WANTED and pointers.shape[-1] > 1:
        if len(pointers.shape) == 2:
            pointers = tl.multiple_of(tl.max_contiguous(pointers, [1, 2]), [1, 1])
        else:
            pointers = tl.multiple_of(tl.max_contiguous(pointers, [1, 1, 2]), [1, 1, 1])
    return pointers


@triton.jit
def exact(parts: tl.tuple, REAL: tl.constexpr) -> tl.tensor:
    """The inverse of `launch.float_parts`."""
    value = tl.full((), parts[0], REAL)
    for part in tl.static_range(1, len(parts)):
        if part < 3:
            value += tl.full((), parts[part], REAL)
        else:
            value *= tl.full((), parts[part], REAL)
    return value


@triton.jit
def revealed(code: tl.tensor) -> tl.tensor:
    """The inverse of `launch.opaque`. The result is int64."""
    return (code - 3 + tl.zeros((), tl.int64)) >> 1


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Correctly rounded: Triton's float32 `/` is not, and ceil(14 / 7) must be 2."""
    return tl.div_rn(a, b) if a.dtype == tl.float32 else a / b


@triton.jit
def root(x: tl.tensor) -> tl.tensor:
    """Correctly rounded."""
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@triton.jit
def clamped(x: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    """For values without NaN, whose fate in `tl.maximum` differs between versions."""
    return tl.minimum(tl.maximum(x, least), most)


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """total + a @ b."""
    if a.dtype == tl.float64:
        # Not every supported target compiles a float64 `tl.dot`.
        total += tl.sum(a[:, :, None] * b[None, :, :], 1)
    elif a.dtype == tl.float32:
        total = tl.dot(a, b, total, input_precision=PRECISION)
    else:
        total = tl.dot(a, b, total)
    return total
