"""Derivatives and batching. Tiling and summing the tiles are linear, and each other's transpose."""

from collections.abc import Callable, Sequence

from ..primitive import Framework, Output, Primitive, Tensor
from . import formula, spec


def _primitive(name: str, transpose: str, argument: str, outputs: Callable[..., Sequence[Output]]) -> Primitive:
    def batch(xp: Framework, size: int, options: spec.Options, batched: Sequence[bool], x: Tensor) -> Sequence[Tensor]:
        return xp.call(name, (x,), spec.Options(options.tiles, options.axis % (x.ndim - 1) + 1))

    return Primitive(
        name,
        __package__,
        (argument,),
        spec.Options,
        outputs,
        getattr(formula, name),
        jvp=lambda xp, call, tangent: xp.call(name, (tangent,), call.options),
        vjp=lambda xp, call, needs, grad: xp.call(transpose, (grad,), call.options),
        batch=batch,
        drops_last=lambda options: True,
    )


PRIMITIVES = (
    _primitive("tile", "tile_backward", "x", spec.outputs),
    _primitive("tile_backward", "tile", "grad", spec.backward_outputs),
)
