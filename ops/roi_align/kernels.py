"""The kernels in which a program owns part of one box: both forward kernels, and the backward with atomics.

Programs run through all boxes before they move on to the next channels, so the slice of the maps in use stays in L2.
"""

import triton
import triton.language as tl

from ..blocks import lanes_last, program_number, revealed, widened
from ..boxes.axis import tap
from ..boxes.sums import banked
from .geometry import (
    Box,
    Level,
    Strides,
    Table,
    or_nan,
    pick_map,
    pixel_offsets,
    placed_box,
    plane_offsets,
    sample,
    sample_x,
    sample_y,
)


@triton.jit
def load_pooled(
    pooled: tl.tensor,
    strides: Strides,
    row: tl.tensor,
    channel: tl.tensor,
    bin_y: tl.tensor,
    bin_x: tl.tensor,
    mask: tl.tensor,
    MODE: tl.constexpr,
) -> tl.tensor:
    """[channels, bins] of a gradient or of winners."""
    bins = row * strides.box + widened(bin_y, MODE.wide) * strides.row + widened(bin_x, MODE.wide) * strides.column
    pointers = lanes_last(pooled, channel[:, None] * strides.channel + bins[None, :], not MODE.pooled_channels_last)
    return tl.load(pointers, mask=mask, other=0)


@triton.jit
def _pixels(planes: tl.tensor, level: Level, row: tl.tensor, column: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    """[channels, bins] pointers to one tap."""
    return lanes_last(planes, pixel_offsets(level, row, column, MODE)[None, :], MODE.unit_axis != "c")


@triton.jit
def _own_box(
    boxes: tl.tensor,
    levels: tl.tensor,
    maps: tl.tuple,
    table: Table,
    pyramid: tl.tuple,
    program: tl.tensor,
    PARTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    MODE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, Box, Level, tl.tensor, tl.tensor, tl.tensor]:
    """This program's part, row and first channel; its box, level and map; whether the box is good, and live."""
    count = revealed(table.count).to(tl.int32)
    row = widened(program // PARTS % count, MODE.wide)
    channel = widened(program // PARTS // count * CHANNELS, MODE.wide)
    number, box, level, good, live = placed_box(boxes, levels, table, pyramid, row, MODE)
    return program % PARTS, row, channel, box, level, pick_map(maps, number), good, live


@triton.jit
def roi_gather_kernel(
    boxes: tl.tensor,
    levels: tl.tensor,
    given: tl.tensor,
    maps: tl.tuple,
    out: tl.tensor,
    winners: tl.tensor,
    table: Table,
    pyramid: tl.tuple,
    channels: tl.tensor,
    given_strides: Strides,
    out_strides: Strides,
    MODE: tl.constexpr,
    BINS: tl.constexpr,
    CHANNELS: tl.constexpr,
    first_program: tl.tensor,
) -> None:
    """Forward, in every mode: a program owns BINS bins and CHANNELS channels of a box, and visits each sample."""
    PARTS: tl.constexpr = (MODE.height * MODE.width + BINS - 1) // BINS
    part, row, channel, box, level, data, good, live = _own_box(
        boxes, levels, maps, table, pyramid, program_number(first_program), PARTS, CHANNELS, MODE
    )
    channel, flat = channel + tl.arange(0, CHANNELS), part * BINS + tl.arange(0, BINS)
    bin_y, bin_x = flat // MODE.width, flat % MODE.width
    mask = (channel < channels)[:, None] & (flat < MODE.height * MODE.width)[None, :]
    planes = data + plane_offsets(level, box.image, channel, MODE)[:, None]
    result = tl.zeros((CHANNELS, BINS), MODE.total)
    winner = tl.zeros((CHANNELS, BINS), tl.int32)
    total = result
    if given is not None:
        winner = load_pooled(given, given_strides, row, channel, bin_y, bin_x, mask, MODE)
    for visit_y in range(tl.where(live, box.y.visits, 0)):
        for visit_x in range(box.x.visits):
            y, x = sample(box, level, bin_y, bin_x, visit_y, visit_x, MODE)
            counts = mask & ((y.gain != 0) & (x.gain != 0))[None, :]
            value = tl.zeros_like(result) if MODE.maximum else result
            for tap_y in tl.static_range(len(MODE.y_taps)):
                pixel_y, weight_y = tap(y, level.height, tap_y, False, MODE)
                for tap_x in tl.static_range(len(MODE.y_taps)):
                    pixel_x, weight_x = tap(x, level.width, tap_x, True, MODE)
                    pixels = tl.load(_pixels(planes, level, pixel_y, pixel_x, MODE), counts, other=0)
                    weights = tl.broadcast_to((weight_y * weight_x)[None, :], (CHANNELS, BINS))
                    value = tl.fma(pixels.to(MODE.total), weights, value)
            number = visit_y * box.x.visits + visit_x
            if MODE.long_sums:
                total, result = banked(total, value, number)
            elif not MODE.maximum:
                result = value
            elif given is not None:
                result = tl.where(winner == number, value, result)
            else:
                wins = (number == 0) | (~(value <= result) & (result == result))  # the first NaN wins for good
                result, winner = tl.where(wins, value, result), tl.where(wins, number, winner)
    if MODE.long_sums:
        result += total
    place = (
        channel[:, None] * out_strides.channel
        + (row * out_strides.box + widened(flat, MODE.wide) * out_strides.column)[None, :]
    )
    tl.store(out + place, or_nan(result, good, MODE).to(out.dtype.element_ty), mask=mask)
    if winners is not None:
        tl.store(winners + place, winner, mask=mask)


@triton.jit
def roi_rows_kernel(
    boxes: tl.tensor,
    levels: tl.tensor,
    maps: tl.tuple,
    out: tl.tensor,
    table: Table,
    pyramid: tl.tuple,
    channels: tl.tensor,
    out_strides: Strides,
    MODE: tl.constexpr,
    SAMPLES: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    STEP: tl.constexpr,
    first_program: tl.tensor,
) -> None:
    """Forward for an axis-aligned mean on NCHW maps: a program owns ROWS rows of bins and CHANNELS channels of a box.

    A warp's 32 lanes hold the taps of SAMPLES samples in each of a row's bins, so one load stays within one row of the
    map, and so within a cache line or two. Neighbouring lanes are summed at the end. Channels go STEP at a time, and
    share the geometry.
    """
    LANES: tl.constexpr = SAMPLES * MODE.taps  # per bin
    COLUMNS: tl.constexpr = 32 // LANES
    ACROSS: tl.constexpr = (MODE.width + COLUMNS - 1) // COLUMNS
    PARTS: tl.constexpr = (MODE.height + ROWS - 1) // ROWS * ACROSS
    part, row, first, box, level, data, good, live = _own_box(
        boxes, levels, maps, table, pyramid, program_number(first_program), PARTS, CHANNELS, MODE
    )
    lane = tl.arange(0, 32)
    bin_y, left = part // ACROSS * ROWS + tl.arange(0, ROWS), part % ACROSS * COLUMNS
    lane_bin, bin_x = left + lane // LANES, left + tl.arange(0, COLUMNS)
    place = row * out_strides.box + widened(bin_y, MODE.wide)[:, None] * out_strides.row
    place += widened(bin_x, MODE.wide)[None, :] * out_strides.column
    inside = ((bin_y < MODE.height)[:, None] & (bin_x < MODE.width)[None, :])[None, :, :]
    for start in range(first, tl.minimum(first + CHANNELS, channels), STEP):
        channel = start + tl.arange(0, STEP)
        planes = data + plane_offsets(level, box.image, tl.minimum(channel, channels - 1), MODE)[:, None, None]
        sums = tl.zeros((STEP, ROWS, 32), MODE.total)
        total = sums
        for visit_x in range(0, box.x.visits if MODE.ratio > 0 else tl.where(live, box.x.visits, 0), SAMPLES):
            visit = visit_x + lane // MODE.taps % SAMPLES
            x = sample_x(box, level, lane_bin, visit, MODE)
            pixel_x, weight_x = tap(x, level.width, 0, True, MODE)
            for other in tl.static_range(1, len(MODE.x_taps)):
                pixel, weight = tap(x, level.width, other, True, MODE)
                mine = lane % MODE.taps == other
                pixel_x, weight_x = tl.where(mine, pixel, pixel_x), tl.where(mine, weight, weight_x)
            counts_x = live & (x.gain != 0) & (visit < box.x.visits) & (lane_bin < MODE.width)
            for visit_y in tl.range(box.y.visits, loop_unroll_factor=2 if MODE.ratio == 2 else 1):
                y = sample_y(box, level, bin_y, visit_y, MODE)
                counts = (((y.gain != 0) & (bin_y < MODE.height))[:, None] & counts_x[None, :])[None, :, :]
                for number in tl.static_range(len(MODE.y_taps)):
                    pixel_y, weight_y = tap(y, level.height, number, False, MODE)
                    offset = pixel_offsets(level, pixel_y[:, None], pixel_x[None, :], MODE)
                    pixels = tl.load(lanes_last(planes, offset[None, :, :], True), mask=counts, other=0).to(MODE.total)
                    weights = tl.where(counts, (weight_y[:, None] * weight_x[None, :])[None, :, :], 0.0)
                    sums = tl.fma(pixels, tl.broadcast_to(weights, sums.shape), sums)
                if MODE.long_sums:
                    total, sums = banked(total, sums, visit_x // SAMPLES * box.y.visits + visit_y)
        if MODE.long_sums:
            sums += total
        result = or_nan(tl.sum(tl.reshape(sums, (STEP, ROWS, COLUMNS, LANES)), 3), good, MODE)
        mask = inside & (channel < channels)[:, None, None]
        tl.store(out + (channel[:, None, None] * out_strides.channel + place[None, :, :]), result, mask=mask)


@triton.jit
def roi_scatter_kernel(
    boxes: tl.tensor,
    levels: tl.tensor,
    winners: tl.tensor,
    grad: tl.tensor,
    maps: tl.tuple,
    table: Table,
    pyramid: tl.tuple,
    channels: tl.tensor,
    winner_strides: Strides,
    grad_strides: Strides,
    MODE: tl.constexpr,
    BINS: tl.constexpr,
    CHANNELS: tl.constexpr,
    first_program: tl.tensor,
) -> None:
    """Backward with atomics, into zeroed maps of the summing type: the gather kernel in reverse."""
    PARTS: tl.constexpr = (MODE.height * MODE.width + BINS - 1) // BINS
    part, row, channel, box, level, data, _, live = _own_box(
        boxes, levels, maps, table, pyramid, program_number(first_program), PARTS, CHANNELS, MODE
    )
    channel, flat = channel + tl.arange(0, CHANNELS), part * BINS + tl.arange(0, BINS)
    bin_y, bin_x = flat // MODE.width, flat % MODE.width
    mask = (channel < channels)[:, None] & (flat < MODE.height * MODE.width)[None, :]
    planes = data + plane_offsets(level, box.image, channel, MODE)[:, None]
    values = load_pooled(grad, grad_strides, row, channel, bin_y, bin_x, mask, MODE).to(MODE.total)
    if winners is not None:
        winner = load_pooled(winners, winner_strides, row, channel, bin_y, bin_x, mask, MODE)
    for visit_y in range(tl.where(live, box.y.visits, 0)):
        for visit_x in range(box.x.visits):
            y, x = sample(box, level, bin_y, bin_x, visit_y, visit_x, MODE)
            counts = mask & ((y.gain != 0) & (x.gain != 0))[None, :]
            if winners is not None:
                counts = counts & (winner == visit_y * box.x.visits + visit_x)
            for tap_y in tl.static_range(len(MODE.y_taps)):
                pixel_y, weight_y = tap(y, level.height, tap_y, False, MODE)
                for tap_x in tl.static_range(len(MODE.y_taps)):
                    pixel_x, weight_x = tap(x, level.width, tap_x, True, MODE)
                    pixels = _pixels(planes, level, pixel_y, pixel_x, MODE)
                    tl.atomic_add(pixels, values * (weight_y * weight_x)[None, :], mask=counts, sem="relaxed")
