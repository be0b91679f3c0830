"""PyTorch as `ops` sees it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from tricaffe.ops.portable import SWITCH
from tricaffe.ops.primitive import ITEM_SIZE, AnyOptions, Array, Holds, accumulator

from . import _dtensor

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in ITEM_SIZE}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_CPU = torch.device("cpu")
Inputs = Sequence[Tensor | None]
Caller = Callable[[Inputs, AnyOptions], Sequence[Tensor]]
OPS: dict[str, Caller] = {}
"""Calls each primitive's custom op. `_library` fills this."""


def is_portable() -> bool:
    """Whether formulas stand in for the ops."""
    is_traced = (
        torch.compiler.is_compiling() or torch.jit.is_tracing()
    )  # as in either ONNX exporter, and quicker to ask
    return SWITCH.on or (is_traced and torch.onnx.is_in_onnx_export())


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """For what torch.compile cannot trace. As a decorator, `disable` would import the compiler for every user."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def scalar_type(device: torch.device) -> torch.dtype:
    """Of margins and scales. Other devices may have no float64."""
    return torch.float64 if device.type in ("cpu", "cuda", "meta") else torch.float32


def _holds(condition: Any) -> bool:
    """False for a condition on a size that depends on data, which is checked when the op runs."""
    if not (torch.compiler.is_compiling() or isinstance(condition, torch.SymBool)):
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import

    return guard_or_false(condition)


def type_name(dtype: torch.dtype) -> str:
    return DTYPE_NAMES.get(dtype) or str(dtype).removeprefix("torch.")


def describe(x: Tensor) -> Array:
    return Array(tuple(x.shape), type_name(x.dtype), x.stride(), holds=_holds)


class Torch:
    np: Any = torch
    array_types: tuple[type, ...] = (Tensor, torch.nn.Parameter)
    array_name = "torch.Tensor"
    holds: Holds = staticmethod(_holds)

    def call(self, name: str, inputs: Inputs, options: AnyOptions) -> Sequence[Tensor]:
        if _dtensor.among(inputs):
            return _dtensor.call(self, name, inputs, options)
        return OPS[name](inputs, options)

    def accept(self, name: str, x: Tensor) -> Tensor:
        if x.is_quantized:
            raise TypeError(f"{name} must not be quantized, got {x.dtype}; call dequantize() first")
        if x.is_nested:
            raise TypeError(f"{name} must be a dense tensor, got a nested one")
        if x.layout != torch.strided:
            raise TypeError(f"{name} must be a dense tensor, got layout {x.layout}; call to_dense() first")
        return _dtensor.reshapable(x) if hasattr(x, "device_mesh") else x

    def dtype(self, x: Tensor) -> str:
        return type_name(x.dtype)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x if x.dtype == DTYPES[dtype] else x.to(DTYPES[dtype])

    def stopped(self, x: Tensor) -> Tensor:
        return x.detach()

    def arange(self, n: int, beside: Tensor) -> Tensor:
        return torch.arange(n, device=beside.device)

    def zeros(self, shape: tuple[int, ...], dtype: str, beside: Tensor) -> Tensor:
        return torch.zeros(shape, dtype=DTYPES[dtype], device=beside.device)

    def with_image_numbers(self, parts: Sequence[Tensor]) -> Tensor:
        if _dtensor.among(parts):
            return _dtensor.joined(self.with_image_numbers, parts)
        return torch.cat([torch.constant_pad_nd(part, (1, 0), image) for image, part in enumerate(parts)])

    def with_image_column(self, batch: Tensor) -> Tensor:
        if _dtensor.is_dtensor(batch):
            return _dtensor.joined(lambda parts: self.with_image_column(parts[0]), [batch])
        numbers = torch.arange(batch.shape[0], dtype=batch.dtype, device=batch.device)
        return torch.cat([numbers[:, None, None].expand(-1, batch.shape[1], 1), batch], 2)

    def loop(self, function: Callable[[Sequence[Tensor]], Sequence[Tensor]], inputs: Sequence[Tensor]) -> list[Tensor]:
        return [torch.stack(parts) for parts in zip(*map(function, zip(*inputs, strict=True)), strict=True)]

    def parameter(self, value: float | numpy.ndarray | Tensor, beside: Tensor) -> Tensor:
        """A 0-d CPU tensor reaches a kernel as an argument, with no launch and no copy.

        A CUDA graph would keep its first value, so in a traced graph it goes to the device.
        """
        if isinstance(value, Tensor) and not (value.is_cpu and value.ndim == 0):
            return value
        portable = is_portable()
        if not (portable or torch.compiler.is_compiling() or isinstance(value, numpy.ndarray)):
            return value if isinstance(value, Tensor) else torch.full((), value, dtype=torch.float64, device=_CPU)
        dtype = DTYPES[accumulator(self.dtype(beside))] if portable else scalar_type(beside.device)
        if isinstance(value, numpy.ndarray):
            return torch.tensor(value.copy(), dtype=dtype, device="cpu").to(beside.device, non_blocking=beside.is_cuda)
        if isinstance(value, Tensor):
            return value.to(dtype).to(beside.device, non_blocking=beside.is_cuda)
        # A product is the form in which torch.compile keeps a float symbolic.
        return torch.ones((), dtype=dtype, device=beside.device) * value


XP = Torch()
