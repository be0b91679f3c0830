"""The step's kernels."""

import triton
import triton.language as tl

from ..blocks import program_number, revealed, root
from ..margin.kernels import read_parameter
from . import rounding, spec

DIGITS, MULTIPLIER, SEEDS = (tl.constexpr(x) for x in (spec.DIGITS, rounding.MULTIPLIER, rounding.SEEDS))
# The places of the factors that a step shares among its programs.
RUNS, UNSCALE, DECAY, BETA1, GAIN1, RATE, BETA2, GAIN2, UNBIAS, EPS, FACTORS = map(tl.constexpr, range(11))


@triton.jit
def _scrambled(x: tl.tensor) -> tl.tensor:
    """As `rounding.scrambled`."""
    x = x.to(tl.uint32)
    x = (x ^ (x >> 16)) * MULTIPLIER
    x = (x ^ (x >> 16)) * MULTIPLIER
    return x ^ (x >> 16)


@triton.jit
def _number(parameter: tl.tuple, DEFAULT: tl.constexpr) -> tl.tensor:
    """As a block of one float64."""
    zero = tl.zeros((1,), tl.int32)
    value = tl.full((1,), DEFAULT, tl.float64)
    if parameter is not None:
        value = read_parameter(parameter, zero, zero == 0, tl.float64)
    return value


@triton.jit
def step_prepare_kernel(
    rows: tl.tensor,
    places: tl.tensor,
    counter: tl.tensor,
    seeds: tl.tensor,
    factors: tl.tensor,
    numbers: tl.tuple,
    sizes: tl.tuple,
    first_program: tl.tensor,
    ADAMW: tl.constexpr,
    MAXIMIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program notes BLOCK of the gradient's `rows` [n] in `places` [table rows], each as its position plus 1.

    The first program also works out `factors` [FACTORS], takes `seeds` [SEEDS] from `counter` [DIGITS], and moves that
    on. `numbers` are those of `spec.NUMBERS`; `sizes` are n, the table's rows, and the strides of `rows` and `counter`.
    """
    program = program_number(first_program)
    if places is not None:
        own = program.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        row = tl.load(rows + own * revealed(sizes[2]), own < revealed(sizes[0]), -1)
        tl.store(places + row, (own + 1).to(places.dtype.element_ty), (row >= 0) & (row < revealed(sizes[1])))
    if program == 0:
        shared = factors + tl.arange(0, 1)
        runs = _number(numbers[1], 0.0) == 0
        beta1, decay, lr = _number(numbers[6], 0.0), _number(numbers[7], 0.0), _number(numbers[8], 0.0)
        tl.store(shared + RUNS, runs.to(tl.float64))
        tl.store(shared + UNSCALE, (-1.0 if MAXIMIZE else 1.0) / _number(numbers[0], 1.0))
        tl.store(shared + BETA1, beta1)
        if ADAMW:
            step, beta2 = _number(numbers[2], 0.0), _number(numbers[3], 0.0)
            tl.store(shared + DECAY, 1 - lr * decay)
            tl.store(shared + GAIN1, 1 - beta1)
            tl.store(shared + RATE, lr / (1 - tl.exp(step * tl.log(beta1))))
            tl.store(shared + BETA2, beta2)
            tl.store(shared + GAIN2, 1 - beta2)
            tl.store(shared + UNBIAS, 1 / root(1 - tl.exp(step * tl.log(beta2))))
            tl.store(shared + EPS, _number(numbers[4], 0.0))
        else:
            tl.store(shared + DECAY, decay)
            tl.store(shared + GAIN1, 1 - _number(numbers[5], 0.0))
            tl.store(shared + RATE, lr)
        if counter is not None:
            digits, shifts = counter + tl.arange(0, DIGITS) * revealed(sizes[3]), 8 * tl.arange(0, DIGITS).to(tl.int64)
            number = tl.sum(tl.load(digits).to(tl.float32).to(tl.int64) << shifts)
            base = _scrambled(number.to(tl.uint32) ^ _scrambled(number >> 32))
            hashed = _scrambled(base + tl.arange(0, SEEDS).to(tl.uint32))
            tl.store(seeds + tl.arange(0, SEEDS), hashed.to(tl.int32, bitcast=True))
            tl.debug_barrier()  # every warp reads the digits, and one writes them
            tl.store(digits, (((number + runs.to(tl.int64)) >> shifts) & 255).to(tl.float32))


@triton.jit
def _at(base: tl.tensor, row: tl.tensor, column: tl.tensor, STRIDES: tl.constexpr, TABLE: tl.constexpr) -> tl.tensor:
    return base + row * STRIDES[TABLE][0] + column.to(tl.int64) * STRIDES[TABLE][1]


@triton.jit
def _quick_root(x: tl.tensor) -> tl.tensor:
    """Within a unit in the last place. The exact one calls a subroutine, and `tl.sqrt` takes a denormal for 0."""
    tiny = x < 2.0**-100
    return tl.sqrt(x * tl.where(tiny, 2.0**64, 1.0)) * tl.where(tiny, 2.0**-32, 1.0)


@triton.jit
def _word(seeds: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """32 random bits for each entry, as in `rounding.Rounding`."""
    of_rows, of_columns = tl.load(seeds).to(tl.uint32, bitcast=True), tl.load(seeds + 1).to(tl.uint32, bitcast=True)
    return _scrambled(of_rows ^ row.to(tl.uint32)) ^ _scrambled(of_columns ^ column.to(tl.uint32))


@triton.jit
def _store(pointers: tl.tensor, x: tl.tensor, inside: tl.tensor, noise: tl.tensor, ROUNDED: tl.constexpr) -> None:
    if ROUNDED and pointers.dtype.element_ty == tl.bfloat16:
        # A GPU's NaN has every bit set, so a carry would turn it into 0.
        bits = tl.where(x != x, 0x7FC00000, x.to(tl.uint32, bitcast=True)) + noise
        tl.store(pointers, (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True), inside)
    else:
        tl.store(pointers, x.to(pointers.dtype.element_ty), inside)


@triton.jit
def step_kernel(
    parameter: tl.tensor,
    mean: tl.tensor,
    squares: tl.tensor,
    largest: tl.tensor,
    grad: tl.tensor,
    rows: tl.tensor,
    places: tl.tensor,
    seeds: tl.tensor,
    factors: tl.tensor,
    sizes: tl.tuple,
    first_program: tl.tensor,
    STRIDES: tl.constexpr,
    DEPTH: tl.constexpr,
    NESTEROV: tl.constexpr,
    ROUNDED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program owns ROWS × COLUMNS entries of each table [table rows, DEPTH], and reads and writes them once.

    With `rows`, they are rows of `grad` [n, DEPTH], which that places in the tables. If not, they are the tables' own,
    and `places`, if there is one, finds their gradient. `sizes` are n, the table's rows, the stride of `rows`, and the
    number of the first row. STRIDES has those of the four tables and of `grad`.
    """
    REAL: tl.constexpr = factors.dtype.element_ty
    ACROSS: tl.constexpr = (DEPTH + COLUMNS - 1) // COLUMNS
    program = program_number(first_program)
    row = (program // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = program % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    source = row
    if rows is not None:
        row = tl.load(rows + source * revealed(sizes[2]), source < revealed(sizes[0]), -1)
    live = (row >= 0) & (row < revealed(sizes[1]))
    if places is not None:
        source = tl.load(places + row, live, 0).to(tl.int64) - 1
    inside = live & (column < DEPTH) & (tl.load(factors + RUNS) != 0)

    # All loads come before any store, which the compiler would not let a later load pass.
    at = _at(parameter, row, column, STRIDES, 0)
    x = tl.load(at, inside, 0).to(REAL)
    g = tl.load(_at(grad, source, column, STRIDES, 4), inside & (source >= 0), 0).to(REAL)
    if mean is not None:
        at_mean = _at(mean, row, column, STRIDES, 1)
        m = tl.load(at_mean, inside, 0).to(REAL)
    if squares is not None:
        at_squares = _at(squares, row, column, STRIDES, 2)
        v = tl.load(at_squares, inside, 0).to(REAL)
    if largest is not None:
        at_largest = _at(largest, row, column, STRIDES, 3)
        top = tl.load(at_largest, inside, 0).to(REAL)
    first, second = 0, 0
    if ROUNDED:
        place = row + revealed(sizes[3])
        first = _word(seeds, place, column)
        if squares is not None:
            second = _word(seeds + 2, place, column)

    g *= tl.load(factors + UNSCALE)
    decay, beta1 = tl.load(factors + DECAY), tl.load(factors + BETA1)
    gain1, rate = tl.load(factors + GAIN1), tl.load(factors + RATE)
    if squares is not None:
        m += gain1 * (g - m)
        v = tl.load(factors + BETA2) * v + tl.load(factors + GAIN2) * g * g
        top = v if largest is None else tl.maximum(top, v, propagate_nan=tl.PropagateNan.ALL)
        x = x * decay - rate * m / (_quick_root(top) * tl.load(factors + UNBIAS) + tl.load(factors + EPS))
    else:
        g = tl.where(decay != 0, g + decay * x, g)  # an infinite entry stays one
        if mean is not None:
            m = beta1 * m + gain1 * g
            g = g + beta1 * m if NESTEROV else m
        x -= rate * g

    _store(at, x, inside, first >> 16, ROUNDED)
    if mean is not None:
        _store(at_mean, m, inside, first & 0xFFFF, ROUNDED)
    if squares is not None:
        _store(at_squares, v, inside, second >> 16, ROUNDED)
    if largest is not None:
        _store(at_largest, top, inside, second >> 16, ROUNDED)
