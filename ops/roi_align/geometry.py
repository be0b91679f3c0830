"""Device functions that read a box of a plane, choose its map, and place its samples there."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..blocks import exact, lanes_last, revealed
from ..boxes.axis import (
    Axis,
    Sample,
    as_index,
    finite,
    on_map,
    position,
    read_axis,
)


class Level(NamedTuple):
    """One map of a `pyramid`. As an argument, its integers are `launch.opaque` and its reals `launch.float_parts`."""

    height: tl.tensor
    width: tl.tensor
    stride_n: tl.tensor
    stride_c: tl.tensor
    stride_y: tl.tensor
    stride_x: tl.tensor
    scale: tl.tensor
    limit_y: tl.tensor
    limit_x: tl.tensor


class Strides(NamedTuple):
    """Of a pooled array."""

    box: tl.tensor
    channel: tl.tensor
    row: tl.tensor
    column: tl.tensor


class Table(NamedTuple):
    """The boxes and how to read them. Its integers are `launch.opaque`."""

    count: tl.tensor
    images: tl.tensor
    row_stride: tl.tensor
    column_stride: tl.tensor
    level_stride: tl.tensor
    pad_ratio: tl.tensor
    least_areas: tl.tuple


class Box(NamedTuple):
    good: tl.tensor
    live: tl.tensor  # good, and with samples
    image: tl.tensor
    y: Axis
    x: Axis
    centre_y: tl.tensor
    centre_x: tl.tensor
    cos: tl.tensor
    sin: tl.tensor


@triton.jit
def _decoded(level: Level, MODE: tl.constexpr) -> Level:
    return Level(
        revealed(level.height).to(tl.int32),
        revealed(level.width).to(tl.int32),
        as_index(level.stride_n, MODE),
        as_index(level.stride_c, MODE),
        as_index(level.stride_y, MODE),
        as_index(level.stride_x, MODE),
        exact(level.scale, MODE.real),
        exact(level.limit_y, MODE.real),
        exact(level.limit_x, MODE.real),
    )


@triton.jit
def pick_level(pyramid: tl.tuple, number: tl.tensor, MODE: tl.constexpr) -> Level:
    a = _decoded(pyramid[0], MODE)
    for other in tl.static_range(1, len(pyramid)):
        b, use = _decoded(pyramid[other], MODE), number == other
        a = Level(
            tl.where(use, b.height, a.height),
            tl.where(use, b.width, a.width),
            tl.where(use, b.stride_n, a.stride_n),
            tl.where(use, b.stride_c, a.stride_c),
            tl.where(use, b.stride_y, a.stride_y),
            tl.where(use, b.stride_x, a.stride_x),
            tl.where(use, b.scale, a.scale),
            tl.where(use, b.limit_y, a.limit_y),
            tl.where(use, b.limit_x, a.limit_x),
        )
    return a


@triton.jit
def pick_map(maps: tl.tuple, number: tl.tensor) -> tl.tensor:
    pointer = maps[0]
    for other in tl.static_range(1, len(maps)):
        pointer = tl.where(number == other, maps[other], pointer)
    return pointer


@triton.jit
def plane_offsets(level: Level, image: tl.tensor, channel: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    return image * level.stride_n * MODE.align + (channel if MODE.unit_axis == "c" else channel * level.stride_c)


@triton.jit
def pixel_offsets(level: Level, row: tl.tensor, column: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    return (row * level.stride_y + (column if MODE.unit_axis == "x" else column * level.stride_x)) * MODE.align


@triton.jit
def _column(boxes: tl.tensor, table: Table, row: tl.tensor, column: int, MODE: tl.constexpr) -> tl.tensor:
    place = row * as_index(table.row_stride, MODE) + column * as_index(table.column_stride, MODE)
    return tl.load(lanes_last(boxes, place, len(row.shape) == 2)).to(MODE.real)


@triton.jit
def level_number(
    boxes: tl.tensor, levels: tl.tensor, table: Table, row: tl.tensor, MODE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A box's level, whether that is a level at all, and whether the box has one (a negative area has none)."""
    number = tl.zeros_like(row).to(tl.int32)
    good, live = number == 0, number == 0
    if levels is not None:
        given = tl.load(lanes_last(levels, row * as_index(table.level_stride, MODE), len(row.shape) == 2)).to(tl.int64)
        good = (given >= 0) & (given < len(table.least_areas))
        number = tl.where(good, given, 0).to(tl.int32)
    elif len(table.least_areas) > 1:
        if MODE.geometry == "rotated":
            area = _column(boxes, table, row, 3, MODE) * _column(boxes, table, row, 4, MODE)
        else:
            width = _column(boxes, table, row, 3, MODE) - _column(boxes, table, row, 1, MODE)
            area = width * (_column(boxes, table, row, 4, MODE) - _column(boxes, table, row, 2, MODE))
        for other in tl.static_range(1, len(table.least_areas)):
            number += (area >= exact(table.least_areas[other], MODE.real)).to(tl.int32)
        live = ~(area < 0)
    return number, good, live


@triton.jit
def read_box(boxes: tl.tensor, table: Table, row: tl.tensor, level: Level, MODE: tl.constexpr) -> Box:
    """The box in `row` (a scalar or a block; it must exist) on the map `level`."""
    index = _column(boxes, table, row, 0, MODE)
    x1, y1 = _column(boxes, table, row, 1, MODE), _column(boxes, table, row, 2, MODE)
    x2, y2 = _column(boxes, table, row, 3, MODE), _column(boxes, table, row, 4, MODE)
    good = (index > -1) & (index < revealed(table.images).to(MODE.real))
    good = good & finite(x1) & finite(y1) & finite(x2) & finite(y2)
    height, width = level.height.to(MODE.real), level.width.to(MODE.real)
    if MODE.geometry == "rotated":
        angle = _column(boxes, table, row, 5, MODE)
        cos, sin = tl.cos(angle), tl.sin(-angle if MODE.clockwise else angle)
        centre_y = y1 * level.scale - (0.5 if MODE.aligned else 0.0)
        centre_x = x1 * level.scale - (0.5 if MODE.aligned else 0.0)
        to_y, to_x = 0.5 * height - centre_y, 0.5 * width - centre_x
        height = height + width + 4
        width = height
        near_y, near_x = to_x * sin + to_y * cos - 0.5 * height, to_x * cos - to_y * sin - 0.5 * width
        good = good & finite(near_y) & finite(near_x)
    else:
        near_y = tl.full((), -1, MODE.real)
        near_x, centre_y, centre_x, cos, sin = near_y, near_y, near_y, near_y, near_y
    pad_ratio = exact(table.pad_ratio, MODE.real)
    y = read_axis(y1, y2, level.scale, pad_ratio, level.limit_y, height, near_y, MODE.height, MODE)
    x = read_axis(x1, x2, level.scale, pad_ratio, level.limit_x, width, near_x, MODE.width, MODE)
    good = good & finite(y.start) & finite(y.step) & finite(x.start) & finite(x.step)
    image = tl.where(good, index, 0.0).to(tl.int32)
    return Box(good, good & (y.visits > 0) & (x.visits > 0), image, y, x, centre_y, centre_x, cos, sin)


@triton.jit
def placed_box(
    boxes: tl.tensor, levels: tl.tensor, table: Table, pyramid: tl.tuple, row: tl.tensor, MODE: tl.constexpr
) -> tuple[tl.tensor, Box, Level, tl.tensor, tl.tensor]:
    """The number of a row's level, its box there and that level; whether the row is good, and live."""
    number, good, live = level_number(boxes, levels, table, row, MODE)
    level = pick_level(pyramid, number, MODE)
    box = read_box(boxes, table, row, level, MODE)
    return number, box, level, good & box.good, good & live & box.live


@triton.jit
def or_nan(values: tl.tensor, good: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    """A bad box's result is NaN, and its derivatives by the coordinates are zero."""
    if MODE.by_x1 + MODE.by_y1 + MODE.by_x2 + MODE.by_y2 == 0:
        values = tl.where(good, values, float("nan"))
    return values


@triton.jit
def sample_y(box: Box, level: Level, bin_y: tl.tensor, visit: tl.tensor, MODE: tl.constexpr) -> Sample:
    at, along = position(box.y, bin_y, visit, MODE)
    return on_map(at, along, box.y, level.height, False, MODE)


@triton.jit
def sample_x(box: Box, level: Level, bin_x: tl.tensor, visit: tl.tensor, MODE: tl.constexpr) -> Sample:
    at, along = position(box.x, bin_x, visit, MODE)
    return on_map(at, along, box.x, level.width, True, MODE)


@triton.jit
def sample(
    box: Box, level: Level, bin_y: tl.tensor, bin_x: tl.tensor, visit_y: int, visit_x: int, MODE: tl.constexpr
) -> tuple[Sample, Sample]:
    """Both axes of a sample, in any geometry."""
    at_y, along_y = position(box.y, bin_y, visit_y, MODE)
    at_x, along_x = position(box.x, bin_x, visit_x, MODE)
    if MODE.geometry == "rotated":
        at_y, at_x = at_y * box.cos - at_x * box.sin + box.centre_y, at_y * box.sin + at_x * box.cos + box.centre_x
    y = on_map(at_y, along_y, box.y, level.height, False, MODE)
    return y, on_map(at_x, along_x, box.x, level.width, True, MODE)
