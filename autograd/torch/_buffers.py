"""Allocate an op's outputs and scratch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tricaffe.ops.launch import contiguous, size
from tricaffe.ops.primitive import Array, Output

from ._framework import DTYPES, Inputs


def layout_of(output: Output) -> torch.memory_format:
    if not output.channels_last:
        return torch.contiguous_format
    return torch.channels_last if len(output.shape) == 4 else torch.channels_last_3d


def allocate(output: Output, inputs: Inputs, device: torch.device) -> Tensor:
    """Sizes may be symbolic."""
    if output.like is not None and (model := inputs[output.like]) is not None:
        return torch.empty_like(model, dtype=DTYPES[output.dtype], device=device)
    return torch.empty(output.shape, dtype=DTYPES[output.dtype], device=device, memory_format=layout_of(output))


def laid_out(output: Output, inputs: Sequence[Array | None], slot: int) -> Array:
    """What `allocate` would make."""
    model = None if output.like is None else inputs[output.like]
    strides = contiguous(output.shape)
    if model is not None and model.strides != strides:
        strides = torch.empty_like(torch.empty_strided(model.shape, model.strides, device="meta")).stride()
    elif output.channels_last or 0 in output.shape:
        strides = torch.empty(output.shape, device="meta", memory_format=layout_of(output)).stride()
    return Array(output.shape, output.dtype, strides, slot)


def unfilled(arrays: Sequence[Array], device: torch.device) -> list[Tensor]:
    """In deterministic mode PyTorch fills a new tensor with NaN, but not a new storage. We write all that is read."""
    if torch.are_deterministic_algorithms_enabled():
        return [_on_new_storage(x, device) for x in arrays]
    return [torch.empty_strided(x.shape, x.strides, dtype=DTYPES[x.dtype], device=device) for x in arrays]


def _on_new_storage(x: Array, device: torch.device) -> Tensor:
    """Outputs and scratch have no gaps."""
    empty = torch.empty(0, dtype=DTYPES[x.dtype], device=device)
    storage = torch.UntypedStorage(size(x) * empty.itemsize, device=device)
    return empty.set_(storage, 0, x.shape, x.strides)
