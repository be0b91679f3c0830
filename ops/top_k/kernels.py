"""The kernels that find each row's K nearest classes, on the loss's products. SHAPE is a `cosines.rows.Shape`.

The classes are split among several programs. Each keeps its own K best for a row in `kept`, a pair of
[B, splits, SLOTS] arrays of cosines and classes, and a last kernel merges those.
"""

import triton
import triton.language as tl

from ..blocks import program_number, revealed, widened
from ..cosines.kernels import Chunk, tile_cosines
from ..cosines.rows import BLOCK, NO_CLASS, Problem, inverse_norm, nearest, reported, row_label, row_vector


@triton.jit
def top_k_prepare_kernel(
    embeddings: tl.tensor,
    labels: tl.tensor,
    units: tl.tensor,
    factors: tl.tensor,
    targets: tl.tensor,
    problem: Problem,
    SHAPE: tl.constexpr,
    RAW: tl.constexpr,
    EXACT: tl.constexpr,
    first_program: tl.tensor,
) -> None:
    """A program owns a row. RAW keeps a 16-bit embedding unrounded, and leaves its 1/norm in `factors` for the end."""
    row, squares = program_number(first_program), tl.zeros((BLOCK,), SHAPE.real)
    for start in range(0, SHAPE.depth, BLOCK):
        e = row_vector(embeddings, row, start + tl.arange(0, BLOCK), problem.embedding_strides, SHAPE)
        squares += e * e
    inverse = inverse_norm(tl.sum(squares))
    if EXACT and labels is not None:  # a row with a bad one counts as non-finite, and so finds no class
        inverse = tl.where(row_label(labels, row, problem, SHAPE)[2], float("nan"), inverse)
    for start in range(0, SHAPE.padded_depth, BLOCK):
        column = start + tl.arange(0, BLOCK)
        e = row_vector(embeddings, row, column, problem.embedding_strides, SHAPE)
        unit = tl.where(inverse == inverse, e, float("nan")) if RAW else e * inverse
        tl.store(units + widened(row, SHAPE.wide) * SHAPE.padded_depth + column, unit, column < SHAPE.padded_depth)
    tl.store(factors + row, inverse if RAW else 1.0)
    tl.store(targets + row, -1 if labels is None else row_label(labels, row, problem, SHAPE)[0])


@triton.jit
def top_k_search_kernel(
    units: tl.tensor,
    centres: tl.tensor,
    inverse_norms: tl.tensor,
    targets: tl.tensor,
    kept: tl.tuple,
    problem: Problem,
    chunk: Chunk,
    splits: tl.tensor,
    SHAPE: tl.constexpr,
    K: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
    CLASSES: tl.constexpr,
    DEPTH: tl.constexpr,
    first_program: tl.tensor,
) -> None:
    """A program owns ROWS rows and every `splits`-th tile of classes.

    While a tile holds a cosine above the least that some row has kept, that one takes the other's place. Classes come
    in rising order, so the lower one wins a tie. An empty slot is -inf, and the slots past K are +inf and never go.
    """
    rows, classes = revealed(problem.rows).to(tl.int32), revealed(chunk.classes).to(tl.int32)
    first, splits = revealed(chunk.first).to(tl.int32), revealed(splits).to(tl.int32)
    split = program_number(first_program) // tl.cdiv(rows, ROWS)
    row = program_number(first_program) % tl.cdiv(rows, ROWS) * ROWS + tl.arange(0, ROWS)
    label, slot = tl.load(targets + row, row < rows, other=-1) - first, tl.arange(0, SLOTS)[None, :]
    place, resumed = (row.to(tl.int64)[:, None] * splits + split) * SLOTS + slot, (row < rows)[:, None] & (first > 0)
    best = tl.load(kept[0] + place, resumed, other=0)
    best = tl.where(resumed, best, tl.where(slot < K, -float("inf"), float("inf")))
    owners = tl.where(resumed, tl.load(kept[1] + place, resumed, other=0), -1 - slot)
    least = tl.min(best, 1)
    for start in range(split * CLASSES, classes, splits * CLASSES):
        local = start + tl.arange(0, CLASSES)
        cosines, _winner = tile_cosines(
            units, centres, inverse_norms, row, local, 1.0, problem, chunk, False, DEPTH, SHAPE
        )
        other = (local < classes)[None, :] & (local[None, :] != label[:, None])
        cosines = tl.where(other & (cosines == cosines), cosines, -float("inf"))
        top = tl.max(cosines, 1)
        while tl.max((top > least).to(tl.int32)) > 0:
            column = tl.min(tl.where(cosines == top[:, None], local[None, :], NO_CLASS), 1)[:, None]
            last = tl.max(tl.where(best == least[:, None], owners, -NO_CLASS), 1)
            replaced = (top > least)[:, None] & (owners == last[:, None])
            best, owners = tl.where(replaced, top[:, None], best), tl.where(replaced, column + first, owners)
            cosines = tl.where(local[None, :] == column, -float("inf"), cosines)
            top, least = tl.max(cosines, 1), tl.min(best, 1)
    tl.debug_barrier()  # several threads may have read each of these entries above
    tl.store(kept[0] + place, best, (row < rows)[:, None])
    tl.store(kept[1] + place, owners, (row < rows)[:, None])


@triton.jit
def top_k_merge_kernel(
    kept: tl.tuple,
    factors: tl.tensor,
    cosines: tl.tensor,
    classes: tl.tensor,
    splits: tl.tensor,
    K: tl.constexpr,
    SLOTS: tl.constexpr,
    ENTRIES: tl.constexpr,
    EXACT: tl.constexpr,
    first_program: tl.tensor,
) -> None:
    """A program owns a row of `cosines` and `classes` [B, K], and takes the nearest of all splits' K times."""
    row, entry, count = program_number(first_program).to(tl.int64), tl.arange(0, ENTRIES), revealed(splits) * SLOTS
    mask, factor = (entry < count) & (entry % SLOTS < K), tl.load(factors + row)
    best = tl.load(kept[0] + row * count + entry, mask, other=-float("inf"))
    owners = tl.load(kept[1] + row * count + entry, mask, other=-1)
    if EXACT:  # the others are for ranking only, and a clamp would make ties
        best = tl.where(best > -float("inf"), reported(best * factor), best)
    for rank in range(K):
        top, owner = nearest(best, owners)
        found = top > -float("inf")
        tl.store(cosines + row * K + rank, tl.where(found, top, float("nan")))
        tl.store(classes + row * K + rank, tl.where(found, owner, -1))
        best = tl.where(owners == owner, -float("inf"), best)
