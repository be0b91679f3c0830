"""A change to another library lasts for as long as any handle holds it."""

from __future__ import annotations

import functools
import pkgutil
import sys
import threading
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

_LOCK = threading.RLock()


class Swap:
    """A change to `name` in `owner`, which names a module or a class as `pkgutil` takes it."""

    def __init__(self, owner: str, name: str) -> None:
        self.library, self.owner, self.name, self.holders = owner.partition(".")[0], owner, name, 0

    def apply(self, owner: Any) -> None:
        raise NotImplementedError

    def undo(self, owner: Any) -> None:
        raise NotImplementedError

    def __str__(self) -> str:
        return f"{self.owner.replace(':', '.').rstrip('.')}.{self.name}"


class Attribute(Swap):
    """Our function in place of the library's, which still gets each call for which ours returns None.

    A `lazy` function of the library's puts a compiled one in its own place when it is first called.
    """

    def __init__(self, owner: str, name: str, ours: Callable[..., Any], lazy: bool = False) -> None:
        super().__init__(owner, name)
        self.ours, self.lazy = ours, lazy

    def apply(self, owner: Any) -> None:
        """Someone may keep the stand-in, or wrap it. Once it is undone, it only passes calls on."""
        theirs: Any = getattr(owner, self.name)
        ours, is_on = self.ours, True

        def lazily(*args: Any, **kwargs: Any) -> Any:
            nonlocal theirs
            try:
                return theirs(*args, **kwargs)
            finally:
                with _LOCK:
                    now = getattr(owner, self.name)
                    if is_on and getattr(now, "__wrapped__", None) is getattr(theirs, "__wrapped__", theirs):
                        theirs = now
                        setattr(owner, self.name, stand_in)

        pass_on = lazily if self.lazy else theirs

        @functools.wraps(theirs, updated=())
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            # torch.compile may fail on a method whose closure holds more than functions and flags.
            result = ours(*args, **kwargs) if is_on else None
            return pass_on(*args, **kwargs) if result is None else result

        def restore() -> None:
            nonlocal is_on
            is_on = False
            if getattr(owner, self.name, None) is stand_in:  # or someone has since put in their own
                setattr(owner, self.name, theirs)

        self.restore = restore
        stand_in.__prepare_scriptable__ = lambda: theirs  # type: ignore[attr-defined]  # TorchScript compiles that
        if isinstance(owner, ModuleType):
            stand_in.__module__ = owner.__name__  # where pickle looks for it
        setattr(owner, self.name, stand_in)

    def undo(self, owner: Any) -> None:
        self.restore()


class Handle:
    """Undoes one call of `replace_functions` or `replace_mask_targets`. A later `with` makes the swaps again."""

    def __init__(self, call: str, swaps: Sequence[Swap]) -> None:
        owners = {swap: pkgutil.resolve_name(swap.owner) for swap in swaps if sys.modules.get(swap.library)}
        if not owners:
            raise ImportError(f"{call} has nothing to replace: import torchvision, detectron2 or mmdet first")
        # Some of the names are private, and a release without one keeps its own way.
        self._owners = {swap: owner for swap, owner in owners.items() if hasattr(owner, swap.name)}
        self._call, self._held, self._depth = call, list[Swap](), 0
        self._hold()

    def _hold(self) -> None:
        with _LOCK:
            try:
                for swap in [x for x in self._owners if x not in self._held]:
                    if not swap.holders:
                        swap.apply(self._owners[swap])
                    swap.holders += 1
                    self._held.append(swap)
            except BaseException:
                self.remove()
                raise

    def remove(self) -> None:
        """Put the libraries' own functions back, unless another handle still wants ours."""
        with _LOCK:
            while self._held:
                swap = self._held.pop()
                swap.holders -= 1
                if not swap.holders:
                    swap.undo(self._owners[swap])

    def __enter__(self) -> Handle:
        with _LOCK:
            self._hold()
            self._depth += 1
        return self

    def __exit__(self, *_: object) -> None:
        with _LOCK:
            self._depth = max(self._depth - 1, 0)
            if not self._depth:
                self.remove()

    def __repr__(self) -> str:
        return f"<{self._call} handle: {', '.join(map(str, self._held)) or 'removed'}>"
