"""The OneHot kernels. A program owns ROWS values of x and their rows of BINS buckets."""

import triton
import triton.language as tl

from ..blocks import clamped, load_block, offsets, program_number, store_block, widened


@triton.jit
def _bucket(
    x: tl.tensor, least: tl.tensor, span: tl.tensor, EDGES: tl.constexpr, BINS: tl.constexpr, REAL: tl.constexpr
) -> tl.tensor:
    """Count the EDGES at or below x; without EDGES, estimate the bucket and correct it by the float64 edges."""
    if EDGES is not None:
        x = x.to(REAL)
        bucket = tl.zeros(x.shape, tl.int32)
        for edge in tl.static_range(len(EDGES)):
            bucket = tl.where(x >= tl.full((), EDGES[edge], REAL), edge + 1, bucket)
    else:
        low, width, bins = tl.full((), least, tl.float64), tl.full((), span, tl.float64), tl.full((), BINS, tl.float64)
        x = x.to(tl.float64)
        nearest = tl.floor(clamped(tl.where(x > low, (x - low) * (bins / width), 0.0) + 0.5, 1.0, bins - 1.0))
        bucket = nearest.to(tl.int32) - tl.where(x >= low + nearest * width / bins, 0, 1)
    return bucket


@triton.jit(do_not_specialize=["count"])
def one_hot_kernel(
    x: tl.tensor,
    tangent: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    x_axes: tl.tuple,
    tangent_axes: tl.tuple,
    least: tl.float64,
    span: tl.float64,
    EDGES: tl.constexpr,
    BINS: tl.constexpr,
    REAL: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDE: tl.constexpr,
    first_program: tl.tensor,
) -> None:
    """`out` is contiguous [count, BINS]: 1 and 0, or given a tangent, +tangent / BINS and its negative."""
    start = widened(program_number(first_program), WIDE) * ROWS
    row = start + tl.arange(0, ROWS)
    inside, whole = row < count, start + ROWS <= count
    bucket = _bucket(load_block(x + offsets(row, x_axes), inside, whole), least, span, EDGES, BINS, REAL)
    if tangent is not None:
        share = load_block(tangent + offsets(row, tangent_axes), inside, whole).to(REAL)[:, None] / BINS
    for first in range(0, BINS, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        hot = column == bucket[:, None]
        values = tl.where(hot, 1.0, 0.0) if tangent is None else tl.where(hot, share, -share)
        tl.store(out + (row[:, None] * BINS + column), values, mask=inside[:, None] & (column < BINS))


@triton.jit(do_not_specialize=["count"])
def one_hot_backward_kernel(
    x: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    x_axes: tl.tuple,
    grad_axes: tl.tuple,
    least: tl.float64,
    span: tl.float64,
    column_stride: tl.tensor,
    ROW_UNIT: tl.constexpr,
    EDGES: tl.constexpr,
    BINS: tl.constexpr,
    REAL: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDE: tl.constexpr,
    first_program: tl.tensor,
) -> None:
    """out[row] = (grad[row, bucket] − the other entries) / BINS. `grad_axes` counts in steps of ROW_UNIT."""
    start = widened(program_number(first_program), WIDE) * ROWS
    row = start + tl.arange(0, ROWS)
    inside, whole = row < count, start + ROWS <= count
    bucket = _bucket(load_block(x + offsets(row, x_axes), inside, whole), least, span, EDGES, BINS, REAL)
    rows = grad + offsets(row, grad_axes)[:, None] * ROW_UNIT
    sums = tl.zeros((ROWS, COLUMNS), REAL)
    for first in range(0, BINS, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        mask = inside[:, None] & (column < BINS)
        values = tl.load(rows + widened(column, WIDE) * column_stride, mask=mask, other=0).to(REAL)
        sums += tl.where(column == bucket[:, None], values, -values)
    store_block(out + row, (tl.sum(sums, 1) / BINS).to(out.dtype.element_ty), inside, whole)
