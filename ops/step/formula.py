"""The step in PyTorch's array functions, a chunk of rows at a time."""

from collections.abc import Callable, Iterator
from typing import Protocol

from ..arrays import Arrays
from ..primitive import Tensor, accumulator
from .rounding import Rounding, from_digits, to_digits
from .spec import Inputs, Options


class Optimising(Arrays, Protocol):
    def optimiser(self, options: Options, given: Inputs) -> Callable[[Tensor, list[Tensor]], None]:
        """The framework's own step, for a gradient and contiguous rows of each table."""


def _dense(xp: Arrays, given: Inputs, length: int, real: str) -> Iterator[Tensor]:
    """The gradient of each chunk of the table's rows."""
    (count, depth), grad = given.parameter.shape, given.grad
    if given.rows is None:
        yield from grad.split(length)
        return
    places = given.rows.new_full((count,), len(grad)).index_copy_(0, given.rows, xp.arange(len(grad), grad))
    if not grad.is_cpu:  # the other rows read one of zeros, so that the host need not wait to learn which they are
        grad = xp.np.concatenate([grad, xp.zeros((1, depth), xp.dtype(grad), grad)])
        yield from (grad.index_select(0, own) for own in places.split(length))
        return
    room = xp.zeros((min(length, count), depth), real, grad)
    for own in places.split(length):
        some = (own < len(grad)).nonzero()[:, 0]
        yield room[: len(own)].index_copy_(0, some, xp.cast(grad.index_select(0, own[some]), real))
        room.index_fill_(0, some, 0)


def _chunks(xp: Arrays, options: Options, given: Inputs, real: str) -> Iterator[tuple[slice, Tensor, list[Tensor]]]:
    """Some of the step's rows, their gradient, and those rows of each table, where a write reaches the table."""
    (count, depth), tables = given.parameter.shape, given.tables
    is_lazy, is_copied = given.rows is not None and options.lazy, xp.dtype(given.parameter) != real
    length = max(xp.entries // (4 if is_lazy or is_copied else 1) // depth, 1)  # copies should stay in a CPU's cache
    if not is_lazy:
        for first, grad in zip(range(0, count, length), _dense(xp, given, length, real), strict=False):
            yield (own := slice(first, first + length)), grad, [x[own] for x in tables]
        return
    for first in range(0, len(given.rows), length):
        rows = given.rows[own := slice(first, first + length)]
        parts = [table.index_select(0, rows) for table in tables]
        yield own, given.grad[own], parts
        for table, part in zip(tables, parts, strict=True):
            table.index_copy_(0, rows, part)


def optimizer_step(xp: Optimising, options: Options, *inputs: Tensor) -> list[Tensor]:
    given, rounding = Inputs(*inputs), None
    (count, depth), real = given.parameter.shape, accumulator(*map(xp.dtype, given.tables))
    if given.counter is not None:
        number = from_digits(xp, given.counter)
        given.counter.copy_(to_digits(xp, number + (1 if given.found_inf is None else given.found_inf == 0)))
        rows = given.rows if options.lazy and given.rows is not None else xp.arange(count, number)
        rounding = Rounding(xp, number, rows + options.first_row, depth) if real == "float32" else None
    optimise = xp.optimiser(options, given)
    for own, grad, parts in _chunks(xp, options, given, real) if depth else ():
        grad, *wide = [xp.cast(x, real).contiguous() for x in (grad, *parts)]
        optimise(grad if given.grad_scale is None else grad / given.grad_scale, wide)
        for table, (part, result) in enumerate(zip(parts, wide, strict=True)):
            if rounding and xp.dtype(part) == "bfloat16":
                rounding.store(part, result, table, own)
            elif result is not part:
                part.copy_(result)
    return []
