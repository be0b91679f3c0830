"""The launch plan."""

from collections.abc import Sequence

from ..blocks import TYPES
from ..launch import Launch, Machine, Plan, needs_wide_offsets, opaque
from ..primitive import Array, accumulator
from ..tuning import settings
from .kernels import keypoints_kernel
from .spec import Options


def locate_keypoints(
    machine: Machine, options: Options, outputs: Sequence[Array], heatmaps: Array, boxes: Array
) -> Plan:
    (points, peaks), tuned = outputs, settings(machine, "keypoints")
    arguments = {
        "heatmaps": heatmaps,
        "boxes": boxes,
        "points": points,
        "peaks": peaks,
        "sizes": tuple(map(opaque, heatmaps.shape[1:])),
        "strides": tuple(map(opaque, heatmaps.strides)),
        "box_strides": tuple(map(opaque, boxes.strides)),
        "SIDES": TYPES[accumulator(boxes.dtype)],
        "GEOMETRY": TYPES[accumulator(heatmaps.dtype, boxes.dtype)],
        "CELL_ROWS": tuned["cell_rows"],
        "CELL_COLUMNS": tuned["cell_columns"],
        "ROWS": tuned["rows"],
        "COLUMNS": tuned["columns"],
        "WIDE": needs_wide_offsets((heatmaps,)),
    }
    programs = peaks.shape[0] * peaks.shape[1]
    return Plan(outputs).add(
        Launch(keypoints_kernel, programs, arguments, outputs, tuned["warps"], fuse_multiply_add=False)
    )
