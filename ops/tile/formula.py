"""The formula."""

from ..arrays import Arrays
from ..primitive import Tensor, accumulator
from .spec import Options


def tile(xp: Arrays, options: Options, x: Tensor) -> list[Tensor]:
    dtype = xp.dtype(x)
    if xp.differentiated and "float" in dtype:  # so that the copies' gradients are added before they are rounded
        x = xp.cast(x, accumulator(dtype))
    copies = [options.tiles if axis == options.axis % x.ndim else 1 for axis in range(x.ndim)]
    return [xp.cast(xp.np.tile(x, tuple(copies)), dtype)]


def tile_backward(xp: Arrays, options: Options, grad: Tensor) -> list[Tensor]:
    axis, dtype, shape = options.axis % grad.ndim, xp.dtype(grad), grad.shape
    copies = grad.reshape((*shape[:axis], options.tiles, shape[axis] // options.tiles, *shape[axis + 1 :]))
    if dtype == accumulator(dtype):
        return [copies.sum(axis)]
    copies = xp.np.moveaxis(copies, axis, -1)

    def summed(_: Tensor, copies: Tensor) -> Tensor:
        return xp.cast(xp.cast(copies, "float32").sum(-1), dtype)

    return [xp.piecewise(summed, copies[..., 0], copies, weight=options.tiles)]
