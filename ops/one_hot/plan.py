"""Launch plans."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from triton import JITFunction

from ..blocks import TYPES
from ..launch import Launch, Machine, Plan, cdiv, needs_wide_offsets, power_of_two, size, summing_type, walk
from ..primitive import ITEM_SIZE, Array
from ..tuning import settings
from .kernels import one_hot_backward_kernel, one_hot_kernel
from .spec import MOST_EDGES, Options, inner_edges

FEW_BINS = 32  # up to here, comparing with every edge is cheaper than float64 arithmetic
MOST_ROWS = 1024


def _compiled_edges(options: Options, real: str) -> tuple[float, ...] | None:
    """The edges rounded up to `real`, which decides every value of that type as float64 would."""
    if not options.edges and options.bins > FEW_BINS:
        # The estimate is only within one bucket while the buckets are far wider than float64's spacing.
        if (options.max - options.min) / options.bins > 16 * np.spacing(max(abs(options.min), abs(options.max))):
            return None
        if options.bins >= MOST_EDGES:
            raise ValueError(f"bins must be wider than float64's resolution, got {options.bins} in that range")
    return tuple(inner_edges(options, real))


def _plan(kernel: JITFunction, tuned: dict[str, int], options: Options, x: Array, out: Array, **arguments: Any) -> Plan:
    block = tuned["bytes"] // ITEM_SIZE[x.dtype]
    columns = power_of_two(options.bins, most=block)
    rows = min(block // columns, MOST_ROWS)
    real = summing_type(x.dtype, cdiv(options.bins, columns) if "grad" in arguments else 1)
    arguments |= {
        "x": x,
        "out": out,
        "count": size(x),
        "x_axes": walk(x.shape, x.strides),
        "least": options.min,
        "span": options.max - options.min,
        "EDGES": _compiled_edges(options, real),
        "BINS": options.bins,
        "REAL": TYPES[real],
        "ROWS": rows,
        "COLUMNS": columns,
        "WIDE": needs_wide_offsets((x, out, arguments.get("tangent"), arguments.get("grad"))),
    }
    launch = Launch(kernel, cdiv(size(x), rows), arguments, (out,), tuned["warps"], fuse_multiply_add=False)
    return Plan((out,)).add(launch)


def bucket_one_hot(
    machine: Machine, options: Options, outputs: Sequence[Array], x: Array, tangent: Array | None
) -> Plan:
    tuned = settings(machine, "one_hot", ITEM_SIZE[x.dtype])
    axes = walk(tangent.shape, tangent.strides) if tangent else None
    return _plan(one_hot_kernel, tuned, options, x, outputs[0], tangent=tangent, tangent_axes=axes)


def bucket_one_hot_backward(
    machine: Machine, options: Options, outputs: Sequence[Array], x: Array, grad: Array
) -> Plan:
    # Triton sees only multiples of 16 in a stride, and rows of 4 or 8 buckets are aligned too.
    unit = math.gcd(options.bins, *grad.strides[:-1])
    return _plan(
        one_hot_backward_kernel,
        settings(machine, "one_hot_backward", ITEM_SIZE[x.dtype]),
        options,
        x,
        outputs[0],
        grad=grad,
        grad_axes=walk(x.shape, [step // unit for step in grad.strides[:-1]]),
        column_stride=grad.strides[-1],
        ROW_UNIT=unit,
    )
