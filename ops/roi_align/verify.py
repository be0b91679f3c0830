"""The check of the boxes' values, on the host."""

from collections.abc import Sequence

import numpy as np

from ..boxes.array_axis import NUMPY
from ..boxes.options import Options
from ..primitive import Array
from .array_geometry import read_boxes
from .spec import box_name, nchw

HARMLESS = 1e20  # no option within the limits makes a coordinate below this overflow


def verify(options: Options, arrays: Sequence[Array], boxes: np.ndarray, levels: np.ndarray | None) -> None:
    maps = arrays[-len(options.scales) :]
    if not len(boxes):
        return
    wide = boxes.astype(np.float64)
    if levels is None and abs(wide).max() < HARMLESS and wide[:, 0].min() > -1 and wide[:, 0].max() < maps[0].shape[0]:
        return
    with np.errstate(all="ignore"):
        good = read_boxes(NUMPY, options, [nchw(options, x.shape) for x in maps], maps[0].dtype, boxes, levels).good
    if good.all():
        return
    row = good.argmin()
    if levels is not None and not 0 <= levels[row] < len(maps):
        raise ValueError(f"levels must be in [0, {len(maps)}), got {levels[row]} in row {row}")
    raise ValueError(
        f"{box_name(options)} must be finite, with a batch index in [0, {maps[0].shape[0]}), "
        f"got {wide[row].tolist()} in row {row}"
    )
