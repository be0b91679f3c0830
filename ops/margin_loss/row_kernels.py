"""The kernels that work row by row. The label's entry is handled here alone, in full precision.

`values` is a `margin.spec.Values` of arguments for `read_parameter`, and SHAPE is a `cosines.rows.Shape`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..blocks import exact, program_number, revealed, widened
from ..cosines.rows import BLOCK, EPSILON, Problem, inverse_norm, nearest, reported, row_label, row_vector
from ..margin.kernels import read_parameter, target

# Forward, `label_values` [B, 3] holds these for each row's label.
LOGIT, COSINE = tl.constexpr(0), tl.constexpr(1)
# Backward, `softmax_terms` [B, 3] gives another class's logit the gradient SHARE · exp(logit − LOG_SUM) − UNIFORM.
LOG_SUM, SHARE, UNIFORM = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Grads(NamedTuple):
    """The upstream gradients, for `read_parameter`."""

    loss: tuple
    log_sum: tuple


@triton.jit
def radial_share(inverse: tl.tensor) -> tl.tensor:
    """What turns a vector into the direction that its gradient loses: nothing, if its norm was clamped."""
    return tl.where(inverse > 0.999999 / EPSILON, 0.0, inverse)


@triton.jit
def _nearest_centre(
    embeddings: tl.tensor, weight: tl.tensor, row: tl.tensor, label: tl.tensor, problem: Problem, SHAPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The label's nearest centre, its cosine, and 1/norm of the embedding and of that centre."""
    first = tl.maximum(label, 0) * SHAPE.sub_centers
    centre, best = first, tl.zeros((), SHAPE.real)
    own_inverse, centre_inverse = best, best
    for sub in range(SHAPE.sub_centers):
        own, other, both = (
            tl.zeros((BLOCK,), SHAPE.real),
            tl.zeros((BLOCK,), SHAPE.real),
            tl.zeros((BLOCK,), SHAPE.real),
        )
        for start in range(0, SHAPE.depth, BLOCK):
            e = row_vector(embeddings, row, start + tl.arange(0, BLOCK), problem.embedding_strides, SHAPE)
            w = row_vector(weight, first + sub, start + tl.arange(0, BLOCK), problem.weight_strides, SHAPE)
            own, other, both = own + e * e, other + w * w, both + e * w
        own_inverse, inverse = inverse_norm(tl.sum(own)), inverse_norm(tl.sum(other))
        cosine = tl.sum(both) * own_inverse * inverse
        wins = (sub == 0) | (cosine > best) | (cosine != cosine)
        centre, best = tl.where(wins, first + sub, centre), tl.where(wins, cosine, best)
        centre_inverse = tl.where(wins, inverse, centre_inverse)
    return centre, best, own_inverse, centre_inverse


@triton.jit
def _label_logit(cosine: tl.tensor, row: tl.tensor, values: tl.tuple, SHAPE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The label's logit before the scale, its derivatives by the cosine and the margin, and the scale."""
    margin = read_parameter(values.margin, widened(row, SHAPE.wide), row >= 0, SHAPE.real)
    value, by_cosine, by_margin = target(cosine, margin, SHAPE.fallback, SHAPE.straight_through)
    value -= read_parameter(values.cos_margin, widened(row, SHAPE.wide), row >= 0, SHAPE.real)
    return value, by_cosine, by_margin, read_parameter(values.scale, row, row >= 0, SHAPE.real)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    rounded = 1 + small  # log1p, so that a well-classified row's loss keeps its digits
    return tl.where(x > 0, x, 0.0) + tl.where(rounded == 1, small, tl.log(rounded) * (small / (rounded - 1)))


@triton.jit
def _upstream(grads: Grads, divisor: tl.tensor, row: tl.tensor, counts: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """The gradients of a row's loss and of its log-sum-exp."""
    row = row.to(tl.int64)
    by_loss = read_parameter(grads.loss, row, counts, SHAPE.real) / tl.load(divisor)
    return tl.where(counts, by_loss, 0.0), tl.where(counts, read_parameter(grads.log_sum, row, counts, SHAPE.real), 0.0)


@triton.jit
def _steepest(
    embeddings: tl.tensor,
    weight: tl.tensor,
    rule_value: tl.tuple,
    per_row: tl.tuple,
    row: tl.tensor,
    problem: Problem,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """A bound on the slopes that the rule has in this row."""
    t = read_parameter(rule_value, row, row >= 0, SHAPE.real)
    if SHAPE.rule == "top_k":
        cosine = tl.zeros((), SHAPE.real)
        for number in tl.range(SHAPE.picks, disable_licm=True):  # or Triton 3.6 spills
            pick = tl.load(per_row[0] + row.to(tl.int64) * per_row[1] + tl.cast(number, tl.int64) * per_row[2])
            exists = (pick >= 0) & (pick < revealed(problem.classes))
            pick = tl.where(exists, pick, 0).to(tl.int32)
            own = tl.abs(_nearest_centre(embeddings, weight, row, pick, problem, SHAPE)[1])
            cosine = tl.where(exists & (own > cosine), own, cosine)
        cosine += 0.0011  # more than float16 operands can move it
        # Below a cosine of 1, float32 has no squared sine under 2⁻²³.
        bound = 1 + tl.abs(tl.sin(t)) / tl.sqrt(tl.maximum(1 - cosine * cosine, 2.0**-23))
    elif SHAPE.rule == "curriculum":
        bound = tl.abs(t) + 2
    else:
        bound = tl.full((), 1, SHAPE.real)
    return bound


@triton.jit
def loss_prepare_kernel(
    embeddings: tl.tensor,
    weight: tl.tensor,
    labels: tl.tensor,
    values: tl.tuple,
    rule_value: tl.tuple,
    per_row: tl.tuple,
    others: tl.tensor,
    divisor: tl.tensor,
    grads: Grads,
    units: tl.tensor,
    targets: tl.tensor,
    label_values: tl.tensor,
    softmax_terms: tl.tensor,
    largest_grads: tl.tensor,
    problem: Problem,
    SHAPE: tl.constexpr,
    first_program: tl.tensor,
) -> None:
    """A program owns a row. It writes the unit embedding (zero if the row does not count) and the label.

    Forward it writes `label_values`, and backward `softmax_terms`. For float16 operands, `largest_grads` [B] gets a
    bound on the gradients of the row's cosines.
    """
    row = program_number(first_program)
    label, counts, _ = row_label(labels, row, problem, SHAPE)
    _, cosine, inverse, _ = _nearest_centre(embeddings, weight, row, label, problem, SHAPE)
    if SHAPE.stats:  # an ignored row has a rival too
        counts = row >= 0
        tl.store(label_values + 3 * row + COSINE, reported(cosine))
    for start in range(0, SHAPE.padded_depth, BLOCK):
        column = start + tl.arange(0, BLOCK)
        unit = tl.where(counts, row_vector(embeddings, row, column, problem.embedding_strides, SHAPE) * inverse, 0.0)
        tl.store(units + widened(row, SHAPE.wide) * SHAPE.padded_depth + column, unit, column < SHAPE.padded_depth)
    tl.store(targets + row, label)
    value, _, _, scale = _label_logit(cosine, row, values, SHAPE)
    if grads is None:
        tl.store(label_values + 3 * row + LOGIT, value * scale)
    else:
        rest = tl.load(others + row)
        log_sum = tl.where(label >= 0, value * scale + _softplus(rest - value * scale), rest)
        by_loss, by_log_sum = _upstream(grads, divisor, row, counts, SHAPE)
        # A rule can raise an ignored row's logits above 0, and their exponentials must stay finite.
        tl.store(softmax_terms + 3 * row + LOG_SUM, tl.where(counts, log_sum, 0.0 if rule_value is None else 1e30))
        tl.store(softmax_terms + 3 * row + SHARE, by_loss + by_log_sum)
        uniform = by_loss * exact(problem.smoothing_per_class, SHAPE.real)
        tl.store(softmax_terms + 3 * row + UNIFORM, uniform)
        if largest_grads is not None:
            # No class has more of the softmax than all others together. The floor keeps share · boost finite.
            size = tl.abs(by_loss + by_log_sum) * tl.maximum(tl.exp(rest - log_sum), 2.0**-80) + tl.abs(uniform)
            size = tl.where(size < float("inf"), size, 0.0)  # one that is not finite must spoil its own row alone
            if rule_value is not None:
                size = tl.minimum(size * _steepest(embeddings, weight, rule_value, per_row, row, problem, SHAPE), 3e38)
            tl.store(largest_grads + row, size)


@triton.jit
def loss_boost_kernel(
    largest_grads: tl.tensor, boost: tl.tensor, problem: Problem, SHAPE: tl.constexpr, first_program: tl.tensor
) -> None:
    """One program finds the factor that brings all rows' gradients into float16's range."""
    rows, largest = revealed(problem.rows).to(tl.int32), tl.zeros((BLOCK,), SHAPE.real)
    for first in range(0, rows, BLOCK):
        row = first + tl.arange(0, BLOCK)
        largest = tl.maximum(largest, tl.load(largest_grads + row, row < rows, other=0))
    tl.store(boost, 16384 / tl.maximum(tl.max(largest), 1e-30))


@triton.jit
def loss_finish_kernel(
    labels: tl.tensor,
    label_values: tl.tensor,
    statistics: tl.tensor,
    losses: tl.tensor,
    log_sums: tl.tensor,
    others: tl.tensor,
    divisor: tl.tensor,
    rivals: tl.tuple,
    stats: tl.tuple,
    problem: Problem,
    splits: tl.tensor,
    MEAN: tl.constexpr,
    SHAPE: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    first_program: tl.tensor,
) -> None:
    """A program owns ROWS rows, and joins their `statistics` [B, splits, 3] with the label's logit.

    `rivals` are each split's nearest cosine and class, and `stats` the label's cosine, the rival's and the rival.
    """
    rows = revealed(problem.rows).to(tl.int32)
    row = program_number(first_program) * ROWS + tl.arange(0, ROWS)
    split = tl.arange(0, SPLITS)[None, :]
    mask = (row < rows)[:, None] & (split < revealed(splits))
    place = statistics + (row[:, None] * revealed(splits) + split) * 3
    tops = tl.load(place, mask, other=-1e30)
    top = tl.max(tops, 1)
    rest = top + tl.log2(tl.sum(tl.load(place + 1, mask, other=0) * tl.exp2(tops - top[:, None]), 1))
    ln2 = tl.full((), 0.6931471805599453, SHAPE.real)
    rest *= ln2
    label, counts, bad = row_label(labels, row, problem, SHAPE)
    logit = tl.where(label >= 0, tl.load(label_values + 3 * row + LOGIT, row < rows, other=0), 0.0)
    loss = tl.where(label >= 0, _softplus(rest - logit), rest)
    tl.store(log_sums + row, tl.where(counts, loss + logit, 0.0), row < rows)
    tl.store(others + row, rest, row < rows)
    if SHAPE.smoothed:
        every = tl.sum(tl.load(place + 2, mask, other=0), 1) * ln2 + logit
        loss += exact(problem.smoothing, SHAPE.real) * logit - exact(problem.smoothing_per_class, SHAPE.real) * every
    counted = tl.zeros((BLOCK,), tl.int32)
    if MEAN:
        for first in range(0, rows, BLOCK):
            counted += row_label(labels, first + tl.arange(0, BLOCK), problem, SHAPE)[1].to(tl.int32)
    share = tl.maximum(tl.sum(counted), 1).to(SHAPE.real)
    tl.store(losses + row, tl.where(counts, loss / share, tl.where(bad, float("nan"), 0.0)), row < rows)
    tl.store(divisor, share, program_number(first_program) == 0)
    if SHAPE.stats:
        own_out, cosine_out, rival_out = stats
        at = row[:, None] * revealed(splits) + split
        cosine, rival = nearest(tl.load(rivals[0] + at, mask, -float("inf")), tl.load(rivals[1] + at, mask, -1))
        tl.store(own_out + row, tl.load(label_values + 3 * row + COSINE, label >= 0, float("nan")), row < rows)
        tl.store(cosine_out + row, tl.where(bad, float("nan"), reported(cosine)), row < rows)
        tl.store(rival_out + row, tl.where(bad, -1, rival), row < rows)


@triton.jit
def label_cosine_kernel(
    embeddings: tl.tensor,
    weight: tl.tensor,
    labels: tl.tensor,
    margin: tl.tuple,
    cosines: tl.tensor,
    bounds: tl.tensor,
    problem: Problem,
    SHAPE: tl.constexpr,
    first_program: tl.tensor,
) -> None:
    """A program owns a row. It writes the label's cosine and cos(θ + margin), or NaN without a label."""
    row = program_number(first_program)
    label = row_label(labels, row, problem, SHAPE)[0]
    cosine = tl.where(label >= 0, _nearest_centre(embeddings, weight, row, label, problem, SHAPE)[1], float("nan"))
    angle = read_parameter(margin, widened(row, SHAPE.wide), row >= 0, SHAPE.real)
    tl.store(cosines + row, cosine)
    tl.store(bounds + row, target(cosine, angle, SHAPE.fallback, False)[0])


@triton.jit
def loss_rows_backward_kernel(
    embeddings: tl.tensor,
    weight: tl.tensor,
    labels: tl.tensor,
    values: tl.tuple,
    others: tl.tensor,
    divisor: tl.tensor,
    grads: Grads,
    boost: tl.tensor,
    partial: tl.tensor,
    embedding_grad: tl.tensor,
    value_grads: tl.tuple,
    targets: tl.tensor,
    label_terms: tl.tensor,
    by_scale: tl.tuple,
    problem: Problem,
    splits: tl.tensor,
    SHAPE: tl.constexpr,
    first_program: tl.tensor,
) -> None:
    """A program owns a row, and adds the label's term to the other classes' `partial` [splits, B, depth].

    It leaves the label's centre in `targets`, and that centre's gradient in `label_terms` [B, depth]. Under a rule,
    `by_scale` is (the other classes' parts of the scale's gradient [tiles, B], tiles).
    """
    row = program_number(first_program)
    label, counts, _ = row_label(labels, row, problem, SHAPE)
    centre, cosine, inverse, centre_inverse = _nearest_centre(embeddings, weight, row, label, problem, SHAPE)
    value, by_cosine, by_margin, scale = _label_logit(cosine, row, values, SHAPE)
    by_loss, by_log_sum = _upstream(grads, divisor, row, counts, SHAPE)
    gap = tl.load(others + row) - value * scale
    miss = tl.exp(-_softplus(-gap))  # 1 - softmax, without the cancellation
    smoothing = exact(problem.smoothing, SHAPE.real) - exact(problem.smoothing_per_class, SHAPE.real)
    by_logit = by_log_sum * tl.exp(-_softplus(gap)) - by_loss * (miss - smoothing)
    has = label >= 0
    tl.store(value_grads.margin + row, tl.where(has, by_logit * scale * by_margin, 0.0))
    tl.store(value_grads.cos_margin + row, tl.where(has, -by_logit * scale, 0.0))
    tl.store(targets + row, tl.where(has, centre, -1))
    pull, own = by_logit * by_cosine * scale, widened(row, SHAPE.wide) * SHAPE.depth
    along = tl.zeros((BLOCK,), SHAPE.real)
    if partial is not None:
        restore = 1.0 if boost is None else 1 / tl.load(boost)
        for start in range(0, SHAPE.depth, BLOCK):
            column = start + tl.arange(0, BLOCK)
            sums = tl.zeros((8, BLOCK), SHAPE.real)
            for first in range(0, revealed(splits).to(tl.int32), 8):
                split = first + tl.arange(0, 8)[:, None]
                place = own + split * revealed(problem.rows) * SHAPE.depth + column[None, :]
                sums += tl.load(partial + place, (split < revealed(splits)) & (column < SHAPE.depth)[None, :], other=0)
            rest = tl.sum(sums, 0) * restore
            along += rest * row_vector(embeddings, row, column, problem.embedding_strides, SHAPE)
            tl.debug_barrier()  # every thread has read the first split before it is overwritten
            tl.store(partial + own + column, rest, column < SHAPE.depth)
        tl.debug_barrier()
    radial = tl.sum(along) * inverse
    others_part = radial
    if by_scale is not None:
        parts, tiles = tl.zeros((BLOCK,), SHAPE.real), revealed(by_scale[1])
        for first in range(0, tiles.to(tl.int32), BLOCK):
            tile = first + tl.arange(0, BLOCK)
            parts += tl.load(by_scale[0] + tile * revealed(problem.rows) + row, tile < tiles, other=0)
        others_part = tl.sum(parts) * restore
    tl.store(value_grads.scale + row, tl.where(counts, others_part, 0.0) + tl.where(has, by_logit * value, 0.0))
    for start in range(0, SHAPE.depth, BLOCK):
        column = start + tl.arange(0, BLOCK)
        e = row_vector(embeddings, row, column, problem.embedding_strides, SHAPE)
        w = row_vector(weight, centre, column, problem.weight_strides, SHAPE)
        if partial is not None:
            outward = e * radial_share(inverse)
            grad = scale * (tl.load(partial + own + column, column < SHAPE.depth, other=0) - radial * outward)
            grad += tl.where(has, pull * (w * centre_inverse - cosine * outward), 0.0)
            tl.store(embedding_grad + own + column, tl.where(counts, grad * inverse, 0.0), column < SHAPE.depth)
        if label_terms is not None:
            term = pull * centre_inverse * (e * inverse - cosine * w * radial_share(centre_inverse))
            tl.store(label_terms + own + column, term, column < SHAPE.depth)


@triton.jit
def loss_labels_backward_kernel(
    targets: tl.tensor,
    label_terms: tl.tensor,
    weight_grad: tl.tensor,
    problem: Problem,
    SHAPE: tl.constexpr,
    first_program: tl.tensor,
) -> None:
    """The first row with a given centre adds the terms of all such rows to its gradient, in row order: no atomics."""
    row, rows = program_number(first_program), revealed(problem.rows).to(tl.int32)
    centre = tl.load(targets + row)
    leader = _next_row(targets, centre, 0, rows)
    if (centre >= 0) & (leader == row):
        for start in range(0, SHAPE.depth, BLOCK):
            column = start + tl.arange(0, BLOCK)
            place = weight_grad + widened(centre, SHAPE.wide) * SHAPE.depth + column
            sums = tl.load(place, column < SHAPE.depth, other=0).to(SHAPE.real)
            member = row
            while member < rows:
                sums += tl.load(
                    label_terms + widened(member, SHAPE.wide) * SHAPE.depth + column, column < SHAPE.depth, 0
                )
                member = _next_row(targets, centre, member + 1, rows)
            tl.store(place, sums, column < SHAPE.depth)


@triton.jit
def _next_row(targets: tl.tensor, centre: tl.tensor, first: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """The first row from `first` on with this centre, or `rows`."""
    found, start = rows, first + tl.zeros_like(rows)
    while start < found:
        row = start + tl.arange(0, 2 * BLOCK)
        found = tl.min(tl.where(tl.load(targets + row, row < rows, other=-2) == centre, row, rows))
        start += 2 * BLOCK
    return found
