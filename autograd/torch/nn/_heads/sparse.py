"""The type of a one-device head's sparse gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._private import NAMES, as_kind
from ..._shards import scalings
from ..._shards.wrapper import Wrapper, plainly

_NORMS = ("norm", "linalg_norm", "linalg_vector_norm")
_DATA = vars(Tensor.__base__)["data"].__get__


class _Bfloat16Values(Tensor):
    """A sparse gradient's values, on their way to a gradient scaler."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if any(issubclass(kind, Wrapper) for kind in types):
            return NotImplemented
        if getattr(func, "__name__", "") == NAMES.unscale:
            return scalings.unscale(*args)
        return plainly(func, *args, **kwargs or {})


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
        if any(issubclass(kind, Wrapper) for kind in types):
            return NotImplemented
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        is_foreach, single = name.startswith(NAMES.foreach), name.removeprefix(NAMES.foreach)
        first = list(args[0]) if is_foreach and args else list(args[:1])

        def run(replace: Callable[[Any], Tensor]) -> Any:
            items = [replace(x) if isinstance(x, cls) else x for x in first]
            given = (items if is_foreach else items[0], *args[1:]) if items else ()
            return plainly(func, *given, **kwargs)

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
