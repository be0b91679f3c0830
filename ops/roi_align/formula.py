"""The formula. Samples are gathered from a table of pixels; an upright adaptive mean is two matrix products instead.

Inside, maps and pooled arrays are NHWC.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..arrays import Arrays, State
from ..boxes.array_axis import first_sample, position, spread, taps
from ..boxes.array_sums import MOST_SAMPLES, add_to_sum, check_table, merged_repeats, split
from ..boxes.options import WHOLE_NUMBERS, Options, pooled_type
from ..primitive import Tensor, accumulator
from . import separable
from .array_geometry import Boxes, read_boxes
from .spec import BackwardOptions, nchw, winner_type

Shapes = Sequence[Sequence[int]]


class _Samples(NamedTuple):
    """Some samples of every bin, as [K, bin row, bin column, sample, 1]."""

    numbers: Tensor
    exist: Tensor
    count: Tensor  # exist, and lie on the map
    taps: list[tuple[Tensor, Tensor]]  # rows of the table, without the last axis, and their weights


def _samples(xp: Arrays, options: Options, shapes: Shapes, boxes: Boxes, numbers: Tensor, real: str) -> _Samples:
    check_table(xp, sum(images * height * width for images, _, height, width in shapes), numbers)
    np, y, x = xp.np, spread(boxes.y, 4), spread(boxes.x, 4)
    numbers, geometry = numbers[None, None, None], xp.dtype(y.start)
    down, across = xp.cast(y.visits, "int64"), xp.cast(x.visits, "int64")
    exist, across = (numbers < down * across) & boxes.live[:, None, None, None], np.clip(across, 1, None)
    found = []
    for axis, bins, visit in (
        (y, xp.arange(options.height, numbers)[None, :, None, None], numbers // across),
        (x, xp.arange(options.width, numbers)[None, None, :, None], numbers % across),
    ):
        bins, visit = xp.cast(bins, geometry), xp.cast(visit, geometry)
        if not options.sampling_ratio:  # of a bin far larger than the map, only a window of samples is visited
            visit = visit + np.minimum(first_sample(xp, axis, bins, axis.near), axis.samples - axis.visits)
        found.append(position(xp, options, axis, bins, visit))
    (at_y, along_y), (at_x, along_x) = found
    if boxes.frame:
        centre_y, centre_x, cos, sin = (field[:, None, None, None] for field in boxes.frame)
        at_y, at_x = at_y * cos - at_x * sin + centre_y, at_y * sin + at_x * cos + centre_x
    (on_y, rows), (on_x, columns) = (
        taps(xp, options, y, at_y, along_y, False),
        taps(xp, options, x, at_x, along_x, True),
    )

    first, passed = np.zeros_like(boxes.level), 0
    for level, (images, _, height, width) in enumerate(shapes):
        first = np.where(boxes.level == level, boxes.image * (height * width) + passed, first)
        passed = passed + images * height * width
    first, width = first[:, None, None, None], xp.cast(x.size, "int64")
    pairs = [
        (first + xp.cast(row, "int64") * width + xp.cast(column, "int64"), xp.cast(by_row * by_column, real)[..., None])
        for row, by_row in rows
        for column, by_column in columns
    ]
    return _Samples(numbers[..., None], exist[..., None], (exist & on_y & on_x)[..., None], pairs)


def _block(xp: Arrays, options: Options, count: int, channels: int) -> tuple[int, int]:
    """How many boxes, and how many samples of each bin, go at a time."""
    if xp.traced:
        return 1, options.sampling_ratio**2
    room = xp.entries // max(options.height * options.width * channels, 1)
    samples = min(max(room // max(count, 1), 4), options.sampling_ratio**2 or MOST_SAMPLES, MOST_SAMPLES)
    return max(room // samples, 1), samples


def _visit(
    xp: Arrays,
    options: Options,
    shapes: Shapes,
    boxes: Boxes,
    block: int,
    real: str,
    step: Callable[[_Samples, State], State],
    state: State,
) -> State:
    """Go through every bin's samples in row order, `block` at a time."""
    if options.sampling_ratio:
        most = options.sampling_ratio**2
    else:
        visits = xp.cast(boxes.y.visits, "int64") * xp.cast(boxes.x.visits, "int64")
        most = xp.np.amax(xp.np.where(boxes.live, visits, 0))

    def trip(number: Tensor, state: State) -> State:
        return step(_samples(xp, options, shapes, boxes, xp.arange(block, boxes.level) + number * block, real), state)

    return xp.repeat((most + block - 1) // block, trip, state)


def _gathered(
    xp: Arrays, options: Options, shapes: Shapes, table: Tensor, block: int, boxes: Boxes, given: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The pooled values, and for a maximum, its winners."""
    np, real = xp.np, accumulator(xp.dtype(table))

    def step(samples: _Samples, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        best, winner = state  # or a sum, and the digits that it could not hold
        terms = [xp.cast(xp.take(table, rows), real) * weight for rows, weight in samples.taps]
        values = np.where(samples.count, sum(terms[1:], terms[0]), 0)
        if given is not None:
            values = np.where(samples.numbers == xp.cast(given, "int64")[:, :, :, None], values, 0)
        if given is not None or options.reduction == "mean":
            return add_to_sum(xp, best, winner, values.sum(3))
        values = np.where(samples.exist, values, -math.inf)
        nearest, first = np.argmax(values, 3), samples.numbers[:, :, :, 0]
        value = xp.pick(values, nearest, 3)
        # The first sample wins a tie, and the first NaN wins for good.
        wins = samples.exist[:, :, :, 0] & ((first == 0) | (~(value <= best) & (best == best)))
        return np.where(wins, value, best), np.where(wins, xp.cast(nearest + first, "int32"), winner)

    shape = boxes.level.shape[0], options.height, options.width, table.shape[1]
    winner = xp.zeros(shape, "int32" if options.reduction == "max" and given is None else real, table)
    return _visit(xp, options, shapes, boxes, block, real, step, (xp.zeros(shape, real, table), winner))


def _to_nhwc(xp: Arrays, options: Options, x: Tensor | None) -> Tensor:
    return x if x is None or options.nhwc else xp.np.moveaxis(x, 1, 3)


def _from_nhwc(xp: Arrays, options: Options, x: Tensor) -> Tensor:
    return x if options.nhwc else xp.np.moveaxis(x, 3, 1)


def roi_align(
    xp: Arrays, options: Options, boxes: Tensor, levels: Tensor | None, given: Tensor | None, *arrays: Tensor
) -> Sequence[Tensor]:
    if xp.traced and not options.sampling_ratio and not separable.serves(options):
        raise ValueError(
            "sampling_ratio must be above 0 for a maximum or rotated boxes in a portable graph, "
            "whose shapes cannot depend on the boxes; got adaptive sampling"
        )
    np, dtype, shapes = xp.np, pooled_type(xp.dtype(arrays[0])), [nchw(options, x.shape) for x in arrays]
    real, channels, is_whole = accumulator(dtype), shapes[0][1], xp.dtype(arrays[0]) in WHOLE_NUMBERS
    # Gradients are added up before they are rounded.
    maps = [_to_nhwc(xp, options, xp.cast(x, real) if xp.differentiated and not is_whole else x) for x in arrays]
    if shapes[0][0] == 0:  # every box is bad, but points at some pixel
        maps = [np.concatenate([x, xp.zeros((1, *x.shape[1:]), xp.dtype(x), x)]) for x in maps]
    if separable.serves(options) and (xp.traced or not is_whole):  # its products need the whole map as floats
        length, parts = separable.boxes_at_once(xp, options, shapes), [split(xp, x, real) for x in maps]
        pooled = functools.partial(separable.pooled, xp, options, parts)
    else:
        length, block = _block(xp, options, boxes.shape[0], channels)
        tables = [x.reshape((x.shape[0] * x.shape[1] * x.shape[2], x.shape[3])) for x in maps]
        table = np.concatenate(tables) if len(tables) > 1 else tables[0]
        pooled = functools.partial(_gathered, xp, options, shapes, table, block)

    def step(_: None, __: Tensor, rows: Tensor, levels: Tensor, given: Tensor) -> tuple[None, list[Tensor]]:
        boxes = read_boxes(xp, options, shapes, dtype, rows, levels)
        out, winners = pooled(boxes, _to_nhwc(xp, options, given))
        if not any(options.derivative):
            out = xp.cast(np.where(boxes.good[:, None, None, None], out, math.nan), dtype)
        found = [xp.cast(winners, winner_type(options))] if options.reduction == "max" and given is None else []
        return None, [_from_nhwc(xp, options, x) for x in (out, *found)]

    return xp.scan(step, None, [boxes, levels, given], length)[1]


def roi_align_backward(
    xp: Arrays, backward: BackwardOptions, boxes: Tensor, levels: Tensor | None, winners: Tensor | None, grad: Tensor
) -> list[Tensor]:
    np, options, real = xp.np, backward.forward, accumulator(backward.dtype)
    shapes = [nchw(options, backward.sizes[i : i + 4]) for i in range(0, len(backward.sizes), 4)]
    channels, pixels = shapes[0][1], [images * height * width for images, _, height, width in shapes]
    length, block = _block(xp, options, boxes.shape[0], channels)
    if separable.serves(options):
        length = separable.boxes_at_once(xp, options, shapes)

    def step(
        table: Tensor, _: Tensor, rows: Tensor, levels: Tensor, winners: Tensor, grad: Tensor
    ) -> tuple[Tensor, tuple]:
        boxes = read_boxes(xp, options, shapes, backward.dtype, rows, levels)
        grad = merged_repeats(xp, xp.cast(_to_nhwc(xp, options, grad), real), rows, levels, winners)
        if separable.serves(options):
            return table + separable.scattered(xp, options, shapes, boxes, grad), ()

        def scatter(samples: _Samples, table: Tensor) -> Tensor:
            counts = samples.count
            if winners is not None:
                counts = counts & (samples.numbers == xp.cast(_to_nhwc(xp, options, winners), "int64")[:, :, :, None])
            for places, weight in samples.taps:
                terms = np.where(counts, grad[:, :, :, None] * weight, 0)
                table = xp.add_rows(table, places.reshape((-1,)), terms.reshape((-1, channels)))
            return table

        return _visit(xp, options, shapes, boxes, block, real, scatter, table), ()

    table = xp.zeros((sum(pixels), channels), real, grad)
    if boxes.shape[0] != 0:
        table, _ = xp.scan(step, table, [boxes, levels, winners, grad], length)
    maps = [
        table[sum(pixels[:level]) : sum(pixels[: level + 1])].reshape((images, height, width, channels))
        for level, (images, _, height, width) in enumerate(shapes)
    ]
    return [xp.cast(_from_nhwc(xp, options, x), backward.dtype) for x in maps]
