"""What a pooling kernel is compiled for."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton.language as tl

from ..blocks import TYPES
from ..primitive import ITEM_SIZE, accumulator
from .options import Geometry, Options, pooled_type
from .sampling import tap_polynomials


class Mode(NamedTuple):
    """What is compiled in: the options, the types and the maps' layout."""

    geometry: Geometry
    height: int
    width: int
    ratio: int
    aligned: bool
    clockwise: bool
    maximum: bool
    long_sums: bool  # a bin's mean may have so many samples that its sum needs care
    taps: int  # per axis
    y_taps: tuple[tuple[float, ...], ...]
    x_taps: tuple[tuple[float, ...], ...]
    by_x1: int  # how often the result is differentiated by each coordinate
    by_y1: int
    by_x2: int
    by_y2: int
    real: tl.dtype  # the type of positions
    total: tl.dtype  # the type of sums
    wide: bool
    unit_axis: str  # the axis, "c" or "x", with stride 1 in every map; else ""
    align: int  # what the image, row and column strides are counted in
    pooled_channels_last: bool  # of the gradient, or of given winners


def mode_of(
    options: Options,
    dtypes: tuple[str, str],
    channels: int,
    strides: Sequence[Sequence[int]],
    wide: bool,
    pooled_channels_last: bool,
) -> Mode:
    """`dtypes` are the maps' and the boxes'. Each map's `strides` begin with those of the images and the channels."""
    unit_axis, align = "", 1
    if channels > 1 and all(steps[1] == 1 for steps in strides):
        unit_axis = "c"
        align = math.gcd(16, channels, *(step for steps in strides for step in (steps[0], *steps[2:])))
    elif all(steps[-1] == 1 for steps in strides):
        unit_axis = "x"
    by_x1, by_y1, by_x2, by_y2 = options.derivative
    return Mode(
        options.geometry,
        options.height,
        options.width,
        options.sampling_ratio,
        options.aligned,
        options.clockwise,
        maximum=options.reduction == "max",
        long_sums=options.reduction == "mean" and not 0 < options.sampling_ratio <= 4,
        taps=4 if options.interpolation == "bicubic" else 2,
        y_taps=tap_polynomials(options, by_y1 + by_y2),
        x_taps=tap_polynomials(options, by_x1 + by_x2),
        by_x1=by_x1,
        by_y1=by_y1,
        by_x2=by_x2,
        by_y2=by_y2,
        real=TYPES[accumulator(*dtypes)],
        total=TYPES[accumulator(dtypes[0])],
        wide=wide,
        unit_axis=unit_axis,
        align=align,
        pooled_channels_last=pooled_channels_last,
    )


def variant_of(mode: Mode, dtype: str) -> str:
    """The tuning table's name for a layout and type. Bytes go with the type that they are pooled into."""
    bits = 8 * ITEM_SIZE[pooled_type(dtype)]
    return "float64" if bits == 64 else f"{'nhwc' if mode.unit_axis == 'c' else 'nchw'}{bits}"
