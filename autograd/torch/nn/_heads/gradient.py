"""What a head does after backward has accumulated its weight's gradient.

The hooks sit on the graph's node, and not on the weight, where they would not outlive `torch.utils.swap_tensors`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..._private import allow_in_foreach, as_kind, flagged_coalesced
from ..._shards import scalings
from ..._shards.collectives import keep_order
from ..._shards.reductions import remember_norm
from ..._shards.tensor import ShardedTensor
from .sparse import SparseGradient


def _new_accumulator(weight: Tensor, taken: Tensor) -> Any:
    """The node that accumulates `weight`'s gradient, unless it has our hooks. `taken` was computed from `weight`."""
    if taken.grad_fn is None or not weight.is_leaf:
        return None
    node: Any = taken.grad_fn.next_functions[0][0]
    if __name__ in node.metadata:
        return None
    node.metadata[__name__] = True
    return node


def watch_sharded(weight: ShardedTensor, rows: Tensor) -> None:
    """Backward, which all ranks run, works out the whole 2-norm. So a rank can ask for that alone, as for a log."""

    def after(*_: object) -> None:
        if isinstance(grad := weight.grad, ShardedTensor):  # another hook may have made a step, and cleared it
            keep_order(grad.sharding.group, grad)
            remember_norm(grad)

    if node := _new_accumulator(weight, rows):
        node.register_hook(after)


class _SparseRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, rows: Tensor) -> Tensor:
        ctx.rows, ctx.shape = rows, weight.shape
        return weight.index_select(0, rows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        indices = ctx.rows[None].clone()
        return torch.sparse_coo_tensor(indices, grad, ctx.shape, is_coalesced=True, check_invariants=False), None


def sparse_rows(weight: Tensor, rows: Tensor) -> Tensor:
    """`weight[rows]`, with a sparse gradient. `rows` must rise."""
    taken = _SparseRows.apply(weight, rows)
    rising: list[Tensor] = []

    def before(grads: Sequence[Tensor | None]) -> tuple[Tensor | None]:
        (grad,) = grads
        if grad is not None and grad.is_sparse and grad.itemsize < 4:  # or accumulating would add repeated rows
            grad = scalings.coalesced(grad)
        if grad is not None and weight.grad is not None and scalings.cannot_add(weight.grad, grad):
            grad, weight.grad = (weight.grad.float() + grad.float()).half(), None
        # Accumulating drops the mark of a coalesced gradient.
        rising[:] = [grad.indices()] if grad is not None and grad.is_sparse and grad.is_coalesced() else []
        return (grad,)

    def after(*_: object) -> None:
        if (grad := weight.grad) is not None and grad.is_sparse:
            grad = flagged_coalesced(as_kind(Tensor, grad), next(iter(rising), None))
            weight.grad = as_kind(SparseGradient, scalings.coalesced(grad))
        rising.clear()

    if node := _new_accumulator(weight, taken):
        allow_in_foreach(SparseGradient)
        node.register_prehook(before)
        node.register_hook(after)
    return taken
