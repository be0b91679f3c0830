"""PyTorch as `ops` sees it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tricaffe.ops.primitive import ITEM_SIZE, AnyOptions, Array

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in ITEM_SIZE}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
Inputs = Sequence[Tensor | None]
Caller = Callable[[Inputs, AnyOptions], Sequence[Tensor]]
OPS: dict[str, Caller] = {}
"""Calls each primitive's custom op. `_library` fills this."""


def describe(x: Tensor, slot: int = -1, on_host: bool = False) -> Array:
    return Array(tuple(x.shape), XP.dtype(x), x.stride(), slot, on_host)


class _Torch:
    np: Any = torch
    array_types: tuple[type, ...] = (Tensor,)
    array_name = "torch.Tensor"

    def call(self, name: str, inputs: Inputs, options: AnyOptions) -> Sequence[Tensor]:
        return OPS[name](inputs, options)

    def accept(self, name: str, x: Tensor) -> Tensor:
        return x

    def dtype(self, x: Tensor) -> str:
        return DTYPE_NAMES.get(x.dtype) or str(x.dtype).removeprefix("torch.")

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x if x.dtype == DTYPES[dtype] else x.to(DTYPES[dtype])

    def arange(self, n: int, beside: Tensor) -> Tensor:
        return torch.arange(n, device=beside.device)

    def zeros(self, shape: tuple[int, ...], dtype: str, beside: Tensor) -> Tensor:
        return torch.zeros(shape, dtype=DTYPES[dtype], device=beside.device)

    def with_image_numbers(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([torch.constant_pad_nd(part, (1, 0), image) for image, part in enumerate(parts)])

    def loop(self, function: Callable[[Sequence[Tensor]], Sequence[Tensor]], inputs: Sequence[Tensor]) -> list[Tensor]:
        return [torch.stack(parts) for parts in zip(*map(function, zip(*inputs, strict=True)), strict=True)]

    def parameter(self, value: float | Tensor, beside: Tensor) -> Tensor:
        """A 0-d CPU tensor reaches a kernel as an argument, with no launch and no copy.

        A CUDA graph would keep its first value, so in a traced graph it goes to the device.
        """
        if not torch.compiler.is_compiling():
            return value if isinstance(value, Tensor) else torch.full((), value, dtype=torch.float64, device="cpu")
        if not isinstance(value, Tensor):  # a product is the form in which torch.compile keeps a float symbolic
            return torch.ones((), dtype=torch.float64, device=beside.device) * value
        return value.to(beside.device, non_blocking=beside.is_cuda) if value.is_cpu and value.ndim == 0 else value


XP = _Torch()
