"""Checks and output shapes, and how every path interpolates.

Along an axis, pixel j of n lies in *span* ((2j + 1) · cells + n) // 2n, between cells span − 1 and span. It starts from
the nearer of the two, and adds weighted differences. One midway treats both alike. So a flat or mirrored heatmap gives
exact ties, as long as no multiply-add is fused.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .. import checks
from ..primitive import Array, Framework, Output, Tensor, accumulator

MOST_SIDE = 2**14  # of a box and of a heatmap. It bounds a call's time, and keeps the kernel's positions within int32
SHRINK = 0.25  # values are scaled by this, so that no difference overflows
# The shares of their cells' range by which a value can pass the largest, along one axis and both. They are rounded up.
OVERSHOOT_1D, OVERSHOOT_2D = 0.1876, 0.4454


class Options(NamedTuple):
    pass


def locate(xp: Framework, heatmaps: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    heatmaps, boxes = checks.array(xp, "heatmaps", heatmaps), checks.array(xp, "boxes", boxes)
    points, peaks = xp.call("locate_keypoints", (xp.stopped(heatmaps), xp.stopped(boxes)), Options())
    return points, peaks


def outputs(options: Options, heatmaps: Array, boxes: Array) -> list[Output]:
    checks.dtype("heatmaps", heatmaps)
    checks.shape("heatmaps", heatmaps, "K", "P", "h", "w")
    for name, side in zip(("height", "width"), heatmaps.shape[2:], strict=True):
        checks.extent(heatmaps.holds, f"the {name} of heatmaps", side, 1, MOST_SIDE)
    checks.dtype("boxes", boxes, checks.FLOATS + checks.INTEGERS)
    checks.shape("boxes", boxes, heatmaps.shape[0], 4)
    shape, real = heatmaps.shape[:2], accumulator(heatmaps.dtype)
    return [Output((*shape, 2), real), Output(shape, real)]


def sides_of(boxes: np.ndarray) -> np.ndarray:
    """[K, 2], or NaN for a bad box. The boxes' own precision decides the number of pixels, as in the libraries."""
    corners = boxes.astype(accumulator(boxes.dtype.name))
    with np.errstate(all="ignore"):
        sides = np.maximum(corners[:, 2:] - corners[:, :2], 1)
    return np.where((np.isfinite(corners).all(1) & (sides <= MOST_SIDE).all(1))[:, None], sides, np.nan)


def verify(options: Options, arrays: Sequence[Array], boxes: np.ndarray) -> None:
    if (bad := np.isnan(sides_of(boxes)[:, 0])).any():
        raise ValueError(
            f"boxes must be finite, with sides of at most {MOST_SIDE}, "
            f"got {boxes[bad.argmax()].astype(float).tolist()} in row {bad.argmax()}"
        )
