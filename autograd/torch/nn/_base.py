"""What the modules share: options kept as attributes, and margins that may change under torch.compile."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
import torch.fx
from torch import Tensor

from tricaffe.ops import checks
from tricaffe.ops.margin import spec as margin_spec

from .._framework import scalar_type
from .._private import Movable, is_exporting


class Layer(torch.nn.Module):
    """Keeps each option as an attribute, and shows them all in its repr."""

    # The options that may be tensors, with their checks.
    _scheduled: ClassVar[dict[str, Callable[[str, float], float]]] = {}

    def __init__(self, **options: Any) -> None:
        torch.nn.Module.__init__(self)  # not super(): the multi-scale pooler's other base has arguments of its own
        for name, value in self._accepted(options).items():
            setattr(self, name, value)
        self._options = tuple(options)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__.get("_options", ()) and name not in self._scheduled:
            value = self._accepted(self._keywords() | {name: value})[name]
        super().__setattr__(name, value)

    def _accepted(self, options: dict[str, Any]) -> dict[str, Any]:
        """The options as they are kept. A bad one raises, whether it is built in or assigned."""
        options = {name: value if name in self._scheduled else _plain(value) for name, value in options.items()}
        return options | (self._checked(**options) or {})

    def _checked(self, **options: Any) -> dict[str, Any] | None:
        """Raises if an option is bad. Returns any that are kept in another form than they were given in."""
        return None

    def _keywords(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._options}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={_shown(value)}" for name, value in self._keywords().items())

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if "memory_format" in state:  # torch.save cannot pickle one
            state["memory_format"] = str(state["memory_format"]).removeprefix("torch.")
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "memory_format" in state:
            self.memory_format = getattr(torch, state["memory_format"])


def _plain(value: Any) -> Any:
    """torch.compile takes a NumPy number for a tensor, which no option may be."""
    if type(value) in (tuple, list):
        return type(value)(map(_plain, value))
    return value.tolist() if isinstance(value, np.ndarray) else checks.number(value)


def _shown(value: object) -> str:
    if isinstance(value, Tensor):  # its values may be on a GPU
        return f"<tensor of shape {list(value.shape)}>"
    if isinstance(value, tuple) and len(value) > 16:
        return f"({value[0]!r}, {value[1]!r}, ..., {value[-1]!r})"
    return repr(value)


@torch.fx.wrap  # in a symbolic trace, an argument may turn out to be None later
def _given_or(given: float | Tensor | None, default: float | Tensor) -> float | Tensor:
    return default if given is None else given


class MarginLayer(Layer, Movable):
    """A layer whose margins and scale may be assigned at any time.

    torch.compile recompiles when a float attribute changes, so each such float has a twin, a 0-d tensor, which compiled
    code reads instead. A twin keeps its address, or a CUDA graph would be recorded again. The twins are no buffers:
    `half()` would round them, and DDP would broadcast them.
    """

    _scheduled: ClassVar[dict[str, Callable[[str, float], float]]] = {
        "margin": margin_spec.angle,
        "cos_margin": checks.real,
        "scale": checks.real,
    }

    def __init__(self, **options: Any) -> None:
        self._twins: dict[str, Tensor] = {}
        self._place = torch.empty(0, device="cpu")  # the twins' device, as a tensor so that `map_location` moves it
        super().__init__(**options)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._scheduled:
            super().__setattr__(name, value)
        elif isinstance(value, Tensor) or (value is None and name == "curriculum"):
            super().__setattr__(name, value)
            self._twins.pop(name, None)
        else:
            value = self._scheduled[name](name, value)
            super().__setattr__(name, value)
            if name in self._twins:
                self._twins[name].fill_(value)
            else:
                self._make_twin(name)

    def __getstate__(self) -> dict[str, Any]:
        """Only the twins' names are stored: a copy needs its own, and `map_location` may lack float64."""
        return super().__getstate__() | {"_twins": dict.fromkeys(self._twins)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._move_twins(self._place.device)

    def _make_twin(self, name: str) -> None:
        with torch.inference_mode(False):
            self._twins[name] = self._place.new_full((), getattr(self, name), dtype=scalar_type(self._place.device))

    def _move_twins(self, device: torch.device) -> None:
        self._place = torch.empty(0, device="cpu" if device.type == "meta" else device)
        for name in list(self._twins):
            self._make_twin(name)

    def _moving(self, convert: Callable[[Tensor], Tensor]) -> None:
        if (device := convert(self._place).device) != self._place.device:
            self._move_twins(device)

    def _value(self, name: str, beside: Tensor, override: float | Tensor | None = None) -> float | Tensor:
        if override is not None:
            return _given_or(override, getattr(self, name)) if isinstance(override, torch.fx.Proxy) else override
        if torch.compiler.is_dynamo_compiling() and name in self._twins and not is_exporting():
            # Backward needs a copy, since the twin may change first. The compiler would drop a clone, but keeps this.
            return self._twins[name].to(beside.device, non_blocking=beside.is_cuda).cumsum(0)
        return getattr(self, name)
