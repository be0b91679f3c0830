"""Launch plans."""

import math
from collections.abc import Sequence
from typing import Any

from ..boxes.mode import mode_of, variant_of
from ..launch import Launch, Machine, Plan, cdiv, float_parts, needs_wide_offsets, opaque, power_of_two, size
from ..primitive import Array, accumulator
from ..tuning import settings
from .kernels import (
    Grid,
    Scene,
    Strides,
    roi3d_gather_kernel,
    roi3d_reach_kernel,
    roi3d_rows_kernel,
    roi3d_tiles_kernel,
)
from .spec import COLUMNS, BackwardOptions, Options, along, ncdhw

BOXES = 128  # at a time, as a tile looks for those that touch it
MANY_BINS = 2**15  # all of a box's may fall on one voxel, whose sum then needs care


def _shared(options: Options, boxes: Array, volume: Array, pooled: Array, *others: Array) -> dict[str, Any]:
    """The arguments that every kernel takes."""
    (images, channels, *sides), real = ncdhw(options, volume.shape), accumulator(volume.dtype, boxes.dtype)
    mode = mode_of(
        along(options, 0),
        (volume.dtype, boxes.dtype),
        channels,
        [ncdhw(options, volume.strides)],
        wide=needs_wide_offsets((boxes, volume, pooled, *others)),
        pooled_channels_last=ncdhw(options, pooled.strides)[1] == 1,
    )
    scene = Scene(
        opaque(boxes.shape[0]),
        opaque(images),
        opaque(boxes.strides[0]),
        opaque(boxes.strides[1]),
        tuple(map(opaque, sides)),
        tuple(float_parts(scale, real) for scale in options.scales),
    )
    mode = mode._replace(long_sums=not 0 < options.sampling_ratio <= 2)
    return {"boxes": boxes, "scene": scene, "MODE": mode, "BINS": Grid(*options.bins)}


def _volume(options: Options, volume: Array, align: int) -> dict[str, Any]:
    image, channel, *others = ncdhw(options, volume.strides)
    strides = Strides(*map(opaque, (image // align, channel, *(step // align for step in others))))
    return {"volume": volume, "channels": ncdhw(options, volume.shape)[1], "strides": strides}


def roi_align_3d(machine: Machine, options: Options, outputs: Sequence[Array], boxes: Array, volume: Array) -> Plan:
    (out,), bins = outputs, math.prod(options.bins)
    arguments = _shared(options, boxes, volume, out)
    arguments |= _volume(options, volume, arguments["MODE"].align)
    arguments |= {"out": out, "out_strides": Strides(*ncdhw(options, out.strides))}
    mode, (depth, height, width) = arguments["MODE"], options.bins
    variant = variant_of(mode, volume.dtype)
    tuned = settings(machine, "roi3d_rows", variant)
    # The rows kernel masks no load, so a bad box needs a first image to read. Narrow rows leave half its lanes idle.
    suits = mode.unit_axis == "x" and mode.ratio == 2 and width > 4 and size(volume)
    if suits and tuned["enabled"] and arguments["channels"] >= tuned["least_channels"]:
        rows = tuned["warps"] * machine.warp_lanes // 32
        groups = cdiv(boxes.shape[0] * depth * height * cdiv(width, 8), rows)
        programs = groups * cdiv(arguments["channels"], tuned["channels"])
        arguments |= {"ROWS": rows, "CHANNELS": tuned["channels"]}
        launch = Launch(roi3d_rows_kernel, programs, arguments, outputs, tuned["warps"], fuse_multiply_add=False)
        return Plan(outputs).add(launch)
    tuned = settings(machine, "roi3d_gather", variant)
    entries = tuned["bins"] * tuned["channels"]  # few bins leave room for more channels, and the reverse
    channels = power_of_two(arguments["channels"], most=entries // power_of_two(bins, most=tuned["bins"]))
    block = power_of_two(bins, most=min(entries // channels, 32 * tuned["warps"]))
    arguments |= {"BLOCK": block, "CHANNELS": channels}
    programs = boxes.shape[0] * cdiv(bins, block) * cdiv(arguments["channels"], channels)
    launch = Launch(roi3d_gather_kernel, programs, arguments, outputs, tuned["warps"], fuse_multiply_add=False)
    return Plan(outputs).add(launch)


def roi_align_3d_backward(
    machine: Machine, backward: BackwardOptions, outputs: Sequence[Array], boxes: Array, grad: Array
) -> Plan:
    (volume,), options, plan = outputs, backward.forward, Plan(outputs)
    if not size(grad):
        plan.zeroed += outputs
        return plan
    reach = plan.allocate((COLUMNS, boxes.shape[0]), "int32")
    shared = _shared(options, boxes, volume, grad, reach)
    shared |= {"reach": reach, "BOXES": BOXES}
    tuned = settings(machine, "roi3d_tiles", variant_of(shared["MODE"], volume.dtype))
    images, channels, *sides = ncdhw(options, volume.shape)
    tile = Grid(tuned["depth"], tuned["height"], tuned["width"])
    long_sums = math.prod(options.bins) > MANY_BINS
    block = power_of_two(channels, least=16, most=16 if long_sums else tuned["channels"])  # they hold each sum twice
    arguments = {
        **shared,
        **_volume(options, volume, shared["MODE"].align),
        "grad": grad,
        "grad_strides": Strides(*ncdhw(options, grad.strides)),
        "TILE": tile,
        "PRECISION": machine.float32_products(),
        "LONG_SUMS": long_sums,
        "CHANNELS": block,
        "ENTRIES": tuned["entries"],
    }
    programs = images * math.prod(map(cdiv, sides, tile)) * cdiv(channels, block)
    return plan.add(
        Launch(roi3d_reach_kernel, cdiv(boxes.shape[0], BOXES), shared, (reach,), fuse_multiply_add=False),
        Launch(roi3d_tiles_kernel, programs, arguments, outputs, tuned["warps"], fuse_multiply_add=False),
    )
