"""The results have no gradient."""

from ..primitive import Primitive, no_gradients, no_tangents
from . import formula, spec

PRIMITIVES = (
    Primitive(
        "cosine_top_k",
        __package__,
        ("embeddings", "weight", "labels?"),
        spec.Options,
        spec.outputs,
        formula.cosine_top_k,
        jvp=no_tangents,
        vjp=no_gradients,
        returns=("cosines", "classes"),
        verify=spec.verify,
        verified=("labels",),
        shown=(("labels", "exclude"),),
        has_kernels=lambda options: options.k <= spec.MOST_K_IN_KERNELS,
    ),
)
