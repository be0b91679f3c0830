"""The gradient of a plain result that was reduced from a sharded tensor."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from .collectives import agree, gather, order
from .wrapper import Wrapper


class _Averaged(torch.autograd.Function):
    """Each rank goes on from the result with data of its own, and training minimises the mean of their values."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        agree(ctx.group, "backward, through a reduction of a sharded tensor", order(ctx.group, grad))
        return gather(grad[None], ctx.group).mean(0), None


def _keep_sharded(x: Wrapper) -> None:
    """A sum's backward gives a plain tensor of the whole shape."""
    node: Any = get_gradient_edge(x).node
    kind, layout, rows = type(x), x.sharding, len(x)
    own = layout.own_rows(rows)

    def sharded(grad: Tensor | None) -> Tensor | None:
        return kind(grad[own.start : own.stop].clone(), layout, rows) if type(grad) is Tensor else grad

    if __name__ not in node.metadata:
        node.metadata[__name__] = node.register_prehook(lambda grads: tuple(map(sharded, grads)))


def averaged(result: Any, inputs: Sequence[Wrapper]) -> Any:
    if type(result) in (tuple, list):
        return type(result)(averaged(x, inputs) for x in result)
    if type(result) is not Tensor or not result.requires_grad:
        return result
    for x in inputs:
        if x.requires_grad:
            _keep_sharded(x)
    return result if inputs[0].sharding.alone else _Averaged.apply(result, inputs[0].sharding.group)
