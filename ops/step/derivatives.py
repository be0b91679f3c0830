"""The primitive. It has no result, and so no derivative."""

from ..primitive import Primitive, no_gradients, no_tangents
from . import formula, spec

PRIMITIVES = (
    Primitive(
        "optimizer_step",
        __package__,
        tuple(name + "?" * (name not in spec.REQUIRED) for name in spec.Inputs._fields),
        spec.Options,
        spec.outputs,
        formula.optimizer_step,
        jvp=no_tangents,
        vjp=no_gradients,
        returns=(),
        mutates=spec.WRITTEN,
        scalars=spec.NUMBERS,
    ),
)
