"""What keeps a rank's shard from being taken for a copy of the others'."""

import functools
import weakref
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..._private import keep_from_python_reducer
from ..._shards.collectives import digest
from ..._shards.state import hook_optimizer
from ..._shards.tensor import ShardedTensor

FINGERPRINT_ROWS = 64
_OPTIMIZERS: weakref.WeakSet[Optimizer] = weakref.WeakSet()


@functools.cache
def register_hooks() -> None:
    """From now on, DistributedDataParallel leaves a sharded weight alone, and optimisers know one."""
    register_module_module_registration_hook(_keep_out_of_ddp)
    register_optimizer_step_pre_hook(lambda optimizer, *_: adopt(optimizer))


def _is_sharded(head: Module) -> bool:
    return isinstance(head.weight, ShardedTensor)


def _keep_out_of_ddp(parent: Module, _: str, model: Module | None) -> None:
    """This runs as DistributedDataParallel takes in its model, before it would copy rank 0's shard over the others."""
    if not isinstance(parent, DistributedDataParallel) or model is None:
        return
    for name, module in model.named_modules():
        if getattr(module, "sparse_grad", False) is True and hasattr(module, "top_k") and not _is_sharded(module):
            raise ValueError(
                f"DistributedDataParallel cannot average the sparse gradient of {name or 'a head'}: "
                "use a sharded head, or sparse_grad=False"
            )
    named = dict(model.named_parameters(remove_duplicate=False))
    sharded = {name: x for name, x in named.items() if isinstance(x, ShardedTensor)}
    for name, weight in sharded.items():
        if name in parent.parameters_to_ignore:
            continue
        ours, theirs = (dist.get_process_group_ranks(x) for x in (weight.sharding.group, parent.process_group))
        if sorted(ours) != sorted(theirs):
            raise ValueError(f"{name} must be sharded over DistributedDataParallel's ranks, {theirs}, got {ours}")
        if not any(x.requires_grad for other, x in named.items() if other not in sharded):
            others = "and parameters that are frozen" if len(named) > len(sharded) else "alone"
            raise ValueError(
                f"DistributedDataParallel must have a parameter to average, got a sharded head's weight {others}. "
                "The head needs no wrapper, so call this model as it is. If a trainer insists on wrapping it, let one "
                "more parameter learn"
            )
        parent.parameters_to_ignore |= {name, f".{name}"}  # it gives the outermost module's own parameters both names
        keep_from_python_reducer(parent, [weight])


def _takes_hooks(optimizer: Optimizer) -> bool:
    try:
        optimizer.register_state_dict_post_hook(lambda *_: None).remove()
    except AttributeError:
        return False
    return True


def adopt(optimizer: Optimizer) -> None:
    """If it holds a sharded tensor, its state dicts will be those of a checkpoint."""
    if optimizer in _OPTIMIZERS:
        return
    if any(isinstance(x, ShardedTensor) for group in optimizer.param_groups for x in group["params"]):
        if hasattr(optimizer, "consolidate_state_dict"):
            raise TypeError(
                f"{type(optimizer).__name__} would copy one rank's shard over the others: give a sharded head's "
                "weight to an optimiser of its own, whose state is then sharded anyway"
            )
        # A wrapper such as timm's Lookahead takes no hooks. Its state is that of the optimiser inside, which does.
        if _takes_hooks(optimizer):
            hook_optimizer(optimizer)
        _OPTIMIZERS.add(optimizer)


def fingerprint(weight: Tensor) -> int:
    """Of rows spread over a shard, or 0 if they are all zero. This waits for the device."""
    rows = weight.detach()[:: len(weight) // FINGERPRINT_ROWS + 1].to("cpu", torch.float64)
    return digest(rows.numpy().tobytes()) if rows.any() else 0


def check_distinct(fingerprints: Sequence[int]) -> None:
    """Formats 1 and 2 let each rank pickle its own shard, which does not say whose it is."""
    for rank, value in enumerate(fingerprints):
        if value and (first := fingerprints.index(value)) != rank:
            raise ValueError(
                f"weight must hold each rank's own classes, got the same centres on ranks {first} and {rank}. "
                "Load each rank's own pickle, or a state dict with all classes"
            )
