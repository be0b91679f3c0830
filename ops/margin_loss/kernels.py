"""The kernels that tile over the classes, on tensor cores. They leave out each row's label.

`chunk` and `centres` are as in cosines/kernels.py. Logits are in base 2, since the GPU's exponential is.
"""

import triton
import triton.language as tl

from ..blocks import product, program_number, revealed, widened
from ..cosines.kernels import Chunk, load_centres, load_rows, load_weight, norm_places, tile_cosines
from ..cosines.rows import Problem, nearest
from ..margin.kernels import read_parameter
from .row_kernels import LOG_SUM, SHARE, UNIFORM, radial_share
from .rule_kernels import ruled

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _column(local: tl.tensor, sub: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """A centre's column in a chunk's scratch.

    Each granule of classes has its first sub-centres together, then its second, so that a tile is stored in one run.
    """
    if SHAPE.sub_centers > 1:
        local = (local // SHAPE.granule * SHAPE.sub_centers + sub) * SHAPE.granule + local % SHAPE.granule
    return local


@triton.jit
def _centre(column: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """The inverse of `_column`: a centre's place in the chunk."""
    if SHAPE.sub_centers > 1:
        run = column // SHAPE.granule
        local = run // SHAPE.sub_centers * SHAPE.granule + column % SHAPE.granule
        column = local * SHAPE.sub_centers + run % SHAPE.sub_centers
    return column


@triton.jit
def loss_statistics_kernel(
    units: tl.tensor,
    centres: tl.tensor,
    inverse_norms: tl.tensor,
    targets: tl.tensor,
    scale: tl.tuple,
    rule_value: tl.tuple,
    per_row: tl.tuple,
    statistics: tl.tensor,
    rivals: tl.tuple,
    problem: Problem,
    chunk: Chunk,
    splits: tl.tensor,
    SHAPE: tl.constexpr,
    MAKE_NORMS: tl.constexpr,
    ROWS: tl.constexpr,
    CLASSES: tl.constexpr,
    DEPTH: tl.constexpr,
    first_program: tl.tensor,
) -> None:
    """A program owns ROWS rows and every `splits`-th tile of classes.

    `statistics` [B, splits, 3] keeps the largest logit, the sum of exponentials below it, and the sum of the logits.
    For the stats, `rivals` keeps the nearest class's cosine and number, as two [B, splits] arrays.
    """
    rows, classes = revealed(problem.rows).to(tl.int32), revealed(chunk.classes).to(tl.int32)
    first, splits = revealed(chunk.first).to(tl.int32), revealed(splits).to(tl.int32)
    split = program_number(first_program) // tl.cdiv(rows, ROWS)
    row = program_number(first_program) % tl.cdiv(rows, ROWS) * ROWS + tl.arange(0, ROWS)
    label = tl.load(targets + row, row < rows, other=-1) - first
    factor = read_parameter(scale, split, split >= 0, SHAPE.real) * tl.full((), LOG2_E, SHAPE.real)
    place, resumed = statistics + (row.to(tl.int64) * splits + split) * 3, (row < rows) & (first > 0)
    top, sums, plain = tl.load(place, resumed, -1e30), tl.load(place + 1, resumed, 0), tl.load(place + 2, resumed, 0)
    PLAIN: tl.constexpr = rule_value is None and rivals is None  # then the scale rides on the centres' norms
    if rivals is not None:
        at = row.to(tl.int64) * splits + split
        rival_cosine, rival = tl.load(rivals[0] + at, resumed, -float("inf")), tl.load(rivals[1] + at, resumed, -1)
    for start in range(split * CLASSES, classes, splits * CLASSES):
        local = start + tl.arange(0, CLASSES)
        logits, _ = tile_cosines(
            units,
            centres,
            inverse_norms,
            row,
            local,
            factor if PLAIN else 1.0,
            problem,
            chunk,
            MAKE_NORMS,
            DEPTH,
            SHAPE,
        )
        other = (local < classes)[None, :] & (local[None, :] != label[:, None])
        if rivals is not None:
            cosine, number = nearest(tl.where(other & (logits == logits), logits, -float("inf")), local[None, :])
            rival = tl.where(cosine > rival_cosine, number + first, rival)
            rival_cosine = tl.maximum(rival_cosine, cosine)
        if rule_value is not None:
            logits = ruled(logits, rule_value, per_row, tl.minimum(row, rows - 1), first + start, SHAPE)[0]
        if not PLAIN:
            logits *= factor
        if SHAPE.smoothed:
            plain += tl.sum(tl.where(other, logits, 0.0), 1)
        logits = tl.where(other, logits, -float("inf"))
        higher = tl.maximum(top, tl.max(logits, 1))
        sums = sums * tl.exp2(top - higher) + tl.sum(tl.exp2(logits - higher[:, None]), 1)
        top = higher
    tl.debug_barrier()  # several threads read each of these entries above
    tl.store(place, top, row < rows)
    tl.store(place + 1, sums, row < rows)
    tl.store(place + 2, plain, row < rows)
    if rivals is not None:
        tl.store(rivals[0] + at, rival_cosine, row < rows)
        tl.store(rivals[1] + at, rival, row < rows)


@triton.jit
def _store_centre_gradient(
    weight: tl.tensor,
    weight_grad: tl.tensor,
    sums: tl.tensor,
    radial: tl.tensor,
    inverse: tl.tensor,
    factor: tl.tensor,
    local: tl.tensor,
    column: tl.tensor,
    problem: Problem,
    chunk: Chunk,
    SHAPE: tl.constexpr,
) -> None:
    """Take the gradient of the unit centres back through their normalisation."""
    w, row, mask = load_weight(weight, local, column, problem, chunk, SHAPE)
    sums *= factor if SHAPE.direct else (factor * inverse)[:, None]
    grad = sums - w * (radial * factor * inverse * radial_share(inverse))[:, None]
    tl.store(weight_grad + (row * SHAPE.depth + column[None, :]), grad, mask)


@triton.jit
def loss_logits_backward_kernel(
    units: tl.tensor,
    centres: tl.tensor,
    inverse_norms: tl.tensor,
    targets: tl.tensor,
    softmax_terms: tl.tensor,
    scale: tl.tuple,
    boost: tl.tensor,
    weight: tl.tensor,
    logit_grads: tl.tensor,
    radials: tl.tensor,
    rule_value: tl.tuple,
    per_row: tl.tuple,
    by_scale: tl.tensor,
    weight_grad: tl.tensor,
    problem: Problem,
    chunk: Chunk,
    SHAPE: tl.constexpr,
    ROWS: tl.constexpr,
    CLASSES: tl.constexpr,
    DEPTH: tl.constexpr,
    PREFETCH: tl.constexpr,
    first_program: tl.tensor,
) -> None:
    """A program recomputes a tile of logits and writes their gradients to `logit_grads` [B, width].

    `radials` [row tiles, width] gets each centre's Σ gradient · cosine. Where one tile holds all rows, `weight_grad`
    may be given instead: the centres' gradient is then finished here, while they are still in the cache.
    PREFETCH stages, if any, pipeline that second read of the centres too. Under a rule, each tile adds its part of
    the scale's gradient to `by_scale` [class tiles, B].
    """
    rows, classes = revealed(problem.rows).to(tl.int32), revealed(chunk.classes).to(tl.int32)
    row_tile = program_number(first_program) % tl.cdiv(rows, ROWS)
    row = row_tile * ROWS + tl.arange(0, ROWS)
    local = program_number(first_program) // tl.cdiv(rows, ROWS) * CLASSES + tl.arange(0, CLASSES)
    label = tl.load(targets + row, row < rows, other=-1) - revealed(chunk.first).to(tl.int32)
    log2_e, gain = tl.full((), LOG2_E, SHAPE.real), 1.0 if boost is None else tl.load(boost)
    log_sum = tl.load(softmax_terms + 3 * row + LOG_SUM, row < rows, other=1e30) * log2_e
    share = tl.load(softmax_terms + 3 * row + SHARE, row < rows, other=0) * gain
    factor = read_parameter(scale, row_tile, row_tile >= 0, SHAPE.real)
    cosines, winner = tile_cosines(units, centres, inverse_norms, row, local, 1.0, problem, chunk, False, DEPTH, SHAPE)
    values = cosines
    if rule_value is not None:
        class_tile = program_number(first_program) // tl.cdiv(rows, ROWS)
        lowest = revealed(chunk.first).to(tl.int32) + class_tile * CLASSES
        values, slopes = ruled(cosines, rule_value, per_row, tl.minimum(row, rows - 1), lowest, SHAPE)
    grads = share[:, None] * tl.exp2(values * (factor * log2_e) - log_sum[:, None])
    if SHAPE.smoothed:
        grads -= (tl.load(softmax_terms + 3 * row + UNIFORM, row < rows, other=0) * gain)[:, None]
    grads = tl.where((local < classes)[None, :] & (local[None, :] != label[:, None]), grads, 0.0)
    if by_scale is not None:  # each entry has one owner, so the order is fixed
        part = tl.sum(grads * values, 1)
        tl.atomic_add(by_scale + class_tile.to(tl.int64) * rows + row, part, row < rows, sem="relaxed")
    if rule_value is not None:
        grads *= slopes
    for sub in range(SHAPE.sub_centers):
        centre, slot = local * SHAPE.sub_centers + sub, _column(local, sub, SHAPE)
        own = grads if SHAPE.sub_centers == 1 else tl.where(winner == sub, grads, 0.0)
        radial = tl.sum(own * cosines, 0)
        if radials is not None:
            tl.store(radials + widened(row_tile, SHAPE.wide) * chunk.width + slot, radial)
        places, exists = norm_places(inverse_norms, centre, chunk, SHAPE)
        inverse = tl.load(places, exists, other=0)
        rounded = (own * inverse[None, :] if SHAPE.direct else own).to(units.dtype.element_ty)
        if logit_grads is not None:
            place = widened(row, SHAPE.wide)[:, None] * chunk.width + slot[None, :]
            tl.store(logit_grads + place, rounded, (row < rows)[:, None])
        if weight_grad is not None:
            for first in tl.range(0, SHAPE.depth, DEPTH, num_stages=PREFETCH if PREFETCH > 0 else None):
                e = load_rows(units, tl.minimum(row, rows - 1), SHAPE.padded_depth, first, DEPTH, SHAPE)
                sums = product(tl.trans(rounded), e, tl.zeros((CLASSES, DEPTH), SHAPE.real), SHAPE.precision)
                column = first + tl.arange(0, DEPTH)
                _store_centre_gradient(
                    weight, weight_grad, sums, radial, inverse, factor / gain, centre, column, problem, chunk, SHAPE
                )


@triton.jit
def loss_centres_backward_kernel(
    units: tl.tensor,
    logit_grads: tl.tensor,
    radials: tl.tensor,
    inverse_norms: tl.tensor,
    scale: tl.tuple,
    boost: tl.tensor,
    weight: tl.tensor,
    weight_grad: tl.tensor,
    problem: Problem,
    chunk: Chunk,
    row_tiles: tl.tensor,
    SHAPE: tl.constexpr,
    ROWS: tl.constexpr,
    CLASSES: tl.constexpr,
    DEPTH: tl.constexpr,
    first_program: tl.tensor,
) -> None:
    """A program owns CLASSES centres and DEPTH columns of the weight's gradient: logit_gradsᵀ @ units."""
    ACROSS: tl.constexpr = (SHAPE.depth + DEPTH - 1) // DEPTH
    rows, program = revealed(problem.rows).to(tl.int32), program_number(first_program)
    local, first = program // ACROSS * CLASSES + tl.arange(0, CLASSES), program % ACROSS * DEPTH
    radial = tl.zeros((8, CLASSES), SHAPE.real)
    for start in range(0, revealed(row_tiles).to(tl.int32), 8):
        tile = widened(start + tl.arange(0, 8), SHAPE.wide)[:, None]
        radial += tl.load(radials + tile * chunk.width + local[None, :], tile < revealed(row_tiles), other=0)
    radial = tl.sum(radial, 0)
    sums = tl.zeros((CLASSES, DEPTH), SHAPE.real)
    for start in range(0, rows, ROWS):
        row = start + tl.arange(0, ROWS)
        place = widened(row, SHAPE.wide)[:, None] * chunk.width + local[None, :]
        grads = tl.load(logit_grads + place, (row < rows)[:, None], other=0)
        e = load_rows(units, tl.minimum(row, rows - 1), SHAPE.padded_depth, first, DEPTH, SHAPE)
        sums = product(tl.trans(grads), e, sums, SHAPE.precision)
    local = _centre(local, SHAPE)
    places, exists = norm_places(inverse_norms, local, chunk, SHAPE)
    factor = read_parameter(scale, program, program >= 0, SHAPE.real) / (1.0 if boost is None else tl.load(boost))
    inverse, column = tl.load(places, exists, other=0), first + tl.arange(0, DEPTH)
    _store_centre_gradient(weight, weight_grad, sums, radial, inverse, factor, local, column, problem, chunk, SHAPE)


@triton.jit
def loss_embeddings_backward_kernel(
    logit_grads: tl.tensor,
    centres: tl.tensor,
    partial: tl.tensor,
    problem: Problem,
    chunk: Chunk,
    splits: tl.tensor,
    SHAPE: tl.constexpr,
    ROWS: tl.constexpr,
    CLASSES: tl.constexpr,
    DEPTH: tl.constexpr,
    first_program: tl.tensor,
) -> None:
    """A program owns a tile of `partial` [splits, B, depth], and adds logit_grads @ centres over its share of them."""
    ACROSS: tl.constexpr = (SHAPE.depth + DEPTH - 1) // DEPTH
    rows, splits = revealed(problem.rows).to(tl.int32), revealed(splits).to(tl.int32)
    program = program_number(first_program)
    first, split = program % ACROSS * DEPTH, program // ACROSS // tl.cdiv(rows, ROWS)
    row = program // ACROSS % tl.cdiv(rows, ROWS) * ROWS + tl.arange(0, ROWS)
    column = (first + tl.arange(0, DEPTH))[None, :]
    grad_rows = logit_grads + widened(tl.minimum(row, rows - 1), SHAPE.wide)[:, None] * chunk.width
    sums = tl.zeros((ROWS, DEPTH), SHAPE.real)
    columns = revealed(chunk.classes).to(tl.int32)
    if SHAPE.sub_centers > 1:
        columns = tl.cdiv(columns, SHAPE.granule) * (SHAPE.granule * SHAPE.sub_centers)
    for tile in range(split, tl.cdiv(columns, CLASSES), splits):
        local = tile * CLASSES + tl.arange(0, CLASSES)
        w = load_centres(centres, _centre(local, SHAPE), first, problem, chunk, DEPTH, SHAPE)
        sums = product(tl.load(grad_rows + local[None, :]), w.to(logit_grads.dtype.element_ty), sums, SHAPE.precision)
    place = partial + (widened(split * rows + row, SHAPE.wide)[:, None] * SHAPE.depth + column)
    mask = (row < rows)[:, None] & (column < SHAPE.depth)
    if revealed(chunk.first) == 0:
        tl.store(place, sums, mask)
    else:  # needs no registers for the old values; each entry has one owner, so the order is fixed
        tl.atomic_add(place, sums, mask, sem="relaxed")
