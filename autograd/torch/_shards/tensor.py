"""The type of a sharded head's weight, of its gradient, and of all that is computed from them entry by entry."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import Parameter

from .._dtensor import is_dtensor
from .._private import NAMES, version_of
from . import operators
from .gradients import averaged
from .wrapper import Layout, ShardedError, Wrapper, plainly, tensors_in

HOW_TO_SAVE = (
    "torch.save would keep only this rank's classes of a sharded head. Save with torch.distributed.checkpoint, or save "
    "a state_dict() that every rank has called, with full_state_dict=True. An optimiser that has not stepped yet must "
    "first be given to the head's shard_optimizer_state"
)
_DATA, _GRAD = (vars(Tensor.__base__)[name] for name in ("data", "grad"))
# These would read the memory behind a tensor, or a sparse one's parts, without asking an operator.
_READERS = ("numpy", "tolist", "data_ptr", "__array__", "__dlpack__", "values", "indices", "map_", "apply_")


def refuse_to_save() -> NoReturn:
    raise RuntimeError(f"{HOW_TO_SAVE}. If torch.save has opened a file, that file is now incomplete")


class _OwnRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Wrapper, must_stay: bool) -> Tensor:
        ctx.x, ctx.version = x, version_of(x) if must_stay else None
        return x.local.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        if ctx.version not in (None, version_of(ctx.x)):  # whatever saved the rows cannot see a write to the whole
            raise RuntimeError("a sharded tensor that backward needs has been modified by an inplace operation")
        return ctx.x.like(grad), None


def own_rows(x: Wrapper, must_stay: bool = True) -> Tensor:
    """With `must_stay`, backward raises if `x` has been written to since."""
    return _OwnRows.apply(x, must_stay) if x.requires_grad and torch.is_grad_enabled() else x.local.detach()


class ShardedTensor(Wrapper):
    """Any operation gives the whole tensor's result, or raises."""

    def to_local(self) -> Tensor:
        """This rank's rows, as a plain tensor that shares their memory."""
        return own_rows(self)

    def adopted(self, whole: Tensor) -> "ShardedTensor":
        """A tensor of this one's shape, sharded as this one is. A plain one gives a copy of its rows."""
        if whole.shape != self.shape or is_dtensor(whole):
            raise ShardedError(f"a sharded tensor of shape {[*self.shape]} cannot take one of {[*whole.shape]}")
        if not isinstance(whole, ShardedTensor):
            return self.like(self.own_part(whole.detach()).clone())
        if not whole.sharding.matches(self.sharding):
            raise ShardedError("a sharded tensor cannot take one that is sharded in another way")
        return whole

    @property
    def is_sparse(self) -> bool:  # type: ignore[override]
        return self.local.is_sparse

    @property
    def layout(self) -> torch.layout:  # type: ignore[override]
        return self.local.layout

    def is_coalesced(self) -> bool:
        return self.local.is_coalesced()

    def coalesce(self) -> Tensor:
        self.local.coalesce()  # which raises if it is dense
        return self

    def to_dense(self) -> Tensor:  # type: ignore[override]
        return self.like(self.local.to_dense()) if self.is_sparse else self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedTensor(shape={[*self.shape]}, requires_grad={self.requires_grad}, local={self.local})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        clone = ShardedTensor(self.local.clone(), copy.deepcopy(self.sharding, memo), len(self))
        return self._as_self(clone)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """One rank's is stored as a plain tensor."""
        return self._as_self(self.local.detach()).__reduce_ex__(protocol) if self.sharding.alone else refuse_to_save()

    def _as_self(self, x: Tensor) -> Tensor:
        return Parameter(x, self.requires_grad) if isinstance(self, Parameter) else x.requires_grad_(self.requires_grad)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return operators.apply(op, args, kwargs or {})

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name.startswith(NAMES.foreach) or name in (*NAMES.fused, NAMES.unscale):
            return _apart(func, args, kwargs)
        if name in _READERS and isinstance(args[0], cls):
            if not args[0].sharding.alone:
                raise ShardedError(f"{name} is not supported")
            return func(args[0].to_local(), *args[1:], **kwargs)
        if name == "__set__" and func in (_DATA.__set__, _GRAD.__set__) and isinstance(args[0], cls):
            return _assign(func, *args)
        return _call(func, [*args[:1], *map(_number, args[1:])], kwargs)


def _call(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """An operator reduces below autograd, so its gradient is seen to here."""
    ours = [x for x in tensors_in([*args, *kwargs.values()]) if isinstance(x, Wrapper)]
    before, result = [x.sharding.reductions for x in ours], plainly(func, *args, **kwargs)
    return result if before == [x.sharding.reductions for x in ours] else averaged(result, ours)


def _number(x: Any) -> Any:
    """Under FSDP, clipping scales by a 0-d DTensor."""
    return x.full_tensor() if is_dtensor(x) and not x.ndim else x


def _apart(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A call on lists: one for the plain tensors or DTensors, which keeps their fast path, and one for ours."""
    lists = [x for x in (*args, *kwargs.values()) if isinstance(x, list | tuple) and x]
    ours = [any(isinstance(x, ShardedTensor) for x in items) for items in zip(*lists, strict=True)]

    def run(sharded: bool) -> Any:
        def part(x: Any) -> Any:
            if isinstance(x, list | tuple):
                return [item for item, is_ours in zip(x, ours, strict=False) if is_ours == sharded]
            return _number(x) if sharded else x

        return iter(_call(func, [*map(part, args)], {name: part(x) for name, x in kwargs.items()}) or ())

    results = {sharded: run(sharded) for sharded in sorted(set(ours), reverse=True)}
    return args[0] if func.__name__.endswith("_") else tuple(next(results[sharded]) for sharded in ours)


def _assign(setter: Callable[..., None], x: ShardedTensor, value: Any) -> None:
    """`x.data = value` or `x.grad = value`."""
    value = x.adopted(value) if isinstance(value, Tensor) else value
    plainly(setter, x, value)
    if setter == _DATA.__set__:  # which has changed the wrapper alone
        value.memory.compared = value.memory.writes - (x.memory.writes - x.memory.compared) - 1
        x.local, x.memory = value.local, value.memory


def shard_in_place(parameter: Tensor, local: Tensor, layout: Layout, rows: int) -> None:
    """Turn a plain parameter into a sharded one. It stays the same object, which an optimiser may already hold."""
    attributes = dict(vars(parameter))
    torch.utils.swap_tensors(parameter, Parameter(ShardedTensor(local, layout, rows), parameter.requires_grad))
    vars(parameter).update(attributes)
