"""The gradient. The loss has no forward mode and no second derivative."""

from collections.abc import Sequence
from typing import NoReturn

from ..margin.derivatives import like_parameter
from ..margin.spec import PARAMETERS
from ..primitive import Call, Framework, Primitive, Tensor, no_gradients, no_tangents
from . import formula, spec

_INPUTS = tuple(name + "?" * (name in spec.Inputs._field_defaults) for name in spec.Inputs._fields)
_ADDED = (*spec.Inputs._field_defaults.items(), *spec.Options._field_defaults.items())
_SCALARS = (*PARAMETERS, "rule_value")


def _vjp(xp: Framework, call: Call[spec.Options], needs: Sequence[bool], *vectors: Tensor) -> spec.Inputs:
    wanted, arrays, by = spec.Inputs(*needs), spec.Inputs(*call.arrays), spec.Results(*vectors)
    options = spec.BackwardOptions(wanted.embeddings or wanted.scale, wanted.weight, wanted.scale, call.options)
    upstream = spec.Upstream(**call.outputs, grad_loss=by.losses, grad_log_sum=by.log_sums)
    grads = spec.Gradients(*xp.call("margin_cross_entropy_backward", (*call.inputs, *upstream), options))
    values = {
        name: like_parameter(getattr(grads, name), getattr(arrays, name)) if getattr(wanted, name) else None
        for name in PARAMETERS
    }
    return spec.Inputs(grads.embeddings, grads.weight, labels=None, **values)


def _no_second_derivative(*_: object) -> NoReturn:
    raise NotImplementedError("margin_cross_entropy has no second derivative; angular_margin on the cosines has one")


PRIMITIVES = (
    Primitive(
        "margin_cross_entropy",
        __package__,
        _INPUTS,
        spec.Options,
        spec.outputs,
        formula.margin_cross_entropy,
        jvp=None,
        vjp=_vjp,
        returns=spec.Results._fields,
        kept_outputs=("others", "inverse_norms", "divisor"),
        added=_ADDED,
        scalars=_SCALARS,
        verify=spec.verify,
        verified=("labels",),
    ),
    Primitive(
        "margin_cross_entropy_backward",
        __package__,
        (*_INPUTS, "others", "inverse_norms", "divisor", "grad_loss?", "grad_log_sum?"),
        spec.BackwardOptions,
        spec.backward_outputs,
        formula.margin_cross_entropy_backward,
        jvp=_no_second_derivative,
        vjp=_no_second_derivative,
        returns=spec.Gradients._fields,
        added=(*_ADDED, ("for_scale", True)),
        scalars=_SCALARS,
    ),
    Primitive(
        "label_cosine",
        __package__,
        ("embeddings", "weight", "labels", "margin"),
        spec.LabelOptions,
        spec.label_outputs,
        formula.label_cosine,
        jvp=no_tangents,
        vjp=no_gradients,
        returns=("cosines", "bounds"),
        scalars=PARAMETERS,
    ),
)
