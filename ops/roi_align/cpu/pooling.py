"""One box, forward and backward, over some channels. `zero` says whether they go one by one or as a vector.

For a vector, the map and the pooled array must both be channels-last and in the summing type.
"""

from typing import Any, NamedTuple

import numpy as np

from ...boxes.cpu.axis import Record, X, Y, sample, tap
from ...boxes.cpu.memory import (
    add_product,
    compiled,
    inlined,
    lanes,
    lesser,
    load,
    load_number,
    read,
    store_number,
    write,
)


class View(NamedTuple):
    """Some channels of one image or box. Steps are in bytes."""

    address: int
    channel: int
    row: int
    column: int
    kind: int


class Work(NamedTuple):
    """A thread's small arrays. All but the first two have an item per lane."""

    y_ends: np.ndarray  # unsigned, which spares each index a test of its sign
    x_ends: np.ndarray
    values: np.ndarray  # in the summing type, which `kind` names
    best: np.ndarray
    winners: np.ndarray
    kind: int


@inlined
def at(view: View, channel: int, row: int, column: int) -> int:
    return view.address + channel * view.channel + row * view.row + column * view.column


@compiled
def pool_separable(
    mode: Record, ys: np.ndarray, xs: np.ndarray, work: Work, source: View, out: View, count: int, zero: Any
) -> None:
    y_ends, x_ends = work.y_ends, work.x_ends
    for channel in range(0, count, lanes(zero)):
        plane = at(source, channel, 0, 0)
        for bin_y in range(mode.bins[Y]):
            for bin_x in range(mode.bins[X]):
                total = zero
                for i in range(y_ends[bin_y], y_ends[bin_y + 1]):
                    line, row = zero, plane + ys[i].offset
                    for j in range(x_ends[bin_x], x_ends[bin_x + 1]):
                        line = add_product(line, read(row + xs[j].offset, source.kind, zero), xs[j].weight)
                    total = add_product(total, line, ys[i].weight)
                write(at(out, channel, bin_y, bin_x), out.kind, total)


@compiled
def scatter_separable(
    mode: Record, ys: np.ndarray, xs: np.ndarray, work: Work, target: View, grad: View, count: int, zero: Any
) -> None:
    y_ends, x_ends = work.y_ends, work.x_ends
    for channel in range(0, count, lanes(zero)):
        plane = at(target, channel, 0, 0)
        for bin_y in range(mode.bins[Y]):
            for bin_x in range(mode.bins[X]):
                value = read(at(grad, channel, bin_y, bin_x), grad.kind, zero)
                for i in range(y_ends[bin_y], y_ends[bin_y + 1]):
                    row, weight = plane + ys[i].offset, ys[i].weight
                    for j in range(x_ends[bin_x], x_ends[bin_x + 1]):
                        _add_to(row + xs[j].offset, target.kind, value, weight * xs[j].weight)


@inlined
def _add_to(address: int, kind: int, value: Any, weight: float) -> None:
    write(address, kind, add_product(read(address, kind, value), value, weight))


@compiled
def pool_samples(
    mode: Record,
    y: Record,
    x: Record,
    work: Work,
    source: View,
    out: View,
    winners: View,
    given: bool,
    count: int,
    zero: Any,
) -> None:
    """For rotated boxes, and for a maximum, whose `winners` are either given or written."""
    values, best, winner, used = work.values, work.best, work.winners, lesser(count, lanes(zero))
    for channel in range(0, count, lanes(zero)):
        for flat in range(mode.bins[Y] * mode.bins[X]):
            bin_y, bin_x = divmod(flat, mode.bins[X])
            for lane in range(used if given else 0):
                winner[lane], best[lane] = load_number(at(winners, channel + lane, bin_y, bin_x), winners.kind), 0
            total = zero
            for visit_y in range(y.visits):
                line = zero
                for visit_x in range(x.visits):
                    (on_y, on_x), value = sample(mode, y, x, bin_y, bin_x, visit_y, visit_x), zero
                    for i in range(mode.taps if on_y[1] and on_x[1] else 0):
                        row, by_row = tap(mode, y, Y, on_y, i)
                        for j in range(mode.taps):
                            column, by_column = tap(mode, x, X, on_x, j)
                            pixel = read(at(source, channel, row, column), source.kind, zero)
                            value = add_product(value, pixel, by_row * by_column)
                    line, number = add_product(line, value, 1.0), visit_y * x.visits + visit_x
                    if not mode.maximum:
                        continue
                    write(values.ctypes.data, work.kind, value)
                    for lane in range(used):
                        # The first sample wins a tie, and the first NaN wins for good.
                        higher = (number == 0) | (~(values[lane] <= best[lane]) & (best[lane] == best[lane]))
                        wins = winner[lane] == number if given else higher
                        best[lane], winner[lane] = (
                            (values[lane] if wins else best[lane]),
                            (number if wins else winner[lane]),
                        )
                total = add_product(total, line, 1.0)
            result = read(best.ctypes.data, work.kind, zero) if mode.maximum else total
            write(at(out, channel, bin_y, bin_x), out.kind, result)
            for lane in range(used if mode.maximum and not given else 0):
                store_number(at(winners, channel + lane, bin_y, bin_x), winners.kind, winner[lane])


@compiled
def scatter_samples(
    mode: Record, y: Record, x: Record, work: Work, target: View, grad: View, winners: View, count: int, zero: Any
) -> None:
    values, upstream, winner, used = work.values, work.best, work.winners, lesser(count, lanes(zero))
    for channel in range(0, count, lanes(zero)):
        for flat in range(mode.bins[Y] * mode.bins[X]):
            bin_y, bin_x = divmod(flat, mode.bins[X])
            for lane in range(used):
                values[lane] = upstream[lane] = load(at(grad, channel + lane, bin_y, bin_x), grad.kind)
                if mode.maximum:
                    winner[lane] = load_number(at(winners, channel + lane, bin_y, bin_x), winners.kind)
            for number in range(y.visits * x.visits):
                chosen = not mode.maximum
                for lane in range(used if mode.maximum else 0):
                    values[lane] = upstream[lane] if winner[lane] == number else 0
                    chosen |= winner[lane] == number
                if not chosen:
                    continue
                on_y, on_x = sample(mode, y, x, bin_y, bin_x, number // x.visits, number % x.visits)
                value = read(values.ctypes.data, work.kind, zero)
                for i in range(mode.taps if on_y[1] and on_x[1] else 0):
                    row, by_row = tap(mode, y, Y, on_y, i)
                    for j in range(mode.taps):
                        column, by_column = tap(mode, x, X, on_x, j)
                        _add_to(at(target, channel, row, column), target.kind, value, by_row * by_column)
