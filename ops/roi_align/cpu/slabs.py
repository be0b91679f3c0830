"""The compiled entry points. They split a call into *slabs*: up to LANES channels of one image of one map.

Where its boxes have many taps, a slab is first *staged*: copied to channels-last, so that it stays in the cache and
each tap is one vector multiply-add. Otherwise the boxes work on the map where it lies. In backward one thread owns a
slab and takes its boxes in order, so there are no atomics, and no result depends on the number of threads.
"""

import math
from typing import NamedTuple

import numpy as np

from ...boxes.cpu.axis import ENTRY, Record, X, Y, list_entries
from ...boxes.cpu.caching import EntryPoint
from ...boxes.cpu.memory import (
    BFLOAT16,
    FLOAT32,
    FLOAT64,
    LANES,
    SQUARE,
    as_type_of,
    clear,
    compiled,
    greater,
    item_size,
    lesser,
    load,
    move_square,
    store,
    store_number,
    zero_vector,
)
from ...boxes.cpu.threads import MOST_STAGED
from .geometry import read_boxes
from .pooling import View, Work, at, pool_samples, pool_separable, scatter_samples, scatter_separable

MOST_BINS = 2**12  # of a box that is staged
PIXELS_PER_TAP = 6  # that can be staged in the time that a tap takes on one channel
LEAST_LANES = 8  # channels, below which a vector is mostly waste
LONG = 48  # samples along a bin's side, from which it is summed in float64
ARRAY = np.dtype(
    [(name, "i8") for name in ("address", "kind", "size", "images", "channels", "height", "width")]
    + [(name, "i8") for name in ("image", "channel", "row", "column")]  # steps in bytes
)
# The boxes of one image of one map: their places in the order, the pixels that they reach, and about how many taps.
GROUP = np.dtype([(name, "i8") for name in ("start", "end", "top", "bottom", "left", "right")] + [("taps", "f8")])


class Region(NamedTuple):
    top: int
    left: int
    height: int
    width: int


class Scene(NamedTuple):
    boxes: np.ndarray
    order: np.ndarray
    groups: np.ndarray
    taps: float


@compiled
def _taps(mode: Record, y: Record, x: Record) -> float:
    """About how many a box has."""
    taps = 1.0 * mode.bins[Y] * mode.bins[X]
    for axis in (y, x):
        every = lesser(axis.visits, 2 * axis.size) * mode.taps
        taps *= lesser(every, abs(axis.step) + mode.taps) if mode.separable else 2.0 * every
    return taps


@EntryPoint
def survey(
    modes: np.ndarray, pyramid: np.ndarray, maps: np.ndarray, rows: np.ndarray, levels: np.ndarray, axes: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """The fields of a `Scene`. This also fills `axes`."""
    mode, images = modes[0], maps[0].images
    boxes = read_boxes(mode, pyramid, maps, rows, levels, axes)
    groups, order = np.zeros(len(maps) * images, GROUP), np.empty(len(boxes), np.int64)
    for k in range(len(boxes)):
        if boxes[k].live:
            group, y, x = groups[boxes[k].level * images + boxes[k].image], axes[k, Y], axes[k, X]
            group.top, group.left = (
                (lesser(group.top, y.first), lesser(group.left, x.first)) if group.end else (y.first, x.first)
            )
            group.bottom, group.right = greater(group.bottom, y.last + 1), greater(group.right, x.last + 1)
            group.taps += _taps(mode, y, x)
            group.end += 1
    passed, taps = 0, 0.0
    for group in groups:
        group.start, group.end, passed, taps = passed, passed, passed + group.end, taps + group.taps
    for k in range(len(boxes)):
        if boxes[k].live:
            group = groups[boxes[k].level * images + boxes[k].image]
            order[group.end] = k
            group.end += 1
    return boxes, order, groups, taps


@compiled
def _view(array: Record, image: int, channel: int) -> View:
    address = array.address + image * array.image + channel * array.channel
    return View(address, array.channel, array.row, array.column, array.kind)


@compiled
def _work(mode: Record, model: np.ndarray) -> Work:
    y_ends, x_ends = np.zeros(mode.bins[Y] + 1, np.uint64), np.zeros(mode.bins[X] + 1, np.uint64)
    values, best = np.zeros(LANES, model.dtype), np.zeros(LANES, model.dtype)
    return Work(y_ends, x_ends, values, best, np.zeros(LANES, np.int32), FLOAT32 if model.itemsize == 4 else FLOAT64)


@compiled
def _reach(group: Record) -> Region:
    return Region(group.top, group.left, group.bottom - group.top, group.right - group.left)


@compiled
def _pays(mode: Record, region: Region, taps: float, count: int, size: int) -> bool:
    """Whether to stage a region."""
    area = region.height * region.width
    fits = area * LANES * size <= MOST_STAGED and mode.bins[Y] * mode.bins[X] <= MOST_BINS
    return fits and count >= LEAST_LANES and area < taps * PIXELS_PER_TAP


@compiled
def _stage(room: np.ndarray, region: Region, width: int, work: Work, zeroed: bool) -> tuple[np.ndarray, View]:
    """Room for `width` channels of a region's pixels, which the view addresses by their place in the map."""
    size = work.values.itemsize
    column, row = width * size, region.width * width * size
    if len(room) < region.height * row + 64:
        room = np.empty(region.height * row + 64, np.uint8)
    start = (as_type_of(size, room.ctypes.data) + 63) // 64 * 64
    clear(start, region.height * row * zeroed)
    return room, View(start - region.top * row - region.left * column, size, row, column, work.kind)


@compiled
def _has_squares(view: View) -> bool:
    size = item_size(view.kind)
    return view.kind <= BFLOAT16 and size < 8 and (view.channel == size or view.column == size)


@compiled
def _move(to: View, source: View, region: Region, count: int) -> None:
    """Copy `count` channels of a region from one layout and type to another."""
    top, left, height, width = region
    if to.row == width * to.column and source.row == width * source.column:
        height, width = 1, height * width
    # A square's rows run along whichever lie side by side, the channels or the pixels.
    to_step = to.column if to.channel == item_size(to.kind) else to.channel
    step = source.column if source.channel == item_size(source.kind) else source.channel
    turn = (to.channel == item_size(to.kind)) != (source.channel == item_size(source.kind))
    squares = _has_squares(to) and _has_squares(source) and lesser(count, width) >= SQUARE
    for row in range(top, top + height):
        if squares:
            for j in range(0, width, SQUARE):
                for i in range(0, count, SQUARE):
                    channel, column = lesser(i, count - SQUARE), left + lesser(j, width - SQUARE)  # the last overlap
                    there, here = at(to, channel, row, column), at(source, channel, row, column)
                    move_square(there, to_step, to.kind, here, step, source.kind, turn)
        else:
            for channel in range(count):
                for column in range(left, left + width):
                    store(at(to, channel, row, column), to.kind, load(at(source, channel, row, column), source.kind))


@compiled
def _fill_unsampled(mode: Record, boxes: np.ndarray, out: Record, winners: Record, writes_winners: bool) -> None:
    for k in range(len(boxes)):
        value = 0.0 if boxes[k].good or mode.derivative else math.nan
        for channel in range(0 if boxes[k].live else out.channels):
            for flat in range(out.height * out.width):
                bin_y, bin_x = divmod(flat, out.width)
                store(at(_view(out, k, channel), 0, bin_y, bin_x), out.kind, value)
                if writes_winners:
                    store_number(at(_view(winners, k, channel), 0, bin_y, bin_x), winners.kind, 0)


@EntryPoint
def forward(
    modes: np.ndarray,
    maps: np.ndarray,
    pooled: np.ndarray,
    given: bool,
    axes: np.ndarray,
    boxes: np.ndarray,
    order: np.ndarray,
    groups: np.ndarray,
    model: np.ndarray,
    sampled: bool | None,
    thread: int,
    threads: int,
) -> None:
    """`pooled` holds the output and the winners, and `model` has the summing type. Threads take turns.

    `sampled` is None for a separable mode. Numba then leaves the other loops out, and compiles in half the time.
    """
    mode, out, work, vector = modes[0], pooled[0], _work(modes[0], model), zero_vector(model)
    ys, xs, room, turn = np.empty(256, ENTRY), np.empty(256, ENTRY), np.empty(0, np.uint8), 0
    bins, crop_room = Region(0, 0, out.height, out.width), np.empty(0, np.uint8)
    if thread == 0:
        _fill_unsampled(mode, boxes, out, pooled[1], mode.maximum and not given)
    for number in range(len(groups)):
        group = groups[number]
        for first in range(0, out.channels if group.end > group.start else 0, LANES):
            count = lesser(LANES, out.channels - first)
            direct = staged = _view(maps[number // maps[0].images], number % maps[0].images, first)
            together = _pays(mode, _reach(group), group.taps, count, model.itemsize)
            turn += together
            if together:
                if turn % threads != thread:
                    continue
                room, staged = _stage(room, _reach(group), LANES, work, count < LANES)
                _move(staged, direct, _reach(group), count)
            for k in order[group.start : group.end]:
                turn += not together
                if turn % threads != thread:
                    continue
                y, x, crop, winners = axes[k, Y], axes[k, X], _view(out, k, first), _view(pooled[1], k, first)
                own = Region(y.first, x.first, y.last + 1 - y.first, x.last + 1 - x.first)
                in_lanes = together or _pays(mode, own, _taps(mode, y, x), count, model.itemsize)
                in_lanes &= mode.maximum != 0 or greater(y.visits, x.visits) < LONG
                if in_lanes and not together:  # the boxes are few and far apart
                    room, staged = _stage(room, own, LANES, work, count < LANES)
                    _move(staged, direct, own, count)
                source = staged if in_lanes else direct
                if sampled is None:
                    ys = list_entries(mode, y, Y, source.row, ys, work.y_ends)
                    xs = list_entries(mode, x, X, source.column, xs, work.x_ends)
                if in_lanes:
                    crop_room, staged_crop = _stage(crop_room, bins, LANES, work, False)
                    if sampled is None:
                        pool_separable(mode, ys, xs, work, source, staged_crop, count, vector)
                    else:
                        pool_samples(mode, y, x, work, source, staged_crop, winners, given, count, vector)
                    _move(crop, staged_crop, bins, count)
                elif sampled is None:
                    pool_separable(mode, ys, xs, work, source, crop, count, 0.0)
                else:
                    pool_samples(mode, y, x, work, source, crop, winners, given, count, 0.0)


@compiled
def _clear_slab(array: Record, view: View, count: int) -> None:
    """A gradient is dense, with either its pixels or its channels together."""
    pixels = array.height * array.width
    if count == array.channels or array.channel != array.size or pixels == 1:
        clear(view.address, count * pixels * array.size)
    else:
        for pixel in range(pixels):
            clear(view.address + pixel * array.channels * array.size, count * array.size)


@EntryPoint
def backward(
    modes: np.ndarray,
    maps: np.ndarray,
    pooled: np.ndarray,
    axes: np.ndarray,
    order: np.ndarray,
    groups: np.ndarray,
    model: np.ndarray,
    sampled: bool | None,
    thread: int,
    threads: int,
) -> None:
    """Fills `maps`. `pooled` holds the gradient and the winners."""
    mode, work, vector = modes[0], _work(modes[0], model), zero_vector(model)
    ys, xs, room, turn = np.empty(256, ENTRY), np.empty(256, ENTRY), np.empty(0, np.uint8), 0
    bins, crop_room = Region(0, 0, pooled[0].height, pooled[0].width), np.empty(0, np.uint8)
    for number in range(len(groups)):
        group, array = groups[number], maps[number // maps[0].images]
        region = _reach(group)
        rounds = array.kind != work.kind and group.end > group.start  # then the sums need room of their own
        width = (
            lesser(greater(MOST_STAGED // (region.height * region.width * model.itemsize), 1), LANES)
            if rounds
            else LANES
        )
        for first in range(0, array.channels, width):
            turn += 1
            if turn % threads != thread:
                continue
            count = lesser(width, array.channels - first)
            direct = target = _view(array, number % array.images, first)
            _clear_slab(array, direct, count)
            stages = _pays(mode, region, group.taps / 2, count, model.itemsize)  # it is zeroed too
            if stages or rounds:
                room, target = _stage(room, region, LANES if stages else count, work, True)
            for k in order[group.start : group.end]:
                y, x, grad, winners = axes[k, Y], axes[k, X], _view(pooled[0], k, first), _view(pooled[1], k, first)
                if stages:
                    crop_room, staged_grad = _stage(crop_room, bins, LANES, work, count < LANES)
                    _move(staged_grad, grad, bins, count)
                    grad = staged_grad
                if sampled is None:
                    ys = list_entries(mode, y, Y, target.row, ys, work.y_ends)
                    xs = list_entries(mode, x, X, target.column, xs, work.x_ends)
                    if stages:
                        scatter_separable(mode, ys, xs, work, target, grad, count, vector)
                    else:
                        scatter_separable(mode, ys, xs, work, target, grad, count, 0.0)
                elif stages:
                    scatter_samples(mode, y, x, work, target, grad, winners, count, vector)
                else:
                    scatter_samples(mode, y, x, work, target, grad, winners, count, 0.0)
            if stages or rounds:
                _move(direct, target, region, count)
