"""Read the boxes of a plane and choose their maps, for the loops."""

import math

import numpy as np

from ...boxes.cpu.axis import (
    ROTATED,
    Record,
    X,
    Y,
    read_axis,
    set_reach,
)
from ...boxes.cpu.memory import as_type_of, compiled

BOX = np.dtype([("good", "i8"), ("live", "i8"), ("image", "i8"), ("level", "i8")])


@compiled
def read_boxes(
    mode: Record, pyramid: np.ndarray, maps: np.ndarray, rows: np.ndarray, levels: np.ndarray, axes: np.ndarray
) -> np.ndarray:
    """Fills `axes` [K, 2], and returns a BOX for each row. `levels` is empty where the areas decide."""
    boxes = np.zeros(len(rows), BOX)
    for k in range(len(rows)):
        box, y, x = boxes[k], axes[k, Y], axes[k, X]
        x1, y1, x2, y2 = rows[k, 1], rows[k, 2], rows[k, 3], rows[k, 4]
        good, live = -1 < rows[k, 0] < maps[0].images, True
        for column in range(rows.shape[1]):
            good &= math.isfinite(rows[k, column])
        if len(levels):
            good &= 0 <= levels[k] < len(pyramid)
            box.level = levels[k] if good else 0
        elif len(pyramid) > 1:
            area = x2 * y2 if mode.geometry == ROTATED else (x2 - x1) * (y2 - y1)
            live = not area < 0
            for level in range(1, len(pyramid)):
                box.level += area >= as_type_of(area, pyramid[level].least_area)
        if not good:
            continue
        y.size, x.size = maps[box.level].height, maps[box.level].width
        y.scale = x.scale = pyramid[box.level].scale
        y.near = x.near = -1
        half, tall, broad = as_type_of(x1, 0.5), as_type_of(x1, y.size), as_type_of(x1, x.size)
        if mode.geometry == ROTATED:
            y.turn, x.turn = np.cos(rows[k, 5]), np.sin(-rows[k, 5] if mode.clockwise else rows[k, 5])
            offset = as_type_of(x1, 0.5 * mode.aligned)
            y.centre, x.centre = y1 * y.scale - offset, x1 * x.scale - offset
            to_y, to_x = half * tall - y.centre, half * broad - x.centre
            tall = broad = tall + broad + as_type_of(x1, 4)
            y.near, x.near = to_x * x.turn + to_y * y.turn - half * tall, to_x * y.turn - to_y * x.turn - half * tall
        limit = pyramid[box.level].limit
        if not (read_axis(mode, y, Y, y1, y2, limit[Y], tall) and read_axis(mode, x, X, x1, x2, limit[X], broad)):
            continue
        box.good, box.live, box.image = True, live and y.visits > 0 and x.visits > 0, int(rows[k, 0])
        down, across = 0.5 * y.step * mode.bins[Y], 0.5 * x.step * mode.bins[X]
        if mode.geometry == ROTATED:
            set_reach(y, y.centre, abs(down * y.turn) + abs(across * x.turn))
            set_reach(x, x.centre, abs(down * x.turn) + abs(across * y.turn))
        else:
            set_reach(y, y.start + down, down)
            set_reach(x, x.start + across, across)
    return boxes
