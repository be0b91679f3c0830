"""The formula for an upright mean with adaptive sampling: pooled = row weights @ map @ column weightsᵀ.

A bin may have any number of samples, but only a few lie near one pixel. So no shape depends on the boxes.
"""

import math
from collections.abc import Sequence

from ..arrays import Arrays
from ..boxes.array_axis import weights_along
from ..boxes.array_sums import Split, split
from ..boxes.options import Options
from ..primitive import Tensor
from .array_geometry import Boxes


def serves(options: Options) -> bool:
    return not options.sampling_ratio and options.reduction == "mean" and options.geometry == "box"


def boxes_at_once(xp: Arrays, options: Options, shapes: Sequence[Sequence[int]]) -> int:
    if xp.traced:
        return 1
    longest = max(
        max(max(images, 16) * height, max(channels, 16) * width) for images, channels, height, width in shapes
    )
    return max(xp.entries // (max(options.height, options.width) * longest), 1)


def _weights(
    xp: Arrays, options: Options, boxes: Boxes, level: int, shape: Sequence[int], real: str
) -> tuple[Tensor, Tensor]:
    """For one map of shape (N, H, W): [K · bin rows, N · H] and [K, 1, bin columns, W]."""
    images, height, width = shape
    here = (boxes.live & (boxes.level == level))[:, None] & (
        boxes.image[:, None] == xp.arange(images, boxes.image)[None]
    )
    rows = xp.np.where(here[:, None, :, None], weights_along(xp, options, boxes.y, height, False)[:, :, None], 0)
    rows = rows.reshape((rows.shape[0] * options.height, images * height))
    return xp.cast(rows, real), xp.cast(weights_along(xp, options, boxes.x, width, True), real)[:, None]


def _pool(xp: Arrays, options: Options, x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    images, height, width, channels = x.shape
    lines = xp.matmul(rows, x.reshape((images * height, width * channels)))
    return xp.matmul(columns, lines.reshape((columns.shape[0], options.height, width, channels)))


def pooled(xp: Arrays, options: Options, maps: Sequence[Split], boxes: Boxes, _: None) -> tuple[Tensor, None]:
    """A mean takes and gives no winners."""
    terms = []
    for level, x in enumerate(maps):
        rows, columns = _weights(xp, options, boxes, level, x.finite.shape[:3], xp.dtype(x.finite))
        sums = _pool(xp, options, x.finite, rows, columns)
        if x.spoiled is not None:
            spoiled = _pool(xp, options, x.spoiled, abs(rows), abs(columns)) > 0
            sums = xp.np.where(spoiled, math.nan, xp.np.zeros_like(sums)) + sums
        terms.append(sums)
    return sum(terms[1:], terms[0]), None


def scattered(xp: Arrays, options: Options, shapes: Sequence[Sequence[int]], boxes: Boxes, grad: Tensor) -> Tensor:
    """The transpose: every map's pixels as rows of channels, end to end."""
    np, real, channels = xp.np, xp.dtype(grad), grad.shape[3]

    def scatter(x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        lines = xp.matmul(np.swapaxes(columns, 2, 3), x).reshape((rows.shape[0], -1))
        return xp.matmul(rows.T, lines).reshape((-1, channels))

    parts, tables = split(xp, grad, real), []
    for level, (images, _, height, width) in enumerate(shapes):
        rows, columns = _weights(xp, options, boxes, level, (images, height, width), real)
        spoiled = scatter(parts.spoiled, abs(rows), abs(columns)) > 0
        tables.append(np.where(spoiled, math.nan, scatter(parts.finite, rows, columns)))
    return np.concatenate(tables)
