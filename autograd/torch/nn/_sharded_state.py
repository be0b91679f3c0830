"""A shard's rows as torch.distributed.checkpoint sees them.

Only state dicts hold DTensors. The parameter is a plain tensor, so it can share an optimiser's parameter group with the
backbone: PyTorch's multi-tensor optimisers refuse a mix of the two kinds.
"""

from __future__ import annotations  # a PyTorch built without torch.distributed lacks its types

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tricaffe.ops.margin_loss.shards import Split

from .._dtensor import is_dtensor
from ._sharded_collectives import Own, agree

_HOW_TO_SAVE = (
    "torch.save keeps only the saving rank's shard. Save with torch.distributed.checkpoint, or first call "
    "torch.distributed.checkpoint.state_dict.get_state_dict(model, optimizer, "
    "options=StateDictOptions(full_state_dict=True)) on every rank, and torch.save its result on rank 0"
)


class Layout(NamedTuple):
    """Where a rank's rows lie in the whole weight, or in optimiser state of its shape."""

    group: dist.ProcessGroup
    split: Split
    sub_centers: int
    depth: int

    @property
    def saved_shape(self) -> torch.Size:
        """A DTensor splits its first axis evenly, so sub-centres need their own to stay with their class."""
        return torch.Size([self.split.classes, *[self.sub_centers] * (self.sub_centers > 1), self.depth])

    def distributed(self, rows: Tensor) -> Tensor:
        """A DTensor that shares the rows' memory."""
        from torch.distributed.tensor import DeviceMesh, DTensor, Shard  # slow to import

        shape = self.saved_shape
        mesh = DeviceMesh.from_group(self.group, "cpu" if rows.is_meta else rows.device.type)
        local = rows.view(self.split.count(self.group.rank()), *shape[1:])
        strides = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(local, mesh, [Shard(0)], shape=shape, stride=strides)

    def local(self, name: str, saved: Tensor) -> Tensor:
        """This rank's rows of a DTensor, or of a plain tensor that holds all classes."""
        if is_dtensor(saved):
            return self._own(name, saved)
        whole = self.split.classes * self.sub_centers, self.depth
        if saved.shape not in (whole, self.saved_shape):
            raise ValueError(f"{name} must hold all classes, with shape {list(whole)}, got {list(saved.shape)}")
        first = self.group.rank() * self.split.size
        return saved.reshape(self.saved_shape)[first : first + self.split.size].flatten(0, -2).clone()

    def _own(self, name: str, saved: Any) -> Tensor:
        """A DTensor from a file still knows whose shard it holds. Only the other ranks can tell, so all compare."""
        from torch.distributed.tensor import Shard

        mesh, rank, ranks = saved.device_mesh, self.group.rank(), self.group.size()
        verdict: dict[str, str] | Exception = {"the call": "load_state_dict"}
        if saved.shape != self.saved_shape or saved.placements != (Shard(0),):
            verdict = ValueError(
                f"{name} must be a DTensor of shape {list(self.saved_shape)} split on axis 0, "
                f"got {list(saved.shape)} with {saved.placements}"
            )
        elif (held := ((mesh.get_coordinate() or [None])[0], mesh.size())) != (rank, ranks):
            verdict = ValueError(
                f"{name} must hold shard {rank} of {ranks}, got shard {held[0]} of {held[1]}: {_HOW_TO_SAVE}"
            )
        agree(self.group, verdict, Own())
        return saved.to_local().flatten(0, -2)


def hook_optimizer(optimizer: torch.optim.Optimizer, weight: Tensor, layout: Layout) -> None:
    """Make the optimiser's state dicts hold the weight's state as DTensors."""
    if not any(parameter is weight for group in optimizer.param_groups for parameter in group["params"]):
        raise ValueError("optimizer must hold this module's weight, got one that does not")

    def converted(state_dict: dict[str, Any], convert: Callable[[str, Tensor], Tensor]) -> dict[str, Any]:
        state = dict(state_dict["state"])  # its entries are the optimiser's own, and must not change
        for live, saved in zip(optimizer.param_groups, state_dict["param_groups"], strict=False):
            for parameter, key in zip(live["params"], saved["params"], strict=False):
                if parameter is weight and key in state:
                    state[key] = {
                        name: convert(name, x) if isinstance(x, Tensor) and x.ndim else x
                        for name, x in state[key].items()
                    }
        return {**state_dict, "state": state}

    def distributed(name: str, x: Tensor) -> Tensor:
        if x.shape != weight.shape:
            raise ValueError(
                f"the optimiser's {name} must have the weight's shape, {list(weight.shape)}, got {list(x.shape)}"
            )
        return layout.distributed(x)

    optimizer.register_state_dict_post_hook(lambda _, state_dict: converted(state_dict, distributed))
    optimizer.register_load_state_dict_pre_hook(lambda _, state_dict: converted(state_dict, layout.local))
