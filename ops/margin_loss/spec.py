"""Options, checks and output shapes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .. import checks
from ..margin import spec as margin_spec
from ..primitive import Array, Framework, Output, Tensor, accumulator

EPSILON = 1e-12  # the least norm that a vector is divided by, as in torch.nn.functional.normalize
ABSENT = -1e30  # the log-sum-exp of no classes; finite, so that differences and their gradients are too
MOST_SUB_CENTERS = 64
MOST_DEPTH = 2**16
MOST_CENTRES = 2**30
MOST_ROWS = 2**20


class Options(NamedTuple):
    fallback: str
    straight_through: bool
    sub_centers: int
    label_smoothing: float
    mean: bool  # divide each row's loss by the number of rows that count
    operands: str  # the type that autocast asks for, or ""
    # For one shard of the classes: (the class count of all shards,), and a label past this shard's classes lies in
    # another shard. Empty for the whole.
    shard_of: tuple[int, ...]

    @property
    def margin(self) -> margin_spec.Options:
        return margin_spec.Options(self.fallback, self.straight_through)


class BackwardOptions(NamedTuple):
    for_embeddings: bool  # also needed for the scale's gradient
    for_weight: bool
    forward: Options


class Inputs(NamedTuple):
    embeddings: Tensor
    weight: Tensor
    labels: Tensor
    margin: Tensor
    cos_margin: Tensor
    scale: Tensor

    @property
    def values(self) -> margin_spec.Values:
        return margin_spec.Values(self.margin, self.cos_margin, self.scale)


class Results(NamedTuple):
    losses: Tensor  # per row
    log_sums: Tensor  # per row: the log-sum-exp of the logits
    others: Tensor  # per row: that, without the label's term
    inverse_norms: Tensor  # per centre
    divisor: Tensor  # [1]: what the losses were divided by


class Upstream(NamedTuple):
    """Backward's inputs after the forward ones: three of the results, and the gradients of the other two, or None."""

    others: Tensor
    inverse_norms: Tensor
    divisor: Tensor
    grad_loss: Tensor
    grad_log_sum: Tensor


class Gradients(NamedTuple):
    """The first two are empty unless they were asked for. The others have an entry per row."""

    embeddings: Tensor
    weight: Tensor
    margin: Tensor
    cos_margin: Tensor
    scale: Tensor


def backward_inputs(arrays: Sequence[Tensor]) -> tuple[Inputs, Upstream]:
    return Inputs(*arrays[: len(Inputs._fields)]), Upstream(*arrays[len(Inputs._fields) :])


def options(
    fallback: str, straight_through: bool, sub_centers: int, label_smoothing: float, reduction: str, operands: str = ""
) -> Options:
    result = Options(
        *margin_spec.options(fallback, straight_through),
        checks.integer("sub_centers", sub_centers),
        checks.real("label_smoothing", label_smoothing),
        checks.choice("reduction", reduction, ("mean", "sum", "none")) == "mean",
        operands,
        (),
    )
    _check_ranges(result)
    return result


def _check_ranges(options: Options) -> None:
    checks.within("sub_centers", options.sub_centers, 1, MOST_SUB_CENTERS)
    checks.within("label_smoothing", options.label_smoothing, 0.0, 1.0)


def inputs(xp: Framework, embeddings: Tensor, weight: Tensor, labels: Tensor, values: margin_spec.Values) -> Inputs:
    embeddings = checks.array(xp, "embeddings", embeddings)
    weight, labels = checks.array(xp, "weight", weight), checks.array(xp, "labels", labels)
    widest = weight if xp.dtype(weight) == "float64" else embeddings
    return Inputs(embeddings, weight, labels, *margin_spec.parameters(xp, widest, values))


def forward(
    xp: Framework, embeddings: Tensor, weight: Tensor, labels: Tensor, values: margin_spec.Values, options: Options
) -> Results:
    return Results(*xp.call("margin_cross_entropy", inputs(xp, embeddings, weight, labels, values), options))


def operand_type(options: Options, embeddings: Array, weight: Array) -> str:
    """The type that the matrix products read."""
    if "float64" in (embeddings.dtype, weight.dtype):
        return "float64"
    return options.operands or embeddings.dtype


def outputs(options: Options, embeddings: Array, weight: Array, labels: Array, *values: Array) -> Results:
    _check_ranges(options)
    checks.choice("operands", options.operands, ("", "float16", "bfloat16"))
    checks.choice("fallback", options.fallback, margin_spec.FALLBACKS)
    checks.dtype("embeddings", embeddings)
    checks.shape("embeddings", embeddings, "B", "D")
    rows, depth = embeddings.shape
    checks.extent("the number of embeddings", rows, 0, MOST_ROWS)
    checks.extent("the size of an embedding", depth, 1, MOST_DEPTH)
    checks.dtype("weight", weight)
    checks.shape("weight", weight, "classes * sub_centers", "D")
    if checks.holds(weight.shape[1] != depth):
        raise ValueError(f"embeddings must have as many columns as weight, {weight.shape[1]}, got {depth}")
    checks.extent("the number of rows of weight", weight.shape[0], 1, MOST_CENTRES)
    if checks.holds(weight.shape[0] % options.sub_centers != 0):
        raise ValueError(
            f"weight must have a multiple of {options.sub_centers} (sub_centers) rows, got {weight.shape[0]}"
        )
    margin_spec.check_rows(options.margin, rows, labels, *values)
    real = accumulator(embeddings.dtype, weight.dtype)
    per_row = Output((rows,), real)
    return Results(per_row, per_row, per_row, inverse_norms=Output(weight.shape[:1], real), divisor=Output((1,), real))


def backward_outputs(options: BackwardOptions, *arrays: Array | None) -> Gradients:
    given, upstream = backward_inputs(arrays)
    results = outputs(options.forward, *given)
    for name, x in upstream._asdict().items():
        if x is not None:
            expected = getattr(results, name if name in Results._fields else "losses")
            checks.dtype(name, x, (expected.dtype,))
            checks.shape(name, x, *expected.shape)
    embeddings = Output(given.embeddings.shape if options.for_embeddings else (0,), given.embeddings.dtype)
    weight = Output(given.weight.shape if options.for_weight else (0,), given.weight.dtype)
    return Gradients(embeddings, weight, results.losses, results.losses, results.losses)


def verify(options: Options, arrays: Sequence[Array], labels: np.ndarray) -> None:
    if not options.shard_of:
        margin_spec.verify_labels(labels, Inputs(*arrays).weight.shape[0] // options.sub_centers)
