"""Options, checks and output shapes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .. import checks
from ..cosines.spec import MOST_SUB_CENTERS, OPERANDS, Operands, check_operands
from ..margin.spec import verify_labels
from ..primitive import Array, Framework, Output, Tensor, accumulator, without_trailing_ones

MOST_K = 2048
MOST_K_IN_KERNELS = 128  # they keep the nearest in registers


class Options(NamedTuple):
    k: int
    sub_centers: int
    # If not, the search is the loss's: products are rounded as they are there, and a label beyond the classes is none.
    exact: bool = True
    operands: Operands = ""  # as the loss's option


def options(k: int, sub_centers: int) -> Options:
    result = Options(checks.integer("k", k), checks.integer("sub_centers", sub_centers))
    _check_ranges(result)
    return result


def _check_ranges(options: Options) -> None:
    checks.within("k", options.k, 1, MOST_K)
    checks.within("sub_centers", options.sub_centers, 1, MOST_SUB_CENTERS)
    checks.choice("operands", options.operands, OPERANDS)


def nearest(
    xp: Framework, embeddings: Tensor, weight: Tensor, labels: Tensor | None, options: Options
) -> tuple[Tensor, Tensor]:
    """Cosines and classes, [B, k], leaving out each row's label. Where classes run out, they are NaN and -1."""
    cosines, classes = xp.call("cosine_top_k", (xp.stopped(embeddings), xp.stopped(weight), labels), options)
    return cosines, xp.cast(classes, "int64")


def check_k(xp: Framework, k: int, classes: int) -> None:
    if xp.holds(classes < k):
        raise ValueError(f"k must be at most the number of classes, {classes}, got {k}")


def inputs(xp: Framework, embeddings: Tensor, weight: Tensor, exclude: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The op takes `exclude` as its labels."""
    embeddings, weight = checks.array(xp, "embeddings", embeddings), checks.array(xp, "weight", weight)
    return (
        embeddings,
        weight,
        None if exclude is None else without_trailing_ones(checks.array(xp, "exclude", exclude), 1),
    )


def cosine_top_k(
    xp: Framework, embeddings: Tensor, weight: Tensor, k: int, sub_centers: int, exclude: Tensor | None
) -> tuple[Tensor, Tensor]:
    (embeddings, weight, exclude), checked = inputs(xp, embeddings, weight, exclude), options(k, sub_centers)
    if weight.ndim == 2:
        check_k(xp, checked.k, weight.shape[0] // checked.sub_centers)
    return nearest(xp, embeddings, weight, exclude, checked)


def outputs(options: Options, embeddings: Array, weight: Array, labels: Array | None) -> list[Output]:
    _check_ranges(options)
    check_operands(embeddings, weight, options.sub_centers)
    if labels is not None:
        checks.dtype("exclude", labels, checks.INTEGERS)
        checks.shape("exclude", labels, embeddings.shape[0])
    shape = embeddings.shape[0], options.k
    return [Output(shape, accumulator(embeddings.dtype, weight.dtype)), Output(shape, "int32")]


def verify(options: Options, arrays: Sequence[Array], labels: np.ndarray | None) -> None:
    if options.exact and labels is not None:
        verify_labels(labels, arrays[1].shape[0] // options.sub_centers, "exclude")
