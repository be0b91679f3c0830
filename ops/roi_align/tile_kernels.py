"""The tile-owned backward: no atomics, no zeroing pass, one write in the final type, and the same bits every run."""

import triton
import triton.language as tl

from ..blocks import clamped, product, revealed, widened
from .geometry import (
    Axis,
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
    weights_on,
)
from .kernels import pooled_offsets


@triton.jit
def roi_bounds_kernel(
    boxes: tl.tensor,
    chosen: tl.tensor,
    bounds: tl.tensor,
    table: Table,
    levels: tl.tuple,
    MODE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fill `bounds` [5, K]: each box's image and level as one key (or -1), then its first and last row and column."""
    count = widened(revealed(table.count).to(tl.int32), MODE.wide)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = widened(tl.minimum(index, count - 1), MODE.wide)
    number, good, live = level_number(boxes, chosen, table, row, MODE)
    level = pick_level(levels, number, MODE)
    box = read_box(boxes, table, row, level, MODE)
    live = live & good & box.live
    top, bottom = sample_range(box.y, 0, MODE.height - 1, MODE)
    left, right = sample_range(box.x, 0, MODE.width - 1, MODE)
    if MODE.geometry == "rotated":
        tall = bottom * tl.abs(box.cos) + right * tl.abs(box.sin) + 1e-6 * tl.abs(box.centre_y)
        broad = bottom * tl.abs(box.sin) + right * tl.abs(box.cos) + 1e-6 * tl.abs(box.centre_x)
        top, bottom, left, right = box.centre_y - tall, box.centre_y + tall, box.centre_x - broad, box.centre_x + broad
    first_y, last_y = pixel_range(tl.where(live, top, 0.0), tl.where(live, bottom, 0.0), level.height, MODE)
    first_x, last_x = pixel_range(tl.where(live, left, 0.0), tl.where(live, right, 0.0), level.width, MODE)
    fields = (tl.where(live, box.image * len(levels) + number, -1), first_y, last_y, first_x, last_x)
    for field in tl.static_range(5):
        tl.store(bounds + field * count + row, fields[field], mask=index < count)


@triton.jit
def _bins_between(axis: Axis, low: tl.tensor, high: tl.tensor, BINS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first of the bins that may have a sample between two positions, and their number."""
    slack = 1e-3 + 2e-6 * (tl.abs(axis.start) + tl.abs(axis.step) * BINS)
    flat = tl.abs(axis.step) < 1e-20
    a, b = (low - slack - axis.start) / axis.step, (high + slack - axis.start) / axis.step
    inset = 0.5 / tl.maximum(axis.samples, 1.0)
    first = clamped(tl.where(flat, 0.0, tl.ceil(tl.minimum(a, b) - 1 + inset)), 0.0, BINS).to(tl.int32)
    last = clamped(tl.where(flat, BINS, tl.floor(tl.maximum(a, b) - inset)), -1.0, BINS - 1).to(tl.int32)
    return first, tl.maximum(last - first + 1, 0)


@triton.jit
def _window(
    box: Box,
    level: Level,
    top: tl.tensor,
    left: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    MODE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The rectangle of a box's bins that may touch a tile: first bin row, rows, first bin column, columns."""
    reach_y, reach_x = (HEIGHT - 1 + MODE.taps) * 0.5, (WIDTH - 1 + MODE.taps) * 0.5
    y, x = top.to(MODE.real) + (HEIGHT - 1) * 0.5, left.to(MODE.real) + (WIDTH - 1) * 0.5
    if MODE.geometry == "rotated":
        y, x = y - box.centre_y, x - box.centre_x
        slack = 2e-6 * (tl.abs(box.centre_y) + tl.abs(box.centre_x) + tl.abs(y) + tl.abs(x))
        y, x = x * box.sin + y * box.cos, x * box.cos - y * box.sin
        cos, sin = tl.abs(box.cos), tl.abs(box.sin)
        reach_y, reach_x = reach_x * sin + reach_y * cos + slack, reach_x * cos + reach_y * sin + slack
    high_y, high_x = y + reach_y, x + reach_x
    if MODE.geometry == "caffe":  # samples past the map, however far, are clamped to its edge
        high_y, high_x = (
            tl.where(high_y >= level.height - 1, 1e30, high_y),
            tl.where(high_x >= level.width - 1, 1e30, high_x),
        )
    first_y, rows = _bins_between(box.y, y - reach_y, high_y, MODE.height)
    first_x, columns = _bins_between(box.x, x - reach_x, high_x, MODE.width)
    return first_y, rows, first_x, columns


@triton.jit
def _outer(y_weights: tl.tensor, x_weights: tl.tensor) -> tl.tensor:
    """[tile pixels, entries]."""
    weights = y_weights[:, None, :] * x_weights[None, :, :]
    return tl.reshape(weights, (weights.shape[0] * weights.shape[1], weights.shape[2]))


@triton.jit
def _add_entries(
    sums: tl.tensor,
    values: tl.tensor,
    winner: tl.tensor,
    box: Box,
    level: Level,
    bin_y: tl.tensor,
    bin_x: tl.tensor,
    pixel_y: tl.tensor,
    pixel_x: tl.tensor,
    PRECISION: tl.constexpr,
    MODE: tl.constexpr,
) -> tl.tensor:
    """sums [pixels, channels] += weights [pixels, entries] @ values [entries, channels]; an entry is a box's bin."""
    if MODE.ratio > 0:
        visits_y, visits_x = MODE.ratio, MODE.ratio
    else:
        visits_y, visits_x = tl.max(box.y.count), tl.max(box.x.count)
    if MODE.maximum or MODE.geometry == "rotated":
        weights = tl.zeros((sums.shape[0], values.shape[0]), MODE.total)
        for visit_y in range(visits_y):
            for visit_x in range(visits_x):
                y, x = sample(box, level, bin_y, bin_x, visit_y, visit_x, MODE)
                y_weights = weights_on(pixel_y, y, level.height, False, MODE)
                y_weights = tl.where(((visit_y < box.y.count) & (visit_x < box.x.count))[None, :], y_weights, 0.0)
                term = _outer(y_weights, weights_on(pixel_x, x, level.width, True, MODE))
                if MODE.maximum:
                    won = tl.where(winner == (visit_y * box.x.count + visit_x)[:, None], values, tl.zeros_like(values))
                    sums = product(term.to(values.dtype), won, sums, PRECISION)
                else:
                    weights += term
    else:
        y_weights = tl.zeros((pixel_y.shape[0], values.shape[0]), MODE.total)
        for visit in range(visits_y):
            term = weights_on(pixel_y, sample_y(box, level, bin_y, visit, MODE), level.height, False, MODE)
            y_weights += term if MODE.ratio > 0 else tl.where((visit < box.y.count)[None, :], term, 0.0)
        x_weights = tl.zeros((pixel_x.shape[0], values.shape[0]), MODE.total)
        for visit in range(visits_x):
            other = weights_on(pixel_x, sample_x(box, level, bin_x, visit, MODE), level.width, True, MODE)
            x_weights += other if MODE.ratio > 0 else tl.where((visit < box.x.count)[None, :], other, 0.0)
        weights = _outer(y_weights, x_weights)
    if not MODE.maximum:
        sums = product(weights.to(values.dtype), values, sums, PRECISION)
    return sums


@triton.jit
def _own_tile(
    levels: tl.tuple, images: tl.tensor, tile: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A tile's level, image, top and left. The coarsest map, whose tiles have the most boxes, starts first."""
    number, place = tl.zeros_like(tile) + (len(levels) - 1), tile
    down, across = tl.zeros_like(tile), tl.zeros_like(tile)
    for coarse in tl.static_range(len(levels)):
        rows = tl.cdiv(revealed(levels[len(levels) - 1 - coarse].height).to(tl.int32), HEIGHT)
        columns = tl.cdiv(revealed(levels[len(levels) - 1 - coarse].width).to(tl.int32), WIDTH)
        reached = tile >= 0
        number, place = tl.where(reached, len(levels) - 1 - coarse, number), tl.where(reached, tile, place)
        down, across = tl.where(reached, rows, down), tl.where(reached, columns, across)
        tile -= images * rows * columns
    return number, place // (down * across), place // across % down * HEIGHT, place % across * WIDTH


@triton.jit
def roi_tiles_kernel(
    boxes: tl.tensor,
    bounds: tl.tensor,
    winners: tl.tensor,
    grad: tl.tensor,
    maps: tl.tuple,
    table: Table,
    levels: tl.tuple,
    channels: int,
    winner_strides: tl.tuple,
    grad_strides: tl.tuple,
    MODE: tl.constexpr,
    OPERAND: tl.constexpr,
    PRECISION: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    SCAN: tl.constexpr,
    GROUP: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    """A program owns HEIGHT × WIDTH pixels and CHANNELS channels of one map's gradient.

    It scans the bounds of SCAN boxes at a time, and takes those that touch it in groups of GROUP. The bins of a group
    that touch the tile are numbered end to end, so each matrix product is full of ENTRIES useful bins, from any boxes.
    """
    channel_blocks = tl.cdiv(channels, CHANNELS)
    channel = widened(tl.program_id(0) % channel_blocks * CHANNELS + tl.arange(0, CHANNELS), MODE.wide)
    images, count = revealed(table.images).to(tl.int32), revealed(table.count).to(tl.int32)
    number, image, top, left = _own_tile(levels, images, tl.program_id(0) // channel_blocks, HEIGHT, WIDTH)
    level = pick_level(levels, number, MODE)
    pixel_y, pixel_x = top + tl.arange(0, HEIGHT), left + tl.arange(0, WIDTH)
    sums = tl.zeros((HEIGHT * WIDTH, CHANNELS), MODE.total)
    for first in range(0, count, SCAN):
        index = first + tl.arange(0, SCAN)
        field, exists, step = bounds + index, index < count, widened(count, MODE.wide)
        hit = tl.load(field, mask=exists, other=-1) == image * len(levels) + number
        hit &= (tl.load(field + step, exists, 0) < top + HEIGHT) & (tl.load(field + 2 * step, exists, 0) >= top)
        hit &= (tl.load(field + 3 * step, exists, 0) < left + WIDTH) & (tl.load(field + 4 * step, exists, 0) >= left)
        hits = tl.sum(hit.to(tl.int32))
        if hits > 0:
            rank = tl.cumsum(hit.to(tl.int32), 0)
            for done in range(0, hits, GROUP):
                member = done + tl.arange(0, GROUP)
                rows = first + tl.sum((rank[None, :] <= tl.minimum(member, hits - 1)[:, None]).to(tl.int32), 1)
                members = read_box(boxes, table, widened(rows, MODE.wide), level, MODE)
                first_y, down, first_x, across = _window(members, level, top, left, HEIGHT, WIDTH, MODE)
                owned = tl.where(member < hits, down * across, 0)
                ends, entries = tl.cumsum(owned, 0), tl.sum(owned)
                for start in range(0, entries, ENTRIES):
                    entry = start + tl.arange(0, ENTRIES)
                    mask = (channel < channels)[:, None] & (entry < entries)[None, :]
                    entry = tl.minimum(entry, entries - 1)
                    owner = tl.sum((ends[None, :] <= entry[:, None]).to(tl.int32), 1)
                    entry -= tl.gather(ends - owned, owner, 0)
                    row, columns = widened(tl.gather(rows, owner, 0), MODE.wide), tl.gather(across, owner, 0)
                    bin_y = tl.gather(first_y, owner, 0) + entry // columns
                    bin_x = tl.gather(first_x, owner, 0) + entry % columns
                    values = tl.load(grad + pooled_offsets(grad_strides, row, channel, bin_y, bin_x, MODE), mask, 0)
                    values = tl.trans(values.to(OPERAND))
                    winner = values
                    if MODE.maximum:
                        place = pooled_offsets(winner_strides, row, channel, bin_y, bin_x, MODE)
                        winner = tl.trans(tl.load(winners + place, mask, 0))
                    box = read_box(boxes, table, row, level, MODE)
                    sums = _add_entries(
                        sums, values, winner, box, level, bin_y, bin_x, pixel_y, pixel_x, PRECISION, MODE
                    )
    pixel = tl.arange(0, HEIGHT * WIDTH)
    out_y, out_x = top + pixel // WIDTH, left + pixel % WIDTH
    out = pick_map(maps, number)
    tl.store(
        out + (pixel_offsets(level, out_y, out_x, MODE)[:, None] + plane_offsets(level, image, channel, MODE)[None, :]),
        sums.to(out.dtype.element_ty),
        mask=((out_y < level.height) & (out_x < level.width))[:, None] & (channel < channels)[None, :],
    )
