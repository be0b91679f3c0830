"""The loop for a CPU, which Numba compiles. Each thread takes every so-manyth heatmap.

The pixel at the highest cell is a floor for the peak. Only spans whose bound reaches the floor are resized.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..boxes.cpu.caching import EntryPoint
from ..boxes.cpu.memory import KINDS, compiled, greater, inlined, lesser, load
from ..boxes.cpu.threads import on_threads
from .spec import OVERSHOOT_1D, OVERSHOOT_2D, SHRINK, Options, sides_of

# Steps are in bytes.
ARRAY = np.dtype([("address", "i8"), ("kind", "i8"), ("sides", "i8", 4), ("steps", "i8", 4)])
TAPS_PER_CELL = 16  # of RoIAlign, which take as long


@inlined
def _first_pixel(span: int, cells: int, pixels: int) -> int:
    """In this span or a later one. Past the last, that is the number of pixels."""
    return lesser(greater((2 * span - 1) * pixels + cells - 1, 0) // (2 * cells), pixels)


@inlined
def _blend(a: float, b: float, c: float, d: float, rest: int, pixels: int) -> float:
    """At `rest` / (2 · pixels) of the way from `b` to `c`."""
    if rest == pixels:
        return (b + c) * 0.5 + (0.09375 * (b - a) + 0.09375 * (c - d))
    if rest > pixels:
        a, b, c, d, rest = d, c, b, a, 2 * pixels - rest
    t = rest / (2 * pixels)
    return b + (-0.75 * t * (1 - t) * ((a - b) * (1 - t) + (d - b) * t) + (c - b) * (t * (0.75 + t * (1.5 - 1.25 * t))))


@compiled
def _fill_line(line: np.ndarray, grid: np.ndarray, row: int, height: int, first: int, last: int) -> None:
    """What a row of pixels reads in the spans from `first` to `last`."""
    at = (2 * row + 1) * (len(grid) - 4) + height
    i, rest = at // (2 * height), at % (2 * height)
    for j in range(first, last + 4):
        line[j] = _blend(grid[i, j], grid[i + 1, j], grid[i + 2, j], grid[i + 3, j], rest, height)


@inlined
def _pixel(line: np.ndarray, span: int, column: int, width: int) -> float:
    rest = (2 * column + 1) * (len(line) - 4) + width - 2 * width * span
    return _blend(line[span], line[span + 1], line[span + 2], line[span + 3], rest, width)


@compiled
def _read(grid: np.ndarray, ranges: np.ndarray, address: int, maps: Any) -> int:
    """Copy a heatmap with its ends repeated twice, so that span s reads s to s + 3. `ranges` gets each row's.

    Returns the highest cell's place, or −1 if one is not finite.
    """
    rows, columns, highest, place, poison = maps.sides[2], maps.sides[3], -math.inf, 0, 0.0
    for i in range(rows + 4):
        row, least, most = lesser(greater(i - 2, 0), rows - 1), math.inf, -math.inf
        for j in range(columns):
            grid[i, j + 2] = value = load(address + row * maps.steps[2] + j * maps.steps[3], maps.kind) * SHRINK
            least, most, poison = lesser(least, value), greater(most, value), poison + value * 0
            if value > highest:
                highest, place = value, row * columns + j
        grid[i, 0] = grid[i, 1] = grid[i, 2]
        grid[i, columns + 3] = grid[i, columns + 2] = grid[i, columns + 1]
        ranges[i, 0], ranges[i, 1] = least, most
    return place if poison == 0 else -1


@inlined
def _may_win(table: np.ndarray, rows: int, first: int, columns: int, floor: float, best: float) -> bool:
    """Whether a pixel may, given 4 rows of the `table` from `rows`, and so many `columns` from `first`."""
    least, most = math.inf, -math.inf
    for i in range(rows, rows + 4):
        for j in range(first, first + columns):
            least, most = lesser(least, table[i, j]), greater(most, table[i, j])
    bound = most + OVERSHOOT_2D * (most - least)
    return bound >= floor and bound > best


@compiled
def _peak(
    grid: np.ndarray, ranges: np.ndarray, line: np.ndarray, cell: int, height: int, width: int
) -> tuple[float, int, int]:
    """Its value, row and column."""
    rows, columns = len(grid) - 4, len(line) - 4
    y, x = (2 * (cell // columns) + 1) * height // (2 * rows), (2 * (cell % columns) + 1) * width // (2 * columns)
    span = ((2 * x + 1) * columns + width) // (2 * width)
    _fill_line(line, grid, y, height, span, span)
    floor, best = _pixel(line, span, x, width), -math.inf
    for i in range(rows + 1):
        if not _may_win(ranges, i, 0, 2, floor, best):
            continue
        first, last = 0, columns
        while first <= last and not _may_win(grid, i, first, 4, floor, best):
            first += 1
        if first > last:
            continue
        while not _may_win(grid, i, last, 4, floor, best):
            last -= 1
        for row in range(_first_pixel(i, rows, height), _first_pixel(i + 1, rows, height)):
            _fill_line(line, grid, row, height, first, last)
            for j in range(first, last + 1):
                inner = greater(line[j + 1], line[j + 2])
                bound = inner + OVERSHOOT_1D * greater(inner - lesser(line[j], line[j + 3]), 0.0)
                if bound >= floor and bound > best:
                    for column in range(_first_pixel(j, columns, width), _first_pixel(j + 1, columns, width)):
                        value = _pixel(line, j, column, width)
                        if value > best:
                            best, y, x = value, row, column
    return best if best > -math.inf else floor, y, x


@EntryPoint
def search(arrays: np.ndarray, sides: np.ndarray, found: np.ndarray, thread: int, threads: int) -> None:
    """`found` gets each point's x and y within its box, and its peak. That of a bad box or heatmap is left alone."""
    maps = arrays[0]
    rows, columns = maps.sides[2] + 4, maps.sides[3] + 4
    grid, ranges, line = np.empty((rows, columns)), np.empty((rows, 2)), np.empty(columns)
    for number in range(thread, len(found), threads):
        k, point = number // maps.sides[1], number % maps.sides[1]
        cell = _read(grid, ranges, maps.address + k * maps.steps[0] + point * maps.steps[1], maps)
        if cell >= 0 and sides[k, 0] >= 1:
            width, height = math.ceil(sides[k, 0]), math.ceil(sides[k, 1])
            peak, row, column = _peak(grid, ranges, line, cell, height, width)
            found[number, 0] = (column + 0.5) * (sides[k, 0] / width)
            found[number, 1] = (row + 0.5) * (sides[k, 1] / height)
            found[number, 2] = peak / SHRINK


def locate_keypoints(
    options: Options, cores: int, outputs: Sequence[np.ndarray], heatmaps: np.ndarray, boxes: np.ndarray
) -> None:
    points, peaks = outputs
    arrays = np.array([(heatmaps.ctypes.data, KINDS[heatmaps.dtype], heatmaps.shape, heatmaps.strides)], ARRAY)
    found = np.full((*peaks.shape, 3), math.nan)
    loop = functools.partial(search, arrays, np.array(sides_of(boxes), float, order="C"), found.reshape(-1, 3))
    on_threads(loop, heatmaps.size * TAPS_PER_CELL, cores)
    with np.errstate(all="ignore"):
        points[...], peaks[...] = found[..., :2] + boxes[:, None, :2].astype(float), found[..., 2]
