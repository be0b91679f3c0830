"""What a head does after backward has accumulated its weight's gradient.

The hooks sit on the graph's node, and not on the weight, where they would not outlive `torch.utils.swap_tensors`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..._private import NAMES, allow_in_foreach, as_kind, flagged_coalesced
from ..._shards import scalings
from ..._shards.reductions import remember_norm
from ..._shards.tensor import ShardedTensor

_NORMS = ("norm", "linalg_norm", "linalg_vector_norm")
_DATA = vars(Tensor.__base__)["data"].__get__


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


class _Bfloat16Values(Tensor):
    """A sparse gradient's values, on their way to a gradient scaler."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if any(issubclass(kind, ShardedTensor) for kind in types):
            return NotImplemented
        if getattr(func, "__name__", "") == NAMES.unscale:
            return scalings.unscale(*args)
        return Tensor.__torch_function__(func, (Tensor,), tuple(args), kwargs)


class SparseGradient(Tensor):
    """A sparse gradient that can be clipped, as PyTorch's own cannot."""

    def entries(self) -> Tensor:
        """Those that are stored, as a plain dense tensor; or one zero."""
        values = scalings.coalesced(as_kind(Tensor, self).detach()).values()
        return values if len(values) else values.new_zeros(1, 1)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if any(issubclass(kind, ShardedTensor) for kind in types):
            return NotImplemented
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        is_foreach, single = name.startswith(NAMES.foreach), name.removeprefix(NAMES.foreach)
        first = list(args[0]) if is_foreach and args else list(args[:1])

        def run(replace: Callable[[Any], Tensor]) -> Any:
            items = [replace(x) if isinstance(x, cls) else x for x in first]
            given = (items if is_foreach else items[0], *args[1:]) if items else ()
            return Tensor.__torch_function__(func, (Tensor,), given, kwargs)

        if (name == "detach" or func == _DATA) and not args[0].requires_grad:
            return args[0]
        if name == NAMES.values and args[0].dtype == torch.bfloat16:
            return run(lambda x: x).as_subclass(_Bfloat16Values)
        if single in _NORMS and _ignores_zeros(name, args, kwargs):
            return run(cls.entries)
        others = [*args[1:], *kwargs.values()]
        if single == "clamp_":
            bounds = dict(zip(("min", "max"), args[1:], strict=False)) | kwargs
            others = [bounds.get("min"), bounds.get("max")]
        if single.endswith("_") and scalings.keeps_zeros(single[:-1], others):
            run(lambda x: x.entries() if x.is_coalesced() else x)
            return args[0]
        return run(lambda x: x)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return as_kind(Tensor, self).__reduce_ex__(protocol)


def _ignores_zeros(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether this norm is of all entries, and of a positive order."""
    given = dict(zip(("x", "ord", "dim"), args, strict=False)) | kwargs
    order = given.get("ord", given.get("p"))
    if given.get("dim") is not None:
        return False
    return order in (None, "fro") or (name != "linalg_norm" and not isinstance(order, str) and order > 0)
