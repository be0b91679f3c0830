"""The global hooks that keep a rank's shard from being taken for a copy of the others'."""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..._private import NAMES, keep_from_python_reducer
from ..._shards.state import hook_optimizer
from ..._shards.tensor import ShardedTensor

_OPTIMIZERS: weakref.WeakSet[Optimizer] = weakref.WeakSet()


@functools.cache
def register_hooks() -> None:
    """From now on, DistributedDataParallel leaves a sharded weight alone, and optimisers know one."""
    register_module_module_registration_hook(_keep_out_of_ddp)
    register_module_module_registration_hook(_keep_out_of_lightning)
    register_optimizer_step_pre_hook(lambda optimizer, *_: adopt(optimizer))


def _sharded(model: Module) -> dict[str, ShardedTensor]:
    return {name: x for name, x in model.named_parameters(remove_duplicate=False) if isinstance(x, ShardedTensor)}


class _Unsynced:
    """The names that a model already had, and those of its sharded weights at the time of asking."""

    def __init__(self, model: Module, given: Any) -> None:
        self.model, self.given = model, [*given]

    def __iter__(self) -> Iterator[str]:
        return iter([*self.given, *_sharded(self.model)])


def _keep_out_of_lightning(parent: Module, _: str, child: Module | None) -> None:
    """Outside `fit` it has no DistributedDataParallel, and itself copies rank 0's parameters over the others'."""
    given = getattr(parent, NAMES.unsynced, ()) if hasattr(type(parent), "trainer") else None
    if given is not None and not isinstance(given, _Unsynced) and child is not None and _sharded(child):
        setattr(parent, NAMES.unsynced, _Unsynced(parent, given))


def _check_copies(model: Module, name: str) -> None:
    """Lightning's StochasticWeightAveraging copies the model before `configure_model` has built the head."""
    trainers = [x for x in vars(model).values() if isinstance(getattr(x, "callbacks", None), list)]
    for callback in (callback for trainer in trainers for callback in trainer.callbacks):
        if any(type(x) is type(model) and name not in _sharded(x) for x in getattr(callback, "__dict__", {}).values()):
            raise ValueError(
                f"{type(callback).__name__} copied the model before it had {name}, which it would leave out. "
                "Put a callback before it whose setup calls the model's configure_model"
            )


def _keep_out_of_ddp(parent: Module, _: str, model: Module | None) -> None:
    """This runs as DistributedDataParallel takes in its model, before it would copy rank 0's shard over the others."""
    if not isinstance(parent, DistributedDataParallel) or model is None:
        return
    for name, module in model.named_modules():
        if (
            getattr(module, "sparse_grad", False) is True
            and hasattr(module, "top_k")
            and not hasattr(module, "unsharded")
        ):
            raise ValueError(
                f"DistributedDataParallel cannot average the sparse gradient of {name or 'a head'}: "
                "use a sharded head, or sparse_grad=False"
            )
    named, sharded, unsynced = dict(model.named_parameters()), _sharded(model), getattr(model, NAMES.unsynced, ())
    for name, weight in sharded.items():
        _check_copies(model, name)
        if name in getattr(unsynced, "given", unsynced):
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
