"""A sharded weight's copy in a full state dict. A moving average writes into that, and expects the model to change."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._executor import as_numpy
from .._private import version_of
from .wrapper import ShardedError, Wrapper


class Link:
    """From a gathered copy to the shard."""

    def __init__(self, whole: Tensor, weight: Wrapper) -> None:
        self.rows, self.weight = weight.own_part(whole), weight
        self.seen, self.checksum = self._state(), _checksum(self.rows)

    def _state(self) -> tuple[object, ...]:
        return self.weight.memory, self.weight.memory.writes, version_of(self.weight.local)

    def write(self) -> None:
        """A step may have left the values as they were: PyTorch's `get_state_dict` makes one at a rate of 0."""
        if self.seen != self._state() and self.checksum != _checksum(self.weight.local):
            raise ShardedError("this state dict is older than the weight, so a write cannot reach it; get a new one")
        with torch.no_grad():
            self.weight.local.copy_(self.rows)
        self.weight.memory.drop()
        self.seen, self.checksum = self._state(), _checksum(self.rows)


def _checksum(rows: Tensor) -> int:
    return zlib.crc32(as_numpy(rows.detach().contiguous()).view(np.uint8).ravel().data)


def _each(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        yield from value if isinstance(value, list | tuple) else [value]


class Gathered(Tensor):
    """An ordinary CPU tensor, whose writes reach the shard. Its views are the same, and all else is plain."""

    link: Link

    @classmethod
    def of(cls, x: Tensor, link: Link) -> "Gathered":
        gathered = x.as_subclass(cls)
        gathered.link = link
        return gathered

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        def plainly(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            return Tensor.__torch_function__(function, (Tensor,), arguments, options)

        def storage(x: Tensor) -> int:
            return plainly(lambda: x.untyped_storage().data_ptr())

        def linked(x: Any) -> Any:
            if type(x) is Tensor and x.is_cpu and not x.is_sparse:
                return next((cls.of(x, y.link) for y in ours if storage(y) == storage(x)), x)
            if isinstance(x, np.ndarray) and not x.flags.owndata:
                x.flags.writeable = False  # we would not see the write
            return x

        ours = [x for x in _each([*args, *(kwargs or {}).values()]) if isinstance(x, cls)]
        if any(issubclass(kind, Wrapper) for kind in types):
            return NotImplemented
        versions = [plainly(version_of, x) for x in ours]
        result = plainly(func, *args, **kwargs or {})
        for link in {x.link for x, before in zip(ours, versions, strict=True) if plainly(version_of, x) != before}:
            link.write()
        return type(result)(map(linked, result)) if type(result) in (list, tuple) else linked(result)

    def _plain(self) -> Tensor:
        return Tensor.__torch_function__(Tensor.detach, (Tensor,), (self,))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._plain().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)
