"""Where the samples lie along one axis and what they weigh, for the formulas. axis.py takes the same steps on a GPU."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ..arrays import Arrays, finite
from ..primitive import Tensor
from .options import Options
from .sampling import SPARE_SAMPLES, tap_polynomials


class Axis(NamedTuple):
    """One axis of the boxes: bins of width `step` from `start`, each with `samples` samples. Every field is [K]."""

    start: Tensor
    step: Tensor
    samples: Tensor
    visits: Tensor  # how many of a bin's samples are visited
    near: Tensor  # the lowest position that can count
    stretch: Tensor  # d(box size) / d(upper coordinate)
    scale: Tensor
    size: Tensor  # of the box's map


def _divided(xp: Arrays, x: Tensor, n: int) -> Tensor:
    """Compilers multiply by a constant's reciprocal, and then 14 / 7 is above 2. So `n` must look like data."""
    return x / xp.np.where(x == x, n, xp.stopped(x))


def _span(
    xp: Arrays, options: Options, low: Tensor, high: Tensor, scale: Tensor, limit: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The start, size and stretch. For a rotated box, `low` is unused and `high` is the side's length."""
    np, zero = xp.np, xp.np.zeros_like(scale)
    if options.geometry == "caffe":
        pad = xp.unfused((high - low + 1) * options.pad_ratio)
        start = np.maximum((low - pad) * scale, zero)
        return start, np.maximum(np.minimum((high + pad) * scale, limit) - start + 1, zero + 1), zero
    if options.geometry == "rotated":
        size = high * scale if options.aligned else np.maximum(high * scale, zero + 1)
        return -0.5 * size, size, zero
    pad, offset = (
        xp.unfused((high - low) * options.pad_ratio) if options.pad_ratio else 0,
        0.5 if options.aligned else 0,
    )
    start = xp.unfused((low - pad) * scale) - offset
    size, stretch = xp.unfused((high + pad) * scale) - offset - start, (1 + 2 * options.pad_ratio) * scale
    return (
        (start, size, stretch)
        if options.aligned
        else (start, np.where(size < 1, 1, size), np.where(size < 1, 0, stretch))
    )


def read_axis(
    xp: Arrays,
    options: Options,
    ends: tuple[Tensor, Tensor],
    bins: int,
    scale: Tensor,
    side: Tensor,
    limit: Tensor,
    near: Tensor,
    extent: Tensor,
) -> tuple[Axis, Tensor]:
    """One axis of the boxes, and whether it is finite. Samples count from `near`, for a length of about `extent`."""
    np, zero = xp.np, xp.np.zeros_like(scale)
    start, size, stretch = _span(xp, options, *ends, scale, limit)
    fits = finite(start) & finite(size) & finite(near)
    start, size, near = (np.where(fits, x, 0) for x in (start, size, near))
    step = _divided(xp, size, bins)
    samples = visits = zero + options.sampling_ratio
    if not options.sampling_ratio:
        samples = np.maximum(np.ceil(xp.stopped(step)), zero)
        visits = np.minimum(samples, extent + SPARE_SAMPLES)
    return Axis(start, step, np.maximum(samples, zero + 1), visits, near, stretch, scale, side), fits


def spread(axis: Axis, rank: int) -> Axis:
    """With axes of size 1 after the boxes', up to this rank."""
    return Axis(*[field[(slice(None), *[None] * (rank - 1))] for field in axis])


def position(xp: Arrays, options: Options, axis: Axis, bin_index: Tensor, sample: Tensor) -> tuple[Tensor, Tensor]:
    """The position of a bin's sample, and how many bins along the box it lies."""
    samples = xp.np.where(axis.step == axis.step, axis.samples, xp.stopped(axis.step))  # as in `_divided`
    along = bin_index + (sample + 0.5) / samples
    if options.geometry == "caffe":
        return axis.start + xp.unfused(along * axis.step), along
    return axis.start + xp.unfused(bin_index * axis.step) + (sample + 0.5) * axis.step / samples, along


def first_sample(xp: Arrays, axis: Axis, bin_index: Tensor, lowest: Tensor) -> Tensor:
    """The number of a bin's sample that lies a little below `lowest`, or 0. Adaptive samples are over ½ apart."""
    spacing = xp.np.clip(axis.step / axis.samples, 0.5, None)
    return xp.stopped(xp.np.clip(xp.np.floor((lowest - axis.start - bin_index * axis.step) / spacing) - 2, 0, None))


def taps(
    xp: Arrays, options: Options, axis: Axis, at: Tensor, along: Tensor, is_x: bool
) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
    """Whether each sample counts, and the pixels around it with their weights. Pixel numbers are still floats."""
    np, last = xp.np, axis.size - 1
    by_low, by_high = options.derivative[0::2] if is_x else options.derivative[1::2]
    if by_low + by_high:
        counts = (at >= 0) & (at <= last)
    elif options.geometry == "caffe":
        counts = at < last if options.interpolation == "bilinear" else at == at
    else:
        counts = (at >= -1) & (at <= axis.size)
    at = np.where(at >= 0, np.where(at > last, last, at), 0)  # at the very edge, this passes the whole gradient
    gain = 1 / axis.samples if options.reduction == "mean" else np.ones_like(axis.samples)
    if by_low + by_high:
        with_high = along / (options.width if is_x else options.height) * axis.stretch - options.pad_ratio * axis.scale
        gain = gain * (axis.scale - with_high) ** by_low * with_high**by_high
    base, polynomials, result = np.floor(xp.stopped(at)), tap_polynomials(options, by_low + by_high), []
    for number, (highest, *others) in enumerate(polynomials):
        weight = highest
        for coefficient in others:
            weight = weight * (at - base) + coefficient
        result.append((np.minimum(np.clip(base + (number + 1 - len(polynomials) // 2), 0, None), last), weight * gain))
    return counts, result


def weights_along(xp: Arrays, options: Options, axis: Axis, pixels: int, is_x: bool) -> Tensor:
    """[K, bins, pixels]: what each bin takes from each pixel."""
    np, axis, geometry = xp.np, spread(axis, 4), xp.dtype(axis.start)
    reach = 2 if options.interpolation == "bicubic" else 1
    bins = xp.cast(xp.arange(options.width if is_x else options.height, axis.start), geometry)[None, :, None, None]
    pixel = xp.cast(xp.arange(pixels, axis.start), geometry)[None, None, :, None]
    nearby = xp.cast(xp.arange(4 * reach + 5, axis.start), geometry)[None, None, None]
    sample = first_sample(xp, axis, bins, pixel - reach) + nearby
    counts, around = taps(xp, options, axis, *position(xp, options, axis, bins, sample), is_x)
    counts = counts & (sample < axis.samples) & (axis.visits > 0)
    return sum(np.where(counts & (place == pixel), weight, 0) for place, weight in around).sum(3)  # type: ignore[union-attr]


NUMPY: Any = SimpleNamespace(
    np=np, cast=np.asarray, dtype=lambda x: x.dtype.name, stopped=lambda x: x, unfused=lambda x: x
)
