"""The formula. It resizes a square of pixels at a time, and keeps the largest value so far."""

import math
from collections.abc import Sequence

from ..arrays import Arrays, finite
from ..primitive import Tensor, accumulator
from .spec import MOST_SIDE, SHRINK, Options

SQUARE = 96  # pixels along a side, at most
NOWHERE = MOST_SIDE**2


def _stretched(xp: Arrays, x: Tensor, pixel: Tensor, pixels: Tensor) -> Tensor:
    """[K, cells, m, P] as [K, n, m, P], at the [K, n] places `pixel`."""
    np, (count, cells, *others) = xp.np, x.shape
    at = (2 * pixel + 1) * cells + pixels
    rest = at % (2 * pixels)
    back = xp.cast(rest > pixels, "int32")
    t = xp.cast(np.minimum(rest, 2 * pixels - rest), xp.dtype(x)) / xp.cast(2 * pixels, xp.dtype(x))
    nearest, firsts = at // (2 * pixels) - 1 + back, xp.arange(count, x)[:, None] * cells
    table, t = x.reshape((count * cells, *others)), t.reshape((-1, 1, 1))
    behind, near, ahead, far = (
        xp.take(table, (firsts + np.clip(nearest + step * (1 - 2 * back), 0, cells - 1)).reshape((-1,)))
        for step in (-1, 0, 1, 2)
    )
    lobes = -0.75 * t * (1 - t) * ((behind - near) * (1 - t) + (far - near) * t)
    midway = (near + ahead) * 0.5 + (0.09375 * (near - behind) + 0.09375 * (ahead - far))
    values = near + (lobes + (ahead - near) * (t * (0.75 + t * (1.5 - 1.25 * t))))
    return np.where(t == 0.5, midway, values).reshape((*pixel.shape, *others))


def _peaks(xp: Arrays, maps: Tensor, width: Tensor, height: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """Each of [K, w, h, P] maps' largest value, and its place in row order. `width` and `height` are [K, 1]."""
    np, (count, _, _, points) = xp.np, maps.shape
    across, down = ((x.max() + side - 1) // side for x in (width, height))
    steps = xp.cast(xp.arange(side, maps), "int32")[None]

    def square(number: Tensor, found: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        column = np.minimum(number % across * side + steps, width - 1)
        row = np.minimum(number // across * side + steps, height - 1)
        values = _stretched(xp, np.swapaxes(_stretched(xp, maps, column, width), 1, 2), row, height)
        values = values.reshape((count, side * side, points))
        places = ((row * width)[:, :, None] + column[:, None]).reshape((count, side * side, 1))
        top = np.amax(values, 1)
        place = np.amin(np.where(values == top[:, None], places, NOWHERE), 1)
        better = (top > found[0]) | ((top == found[0]) & (place < found[1]))
        return np.where(better, top, found[0]), np.where(better, place, found[1])

    start = xp.zeros((count, points), xp.dtype(maps), maps) - math.inf, xp.zeros((count, points), "int32", maps)
    return xp.repeat(across * down, square, start)


def locate_keypoints(xp: Arrays, options: Options, heatmaps: Tensor, boxes: Tensor) -> Sequence[Tensor]:
    np, (_, points, rows, columns) = xp.np, heatmaps.shape
    real, geometry = accumulator(xp.dtype(heatmaps)), accumulator(xp.dtype(heatmaps), xp.dtype(boxes))
    if any(isinstance(x, int) and not x for x in heatmaps.shape[:2]):
        return [xp.zeros((*heatmaps.shape[:2], *last), real, heatmaps) for last in ((2,), ())]
    side, boxes_at_once = SQUARE // 2, 1
    if all(isinstance(x, int) for x in (points, rows, columns)):
        side = min(max(math.isqrt(xp.entries // points), 8), SQUARE)
        boxes_at_once = max(xp.entries // (points * max(side, rows) * max(side, columns)), 1)

    def some_boxes(_: None, __: Tensor, maps: Tensor, boxes: Tensor) -> tuple[None, list[Tensor]]:
        boxes = xp.cast(boxes, accumulator(xp.dtype(boxes)))
        sides = np.clip(boxes[:, 2:] - boxes[:, :2], 1, None)
        good = (finite(boxes).all(1) & (sides <= MOST_SIDE).all(1))[:, None]
        pixels = xp.cast(np.ceil(np.where(good, sides, 1)), "int32")
        peaks, place = _peaks(xp, np.swapaxes(xp.cast(maps, real), 1, 3) * SHRINK, pixels[:, :1], pixels[:, 1:], side)
        pixel = xp.cast(np.stack([place % pixels[:, :1], place // pixels[:, :1]], 2), geometry)
        found = (pixel + 0.5) * (xp.cast(sides, geometry) / xp.cast(pixels, geometry))[:, None] + boxes[:, None, :2]
        good = good & finite(maps).all(3).all(2)
        return None, [
            np.where(good[..., None], xp.cast(found, real), math.nan),
            np.where(good, peaks / SHRINK, math.nan),
        ]

    return xp.scan(some_boxes, None, [heatmaps, boxes], boxes_at_once)[1]
