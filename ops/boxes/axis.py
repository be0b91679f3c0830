"""Device functions: where the samples lie along one axis, and what they weigh.

Kernels that use these are launched without fused multiply-add, so that every kernel, and the CPU, puts a sample
on the same side of each discontinuity (the map's edge, a sample count).
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..blocks import clamped, divide, revealed
from . import sampling

SPARE_SAMPLES = tl.constexpr(sampling.SPARE_SAMPLES)


class Axis(NamedTuple):
    """As `array_axis.Axis`."""

    start: tl.tensor
    step: tl.tensor
    samples: tl.tensor
    visits: tl.tensor
    near: tl.tensor
    stretch: tl.tensor
    scale: tl.tensor
    pad_ratio: tl.tensor


class Sample(NamedTuple):
    """One axis of a sample: its position clamped to the map, and the factor on its taps (0 outside the map)."""

    at: tl.tensor
    gain: tl.tensor


@triton.jit
def as_index(code: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    return revealed(code) if MODE.wide else revealed(code).to(tl.int32)


@triton.jit
def read_axis(
    low: tl.tensor,
    high: tl.tensor,
    scale: tl.tensor,
    pad_ratio: tl.tensor,
    limit: tl.tensor,
    extent: tl.tensor,
    near: tl.tensor,
    BINS: tl.constexpr,
    MODE: tl.constexpr,
) -> Axis:
    zero = tl.zeros_like(low)
    stretch = zero
    if MODE.geometry == "caffe":
        pad = (high - low + 1) * pad_ratio
        start = tl.maximum((low - pad) * scale, 0.0)
        size = tl.maximum(tl.minimum((high + pad) * scale, limit) - start + 1, 1.0)
    elif MODE.geometry == "rotated":
        size = high * scale if MODE.aligned else tl.maximum(high * scale, 1.0)
        start = -0.5 * size
    else:
        pad = tl.where(pad_ratio == 0, 0.0, (high - low) * pad_ratio)
        start = (low - pad) * scale - (0.5 if MODE.aligned else 0.0)
        size = (high + pad) * scale - (0.5 if MODE.aligned else 0.0) - start
        stretch += (1 + 2 * pad_ratio) * scale
        if not MODE.aligned:
            stretch = tl.where(size >= 1, stretch, 0.0)
            size = tl.where(size < 1, 1.0, size)
    step = divide(size, zero + BINS)
    if MODE.ratio > 0:
        samples = zero + MODE.ratio
        count = samples
    else:
        samples = tl.where(finite(step), tl.maximum(tl.ceil(step), 0.0), 0.0)
        count = tl.minimum(samples, extent + SPARE_SAMPLES)
    return Axis(start, step, samples, count.to(tl.int32), zero + near, stretch, scale, pad_ratio)


@triton.jit
def finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < float("inf")


@triton.jit
def _per_sample(x: tl.tensor, axis: Axis, MODE: tl.constexpr) -> tl.tensor:
    """x / samples."""
    if MODE.ratio == 1 or MODE.ratio == 2 or MODE.ratio == 4:
        x = x * (1.0 / MODE.ratio)
    else:
        x = divide(x, tl.zeros_like(x) + axis.samples)
    return x


@triton.jit
def position(axis: Axis, bin_index: tl.tensor, visit: tl.tensor, MODE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The position of a bin's `visit`-th visited sample, and how many bins along the box it lies."""
    bin_index = bin_index.to(MODE.real)
    sample = tl.zeros_like(bin_index) + visit + 0.5
    bin_start = axis.start + bin_index * axis.step
    if MODE.ratio == 0:
        # Of a bin far larger than the map, only a window of samples is visited. It starts outside the map.
        first = tl.floor((axis.near - bin_start) * (axis.samples / axis.step)) - 2
        sample += tl.where(axis.samples > axis.visits, clamped(first, 0.0, axis.samples - axis.visits), 0.0)
    along = bin_index + _per_sample(sample, axis, MODE)
    if MODE.geometry == "caffe":
        at = axis.start + along * axis.step
    else:
        at = bin_start + _per_sample(sample * axis.step, axis, MODE)
    return at, along


@triton.jit
def on_map(at: tl.tensor, along: tl.tensor, axis: Axis, size: tl.tensor, X: tl.constexpr, MODE: tl.constexpr) -> Sample:
    BY_LOW: tl.constexpr = MODE.by_x1 if X else MODE.by_y1
    BY_HIGH: tl.constexpr = MODE.by_x2 if X else MODE.by_y2
    last = (size - 1).to(MODE.real)
    if BY_LOW + BY_HIGH > 0:
        counts = (at >= 0) & (at <= last)
    elif MODE.geometry == "caffe":
        counts = at < (last if MODE.taps == 2 else float("inf"))
    else:
        counts = (at >= -1) & (at <= last + 1)
    gain = tl.zeros_like(at).to(MODE.real) + 1
    if not MODE.maximum:
        gain = _per_sample(gain, axis, MODE)
    with_high = along / (MODE.width if X else MODE.height) * axis.stretch - axis.pad_ratio * axis.scale
    for _ in tl.static_range(BY_LOW):
        gain *= axis.scale - with_high
    for _ in tl.static_range(BY_HIGH):
        gain *= with_high
    return Sample(tl.where(counts, clamped(at, 0.0, last), 0.0), tl.where(counts, gain, 0.0))


@triton.jit
def tap(
    s: Sample, size: tl.tensor, TAP: tl.constexpr, X: tl.constexpr, MODE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """One of the pixels around a sample, and its weight."""
    base = tl.floor(s.at)
    fraction = s.at - base
    weight = tl.zeros_like(fraction) + (MODE.x_taps[TAP][0] if X else MODE.y_taps[TAP][0])
    for term in tl.static_range(1, len(MODE.x_taps[TAP]) if X else len(MODE.y_taps[TAP])):
        weight = weight * fraction + (MODE.x_taps[TAP][term] if X else MODE.y_taps[TAP][term])
    pixel = clamped(base.to(tl.int32) + (TAP + 1 - MODE.taps // 2), 0, size - 1)
    return pixel, (weight * s.gain).to(MODE.total)


@triton.jit
def weights_on(pixels: tl.tensor, s: Sample, size: tl.tensor, X: tl.constexpr, MODE: tl.constexpr) -> tl.tensor:
    """[pixels, samples]: what each of a block of samples takes from each of a block of pixels."""
    if MODE.taps == 2 and len(MODE.x_taps[0] if X else MODE.y_taps[0]) == 2:
        hat = tl.maximum(1 - tl.abs(s.at[None, :] - pixels.to(MODE.real)[:, None]), 0.0)
        weights = (hat * s.gain[None, :]).to(MODE.total)
    else:
        weights = tl.zeros((pixels.shape[0], s.at.shape[0]), MODE.total)
        for number in tl.static_range(len(MODE.y_taps)):
            pixel, weight = tap(s, size, number, X, MODE)
            weights += tl.where(pixels[:, None] == pixel[None, :], weight[None, :], 0.0)
    return weights


@triton.jit
def sample_range(axis: Axis, first: tl.tensor, last: tl.tensor, MODE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The lowest and highest position among the samples of bins `first` to `last`."""
    inset = _per_sample(0.5 * axis.step, axis, MODE)
    a, b = axis.start + first * axis.step + inset, axis.start + (last + 1) * axis.step - inset
    slack = 1e-6 * (tl.abs(axis.start) + tl.abs(b)) + 1e-5  # these are rounded otherwise than the samples are
    return tl.minimum(a, b) - slack, tl.maximum(a, b) + slack


@triton.jit
def pixel_range(low: tl.tensor, high: tl.tensor, size: tl.tensor, MODE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first and last pixel that samples between two positions can touch; first > last if there are none."""
    edge = (size - 1).to(MODE.real)
    first = tl.maximum(clamped(low, 0.0, edge).to(tl.int32) + (1 - MODE.taps // 2), 0)
    last = tl.minimum(clamped(high, 0.0, edge).to(tl.int32) + MODE.taps // 2, size - 1)
    if MODE.geometry != "caffe":
        last = tl.where((high < -1) | (low > edge + 1), -1, last)
    return first, last


@triton.jit
def bins_between(axis: Axis, span: tl.tuple, BINS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first of the bins that may have a sample between two positions, and their number."""
    low, high = span
    slack = 1e-3 + 2e-6 * (tl.abs(axis.start) + tl.abs(axis.step) * BINS)
    flat = tl.abs(axis.step) < 1e-20
    a, b = (low - slack - axis.start) / axis.step, (high + slack - axis.start) / axis.step
    inset = 0.5 / tl.maximum(axis.samples, 1.0)
    first = clamped(tl.where(flat, 0.0, tl.ceil(tl.minimum(a, b) - 1 + inset)), 0.0, BINS).to(tl.int32)
    last = clamped(tl.where(flat, BINS, tl.floor(tl.maximum(a, b) - inset)), -1.0, BINS - 1).to(tl.int32)
    return first, tl.maximum(last - first + 1, 0)


@triton.jit
def visits_between(axis: Axis, span: tl.tuple, bin_index: tl.tensor, MODE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each bin's first sample that may lie between two positions, and a trip count that covers them in every bin."""
    if MODE.ratio > 0:
        first, trips = tl.zeros((), tl.int32), tl.full((), MODE.ratio, tl.int32)
    else:  # a huge box has a sample on every pixel of the map, and a tile needs only its own
        at, _ = position(axis, bin_index, 0, MODE)
        spacing, count = tl.maximum(axis.step / axis.samples, 0.5), axis.visits.to(MODE.real)
        first = clamped(tl.floor((span[0] - at) / spacing) - 1, 0.0, count).to(tl.int32)
        trips = tl.max(clamped(tl.ceil((span[1] - at) / spacing) + 2, 0.0, count).to(tl.int32) - first)
    return first, trips
