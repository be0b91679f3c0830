"""The launch plan."""

from collections.abc import Sequence

from ..blocks import TYPES
from ..launch import Launch, Machine, Plan, cdiv, float_parts, needs_wide_offsets, opaque
from ..primitive import Array, accumulator
from ..tuning import settings
from .kernels import paste_kernel
from .spec import Options, rounded_threshold


def paste_masks(machine: Machine, options: Options, outputs: Sequence[Array], masks: Array, boxes: Array) -> Plan:
    (out,), real = outputs, accumulator(masks.dtype)
    tuned = settings(machine, "paste", "bool" if options.binary else "float")
    arguments = {
        "masks": masks,
        "boxes": boxes,
        "out": out,
        "mask_axes": tuple(map(opaque, (*masks.shape[1:], *masks.strides))),
        "box_strides": tuple(map(opaque, boxes.strides)),
        "height": opaque(options.height),
        "width": options.width,
        "threshold": float_parts(rounded_threshold(options, masks.dtype), real),
        "GEOMETRY": TYPES[accumulator(masks.dtype, boxes.dtype)],
        "REAL": TYPES[real],
        "ROWS": tuned["rows"],
        "STEPS": tuned["steps"],
        "COLUMNS": tuned["columns"],
        "WIDE": needs_wide_offsets((masks, out)),
    }
    tiles = cdiv(options.height, tuned["rows"] * tuned["steps"]) * cdiv(options.width, tuned["columns"])
    return Plan(outputs).add(Launch(paste_kernel, out.shape[0] * tiles, arguments, outputs, tuned["warps"]))
