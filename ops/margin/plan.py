"""Launch plans."""

from collections.abc import Sequence

from ..blocks import TYPES
from ..launch import Launch, Machine, Plan, cdiv, needs_wide_offsets, size, walk
from ..primitive import ITEM_SIZE, Array, accumulator
from ..tuning import settings
from .kernels import margin_kernel
from .spec import Options


def parameter(x: Array) -> tuple[Array | int, ...]:
    """The argument for `kernels.read_parameter`."""
    return (x,) if x.on_host else (x, x.strides[0] if x.shape else 0)


def angular_margin(
    machine: Machine,
    options: Options,
    outputs: Sequence[Array],
    cosine: Array,
    labels: Array,
    margin: Array,
    cos_margin: Array,
    scale: Array,
    grad: Array | None = None,
) -> Plan:
    (out,) = outputs
    tuned = settings(machine, "margin", ITEM_SIZE[out.dtype])
    block = tuned["bytes"] // ITEM_SIZE[out.dtype]
    arguments = {
        "cosine": cosine,
        "grad": grad,
        "labels": labels,
        "out": out,
        "margin": parameter(margin),
        "cos_margin": parameter(cos_margin),
        "scale": parameter(scale),
        "count": size(out),
        "classes": out.shape[1],
        "cosine_axes": walk(cosine.shape, cosine.strides),
        "grad_axes": walk(grad.shape, grad.strides) if grad else None,
        "label_stride": labels.strides[0],
        "FALLBACK": options.fallback,
        "STRAIGHT_THROUGH": options.straight_through,
        "REAL": TYPES[accumulator(out.dtype)],
        "BLOCK": block,
        "ROWS": min(32, block),
        "WIDE": needs_wide_offsets((cosine, grad, labels, margin, cos_margin)),
    }
    return Plan(outputs).add(Launch(margin_kernel, cdiv(size(out), block), arguments, outputs, tuned["warps"]))


angular_margin_backward = angular_margin
