"""Where a box's samples lie and what they weigh, in NumPy. geometry.py does the same, step for step, on the device."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..primitive import Array, accumulator
from .spec import Options, box_name, nchw

SPARE_SAMPLES = (
    6  # adaptive samples are about a pixel apart, so a bin has at most this many more than the map has pixels
)


def tap_polynomials(options: Options, order: int) -> tuple[tuple[float, ...], ...]:
    """Each tap's weight, differentiated `order` times: coefficients in the sample's fraction, highest power first."""
    a = -1.0 if options.geometry == "caffe" else -0.75
    keys = [(a, -2 * a, a, 0), (a + 2, -a - 3, 0, 1), (-a - 2, 2 * a + 3, -a, 0), (-a, a, 0, 0)]
    taps: Sequence[Sequence[float]] = keys if options.interpolation == "bicubic" else [(-1, 1), (1, 0)]
    for _ in range(order):
        taps = [[term * (len(tap) - 1 - i) for i, term in enumerate(tap[:-1])] or [0] for tap in taps]
    return tuple([tuple([float(term) for term in tap]) for tap in taps])


def least_areas(options: Options) -> list[float]:
    """The area from which a box belongs to each map: the level formula, solved for the area."""
    return [
        (options.canonical_scale * 2 ** (round(-math.log2(scale)) - options.canonical_level - 1e-6)) ** 2
        for scale in options.scales
    ]


def caffe_limit(size: int, scale: float) -> float:
    """The original's last image coordinate, which it compares with map coordinates."""
    return math.floor(size / scale + 0.5) - 1.0


class Axis(NamedTuple):
    """One axis of some boxes: bins of width `step` from `start`, each with `samples` samples."""

    start: np.ndarray
    step: np.ndarray
    samples: np.ndarray
    visits: np.ndarray  # how many of a bin's samples are visited
    near: np.ndarray  # the lowest position that can count
    stretch: np.ndarray  # d(box size) / d(upper coordinate)


class Boxes(NamedTuple):
    good: np.ndarray
    image: np.ndarray
    level: np.ndarray
    y: Axis
    x: Axis
    frame: np.ndarray  # [K, 4]: centre y, centre x, cosine and sine of a rotated box


def _axis(
    options: Options, low: np.ndarray, high: np.ndarray, bins: int, scale: np.ndarray, **level: np.ndarray
) -> Axis:
    """For a rotated box, `low` is unused and `high` is the side's length."""
    stretch = np.zeros_like(low)
    if options.geometry == "caffe":
        pad = (high - low + 1) * options.pad_ratio
        start = np.maximum((low - pad) * scale, 0)
        size = np.maximum(np.minimum((high + pad) * scale, level["limit"]) - start + 1, 1)
    elif options.geometry == "rotated":
        size = high * scale if options.aligned else np.maximum(high * scale, 1)
        start = -0.5 * size
    else:
        pad, offset = (high - low) * options.pad_ratio if options.pad_ratio else 0, 0.5 * options.aligned
        start = (low - pad) * scale - offset
        size = (high + pad) * scale - offset - start
        stretch = np.where(options.aligned | (size >= 1), (1 + 2 * options.pad_ratio) * scale, 0)
        size = size if options.aligned else np.maximum(size, 1)
    step = size / bins
    samples = np.full_like(step, options.sampling_ratio) if options.sampling_ratio else np.maximum(np.ceil(step), 0)
    count = samples if options.sampling_ratio else np.minimum(samples, level["extent"] + SPARE_SAMPLES)
    return Axis(start, step, samples, np.fmax(count, 0).astype(np.int64), level["near"], stretch)


def read_boxes(
    options: Options, shapes: Sequence[tuple[int, ...]], dtype: str, boxes: np.ndarray, levels: np.ndarray | None
) -> Boxes:
    """`shapes` are the maps', as NCHW. A bad box, or one that belongs to no level, has no samples."""
    real = accumulator(dtype, boxes.dtype.name)
    index, *columns = boxes.astype(real).T
    good = (index > -1) & (index < shapes[0][0]) & np.isfinite(columns).all(0)
    live, level = np.True_, np.zeros(len(boxes), np.int64)
    if levels is not None:
        good &= (levels >= 0) & (levels < len(shapes))
        level = np.where(good, levels, 0).astype(np.int64)
    elif len(shapes) > 1:
        area = (
            columns[2] * columns[3]
            if options.geometry == "rotated"
            else (columns[2] - columns[0]) * (columns[3] - columns[1])
        )
        level, live = (area[:, None] >= np.array(least_areas(options)[1:], real)).sum(1), ~(area < 0)
    scale = np.array(options.scales, real)[level]
    height, width = np.array([shape[2:] for shape in shapes], real)[level].T
    limits = np.array([[caffe_limit(n, s) for n in shape[2:]] for shape, s in zip(shapes, options.scales, strict=True)])
    limit_y, limit_x = limits.astype(real)[level].T
    frame = np.zeros((len(boxes), 4), real)
    near_y = near_x = np.full_like(scale, -1)
    if options.geometry == "rotated":
        centre_x, centre_y = (column * scale - 0.5 * options.aligned for column in columns[:2])
        cos, sin = np.cos(columns[4]), np.sin(-columns[4] if options.clockwise else columns[4])
        frame = np.stack([centre_y, centre_x, cos, sin], 1)
        to_y, to_x = 0.5 * height - centre_y, 0.5 * width - centre_x
        height = width = height + width + 4
        near_y, near_x = to_x * sin + to_y * cos - 0.5 * height, to_x * cos - to_y * sin - 0.5 * width
    y = _axis(options, columns[1], columns[3], options.height, scale, limit=limit_y, extent=height, near=near_y)
    x = _axis(options, columns[0], columns[2], options.width, scale, limit=limit_x, extent=width, near=near_x)
    good &= np.isfinite([y.start, y.step, y.near, x.start, x.step, x.near]).all(0)
    y, x = (axis._replace(visits=np.where(good & live, axis.visits, 0)) for axis in (y, x))
    return Boxes(good, np.where(good, index, 0).astype(np.int64), level, y, x, frame)


def verify(options: Options, arrays: Sequence[Array], boxes: np.ndarray, levels: np.ndarray | None) -> None:
    shapes = [nchw(options, x.shape) for x in arrays[3:]]
    with np.errstate(all="ignore"):
        (bad,) = np.nonzero(~read_boxes(options, shapes, arrays[3].dtype, boxes, levels).good)
    if not bad.size:
        return
    row = bad[0]
    if levels is not None and not 0 <= levels[row] < len(shapes):
        raise ValueError(f"levels must be in [0, {len(shapes)}), got {levels[row]} in row {row}")
    raise ValueError(
        f"{box_name(options)} must be finite, with a batch index in [0, {shapes[0][0]}), "
        f"got {boxes[row].astype(float).tolist()} in row {row}"
    )


def positions(options: Options, axis: Axis, bins: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The visited samples as [K, bins, count]: their positions, and how far along the box each is, from 0 to 1."""
    start, step, samples, _, near, _ = (field[:, None, None] for field in axis)
    bin_index = np.arange(bins, dtype=start.dtype)[:, None]
    sample = np.arange(count, dtype=start.dtype) + 0.5
    bin_start = start + bin_index * step
    if not options.sampling_ratio:
        first = np.clip(np.floor((near - bin_start) / (step / samples)) - 2, 0, samples - count)
        sample = sample + np.where(samples > count, first, 0)
    along = bin_index + sample / samples
    if options.geometry == "caffe":
        return start + along * step, along / bins
    return bin_start + sample * step / samples, along / bins


def taps(options: Options, position: np.ndarray, size: int, order: int) -> tuple[np.ndarray, np.ndarray]:
    """The pixels around each position and their weights, on a new last axis."""
    if order:
        counts = (position >= 0) & (position <= size - 1)
    elif options.geometry == "caffe":
        counts = (position < size - 1) | (options.interpolation == "bicubic")
    else:
        counts = (position >= -1) & (position <= size)
    position = np.fmin(np.fmax(position, 0), size - 1)  # NaN becomes 0
    base = np.floor(position)
    fraction, polynomials = position - base, tap_polynomials(options, order)
    weights = np.stack([np.polyval(np.array(tap, base.dtype), fraction) * counts for tap in polynomials], -1)
    around = np.arange(len(polynomials)) - (len(polynomials) // 2 - 1)
    return np.clip(base.astype(np.int64)[..., None] + around, 0, size - 1), weights
