"""Batching. The results have no gradient."""

from collections.abc import Sequence

from ..primitive import Framework, Primitive, Tensor, folded, no_gradients, no_tangents, stacked
from . import formula, spec


def _batch(xp: Framework, size: int, options: spec.Options, batched: Sequence[bool], *inputs: Tensor) -> list[Tensor]:
    heatmaps, boxes = stacked(xp, size, batched, *inputs)
    results = xp.call("locate_keypoints", (folded(heatmaps), folded(boxes)), options)
    return [x.reshape((*heatmaps.shape[:2], *x.shape[1:])) for x in results]


PRIMITIVES = (
    Primitive(
        "locate_keypoints",
        __package__,
        ("heatmaps", "boxes"),
        spec.Options,
        spec.outputs,
        formula.locate_keypoints,
        jvp=no_tangents,
        vjp=no_gradients,
        batch=_batch,
        verify=spec.verify,
        verified=("boxes",),
        returns=("points", "peaks"),
    ),
)
