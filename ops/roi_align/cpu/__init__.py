"""RoIAlign on a CPU, as loops that Numba compiles. This file hands them NumPy arrays, on several threads."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from ...boxes.cpu.axis import axis_type, by_samples, constants
from ...boxes.cpu.memory import KINDS
from ...boxes.cpu.threads import on_threads
from ...boxes.options import Options
from ..spec import BackwardOptions, nchw
from . import slabs

MOST_ADDENDS = 2**16  # that a pixel's gradient may have in float32: a box's samples, times the boxes
MOST_ALIKE = 2**12  # of those from boxes that begin on one pixel, as padding does: their rounding errors add up
_SUMS = {False: np.empty(0, "float32"), True: np.empty(0, "float64")}
_BY_AREA = np.empty(0, "int64")


def _described(options: Options, arrays: Sequence[np.ndarray]) -> np.ndarray:
    fields = [
        (x.ctypes.data, KINDS[x.dtype], x.itemsize, *nchw(options, x.shape), *nchw(options, x.strides)) for x in arrays
    ]
    return np.array(fields, slabs.ARRAY)


def _survey(
    options: Options, maps: Sequence[np.ndarray], boxes: np.ndarray, levels: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray, slabs.Scene]:
    """The mode, the maps, the boxes' axes and the scene, as the loops take them."""
    mode, pyramid = constants(options, tuple([nchw(options, x.shape)[2:] for x in maps]))
    real = "float64" if maps[0].itemsize == 8 or boxes.dtype == np.float64 else "float32"
    described, axes = _described(options, maps), np.empty((len(boxes), 2), axis_type(real))
    levels = _BY_AREA if levels is None else levels.astype("int64")
    scene = slabs.survey(mode, pyramid, described, np.array(boxes, real, order="C"), levels, axes)
    return mode, described, axes, slabs.Scene(*scene)


def _winners(winners: np.ndarray) -> np.ndarray:
    return winners if winners.dtype == np.int8 else winners.astype("int32", copy=False)


def roi_align(
    options: Options,
    cores: int,
    outputs: Sequence[np.ndarray],
    boxes: np.ndarray,
    levels: np.ndarray | None,
    given: np.ndarray | None,
    *maps: np.ndarray,
) -> None:
    mode, described, axes, scene = _survey(options, maps, boxes, levels)
    winners = outputs[-1] if given is None else _winners(given)
    arguments = mode, described, _described(options, [outputs[0], winners]), given is not None, axes
    loop = functools.partial(
        slabs.forward,
        *arguments,
        scene.boxes,
        scene.order,
        scene.groups,
        _SUMS[maps[0].itemsize == 8],
        by_samples(options),
    )
    on_threads(loop, scene.taps * nchw(options, maps[0].shape)[1], cores)


def _has_long_sums(options: Options, axes: np.ndarray, scene: slabs.Scene) -> bool:
    """Whether some pixel's gradient has too many addends for float32."""
    samples = options.sampling_ratio**2 if options.geometry == "rotated" and options.sampling_ratio > 4 else 1
    if len(axes) * samples >= MOST_ADDENDS:
        return True
    bins, live = np.array([options.height, options.width]), scene.boxes["live"] != 0
    if len(axes) * options.height * options.width < MOST_ALIKE or not live.any():
        return False
    first, last, boxes = axes["first"][live], axes["last"][live], scene.boxes[live]
    corners = (boxes["image"] * len(options.scales) + boxes["level"] << 40) + (first[:, 0] << 20) + first[:, 1]
    addends = (bins * np.minimum(2 / (last + 1 - first), 1)).prod(1)
    return np.bincount(np.unique(corners, return_inverse=True)[1], addends).max() >= MOST_ALIKE


def roi_align_backward(
    backward: BackwardOptions,
    cores: int,
    outputs: Sequence[np.ndarray],
    boxes: np.ndarray,
    levels: np.ndarray | None,
    winners: np.ndarray | None,
    grad: np.ndarray,
) -> None:
    options = backward.forward
    mode, described, axes, scene = _survey(options, outputs, boxes, levels)
    winners = grad if winners is None else _winners(winners)
    sums = _SUMS[backward.dtype == "float64" or _has_long_sums(options, axes, scene)]
    loop = functools.partial(
        slabs.backward,
        mode,
        described,
        _described(options, [grad, winners]),
        axes,
        scene.order,
        scene.groups,
        sums,
        by_samples(options),
    )
    on_threads(
        loop, scene.taps * backward.sizes[3 if options.nhwc else 1] + math.fsum(x.size for x in outputs) / 4, cores
    )
