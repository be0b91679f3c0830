"""Launch plans."""

import math
from collections.abc import Sequence

from ..blocks import TYPES
from ..launch import Launch, Machine, Plan, cdiv, needs_wide_offsets, size, summing_type, walk
from ..primitive import ITEM_SIZE, Array
from ..tuning import settings
from .kernels import tile_backward_kernel, tile_kernel
from .spec import Options

SHORT_RUN_BYTES = 128  # a tile shorter than a cache line cannot be written by itself at full speed
MANY_TILES = 64  # from here on, a loop over the tiles may leave most of the GPU idle


def copy(machine: Machine, x: Array, out: Array, copies: int = 1, copy_stride: int = 0) -> Launch:
    """Write `x` to the view `out` of the same shape, converting its type."""
    tuned = settings(machine, "tile")
    block = tuned["bytes"] // max(ITEM_SIZE[x.dtype], 2)
    arguments = {
        "x": x,
        "out": out,
        "count": size(x),
        "x_axes": walk(x.shape, x.strides),
        "out_axes": walk(out.shape, out.strides),
        "copies": copies,
        "copy_stride": copy_stride,
        "BLOCK": block,
        "WIDE": needs_wide_offsets((x, out._replace(shape=(copies, *out.shape), strides=(copy_stride, *out.strides)))),
    }
    return Launch(tile_kernel, cdiv(size(x), block), arguments, (out,), tuned["warps"])


def tile(machine: Machine, options: Options, outputs: Sequence[Array], x: Array) -> Plan:
    (out,) = outputs
    axis = options.axis % len(x.shape)
    run = math.prod(x.shape[axis:])
    if run * ITEM_SIZE[x.dtype] >= SHORT_RUN_BYTES and options.tiles < MANY_TILES:
        return Plan(outputs).add(copy(machine, x, out._replace(shape=x.shape), options.tiles, run))
    # Repeat on the reading side instead, where the cache absorbs it.
    repeated = x._replace(
        shape=(*x.shape[:axis], options.tiles, *x.shape[axis:]), strides=(*x.strides[:axis], 0, *x.strides[axis:])
    )
    return Plan(outputs).add(copy(machine, repeated, out._replace(shape=(size(out),), strides=(1,))))


def tile_backward(machine: Machine, options: Options, outputs: Sequence[Array], grad: Array) -> Plan:
    (out,) = outputs
    axis = options.axis % len(out.shape)
    tuned = settings(machine, "tile_backward")
    block = tuned["bytes"] // ITEM_SIZE[out.dtype]
    tiles_at_once = 1
    if options.tiles >= MANY_TILES:
        tiles_at_once, block = MANY_TILES, block // 16
    arguments = {
        "grad": grad,
        "out": out,
        "count": size(out),
        "grad_axes": walk(out.shape, grad.strides),
        "tiles": options.tiles,
        "tile_stride": out.shape[axis] * grad.strides[axis],
        "REAL": TYPES[summing_type(out.dtype, cdiv(options.tiles, tiles_at_once))],
        "TILES": tiles_at_once,
        "BLOCK": block,
        "WIDE": needs_wide_offsets((grad,)),
    }
    return Plan(outputs).add(Launch(tile_backward_kernel, cdiv(size(out), block), arguments, outputs, tuned["warps"]))
