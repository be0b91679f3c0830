"""Derivatives and batching."""

from collections.abc import Sequence

from ..primitive import Call, Framework, Primitive, Tensor, stacked, total
from . import formula, spec


def _times_slope(
    xp: Framework, x: Tensor, vector: Tensor, factor: float, options: spec.Options | spec.BackwardOptions
) -> Tensor:
    """vector · d/dx of factor · (shift + scale·x)^power."""
    factor *= options.power * options.scale
    if factor == 0:
        return xp.np.zeros_like(x)
    slope = spec.BackwardOptions(factor, spec.lowered(options.power), options.scale, options.shift)
    return xp.call("power_backward", (x, vector), slope)[0]


def _jvp(xp: Framework, call: Call[spec.Options], tangent: Tensor) -> list[Tensor]:
    return [_times_slope(xp, call.inputs[0], tangent, 1.0, call.options)]


def _backward_jvp(
    xp: Framework, call: Call[spec.BackwardOptions], x_tangent: Tensor, grad_tangent: Tensor
) -> list[Tensor]:
    return [total(*_backward_terms(xp, call, x_tangent, grad_tangent))]


def _backward_vjp(
    xp: Framework, call: Call[spec.BackwardOptions], needs: Sequence[bool], vector: Tensor
) -> list[Tensor]:
    return _backward_terms(xp, call, *(vector if need else None for need in needs))


def _backward_terms(
    xp: Framework, call: Call[spec.BackwardOptions], along_x: Tensor, along_grad: Tensor
) -> list[Tensor]:
    (x, grad), options = call.inputs, call.options
    return [
        None if along_x is None else _times_slope(xp, x, along_x * grad, options.factor, options),
        None if along_grad is None else xp.call("power_backward", (x, along_grad), options)[0],
    ]


PRIMITIVES = (
    Primitive(
        "power",
        __package__,
        ("x",),
        spec.Options,
        spec.outputs,
        formula.power,
        jvp=_jvp,
        vjp=lambda xp, call, needs, grad: _jvp(xp, call, grad),
        batch=lambda xp, size, options, batched, x: xp.call("power", (x,), options),
    ),
    Primitive(
        "power_backward",
        __package__,
        ("x", "grad"),
        spec.BackwardOptions,
        spec.backward_outputs,
        formula.power_backward,
        jvp=_backward_jvp,
        vjp=_backward_vjp,
        batch=lambda xp, size, options, *rest: xp.call("power_backward", stacked(xp, size, *rest), options),
    ),
)
