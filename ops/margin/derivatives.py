"""Derivatives and batching.

The kernels carry the cosines' first derivative. What remains touches one entry per row, and is left to the framework.
"""

from collections.abc import Sequence
from typing import Any

from ..primitive import Array, Call, Framework, Primitive, Tensor, accumulator, folded, stacked, total
from . import formula, spec
from .target import target

COSINE, LABELS, MARGIN, COS_MARGIN, SCALE, GRAD = range(6)


class _Rows:
    """Each row's entry at its label."""

    def __init__(self, xp: Framework, call: Call[spec.Options]) -> None:
        cosine, labels, margin, _, scale = call.inputs[:GRAD]
        self.xp, self.real = xp, accumulator(call.arrays[COSINE].dtype)
        labels, labelled, self.bad = spec.read_labels(xp, labels, cosine.shape[1])
        self.hot = labelled[:, None] & (labels[:, None] == xp.arange(cosine.shape[1], cosine)[None])
        self.scale = xp.cast(scale, self.real)
        at_label = self.pick(cosine)
        margin = xp.np.zeros_like(at_label) + xp.cast(margin, self.real)
        self.target = target(xp.np, at_label, margin, *call.options)

    def pick(self, matrix: Tensor) -> Tensor:
        return self.xp.cast(self.xp.np.where(self.hot, matrix, 0).sum(1), self.real)

    def place(self, values: Tensor) -> Tensor:
        return self.xp.np.where(self.hot, values.reshape(-1, 1), 0)


def like_parameter(per_row: Tensor, parameter: Array) -> Tensor:
    return per_row if parameter.shape else per_row.sum()


def _times_slope(xp: Framework, call: Call[spec.Options], vector: Tensor) -> Tensor:
    if vector is None:
        return None
    return xp.call("angular_margin_backward", (*call.inputs[:GRAD], vector), call.options)[0]


def _by_scale(xp: Framework, call: Call[spec.Options], name: str, rows: _Rows) -> Tensor:
    """Both primitives are linear in the scale."""
    inputs = [xp.np.ones_like(x) if i == SCALE else x for i, x in enumerate(call.inputs)]
    inputs[COSINE] = xp.cast(inputs[COSINE], rows.real)  # the result is summed, so it is not rounded first
    return xp.np.where(rows.bad[:, None], 0, xp.call(name, inputs, call.options)[0])


def _row_slopes(call: Call[spec.Options], rows: _Rows) -> dict[int, Tensor]:
    """How the label's entry of the output moves with each input, beyond what the backward kernel gives."""
    if len(call.inputs) == GRAD:
        return {MARGIN: rows.scale * rows.target.by_margin, COS_MARGIN: -rows.scale}
    weight = rows.scale * rows.pick(call.inputs[GRAD])
    return {COSINE: weight * rows.target.by_cosine_twice, MARGIN: weight * rows.target.by_both}


def _primitive(name: str, inputs: tuple[str, ...], linear: int, **fields: Any) -> Primitive:
    """`linear` is the input whose derivative is the backward kernel."""

    def jvp(xp: Framework, call: Call[spec.Options], *tangents: Tensor) -> list[Tensor]:
        terms = [_times_slope(xp, call, tangents[linear])]
        if any(t is not None for i, t in enumerate(tangents) if i not in (linear, LABELS)):
            rows = _Rows(xp, call)
            for i, slope in _row_slopes(call, rows).items():
                if tangents[i] is not None:
                    terms.append(rows.place(slope * (rows.pick(tangents[i]) if i == COSINE else tangents[i])))
            if tangents[SCALE] is not None:
                terms.append(_by_scale(xp, call, name, rows) * tangents[SCALE])
        return [total(*terms)]

    def vjp(xp: Framework, call: Call[spec.Options], needs: Sequence[bool], grad: Tensor) -> list[Tensor]:
        grads = [None] * len(needs)
        if needs[linear]:
            grads[linear] = _times_slope(xp, call, grad)
        if sum(needs) > needs[linear] + needs[LABELS]:
            rows = _Rows(xp, call)
            at_label = rows.pick(grad)
            for i, slope in _row_slopes(call, rows).items():
                if needs[i]:
                    per_row = slope * at_label
                    grads[i] = rows.place(per_row) if i == COSINE else like_parameter(per_row, call.arrays[i])
            if needs[SCALE]:
                grads[SCALE] = (_by_scale(xp, call, name, rows) * xp.np.where(rows.bad[:, None], 0, grad)).sum()
        return grads

    def batch(
        xp: Framework, size: int, options: spec.Options, batched: Sequence[bool], *values: Tensor
    ) -> list[Tensor] | None:
        if batched[SCALE]:
            return None
        inputs = stacked(xp, size, batched, *values)
        shape = inputs[COSINE].shape
        for i, x in enumerate(inputs):
            if x.ndim > 1:
                inputs[i] = folded(x)
            else:
                inputs[i] = folded(xp.np.broadcast_to(x[:, None], shape[:2])) if batched[i] else values[i]
        return [xp.call(name, inputs, options)[0].reshape(shape)]

    return Primitive(
        name,
        __package__,
        inputs,
        spec.Options,
        formula=getattr(formula, name),
        jvp=jvp,
        vjp=vjp,
        batch=batch,
        scalars=spec.PARAMETERS,
        **fields,
    )


_INPUTS = ("cosine", "labels", *spec.PARAMETERS)
PRIMITIVES = (
    _primitive(
        "angular_margin",
        _INPUTS,
        COSINE,
        outputs=spec.outputs,
        verify=lambda options, arrays, labels: spec.verify_labels(labels, arrays[COSINE].shape[1]),
        verified=("labels",),
    ),
    _primitive("angular_margin_backward", (*_INPUTS, "grad"), GRAD, outputs=spec.backward_outputs),
)
