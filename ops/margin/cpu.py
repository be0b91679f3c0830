"""The NumPy path."""

from collections.abc import Sequence

import numpy as np

from ..primitive import accumulator
from . import formula
from .spec import Options, comparable, sort_labels


def at_rows(parameter: np.ndarray, rows: np.ndarray, real: str) -> np.ndarray:
    return (parameter[rows] if parameter.ndim else parameter).astype(real)


def angular_margin(
    options: Options,
    outputs: Sequence[np.ndarray],
    cosine: np.ndarray,
    labels: np.ndarray,
    margin: np.ndarray,
    cos_margin: np.ndarray,
    scale: np.ndarray,
    grad: np.ndarray | None = None,
) -> None:
    (out,) = outputs
    real = accumulator(out.dtype.name)
    scale, labels = scale.astype(real), comparable(labels)
    np.multiply(cosine if grad is None else grad, scale, out=out, dtype=real, casting="unsafe")
    labelled, bad = sort_labels(np, labels, out.shape[1])
    (rows,) = np.nonzero(labelled)
    at_label = rows, labels[rows].astype(np.int64)
    target = formula.target(np, cosine[at_label].astype(real), at_rows(margin, rows, real), *options)
    if grad is None:
        out[at_label] = (target.value - at_rows(cos_margin, rows, real)) * scale
        out[bad] = np.nan
    else:
        out[at_label] = target.by_cosine * grad[at_label].astype(real) * scale
        out[bad] = 0


angular_margin_backward = angular_margin
