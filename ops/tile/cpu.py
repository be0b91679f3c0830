"""The NumPy path."""

from collections.abc import Sequence

import numpy as np

from ..primitive import accumulator
from .spec import Options


def _split(tiled: np.ndarray, options: Options) -> tuple[np.ndarray, int]:
    """A view with the tiles on an axis of their own, and that axis."""
    axis = options.axis % tiled.ndim
    return tiled.reshape(*tiled.shape[:axis], options.tiles, -1, *tiled.shape[axis + 1 :]), axis


def tile(options: Options, outputs: Sequence[np.ndarray], x: np.ndarray) -> None:
    tiles, axis = _split(outputs[0], options)
    tiles[...] = np.expand_dims(x, axis)


def tile_backward(options: Options, outputs: Sequence[np.ndarray], grad: np.ndarray) -> None:
    tiles, axis = _split(grad, options)
    outputs[0][...] = tiles.sum(axis, dtype=accumulator(grad.dtype.name))
