"""Launch plans."""

import functools
from collections.abc import Sequence
from typing import Any

from triton import JITFunction

from ..blocks import TYPES
from ..boxes.mode import Mode, mode_of, variant_of
from ..boxes.options import Options
from ..boxes.sampling import caffe_limit, least_areas
from ..launch import Launch, Machine, Plan, cdiv, float_parts, needs_wide_offsets, opaque, power_of_two, size
from ..primitive import Array, accumulator
from ..tile.plan import copy
from ..tuning import settings
from .box_kernels import roi_boxes_kernel, roi_order_kernel
from .geometry import Level, Strides, Table
from .kernels import roi_gather_kernel, roi_rows_kernel, roi_scatter_kernel
from .spec import BackwardOptions, nchw
from .tile_kernels import IMAGE_LINES, roi_masks_kernel, roi_tiles_kernel

MASK_LINES = 32
ORDERED_BOXES = 16  # by one program


def _strides(options: Options, x: Array | None) -> Strides | None:
    return Strides(*nchw(options, x.strides)) if x else None


@functools.lru_cache(256)  # a mask head has another number of boxes at most steps, on the same maps
def _of_maps(
    options: Options, maps: tuple[Array, ...], box_type: str, wide: bool, pooled_channels_last: bool
) -> tuple[Mode, tuple[Level, ...], tuple[tuple[float, ...], ...]]:
    """The mode, the pyramid, and the least area on each level."""
    shapes, strides = [nchw(options, x.shape) for x in maps], [nchw(options, x.strides) for x in maps]
    mode = mode_of(options, (maps[0].dtype, box_type), shapes[0][1], strides, wide, pooled_channels_last)
    real, align = accumulator(maps[0].dtype, box_type), mode.align
    pyramid = tuple(
        Level(
            *map(opaque, (height, width, n // align, c, y // align, x // align)),
            *(float_parts(value, real) for value in (scale, caffe_limit(height, scale), caffe_limit(width, scale))),
        )
        for (_, _, height, width), (n, c, y, x), scale in zip(shapes, strides, options.scales, strict=True)
    )
    return mode, pyramid, tuple(float_parts(min(area, 1e38), real) for area in least_areas(options))


def _scene(
    options: Options, boxes: Array, levels: Array | None, maps: Sequence[Array], *pooled: Array | None
) -> dict[str, Any]:
    """The arguments that every kernel takes."""
    wide = needs_wide_offsets((boxes, levels, *maps, *pooled))
    pooled_channels_last = any(x and nchw(options, x.strides)[1] == 1 for x in pooled)
    mode, pyramid, areas = _of_maps(options, tuple(maps), boxes.dtype, wide, pooled_channels_last)
    table = Table(
        opaque(boxes.shape[0]),
        opaque(maps[0].shape[0]),
        opaque(boxes.strides[0]),
        opaque(boxes.strides[1]),
        opaque(levels.strides[0] if levels else 0),
        float_parts(options.pad_ratio, accumulator(maps[0].dtype, boxes.dtype)),
        areas,
    )
    return {"boxes": boxes, "table": table, "pyramid": pyramid, "MODE": mode}


def _launch(
    kernel: JITFunction, programs: int, arguments: dict[str, Any], writes: Sequence[Array], warps: int
) -> Launch:
    return Launch(kernel, programs, arguments, writes, warps, fuse_multiply_add=False)


def _by_samples(
    kernel: JITFunction,
    tuned: dict[str, int],
    pooled: Sequence[int],
    arguments: dict[str, Any],
    writes: Sequence[Array],
) -> Launch:
    """A gather or a scatter over a pooled array of NCHW shape `pooled`."""
    count, channels, height, width = pooled
    entries = tuned["bins"] * tuned["channels"]  # few bins leave room for more channels, and the reverse
    block = power_of_two(channels, most=entries // power_of_two(height * width, most=tuned["bins"]))
    bins = power_of_two(height * width, most=entries // block)
    arguments |= {"channels": channels, "BINS": bins, "CHANNELS": block}
    return _launch(
        kernel, count * cdiv(height * width, bins) * cdiv(channels, block), arguments, writes, tuned["warps"]
    )


def _by_rows(tuned: dict[str, int], pooled: Sequence[int], arguments: dict[str, Any]) -> Launch:
    mode, (count, channels, height, width) = arguments["MODE"], pooled
    # Pairs of samples leave lanes idle at an odd count, so they serve only where the bins alone would leave more.
    singles_fill = 2 * cdiv(width * mode.taps, 32) == cdiv(width * mode.taps, 16)
    samples = 1 if mode.ratio == 1 or (mode.ratio != 2 and singles_fill) else 2
    step = power_of_two(channels, most=max(tuned["step"] // (2 if mode.taps > 2 or mode.wide else 1), 1))
    rows = max(tuned["rows"], tuned["warps"] // step)  # few channels must leave no warp idle
    arguments |= {"channels": channels, "SAMPLES": samples, "ROWS": rows, "CHANNELS": tuned["channels"], "STEP": step}
    parts = cdiv(height, rows) * cdiv(width, 32 // (samples * mode.taps))
    programs = count * parts * cdiv(channels, tuned["channels"])
    return _launch(roi_rows_kernel, programs, arguments, (arguments["out"],), tuned["warps"])


def _by_boxes(
    machine: Machine, tuned: dict[str, int], pooled: Sequence[int], arguments: dict[str, Any], plan: Plan
) -> Plan:
    mode, (count, channels, height, width), order = arguments["MODE"], pooled, None
    limits = settings(machine, "roi_order")
    if count >= limits["least_boxes"] and channels >= limits["least_channels"]:
        order = plan.allocate((count,), "int32")
        ordering = {name: arguments[name] for name in ("boxes", "levels", "table", "pyramid", "MODE")}
        ordering |= {"order": order, "BOXES": ORDERED_BOXES}
        plan.add(_launch(roi_order_kernel, cdiv(count, ORDERED_BOXES), ordering, (order,), 8))
    taps = 2 * mode.ratio
    lanes = power_of_two(max(height, width) * taps, most=32)
    # A lane holds an offset and a weight for each tap along y, and 64-bit ones take twice the registers.
    most_rows = min(lanes, tuned["taps"] // (2 if mode.wide else 1)) // taps
    rows = cdiv(height, cdiv(height, most_rows))
    patches = tuned["warps"] * machine.warp_lanes // lanes
    block = min(channels, tuned["channels"])
    arguments |= {"order": order, "channels": channels}
    arguments |= {"PATCHES": patches, "ROWS": rows, "LANES": lanes, "CHANNELS": block}
    groups = cdiv(count * cdiv(height, rows) * cdiv(width * taps, lanes), patches)
    programs = groups * cdiv(channels, block)
    return plan.add(_launch(roi_boxes_kernel, programs, arguments, (arguments["out"],), tuned["warps"]))


def roi_align(
    machine: Machine,
    options: Options,
    outputs: Sequence[Array],
    boxes: Array,
    levels: Array | None,
    given: Array | None,
    *maps: Array,
) -> Plan:
    out, winners = (*outputs, None)[:2]
    assert out is not None
    scene = _scene(options, boxes, levels, maps, out, given)
    mode, shape, plan = scene["MODE"], nchw(options, out.shape), Plan(outputs)
    variant = variant_of(mode, maps[0].dtype)
    arguments = scene | {"levels": levels, "maps": maps, "out": out, "out_strides": _strides(options, out)}
    if mode.unit_axis != "x" or mode.maximum or mode.geometry == "rotated":
        arguments |= {"given": given, "given_strides": _strides(options, given), "winners": winners}
        return plan.add(
            _by_samples(roi_gather_kernel, settings(machine, "roi_gather", variant), shape, arguments, outputs)
        )
    if mode.ratio not in (1, 2):
        # With a loop over the samples the geometry cannot be hoisted, so more channels must share each trip.
        return plan.add(_by_rows(settings(machine, "roi_rows", "looping"), shape, arguments))
    tuned = settings(machine, "roi_boxes", variant)
    # The boxes kernel masks no load, so a bad box needs a first image to read. It numbers the boxes in int32.
    if tuned["enabled"] and mode.taps == 2 and size(maps[0]) and shape[0] < 2**31:
        return _by_boxes(machine, tuned, shape, arguments, plan)
    return plan.add(_by_rows(settings(machine, "roi_rows", variant), shape, arguments))


def roi_align_backward(
    machine: Machine,
    backward: BackwardOptions,
    outputs: Sequence[Array],
    boxes: Array,
    levels: Array | None,
    winners: Array | None,
    grad: Array,
) -> Plan:
    options, plan = backward.forward, Plan(outputs)
    if not size(grad):
        plan.zeroed += outputs
        return plan
    scene = _scene(options, boxes, levels, outputs, grad, winners)
    mode, pooled = scene["MODE"], nchw(options, grad.shape)
    variant, real = variant_of(mode, backward.dtype), accumulator(backward.dtype)
    arguments = scene | {
        "grad": grad,
        "grad_strides": _strides(options, grad),
        "winners": winners,
        "winner_strides": _strides(options, winners),
    }
    tuned = settings(machine, "roi_tiles", variant)
    shapes = [nchw(options, x.shape) for x in outputs]
    tiles = sum(n * cdiv(height, tuned["height"]) * cdiv(width, tuned["width"]) for n, _, height, width in shapes)
    if machine.deterministic or options.deterministic or _tiles_are_faster(machine, mode, shapes, pooled):
        lines = min(shapes[0][0], IMAGE_LINES.value) + sum(
            cdiv(h, tuned["height"]) + cdiv(w, tuned["width"]) for _, _, h, w in shapes
        )
        masks = plan.allocate((lines, cdiv(pooled[0], 32)), "int32")
        tiling = {"masks": masks, "HEIGHT": tuned["height"], "WIDTH": tuned["width"]}
        block = power_of_two(pooled[1], least=16, most=tuned["channels"])
        if mode.maximum or mode.wide:  # these hold more per channel
            block = min(block, 64)
        # A sum of 16-bit products is as good as the 16-bit result, unless 1 / samples underflows in float16.
        exact = any(options.derivative) or (grad.dtype == "float16" and not 0 < mode.ratio <= 4)
        operand = grad.dtype if grad.dtype == backward.dtype and not exact else real
        arguments |= {
            **tiling,
            "maps": tuple(outputs),
            "channels": pooled[1],
            "OPERAND": TYPES[operand],
            "PRECISION": machine.float32_products(),
            "CHANNELS": block,
            "ENTRIES": tuned["entries"],
        }
        first = scene | tiling | {"levels": levels, "lines": opaque(lines), "LINES": MASK_LINES}
        return plan.add(
            _launch(roi_masks_kernel, masks.shape[1] * cdiv(lines, MASK_LINES), first, (masks,), 4),
            _launch(roi_tiles_kernel, tiles * cdiv(pooled[1], block), arguments, outputs, tuned["warps"]),
        )
    sums = [x if x.dtype == real else plan.allocate(x.shape, real, x.strides) for x in outputs]
    plan.zeroed += sums
    arguments |= {"levels": levels, "maps": tuple(sums)}
    plan.add(_by_samples(roi_scatter_kernel, settings(machine, "roi_scatter", variant), pooled, arguments, sums))
    for total, out in zip(sums, outputs, strict=True):
        if total is not out:
            flat_total, flat_out = (x._replace(shape=(size(x),), strides=(1,)) for x in (total, out))
            plan.add(copy(machine, flat_total, flat_out))
    return plan


def _tiles_are_faster(machine: Machine, mode: Mode, shapes: Sequence[Sequence[int]], pooled: Sequence[int]) -> bool:
    """Every tile reads a bit of every box, so very many tiles favour atomics; so do too few to fill the GPU.

    They are counted at a fixed size, so that tuning never changes which gradients repeat.
    """
    tiles = sum(n * cdiv(height, 4) * cdiv(width, 8) for n, _, height, width in shapes)
    _, channels, height, width = pooled
    limits = settings(machine, "roi_backward")
    atomics = height * width * mode.taps**2 * (1 if mode.maximum else (mode.ratio or 2) ** 2)
    return tiles * cdiv(channels, 64) >= limits["least_tiles"] and tiles <= atomics * limits["tiles_per_atomic"]
