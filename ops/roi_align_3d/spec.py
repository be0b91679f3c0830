"""Options, checks and output shapes. Three values always come in the order of the axes: depth, height, width."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .. import checks
from ..boxes import batches
from ..boxes import options as planar
from ..primitive import Array, Extent, Framework, Holds, Output, Tensor

MOST_BINS_IN_ALL = 2**30  # the kernels number a box's bins in int32
COLUMNS = 7
Scale = float | Sequence[float]
Number = TypeVar("Number")


class Options(NamedTuple):
    bins: tuple[int, ...]
    scales: tuple[float, ...]
    sampling_ratio: int  # 0: adaptive
    aligned: bool
    ndhwc: bool = False  # the order of the axes, of volume and result alike
    channels_last: bool = False  # the order in memory, of the result
    group: Extent = 0  # as in 2-D


class BackwardOptions(NamedTuple):
    sizes: tuple[int, ...]  # the volume's shape
    dtype: str
    volume_channels_last: bool
    forward: Options


def along(options: Options, axis: int) -> planar.Options:
    """2-D options whose axes both behave as this one does."""
    bins = options.bins[axis]
    return planar.Options(bins, bins, (options.scales[axis],), "box", options.sampling_ratio, options.aligned)


def ncdhw(options: Options, axes: Sequence[int]) -> tuple[int, ...]:
    """A shape or strides, in the order batch, channel, depth, height, width."""
    return (axes[0], axes[4], axes[1], axes[2], axes[3]) if options.ndhwc else tuple(axes)


def _triple(name: str, value: Any, check: Callable[[str, Any], Number]) -> tuple[Number, ...]:
    values = checks.number(value)
    values = values if isinstance(values, (tuple, list, np.ndarray)) else [values] * 3
    if len(values) != 3:
        raise TypeError(f"{name} must be one number or (depth, height, width), got {value!r}")
    return tuple([check(name, x) for x in values])


def checked_options(
    xp: Framework, output_size: planar.Size, spatial_scale: Scale, sampling_ratio: int, aligned: bool
) -> Options:
    options = Options(
        _triple("output_size", output_size, checks.size),
        _triple("spatial_scale", spatial_scale, checks.real),
        max(checks.integer("sampling_ratio", sampling_ratio), 0),
        checks.flag("aligned", aligned),
    )
    _check_ranges(xp.holds, options)
    return options


def _check_ranges(holds: Holds, options: Options) -> None:
    if len(options.bins) != 3 or len(options.scales) != 3:
        raise ValueError(f"bins and scales must have three entries each, got {options.bins} and {options.scales}")
    for axis in range(3):
        planar.check_ranges(holds, along(options, axis))
    depth, height, width = options.bins
    checks.extent(holds, "the product of output_size", depth * height * width, 1, MOST_BINS_IN_ALL)


def pool(xp: Framework, volume: Tensor, boxes: Tensor, options: Options) -> Tensor:
    volume = checks.array(xp, "input", volume)
    images = volume.shape[0] if volume.ndim else 0

    def by_rows(rows: Tensor, _: None, group: int = 1) -> Tensor:
        return xp.call("roi_align_3d", (rows, volume), options._replace(group=group) if group else options)[0]

    if isinstance(boxes, (list, tuple)):
        boxes = batches.joined(xp, boxes, images, COLUMNS - 1)
    boxes = checks.array(xp, "boxes", boxes)
    if boxes.ndim == 3:
        return batches.pool_batch(xp, by_rows, boxes, None, images, COLUMNS - 1)
    return by_rows(boxes, None, 0)


def outputs(options: Options, boxes: Array, volume: Array) -> list[Output]:
    _check_ranges(boxes.holds, options)
    checks.dtype("input", volume, checks.FLOATS + planar.WHOLE_NUMBERS)
    checks.shape("input", volume, *("NDHWC" if options.ndhwc else "NCDHW"))
    _, channels, *sides = ncdhw(options, volume.shape)
    for name, side in zip(("depth", "height", "width"), sides, strict=True):
        checks.extent(volume.holds, f"the {name} of input", side, 1, planar.MOST_SIDE)
    checks.dtype("boxes", boxes, checks.FLOATS + checks.INTEGERS)
    checks.shape("boxes", boxes, "K", COLUMNS)
    shape = (boxes.shape[0], *options.bins, channels) if options.ndhwc else (boxes.shape[0], channels, *options.bins)
    return [Output(shape, planar.pooled_type(volume.dtype), options.channels_last)]


def backward_outputs(options: BackwardOptions, boxes: Array, grad: Array) -> list[Output]:
    checks.choice("dtype", options.dtype, checks.FLOATS)
    (pooled,) = outputs(options.forward, boxes, Array(options.sizes, options.dtype, holds=grad.holds))
    checks.dtype("grad", grad)
    checks.shape("grad", grad, *pooled.shape)
    return [Output(options.sizes, options.dtype, options.volume_channels_last)]
