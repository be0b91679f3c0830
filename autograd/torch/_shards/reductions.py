"""Sums, norms and the like of a sharded tensor. Each rank reduces its rows, and all combine the results."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._private import NAMES
from .collectives import agree, gather, order
from .wrapper import ShardedError, Wrapper

NORMS = ("linalg_vector_norm", "norm")
# By an operator's name: the function for a rank's rows, and the one that combines the ranks' results.
OTHERS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "sum": (torch.sum, torch.sum),
    "mean": (torch.mean, torch.sum),
    "amax": (torch.amax, torch.amax),
    "amin": (torch.amin, torch.amin),
    "max": (torch.amax, torch.amax),
    "min": (torch.amin, torch.amin),
    "any": (torch.any, torch.any),
    "all": (torch.all, torch.all),
    NAMES.any: (torch.any, torch.any),
}


def _wide(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() and x.itemsize < 4 else x


def _own_norm(x: Wrapper) -> Tensor:
    """In 16 bits it goes row by row, so that it neither overflows nor needs a wider copy."""
    entries = x.local.values() if x.local.is_sparse else x.local
    if entries.itemsize < 4 and entries.ndim > 1:
        entries = torch.linalg.vector_norm(entries, dim=-1)
    return torch.linalg.vector_norm(_wide(entries))


def remember_norm(x: Wrapper, overflow: Tensor | None = None) -> None:
    """Every rank calls this. A gradient scaler's `overflow` flag travels along, and becomes the largest of all."""
    if x.sharding.alone:
        return
    norm = _own_norm(x)
    flag = torch.zeros_like(norm) if overflow is None else overflow.to(norm).reshape(())
    norms, flags = gather(torch.stack([norm, flag])[None], x.sharding.group).unbind(1)
    x.memory.keep(x.local, torch.linalg.vector_norm(norms))
    if overflow is not None:
        overflow.copy_(flags.amax())


def reduced(name: str, given: dict[str, Any]) -> Tensor:
    """`given` are the operator's arguments, by name."""
    x, dims, keep, dtype = given["self"], given.get("dim"), given.get("keepdim", False), given.get("dtype")
    if "out" in given or (dims is not None and name in ("max", "min")) or (dims == [] and name in ("any", "all")):
        raise ShardedError(f"this form of {name} is not supported")
    axes = [*range(x.ndim)] if dims in (None, []) else [dims] if isinstance(dims, int) else dims
    if not all(-x.ndim <= axis < x.ndim for axis in axes):
        raise IndexError(f"dim must be from {-x.ndim} to {x.ndim - 1}, got {dims}")
    axes, power = [axis % x.ndim for axis in axes], given.get("ord", given.get("p"))
    power, whole = 2 if power is None else power, len(axes) == x.ndim
    if name in NORMS:
        own: Callable[..., Tensor] = functools.partial(torch.linalg.vector_norm, ord=power)
        combine = own if power else torch.sum
    else:
        own, combine = OTHERS[name]
    own = own if dtype is None else functools.partial(own, dtype=dtype)
    shape = [1 if axis in axes else n for axis, n in enumerate(x.shape) if keep or axis not in axes]

    if name in NORMS and power == 2 and whole and (norm := x.memory.norm_of(x.local)) is not None:
        return norm.to(dtype or x.dtype, copy=True).reshape(shape)
    local = x.local
    if local.is_sparse:
        if not (whole and (name == "sum" or (name in NORMS and power > 0))):  # where the missing zeros would count
            raise ShardedError(f"this {name} of a sparse gradient is not supported")
        local = local.values()
    if 0 not in axes:
        return x.like(own(local, dim=axes, keepdim=keep))

    part = own(local if len(local) else local.new_zeros((1, *local.shape[1:])), dim=axes, keepdim=True)
    layout, parts = x.sharding, _wide(part) * (len(local) / len(x)) if name == "mean" else _wide(part)
    layout.reductions += 1
    if not layout.alone:
        call = f"a {power:g}-norm" if name in NORMS else name
        agree(
            layout.group, f"{call} of a sharded tensor", {"the result": f"{x.dtype} {shape}"} | order(layout.group, x)
        )
        parts = gather(parts, layout.group)[: -(-layout.split.classes // layout.split.size)]  # the others have no rows
    return combine(parts, dim=0).to(part.dtype).reshape(shape)
