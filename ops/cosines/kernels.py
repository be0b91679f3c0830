"""The centres' norms, and a tile of cosines on tensor cores.

A launch covers one `Chunk` of the classes. `centres` is a normalised copy of the chunk in the operands' type, or else
(SHAPE.direct) the weight itself, which is rounded to that type as it is read.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..blocks import product, program_number, revealed, widened
from .rows import Problem, inverse_norm


class Chunk(NamedTuple):
    """`first` and `classes` are `launch.opaque`; `width` is the row stride of the chunk's scratch, in centres."""

    first: tl.tensor
    classes: tl.tensor
    width: tl.tensor


@triton.jit
def load_rows(
    matrix: tl.tensor,
    row: tl.tensor,
    stride: tl.tensor,
    first: tl.tensor,
    DEPTH: tl.constexpr,
    SHAPE: tl.constexpr,
    LAST_USE: tl.constexpr = False,
) -> tl.tensor:
    """[rows, DEPTH] of an operand, from column `first`."""
    column = (first + tl.arange(0, DEPTH))[None, :]
    pointers = matrix + widened(row, SHAPE.wide)[:, None] * stride + column
    if SHAPE.padded_depth % DEPTH == 0:
        block = tl.load(pointers, eviction_policy="evict_first" if LAST_USE else "")
    else:
        block = tl.load(
            pointers, mask=column < SHAPE.padded_depth, other=0, eviction_policy="evict_first" if LAST_USE else ""
        )
    return block


@triton.jit
def load_centres(
    centres: tl.tensor,
    local: tl.tensor,
    first: tl.tensor,
    problem: Problem,
    chunk: Chunk,
    DEPTH: tl.constexpr,
    SHAPE: tl.constexpr,
    LAST_USE: tl.constexpr = False,
) -> tl.tensor:
    """Centres by their place in the chunk; one past its end reads the last."""
    local = tl.minimum(local, revealed(chunk.classes).to(tl.int32) * SHAPE.sub_centers - 1)
    if SHAPE.direct:
        row = local + revealed(chunk.first).to(tl.int32) * SHAPE.sub_centers
        block = load_rows(centres, row, problem.weight_strides[0], first, DEPTH, SHAPE, LAST_USE)
    else:
        block = load_rows(centres, local, SHAPE.padded_depth, first, DEPTH, SHAPE)
    return block


@triton.jit
def norm_places(
    inverse_norms: tl.tensor, local: tl.tensor, chunk: Chunk, SHAPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where these centres' inverse norms are, and which of the centres exist."""
    first, count = revealed(chunk.first).to(tl.int32), revealed(chunk.classes).to(tl.int32)
    return inverse_norms + (first * SHAPE.sub_centers + local), local < count * SHAPE.sub_centers


@triton.jit
def load_weight(
    weight: tl.tensor, local: tl.tensor, column: tl.tensor, problem: Problem, chunk: Chunk, SHAPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Unrounded centres, their rows in the weight, and the mask."""
    row = widened(revealed(chunk.first).to(tl.int32) * SHAPE.sub_centers + local, SHAPE.wide)[:, None]
    mask = (local < revealed(chunk.classes).to(tl.int32) * SHAPE.sub_centers)[:, None] & (column < SHAPE.depth)[None, :]
    place = row * problem.weight_strides[0] + widened(column, SHAPE.wide)[None, :] * problem.weight_strides[1]
    return tl.load(weight + place, mask, other=0).to(SHAPE.real), row, mask


@triton.jit
def loss_norms_kernel(
    weight: tl.tensor,
    inverse_norms: tl.tensor,
    centres: tl.tensor,
    problem: Problem,
    chunk: Chunk,
    SHAPE: tl.constexpr,
    CENTRES: tl.constexpr,
    DEPTH: tl.constexpr,
    first_program: tl.tensor,
) -> None:
    """A program owns CENTRES centres. It writes their inverse norms, their normalised copies, or both."""
    local = program_number(first_program) * CENTRES + tl.arange(0, CENTRES)
    squares = tl.zeros((CENTRES, DEPTH), SHAPE.real)
    for first in range(0, SHAPE.depth, DEPTH):
        w = load_weight(weight, local, first + tl.arange(0, DEPTH), problem, chunk, SHAPE)[0]
        squares += w * w
    inverse = inverse_norm(tl.sum(squares, 1))
    exists = local < revealed(chunk.classes).to(tl.int32) * SHAPE.sub_centers
    if inverse_norms is not None:
        tl.store(norm_places(inverse_norms, local, chunk, SHAPE)[0], inverse, exists)
    if centres is not None:
        for first in range(0, SHAPE.padded_depth, DEPTH):
            column = first + tl.arange(0, DEPTH)
            unit = load_weight(weight, local, column, problem, chunk, SHAPE)[0] * inverse[:, None]
            place = widened(local, SHAPE.wide)[:, None] * SHAPE.padded_depth + column[None, :]
            tl.store(centres + place, unit, exists[:, None] & (column < SHAPE.padded_depth)[None, :])


@triton.jit
def tile_cosines(
    units: tl.tensor,
    centres: tl.tensor,
    inverse_norms: tl.tensor,
    row: tl.tensor,
    local: tl.tensor,
    factor: tl.tensor,
    problem: Problem,
    chunk: Chunk,
    MAKE_NORMS: tl.constexpr,
    DEPTH: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """[rows, classes]: `factor` times each class's largest cosine, and the sub-centre that has it."""
    row = tl.minimum(row, revealed(problem.rows).to(tl.int32) - 1)
    best = tl.zeros((row.shape[0], local.shape[0]), SHAPE.real)
    winner = tl.zeros(best.shape, tl.int32)
    for sub in range(SHAPE.sub_centers):
        centre = local * SHAPE.sub_centers + sub
        places, exists = norm_places(inverse_norms, centre, chunk, SHAPE)
        if SHAPE.direct and not MAKE_NORMS:
            inverse = tl.load(places, exists, other=0)
        sums = tl.zeros(best.shape, SHAPE.real)
        squares = tl.zeros((local.shape[0], DEPTH // 8), SHAPE.real)
        for first in range(0, SHAPE.padded_depth, DEPTH):
            w = load_centres(centres, centre, first, problem, chunk, DEPTH, SHAPE)
            e = load_rows(units, row, SHAPE.padded_depth, first, DEPTH, SHAPE)
            sums = product(e, tl.trans(w.to(e.dtype)), sums, SHAPE.precision)
            if MAKE_NORMS:  # saves a pass over the weight, which is most of the time at a small batch
                # A second load, which the eviction policy keeps from being merged with the first. When a pipelined
                # operand has another use, Triton 3.6 refills its buffer while the tensor cores are still reading it.
                again = load_centres(centres, centre, first, problem, chunk, DEPTH, SHAPE, True)
                pieces = tl.reshape(again, (local.shape[0], DEPTH // 8, 8)).to(SHAPE.real)
                squares += tl.sum(pieces * pieces, 2)
        if MAKE_NORMS:
            inverse = inverse_norm(tl.sum(squares, 1))
            tl.store(places, inverse, exists)
        if SHAPE.sub_centers == 1:
            best = sums * ((inverse * factor)[None, :] if SHAPE.direct else factor)
        else:
            if SHAPE.direct:
                sums *= inverse[None, :]
            wins = (sub == 0) | (sums > best) | (sums != sums)
            best, winner = tl.where(wins, sums, best), tl.where(wins, sub, winner)
    if SHAPE.sub_centers > 1:
        best *= factor
    return best, winner
