"""What a loop does to a gradient in place. `others` are an operation's arguments after the gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

CLAMPS = ("clamp", "clamp_min", "clamp_max")


def factor_of(name: str, others: Sequence[Any]) -> Tensor | float | None:
    """The one number by which `mul` or `div` scales every entry, if it does."""
    if name not in ("mul", "div") or len(others) != 1:
        return None
    (factor,) = others
    is_number = type(factor) is Tensor and factor.numel() == 1 if isinstance(factor, Tensor) else True
    return factor if is_number and isinstance(factor, Tensor | int | float) else None


def keeps_zeros(name: str, others: Sequence[Any]) -> bool:
    """Whether, on a sparse gradient, it need only touch the stored values."""
    if name not in CLAMPS:
        return factor_of(name, others) is not None
    low, high = (None, *others)[:2] if name == "clamp_max" else (*others, None)[:2]
    return all(x is None or isinstance(x, int | float) for x in (low, high)) and (low or 0) <= 0 <= (high or 0)


def summed(x: Tensor) -> Tensor:
    """`coalesce`, in float32 if there are repeated 16-bit rows to add: in bfloat16, a sum of ones stops at 256."""
    return x if x.is_coalesced() else (x.float() if x.itemsize < 4 else x).coalesce()


def coalesced(x: Tensor) -> Tensor:
    return summed(x).to(x.dtype)


def cannot_add(x: Tensor, y: Tensor) -> bool:
    """On a CPU, PyTorch has no sum of two sparse float16 tensors."""
    return x.is_sparse and y.is_sparse and x.is_cpu and x.dtype == torch.float16


def unscale(grads: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """A gradient scaler's operator, which on a GPU has no kernel for bfloat16."""
    for grad in grads:
        if grad.numel():
            found_inf.masked_fill_(~torch.stack(grad.aminmax()).isfinite().all(), 1.0)
            grad[None].mul_(inverse_scale.reshape(1))  # a 0-d factor would be rounded first
