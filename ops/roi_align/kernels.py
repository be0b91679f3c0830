"""The kernels in which a program owns part of one box: both forward kernels, and the backward with atomics.

Pooled arrays come with their strides as (box, channel, bin row, bin column). Programs run through all boxes before they
move on to the next channels, so the slice of the maps in use stays in L2.
"""

import triton
import triton.language as tl

from ..blocks import product, revealed, widened
from .geometry import (
    Box,
    Level,
    Table,
    level_number,
    pick_level,
    pick_map,
    pixel_offsets,
    pixel_range,
    plane_offsets,
    read_box,
    sample,
    sample_range,
    sample_x,
    sample_y,
    tap,
    weights_on,
)


@triton.jit
def pooled_offsets(
    strides: tl.tuple, row: tl.tensor, channel: tl.tensor, bin_y: tl.tensor, bin_x: tl.tensor, MODE: tl.constexpr
) -> tl.tensor:
    """[channels, bins]. Triton lays lanes along the channels if their stride is 1, and else along the bins."""
    bins = row * strides[0] + widened(bin_y, MODE.wide) * strides[2] + widened(bin_x, MODE.wide) * strides[3]
    return channel[:, None] * strides[1] + bins[None, :]


@triton.jit
def _own_box(
    boxes: tl.tensor,
    chosen: tl.tensor,
    maps: tl.tuple,
    table: Table,
    levels: tl.tuple,
    PARTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    MODE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, Box, Level, tl.tensor, tl.tensor, tl.tensor]:
    """This program's part (of PARTS), row and channels; its box, level and map; whether the box is good, and live."""
    program, count = tl.program_id(0), revealed(table.count).to(tl.int32)
    row = widened(program // PARTS % count, MODE.wide)
    channel = widened(program // PARTS // count * CHANNELS + tl.arange(0, CHANNELS), MODE.wide)
    number, good, live = level_number(boxes, chosen, table, row, MODE)
    level = pick_level(levels, number, MODE)
    box = read_box(boxes, table, row, level, MODE)
    return program % PARTS, row, channel, box, level, pick_map(maps, number), good & box.good, good & live & box.live


@triton.jit
def _or_nan(values: tl.tensor, good: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    if MODE.derivative[0] + MODE.derivative[1] + MODE.derivative[2] + MODE.derivative[3] == 0:
        values = tl.where(good, values, float("nan"))
    return values


@triton.jit
def roi_gather_kernel(
    boxes: tl.tensor,
    chosen: tl.tensor,
    given: tl.tensor,
    maps: tl.tuple,
    out: tl.tensor,
    winners: tl.tensor,
    table: Table,
    levels: tl.tuple,
    channels: int,
    given_strides: tl.tuple,
    out_strides: tl.tuple,
    MODE: tl.constexpr,
    BINS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Forward, in every mode: a program owns BINS bins and CHANNELS channels of a box, and visits each sample."""
    PARTS: tl.constexpr = (MODE.height * MODE.width + BINS - 1) // BINS
    part, row, channel, box, level, data, good, live = _own_box(
        boxes, chosen, maps, table, levels, PARTS, CHANNELS, MODE
    )
    flat = part * BINS + tl.arange(0, BINS)
    bin_y, bin_x = flat // MODE.width, flat % MODE.width
    mask = (channel < channels)[:, None] & (flat < MODE.height * MODE.width)[None, :]
    planes = data + plane_offsets(level, box.image, channel, MODE)[:, None]
    result = tl.zeros((CHANNELS, BINS), MODE.total)
    winner = tl.zeros((CHANNELS, BINS), tl.int32)
    if given is not None:
        winner = tl.load(given + pooled_offsets(given_strides, row, channel, bin_y, bin_x, MODE), mask=mask, other=0)
    for visit_y in range(tl.where(live, box.y.count, 0)):
        for visit_x in range(box.x.count):
            y, x = sample(box, level, bin_y, bin_x, visit_y, visit_x, MODE)
            counts = mask & ((y.gain != 0) & (x.gain != 0))[None, :]
            value = tl.zeros_like(result) if MODE.maximum else result
            for tap_y in tl.static_range(MODE.taps):
                pixel_y, weight_y = tap(y, level.height, tap_y, False, MODE)
                for tap_x in tl.static_range(MODE.taps):
                    pixel_x, weight_x = tap(x, level.width, tap_x, True, MODE)
                    pixels = tl.load(planes + pixel_offsets(level, pixel_y, pixel_x, MODE)[None, :], counts, other=0)
                    weights = tl.broadcast_to((weight_y * weight_x)[None, :], (CHANNELS, BINS))
                    value = tl.fma(pixels.to(MODE.total), weights, value)
            number = visit_y * box.x.count + visit_x
            if not MODE.maximum:
                result = value
            elif given is not None:
                result = tl.where(winner == number, value, result)
            else:
                wins = (number == 0) | (~(value <= result) & (result == result))  # the first NaN wins for good
                result, winner = tl.where(wins, value, result), tl.where(wins, number, winner)
    place = (
        channel[:, None] * out_strides[1] + (row * out_strides[0] + widened(flat, MODE.wide) * out_strides[3])[None, :]
    )
    tl.store(out + place, _or_nan(result, good, MODE).to(out.dtype.element_ty), mask=mask)
    if winners is not None:
        tl.store(winners + place, winner, mask=mask)


@triton.jit
def roi_strips_kernel(
    boxes: tl.tensor,
    chosen: tl.tensor,
    maps: tl.tuple,
    out: tl.tensor,
    table: Table,
    levels: tl.tuple,
    channels: int,
    out_strides: tl.tuple,
    MODE: tl.constexpr,
    PRECISION: tl.constexpr,
    CHANNELS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Forward for an axis-aligned mean on NCHW maps: a program owns 8 × 16 bins and CHANNELS channels of a box.

    Pooling is separable. Rows of the box's footprint are loaded with lanes along x and summed into the bin rows; one
    small matrix product then pools the columns.
    """
    ACROSS: tl.constexpr = (MODE.width + 15) // 16
    part, row, channel, box, level, data, good, live = _own_box(
        boxes, chosen, maps, table, levels, (MODE.height + 7) // 8 * ACROSS, CHANNELS, MODE
    )
    first_x = part % ACROSS * 16
    bin_y, bin_x = part // ACROSS * 8 + tl.arange(0, 8), first_x + tl.arange(0, 16)
    low, high = sample_range(box.x, first_x, tl.minimum(first_x + 16, MODE.width) - 1, MODE)
    left, right = pixel_range(tl.where(live, low, 0.0), tl.where(live, high, 0.0), level.width, MODE)
    planes = data + plane_offsets(level, box.image, channel, MODE)[:, None, None]
    mask = (channel < channels)[:, None, None] & (bin_y < MODE.height)[None, :, None]
    result = tl.zeros((CHANNELS * 8, 16), MODE.total)
    for first in range(left, tl.where(live, right + 1, left), COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        strips = tl.zeros((CHANNELS, 8, COLUMNS), MODE.total)
        for visit in range(box.y.count):
            y = sample_y(box, level, bin_y, visit, MODE)
            counts = mask & ((y.gain != 0)[:, None] & (column <= right)[None, :])[None, :, :]
            for number in tl.static_range(MODE.taps):
                pixel_y, weight = tap(y, level.height, number, False, MODE)
                place = pixel_offsets(level, pixel_y[:, None], column[None, :], MODE)
                pixels = tl.load(planes + place[None, :, :], mask=counts, other=0).to(MODE.total)
                strips = tl.fma(pixels, tl.broadcast_to(weight[None, :, None], strips.shape), strips)
        weights = tl.zeros((COLUMNS, 16), MODE.total)
        for visit in range(box.x.count):
            weights += weights_on(column, sample_x(box, level, bin_x, visit, MODE), level.width, True, MODE)
        result = product(tl.reshape(strips, (CHANNELS * 8, COLUMNS)), weights, result, PRECISION)
    place = row * out_strides[0] + bin_y[:, None] * out_strides[2] + bin_x[None, :] * out_strides[3]
    tl.store(
        out + (channel[:, None, None] * out_strides[1] + place[None, :, :]),
        tl.reshape(_or_nan(result, good, MODE).to(out.dtype.element_ty), (CHANNELS, 8, 16)),
        mask=mask & (bin_x < MODE.width)[None, None, :],
    )


@triton.jit
def roi_scatter_kernel(
    boxes: tl.tensor,
    chosen: tl.tensor,
    winners: tl.tensor,
    grad: tl.tensor,
    maps: tl.tuple,
    table: Table,
    levels: tl.tuple,
    channels: int,
    winner_strides: tl.tuple,
    grad_strides: tl.tuple,
    MODE: tl.constexpr,
    BINS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Backward with atomics, into zeroed maps of the summing type: the gather kernel in reverse."""
    PARTS: tl.constexpr = (MODE.height * MODE.width + BINS - 1) // BINS
    part, row, channel, box, level, data, _, live = _own_box(boxes, chosen, maps, table, levels, PARTS, CHANNELS, MODE)
    flat = part * BINS + tl.arange(0, BINS)
    bin_y, bin_x = flat // MODE.width, flat % MODE.width
    mask = (channel < channels)[:, None] & (flat < MODE.height * MODE.width)[None, :]
    planes = data + plane_offsets(level, box.image, channel, MODE)[:, None]
    values = tl.load(grad + pooled_offsets(grad_strides, row, channel, bin_y, bin_x, MODE), mask, 0).to(MODE.total)
    if winners is not None:
        winner = tl.load(winners + pooled_offsets(winner_strides, row, channel, bin_y, bin_x, MODE), mask, 0)
    for visit_y in range(tl.where(live, box.y.count, 0)):
        for visit_x in range(box.x.count):
            y, x = sample(box, level, bin_y, bin_x, visit_y, visit_x, MODE)
            counts = mask & ((y.gain != 0) & (x.gain != 0))[None, :]
            if winners is not None:
                counts = counts & (winner == visit_y * box.x.count + visit_x)
            for tap_y in tl.static_range(MODE.taps):
                pixel_y, weight_y = tap(y, level.height, tap_y, False, MODE)
                for tap_x in tl.static_range(MODE.taps):
                    pixel_x, weight_x = tap(x, level.width, tap_x, True, MODE)
                    pixels = planes + pixel_offsets(level, pixel_y, pixel_x, MODE)[None, :]
                    tl.atomic_add(pixels, values * (weight_y * weight_x)[None, :], mask=counts, sem="relaxed")
