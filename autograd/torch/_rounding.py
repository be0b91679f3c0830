"""Which parameters `tc.optim` rounds stochastically, and where their random bits start."""

from typing import Any

import torch
from torch import Tensor

from tricaffe.ops.step.rounding import scrambled, to_digits

from ._dtensor import is_dtensor
from ._framework import XP
from ._shards.collectives import gather
from ._shards.wrapper import Wrapper

_MARK = "tricaffe_centres"


def mark_as_centres(weight: Tensor | None) -> None:
    """An optimiser sees parameters, and not their modules."""
    if not hasattr(weight, _MARK) and isinstance(weight, torch.nn.Parameter):
        setattr(weight, _MARK, True)


def are_centres(parameter: Tensor) -> bool:
    return hasattr(parameter, _MARK)


def own_rows(x: Any) -> Tensor:
    """This rank's, as a plain tensor that shares their memory."""
    return x.local if isinstance(x, Wrapper) else x.to_local() if is_dtensor(x) else x


def first_row(parameter: Any) -> int:
    """Of `own_rows`, in the whole parameter."""
    if isinstance(parameter, Wrapper):
        return parameter.sharding.own_rows(len(parameter)).start
    if not is_dtensor(parameter):
        return 0
    from torch.distributed.tensor import Replicate, Shard

    mesh, rows = parameter.device_mesh, range(len(parameter))
    for axis, placement in enumerate(parameter.placements):
        if type(placement) is Shard and placement.dim == 0:
            each = -(-len(rows) // mesh.size(axis))
            rows = rows[mesh.get_local_rank(axis) * each :][:each]
        elif type(placement) is not Replicate:
            raise ValueError(f"a DTensor must be split by rows alone for this step, got {parameter.placements}")
    return rows.start


def first_counter(parameter: Any, place: int) -> Tensor:
    """From a checksum of the whole parameter, and its `place` in the optimiser. Every rank that has rows must call it.

    So a later optimiser has other bits, though no generator is touched, and replicas have the same.
    """
    local = own_rows(parameter).detach()
    bits = local.view(torch.int16)[:, None].flatten(1).sum(1, dtype=torch.int16)  # a wider sum would copy the rows
    numbers = first_row(parameter) + torch.arange(len(local), device=local.device)
    checksum = scrambled(bits ^ scrambled(numbers)).sum()
    if isinstance(parameter, Wrapper) and not parameter.sharding.alone:
        checksum = gather(checksum[None], parameter.sharding.group).sum()
    elif is_dtensor(parameter):
        from torch.distributed.tensor import DTensor, Partial

        placements = [Partial() if x.is_shard() else x for x in parameter.placements]
        checksum = DTensor.from_local(checksum, parameter.device_mesh, placements).full_tensor()
    return to_digits(XP, scrambled(scrambled(checksum) + place) << 30).to(parameter.dtype)
