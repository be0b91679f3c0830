"""The kernel that pastes masks."""

import triton
import triton.language as tl

from ..blocks import divide, exact, program_number, revealed, widened


@triton.jit
def _position(pixel: tl.tensor, ends: tl.tuple, cells: tl.tensor) -> tl.tensor:
    """In the mask, of a pixel's centre. It rises with `pixel`. The box's `ends` are halved, so no length overflows."""
    low, high = ends
    return divide(pixel.to(low.dtype) * 0.5 + 0.25 - low, high - low) * cells.to(low.dtype) - 0.5


@triton.jit
def _touches(first: tl.tensor, COUNT: tl.constexpr, ends: tl.tuple, cells: tl.tensor) -> tl.tensor:
    """Whether any of COUNT pixels may read the mask."""
    return (_position(first + COUNT - 1, ends, cells) > -1) & (_position(first, ends, cells) < cells)


@triton.jit
def _taps(
    pixel: tl.tensor, ends: tl.tuple, cells: tl.tensor, REAL: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The first of two cells, whether each of them is read, and the second one's weight."""
    at = _position(pixel, ends, cells)
    inside = (at > -1) & (at < cells)
    at = tl.where(inside, at, 0.0)
    cell = tl.floor(at).to(tl.int32)
    return cell, inside & (cell >= 0), inside & (cell + 1 < cells), (at - tl.floor(at)).to(REAL)


@triton.jit
def _finished(values: tl.tensor, threshold: tl.tuple, out: tl.tensor) -> tl.tensor:
    if out.dtype.element_ty == tl.int1:
        return values >= exact(threshold, values.dtype)
    # Triton would also compile what follows an `if`
    return values.to(out.dtype.element_ty)


@triton.jit
def paste_kernel(
    masks: tl.tensor,
    boxes: tl.tensor,
    out: tl.tensor,
    mask_axes: tl.tuple,
    box_strides: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    threshold: tl.tuple,
    GEOMETRY: tl.constexpr,
    REAL: tl.constexpr,
    ROWS: tl.constexpr,
    STEPS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDE: tl.constexpr,
    first_program: tl.tensor,
) -> None:
    """A program owns STEPS tiles of ROWS × COLUMNS pixels, one below the other, of one image in `out` [K, H, W].

    A tile beside the box is filled without a load. `mask_axes` holds the masks' height, width and three strides. They,
    `box_strides` and `height` are `launch.opaque`. `width` is not: a multiple of 16 lets the stores be 128 bits wide.
    """
    height, cells_down, cells_across = revealed(height), revealed(mask_axes[0]), revealed(mask_axes[1])
    height, cells_down, cells_across = height.to(tl.int32), cells_down.to(tl.int32), cells_across.to(tl.int32)
    row_stride, column_stride = revealed(mask_axes[3]), revealed(mask_axes[4])
    if not WIDE:
        row_stride, column_stride = row_stride.to(tl.int32), column_stride.to(tl.int32)
    program, strips, bands = program_number(first_program), tl.cdiv(width, COLUMNS), tl.cdiv(height, ROWS * STEPS)
    number, top, left = program // strips // bands, program // strips % bands * ROWS * STEPS, program % strips * COLUMNS

    box, step = boxes + number * revealed(box_strides[0]), revealed(box_strides[1])
    x1, y1 = tl.load(box).to(GEOMETRY) * 0.5, tl.load(box + step).to(GEOMETRY) * 0.5
    x2, y2 = tl.load(box + 2 * step).to(GEOMETRY) * 0.5, tl.load(box + 3 * step).to(GEOMETRY) * 0.5
    good = (tl.abs(x1) < float("inf")) & (tl.abs(y1) < float("inf"))
    good &= (tl.abs(x2) < float("inf")) & (tl.abs(y2) < float("inf"))
    in_strip = good & (x2 > x1) & (y2 > y1) & _touches(left, COLUMNS, (x1, x2), cells_across)
    beside = _finished(tl.where(good, 0.0, float("nan")).to(REAL), threshold, out)

    column, mask = left + tl.arange(0, COLUMNS), masks + number * revealed(mask_axes[2])
    for done in range(0, tl.minimum(ROWS * STEPS, height - top), ROWS):
        row = top + done + tl.arange(0, ROWS)
        places = out + (widened(number, WIDE) * height + row)[:, None] * width + column[None, :]
        stored = (row < height)[:, None] & (column < width)[None, :]
        if in_strip & _touches(top + done, ROWS, (y1, y2), cells_down):
            y, has_upper, has_lower, down = _taps(row[:, None], (y1, y2), cells_down, REAL)
            x, has_left, has_right, across = _taps(column[None, :], (x1, x2), cells_across, REAL)
            upper = mask + (y * row_stride + x * column_stride)
            lower = upper + row_stride
            above = tl.load(upper, has_upper & has_left, other=0).to(REAL) * (1 - across)
            above += tl.load(upper + column_stride, has_upper & has_right, other=0).to(REAL) * across
            below = tl.load(lower, has_lower & has_left, other=0).to(REAL) * (1 - across)
            below += tl.load(lower + column_stride, has_lower & has_right, other=0).to(REAL) * across
            tl.store(places, _finished(above * (1 - down) + below * down, threshold, out), stored)
        else:
            tl.store(places, beside, stored)
