"""PyTorch as `ops` sees it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tricaffe.ops.primitive import ITEM_SIZE, Array

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in ITEM_SIZE}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def describe(x: Tensor, slot: int = -1, on_host: bool = False) -> Array:
    return Array(tuple(x.shape), XP.dtype(x), x.stride(), slot, on_host)


@functools.lru_cache(maxsize=256)
def _host_scalar(value: float) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(value, dtype=torch.float64, device="cpu")


_ORDINARY_KEYS = {
    torch._C.DispatchKeySet(key).add(torch._C.DispatchKey.BackendSelect).raw_repr()
    for key in (torch._C.DispatchKey.ADInplaceOrView, torch._C.DispatchKey.BackendSelect)
}
shortcuts: dict[str, Callable[[Sequence[Any], Any], Sequence[Tensor] | None]] = {}
"""Each op's way round the dispatcher, which returns None for tensors that need it."""


def is_plain_eager() -> bool:
    """Whether nothing is tracing, transforming or intercepting ops."""
    return not torch.compiler.is_compiling() and torch._C._dispatch_tls_local_include_set().raw_repr() in _ORDINARY_KEYS


class _Torch:
    np: Any = torch
    array_types: tuple[type, ...] = (Tensor,)
    array_name = "torch.Tensor"

    def call(self, name: str, inputs: Sequence[Any], options: Any) -> Sequence[Tensor]:
        if is_plain_eager() and (outputs := shortcuts[name](inputs, options)) is not None:
            return outputs
        if name == "roi_align":  # the one schema with a list of tensors
            inputs = (*inputs[:3], list(inputs[3:]))
        if isinstance(options[-1], tuple) and hasattr(options[-1], "_fields"):
            options = (*options[:-1], *options[-1])
        result = getattr(torch.ops.tricaffe, name).default(*inputs, *options)
        return (result,) if isinstance(result, Tensor) else result

    def dtype(self, x: Tensor) -> str:
        return DTYPE_NAMES.get(x.dtype) or str(x.dtype).removeprefix("torch.")

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x if x.dtype == DTYPES[dtype] else x.to(DTYPES[dtype])

    def arange(self, n: int, beside: Tensor) -> Tensor:
        return torch.arange(n, device=beside.device)

    def zeros(self, shape: tuple[int, ...], dtype: str, beside: Tensor) -> Tensor:
        return torch.zeros(shape, dtype=DTYPES[dtype], device=beside.device)

    def with_first_column(self, matrix: Tensor, value: float) -> Tensor:
        return torch.constant_pad_nd(matrix, (1, 0), value)

    def loop(self, function: Callable[[Sequence[Tensor]], Sequence[Tensor]], inputs: Sequence[Tensor]) -> Any:
        return [torch.stack(parts) for parts in zip(*map(function, zip(*inputs, strict=True)), strict=True)]

    def scalar(self, value: float, beside: Tensor) -> Tensor:
        if is_plain_eager():
            return _host_scalar(value)  # reaches the kernel as an argument: no launch and no copy
        # A product is the form in which torch.compile keeps a float symbolic.
        return torch.ones((), dtype=torch.float64, device=beside.device) * value


XP = _Torch()
