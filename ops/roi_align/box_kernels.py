"""The forward kernel for the bilinear mean of few samples on NCHW maps, and the one that puts its boxes in order.

Boxes overlap, so reading each one's pixels from L2 moves the same bytes many times. Here the warps of a program take
boxes that lie close together through the same channels, and find most of those pixels in L1.
"""

import triton
import triton.language as tl

from ..blocks import clamped, lanes_last, program_number, revealed, widened
from ..boxes.axis import Sample, tap
from .geometry import Strides, Table, or_nan, pixel_offsets, placed_box, plane_offsets, sample_x, sample_y

ROW_BITS = tl.constexpr(10)
RUN = tl.constexpr(2**ROW_BITS.value)
"""Boxes are sorted this many at a time."""


@triton.jit
def _spread(x: tl.tensor) -> tl.tensor:
    """The 15 low bits of x, with a zero between each two."""
    x = x & 0x7FFF
    x = (x | x << 8) & 0x00FF00FF
    x = (x | x << 4) & 0x0F0F0F0F
    x = (x | x << 2) & 0x33333333
    return (x | x << 1) & 0x55555555


@triton.jit
def roi_order_kernel(
    boxes: tl.tensor,
    levels: tl.tensor,
    order: tl.tensor,
    table: Table,
    pyramid: tl.tuple,
    MODE: tl.constexpr,
    BOXES: tl.constexpr,
    first_program: tl.tensor,
) -> None:
    """Fill `order` [K] with the rows of each RUN of boxes: by image, by level, then along a Z curve through the map.

    A program owns BOXES boxes. A box's place is the number of smaller keys in its run. Keys end in the row, so no two
    are equal, and `order` holds every row once whatever the boxes are.
    """
    count, first = revealed(table.count), program_number(first_program).to(tl.int64) * BOXES
    run = first // RUN * RUN
    row = run + tl.arange(0, RUN)
    number, box, level, good, _ = placed_box(boxes, levels, table, pyramid, tl.minimum(row, count - 1), MODE)
    y = clamped(tl.where(good, box.y.start + box.y.step * (MODE.height / 2), 0.0), 0.0, level.height.to(MODE.real))
    x = clamped(tl.where(good, box.x.start + box.x.step * (MODE.width / 2), 0.0), 0.0, level.width.to(MODE.real))
    which_map = ((box.image & 0xFFFF) * len(pyramid) + number).to(tl.int64)
    keys = which_map << 30 | _spread(y.to(tl.int32)) << 1 | _spread(x.to(tl.int32))
    keys = tl.where(row < count, keys, 1 << 50) << ROW_BITS | tl.arange(0, RUN)
    own = first + tl.arange(0, BOXES)
    smaller = keys[None, :] < tl.gather(keys, (own - run).to(tl.int32), 0)[:, None]
    tl.store(order + run + tl.sum(smaller.to(tl.int32), 1), own, mask=own < count)


@triton.jit
def _from_lane(x: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """Within a warp this is one shuffle."""
    return tl.gather(x, tl.broadcast_to(lane, x.shape), 1)


@triton.jit
def _own_maps(maps: tl.tuple, number: tl.tensor) -> tl.tensor:
    """`pick_map` for a block of numbers. AMD's compiler fails on a choice between blocks of pointers."""
    pointers = maps[0]
    if len(maps) > 1:
        addresses = pointers.to(tl.int64)
        for other in tl.static_range(1, len(maps)):
            addresses = tl.where(number == other, maps[other].to(tl.int64), addresses)
        pointers = addresses.to(maps[0].dtype)
    return pointers


@triton.jit
def _own_tap(s: Sample, size: tl.tensor, lane: tl.tensor, X: tl.constexpr, MODE: tl.constexpr) -> tl.tuple:
    """A lane's pixel and weight along one axis, and whether its bin has a sample on the map.

    A weight of zero would not hide a NaN, and a mask on every load costs a quarter more instructions. So where one of a
    bin's two samples is off the map, the other is taken twice at half its weight.
    """
    if MODE.ratio == 2:
        other = Sample(_from_lane(s.at, lane ^ 2), _from_lane(s.gain, lane ^ 2))
        both = (s.gain != 0) & (other.gain != 0)
        s = Sample(tl.where(s.gain != 0, s.at, other.at), tl.where(both, s.gain, (s.gain + other.gain) * 0.5))
    first, first_weight = tap(s, size, 0, X, MODE)
    second, second_weight = tap(s, size, 1, X, MODE)
    return tl.where(lane % 2 == 0, first, second), tl.where(lane % 2 == 0, first_weight, second_weight), s.gain != 0


@triton.jit
def _folded(rows: tl.tuple, lane: tl.tensor, BIT: tl.constexpr) -> tl.tuple:
    """Add up lanes that differ in BIT. Two rows become one, in which lanes with that bit hold the second's sums."""
    folded: tl.tuple = ()
    second = lane & BIT != 0
    for i in tl.static_range(0, len(rows), 2):
        a, b = rows[i], rows[min(i + 1, len(rows) - 1)]
        folded += (tl.where(second, b, a) + _from_lane(tl.where(second, a, b), lane ^ BIT),)
    return folded


@triton.jit
def roi_boxes_kernel(
    boxes: tl.tensor,
    levels: tl.tensor,
    order: tl.tensor,
    maps: tl.tuple,
    out: tl.tensor,
    table: Table,
    pyramid: tl.tuple,
    channels: tl.tensor,
    out_strides: Strides,
    MODE: tl.constexpr,
    PATCHES: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    CHANNELS: tl.constexpr,
    first_program: tl.tensor,
) -> None:
    """A program owns PATCHES patches, of boxes that follow each other in `order` if given, and CHANNELS channels.

    A patch is ROWS rows of a box's bins, and as many columns as its LANES lanes hold taps for: all of a 7 × 7 box.
    Every block is [PATCHES, LANES]. The taps along y are unrolled, and placed once, above the loop over the channels.
    """
    TAPS: tl.constexpr = 2 * MODE.ratio  # of a bin, along one axis
    COLUMNS: tl.constexpr = LANES // TAPS
    ACROSS: tl.constexpr = (MODE.width + COLUMNS - 1) // COLUMNS
    PARTS: tl.constexpr = (MODE.height + ROWS - 1) // ROWS * ACROSS
    patches = widened(revealed(table.count).to(tl.int32), MODE.wide) * PARTS
    program, groups = program_number(first_program), tl.cdiv(patches, PATCHES)
    first = widened(program // groups, MODE.wide) * CHANNELS
    lane = tl.arange(0, LANES)[None, :]
    # The last term is zero. After a broadcast, Triton 3.6 loads `order` in another layout, and converts in the loop.
    slot = (program % groups * PATCHES + tl.arange(0, PATCHES))[:, None] + lane // LANES
    patch = tl.minimum(slot, patches - 1)
    row, part = patch // PARTS, (patch % PARTS).to(tl.int32)
    if order is not None:
        row = widened(tl.load(lanes_last(order, row, True)), MODE.wide)
    number, box, level, good, live = placed_box(boxes, levels, table, pyramid, row, MODE)
    top, bin_x = part // ACROSS * ROWS, part % ACROSS * COLUMNS + lane // TAPS

    # Spare lanes and rows repeat the last bin, so they touch no other cache line.
    x = sample_x(box, level, tl.minimum(bin_x, MODE.width - 1), lane % TAPS // 2, MODE)
    column, weight_x, counts_x = _own_tap(x, level.width, lane, True, MODE)
    # Lane t places the t-th tap along y, and hands it to the others.
    y = sample_y(box, level, tl.minimum(top + lane // TAPS, MODE.height - 1), lane % TAPS // 2, MODE)
    line, weight_y, counts_y = _own_tap(y, level.height, lane, False, MODE)
    line = pixel_offsets(level, line, 0, MODE)
    columns = _own_maps(maps, number) + (plane_offsets(level, box.image, 0, MODE) + column)
    lines: tl.tuple = ()
    weights: tl.tuple = ()
    for t in tl.static_range(ROWS * TAPS):
        source = tl.full((1, 1), t, tl.int32)
        lines += (_from_lane(line, source),)
        weights += (_from_lane(weight_y, source) * weight_x,)

    # After the folds, a bin's lanes hold TAPS rows of its column.
    places: tl.tuple = ()
    counts: tl.tuple = ()
    for i in tl.static_range(0, ROWS, TAPS):
        own = i + lane % TAPS
        place = row * out_strides.box + widened(top + own, MODE.wide) * out_strides.row
        place += widened(bin_x, MODE.wide) * out_strides.column
        inside = (slot < patches) & (bin_x < MODE.width) & (own < ROWS) & (top + own < MODE.height)
        places += (tl.where(inside, place, -1),)
        counts += (live & counts_x & (_from_lane(counts_y.to(tl.int32), own * TAPS % LANES) != 0),)
    otherwise = or_nan(tl.zeros((PATCHES, LANES), MODE.total), good, MODE)

    for step in tl.range(CHANNELS, loop_unroll_factor=1):
        channel = first + step
        shift = tl.minimum(channel, channels - 1) * level.stride_c
        pixels: tl.tuple = ()
        for t in tl.static_range(ROWS * TAPS):
            pixels += (tl.load(lanes_last(columns + shift, lines[t], True)).to(MODE.total),)
        # The branch also keeps the loads together. Without it, ptxas saves registers by waiting for each in turn.
        if channel < channels:
            sums: tl.tuple = ()
            for i in tl.static_range(0, ROWS * TAPS, TAPS):
                total = pixels[i] * weights[i]
                for t in tl.static_range(i + 1, i + TAPS):
                    total = tl.fma(pixels[t], weights[t], total)
                sums += (total,)
            sums = _folded(sums, lane, 1)
            if TAPS == 4:
                sums = _folded(sums, lane, 2)
            plane = out + channel * out_strides.channel
            for i in tl.static_range(len(sums)):
                result = tl.where(counts[i], sums[i], otherwise)
                tl.store(lanes_last(plane, places[i], True), result, mask=places[i] >= 0)
