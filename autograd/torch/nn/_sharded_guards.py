"""What keeps a rank's shard from being taken for a copy of the others'."""

import functools
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from ._sharded_collectives import digest

FINGERPRINT_ROWS = 64
_HEADS: weakref.WeakSet[Module] = weakref.WeakSet()


def _refuse_ddp(parent: Module, _: str, child: Module | None) -> None:
    if isinstance(parent, DistributedDataParallel) and child is not None:
        weights, ignored = {id(head.weight) for head in _HEADS}, getattr(parent, "parameters_to_ignore", ())
        if any(id(x) in weights and name not in ignored for name, x in child.named_parameters()):
            raise ValueError(
                "ShardedArcFaceLoss must stay outside DistributedDataParallel, which would copy rank 0's shard over "
                "the others and average their gradients: wrap the backbone alone, and keep the head beside it"
            )


@functools.cache
def _watch_ddp() -> None:
    register_module_module_registration_hook(_refuse_ddp)


def keep_out_of_ddp(head: Module) -> None:
    """DistributedDataParallel raises as it takes in a model that holds `head`, which is before it sends anything.

    A check in `forward` would come after the shards are lost, and would miss them if a checkpoint has put them back.
    """
    _watch_ddp()
    _HEADS.add(head)


def fingerprint(weight: Tensor) -> int:
    """Of rows spread over a shard, or 0 if they are all zero. This waits for the device."""
    rows = weight.detach()[:: len(weight) // FINGERPRINT_ROWS + 1].to("cpu", torch.float64)
    return digest(rows.numpy().tobytes()) if rows.any() else 0


def check_distinct(fingerprints: Sequence[int]) -> None:
    """Finds what other wrappers, a broadcast or a pickled head have done."""
    for rank, value in enumerate(fingerprints):
        if value and (first := fingerprints.index(value)) != rank:
            raise ValueError(
                f"weight must hold each rank's own classes, got the same centres on ranks {first} and {rank}. Leave it "
                "out when you broadcast parameters, and do not load one rank's pickled head on the others. To start "
                "anew, call reset_parameters(); to restore it, load a state dict with all classes"
            )
