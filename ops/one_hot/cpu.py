"""The NumPy path."""

from collections.abc import Sequence

import numpy as np

from ..primitive import accumulator
from .spec import Options, inner_edges


def _hot_places(options: Options, x: np.ndarray) -> np.ndarray:
    """The flat index of each value's bucket in a contiguous [..., bins] array."""
    values = x.astype(np.float64).ravel()
    places = np.searchsorted(inner_edges(options), values, side="right")
    places[np.isnan(values)] = 0
    return places + np.arange(x.size) * options.bins


def bucket_one_hot(options: Options, outputs: Sequence[np.ndarray], x: np.ndarray, tangent: np.ndarray | None) -> None:
    (out,) = outputs
    if tangent is None:
        out.view(f"u{out.itemsize}")[...] = 0
        out.reshape(-1)[_hot_places(options, x)] = 1
    else:
        share = tangent.astype(accumulator(x.dtype.name)) / options.bins
        out[...] = -share[..., None]
        out.reshape(-1)[_hot_places(options, x)] = share.ravel()


def bucket_one_hot_backward(options: Options, outputs: Sequence[np.ndarray], x: np.ndarray, grad: np.ndarray) -> None:
    signed = grad.astype(accumulator(x.dtype.name), order="C")
    signed.reshape(-1)[_hot_places(options, x)] *= -1
    outputs[0][...] = np.einsum("...i->...", signed) / -options.bins
