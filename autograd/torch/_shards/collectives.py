"""What a sharded head sends between ranks."""

from __future__ import annotations  # a PyTorch built without torch.distributed lacks its types

import hashlib
import json
import re
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._private import collectives_so_far, timeout_of

_HOSTS: weakref.WeakKeyDictionary[dist.ProcessGroup, Any] = weakref.WeakKeyDictionary()
ORDER, HISTORY = "the order of the collectives", "what has been done to the weight"
_HINTS = {
    ORDER: ". GPUs would hang. A branch that only some ranks take must come before the head in forward",
    HISTORY: ". Every rank must load a sharded head, since DistributedDataParallel cannot copy it to the others",
}


def _hosts(group: Any) -> Any:
    """The same ranks on gloo, where hosts talk without waiting for their GPUs.

    It is not made by `new_group`, which counts calls: one made by some ranks only would hang the user's next.
    """
    if group not in _HOSTS:
        store = dist.PrefixStore("tricaffe", group.get_group_store())
        _HOSTS[group] = dist.ProcessGroupGloo(store, group.rank(), group.size(), timeout_of(group))
    return _HOSTS[group]


def _on_hosts(x: Tensor) -> bool:
    return x.is_cpu


def _carrier(group: Any, x: Tensor) -> Any:
    """On GPUs it is the user's group. One of our own would be no safer, since NCCL needs one order over all groups."""
    return _hosts(group) if _on_hosts(x) and group.size() > 1 else group


def order(group: Any, x: Tensor) -> dict[str, str]:
    """A fact to agree on before `x` travels. In backward, DDP starts a collective whenever its gradients are ready."""
    return (
        {} if _on_hosts(x) or x.is_meta else {ORDER: f"the head's after {collectives_so_far(group, x.device)} others"}
    )


def keep_order(group: Any, x: Tensor) -> None:
    if group.size() > 1 and (facts := order(group, x)):
        agree(group, "backward", facts)


def digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest())


def _from_every_rank(hosts: Any, value: Any, rows: int) -> tuple[list[Any], list[int]]:
    """When all values are equal, as they nearly always are, only a digest is sent, in one message with the rows."""
    text, slots = json.dumps(value).encode(), [rows * (rank == hosts.rank()) for rank in range(hosts.size())]
    largest = torch.tensor([digest(text), -digest(text), len(text), *slots], device="cpu")
    hosts.allreduce(largest, dist.ReduceOp.MAX).wait()
    high, minus_low, length, *everyones = largest.tolist()
    if high == -minus_low:
        return [value] * hosts.size(), everyones
    own = torch.tensor(list(text.ljust(length)), dtype=torch.uint8, device="cpu")
    texts = [torch.empty_like(own) for _ in range(hosts.size())]
    hosts.allgather([texts], [own]).wait()
    return [json.loads(bytes(x.tolist())) for x in texts], everyones


def refuse_transforms() -> None:
    if torch.func.debug_unwrap(new := torch.empty(0, device="cpu")) is not new:
        raise NotImplementedError("a sharded head does not work under torch.func: use backward or torch.autograd.grad")


def agree(group: Any, call: str, facts: dict[str, str] | Exception | None = None, rows: int = 0) -> list[int]:
    """Every rank's `rows`, if all make this call with the same facts. One whose checks failed passes its error."""
    refuse_transforms()
    own = f"{type(facts).__name__}: {facts}" if isinstance(facts, Exception) else {"the call": call, **(facts or {})}
    try:
        everyone, everyones_rows = _from_every_rank(_hosts(group), own, rows)
    except RuntimeError as error:
        if not re.search("timed? ?out|closed|reset by peer", str(error), re.IGNORECASE):
            raise RuntimeError(f"{call} cannot reach the other ranks: {error}. Check GLOO_SOCKET_IFNAME") from error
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
                f"and {theirs[name]} on rank {rank}{_HINTS.get(name, '')}"
            )
    return everyones_rows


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
            _collective("all_gather_single", "all_gather_into_tensor")(whole, x.contiguous(), group=_carrier(group, x))
        return whole

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        own = grad.new_empty(ctx.shape)
        if own.numel():
            keep_order(ctx.group, grad)
            _collective("reduce_scatter_single", "reduce_scatter_tensor")(
                own, grad.contiguous(), group=_carrier(ctx.group, grad)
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
        dist.all_to_all_single(parts, x.contiguous(), [own] * ranks, list(rows), group=_carrier(group, x))
    return parts.unflatten(0, (ranks, own))


class SumAtOwners(torch.autograd.Function):
    """The sum of `to_owners`. The gradient is the mean of the ranks'."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup, rows: Sequence[int]) -> Tensor:
        ctx.group, ctx.rows = group, rows
        return to_owners(x, group, rows).sum(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        agree(ctx.group, "backward, through centres", order(ctx.group, grad))
        return gather_rows(grad, ctx.group, ctx.rows) / len(ctx.rows), None, None


def exchange(group: dist.ProcessGroup, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
    """Send each rank its count of `x`'s rows, in order, and return those that came. No gradient."""
    rows = x.new_empty((sum(received), *x.shape[1:]))
    if not x.is_meta:
        dist.all_to_all_single(rows, x.contiguous(), received, sent, group=_carrier(group, x))
    return rows
