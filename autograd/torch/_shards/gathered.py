"""A tensor's copy in a full state dict. A moving average writes into that, and expects the model to change."""

import zlib
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._executor import as_numpy
from .._private import version_of
from .wrapper import Memory, ShardedError, Wrapper, plainly, tensors_in


class Link:
    """From a gathered copy to the shard, or from a plain tensor's copy to that."""

    def __init__(self, whole: Tensor, source: Tensor) -> None:
        self.rows = source.own_part(whole) if isinstance(source, Wrapper) else whole
        self.weight: Any = source if isinstance(source, Wrapper) else SimpleNamespace(local=source, memory=Memory())
        self.seen, self.checksum = self._state(), _checksum(self.rows)

    def _state(self) -> tuple[object, ...]:
        return self.weight.memory, self.weight.memory.writes, version_of(self.weight.local)

    def write(self) -> None:
        """A step may have left the values as they were: PyTorch's `get_state_dict` makes one at a rate of 0."""
        if self.seen != self._state() and self.checksum != _checksum(self.weight.local):
            raise ShardedError("this state dict is older than its tensors, so a write cannot reach it; get a new one")
        with torch.no_grad():
            self.weight.local.copy_(self.rows)
        self.weight.memory.drop()
        self.seen, self.checksum = self._state(), _checksum(self.rows)


def _checksum(rows: Tensor) -> int:
    return zlib.crc32(as_numpy(rows.detach().contiguous()).view(np.uint8).ravel().data)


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
        def storage(x: Tensor) -> int:
            return plainly(lambda: x.untyped_storage().data_ptr())

        def alike(x: Any) -> Any:
            if type(x) is Tensor and x.is_cpu and not x.is_sparse:
                return next((cls.of(x, y.link) for y in ours if storage(y) == storage(x)), x)
            if isinstance(x, np.ndarray) and not x.flags.owndata:
                x.flags.writeable = False  # we would not see the write
            return x

        ours = [x for x in tensors_in([*args, *(kwargs or {}).values()]) if isinstance(x, cls)]
        if any(issubclass(kind, Wrapper) for kind in types):
            return NotImplemented
        versions = [plainly(version_of, x) for x in ours]
        result = plainly(func, *args, **kwargs or {})
        for link in {x.link for x, before in zip(ours, versions, strict=True) if plainly(version_of, x) != before}:
            link.write()
        return type(result)(map(alike, result)) if type(result) in (list, tuple) else alike(result)

    def _plain(self) -> Tensor:
        return plainly(Tensor.detach, self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._plain().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)


def linked(whole: Tensor, source: Tensor) -> Tensor:
    return whole if whole.is_meta else Gathered.of(whole, Link(whole, source))
