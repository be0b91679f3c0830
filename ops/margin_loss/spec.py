"""Options, checks and output shapes."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np

from .. import checks
from ..cosines.spec import MOST_SUB_CENTERS, OPERANDS, Operands, check_operands
from ..margin import spec as margin_spec
from ..primitive import Array, Framework, Output, Tensor, accumulator, without_trailing_ones

ABSENT = -1e30  # the log-sum-exp of no classes; finite, so that differences and their gradients are too
LossReduction = Literal["mean", "sum", "none"]
RuleName = Literal["", "top_k", "filter", "curriculum"]
RULES: dict[RuleName, str] = {"top_k": "inter_margin", "filter": "inter_filter", "curriculum": "curriculum"}
"""The name of each one's value."""


class Options(NamedTuple):
    fallback: margin_spec.Form
    straight_through: bool
    sub_centers: int
    label_smoothing: float
    mean: bool  # divide each row's loss by the number of rows that count
    operands: Operands  # the type that autocast asks for, or ""
    # For one shard of the classes: (the class count of all shards,), and a label past this shard's classes lies in
    # another shard. Empty for the whole.
    shard_of: tuple[int, ...]
    rule: RuleName = ""  # for the other classes
    stats: bool = False

    @property
    def margin(self) -> margin_spec.Options:
        return margin_spec.Options(self.fallback, self.straight_through)


class BackwardOptions(NamedTuple):
    for_embeddings: bool  # also needed for the scale's gradient
    for_weight: bool
    for_scale: bool
    forward: Options


class LabelOptions(NamedTuple):
    sub_centers: int


class Inputs(NamedTuple):
    embeddings: Tensor
    weight: Tensor
    labels: Tensor
    margin: Tensor
    cos_margin: Tensor
    scale: Tensor
    rule_value: Tensor = None  # 0-d
    bounds: Tensor = None  # per row: the curriculum picks the cosines above this
    picks: Tensor = None  # [B, k]: the classes that the top-k rule picks, or -1

    @property
    def values(self) -> margin_spec.Values:
        return margin_spec.Values(self.margin, self.cos_margin, self.scale)


class Results(NamedTuple):
    losses: Tensor  # per row
    log_sums: Tensor  # per row: the log-sum-exp of the logits
    others: Tensor  # per row: that, without the label's term
    inverse_norms: Tensor  # per centre
    divisor: Tensor  # [1]: what the losses were divided by
    label_cosines: Tensor = None  # per row, and only with `stats`, as are the next two
    rival_cosines: Tensor = None
    rivals: Tensor = None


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
    fallback: str,
    straight_through: bool,
    sub_centers: int,
    label_smoothing: float,
    reduction: str,
    operands: Operands = "",
    return_stats: bool = False,
) -> Options:
    result = Options(
        *margin_spec.options(fallback, straight_through),
        checks.integer("sub_centers", sub_centers),
        checks.real("label_smoothing", label_smoothing),
        checks.choice("reduction", reduction, ("mean", "sum", "none")) == "mean",
        operands,
        (),
        stats=checks.flag("return_stats", return_stats),
    )
    _check_ranges(result)
    return result


def _check_ranges(options: Options) -> None:
    checks.within("sub_centers", options.sub_centers, 1, MOST_SUB_CENTERS)
    checks.within("label_smoothing", options.label_smoothing, 0.0, 1.0)


def widest(xp: Framework, embeddings: Tensor, weight: Tensor) -> Tensor:
    return weight if xp.dtype(weight) == "float64" else embeddings


def inputs(xp: Framework, embeddings: Tensor, weight: Tensor, labels: Tensor, values: margin_spec.Values) -> Inputs:
    embeddings, weight = checks.array(xp, "embeddings", embeddings), checks.array(xp, "weight", weight)
    labels = without_trailing_ones(checks.array(xp, "labels", labels), 1)
    return Inputs(embeddings, weight, labels, *margin_spec.parameters(xp, widest(xp, embeddings, weight), values))


def _check_rule(rule: RuleName, given: Inputs) -> None:
    rows, name = given.embeddings.shape[0], RULES.get(checks.choice("rule", rule, get_args(RuleName)), "rule_value")
    for label, x, needed, types, shape in (
        (name, given.rule_value, rule != "", checks.FLOATS, ()),
        ("bounds", given.bounds, rule == "curriculum", checks.FLOATS, (rows,)),
        ("picks", given.picks, rule == "top_k", ("int32", "int64"), (rows, "k")),
    ):
        if (x is not None) != needed:
            raise ValueError(f"{label} must {'be given' if needed else 'be None'} with the rule {rule!r}")
        if needed:
            checks.dtype(label, x, types)
            checks.shape(label, x, *shape)


def outputs(options: Options, *arrays: Array | None) -> list[Output]:
    """The first fields of `Results`, or with `stats`, all."""
    given = Inputs(*arrays)
    _check_ranges(options)
    checks.choice("operands", options.operands, OPERANDS)
    checks.choice("fallback", options.fallback, margin_spec.FALLBACKS)
    check_operands(given.embeddings, given.weight, options.sub_centers)
    margin_spec.check_rows(options.margin, given.embeddings.shape[0], given.labels, *given.values)
    _check_rule(options.rule, given)
    real = accumulator(given.embeddings.dtype, given.weight.dtype)
    per_row = Output(given.embeddings.shape[:1], real)
    stats = [per_row, per_row, Output(per_row.shape, "int32")] if options.stats else []
    return [per_row, per_row, per_row, Output(given.weight.shape[:1], real), Output((1,), real), *stats]


def label_outputs(
    options: LabelOptions, embeddings: Array, weight: Array, labels: Array, margin: Array
) -> list[Output]:
    check_operands(embeddings, weight, options.sub_centers)
    checks.dtype("labels", labels, checks.INTEGERS)
    checks.shape("labels", labels, embeddings.shape[0])
    checks.dtype("margin", margin)
    checks.shape("margin", margin, *embeddings.shape[: len(margin.shape[:1])])
    return [Output(embeddings.shape[:1], accumulator(embeddings.dtype, weight.dtype))] * 2


def backward_outputs(options: BackwardOptions, *arrays: Array | None) -> Gradients:
    given, upstream = backward_inputs(arrays)
    results = Results(*outputs(options.forward, *given))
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
