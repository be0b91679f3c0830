"""What the sharded loss sends between ranks."""

from __future__ import annotations  # a PyTorch built without torch.distributed lacks its types

import hashlib
import json
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._private import timeout_of

_HOSTS: weakref.WeakKeyDictionary[dist.ProcessGroup, Any] = weakref.WeakKeyDictionary()


def _hosts(group: Any) -> Any:
    """The same ranks on gloo, where hosts talk without waiting for their GPUs.

    It is not made by `new_group`, which counts calls: one made by some ranks only would hang the user's next.
    """
    if group not in _HOSTS:
        store = dist.PrefixStore("tricaffe", group.get_group_store())
        _HOSTS[group] = dist.ProcessGroupGloo(store, group.rank(), group.size(), timeout_of(group))
    return _HOSTS[group]


def _from_every_rank(hosts: Any, value: Any) -> list[Any]:
    """When all are equal, as they nearly always are, only a digest is sent."""
    text = json.dumps(value).encode()
    digest = int.from_bytes(hashlib.blake2b(text, digest_size=7).digest())
    largest = torch.tensor([digest, -digest, len(text)], device="cpu")
    hosts.allreduce(largest, dist.ReduceOp.MAX).wait()
    high, minus_low, length = largest.tolist()
    if high == -minus_low:
        return [value] * hosts.size()
    own = torch.tensor(list(text.ljust(length)), dtype=torch.uint8, device="cpu")
    texts = [torch.empty_like(own) for _ in range(hosts.size())]
    hosts.allgather([texts], [own]).wait()
    return [json.loads(bytes(x.tolist())) for x in texts]


def agree(group: dist.ProcessGroup, facts: dict[str, str] | Exception) -> None:
    """Raise on every rank, unless all hold the same facts. A rank whose own checks failed passes its error."""
    own = facts if isinstance(facts, dict) else f"{type(facts).__name__}: {facts}"
    everyone = _from_every_rank(_hosts(group), own)
    if isinstance(facts, Exception):
        raise facts
    for rank, theirs in enumerate(everyone):
        if isinstance(theirs, str):
            raise ValueError(f"rank {rank} failed its checks with {theirs}")
        if theirs != everyone[0]:
            name = next(name for name in theirs if theirs[name] != everyone[0][name])
            raise ValueError(
                f"{name} must be the same on every rank, got {everyone[0][name]} on rank 0 "
                f"and {theirs[name]} on rank {rank}"
            )


def _collective(name: str, name_in_2_11: str) -> Any:
    return getattr(dist, name if hasattr(dist, name) else name_in_2_11)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup, factor: float) -> Tensor:
        ctx.group, ctx.factor, ctx.shape = group, factor, x.shape
        whole = x.new_empty((group.size() * len(x), *x.shape[1:]))
        if x.numel():
            _collective("all_gather_single", "all_gather_into_tensor")(whole, x.contiguous(), group=group)
        return whole

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        own = grad.new_empty(ctx.shape)
        if own.numel():
            _collective("reduce_scatter_single", "reduce_scatter_tensor")(own, grad.contiguous(), group=ctx.group)
        return own.mul_(ctx.factor), None, None


def gather(x: Tensor, group: dist.ProcessGroup, factor: float = 1.0) -> Tensor:
    """Every rank's `x`, joined along axis 0. The gradient is the sum of all ranks' gradients, times `factor`."""
    return _Gather.apply(x, group, factor)
