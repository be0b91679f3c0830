"""A sharded tensor's DTensor in a state dict. Importing this imports torch.distributed.tensor, which is slow."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from .._private import is_view
from .wrapper import ShardedError, plainly, tensors_in


class Guarded(DTensor):
    """A DTensor answers a view across its shards with a gathered copy, where a write would be lost. This one raises."""

    # No `__slots__`: an asynchronous checkpoint copies those that the class shows, which must be DTensor's.

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        clone = copy.deepcopy(plainly(Tensor.detach, self), memo)
        clone.__class__ = type(self)
        return clone

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        def memory(x: DTensor) -> int:
            return x.to_local().untyped_storage().data_ptr()

        def call() -> Any:
            own = [memory(x) for x in tensors_in(args) if isinstance(x, cls)]
            result = args[0][args[1]] if func is Tensor.__setitem__ and own else func(*args, **kwargs or {})
            for x in tensors_in([result]):
                if type(x) is DTensor and memory(x) in own:
                    x.__class__ = cls
                elif type(x) is DTensor and is_view(x) and isinstance(args[0], cls):
                    raise ShardedError("a state dict's DTensor has no view across its classes")
            return func(*args) if func is Tensor.__setitem__ and own else result

        return plainly(call)
