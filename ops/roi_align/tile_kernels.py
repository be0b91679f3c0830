"""The tile-owned backward: no atomics, no zeroing pass, one write in the final type, and the same bits every run."""

import triton
import triton.language as tl

from ..blocks import program_number, revealed, widened
from ..boxes.axis import bins_between, pixel_range, sample_range, visits_between, weights_on
from ..boxes.sums import add_product
from .geometry import (
    Box,
    Level,
    Strides,
    Table,
    level_number,
    pick_level,
    pick_map,
    pixel_offsets,
    plane_offsets,
    read_box,
    sample,
    sample_x,
    sample_y,
)
from .kernels import load_pooled

IMAGE_LINES = tl.constexpr(1024)  # further images share lines, so the masks grow with the boxes alone
WARP = tl.constexpr(32)  # a block of this size lives in one warp, so searching it needs no barrier


@triton.jit
def _tile_counts(pyramid: tl.tuple, NUMBER: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """How many tiles a map has down and across."""
    height, width = revealed(pyramid[NUMBER].height).to(tl.int32), revealed(pyramid[NUMBER].width).to(tl.int32)
    return tl.cdiv(height, HEIGHT), tl.cdiv(width, WIDTH)


@triton.jit
def _first_lines(
    pyramid: tl.tuple, table: Table, number: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The lines of `masks` for a level's first row and first column of tiles."""
    line = tl.minimum(revealed(table.images).to(tl.int32), IMAGE_LINES)
    rows, columns = tl.zeros_like(number), tl.zeros_like(number)
    for other in tl.static_range(len(pyramid)):
        down, across = _tile_counts(pyramid, other, HEIGHT, WIDTH)
        rows, columns = tl.where(number == other, line, rows), tl.where(number == other, line + down, columns)
        line += down + across
    return rows, columns


@triton.jit
def roi_masks_kernel(
    boxes: tl.tensor,
    levels: tl.tensor,
    masks: tl.tensor,
    table: Table,
    pyramid: tl.tuple,
    lines: tl.tensor,
    MODE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    LINES: tl.constexpr,
    first_program: tl.tensor,
) -> None:
    """Fill `masks` [lines, K / 32] with a bit per box; a program owns one word of LINES lines.

    There is a line for each image, then for each level's rows and columns of tiles. A box can touch a tile only if its
    bit is set in the tile's three lines.
    """
    count = revealed(table.count).to(tl.int32)
    words = tl.cdiv(count, WARP)
    word, bit = program_number(first_program) % words, tl.arange(0, WARP)
    row = widened(tl.minimum(word * WARP + bit, count - 1), MODE.wide)
    number, good, live = level_number(boxes, levels, table, row, MODE)
    level = pick_level(pyramid, number, MODE)
    box = read_box(boxes, table, row, level, MODE)
    live = live & good & box.live & (word * WARP + bit < count)
    top, bottom = sample_range(box.y, 0, MODE.height - 1, MODE)
    left, right = sample_range(box.x, 0, MODE.width - 1, MODE)
    if MODE.geometry == "rotated":
        tall = bottom * tl.abs(box.cos) + right * tl.abs(box.sin) + 1e-6 * tl.abs(box.centre_y)
        broad = bottom * tl.abs(box.sin) + right * tl.abs(box.cos) + 1e-6 * tl.abs(box.centre_x)
        top, bottom, left, right = box.centre_y - tall, box.centre_y + tall, box.centre_x - broad, box.centre_x + broad
    first_y, last_y = pixel_range(tl.where(live, top, 0.0), tl.where(live, bottom, 0.0), level.height, MODE)
    first_x, last_x = pixel_range(tl.where(live, left, 0.0), tl.where(live, right, 0.0), level.width, MODE)
    live = live & (first_y <= last_y) & (first_x <= last_x)
    rows, columns = _first_lines(pyramid, table, number, HEIGHT, WIDTH)
    line = (program_number(first_program) // words * LINES + tl.arange(0, LINES))[:, None]
    on = (line >= (rows + first_y // HEIGHT)[None, :]) & (line <= (rows + last_y // HEIGHT)[None, :])
    on |= (line >= (columns + first_x // WIDTH)[None, :]) & (line <= (columns + last_x // WIDTH)[None, :])
    bits = ((on | (line == box.image[None, :] % IMAGE_LINES)) & live[None, :]).to(tl.int32) << bit[None, :]
    tl.store(masks + line.to(tl.int64) * words + word, tl.sum(bits, 1)[:, None], mask=line < revealed(lines))


@triton.jit
def _count_bits(word: tl.tensor) -> tl.tensor:
    word = word.to(tl.uint32, bitcast=True)
    word -= (word >> 1) & 0x55555555
    word = (word & 0x33333333) + ((word >> 2) & 0x33333333)
    return ((((word + (word >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def _nth_bit(word: tl.tensor, n: tl.tensor) -> tl.tensor:
    """The place of a word's set bit number `n`, from 0."""
    place = tl.zeros_like(n)
    for halving in tl.static_range(1, 6):
        further = place + (WARP >> halving)
        place = tl.where(_count_bits(word & ~(tl.full(n.shape, -1, tl.int32) << further)) <= n, further, place)
    return place


@triton.jit
def _owner(starts: tl.tensor, item: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Items are numbered end to end over WARP owners, from `starts`: each item's owner, and its number there."""
    owner = tl.zeros_like(item)
    for halving in tl.static_range(1, 6):
        further = owner + (WARP >> halving)
        owner = tl.where(tl.gather(starts, further, 0) <= item, further, owner)
    return owner, item - tl.gather(starts, owner, 0)


@triton.jit
def _reach(
    box: Box,
    level: Level,
    top: tl.tensor,
    left: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    MODE: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple]:
    """Along each of a box's axes, the lowest and highest position from which a sample may touch a tile."""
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
    return (y - reach_y, high_y), (x - reach_x, high_x)


@triton.jit
def _add_entries(
    sums: tl.tensor,
    values: tl.tensor,
    winner: tl.tensor,
    box: Box,
    level: Level,
    reach: tl.tuple,
    bin_y: tl.tensor,
    bin_x: tl.tensor,
    pixel_y: tl.tensor,
    pixel_x: tl.tensor,
    PRECISION: tl.constexpr,
    MODE: tl.constexpr,
) -> tl.tensor:
    """sums [channels, pixels] += values [channels, entries] @ weights [entries, pixels]; an entry is a box's bin."""
    first_y, trips_y = visits_between(box.y, reach[0], bin_y, MODE)
    first_x, trips_x = visits_between(box.x, reach[1], bin_x, MODE)
    if MODE.maximum or MODE.geometry == "rotated":
        weights = tl.zeros((sums.shape[1], values.shape[1]), MODE.total)
        for trip_y in range(trips_y):
            for trip_x in range(trips_x):
                visit_y, visit_x = first_y + trip_y, first_x + trip_x
                y, x = sample(box, level, bin_y, bin_x, visit_y, visit_x, MODE)
                y_weights = weights_on(pixel_y, y, level.height, False, MODE)
                y_weights = tl.where(((visit_y < box.y.visits) & (visit_x < box.x.visits))[None, :], y_weights, 0.0)
                term = y_weights * weights_on(pixel_x, x, level.width, True, MODE)
                if MODE.maximum:
                    won = tl.where(winner == (visit_y * box.x.visits + visit_x)[None, :], values, tl.zeros_like(values))
                    sums = add_product(won, term, sums, PRECISION)
                else:
                    weights += term
    else:
        y_weights = tl.zeros((pixel_y.shape[0], values.shape[1]), MODE.total)
        for trip in tl.range(trips_y, loop_unroll_factor=2 if MODE.ratio == 2 else 1):
            visit = first_y + trip
            term = weights_on(pixel_y, sample_y(box, level, bin_y, visit, MODE), level.height, False, MODE)
            y_weights += term if MODE.ratio > 0 else tl.where((visit < box.y.visits)[None, :], term, 0.0)
        x_weights = tl.zeros((pixel_x.shape[0], values.shape[1]), MODE.total)
        for trip in tl.range(trips_x, loop_unroll_factor=2 if MODE.ratio == 2 else 1):
            visit = first_x + trip
            other = weights_on(pixel_x, sample_x(box, level, bin_x, visit, MODE), level.width, True, MODE)
            x_weights += other if MODE.ratio > 0 else tl.where((visit < box.x.visits)[None, :], other, 0.0)
        weights = y_weights * x_weights
    if not MODE.maximum:
        sums = add_product(values, weights, sums, PRECISION)
    return sums


@triton.jit
def _own_tile(
    pyramid: tl.tuple, images: tl.tensor, tile: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A tile's level, image, top and left. The coarsest map, whose tiles have the most boxes, starts first."""
    number, place = tl.zeros_like(tile) + (len(pyramid) - 1), tile
    down, across = tl.zeros_like(tile), tl.zeros_like(tile)
    for coarse in tl.static_range(len(pyramid)):
        rows, columns = _tile_counts(pyramid, len(pyramid) - 1 - coarse, HEIGHT, WIDTH)
        reached = tile >= 0
        number, place = tl.where(reached, len(pyramid) - 1 - coarse, number), tl.where(reached, tile, place)
        down, across = tl.where(reached, rows, down), tl.where(reached, columns, across)
        tile -= images * rows * columns
    return number, place // (down * across), place // across % down * HEIGHT, place % across * WIDTH


@triton.jit
def roi_tiles_kernel(
    boxes: tl.tensor,
    masks: tl.tensor,
    winners: tl.tensor,
    grad: tl.tensor,
    maps: tl.tuple,
    table: Table,
    pyramid: tl.tuple,
    channels: tl.tensor,
    winner_strides: Strides,
    grad_strides: Strides,
    MODE: tl.constexpr,
    OPERAND: tl.constexpr,
    PRECISION: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    ENTRIES: tl.constexpr,
    first_program: tl.tensor,
) -> None:
    """A program owns HEIGHT × WIDTH pixels and CHANNELS channels of one map's gradient.

    It reads the masks of 1,024 boxes at a time, and takes those that touch it in groups of 32. The bins of a group
    that touch the tile are numbered end to end, so each matrix product is full of ENTRIES useful bins, from any boxes.
    """
    channel_blocks = tl.cdiv(channels, CHANNELS)
    channel = widened(program_number(first_program) % channel_blocks * CHANNELS + tl.arange(0, CHANNELS), MODE.wide)
    images, count = revealed(table.images).to(tl.int32), revealed(table.count).to(tl.int32)
    number, image, top, left = _own_tile(
        pyramid, images, program_number(first_program) // channel_blocks, HEIGHT, WIDTH
    )
    level = pick_level(pyramid, number, MODE)
    pixel_y, pixel_x = top + tl.arange(0, HEIGHT * WIDTH) // WIDTH, left + tl.arange(0, HEIGHT * WIDTH) % WIDTH
    first_row, first_column = _first_lines(pyramid, table, number, HEIGHT, WIDTH)
    words = tl.cdiv(count, WARP)
    by_image, by_row = (
        masks + (image % IMAGE_LINES).to(tl.int64) * words,
        masks + (first_row + top // HEIGHT).to(tl.int64) * words,
    )
    by_column = masks + (first_column + left // WIDTH).to(tl.int64) * words
    sums = tl.zeros((CHANNELS, HEIGHT * WIDTH), MODE.total)
    for first in range(0, words, WARP):
        word = first + tl.arange(0, WARP)
        bits = tl.load(by_image + word, word < words, 0) & tl.load(by_row + word, word < words, 0)
        bits &= tl.load(by_column + word, word < words, 0)
        found = _count_bits(bits)
        hits = tl.sum(found)
        for done in range(0, hits, WARP):
            member = done + tl.arange(0, WARP)
            place, nth = _owner(tl.cumsum(found, 0) - found, tl.minimum(member, hits - 1))
            rows = (first + place) * WARP + _nth_bit(tl.gather(bits, place, 0), nth)
            members = read_box(boxes, table, widened(rows, MODE.wide), level, MODE)
            span_y, span_x = _reach(members, level, top, left, HEIGHT, WIDTH, MODE)
            first_y, down = bins_between(members.y, span_y, MODE.height)
            first_x, across = bins_between(members.x, span_x, MODE.width)
            owned = tl.where((member < hits) & (members.image == image), down * across, 0)
            starts, entries = tl.cumsum(owned, 0) - owned, tl.sum(owned)
            for start in range(0, entries, ENTRIES):
                entry = start + tl.arange(0, ENTRIES)
                mask = (channel < channels)[:, None] & (entry < entries)[None, :]
                owner, entry = _owner(starts, tl.minimum(entry, entries - 1))
                row, columns = widened(tl.gather(rows, owner, 0), MODE.wide), tl.gather(across, owner, 0)
                bin_y = tl.gather(first_y, owner, 0) + entry // columns
                bin_x = tl.gather(first_x, owner, 0) + entry % columns
                values = load_pooled(grad, grad_strides, row, channel, bin_y, bin_x, mask, MODE)
                winner = values
                if MODE.maximum:
                    winner = load_pooled(winners, winner_strides, row, channel, bin_y, bin_x, mask, MODE)
                box = read_box(boxes, table, row, level, MODE)
                reach = _reach(box, level, top, left, HEIGHT, WIDTH, MODE)
                sums = _add_entries(
                    sums, values.to(OPERAND), winner, box, level, reach, bin_y, bin_x, pixel_y, pixel_x, PRECISION, MODE
                )
    out = pick_map(maps, number)
    out += plane_offsets(level, image, channel, MODE)[:, None] + pixel_offsets(level, pixel_y, pixel_x, MODE)[None, :]
    tl.store(
        out,
        sums.to(out.dtype.element_ty),
        mask=(channel < channels)[:, None] & ((pixel_y < level.height) & (pixel_x < level.width))[None, :],
    )
