"""The loop for a CPU, which Numba compiles. Each thread writes a run of the result's rows, in order."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from ..boxes.cpu.caching import EntryPoint
from ..boxes.cpu.memory import (
    BOOL,
    FLOAT64,
    INT8,
    KINDS,
    clear,
    compiled,
    inlined,
    item_size,
    load,
    store,
    store_number,
)
from ..boxes.cpu.threads import on_threads
from .spec import Options, rounded_threshold

# Steps are in bytes.
ARRAY = np.dtype([("address", "i8"), ("kind", "i8"), ("sides", "i8", 3), ("steps", "i8", 3)])
BYTES_PER_TAP = 16  # that can be cleared in the time that one tap of RoIAlign takes


@inlined
def _position(pixel: int, low: float, high: float, cells: int) -> float:
    """In the mask, of a pixel's centre. Halved, no side's length overflows."""
    return (pixel * 0.5 + 0.25 - low * 0.5) / (high * 0.5 - low * 0.5) * cells - 0.5


@inlined
def _put(address: int, kind: int, value: float, threshold: float, in_float64: bool) -> None:
    if kind == BOOL:
        store_number(address, INT8, (value if in_float64 else np.float64(np.float32(value))) >= threshold)
    else:
        store(address, kind, value)


@compiled
def _fill(address: int, kind: int, count: int, value: float, threshold: float) -> None:
    """`value` is 0 or NaN."""
    if not value >= threshold if kind == BOOL else value == 0:
        clear(address, count * item_size(kind))
    else:
        for i in range(count):
            _put(address + i * item_size(kind), kind, value, threshold, True)


@EntryPoint
def paste(arrays: np.ndarray, boxes: np.ndarray, threshold: float, thread: int, threads: int) -> None:
    """`arrays` holds the masks and the contiguous result."""
    masks, out = arrays[0], arrays[1]
    height, width, rows, columns = out.sides[1], out.sides[2], masks.sides[1], masks.sides[2]
    kind, size, in_float64 = out.kind, item_size(out.kind), masks.kind == FLOAT64
    cells, weights = np.empty(width, np.uint32), np.empty(width)
    line = np.zeros(columns + 2)  # a row of the mask, between two zeros
    begin, end = len(boxes) * height * thread // threads, len(boxes) * height * (thread + 1) // threads
    for k in range(begin // height, (end + height - 1) // height):
        x1, y1, x2, y2 = boxes[k, 0], boxes[k, 1], boxes[k, 2], boxes[k, 3]
        good = math.isfinite(x1) and math.isfinite(y1) and math.isfinite(x2) and math.isfinite(y2)
        left = count = 0  # of the columns that read the mask
        for column in range(width if good and x2 > x1 and y2 > y1 else 0):
            at = _position(column, x1, x2, columns)
            if -1 < at < columns:
                cells[count], weights[count] = math.floor(at) + 1, at - math.floor(at)
                left, count = column - count, count + 1
        for row in range(
            begin if begin > k * height else k * height, end if end < (k + 1) * height else (k + 1) * height
        ):
            address, at = out.address + row * width * size, _position(row - k * height, y1, y2, rows)
            if not (count and -1 < at < rows):
                _fill(address, kind, width, 0.0 if good else math.nan, threshold)
                continue
            cell = math.floor(at)
            for j in range(
                np.int64(cells[0]) - (cells[0] > 0), np.int64(cells[count - 1]) + (cells[count - 1] < columns)
            ):
                source = masks.address + k * masks.steps[0] + cell * masks.steps[1] + j * masks.steps[2]
                upper = load(source, masks.kind) if cell >= 0 else 0.0
                lower = load(source + masks.steps[1], masks.kind) if cell + 1 < rows else 0.0
                line[j + 1] = upper * (1 - (at - cell)) + lower * (at - cell)
            _fill(address, kind, left, 0.0, threshold)
            for i in range(count):
                value = line[cells[i]] * (1 - weights[i]) + line[cells[i] + np.uint32(1)] * weights[i]
                _put(address + (left + i) * size, kind, value, threshold, in_float64)
            _fill(address + (left + count) * size, kind, width - left - count, 0.0, threshold)


def paste_masks(
    options: Options, cores: int, outputs: Sequence[np.ndarray], masks: np.ndarray, boxes: np.ndarray
) -> None:
    (out,) = outputs
    arrays = np.array([(x.ctypes.data, KINDS[x.dtype], x.shape, x.strides) for x in (masks, out)], ARRAY)
    loop = functools.partial(
        paste, arrays, np.array(boxes, float, order="C"), rounded_threshold(options, masks.dtype.name)
    )
    on_threads(loop, out.nbytes / BYTES_PER_TAP, cores)
