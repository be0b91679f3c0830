"""The formula."""

import math
import operator

from ..arrays import Arrays
from ..primitive import Tensor, accumulator
from .spec import Options, inner_edges


def _lower_edges(options: Options, real: str) -> list[float]:
    """Each bucket's, then NaN, which no value reaches, up to a power of two."""
    return [-math.inf, *inner_edges(options, real), *[math.nan] * (2 ** _halvings(options) - options.bins)]


def _halvings(options: Options) -> int:
    return (options.bins - 1).bit_length()


def _buckets(xp: Arrays, options: Options, x: Tensor) -> Tensor:
    """A binary search without branches: ONNX has no `searchsorted`, and a CPU mispredicts most of its steps."""
    real, options = accumulator(xp.dtype(x)), options._replace(bins=operator.index(options.bins))  # edges are constants
    edges, x = xp.constant(_lower_edges, (options, real), real, x), xp.cast(x, real)
    bucket = xp.cast(xp.np.zeros_like(x), "int32")
    for halving in reversed(range(_halvings(options))):
        step = 2**halving
        bucket += xp.cast(xp.take(edges[step:], bucket) <= x, "int32") * step  # OpenVINO's >= holds for a NaN
    return bucket


def bucket_one_hot(xp: Arrays, options: Options, x: Tensor, tangent: Tensor | None) -> list[Tensor]:
    np, dtype = xp.np, xp.dtype(x)

    def encoded(x: Tensor, tangent: Tensor | None = None) -> Tensor:
        hot = _buckets(xp, options, x)[..., None] == xp.cast(xp.arange(options.bins, x), "int32")[(None,) * x.ndim]
        if tangent is None and not xp.differentiated:
            return xp.cast(hot, dtype)
        # Without a tangent, the surrogate rides on a zero that has the slope of x.
        along = np.where(np.isfinite(x), x - xp.stopped(x), 0) if tangent is None else tangent
        share = xp.cast(along, accumulator(dtype))[..., None] / options.bins
        spread = xp.cast(np.where(hot, share, -share), dtype)
        return xp.cast(hot, dtype) + spread if tangent is None else spread

    return [xp.piecewise(encoded, x, *[] if tangent is None else [tangent], weight=max(options.bins // 4, 1))]


def bucket_one_hot_backward(xp: Arrays, options: Options, x: Tensor, grad: Tensor) -> list[Tensor]:
    def collected(x: Tensor, grad: Tensor) -> Tensor:
        grad = xp.cast(grad, accumulator(xp.dtype(x)))
        hot = xp.pick(grad, _buckets(xp, options, x), x.ndim)
        return xp.cast((hot - (grad.sum(-1) - hot)) / options.bins, xp.dtype(x))

    return [xp.piecewise(collected, x, grad, weight=max(options.bins // 4, 1))]
