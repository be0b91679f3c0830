"""The formula: the same steps as the kernels, a chunk of classes at a time."""

import math
from collections.abc import Callable, Sequence

from ..arrays import Arrays, State
from ..margin.formula import turned
from ..margin.spec import read_labels
from ..margin.target import target
from ..primitive import Tensor, accumulator
from .spec import ABSENT, EPSILON, BackwardOptions, Gradients, Inputs, Options, Results, backward_inputs

LEAST_CHUNK = 16  # classes


def normalised(xp: Arrays, x: Tensor) -> tuple[Tensor, Tensor]:
    """Unit vectors along the last axis, and 1/norm. That is 0 for a zero vector, which so gets no gradient."""
    np, norms = xp.np, xp.norms(x)
    inverse = np.where(norms == 0, 0, 1 / np.where(norms < EPSILON, EPSILON, norms))
    return x * inverse[..., None], inverse


def _through_norm(xp: Arrays, grad: Tensor, unit: Tensor, inverse: Tensor) -> Tensor:
    """A vector's gradient from that of its normalised form, which may be overwritten."""
    radial = xp.np.where(inverse > 0.999999 / EPSILON, 0, (grad * unit).sum(1))
    grad -= radial[:, None] * unit
    grad *= inverse[:, None]
    return grad


def _softplus(xp: Arrays, x: Tensor) -> Tensor:
    return xp.np.logaddexp(x, xp.np.zeros_like(x))


class _Batch:
    """The unit embeddings, and everything about the labels' entries."""

    def __init__(self, xp: Arrays, options: Options, inputs: Inputs) -> None:
        np, self.xp, self.weight, self.subs = xp.np, xp, inputs.weight, options.sub_centers
        self.real = accumulator(xp.dtype(inputs.embeddings), xp.dtype(self.weight))
        self.margin, cos_margin, self.scale = (xp.cast(x, self.real) for x in inputs.values)
        classes = self.weight.shape[0] // self.subs
        self.per_class = options.label_smoothing / (np.zeros_like(self.scale) + (*options.shard_of, classes)[0])
        self.labels, self.labelled, beyond = read_labels(xp, inputs.labels, classes)
        self.counts, self.bad = (
            (self.labelled | beyond, beyond & ~beyond) if options.shard_of else (self.labelled, beyond)
        )
        embeddings = np.where(self.counts[:, None], xp.cast(inputs.embeddings, self.real), 0)
        self.units, self.inverse = normalised(xp, embeddings)

        candidates = self.labels[:, None] * self.subs + xp.arange(self.subs, self.labels)[None]
        centres, _ = normalised(xp, xp.cast(xp.take(self.weight, candidates), self.real))
        cosines = (self.units[:, None] * centres).sum(2)
        nearest = np.argmax(cosines, 1)
        self.centre, self.cosine = xp.pick(candidates, nearest, 1), xp.pick(cosines, nearest, 1)
        self.value = np.where(self.labelled, turned(xp, options.margin, self.cosine, self.margin) - cos_margin, 0)
        self.logit = self.value * self.scale

    def scan(
        self, step: Callable[[State, Tensor, Tensor], tuple[State, Sequence[Tensor]]], state: State
    ) -> tuple[State, Sequence[Tensor]]:
        """Over the weight, in chunks of whole classes."""
        widest = 1 if self.xp.traced else max(*self.units.shape)
        length = max(self.xp.entries // (widest * self.subs), LEAST_CHUNK) * self.subs
        return self.xp.scan(step, state, [self.weight], length)

    def logits(self, centres: Tensor) -> tuple[Tensor, Tensor | None]:
        """From a chunk's unit centres: each class's logit, and its nearest sub-centre."""
        xp = self.xp
        if self.subs == 1:
            return xp.matmul(self.units * self.scale, centres.T), None
        cosines = xp.matmul(self.units, centres.T).reshape(
            (self.units.shape[0], centres.shape[0] // self.subs, self.subs)
        )
        winners = xp.np.argmax(cosines, 2)
        return xp.pick(cosines, winners, 2) * self.scale, winners

    def at_labels(self, matrix: Tensor, first: Tensor, value: float) -> Tensor:
        """A chunk's matrix, which may be overwritten, with `value` at the labels. `first` is its row of the weight."""
        xp, local = self.xp, self.labels - first // self.subs
        here = self.labelled & (local >= 0) & (local < matrix.shape[1])
        column = xp.np.where(here, local, 0)
        return xp.put(matrix, column, xp.np.where(here, value, xp.pick(matrix, column, 1)))

    def exp_below(self, logits: Tensor, top: Tensor) -> Tensor:
        """The floor keeps subnormal numbers, which are very slow, out of the matrix products."""
        return self.xp.exp_below(logits, top, -60 if self.real == "float32" else -600)


def margin_cross_entropy(xp: Arrays, options: Options, *arrays: Tensor) -> Results:
    np, batch = xp.np, _Batch(xp, options, Inputs(*arrays))

    def step(sums: tuple[Tensor, Tensor], first: Tensor, weight: Tensor) -> tuple[tuple[Tensor, Tensor], list[Tensor]]:
        (others, plain), (centres, inverse) = sums, normalised(xp, xp.cast(weight, batch.real))
        logits, _ = batch.logits(centres)
        if options.label_smoothing:
            logits = batch.at_labels(logits, first, 0)
            plain = plain + logits.sum(1)
        logits = batch.at_labels(logits, first, ABSENT)
        top = xp.stopped(np.amax(logits, 1))
        return (np.logaddexp(others, top + np.log(batch.exp_below(logits, top).sum(1))), plain), [inverse]

    zero = np.zeros_like(batch.logit)
    (others, plain), (inverse_norms,) = batch.scan(step, (zero + ABSENT, zero))
    losses = np.where(batch.labelled, _softplus(xp, others - batch.logit), others)
    log_sums = np.where(batch.counts, losses + batch.logit, 0)
    if options.label_smoothing:
        losses = losses + options.label_smoothing * batch.logit - batch.per_class * (plain + batch.logit)
    counted = xp.cast(batch.counts.sum(), batch.real).reshape((1,))
    divisor = np.clip(counted, 1, None) if options.mean else np.ones_like(counted)
    losses = np.where(batch.counts, losses / divisor, np.where(batch.bad, math.nan, zero))
    return Results(losses, log_sums, others, inverse_norms, divisor)


def margin_cross_entropy_backward(xp: Arrays, options: BackwardOptions, *arrays: Tensor) -> Gradients:
    inputs, upstream = backward_inputs(arrays)
    np, batch, others = xp.np, _Batch(xp, options.forward, inputs), upstream.others
    by_loss, by_log_sum = (
        np.zeros_like(others) if grad is None else np.where(batch.counts, grad, 0)
        for grad in (upstream.grad_loss, upstream.grad_log_sum)
    )
    by_loss, gap = by_loss / upstream.divisor, others - batch.logit
    log_sums = np.where(batch.labelled, batch.logit + _softplus(xp, gap), np.where(batch.counts, others, 0))
    miss = np.exp(-_softplus(xp, -gap)) - options.forward.label_smoothing + batch.per_class  # 1 - softmax, and so on
    by_logit = np.where(batch.labelled, by_log_sum * np.exp(-_softplus(xp, gap)) - by_loss * miss, 0)
    slopes = target(np, batch.cosine, batch.margin, *options.forward.margin)
    pull = np.where(batch.labelled, by_logit * slopes.by_cosine * batch.scale, 0)[:, None]
    label_terms, scaled_units = pull * batch.units, batch.units * batch.scale

    def step(sums: Tensor, first: Tensor, weight: Tensor) -> tuple[Tensor, list[Tensor]]:
        centres, inverse = normalised(xp, xp.cast(weight, batch.real))
        logits, winners = batch.logits(centres)
        grads = batch.exp_below(logits, log_sums)
        grads *= (by_loss + by_log_sum)[:, None]
        if options.forward.label_smoothing:
            grads -= (by_loss * batch.per_class)[:, None]
        grads = batch.at_labels(grads, first, 0)
        if winners is not None:
            won = winners[..., None] == xp.arange(batch.subs, winners)[None, None]
            grads = np.where(won, grads[..., None], 0).reshape((grads.shape[0], centres.shape[0]))
        if options.for_embeddings:
            sums = sums + xp.matmul(grads, centres)
        if not options.for_weight:
            return sums, []
        here = (batch.centre >= first) & (batch.centre < first + centres.shape[0])
        own = np.where(here, batch.centre - first, 0), np.where(here[:, None], label_terms, 0)
        centre_grads = xp.add_rows(xp.matmul(grads.T, scaled_units), *own)
        return sums, [xp.cast(_through_norm(xp, centre_grads, centres, inverse), xp.dtype(weight))]

    sums, weight_grads = np.zeros_like(batch.units), ()
    if options.for_embeddings or options.for_weight:
        sums, weight_grads = batch.scan(step, sums)  # type: ignore[assignment]
    embedding_grad = xp.zeros((0,), batch.real, others)
    if options.for_embeddings:
        own_centres, _ = normalised(xp, xp.cast(xp.take(inputs.weight, batch.centre), batch.real))
        by_units = sums * batch.scale + np.where(batch.labelled[:, None], pull * own_centres, 0)
        embedding_grad = np.where(batch.counts[:, None], _through_norm(xp, by_units, batch.units, batch.inverse), 0)
    return Gradients(
        xp.cast(embedding_grad, xp.dtype(inputs.embeddings)),
        weight_grads[0] if weight_grads else xp.zeros((0,), xp.dtype(inputs.weight), others),
        margin=np.where(batch.labelled, by_logit * batch.scale * slopes.by_margin, 0),
        cos_margin=np.where(batch.labelled, -by_logit * batch.scale, 0),
        scale=np.where(batch.counts, (sums * batch.units).sum(1), 0) + by_logit * batch.value,
    )
