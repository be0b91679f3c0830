"""The formula."""

import math

from ..arrays import Arrays, elementwise
from ..primitive import Tensor, accumulator
from .spec import Options, read_labels
from .target import target


def turned(xp: Arrays, options: Options, cosine: Tensor, margin: Tensor) -> Tensor:
    """The labels' new cosines. The clamp passes the gradient, and a straight-through slope is 1."""
    extra = None
    if xp.differentiated and options.fallback != "caffe":
        slope = xp.np.where(xp.np.isinf(cosine), 0, cosine - xp.stopped(cosine))  # zero, and NaN stays NaN
        cosine = xp.np.clip(xp.stopped(cosine), -1, 1)
        cosine, extra = (cosine, slope) if options.straight_through else (cosine + slope, None)
    value = target(xp.np, cosine, margin, *options).value
    return value if extra is None else value + extra


def angular_margin(
    xp: Arrays, options: Options, cosine: Tensor, labels: Tensor, margin: Tensor, cos_margin: Tensor, scale: Tensor
) -> list[Tensor]:
    dtype = xp.dtype(cosine)
    margin, cos_margin, scale = (xp.cast(x, accumulator(dtype)) for x in (margin, cos_margin, scale))
    out = elementwise(xp, lambda x: x * scale, dtype, cosine)
    if cosine.shape[1] == 0:
        return [out]
    column, labelled, bad = read_labels(xp, labels, cosine.shape[1])
    own = xp.cast(xp.pick(cosine, column, 1), accumulator(dtype))
    # A row without a label computes on 0, so that its NaN cannot reach the margin's gradient.
    own = xp.np.where(labelled, turned(xp, options, xp.np.where(labelled, own, 0), margin) - cos_margin, own)
    return [xp.fill_rows(xp.put(out, column, xp.cast(own * scale, dtype)), bad, math.nan)]


def angular_margin_backward(
    xp: Arrays, options: Options, cosine: Tensor, labels: Tensor, margin: Tensor, _: Tensor, scale: Tensor, grad: Tensor
) -> list[Tensor]:
    dtype = xp.dtype(cosine)
    column, labelled, bad = read_labels(xp, labels, cosine.shape[1])
    at_label = (xp.pick(x, column, 1) for x in (cosine, grad))
    own, upstream, margin, scale = (xp.cast(x, accumulator(dtype)) for x in (*at_label, margin, scale))
    slope = xp.np.where(labelled, target(xp.np, own, margin, *options).by_cosine, 1)
    out = xp.put(elementwise(xp, lambda x: x * scale, dtype, grad), column, xp.cast(slope * upstream * scale, dtype))
    return [xp.fill_rows(out, bad, 0)]
