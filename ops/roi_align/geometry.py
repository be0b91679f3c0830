"""Device functions: where a box's samples lie and what they weigh. The formula and the CPU's loops do the same.

Kernels that use these are launched without fused multiply-add, so that every kernel, and the CPU, puts a sample
on the same side of each discontinuity (the map's edge, a sample count).
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..blocks import clamped, divide, exact, lanes_last, revealed
from . import sampling
from .spec import Geometry

SPARE_SAMPLES = tl.constexpr(sampling.SPARE_SAMPLES)


class Mode(NamedTuple):
    """What is compiled in: the options, the types and the maps' layout."""

    geometry: Geometry
    height: int
    width: int
    ratio: int
    aligned: bool
    clockwise: bool
    maximum: bool
    long_sums: bool  # a bin's mean may have so many samples that its sum needs care
    taps: int  # per axis
    y_taps: tuple[tuple[float, ...], ...]
    x_taps: tuple[tuple[float, ...], ...]
    by_x1: int  # how often the result is differentiated by each coordinate
    by_y1: int
    by_x2: int
    by_y2: int
    real: tl.dtype  # the type of positions
    total: tl.dtype  # the type of sums
    wide: bool
    unit_axis: str  # the axis, "c" or "x", with stride 1 in every map; else ""
    align: int  # what the image, row and column strides are counted in
    pooled_channels_last: bool  # of the gradient, or of given winners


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


class Axis(NamedTuple):
    """As `array_geometry.Axis`."""

    start: tl.tensor
    step: tl.tensor
    samples: tl.tensor
    visits: tl.tensor
    near: tl.tensor
    stretch: tl.tensor
    scale: tl.tensor
    pad_ratio: tl.tensor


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


class Sample(NamedTuple):
    """One axis of a sample: its position clamped to the map, and the factor on its taps (0 outside the map)."""

    at: tl.tensor
    gain: tl.tensor


@triton.jit
def as_index(code: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    return revealed(code) if MODE.wide else revealed(code).to(tl.int32)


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
def read_axis(
    low: tl.tensor,
    high: tl.tensor,
    scale: tl.tensor,
    pad_ratio: tl.tensor,
    limit: tl.tensor,
    extent: tl.tensor,
    near: tl.tensor,
    BINS: tl.constexpr,
    MODE: tl.constexpr,
) -> Axis:
    zero = tl.zeros_like(low)
    stretch = zero
    if MODE.geometry == "caffe":
        pad = (high - low + 1) * pad_ratio
        start = tl.maximum((low - pad) * scale, 0.0)
        size = tl.maximum(tl.minimum((high + pad) * scale, limit) - start + 1, 1.0)
    elif MODE.geometry == "rotated":
        size = high * scale if MODE.aligned else tl.maximum(high * scale, 1.0)
        start = -0.5 * size
    else:
        pad = tl.where(pad_ratio == 0, 0.0, (high - low) * pad_ratio)
        start = (low - pad) * scale - (0.5 if MODE.aligned else 0.0)
        size = (high + pad) * scale - (0.5 if MODE.aligned else 0.0) - start
        stretch += (1 + 2 * pad_ratio) * scale
        if not MODE.aligned:
            stretch = tl.where(size >= 1, stretch, 0.0)
            size = tl.where(size < 1, 1.0, size)
    step = divide(size, zero + BINS)
    if MODE.ratio > 0:
        samples = zero + MODE.ratio
        count = samples
    else:
        samples = tl.where(finite(step), tl.maximum(tl.ceil(step), 0.0), 0.0)
        count = tl.minimum(samples, extent + SPARE_SAMPLES)
    return Axis(start, step, samples, count.to(tl.int32), zero + near, stretch, scale, pad_ratio)


@triton.jit
def finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < float("inf")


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
def _per_sample(x: tl.tensor, axis: Axis, MODE: tl.constexpr) -> tl.tensor:
    """x / samples."""
    if MODE.ratio == 1 or MODE.ratio == 2 or MODE.ratio == 4:
        x = x * (1.0 / MODE.ratio)
    else:
        x = divide(x, tl.zeros_like(x) + axis.samples)
    return x


@triton.jit
def position(axis: Axis, bin_index: tl.tensor, visit: tl.tensor, MODE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The position of a bin's `visit`-th visited sample, and how many bins along the box it lies."""
    bin_index = bin_index.to(MODE.real)
    sample = tl.zeros_like(bin_index) + visit + 0.5
    bin_start = axis.start + bin_index * axis.step
    if MODE.ratio == 0:
        # Of a bin far larger than the map, only a window of samples is visited. It starts outside the map.
        first = tl.floor((axis.near - bin_start) * (axis.samples / axis.step)) - 2
        sample += tl.where(axis.samples > axis.visits, clamped(first, 0.0, axis.samples - axis.visits), 0.0)
    along = bin_index + _per_sample(sample, axis, MODE)
    if MODE.geometry == "caffe":
        at = axis.start + along * axis.step
    else:
        at = bin_start + _per_sample(sample * axis.step, axis, MODE)
    return at, along


@triton.jit
def on_map(at: tl.tensor, along: tl.tensor, axis: Axis, size: tl.tensor, X: tl.constexpr, MODE: tl.constexpr) -> Sample:
    BY_LOW: tl.constexpr = MODE.by_x1 if X else MODE.by_y1
    BY_HIGH: tl.constexpr = MODE.by_x2 if X else MODE.by_y2
    last = (size - 1).to(MODE.real)
    if BY_LOW + BY_HIGH > 0:
        counts = (at >= 0) & (at <= last)
    elif MODE.geometry == "caffe":
        counts = at < (last if MODE.taps == 2 else float("inf"))
    else:
        counts = (at >= -1) & (at <= last + 1)
    gain = tl.zeros_like(at).to(MODE.real) + 1
    if not MODE.maximum:
        gain = _per_sample(gain, axis, MODE)
    with_high = along / (MODE.width if X else MODE.height) * axis.stretch - axis.pad_ratio * axis.scale
    for _ in tl.static_range(BY_LOW):
        gain *= axis.scale - with_high
    for _ in tl.static_range(BY_HIGH):
        gain *= with_high
    return Sample(tl.where(counts, clamped(at, 0.0, last), 0.0), tl.where(counts, gain, 0.0))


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


@triton.jit
def tap(
    s: Sample, size: tl.tensor, TAP: tl.constexpr, X: tl.constexpr, MODE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """One of the pixels around a sample, and its weight."""
    base = tl.floor(s.at)
    fraction = s.at - base
    weight = tl.zeros_like(fraction) + (MODE.x_taps[TAP][0] if X else MODE.y_taps[TAP][0])
    for term in tl.static_range(1, len(MODE.x_taps[TAP]) if X else len(MODE.y_taps[TAP])):
        weight = weight * fraction + (MODE.x_taps[TAP][term] if X else MODE.y_taps[TAP][term])
    pixel = clamped(base.to(tl.int32) + (TAP + 1 - MODE.taps // 2), 0, size - 1)
    return pixel, (weight * s.gain).to(MODE.total)


@triton.jit
def weights_on(pixels: tl.tensor, s: Sample, size: tl.tensor, X: tl.constexpr, MODE: tl.constexpr) -> tl.tensor:
    """[pixels, samples]: what each of a block of samples takes from each of a block of pixels."""
    if MODE.taps == 2 and len(MODE.x_taps[0] if X else MODE.y_taps[0]) == 2:
        hat = tl.maximum(1 - tl.abs(s.at[None, :] - pixels.to(MODE.real)[:, None]), 0.0)
        weights = (hat * s.gain[None, :]).to(MODE.total)
    else:
        weights = tl.zeros((pixels.shape[0], s.at.shape[0]), MODE.total)
        for number in tl.static_range(len(MODE.y_taps)):
            pixel, weight = tap(s, size, number, X, MODE)
            weights += tl.where(pixels[:, None] == pixel[None, :], weight[None, :], 0.0)
    return weights


@triton.jit
def sample_range(axis: Axis, first: tl.tensor, last: tl.tensor, MODE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The lowest and highest position among the samples of bins `first` to `last`."""
    inset = _per_sample(0.5 * axis.step, axis, MODE)
    a, b = axis.start + first * axis.step + inset, axis.start + (last + 1) * axis.step - inset
    slack = 1e-6 * (tl.abs(axis.start) + tl.abs(b)) + 1e-5  # these are rounded otherwise than the samples are
    return tl.minimum(a, b) - slack, tl.maximum(a, b) + slack


@triton.jit
def pixel_range(low: tl.tensor, high: tl.tensor, size: tl.tensor, MODE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first and last pixel that samples between two positions can touch; first > last if there are none."""
    edge = (size - 1).to(MODE.real)
    first = tl.maximum(clamped(low, 0.0, edge).to(tl.int32) + (1 - MODE.taps // 2), 0)
    last = tl.minimum(clamped(high, 0.0, edge).to(tl.int32) + MODE.taps // 2, size - 1)
    if MODE.geometry != "caffe":
        last = tl.where((high < -1) | (low > edge + 1), -1, last)
    return first, last
