"""Launch plans."""

from collections.abc import Sequence

import numpy as np

from ..blocks import TYPES
from ..launch import Launch, Machine, Plan, cdiv, needs_wide_offsets, size, walk_like
from ..primitive import ITEM_SIZE, Array
from ..tuning import settings
from .kernels import power_kernel
from .spec import BackwardOptions, Options, working_type

MOST_MULTIPLICATIONS = 8


def power(machine: Machine, options: Options, outputs: Sequence[Array], x: Array) -> Plan:
    if options.scale == 0:
        with np.errstate(all="ignore"):
            constant = float(np.power(options.shift, options.power))
        return power_backward(machine, BackwardOptions(constant, 0.0, 0.0, 0.0), outputs, x, None)
    return power_backward(machine, BackwardOptions(1.0, *options), outputs, x, None)


def power_backward(
    machine: Machine, options: BackwardOptions, outputs: Sequence[Array], x: Array, grad: Array | None
) -> Plan:
    (out,) = outputs
    halves = 2 * options.power
    factors = abs(halves) if halves % 2 else abs(options.power)
    by_multiplying = halves % 1 == 0 and factors <= MOST_MULTIPLICATIONS
    tuned = settings(machine, "power", ITEM_SIZE[x.dtype] if by_multiplying else "general")
    block = tuned["bytes"] // ITEM_SIZE[x.dtype]
    arguments = {
        "x": x,
        "grad": grad,
        "out": out,
        "count": size(out),
        "x_axes": walk_like(x, out),
        "grad_axes": walk_like(grad, out) if grad else None,
        **options._asdict(),
        "HALVES": int(halves) if by_multiplying else None,
        "REAL": TYPES[working_type(x.dtype, options.power)],
        "BLOCK": block,
        "WIDE": needs_wide_offsets((x, grad)),
    }
    # Fused, 1 − 0.1·10 is just below zero, and its root is NaN where every other path gives 0.
    launch = Launch(power_kernel, cdiv(size(out), block), arguments, outputs, tuned["warps"], fuse_multiply_add=False)
    return Plan(outputs).add(launch)
