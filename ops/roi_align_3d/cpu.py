"""The loops for a CPU, which Numba compiles.

A bin's weights are an outer product, so each box lists what its bins take from the voxels along each axis. In backward
one thread owns some slices of one channel and takes the boxes in order, so no result depends on the number of threads.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from ..boxes.cpu.axis import ENTRY, Record, Y, axis_type, constants, list_entries, read_axis, set_reach
from ..boxes.cpu.caching import EntryPoint
from ..boxes.cpu.memory import KINDS, as_type_of, compiled, greater, lesser, load, store
from ..boxes.cpu.threads import MOST_STAGED, on_threads
from .spec import BackwardOptions, Options, along, ncdhw

BAD = -1  # in place of a box's image
CHANNELS = 8  # that share a box's lists in forward
# Steps are in bytes. An item is an image or a box.
ARRAY = np.dtype(
    [(name, "i8") for name in ("address", "kind", "items", "channels")]
    + [("sides", "i8", 3), ("item", "i8"), ("channel", "i8"), ("steps", "i8", 3)]
)


@EntryPoint
def survey(modes: np.ndarray, scales: np.ndarray, arrays: np.ndarray, rows: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Fills `axes` [K, 3], and returns each box's image. `modes` has an item for each axis."""
    volume, images = arrays[0], np.empty(len(rows), np.int64)
    for k in range(len(rows)):
        good = -1 < rows[k, 0] < volume.items
        for i in range(3):
            axis, low, high = axes[k, i], rows[k, 3 - i], rows[k, 6 - i]
            axis.size, axis.scale, axis.near = volume.sides[i], scales[i], -1
            extent = as_type_of(low, axis.size)
            good = good and math.isfinite(high) and read_axis(modes[i], axis, Y, low, high, 0.0, extent)
            if good:
                half = 0.5 * axis.step * modes[i].bins[Y]
                set_reach(axis, axis.start + half, half)
        images[k] = int(rows[k, 0]) if good else BAD
    return images


@compiled
def _ends(pooled: Record) -> np.ndarray:
    """For each axis, where each bin's entries end. They are unsigned, which spares each index a test of its sign."""
    return np.zeros((3, greater(greater(pooled.sides[0], pooled.sides[1]), pooled.sides[2]) + 1), np.uint64)


@compiled
def _pool(
    source: int, kind: int, place: int, out: Record, lists: tuple[np.ndarray, ...], ends: np.ndarray, sums: np.ndarray
) -> None:
    """One channel of one box, a row of bins at a time. `sums` has a zero for each entry along x, before and after."""
    zs, ys, xs = lists
    for bin_z in range(out.sides[0]):
        for bin_y in range(out.sides[1]):
            for i in range(ends[0, bin_z], ends[0, bin_z + 1]):
                for j in range(ends[1, bin_y], ends[1, bin_y + 1]):
                    row, weight = source + zs[i].offset + ys[j].offset, zs[i].weight * ys[j].weight
                    for k in range(ends[2, out.sides[2]]):
                        sums[k] += load(row + xs[k].offset, kind) * weight
            for bin_x in range(out.sides[2]):
                total = 0.0
                for k in range(ends[2, bin_x], ends[2, bin_x + 1]):
                    total += sums[k] * xs[k].weight
                    sums[k] = 0
                store(place + bin_z * out.steps[0] + bin_y * out.steps[1] + bin_x * out.steps[2], out.kind, total)


@EntryPoint
def forward(
    modes: np.ndarray, arrays: np.ndarray, axes: np.ndarray, images: np.ndarray, thread: int, threads: int
) -> None:
    """`arrays` holds the volume and the output. Threads take turns at some channels of a box."""
    volume, out, ends = arrays[0], arrays[1], _ends(arrays[1])
    zs, ys, xs = np.empty(256, ENTRY), np.empty(256, ENTRY), np.empty(256, ENTRY)
    for turn in range(thread, len(images) * ((out.channels + CHANNELS - 1) // CHANNELS), threads):
        k, first = turn % len(images), turn // len(images) * CHANNELS
        if images[k] != BAD:
            zs = list_entries(modes[0], axes[k, 0], Y, volume.steps[0], zs, ends[0])
            ys = list_entries(modes[1], axes[k, 1], Y, volume.steps[1], ys, ends[1])
            xs = list_entries(modes[2], axes[k, 2], Y, volume.steps[2], xs, ends[2])
            sums = np.zeros(len(xs))
            for channel in range(first, lesser(first + CHANNELS, out.channels)):
                source = volume.address + images[k] * volume.item + channel * volume.channel
                place = out.address + k * out.item + channel * out.channel
                _pool(source, volume.kind, place, out, (zs, ys, xs), ends, sums)


@compiled
def _scatter(
    sums: np.ndarray, first: int, place: int, grad: Record, lists: tuple[np.ndarray, ...], ends: np.ndarray
) -> None:
    """One channel of one box, into the voxels from `first` on that `sums` holds."""
    zs, ys, xs = lists
    for bin_z in range(grad.sides[0]):
        for i in range(ends[0, bin_z], ends[0, bin_z + 1]):
            plane = zs[i].offset - first
            for bin_y in range(grad.sides[1] if 0 <= plane < len(sums) else 0):
                for bin_x in range(grad.sides[2]):
                    at = place + bin_z * grad.steps[0] + bin_y * grad.steps[1] + bin_x * grad.steps[2]
                    value = load(at, grad.kind) * zs[i].weight
                    for j in range(ends[1, bin_y], ends[1, bin_y + 1]):
                        row, share = plane + ys[j].offset, value * ys[j].weight
                        for k in range(ends[2, bin_x], ends[2, bin_x + 1]):
                            sums[np.uint64(row + xs[k].offset)] += share * xs[k].weight


@EntryPoint
def backward(
    modes: np.ndarray,
    arrays: np.ndarray,
    axes: np.ndarray,
    order: np.ndarray,
    starts: np.ndarray,
    slices: int,
    thread: int,
    threads: int,
) -> None:
    """`arrays` holds the volume, which is filled, and the gradient. An image's boxes begin at `starts` in `order`."""
    volume, grad, ends = arrays[0], arrays[1], _ends(arrays[1])
    zs, ys, xs = np.empty(256, ENTRY), np.empty(256, ENTRY), np.empty(256, ENTRY)
    depth, height, width = volume.sides[0], volume.sides[1], volume.sides[2]
    room, slabs = np.empty(slices * height * width), (depth + slices - 1) // slices
    turns = volume.items * slabs * volume.channels
    for turn in range(turns * thread // threads, turns * (thread + 1) // threads):
        channel, image = turn % volume.channels, turn // volume.channels // slabs
        front = turn // volume.channels % slabs * slices
        back = lesser(front + slices, depth)
        sums = room[: (back - front) * height * width]
        sums[:] = 0
        for k in order[starts[image] : starts[image + 1]]:
            if axes[k, 0].first < back and axes[k, 0].last >= front:
                zs = list_entries(modes[0], axes[k, 0], Y, height * width, zs, ends[0])
                ys = list_entries(modes[1], axes[k, 1], Y, width, ys, ends[1])
                xs = list_entries(modes[2], axes[k, 2], Y, as_type_of(width, 1), xs, ends[2])
                place = grad.address + k * grad.item + channel * grad.channel
                _scatter(sums, front * height * width, place, grad, (zs, ys, xs), ends)
        target = volume.address + image * volume.item + channel * volume.channel
        for line in range((back - front) * height):
            row = target + (front + line // height) * volume.steps[0] + line % height * volume.steps[1]
            for x in range(width):
                store(row + x * volume.steps[2], volume.kind, sums[line * width + x])


def _survey(
    options: Options, volume: np.ndarray, pooled: np.ndarray, boxes: np.ndarray
) -> tuple[tuple[np.ndarray, ...], np.ndarray, float]:
    """The loops' first arguments, the boxes' images, and about how many taps there are."""
    modes = np.concatenate([constants(along(options, i), ((1, 1),))[0] for i in range(3)])
    arrays = np.empty(2, ARRAY)
    for i, x in enumerate((volume, pooled)):
        shape, steps = ncdhw(options, x.shape), ncdhw(options, x.strides)
        arrays[i] = x.ctypes.data, KINDS[x.dtype], *shape[:2], shape[2:], *steps[:2], steps[2:]
    real = "float64" if volume.itemsize == 8 or boxes.dtype == np.float64 else "float32"
    axes = np.zeros((len(boxes), 3), axis_type(real))
    images = survey(modes, np.array(options.scales), arrays, np.array(boxes, real, order="C"), axes)
    taps = np.minimum(2.0 * axes["visits"], abs(axes["step"]) + 2)[images != BAD].prod(1).sum()
    return (modes, arrays, axes), images, taps * pooled[:1].size


def roi_align_3d(
    options: Options, cores: int, outputs: Sequence[np.ndarray], boxes: np.ndarray, volume: np.ndarray
) -> None:
    arguments, images, taps = _survey(options, volume, outputs[0], boxes)
    outputs[0][images == BAD] = math.nan
    on_threads(functools.partial(forward, *arguments, images), taps, cores)


def roi_align_3d_backward(
    options: BackwardOptions, cores: int, outputs: Sequence[np.ndarray], boxes: np.ndarray, grad: np.ndarray
) -> None:
    arguments, images, taps = _survey(options.forward, outputs[0], grad, boxes)
    count, _, depth, height, width = ncdhw(options.forward, options.sizes)
    order, slices = images.argsort(kind="stable"), min(max(MOST_STAGED // (8 * height * width), 1), depth)
    starts = images[order].searchsorted(np.arange(count + 1))
    on_threads(functools.partial(backward, *arguments, order, starts, slices), taps + outputs[0].size, cores)
