"""The formula. It stretches each mask across, and then down. Both steps gather whole rows of a table."""

import math
from collections.abc import Sequence

from ..arrays import Arrays, finite
from ..primitive import Tensor, accumulator
from .spec import Options, rounded_threshold

Taps = tuple[Tensor, Tensor, Tensor]  # for each pixel: the table's two rows, and the second one's weight


def _taps(xp: Arrays, low: Tensor, high: Tensor, pixels: int, cells: int, real: str) -> Taps:
    """Along one axis, for all boxes end to end. The table has a row of zeros, and then each mask's `cells` rows."""
    np, low, high = xp.np, low[:, None] * 0.5, high[:, None] * 0.5  # halved, no side's length overflows
    centres = xp.cast(xp.arange(pixels, low), xp.dtype(low))[None] * 0.5 + 0.25
    at = (centres - low) / np.where(high > low, high - low, 1) * cells - 0.5
    inside = (high > low) & (at > -1) & (at < cells)
    at = np.where(inside, at, 0)
    cell, firsts = xp.cast(np.floor(at), "int64"), xp.arange(low.shape[0], low)[:, None] * cells + 1
    rows = [np.where(inside & (x >= 0) & (x < cells), firsts + x, 0).reshape((-1,)) for x in (cell, cell + 1)]
    return rows[0], rows[1], xp.cast(at - np.floor(at), real).reshape((-1, 1))


def _table(xp: Arrays, x: Tensor) -> Tensor:
    """From [K, n, cells], with the cells as rows."""
    rows = xp.np.swapaxes(x, 1, 2).reshape((-1, x.shape[1]))
    return xp.np.concatenate([xp.zeros((1, x.shape[1]), xp.dtype(x), x), rows])


def _blended(xp: Arrays, table: Tensor, first: Tensor, second: Tensor, weight: Tensor) -> Tensor:
    return xp.take(table, first) * (1 - weight) + xp.take(table, second) * weight


def paste_masks(xp: Arrays, options: Options, masks: Tensor, boxes: Tensor) -> Sequence[Tensor]:
    np, dtype, (height, width) = xp.np, xp.dtype(masks), options[:2]
    real, (rows, columns) = accumulator(dtype), masks.shape[1:]
    rows_at_once = 1 if xp.traced else max(xp.entries // width, 1)
    masks_at_once = 1 if xp.traced else max(xp.entries // (max(height, rows) * max(width, columns)), 1)

    def some_masks(_: None, __: Tensor, masks: Tensor, boxes: Tensor) -> tuple[None, list[Tensor]]:
        boxes = xp.cast(boxes, accumulator(dtype, xp.dtype(boxes)))
        good = finite(boxes).all(1)[:, None]
        x1, y1, x2, y2 = (np.where(good, boxes, 0)[:, i] for i in range(4))
        across = _blended(xp, _table(xp, xp.cast(masks, real)), *_taps(xp, x1, x2, width, columns, real))
        table = _table(xp, across.reshape((-1, width, rows)))
        first, second, weight = _taps(xp, y1, y2, height, rows, real)
        weight = np.where(good, weight.reshape((-1, height)), math.nan).reshape((-1, 1))

        def some_rows(_: None, __: Tensor, *taps: Tensor) -> tuple[None, list[Tensor]]:
            values = _blended(xp, table, *taps)
            return None, [values >= rounded_threshold(options, dtype) if options.binary else xp.cast(values, dtype)]

        return None, [
            xp.scan(some_rows, None, [first, second, weight], rows_at_once)[1][0].reshape((-1, height, width))
        ]

    return xp.scan(some_masks, None, [masks, boxes], masks_at_once)[1]
