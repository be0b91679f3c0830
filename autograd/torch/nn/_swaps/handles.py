"""A change to another library lasts for as long as any handle holds it."""

from __future__ import annotations

import pkgutil
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

_LOCK = threading.RLock()


class Swap:
    """A change to the library that `owner` is part of. That names a module or a class, as `pkgutil` takes it."""

    def __init__(self, owner: str) -> None:
        self.library, self.owner, self.holders = owner.partition(".")[0], owner, 0

    def apply(self, owner: Any) -> None:
        raise NotImplementedError

    def undo(self, owner: Any) -> None:
        raise NotImplementedError


class Attribute(Swap):
    """Our function in place of the library's, which still gets each call for which ours returns None."""

    def __init__(self, owner: str, name: str, ours: Callable[..., Any]) -> None:
        super().__init__(owner)
        self.name, self.ours = name, ours

    def apply(self, owner: Any) -> None:
        """Someone may keep the stand-in, or wrap it. Once it is undone, it only passes calls on."""
        theirs: Any = getattr(owner, self.name, None)
        ours, is_on = self.ours, True

        def stand_in(*args: Any, **kwargs: Any) -> Any:
            result = ours(*args, **kwargs) if is_on else None
            return theirs(*args, **kwargs) if result is None else result

        def restore() -> None:
            nonlocal is_on
            is_on = False
            if getattr(owner, self.name, None) is stand_in:  # or someone has since put in their own
                setattr(owner, self.name, theirs)

        self.restore = restore
        stand_in.__prepare_scriptable__ = lambda: theirs  # type: ignore[attr-defined]  # TorchScript compiles that
        if theirs is not None:  # some of the names are private, and a release without one keeps its own way
            setattr(owner, self.name, stand_in)

    def undo(self, owner: Any) -> None:
        self.restore()


class Handle:
    """Undoes one call of `replace_functions` or `replace_mask_targets`."""

    def __init__(self, call: str, swaps: Sequence[Swap]) -> None:
        owners = {swap: pkgutil.resolve_name(swap.owner) for swap in swaps if sys.modules.get(swap.library)}
        if not owners:
            raise ImportError(f"{call} has nothing to replace: import torchvision, detectron2 or mmdet first")
        self._owners: dict[Swap, Any] = {}
        with _LOCK:
            try:
                for swap, owner in owners.items():
                    if not swap.holders:
                        swap.apply(owner)
                    swap.holders, self._owners[swap] = swap.holders + 1, owner
            except BaseException:
                self.remove()
                raise

    def remove(self) -> None:
        """Put the libraries' own functions back, unless another handle still wants ours."""
        with _LOCK:
            while self._owners:
                swap, owner = self._owners.popitem()
                swap.holders -= 1
                if not swap.holders:
                    swap.undo(owner)

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()
