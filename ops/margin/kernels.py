"""The margin kernel, forward and backward, and the device functions that the fused loss shares."""

import triton
import triton.language as tl

from ..blocks import exact, load_block, offsets, program_number, root, store_block, widened

PI = tl.constexpr(3.141592653589793)


@triton.jit
def read_parameter(parameter: tl.tuple, row: tl.tensor, mask: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    """A margin or scale, given as (pointer, stride) or as (the float32 parts of a host value,)."""
    if len(parameter) == 1:
        value = tl.zeros_like(row).to(REAL) + exact(parameter[0], REAL)
    else:
        value = tl.load(parameter[0] + row * parameter[1], mask=mask, other=0).to(REAL)
    return value


@triton.jit
def read_label(pointers: tl.tensor, mask: tl.tensor, classes: int) -> tuple[tl.tensor, tl.tensor]:
    """The label, or -1 for a row without a target, and whether the label is bad."""
    label = tl.load(pointers, mask=mask, other=0)
    if label.dtype.is_floating():
        label = label.to(tl.float64)
        bad = (label >= classes) | ~(label - tl.floor(label) == 0)
    elif label.dtype == tl.uint64:
        label = label.to(tl.int64)
        bad = (label >= classes) | (label < 0)
    else:
        label = label.to(tl.int64)
        bad = label >= classes
    return tl.where(mask & ~bad & (label >= 0), label, -1).to(tl.int64), mask & bad


@triton.jit
def target(
    c: tl.tensor, margin: tl.tensor, FALLBACK: tl.constexpr, STRAIGHT_THROUGH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """cos(acos c + margin) by the addition theorem, and its derivatives by c and by the margin."""
    if FALLBACK != "caffe":
        c = tl.where(c > 1, 1.0, tl.where(c < -1, -1.0, c))
    interior = tl.abs(c) < 1
    sine = root(tl.where(interior, (1 - c) * (1 + c), 0.0))  # 1 - c² would lose half its digits near ±1
    cos_m, sin_m = tl.cos(margin), tl.sin(margin)
    value = c * cos_m - sine * sin_m
    by_cosine = cos_m + tl.where(interior, sin_m * c / sine, 0.0)
    by_margin = -c * sin_m - sine * cos_m
    pi = tl.full((), PI, c.dtype)
    past_pi = (margin >= pi) | ((margin >= 0) & (c <= -cos_m))
    if FALLBACK == "clip":
        above = (margin > pi) | ((margin > 0) & (c < -cos_m))
        below = (margin < -pi) | ((margin < 0) & (c > cos_m))
        value = tl.where(above, -1.0, tl.where(below, 1.0, value))
        by_cosine, by_margin = tl.where(above | below, 0.0, by_cosine), tl.where(above | below, 0.0, by_margin)
    elif FALLBACK != "none":
        if FALLBACK == "easy":
            when, drop, drop_slope = c <= 0, 0.0, 0.0
        elif FALLBACK == "continuous":
            when, drop, drop_slope = past_pi, 1 - cos_m, sin_m
        else:
            when, drop, drop_slope = past_pi, margin * sin_m, sin_m + margin * cos_m
        if FALLBACK == "caffe":
            when, drop = (c <= -cos_m) | (c >= 1), tl.where(c >= 1, 0.0, drop)
        value = tl.where(when, c - drop, value)
        by_cosine, by_margin = tl.where(when, 1.0, by_cosine), tl.where(when, -drop_slope, by_margin)
    if STRAIGHT_THROUGH:
        by_cosine = tl.full(c.shape, 1, c.dtype)
    return value, by_cosine, by_margin


@triton.jit(do_not_specialize=["count", "classes"])
def margin_kernel(
    cosine: tl.tensor,
    grad: tl.tensor,
    labels: tl.tensor,
    out: tl.tensor,
    margin: tl.tuple,
    cos_margin: tl.tuple,
    scale: tl.tuple,
    count: tl.tensor,
    classes: tl.tensor,
    cosine_axes: tl.tuple,
    grad_axes: tl.tuple,
    label_stride: tl.tensor,
    FALLBACK: tl.constexpr,
    STRAIGHT_THROUGH: tl.constexpr,
    REAL: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    WIDE: tl.constexpr,
    first_program: tl.tensor,
) -> None:
    """A program owns BLOCK neighbours of the flat [N, classes] `out`, so any class count keeps 128-bit accesses.

    It scales its block of `cosine` (of `grad`, in backward), then mends the few entries that lie at a label.
    """
    start = widened(program_number(first_program), WIDE) * BLOCK
    index = start + tl.arange(0, BLOCK)
    inside, whole = index < count, start + BLOCK <= count
    first_row, last_row = start // classes, (tl.minimum(start + BLOCK, count) - 1) // classes
    row = first_row + tl.arange(0, ROWS)
    label, bad = read_label(labels + row * label_stride, row <= last_row, classes)
    factor = read_parameter(scale, start, start >= 0, REAL)
    source = cosine + offsets(index, cosine_axes) if grad is None else grad + offsets(index, grad_axes)
    values = load_block(source, inside, whole).to(REAL) * factor
    store_block(out + index, values.to(out.dtype.element_ty), inside, whole)

    while first_row <= last_row:
        place = row * classes + label
        mine = (label >= 0) & (place >= start) & (place < start + BLOCK)
        work = tl.max(mine.to(tl.int32) + 2 * bad.to(tl.int32))
        if work > 0:
            tl.debug_barrier()  # another thread wrote these entries above
            c = tl.load(cosine + offsets(place, cosine_axes), mask=mine, other=0).to(REAL)
            value, slope, _ = target(c, read_parameter(margin, row, mine, REAL), FALLBACK, STRAIGHT_THROUGH)
            if grad is None:
                value -= read_parameter(cos_margin, row, mine, REAL)
            else:
                value = slope * tl.load(grad + offsets(place, grad_axes), mask=mine, other=0).to(REAL)
            tl.store(out + place, value * factor, mask=mine)
        if work > 1:
            for first in range(0, BLOCK, ROWS):
                entry = start + first + tl.arange(0, ROWS)
                spoiled = read_label(labels + entry // classes * label_stride, entry < count, classes)[1]
                tl.store(out + entry, tl.full((ROWS,), float("nan") if grad is None else 0.0, REAL), mask=spoiled)
        first_row += ROWS
        row += ROWS
        label, bad = read_label(labels + row * label_stride, row <= last_row, classes)
