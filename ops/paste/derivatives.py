"""Batching. The result has no gradient."""

from collections.abc import Sequence

from ..primitive import Framework, Primitive, Tensor, folded, no_gradients, no_tangents, stacked
from . import formula, spec


def _batch(xp: Framework, size: int, options: spec.Options, batched: Sequence[bool], *inputs: Tensor) -> list[Tensor]:
    masks, boxes = stacked(xp, size, batched, *inputs)
    (out,) = xp.call("paste_masks", (folded(masks), folded(boxes)), options)
    return [out.reshape((*masks.shape[:2], *out.shape[1:]))]


PRIMITIVES = (
    Primitive(
        "paste_masks",
        __package__,
        ("masks", "boxes"),
        spec.Options,
        spec.outputs,
        formula.paste_masks,
        jvp=no_tangents,
        vjp=no_gradients,
        batch=_batch,
        verify=spec.verify,
        verified=("boxes",),
    ),
)
