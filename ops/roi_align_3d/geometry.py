"""Read the boxes, for the formula and for the check of their values."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..arrays import Arrays, finite
from ..boxes.array_axis import NUMPY, Axis, read_axis
from ..primitive import Array, Tensor, accumulator
from .spec import Options, along, ncdhw


class Boxes(NamedTuple):
    good: Tensor
    image: Tensor
    axes: Sequence[Axis]


def read_boxes(xp: Arrays, options: Options, shape: Sequence[int], dtype: str, rows: Tensor) -> Boxes:
    """`shape` is the volume's, as NCDHW. Nothing in the result is NaN, even for a bad box."""
    rows = xp.cast(xp.stopped(rows), accumulator(dtype, xp.dtype(rows)))
    good = (rows[:, 0] > -1) & (rows[:, 0] < shape[0]) & finite(rows).all(1)
    rows = xp.np.where(good[:, None], rows, 0)
    zero, axes = xp.np.zeros_like(rows[:, 0]), []
    for i in range(3):
        ends, scale, size = (rows[:, 3 - i], rows[:, 6 - i]), zero + options.scales[i], zero + shape[2 + i]
        axis, fits = read_axis(xp, along(options, i), ends, options.bins[i], scale, size, zero, zero - 1, size)
        good = good & fits
        axes.append(axis)
    return Boxes(good, xp.cast(rows[:, 0], "int64"), axes)


def verify(options: Options, arrays: Sequence[Array], boxes: np.ndarray) -> None:
    volume = arrays[1]
    with np.errstate(all="ignore"):
        good = read_boxes(NUMPY, options, ncdhw(options, volume.shape), volume.dtype, boxes).good
    if not good.all():
        raise ValueError(
            f"boxes must be finite, with a batch index in [0, {volume.shape[0]}), "
            f"got {boxes[good.argmin()].astype(float).tolist()} in row {good.argmin()}"
        )
