"""What a sharded tensor holds. `tensor.py` gives it its behaviour."""

from __future__ import annotations  # a PyTorch built without torch.distributed lacks its types

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from tricaffe.ops.margin_loss.shards import Split

from .._private import Unscalable, make_wrapper, version_of
from .collectives import HISTORY, agree
from .scalings import coalesced


class ShardedError(RuntimeError):
    """An operation cannot give the whole tensor's result."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what}: each rank holds only some rows of a sharded head's weight, and of what is computed from it. "
            "Use to_local() for this rank's rows, or the head's unsharded() for all of them"
        )


_NO_DATA = str(ShardedError("this tensor, or the one whose data it was given, has no memory of its own"))


def plainly(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Without any subclass's `__torch_function__`."""
    return Tensor.__torch_function__(function, (Tensor,), arguments, options)


def tensors_in(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        yield from (x for x in (value if isinstance(value, list | tuple) else [value]) if isinstance(x, Tensor))


@dataclasses.dataclass(eq=False)
class Layout:
    """Which classes each rank holds. A tensor's first axis has equally many rows for each class."""

    process_group: dist.ProcessGroup | None
    split: Split
    full: bool  # whether state dicts hold all classes
    loaded: bool = False  # since the ranks last compared
    reductions: int = 0  # over the classes, so far

    @property
    def group(self) -> Any:
        """The default group is looked up each time, so that a stored head can use a later one."""
        return dist.group.WORLD if self.process_group is None else self.process_group

    @property
    def alone(self) -> bool:
        """With one rank, the shard is the whole."""
        return self.split.size == self.split.classes and (self.group is None or self.group.size() == 1)

    def own_rows(self, rows: int) -> range:
        each = rows // self.split.classes * self.split.size
        return range(rows)[self.group.rank() * each :][:each]

    def matches(self, other: Layout) -> bool:
        return self is other or (self.group is other.group and self.split == other.split)

    def __deepcopy__(self, memo: object) -> Layout:
        return dataclasses.replace(self)


class Memory:
    """A gradient's whole 2-norm, which lets one rank ask for it alone. All views share it, so any write drops it."""

    wanted = False  # the same on every rank
    writes = compared = 0  # the latter is how many there were when the ranks last compared
    _entry: tuple[Tensor, object, Tensor] | None = None

    def keep(self, local: Tensor, norm: Tensor) -> None:
        self.wanted, self._entry = True, (local, version_of(local), norm)

    def drop(self) -> None:
        self.writes, self._entry = self.writes + 1, None

    def norm_of(self, local: Tensor) -> Tensor | None:
        """The version shows a write through `to_local()`."""
        if self._entry is None or self._entry[0] is not local or self._entry[1] != version_of(local):
            return None
        return self._entry[2]


class Wrapper(Unscalable):
    """It has the whole shape, and no data of its own. A sparse `local` is always coalesced."""

    local: Tensor
    sharding: Layout
    memory: Memory

    def __new__(cls, local: Tensor, layout: Layout, rows: int, memory: Memory | None = None) -> Self:
        self = make_wrapper(cls, (rows, *local.shape[1:]), local, _NO_DATA)
        self.local, self.sharding, self.memory = local, layout, memory or Memory()
        return self

    def __init__(self, *arguments: object) -> None:
        pass

    def agree(self, call: str, facts: dict[str, str] | Exception, rows: int = 0) -> list[int]:
        """As the function. The ranks must also have loaded this tensor, or written to it, alike."""
        done = f"{'a' if self.sharding.loaded else 'no'} load and {self.memory.writes - self.memory.compared} writes"
        facts = facts if isinstance(facts, Exception) else facts | {HISTORY: done}
        everyones = agree(self.sharding.group, call, facts, rows)
        self.sharding.loaded, self.memory.compared = False, self.memory.writes
        return everyones

    def note_load(self) -> None:
        self.sharding.loaded, self.memory.compared = True, self.memory.writes

    def like(self, local: Tensor) -> Self:
        """With other values in this one's rows."""
        return type(self)(coalesced(local) if local.is_sparse else local.contiguous(), self.sharding, len(self))

    def viewing(self, local: Tensor, rows: int) -> Self:
        with torch.inference_mode(self.is_inference()):
            return type(self)(local, self.sharding, rows, self.memory)

    def own_part(self, whole: Tensor) -> Tensor:
        """This rank's rows of a plain tensor that has all of this one's, as a view."""
        rows = self.sharding.own_rows(len(self))
        return whole[rows.start : rows.stop]
