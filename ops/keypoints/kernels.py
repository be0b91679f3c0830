"""The kernel that locates keypoints. An `axis` holds its cells, their stride, and the box's pixels."""

import triton
import triton.language as tl

from ..blocks import divide, program_number, revealed
from . import spec

MOST_SIDE = tl.constexpr(spec.MOST_SIDE)
NOWHERE = tl.constexpr(spec.MOST_SIDE**2)
SHRINK = tl.constexpr(spec.SHRINK)
OVERSHOOT = tl.constexpr(spec.OVERSHOOT_2D)


@triton.jit
def _offset(cell: tl.tensor, axis: tl.tuple) -> tl.tensor:
    """The cells at the ends repeat, so no load needs a mask."""
    return tl.minimum(tl.maximum(cell, 0), axis[0] - 1) * axis[1]


@triton.jit
def _value(pointers: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    return tl.load(pointers).to(REAL) * SHRINK


@triton.jit
def _first_pixel(span: tl.tensor, axis: tl.tuple) -> tl.tensor:
    """In this span or a later one. Past the last, that is the number of pixels."""
    cells, _, pixels = axis
    return tl.minimum(tl.maximum((2 * span - 1) * pixels + cells - 1, 0) // (2 * cells), pixels)


@triton.jit
def _taps(pixel: tl.tensor, axis: tl.tuple, REAL: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The nearest cell, the step from there towards the pixel, and the distance."""
    cells, _, pixels = axis
    at = (2 * pixel + 1) * cells + pixels
    rest = at % (2 * pixels)
    back = (rest > pixels).to(tl.int32)
    distance = divide(tl.minimum(rest, 2 * pixels - rest).to(REAL), (2 * pixels).to(REAL))
    return at // (2 * pixels) - 1 + back, 1 - 2 * back, distance


@triton.jit
def _blend(behind: tl.tensor, near: tl.tensor, ahead: tl.tensor, far: tl.tensor, t: tl.tensor) -> tl.tensor:
    lobes = -0.75 * t * (1 - t) * ((behind - near) * (1 - t) + (far - near) * t)
    midway = (near + ahead) * 0.5 + (0.09375 * (near - behind) + 0.09375 * (ahead - far))
    return tl.where(t == 0.5, midway, near + (lobes + (ahead - near) * (t * (0.75 + t * (1.5 - 1.25 * t)))))


@triton.jit
def _along_row(line: tl.tensor, taps: tl.tuple, across: tl.tuple) -> tl.tensor:
    cell, step, t = taps
    behind, near = _value(line + _offset(cell - step, across), t.dtype), _value(line + _offset(cell, across), t.dtype)
    ahead = _value(line + _offset(cell + step, across), t.dtype)
    return _blend(behind, near, ahead, _value(line + _offset(cell + 2 * step, across), t.dtype), t)


@triton.jit
def _resized(
    heatmap: tl.tensor, row: tl.tensor, column: tl.tensor, down: tl.tuple, across: tl.tuple, REAL: tl.constexpr
) -> tl.tensor:
    taps = _taps(column, across, REAL)
    cell, step, t = _taps(row, down, REAL)
    behind = _along_row(heatmap + _offset(cell - step, down), taps, across)
    near = _along_row(heatmap + _offset(cell, down), taps, across)
    ahead = _along_row(heatmap + _offset(cell + step, down), taps, across)
    return _blend(behind, near, ahead, _along_row(heatmap + _offset(cell + 2 * step, down), taps, across), t)


@triton.jit
def _first_largest(values: tl.tensor, places: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    top = tl.max(values)
    return top, tl.min(tl.where(values == top, places, NOWHERE))


@triton.jit
def _highest_cell(
    heatmap: tl.tensor, down: tl.tuple, across: tl.tuple, REAL: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Its value, which is infinite if any cell is not finite, and its place."""
    best, places = tl.full((ROWS, COLUMNS), -float("inf"), REAL), tl.zeros((ROWS, COLUMNS), tl.int32)
    for top in range(0, down[0], ROWS):
        for left in range(0, across[0], COLUMNS):
            row = tl.minimum(top + tl.arange(0, ROWS), down[0] - 1)[:, None]
            column = tl.minimum(left + tl.arange(0, COLUMNS), across[0] - 1)[None, :]
            values = _value(heatmap + row * down[1] + column * across[1], REAL)
            values = tl.where(tl.abs(values) < float("inf"), values, float("inf"))
            places = tl.where(values > best, row * across[0] + column, places)
            best = tl.maximum(values, best)
    return _first_largest(best, places)


@triton.jit
def _bounds(
    heatmap: tl.tensor, row: tl.tensor, column: tl.tensor, down: tl.tuple, across: tl.tuple, REAL: tl.constexpr
) -> tl.tensor:
    """What no pixel in these spans can pass."""
    most = _value(heatmap + _offset(row, down) + _offset(column, across), REAL)
    least = most
    for i in tl.static_range(-2, 2):
        for j in tl.static_range(-2, 2):
            values = _value(heatmap + _offset(row + i, down) + _offset(column + j, across), REAL)
            most, least = tl.maximum(most, values), tl.minimum(least, values)
    return most + OVERSHOOT * (most - least)


@triton.jit
def _search(
    heatmap: tl.tensor,
    rows: tl.tuple,
    columns: tl.tuple,
    down: tl.tuple,
    across: tl.tuple,
    REAL: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The first largest pixel of a rectangle, whose `rows` and `columns` are each a start and an end."""
    best, places = tl.full((ROWS, COLUMNS), -float("inf"), REAL), tl.zeros((ROWS, COLUMNS), tl.int32)
    for top in range(rows[0], rows[1], ROWS):
        for left in range(columns[0], columns[1], COLUMNS):
            row = tl.minimum(top + tl.arange(0, ROWS), rows[1] - 1)[:, None]
            column = tl.minimum(left + tl.arange(0, COLUMNS), columns[1] - 1)[None, :]
            values = _resized(heatmap, row, column, down, across, REAL)
            places = tl.where(values > best, row * across[2] + column, places)
            best = tl.maximum(values, best)
    return _first_largest(best, places)


@triton.jit
def keypoints_kernel(
    heatmaps: tl.tensor,
    boxes: tl.tensor,
    points: tl.tensor,
    peaks: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    box_strides: tl.tuple,
    SIDES: tl.constexpr,
    GEOMETRY: tl.constexpr,
    CELL_ROWS: tl.constexpr,
    CELL_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDE: tl.constexpr,
    first_program: tl.tensor,
) -> None:
    """A program owns one of the `heatmaps` [K, P, h, w], and writes its entry of `points` [K, P, 2] and `peaks` [K, P].

    The pixel at the highest cell is a floor for the peak. In each tile of spans, only the rectangle around those whose
    bound reaches the floor is resized. `sizes` holds P, h and w. They and all strides are `launch.opaque`.
    """
    REAL: tl.constexpr = peaks.dtype.element_ty
    program, count = program_number(first_program).to(tl.int64), revealed(sizes[0])
    heatmap = heatmaps + program // count * revealed(strides[0]) + program % count * revealed(strides[1])
    row_stride, column_stride = revealed(strides[2]), revealed(strides[3])
    if not WIDE:
        row_stride, column_stride = row_stride.to(tl.int32), column_stride.to(tl.int32)

    box, step = boxes + program // count * revealed(box_strides[0]), revealed(box_strides[1])
    x1, y1 = tl.load(box).to(SIDES), tl.load(box + step).to(SIDES)
    x2, y2 = tl.load(box + 2 * step).to(SIDES), tl.load(box + 3 * step).to(SIDES)
    good = (tl.abs(x1) < float("inf")) & (tl.abs(y1) < float("inf")) & (x2 - x1 <= MOST_SIDE)
    good &= (tl.abs(x2) < float("inf")) & (tl.abs(y2) < float("inf")) & (y2 - y1 <= MOST_SIDE)
    width, height = tl.where(good & (x2 - x1 > 1), x2 - x1, 1.0), tl.where(good & (y2 - y1 > 1), y2 - y1, 1.0)
    down = revealed(sizes[1]).to(tl.int32), row_stride, tl.ceil(height).to(tl.int32)
    across = revealed(sizes[2]).to(tl.int32), column_stride, tl.ceil(width).to(tl.int32)

    highest, cell = _highest_cell(heatmap, down, across, REAL, CELL_ROWS, CELL_COLUMNS)
    good &= highest < float("inf")
    start_row = (2 * (cell // across[0]) + 1) * down[2] // (2 * down[0])
    start_column = (2 * (cell % across[0]) + 1) * across[2] // (2 * across[0])
    # The search finds that pixel again. Code for a scalar may round differently, so the floor decides no tie.
    floor = _resized(heatmap, start_row, start_column, down, across, REAL)
    best, place = tl.full((), -float("inf"), REAL), start_row * across[2] + start_column
    for top in range(0, tl.where(good, down[0] + 1, 0), CELL_ROWS):
        for left in range(0, across[0] + 1, CELL_COLUMNS):
            row = tl.minimum(top + tl.arange(0, CELL_ROWS), down[0])[:, None]
            column = tl.minimum(left + tl.arange(0, CELL_COLUMNS), across[0])[None, :]
            y, y_end = _first_pixel(row, down), _first_pixel(row + 1, down)
            x, x_end = _first_pixel(column, across), _first_pixel(column + 1, across)
            bound = _bounds(heatmap, row, column, down, across, REAL)
            may_win = (bound > best) | ((bound == best) & (y * across[2] + x < place))
            may_win &= (bound >= floor) & (y < y_end) & (x < x_end)
            bottom = tl.max(tl.where(may_win, y_end, 0))
            if bottom > 0:
                rows = tl.min(tl.where(may_win, y, MOST_SIDE)), bottom
                columns = tl.min(tl.where(may_win, x, MOST_SIDE)), tl.max(tl.where(may_win, x_end, 0))
                value, found = _search(heatmap, rows, columns, down, across, REAL, ROWS, COLUMNS)
                place = tl.where((value > best) | ((value == best) & (found < place)), found, place)
                best = tl.maximum(value, best)

    point_x = ((place % across[2]).to(GEOMETRY) + 0.5) * divide(width.to(GEOMETRY), across[2].to(GEOMETRY))
    point_y = ((place // across[2]).to(GEOMETRY) + 0.5) * divide(height.to(GEOMETRY), down[2].to(GEOMETRY))
    tl.store(points + 2 * program, tl.where(good, point_x + x1.to(GEOMETRY), float("nan")).to(REAL))
    tl.store(points + 2 * program + 1, tl.where(good, point_y + y1.to(GEOMETRY), float("nan")).to(REAL))
    tl.store(peaks + program, tl.where(good, tl.maximum(best, floor) * (1 / SHRINK), float("nan")))
