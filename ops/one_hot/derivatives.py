"""Derivatives and batching. The surrogate is linear in the gradient and, between edges, constant in x."""

from collections.abc import Sequence

from ..primitive import Call, Framework, Primitive, Tensor, stacked
from . import formula, spec


def _spread(xp: Framework, call: Call[spec.Options], tangent: Tensor) -> Tensor:
    return None if tangent is None else xp.call("bucket_one_hot", (call.inputs[0], tangent), call.options)[0]


def _collect(xp: Framework, call: Call[spec.Options], grad: Tensor) -> Tensor:
    return None if grad is None else xp.call("bucket_one_hot_backward", (call.inputs[0], grad), call.options)[0]


def _jvp(xp: Framework, call: Call[spec.Options], along_x: Tensor, along_tangent: Tensor) -> list[Tensor]:
    return [_spread(xp, call, along_x if call.arrays[1] is None else along_tangent)]


def _vjp(xp: Framework, call: Call[spec.Options], needs: Sequence[bool], grad: Tensor) -> list[Tensor]:
    if call.arrays[1] is None:
        return [_collect(xp, call, grad), None]
    return [None, _collect(xp, call, grad if needs[1] else None)]


PRIMITIVES = (
    Primitive(
        "bucket_one_hot",
        __package__,
        ("x", "tangent?"),
        spec.Options,
        spec.outputs,
        formula.bucket_one_hot,
        jvp=_jvp,
        vjp=_vjp,
        batch=lambda xp, size, options, *rest: xp.call("bucket_one_hot", stacked(xp, size, *rest), options),
        drops_last=lambda options: True,
    ),
    Primitive(
        "bucket_one_hot_backward",
        __package__,
        ("x", "grad"),
        spec.Options,
        spec.backward_outputs,
        formula.bucket_one_hot_backward,
        jvp=lambda xp, call, along_x, along_grad: [_collect(xp, call, along_grad)],
        vjp=lambda xp, call, needs, vector: [None, _spread(xp, call, vector if needs[1] else None)],
        batch=lambda xp, size, options, *rest: xp.call("bucket_one_hot_backward", stacked(xp, size, *rest), options),
        drops_last=lambda options: True,
    ),
)
