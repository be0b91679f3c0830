"""A sharded tensor in a state dict: a DTensor, which the distributed checkpoint knows, or all ranks' rows gathered."""

from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._dtensor import is_dtensor
from .collectives import agree, digest, fill_on_hosts
from .gathered import linked
from .tensor import HOW_TO_SAVE, ShardedTensor, refuse_to_save
from .wrapper import ShardedError


class _Unsaved:
    """What holds this can be copied, and sent to the process of an asynchronous checkpoint, but not stored."""

    def __reduce__(self) -> NoReturn:
        refuse_to_save()

    def __deepcopy__(self, memo: object) -> "_Unsaved":
        return self


ForkingPickler.register(_Unsaved, lambda _: (_Unsaved, ()))


def _by_class(x: ShardedTensor) -> torch.Size:
    """A DTensor splits its first axis evenly, so sub-centres need their own to stay with their class."""
    classes = x.sharding.split.classes
    return torch.Size([classes, *[len(x) // classes] * (len(x) > classes), *x.shape[1:]])


def gathered(call: str, x: ShardedTensor) -> Tensor:
    """On the CPU, since no device need have room for it. Every rank must make the `call`."""
    if x.is_meta:
        return torch.empty(x.shape, dtype=x.dtype, device="meta")
    group, split = x.sharding.group, x.sharding.split
    x.agree(call, {})
    with torch.inference_mode(False):
        whole = torch.empty(x.shape, dtype=x.dtype, device="cpu")
    parts = whole.split([split.count(rank) * len(x) // split.classes for rank in range(group.size())])
    parts[group.rank()].copy_(x.local.to_dense())
    fill_on_hosts(group, parts)
    return whole


def distributed(x: ShardedTensor) -> Tensor:
    """A DTensor that shares the rows' memory."""
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard  # slow to import

    from .guarded import Guarded

    shape, group = _by_class(x), x.sharding.group
    # The mesh follows a DTensor through `cpu()` or `clone()`. Its name keeps PyTorch from taking it for the user's.
    mesh: Any = DeviceMesh.from_group(
        group, "cpu" if x.is_meta else x.device.type, mesh_dim_names=("classes of a head",)
    )
    mesh.unsaved = _Unsaved() if group.size() > 1 else None
    local = x.local.to_dense().view(x.sharding.split.count(group.rank()), *shape[1:])
    whole = DTensor.from_local(local, mesh, [Shard(0)], shape=shape, stride=torch.empty(shape, device="meta").stride())
    whole.__class__ = Guarded if group.size() > 1 else DTensor
    return whole


def saved(name: str, x: ShardedTensor) -> Tensor:
    return linked(gathered(f"state_dict, for {name}", x), x) if x.sharding.full else distributed(x)


def restored(name: str, saved: Tensor, model: ShardedTensor) -> ShardedTensor:
    """`saved` is a DTensor, or a tensor that holds all classes. The result has `model`'s shape."""
    if is_dtensor(saved):
        return model.like(_own(name, saved, model))
    if saved.shape not in (model.shape, _by_class(model)):
        raise ValueError(f"{name} must hold all classes, with shape {list(model.shape)}, got {list(saved.shape)}")
    return model.adopted(saved.reshape(model.shape))


def _own(name: str, saved: Any, model: ShardedTensor) -> Tensor:
    """A DTensor from a file still knows whose shard it holds. Only the other ranks can tell, so all compare."""
    from torch.distributed.tensor import Shard

    mesh, group, fault = saved.device_mesh, model.sharding.group, None
    if saved.shape != _by_class(model) or saved.placements != (Shard(0),):
        fault = ValueError(
            f"{name} must be a DTensor of shape {list(_by_class(model))} split on axis 0, "
            f"got {list(saved.shape)} with {saved.placements}"
        )
    elif (held := ((mesh.get_coordinate() or [None])[0], mesh.size())) != (group.rank(), group.size()):
        fault = ValueError(
            f"{name} must hold shard {group.rank()} of {group.size()}, got shard {held[0]} of {held[1]}. {HOW_TO_SAVE}"
        )
    agree(group, "load_state_dict", fault)
    return saved.to_local().reshape(model.local.shape)


def _saved_state(name: str, x: Tensor, weight: ShardedTensor) -> Tensor:
    if not isinstance(x, ShardedTensor):
        return x
    if x.shape[:-1] != weight.shape[:-1]:
        raise ShardedError(f"{name} cannot be saved, since it has not the weight's rows")
    return saved(name, x)


def _loaded_state(name: str, x: Tensor, weight: ShardedTensor) -> Tensor:
    """Earlier releases kept an optimiser's state as a plain shard, which may have been stored."""
    if x.ndim < 2:
        return x
    model = weight.like(torch.empty(len(weight.local), x.shape[-1], device="meta"))
    is_shard = x.shape == model.local.shape and not (is_dtensor(x) or isinstance(x, ShardedTensor))
    return weight.like(x) if is_shard else restored(name, x, model)


def hook_optimizer(optimizer: torch.optim.Optimizer) -> None:
    """Make its state dicts treat a shard's state as the head's treat the shard."""

    def converted(
        state_dict: dict[str, Any], convert: Callable[[str, Tensor, ShardedTensor], Tensor]
    ) -> dict[str, Any]:
        state = dict(state_dict["state"])  # its entries are the optimiser's own, and must not change
        for live, saved in zip(optimizer.param_groups, state_dict["param_groups"], strict=False):
            for parameter, key in zip(live["params"], saved["params"], strict=False):
                if key in state and isinstance(parameter, ShardedTensor):
                    state[key] = {
                        name: convert(f"the optimiser's {name}", x, parameter) if isinstance(x, Tensor) else x
                        for name, x in state[key].items()
                    }
        return {**state_dict, "state": state}

    def after_saving(_: object, state_dict: dict[str, Any]) -> dict[str, Any]:
        state_dict = converted(state_dict, _saved_state)
        parameters = (x for group in optimizer.param_groups for x in group["params"])
        if any(isinstance(x, ShardedTensor) and x.sharding.full for x in parameters):
            # PyTorch's `set_state_dict` wants all of the state on one device.
            state_dict["state"] = {key: _on_the_cpu(state) for key, state in state_dict["state"].items()}
        return state_dict

    optimizer.register_state_dict_post_hook(after_saving)
    optimizer.register_load_state_dict_pre_hook(lambda _, state_dict: converted(state_dict, _loaded_state))
    # It may have loaded a state before it was known.
    live = {"state": optimizer.state, "param_groups": optimizer.param_groups}
    optimizer.state.update(converted(live, _loaded_state)["state"])


def _on_the_cpu(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _on_the_cpu(x) for name, x in state.items()}
    is_elsewhere = type(state) is Tensor and state.ndim and not (state.is_meta or state.is_cpu or state.is_sparse)
    return linked(state.cpu(), state) if is_elsewhere else state


def claim(shard: ShardedTensor) -> None:
    """Formats 1 and 2 let each rank pickle its own shard, which does not say whose it is. No rank waits for this."""
    group, rows = shard.sharding.group, shard.local[:: len(shard.local) // 64 + 1].to("cpu", torch.float64)
    name, rank = f"tricaffe/shard/{digest(rows.numpy().tobytes())}", str(group.rank())
    if rows.any() and (first := group.get_group_store().compare_set(name, "", rank).decode()) != rank:
        raise ValueError(
            f"weight must hold each rank's own classes, got the same centres on ranks {first} and {rank}. "
            "Load each rank's own pickle, or a state dict with all classes"
        )
