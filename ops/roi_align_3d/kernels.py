"""The kernels. Like the 2-D ones, they are launched without fused multiply-add, so all agree on where a sample lies."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..blocks import exact, lanes_last, program_number, revealed, widened
from ..boxes.axis import (
    Axis,
    Sample,
    as_index,
    bins_between,
    finite,
    on_map,
    pixel_range,
    position,
    read_axis,
    sample_range,
    tap,
    visits_between,
    weights_on,
)
from ..boxes.sums import add_product, banked


class Grid(NamedTuple):
    """A box's bins, or a tile's voxels."""

    depth: int
    height: int
    width: int


class Scene(NamedTuple):
    """The boxes, and the volume's sides. Its integers are `launch.opaque`, and its reals `launch.float_parts`."""

    count: tl.tensor
    images: tl.tensor
    row_stride: tl.tensor
    column_stride: tl.tensor
    sizes: tl.tuple
    scales: tl.tuple


class Strides(NamedTuple):
    """A volume's are `launch.opaque`, and all but the channels' are counted in `MODE.align`."""

    item: tl.tensor  # an image or a box
    channel: tl.tensor
    z: tl.tensor
    y: tl.tensor
    x: tl.tensor


class Box(NamedTuple):
    good: tl.tensor
    live: tl.tensor  # good, and with samples
    image: tl.tensor
    z: Axis
    y: Axis
    x: Axis


@triton.jit
def _size(scene: Scene, AXIS: tl.constexpr) -> tl.tensor:
    return revealed(scene.sizes[AXIS]).to(tl.int32)


@triton.jit
def _side(
    row: tl.tensor, scene: Scene, AXIS: tl.constexpr, BINS: tl.constexpr, MODE: tl.constexpr
) -> tuple[Axis, tl.tensor]:
    """One axis of the boxes that `row` points at, and whether it is finite."""
    step = as_index(scene.column_stride, MODE)
    low, high = tl.load(row + (3 - AXIS) * step).to(MODE.real), tl.load(row + (6 - AXIS) * step).to(MODE.real)
    scale, zero = exact(scene.scales[AXIS], MODE.real), tl.zeros((), MODE.real)
    axis = read_axis(low, high, scale, zero, zero, _size(scene, AXIS).to(MODE.real), zero - 1, BINS, MODE)
    return axis, finite(high) & finite(axis.start) & finite(axis.step)


@triton.jit
def _read_box(boxes: tl.tensor, scene: Scene, number: tl.tensor, BINS: tl.constexpr, MODE: tl.constexpr) -> Box:
    """`number` is a scalar or a block, and must exist."""
    row = boxes + number * as_index(scene.row_stride, MODE)
    index = tl.load(row).to(MODE.real)
    z, z_fits = _side(row, scene, 0, BINS.depth, MODE)
    y, y_fits = _side(row, scene, 1, BINS.height, MODE)
    x, x_fits = _side(row, scene, 2, BINS.width, MODE)
    good = (index > -1) & (index < revealed(scene.images).to(MODE.real)) & z_fits & y_fits & x_fits
    live = good & (z.visits > 0) & (y.visits > 0) & (x.visits > 0)
    return Box(good, live, tl.where(good, index, 0.0).to(tl.int32), z, y, x)


@triton.jit
def _sample(axis: Axis, size: tl.tensor, bin_index: tl.tensor, visit: tl.tensor, MODE: tl.constexpr) -> Sample:
    at, along = position(axis, bin_index, visit, MODE)
    return on_map(at, along, axis, size, False, MODE)


@triton.jit
def _channel_offsets(strides: Strides, image: tl.tensor, channel: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    within = channel if MODE.unit_axis == "c" else channel * as_index(strides.channel, MODE)
    return image * as_index(strides.item, MODE) * MODE.align + within


@triton.jit
def _voxel_offsets(strides: Strides, z: tl.tensor, y: tl.tensor, x: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    across = x if MODE.unit_axis == "x" else x * as_index(strides.x, MODE)
    return (z * as_index(strides.z, MODE) + y * as_index(strides.y, MODE) + across) * MODE.align


@triton.jit
def _bin_offsets(strides: Strides, z: tl.tensor, y: tl.tensor, x: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    return widened(z, MODE.wide) * strides.z + widened(y, MODE.wide) * strides.y + widened(x, MODE.wide) * strides.x


@triton.jit
def roi3d_gather_kernel(
    boxes: tl.tensor,
    volume: tl.tensor,
    out: tl.tensor,
    scene: Scene,
    channels: tl.tensor,
    strides: Strides,
    out_strides: Strides,
    MODE: tl.constexpr,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHANNELS: tl.constexpr,
    first_program: tl.tensor,
) -> None:
    """Forward: a program owns BLOCK bins and CHANNELS channels of a box, and visits each sample.

    Programs run through all boxes before they move on to the next channels, so the channels in use stay in L2.
    """
    TOTAL: tl.constexpr = BINS.depth * BINS.height * BINS.width
    PARTS: tl.constexpr = (TOTAL + BLOCK - 1) // BLOCK
    program, count = program_number(first_program), revealed(scene.count).to(tl.int32)
    row = widened(program // PARTS % count, MODE.wide)
    channel = widened(program // PARTS // count * CHANNELS + tl.arange(0, CHANNELS), MODE.wide)
    flat = program % PARTS * BLOCK + tl.arange(0, BLOCK)
    bin_z, bin_y, bin_x = flat // (BINS.height * BINS.width), flat // BINS.width % BINS.height, flat % BINS.width
    mask = (channel < channels)[:, None] & (flat < TOTAL)[None, :]
    box = _read_box(boxes, scene, row, BINS, MODE)
    depth, height, width = _size(scene, 0), _size(scene, 1), _size(scene, 2)
    planes = volume + _channel_offsets(strides, box.image, channel, MODE)[:, None]
    sums = tl.zeros((CHANNELS, BLOCK), MODE.total)
    total, trip = sums, tl.zeros((), tl.int64)
    for visit_z in range(tl.where(box.live, box.z.visits, 0)):
        z = _sample(box.z, depth, bin_z, visit_z, MODE)
        for visit_y in range(box.y.visits):
            y = _sample(box.y, height, bin_y, visit_y, MODE)
            for visit_x in range(box.x.visits):
                x = _sample(box.x, width, bin_x, visit_x, MODE)
                counts = mask & ((z.gain != 0) & (y.gain != 0) & (x.gain != 0))[None, :]
                for corner in tl.static_range(8):
                    voxel_z, by_z = tap(z, depth, corner // 4, False, MODE)
                    voxel_y, by_y = tap(y, height, corner // 2 % 2, False, MODE)
                    voxel_x, by_x = tap(x, width, corner % 2, False, MODE)
                    offset = _voxel_offsets(strides, voxel_z, voxel_y, voxel_x, MODE)[None, :]
                    voxels = tl.load(lanes_last(planes, offset, MODE.unit_axis != "c"), counts, other=0)
                    weights = tl.broadcast_to((by_z * by_y * by_x)[None, :], (CHANNELS, BLOCK))
                    sums = tl.fma(voxels.to(MODE.total), weights, sums)
                if MODE.long_sums:
                    total, sums = banked(total, sums, trip)
                    trip += 1
    if MODE.long_sums:
        sums += total
    place = row * out_strides.item + channel[:, None] * out_strides.channel
    place += _bin_offsets(out_strides, bin_z, bin_y, bin_x, MODE)[None, :]
    tl.store(out + place, tl.where(box.good, sums, float("nan")).to(out.dtype.element_ty), mask=mask)


@triton.jit
def roi3d_rows_kernel(
    boxes: tl.tensor,
    volume: tl.tensor,
    out: tl.tensor,
    scene: Scene,
    channels: tl.tensor,
    strides: Strides,
    out_strides: Strides,
    MODE: tl.constexpr,
    BINS: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    first_program: tl.tensor,
) -> None:
    """Forward at ratio 2 on NCDHW: a program owns ROWS rows of bins, of all boxes end to end, and CHANNELS channels.

    32 lanes hold the taps along x of 8 bins, so one load stays within one row of the volume. The geometry lies above
    the loop over the channels, which go one at a time so that L1 holds what the rows share.
    """
    ACROSS: tl.constexpr = (BINS.width + 7) // 8
    PARTS: tl.constexpr = BINS.depth * BINS.height * ACROSS
    rows = as_index(scene.count, MODE) * PARTS
    thread = tl.arange(0, ROWS * 32)  # with two axes, every pointer changes layout inside the loop
    program, groups, lane = program_number(first_program), tl.cdiv(rows, ROWS), thread % 32
    first, slot = program // groups * CHANNELS, program % groups * ROWS + thread // 32
    flat = tl.minimum(slot, rows - 1)
    row, part = flat // PARTS, (flat % PARTS).to(tl.int32)
    bin_z, bin_y, bin_x = part // ACROSS // BINS.height, part // ACROSS % BINS.height, part % ACROSS * 8 + lane // 4
    box = _read_box(boxes, scene, row, BINS, MODE)
    depth, height, width = _size(scene, 0), _size(scene, 1), _size(scene, 2)
    x = _sample(box.x, width, tl.minimum(bin_x, BINS.width - 1), lane % 4 // 2, MODE)
    left, by_left = tap(x, width, 0, False, MODE)
    right, by_right = tap(x, width, 1, False, MODE)
    voxel_x, by_x = tl.where(lane % 2 == 0, left, right), tl.where(lane % 2 == 0, by_left, by_right)
    plane = volume + _channel_offsets(strides, box.image, first, MODE)
    voxels: tl.tuple = ()
    weights: tl.tuple = ()
    counts: tl.tuple = ()
    for visit in tl.static_range(4):
        z, y = _sample(box.z, depth, bin_z, visit // 2, MODE), _sample(box.y, height, bin_y, visit % 2, MODE)
        counts += (box.live & (z.gain != 0) & (y.gain != 0) & (x.gain != 0),)
        for corner in tl.static_range(4):
            voxel_z, by_z = tap(z, depth, corner // 2, False, MODE)
            voxel_y, by_y = tap(y, height, corner % 2, False, MODE)
            voxels += (plane + _voxel_offsets(strides, voxel_z, voxel_y, voxel_x, MODE),)
            weights += (by_z * by_y * by_x,)
    place = row * out_strides.item + first * out_strides.channel + _bin_offsets(out_strides, bin_z, bin_y, bin_x, MODE)
    inside = (slot < rows) & (bin_x < BINS.width) & (lane % 4 == 0)
    out_step = widened(tl.zeros((), tl.int32), MODE.wide) + out_strides.channel
    for channel in tl.range(tl.minimum(CHANNELS, channels - first), loop_unroll_factor=1):
        sums, shift = tl.where(box.good, 0.0, float("nan")).to(MODE.total), channel * as_index(strides.channel, MODE)
        for visit in tl.static_range(4):
            value = sums
            for t in tl.static_range(4 * visit, 4 * visit + 4):
                value = tl.fma(tl.load(voxels[t] + shift).to(MODE.total), weights[t], value)
            sums = tl.where(counts[visit], value, sums)
        for bit in tl.static_range(2):
            sums += tl.gather(sums.reshape(ROWS, 32), (lane ^ (1 << bit)).reshape(ROWS, 32), 1).reshape(ROWS * 32)
        tl.store(out + place + channel * out_step, sums, inside)


@triton.jit
def _store_reach(
    place: tl.tensor,
    line: tl.tensor,
    axis: Axis,
    size: tl.tensor,
    live: tl.tensor,
    BINS: tl.constexpr,
    MODE: tl.constexpr,
) -> None:
    low, high = sample_range(axis, 0, BINS - 1, MODE)
    first, last = pixel_range(tl.where(live, low, 0.0), tl.where(live, high, 0.0), size, MODE)
    tl.store(place, first, mask=live)
    tl.store(place + line, last, mask=live)


@triton.jit
def roi3d_reach_kernel(
    boxes: tl.tensor,
    reach: tl.tensor,
    scene: Scene,
    MODE: tl.constexpr,
    BINS: tl.constexpr,
    BOXES: tl.constexpr,
    first_program: tl.tensor,
) -> None:
    """Fill `reach` [7, K]: a box's image, then the first and last voxel that it may touch along each axis.

    A box without samples gets the image −1 and nothing else. A program owns BOXES boxes.
    """
    count = as_index(scene.count, MODE)
    row = widened(program_number(first_program), MODE.wide) * BOXES + tl.arange(0, BOXES)
    box = _read_box(boxes, scene, tl.minimum(row, count - 1), BINS, MODE)
    live = box.live & (row < count)
    tl.store(reach + row, tl.where(live, box.image, -1), mask=row < count)
    _store_reach(reach + row + count, count, box.z, _size(scene, 0), live, BINS.depth, MODE)
    _store_reach(reach + row + 3 * count, count, box.y, _size(scene, 1), live, BINS.height, MODE)
    _store_reach(reach + row + 5 * count, count, box.x, _size(scene, 2), live, BINS.width, MODE)


@triton.jit
def _overlap(place: tl.tensor, line: tl.tensor, here: tl.tensor, corner: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    """Which of the boxes that are `here` reach a tile along one axis."""
    return (tl.load(place, here, 0) < corner + SIDE) & (tl.load(place + line, here, -1) >= corner)


@triton.jit
def _span(corner: tl.tensor, SIDE: tl.constexpr, MODE: tl.constexpr) -> tl.tuple:
    """The lowest and highest position from which a sample may touch a tile."""
    return (corner - 1).to(MODE.real), (corner + SIDE).to(MODE.real)


@triton.jit
def _weights(
    axis: Axis, size: tl.tensor, span: tl.tuple, voxel: tl.tensor, bin_index: tl.tensor, MODE: tl.constexpr
) -> tl.tensor:
    """[voxels, bins]: what each bin takes from each voxel, along one axis."""
    slack = 5e-7 * (tl.abs(axis.start) + tl.abs(axis.step) * (bin_index + 1))  # a huge box's samples are rounded
    first, trips = visits_between(axis, (span[0] - slack, span[1] + slack), bin_index, MODE)
    weights = tl.zeros((voxel.shape[0], bin_index.shape[0]), MODE.total)
    for trip in range(trips):
        term = weights_on(voxel, _sample(axis, size, bin_index, first + trip, MODE), size, False, MODE)
        weights += term if MODE.ratio > 0 else tl.where((first + trip < axis.visits)[None, :], term, 0.0)
    return weights


@triton.jit
def roi3d_tiles_kernel(
    boxes: tl.tensor,
    reach: tl.tensor,
    grad: tl.tensor,
    volume: tl.tensor,
    scene: Scene,
    channels: tl.tensor,
    strides: Strides,
    grad_strides: Strides,
    MODE: tl.constexpr,
    BINS: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
    LONG_SUMS: tl.constexpr,
    BOXES: tl.constexpr,
    CHANNELS: tl.constexpr,
    ENTRIES: tl.constexpr,
    first_program: tl.tensor,
) -> None:
    """Backward: a program owns a TILE of voxels and CHANNELS channels of the volume's gradient, so it needs no atomics.

    It looks at the reach of BOXES boxes at a time, and takes those that touch it in order. A box's bins that touch it
    go ENTRIES at a time: sums [channels, voxels] += grad [channels, entries] @ weights [entries, voxels].
    """
    count, depth, height, width = as_index(scene.count, MODE), _size(scene, 0), _size(scene, 1), _size(scene, 2)
    blocks, deep = tl.cdiv(channels, CHANNELS), tl.cdiv(depth, TILE.depth)
    down, across, program = tl.cdiv(height, TILE.height), tl.cdiv(width, TILE.width), program_number(first_program)
    tile, channel = program // blocks, widened(program % blocks * CHANNELS + tl.arange(0, CHANNELS), MODE.wide)
    image, front = tile // across // down // deep, tile // across // down % deep * TILE.depth
    top, left = tile // across % down * TILE.height, tile % across * TILE.width
    flat = tl.arange(0, TILE.depth * TILE.height * TILE.width)
    voxel_z, voxel_y = front + flat // (TILE.height * TILE.width), top + flat // TILE.width % TILE.height
    voxel_x = left + flat % TILE.width
    span_z, span_y = _span(front, TILE.depth, MODE), _span(top, TILE.height, MODE)
    span_x = _span(left, TILE.width, MODE)
    sums = tl.zeros((CHANNELS, TILE.depth * TILE.height * TILE.width), MODE.total)
    total, trip = sums, tl.zeros((), tl.int64)
    for first in range(0, count, BOXES):
        rows = widened(first + tl.arange(0, BOXES), MODE.wide)
        here = tl.load(reach + rows, rows < count, -1) == image
        hits = _overlap(reach + rows + count, count, here, front, TILE.depth)
        hits &= _overlap(reach + rows + 3 * count, count, here, top, TILE.height)
        hits &= _overlap(reach + rows + 5 * count, count, here, left, TILE.width)
        waiting = tl.where(hits, rows, count)
        for _ in range(tl.sum(hits.to(tl.int32))):
            row = tl.min(waiting)
            waiting = tl.where(rows == row, count, waiting)
            box = _read_box(boxes, scene, row, BINS, MODE)
            first_z, slices = bins_between(box.z, span_z, BINS.depth)
            first_y, lines = bins_between(box.y, span_y, BINS.height)
            first_x, columns = bins_between(box.x, span_x, BINS.width)
            entries = slices * lines * columns
            for start in range(0, entries, ENTRIES):
                entry = start + tl.arange(0, ENTRIES)
                mask = (channel < channels)[:, None] & (entry < entries)[None, :]
                entry = tl.minimum(entry, entries - 1)
                bin_z, bin_y = first_z + entry // columns // lines, first_y + entry // columns % lines
                bin_x = first_x + entry % columns
                place = row * grad_strides.item + channel[:, None] * grad_strides.channel
                place += _bin_offsets(grad_strides, bin_z, bin_y, bin_x, MODE)[None, :]
                values = tl.load(lanes_last(grad, place, not MODE.pooled_channels_last), mask, other=0)
                weights = _weights(box.z, depth, span_z, voxel_z, bin_z, MODE)
                weights *= _weights(box.y, height, span_y, voxel_y, bin_y, MODE)
                weights *= _weights(box.x, width, span_x, voxel_x, bin_x, MODE)
                sums = add_product(values.to(MODE.total), weights, sums, PRECISION)
                if LONG_SUMS:
                    total, sums = banked(total, sums, trip)
                    trip += 1
    if LONG_SUMS:
        sums += total
    out = volume + _channel_offsets(strides, image, channel, MODE)[:, None]
    out += _voxel_offsets(strides, voxel_z, voxel_y, voxel_x, MODE)[None, :]
    inside = (voxel_z < depth) & (voxel_y < height) & (voxel_x < width)
    tl.store(out, sums.to(volume.dtype.element_ty), mask=(channel < channels)[:, None] & inside[None, :])
