"""The formula, which gathers samples from a table of voxels. Inside, volumes and pooled arrays are NDHWC.

A portable graph cannot loop over adaptive samples, so there each axis is a matrix product instead.
"""

import itertools
import math
from collections.abc import Callable, Sequence

from ..arrays import Arrays, State
from ..boxes.array_axis import first_sample, position, spread, taps, weights_along
from ..boxes.array_sums import MOST_SAMPLES, add_to_sum, check_table, merged_repeats, split
from ..boxes.options import WHOLE_NUMBERS, pooled_type
from ..primitive import Tensor, accumulator
from .geometry import Boxes, read_boxes
from .spec import BackwardOptions, Options, along, ncdhw

Taps = list[tuple[Tensor, Tensor]]  # rows of the table, and their weights with an axis for the channels


def _samples(
    xp: Arrays, options: Options, shape: Sequence[int], boxes: Boxes, numbers: Tensor, real: str
) -> tuple[Tensor, Taps]:
    """Whether each of some samples counts, and its eight taps, as [K, bin slice, bin row, bin column, sample]."""
    check_table(xp, shape[0] * shape[2] * shape[3] * shape[4], numbers)
    np, rest, step = xp.np, numbers[None, None, None, None], 1
    counts, around = boxes.good[:, None, None, None, None], []
    for i in (2, 1, 0):
        axis, planar = spread(boxes.axes[i], 5), along(options, i)
        visits, geometry = np.clip(xp.cast(axis.visits, "int64"), 1, None), xp.dtype(axis.start)
        visit, rest = xp.cast(rest % visits, geometry), rest // visits
        bins = xp.cast(xp.arange(options.bins[i], numbers), geometry).reshape((-1, *[1] * (3 - i)))
        if not options.sampling_ratio:  # of a bin far larger than the volume, only a window of samples is visited
            visit = visit + np.minimum(first_sample(xp, axis, bins, axis.near), axis.samples - axis.visits)
        inside, pair = taps(xp, planar, axis, *position(xp, planar, axis, bins, visit), False)
        counts = counts & inside & (axis.visits > 0)
        around.append([(xp.cast(voxel, "int64") * step, weight) for voxel, weight in pair])
        step = step * shape[2 + i]
    first = boxes.image[:, None, None, None, None] * step
    return (counts & (rest == 0))[..., None], [
        (first + z + y + x, xp.cast(by_z * by_y * by_x, real)[..., None])
        for (x, by_x), (y, by_y), (z, by_z) in itertools.product(*around)
    ]


def _block(xp: Arrays, options: Options, channels: int) -> tuple[int, int]:
    """How many boxes, and how many samples of each bin, go at a time."""
    if xp.traced:
        return 1, options.sampling_ratio**3
    room = max(xp.entries // max(math.prod(options.bins) * channels, 1), 1)
    samples = min(room, options.sampling_ratio**3 or MOST_SAMPLES // 4, MOST_SAMPLES)
    return room // samples, samples


def _visit(
    xp: Arrays, options: Options, boxes: Boxes, block: int, step: Callable[[Tensor, State], State], state: State
) -> State:
    """`state = step(numbers, state)`, through the numbers of every bin's samples."""
    most = options.sampling_ratio**3
    if not most:
        z, y, x = (xp.cast(axis.visits, "int64") for axis in boxes.axes)
        most = xp.np.amax(xp.np.where(boxes.good, z * y * x, 0))
    numbers = xp.arange(block, boxes.image)
    return xp.repeat((most + block - 1) // block, lambda trip, state: step(numbers + trip * block, state), state)


def _gathered(xp: Arrays, options: Options, shape: Sequence[int], table: Tensor, block: int, boxes: Boxes) -> Tensor:
    real = accumulator(xp.dtype(table))

    def step(numbers: Tensor, sums: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        counts, around = _samples(xp, options, shape, boxes, numbers, real)
        terms = (xp.cast(xp.take(table, rows), real) * weight for rows, weight in around)
        return add_to_sum(xp, *sums, xp.np.where(counts, sum(terms, next(terms)), 0).sum(4))

    zeros = xp.zeros((boxes.image.shape[0], *options.bins, shape[1]), real, table)
    return _visit(xp, options, boxes, block, step, (zeros, zeros))[0]


def _multiplied(xp: Arrays, options: Options, volume: Tensor, boxes: Boxes) -> Tensor:
    (images, depth, height, width, channels), count = volume.shape, boxes.image.shape[0]
    real, (slices, rows, columns) = accumulator(xp.dtype(volume)), options.bins
    by_z, by_y, by_x = (
        xp.cast(weights_along(xp, along(options, i), boxes.axes[i], volume.shape[1 + i], False), real) for i in range(3)
    )
    here = boxes.good[:, None] & (boxes.image[:, None] == xp.arange(images, boxes.image)[None])
    by_z = xp.np.where(here[:, None, :, None], by_z[:, :, None], 0).reshape((count * slices, images * depth))

    def pooled(x: Tensor) -> Tensor:
        x = xp.matmul(by_z, x.reshape((images * depth, height * width * channels)))
        x = xp.matmul(by_y[:, None], x.reshape((count, slices, height, width * channels)))
        x = xp.matmul(by_x[:, None], x.reshape((count, slices * rows, width, channels)))
        return x.reshape((count, slices, rows, columns, channels))

    parts = split(xp, volume, real)
    sums = pooled(parts.finite)
    if parts.spoiled is None:
        return sums
    return xp.np.where(pooled(parts.spoiled) > 0, math.nan, xp.np.zeros_like(sums)) + sums


def roi_align_3d(xp: Arrays, options: Options, boxes: Tensor, volume: Tensor) -> Sequence[Tensor]:
    np, shape, dtype = xp.np, ncdhw(options, volume.shape), pooled_type(xp.dtype(volume))
    if xp.differentiated and xp.dtype(volume) not in WHOLE_NUMBERS:  # gradients are added up before they are rounded
        volume = xp.cast(volume, accumulator(dtype))
    volume = volume if options.ndhwc else np.moveaxis(volume, 1, 4)
    if shape[0] == 0:  # every box is bad, but points at some voxel
        volume = np.concatenate([volume, xp.zeros((1, *volume.shape[1:]), xp.dtype(volume), volume)])
    table = volume.reshape((volume.shape[0] * shape[2] * shape[3] * shape[4], shape[1]))
    length, block = _block(xp, options, shape[1])

    def step(_: None, __: Tensor, rows: Tensor) -> tuple[None, list[Tensor]]:
        boxes = read_boxes(xp, options, shape, dtype, rows)
        out = _gathered(xp, options, shape, table, block, boxes) if block else _multiplied(xp, options, volume, boxes)
        out = xp.cast(np.where(boxes.good[:, None, None, None, None], out, math.nan), dtype)
        return None, [out if options.ndhwc else np.moveaxis(out, 4, 1)]

    return xp.scan(step, None, [boxes], length)[1]


def roi_align_3d_backward(xp: Arrays, backward: BackwardOptions, boxes: Tensor, grad: Tensor) -> list[Tensor]:
    np, options, real = xp.np, backward.forward, accumulator(backward.dtype)
    images, channels, *sides = shape = ncdhw(options, backward.sizes)
    length, block = _block(xp, options, channels)

    def step(table: Tensor, _: Tensor, rows: Tensor, grad: Tensor) -> tuple[Tensor, tuple]:
        boxes = read_boxes(xp, options, shape, backward.dtype, rows)
        grad = xp.cast(grad if options.ndhwc else np.moveaxis(grad, 1, 4), real)
        grad = merged_repeats(xp, grad, rows)[:, :, :, :, None]

        def scatter(numbers: Tensor, table: Tensor) -> Tensor:
            counts, around = _samples(xp, options, shape, boxes, numbers, real)
            for places, weight in around:
                terms = np.where(counts, grad * weight, 0)
                table = xp.add_rows(table, places.reshape((-1,)), terms.reshape((-1, channels)))
            return table

        return _visit(xp, options, boxes, block, scatter, table), ()

    table = xp.zeros((images * math.prod(sides), channels), real, grad)
    if boxes.shape[0] != 0:
        table, _ = xp.scan(step, table, [boxes, grad], length)
    volume = table.reshape((images, *sides, channels))
    return [xp.cast(volume if options.ndhwc else np.moveaxis(volume, 4, 1), backward.dtype)]
