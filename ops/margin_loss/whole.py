"""The whole loss: what a rule for the other classes must know beforehand, the fused op, and the statistics."""

from typing import NamedTuple

from .. import checks
from ..margin import spec as margin_spec
from ..primitive import Framework, Tensor
from ..top_k import spec as top_k_spec
from . import spec

MOST_PICKS = 32


class Stats(NamedTuple):
    """Per row, before any margin or rule, and without gradients. A row is right if label_cosine > rival_cosine."""

    label_cosine: Tensor  # NaN for a row without a label
    rival_cosine: Tensor  # that of the nearest other class, or -inf
    rival: Tensor  # that class, or -1


class Rule(NamedTuple):
    """What becomes of the other classes' cosines."""

    name: spec.RuleName = ""
    value: Tensor = None  # the inter margin, the filter's threshold or the curriculum's t
    picks: int = 0


def rule(inter_top_k: int, inter_margin: Tensor, inter_filter: float, curriculum: Tensor | None) -> Rule:
    picks, threshold = checks.integer("inter_top_k", inter_top_k), checks.real("inter_filter", inter_filter)
    checks.within("inter_top_k", picks, 0, MOST_PICKS)
    if threshold < 0:
        raise ValueError(f"inter_filter must be above 0, or 0 for none, got {threshold}")
    if not picks and not threshold and curriculum is None:
        return Rule()
    chosen = {"inter_top_k": picks > 0, "inter_filter": threshold > 0, "curriculum": curriculum is not None}
    if len(names := [name for name, on in chosen.items() if on]) > 1:
        raise ValueError(f"at most one rule for the other classes may be given, got {' and '.join(names)}")
    if picks:
        return Rule("top_k", inter_margin, picks)
    return Rule("filter", threshold) if threshold > 0 else Rule("curriculum", curriculum)


def with_rule(xp: Framework, inputs: spec.Inputs, rule: Rule) -> spec.Inputs:
    """With the rule's value, checked, as an array."""
    if not rule.name:
        return inputs
    name, check = spec.RULES[rule.name], margin_spec.angle if rule.name == "top_k" else checks.real
    beside = spec.widest(xp, inputs.embeddings, inputs.weight)
    return inputs._replace(rule_value=xp.stopped(margin_spec.as_array(xp, name, rule.value, beside, check)))


def label_cosines(xp: Framework, inputs: spec.Inputs, sub_centers: int) -> tuple[Tensor, Tensor]:
    """Each label's cosine, and cos(θ + margin), above which the curriculum picks a class. NaN without a label here."""
    given = xp.stopped(inputs.embeddings), xp.stopped(inputs.weight), inputs.labels, xp.stopped(inputs.margin)
    cosines, bounds = xp.call("label_cosine", given, spec.LabelOptions(sub_centers))
    return cosines, bounds


def nearest_others(xp: Framework, inputs: spec.Inputs, options: spec.Options, count: int) -> tuple[Tensor, Tensor]:
    """The cosines and classes of the `count` nearest besides the label, by the loss's own products."""
    search = top_k_spec.Options(count, options.sub_centers, False, options.operands)
    return top_k_spec.nearest(xp, inputs.embeddings, inputs.weight, inputs.labels, search)


def fused(xp: Framework, inputs: spec.Inputs, options: spec.Options) -> tuple[spec.Results, Stats | None]:
    """The op alone: `inputs` hold all that the rule in `options` needs."""
    results = spec.Results(*xp.call("margin_cross_entropy", inputs, options))
    if not options.stats:
        return results, None
    cosines = xp.stopped(results.label_cosines), xp.stopped(results.rival_cosines)
    return results, Stats(*cosines, xp.cast(results.rivals, "int64"))


def loss(
    xp: Framework, inputs: spec.Inputs, options: spec.Options, rule: Rule, reduction: str
) -> Tensor | tuple[Tensor, Stats]:
    if rule.name:
        inputs, options = with_rule(xp, inputs, rule), options._replace(rule=rule.name)
    if rule.name == "top_k":
        inputs = inputs._replace(picks=nearest_others(xp, inputs, options, rule.picks)[1])
    elif rule.name == "curriculum" and inputs.bounds is None:
        inputs = inputs._replace(bounds=label_cosines(xp, inputs, options.sub_centers)[1])
    results, stats = fused(xp, inputs, options)
    value = results.losses if reduction == "none" else results.losses.sum()
    return value if stats is None else (value, stats)
