"""Options, checks and output shapes. One pair of primitives serves all the RoI functions."""

from collections.abc import Sequence
from typing import NamedTuple, get_args

import numpy as np

from .. import checks
from ..boxes import batches
from ..boxes.options import (
    MOST_SIDE,
    WHOLE_NUMBERS,
    Interpolation,
    Options,
    Reduction,
    Size,
    check_numbers,
    check_ranges,
    pooled_type,
)
from ..primitive import Array, Framework, Output, Tensor, accumulator, without_trailing_ones

MOST_PIXELS_FOR_WINNERS = 2**30  # an adaptive maximum numbers its samples in int32
MOST_MAPS = 16
INTERPOLATIONS: tuple[Interpolation, ...] = get_args(Interpolation)
REDUCTIONS: tuple[Reduction, ...] = get_args(Reduction)


class BackwardOptions(NamedTuple):
    sizes: tuple[int, ...]  # the maps' shapes, end to end
    dtype: str
    maps_channels_last: tuple[bool, ...]
    forward: Options


def _bins(output_size: Size) -> tuple[int, int]:
    pair = checks.number(output_size)
    pair = (pair, pair) if checks.is_size(pair) else pair
    if not isinstance(pair, (tuple, list, np.ndarray)) or len(pair) != 2:
        raise TypeError(f"output_size must be an integer or (height, width), got {output_size!r}")
    return checks.size("output_size", pair[0]), checks.size("output_size", pair[1])


def caffe_options(
    xp: Framework,
    output_size: Size,
    spatial_scale: float,
    pad_ratio: float,
    interpolation: str,
    multi_interpolate: bool,
) -> Options:
    several = checks.flag("multi_interpolate", multi_interpolate)
    reduction = "max" if several else "mean"
    options = box_options(
        xp, output_size, spatial_scale, 2 if several else 1, False, interpolation, pad_ratio, reduction
    )
    return options._replace(geometry="caffe")


def rotated_options(
    xp: Framework, output_size: Size, spatial_scale: float, sampling_ratio: int, aligned: bool, clockwise: bool
) -> Options:
    options = box_options(xp, output_size, spatial_scale, sampling_ratio, aligned)
    return options._replace(geometry="rotated", clockwise=checks.flag("clockwise", clockwise))


def box_options(
    xp: Framework,
    output_size: Size,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
    interpolation: str = "bilinear",
    pad_ratio: float = 0.0,
    reduction: str = "mean",
    box_grad: bool = False,
) -> Options:
    options = Options(
        *_bins(output_size),
        (checks.real("spatial_scale", spatial_scale),),
        aligned=checks.flag("aligned", aligned),
        sampling_ratio=max(checks.integer("sampling_ratio", sampling_ratio), 0),
        interpolation=checks.choice("interpolation", interpolation, INTERPOLATIONS),
        pad_ratio=checks.real("pad_ratio", pad_ratio),
        reduction=checks.choice("reduction", reduction, REDUCTIONS),
        box_grad=checks.flag("box_grad", box_grad),
    )
    check_ranges(xp.holds, options)
    return options


def over_pyramid(options: Options, scales: Sequence[float], canonical_scale: float, canonical_level: float) -> Options:
    if not isinstance(scales, (list, tuple)):
        raise TypeError(f"scales must be a list of numbers, got {type(scales).__name__}")
    checks.within("the number of scales", len(scales), 0, MOST_MAPS)
    options = options._replace(
        scales=tuple([checks.real("scales", scale) for scale in scales]),
        canonical_scale=checks.real("canonical_scale", canonical_scale),
        canonical_level=checks.real("canonical_level", canonical_level),
    )
    check_numbers(options)
    return options


def pool(xp: Framework, features: Sequence[Tensor], boxes: Tensor, levels: Tensor, options: Options) -> Tensor:
    name = _map_name(len(features))
    features = [checks.array(xp, name, x) for x in features]
    images = features[0].shape[0] if features and features[0].ndim else 0
    if isinstance(boxes, (list, tuple)):
        boxes = batches.joined(xp, boxes, images, _columns(options) - 1)
    boxes = checks.array(xp, box_name(options), boxes)
    if levels is not None:
        levels = checks.array(xp, "levels", levels)

    def by_rows(rows: Tensor, levels: Tensor, group: int = 1) -> Tensor:
        grouped = options._replace(group=group) if group else options
        return xp.call("roi_align", (rows, levels, None, *features), grouped)[0]

    if options.geometry == "caffe":  # a blob has four axes
        boxes = without_trailing_ones(boxes, 2)
    elif boxes.ndim == 3:
        return batches.pool_batch(xp, by_rows, boxes, levels, images, _columns(options) - 1)
    return by_rows(boxes, levels, 0)


def map_list(features: Sequence[Tensor]) -> Sequence[Tensor]:
    if not isinstance(features, (list, tuple)):
        raise TypeError(f"features must be a list of maps, got {type(features).__name__}")
    checks.within("the number of maps in features", len(features), 1, MOST_MAPS)
    return features


def _map_name(maps: int) -> str:
    return "input" if maps == 1 else "each map in features"


def box_name(options: Options) -> str:
    return "rois" if options.geometry == "caffe" else "boxes"


def _columns(options: Options) -> int:
    return 6 if options.geometry == "rotated" else 5


def nchw(options: Options, axes: Sequence[int]) -> tuple[int, ...]:
    """A shape or strides, in the order batch, channel, row, column."""
    return (axes[0], axes[3], axes[1], axes[2]) if options.nhwc else tuple(axes)


def _check_maps(options: Options, maps: Sequence[Array], by_area: bool) -> None:
    name = _map_name(len(maps))
    map_list(list(maps))
    if len(options.scales) != len(maps):
        raise ValueError(f"scales must have one entry for each of the {len(maps)} maps, got {len(options.scales)}")
    # Pair by pair, since torch.compile cannot sort symbolic floats.
    if by_area and any(options.scales[i - 1] < options.scales[i] for i in range(1, len(options.scales))):
        raise ValueError(
            f"scales must fall, with the finest map first, unless levels is given, got {list(options.scales)}"
        )
    for x in maps:
        checks.dtype(name, x, checks.FLOATS if options.geometry == "caffe" else checks.FLOATS + WHOLE_NUMBERS)
        if x.dtype != maps[0].dtype:
            raise TypeError(f"{name} must have the type of the first, {maps[0].dtype}, got {x.dtype}")
        checks.shape(name, x, *("NHWC" if options.nhwc else "NCHW"))
        n, c = nchw(options, maps[0].shape)[:2]
        checks.shape(name, x, *((n, "H", "W", c) if options.nhwc else (n, c, "H", "W")))
        height, width = nchw(options, x.shape)[2:]
        checks.extent(x.holds, f"the height of {name}", height, 1, MOST_SIDE)
        checks.extent(x.holds, f"the width of {name}", width, 1, MOST_SIDE)
        if options.reduction == "max" and not options.sampling_ratio:
            subject = "the pixels of a map, for an adaptive maximum,"
            checks.extent(x.holds, subject, height * width, 1, MOST_PIXELS_FOR_WINNERS)


def winner_type(options: Options) -> str:
    return "int8" if 0 < options.sampling_ratio <= 11 else "int32"


def outputs(options: Options, boxes: Array, levels: Array | None, winners: Array | None, *maps: Array) -> list[Output]:
    """A maximum also returns its winners; given winners, it takes those samples instead, and so is linear."""
    check_ranges(boxes.holds, options)
    _check_maps(options, maps, by_area=levels is None)
    checks.dtype(box_name(options), boxes, checks.FLOATS + checks.INTEGERS)
    checks.shape(box_name(options), boxes, "K", _columns(options))
    count, channels = boxes.shape[0], nchw(options, maps[0].shape)[1]
    if levels is not None:
        checks.dtype("levels", levels, checks.INTEGERS)
        checks.shape("levels", levels, count)
    bins = options.height, options.width
    shape = (count, *bins, channels) if options.nhwc else (count, channels, *bins)
    # Derivatives by the boxes are summed over a box, so they are not rounded first.
    dtype = accumulator(maps[0].dtype) if any(options.derivative) else pooled_type(maps[0].dtype)
    result = [Output(shape, dtype, options.channels_last)]
    if winners is not None:
        checks.dtype("winners", winners, checks.INTEGERS)
        checks.shape("winners", winners, *shape)
    elif options.reduction == "max":
        result.append(Output(shape, winner_type(options), options.channels_last))
    return result


def backward_outputs(
    options: BackwardOptions, boxes: Array, levels: Array | None, winners: Array | None, grad: Array
) -> list[Output]:
    checks.choice("dtype", options.dtype, checks.FLOATS)
    maps = [
        Output(tuple(options.sizes[4 * i : 4 * i + 4]), options.dtype, channels_last)
        for i, channels_last in enumerate(options.maps_channels_last)
    ]
    arrays = [Array(x.shape, x.dtype, holds=grad.holds) for x in maps]
    pooled, *missing = outputs(options.forward, boxes, levels, winners, *arrays)
    if missing:
        raise ValueError("winners must be given for the gradient of a maximum, got None")
    checks.dtype("grad", grad)
    checks.shape("grad", grad, *pooled.shape)
    return maps
