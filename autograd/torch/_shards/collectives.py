"""What a sharded head sends between ranks."""

from __future__ import annotations  # a PyTorch built without torch.distributed lacks its types

import hashlib
import json
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._private import timeout_of

_HOSTS: weakref.WeakKeyDictionary[dist.ProcessGroup, Any] = weakref.WeakKeyDictionary()
_OWN_GROUPS: weakref.WeakKeyDictionary[dist.ProcessGroup, Any] = weakref.WeakKeyDictionary()


def _hosts(group: Any) -> Any:
    """The same ranks on gloo, where hosts talk without waiting for their GPUs.

    It is not made by `new_group`, which counts calls: one made by some ranks only would hang the user's next.
    """
    if group not in _HOSTS:
        store = dist.PrefixStore("tricaffe", group.get_group_store())
        _HOSTS[group] = dist.ProcessGroupGloo(store, group.rank(), group.size(), timeout_of(group))
    return _HOSTS[group]


def _own_group(group: Any, x: Tensor) -> Any:
    """The group that carries `x`. In DDP's own, its collectives and ours may come in different orders on two ranks.

    Only a group of all ranks can make another. So on a GPU, a smaller one must serve as it is.
    """
    if group.size() == 1:
        return group
    if x.is_cpu:
        return _hosts(group)
    if dist.get_process_group_ranks(group) != list(range(dist.get_world_size())):
        return group
    if group not in _OWN_GROUPS:
        backend = None if group is dist.group.WORLD else dist.get_backend(group)
        _OWN_GROUPS[group] = dist.new_group(timeout=timeout_of(group), backend=backend)
    return _OWN_GROUPS[group]


class Own(NamedTuple):
    """What a rank tells the others, and need not have in common with them. Neither is negative."""

    rows: int = 0
    fingerprint: int = 0


NOTHING = Own()


def digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest())


def _from_every_rank(hosts: Any, value: Any, numbers: Own) -> tuple[list[Any], list[Own]]:
    """When all values are equal, as they nearly always are, only a digest is sent, in one message with the numbers."""
    text = json.dumps(value).encode()
    slots = [x for rank in range(hosts.size()) for x in (numbers if rank == hosts.rank() else NOTHING)]
    largest = torch.tensor([digest(text), -digest(text), len(text), *slots], device="cpu")
    hosts.allreduce(largest, dist.ReduceOp.MAX).wait()
    high, minus_low, length = largest[:3].tolist()
    everyones = [Own(*x) for x in largest[3:].view(hosts.size(), -1).tolist()]
    if high == -minus_low:
        return [value] * hosts.size(), everyones
    own = torch.tensor(list(text.ljust(length)), dtype=torch.uint8, device="cpu")
    texts = [torch.empty_like(own) for _ in range(hosts.size())]
    hosts.allgather([texts], [own]).wait()
    return [json.loads(bytes(x.tolist())) for x in texts], everyones


def agree(
    group: dist.ProcessGroup, call: str, facts: dict[str, str] | Exception | None = None, numbers: Own = NOTHING
) -> list[Own]:
    """Raise on every rank, unless all make this call with the same facts. One whose checks failed passes its error."""
    own = f"{type(facts).__name__}: {facts}" if isinstance(facts, Exception) else {"the call": call, **(facts or {})}
    try:
        everyone, everyones_numbers = _from_every_rank(_hosts(group), own, numbers)
    except RuntimeError as error:
        raise RuntimeError(
            f"rank {group.rank()} waited in vain for the others in {call}. With a sharded head, every rank must make "
            "that call, even if only one needs the result"
        ) from error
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
    return everyones_numbers


def fill_on_hosts(group: dist.ProcessGroup, parts: Sequence[Tensor]) -> None:
    """Give each rank's part, a contiguous CPU tensor that it has filled, to all the others."""
    for rank, part in enumerate(parts):
        if part.numel():
            _hosts(group).broadcast(part.view(torch.uint8), rank).wait()


def _collective(name: str, name_in_2_11: str) -> Any:
    return getattr(dist, name if hasattr(dist, name) else name_in_2_11)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup, factor: float) -> Tensor:
        ctx.group, ctx.factor, ctx.shape = group, factor, x.shape
        whole = x.new_empty((group.size() * len(x), *x.shape[1:]))
        if x.numel():
            _collective("all_gather_single", "all_gather_into_tensor")(
                whole, x.contiguous(), group=_own_group(group, x)
            )
        return whole

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        own = grad.new_empty(ctx.shape)
        if own.numel():
            _collective("reduce_scatter_single", "reduce_scatter_tensor")(
                own, grad.contiguous(), group=_own_group(ctx.group, grad)
            )
        return own.mul_(ctx.factor), None, None


def gather(x: Tensor, group: dist.ProcessGroup, factor: float = 1.0) -> Tensor:
    """Every rank's `x`, joined along axis 0. The gradient is the sum of all ranks' gradients, times `factor`."""
    return _Gather.apply(x, group, factor)


def gather_rows(x: Tensor, group: dist.ProcessGroup, rows: Sequence[int], factor: float = 1.0) -> Tensor:
    """`gather` where each rank has its count in `rows`. The collectives need equal sizes, so padding travels too."""
    most = max(rows)
    if min(rows) == most:
        return gather(x, group, factor)
    padded = gather(torch.cat([x, x.new_zeros((most - len(x), *x.shape[1:]))]), group, factor)
    return torch.cat(padded.split([n for count in rows for n in (count, most - count)])[::2])


def to_owners(x: Tensor, group: dist.ProcessGroup, rows: Sequence[int]) -> Tensor:
    """This rank's rows of every rank's `x`, which holds all ranks' rows: [ranks, own rows, ...]. No gradient."""
    ranks, own = len(rows), rows[group.rank()]
    parts = x.new_empty((ranks * own, *x.shape[1:]))
    if x.numel():
        dist.all_to_all_single(parts, x.contiguous(), [own] * ranks, list(rows), group=_own_group(group, x))
    return parts.unflatten(0, (ranks, own))


def exchange(group: dist.ProcessGroup, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
    """Send each rank its count of `x`'s rows, in order, and return those that came. No gradient."""
    rows = x.new_empty((sum(received), *x.shape[1:]))
    if not x.is_meta:
        dist.all_to_all_single(rows, x.contiguous(), received, sent, group=_own_group(group, x))
    return rows
