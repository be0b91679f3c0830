"""Where the samples lie along an axis and what they weigh, for the loops: the kernels' steps, in the kernels' types."""

import functools
import math

import numba
import numpy as np

from ..options import Options
from ..sampling import SPARE_SAMPLES, caffe_limit, least_areas, tap_polynomials
from .memory import as_type_of, compiled, greater, inlined, lesser

UPRIGHT, CAFFE, ROTATED = range(3)
GEOMETRIES = {"box": UPRIGHT, "caffe": CAFFE, "rotated": ROTATED}
Y, X = np.arange(2)  # Numba would compile a function for each Python integer that it is given
Record = np.record
MODE = np.dtype(
    [
        *((name, "i8") for name in ("geometry", "ratio", "aligned", "clockwise", "maximum", "taps", "derivative")),
        ("separable", "i8"),  # a mean over an upright box: a bin's weights are an outer product
        ("pad_ratio", "f8"),
        *((name, "i8", 2) for name in ("bins", "by_low", "by_high")),  # per axis, as in `Options.derivative`
        ("polynomials", "f8", (2, 4, 4)),  # per axis and tap
    ]
)
LEVEL = np.dtype([("scale", "f8"), ("least_area", "f8"), ("limit", "f8", 2)])


@functools.cache
def axis_type(real: str) -> np.dtype:
    """Bins of width `step` from `start`, each with `samples` samples, of which `visits` are visited.

    They touch no pixel outside `first` to `last`. For a rotated box, `turn` is the cosine in Y and the sine in X.
    """
    reals = "start", "step", "samples", "near", "stretch", "scale", "centre", "turn"
    return np.dtype([*((name, "i8") for name in ("visits", "size", "first", "last")), *((x, real) for x in reals)])


# A compiled function's name holds its records' serial numbers, and of two cached functions with one name, the first to
# be loaded runs for both. Numbered here, each axis type lies at its own distance from MODE in every process.
_NUMBERED = [numba.from_dtype(x) for x in (MODE, axis_type("float32"), axis_type("float64"))]


@compiled
def read_axis(
    mode: Record, axis: Record, along: np.int64, low: float, high: float, limit: float, extent: float
) -> bool:
    """Fills in the samples, and says whether they are finite. For a rotated box, `high` is the side's length."""
    scale, one = axis.scale, as_type_of(low, 1)
    pad_ratio, offset = as_type_of(low, mode.pad_ratio), as_type_of(low, 0.5 * mode.aligned)
    axis.stretch = 0
    if mode.geometry == CAFFE:
        pad = (high - low + one) * pad_ratio
        start = greater((low - pad) * scale, one - one)
        size = greater(lesser((high + pad) * scale, as_type_of(low, limit)) - start + one, one)
    elif mode.geometry == ROTATED:
        size = high * scale if mode.aligned else greater(high * scale, one)
        start = as_type_of(low, -0.5) * size
    else:
        pad = (high - low) * pad_ratio if pad_ratio else pad_ratio
        start = (low - pad) * scale - offset
        size = (high + pad) * scale - offset - start
        if mode.aligned or not size < 1:
            axis.stretch = (1 + 2 * pad_ratio) * scale
        else:
            size = one
    axis.start, axis.step = start, size / as_type_of(low, mode.bins[along])
    if not (math.isfinite(start) and math.isfinite(size) and math.isfinite(axis.near)):
        return False
    axis.samples = mode.ratio if mode.ratio else np.ceil(axis.step) * (axis.step > 0)
    axis.visits = mode.ratio if mode.ratio else int(lesser(axis.samples, extent + SPARE_SAMPLES))
    return True


@inlined
def set_reach(axis: Record, middle: float, half: float) -> None:
    slack = 3 + 1e-6 * (abs(middle) + abs(half))  # for the taps, and for rounding
    axis.first = int(lesser(greater(middle - abs(half) - slack, 0), axis.size - 1))
    axis.last = int(lesser(greater(middle + abs(half) + slack, 0), axis.size - 1))


@inlined
def _position(mode: Record, axis: Record, bin_index: int, visit: int) -> tuple[float, float]:
    """The position of a bin's `visit`-th visited sample, and how many bins along the box it lies."""
    number, sample = as_type_of(axis.start, bin_index), as_type_of(axis.start, visit + 0.5)
    bin_start = axis.start + number * axis.step
    if axis.samples > axis.visits:  # of a bin far larger than the map, only a window of samples is visited
        first = np.floor((axis.near - bin_start) * (axis.samples / axis.step)) - 2
        sample += as_type_of(sample, lesser(greater(first, 0), axis.samples - axis.visits))
    along = number + sample / axis.samples
    if mode.geometry == CAFFE:
        return axis.start + along * axis.step, along
    return bin_start + sample * axis.step / axis.samples, along


@inlined
def _on_map(mode: Record, axis: Record, which: np.int64, at: float, along: float) -> tuple[float, float]:
    """A position clamped to the map, and the factor on its taps, which is 0 outside."""
    last, by_low, by_high = axis.size - 1, mode.by_low[which], mode.by_high[which]
    if by_low + by_high:
        counts = 0 <= at <= last
    elif mode.geometry == CAFFE:
        counts = at < last or (mode.taps == 4 and at == at)
    else:
        counts = -1 <= at <= axis.size
    if not counts:
        return 0.0, 0.0
    gain = 1.0 if mode.maximum else 1.0 / axis.samples
    if by_low + by_high:
        with_high = along / mode.bins[which] * axis.stretch - mode.pad_ratio * axis.scale
        for _ in range(by_low):
            gain *= axis.scale - with_high
        for _ in range(by_high):
            gain *= with_high
    return lesser(greater(np.float64(at), 0.0), last), gain


@inlined
def sample(
    mode: Record, y: Record, x: Record, bin_y: int, bin_x: int, visit_y: int, visit_x: int
) -> tuple[tuple[float, float], tuple[float, float]]:
    """Both axes of a sample, for `tap`."""
    (at_y, along_y), (at_x, along_x) = _position(mode, y, bin_y, visit_y), _position(mode, x, bin_x, visit_x)
    if mode.geometry == ROTATED:
        at_y, at_x = at_y * y.turn - at_x * x.turn + y.centre, at_y * x.turn + at_x * y.turn + x.centre
    return _on_map(mode, y, Y, at_y, along_y), _on_map(mode, x, X, at_x, along_x)


@inlined
def tap(mode: Record, axis: Record, which: np.int64, placed: tuple[float, float], number: int) -> tuple[int, float]:
    """One of the pixels around a sample, and its weight."""
    (at, gain), terms = placed, mode.polynomials
    fraction, weight = at - int(at), 0.0
    for term in range(4 - mode.taps, 4):
        weight = weight * fraction + terms[which, number, term]
    return lesser(greater(int(at) + number + 1 - mode.taps // 2, axis.first), axis.last), weight * gain


ENTRY = np.dtype([("offset", "i8"), ("weight", "f8")])


@compiled
def list_entries(
    mode: Record, axis: Record, which: np.int64, stride: int, entries: np.ndarray, ends: np.ndarray
) -> np.ndarray:
    """For a separable mode: what each bin takes from each pixel along one axis, a pixel's samples added up.

    Bin `i` gets the entries from `ends[i]` to `ends[i + 1]`. Returns `entries`, or a larger array in its place.
    """
    count = 0
    for bin_index in range(mode.bins[which]):
        begin = count
        for step in range(axis.visits):
            at, along = _position(mode, axis, bin_index, step if axis.step >= 0 else axis.visits - 1 - step)
            placed = _on_map(mode, axis, which, at, along)
            if count + mode.taps > len(entries):
                entries, full = np.empty(2 * len(entries), ENTRY), entries
                for i in range(count):
                    entries[i] = full[i]
            for number in range(mode.taps if placed[1] else 0):
                pixel, weight = tap(mode, axis, which, placed, number)
                place = count - 1  # pixels come in rising order, so one that came before is among the last
                while place >= greater(count - mode.taps, begin) and entries[place].offset != pixel * stride:
                    place -= 1
                if place < greater(count - mode.taps, begin):
                    place, count = count, count + 1
                    entries[place].offset, entries[place].weight = pixel * stride, 0.0
                entries[place].weight += weight
        ends[bin_index + 1] = count
    return entries


def by_samples(options: Options) -> bool | None:
    return True if options.reduction == "max" or options.geometry == "rotated" else None


@functools.lru_cache(256)
def constants(options: Options, sides: tuple[tuple[int, ...], ...]) -> tuple[np.ndarray, np.ndarray]:
    """The mode, and a LEVEL for each map."""
    mode, (by_x1, by_y1, by_x2, by_y2) = np.zeros(1, MODE), options.derivative
    for name, value in {
        "geometry": GEOMETRIES[options.geometry],
        "ratio": options.sampling_ratio,
        "aligned": options.aligned,
        "clockwise": options.clockwise,
        "maximum": options.reduction == "max",
        "taps": 4 if options.interpolation == "bicubic" else 2,
        "derivative": any(options.derivative),
        "separable": by_samples(options) is None,
        "pad_ratio": options.pad_ratio,
        "bins": (options.height, options.width),
        "by_low": (by_y1, by_x1),
        "by_high": (by_y2, by_x2),
    }.items():
        mode[name] = value
    for axis, order in enumerate((by_y1 + by_y2, by_x1 + by_x2)):
        for tap, terms in enumerate(tap_polynomials(options, order)):
            mode["polynomials"][0, axis, tap, -len(terms) :] = terms
    levels = zip(options.scales, least_areas(options), sides, strict=True)
    return mode, np.array(
        [(scale, min(area, 1e38), [caffe_limit(n, scale) for n in side]) for scale, area, side in levels], LEVEL
    )
