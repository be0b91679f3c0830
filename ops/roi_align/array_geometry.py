"""Read the boxes of a plane and choose their maps, for the formula. geometry.py takes the same steps on a GPU."""

from collections.abc import Sequence
from typing import NamedTuple

from ..arrays import Arrays, finite
from ..boxes.array_axis import Axis, read_axis
from ..boxes.options import Options
from ..boxes.sampling import caffe_limit, least_areas
from ..primitive import Tensor, accumulator


class Boxes(NamedTuple):
    good: Tensor
    live: Tensor  # good, and on a level
    image: Tensor
    level: Tensor
    y: Axis
    x: Axis
    frame: tuple[Tensor, ...]  # of rotated boxes: the centre's y and x, and the angle's cosine and sine


def _by_level(xp: Arrays, level: Tensor, values: Sequence[float], zero: Tensor) -> Tensor:
    result = zero + values[0]
    for number in range(1, len(values)):
        result = xp.np.where(level == number, zero + values[number], result)
    return result


def choose_levels(xp: Arrays, options: Options, boxes: Tensor, levels: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Each box's map, whether that is a map at all, and whether the box has one: a negative area has none."""
    np, maps = xp.np, len(options.scales)
    level = xp.cast(np.zeros_like(boxes[:, 0]), "int64")
    every = level == 0
    if levels is not None:
        levels = xp.cast(levels, "int64")
        good = (levels >= 0) & (levels < maps)
        return np.where(good, levels, level), good, every
    if maps == 1:
        return level, every, every
    sides = boxes[:, 3:5] if options.geometry == "rotated" else boxes[:, 3:5] - boxes[:, 1:3]
    area = sides[:, 0] * sides[:, 1]
    for least in least_areas(options)[1:]:
        level = level + xp.cast(area >= min(least, 1e38), "int64")
    return level, every, ~(area < 0)


def read_boxes(
    xp: Arrays, options: Options, shapes: Sequence[Sequence[int]], dtype: str, boxes: Tensor, levels: Tensor | None
) -> Boxes:
    """`shapes` are the maps', as NCHW. Nothing in the result is NaN, even for a bad box."""
    np = xp.np
    boxes = xp.cast(boxes if options.box_grad else xp.stopped(boxes), accumulator(dtype, xp.dtype(boxes)))
    level, good, live = choose_levels(xp, options, boxes, levels)
    good = good & (boxes[:, 0] > -1) & (boxes[:, 0] < shapes[0][0]) & finite(boxes).all(1)
    boxes = np.where(good[:, None], boxes, 0)
    zero = np.zeros_like(boxes[:, 0])
    scale = _by_level(xp, level, options.scales, zero)
    sizes = [_by_level(xp, level, [shape[axis] for shape in shapes], zero) for axis in (2, 3)]
    extents, nears, frame = sizes, [zero - 1, zero - 1], ()
    if options.geometry == "rotated":
        centre_y, centre_x = (xp.unfused(boxes[:, i] * scale) - (0.5 if options.aligned else 0) for i in (2, 1))
        cos, sin = np.cos(boxes[:, 5]), np.sin(-boxes[:, 5] if options.clockwise else boxes[:, 5])
        to_y, to_x, extent = 0.5 * sizes[0] - centre_y, 0.5 * sizes[1] - centre_x, sizes[0] + sizes[1] + 4
        extents, nears = (
            [extent, extent],
            [to_x * sin + to_y * cos - 0.5 * extent, to_x * cos - to_y * sin - 0.5 * extent],
        )
        frame = centre_y, centre_x, cos, sin  # type: ignore[assignment]

    axes = []
    for i, bins in enumerate((options.height, options.width)):
        limit = zero
        if options.geometry == "caffe":
            side = shapes[0][2 + i]
            limit = (
                zero + caffe_limit(side, options.scales[0])
                if type(side) is int
                else np.floor(sizes[i] / scale + 0.5) - 1
            )
        ends = boxes[:, 2 - i], boxes[:, 4 - i]
        axis, fits = read_axis(xp, options, ends, bins, scale, sizes[i], limit, nears[i], extents[i])
        good = good & fits
        axes.append(axis)
    return Boxes(good, good & live, xp.cast(boxes[:, 0], "int64"), level, axes[0], axes[1], frame)
