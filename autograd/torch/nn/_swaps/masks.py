"""Swap the functions with which other libraries crop their mask targets. Theirs first convert whole masks to float."""

from __future__ import annotations

import functools
import pkgutil
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tricaffe.ops.boxes.options import WHOLE_NUMBERS
from tricaffe.ops.checks import number

from ..._framework import XP
from ..._functions import Size, roi_align
from .handles import Attribute


def _cropped(masks: Tensor, index: Tensor, boxes: Tensor, size: Size, aligned: bool) -> Tensor:
    """Each box from the mask at its `index`, in float32 or the boxes' wider type."""
    real = torch.promote_types(boxes.dtype, torch.float32)
    if XP.dtype(masks) not in WHOLE_NUMBERS or real == torch.float64:
        masks = masks.to(real)
    rois = torch.cat([index.to(masks.device, real)[:, None], boxes.to(masks.device, real)], 1)
    return roi_align(masks[:, None], rois, number(size), aligned=aligned)[:, 0]


def _torchvision(gt_masks: Tensor, boxes: Tensor, matched_idxs: Tensor, M: int) -> Tensor:
    return _cropped(gt_masks.to(boxes.device), matched_idxs, boxes, M, False).to(boxes.dtype)


def _detectron2(self: Any, boxes: Tensor, mask_size: int) -> Tensor:
    if len(boxes) != len(self):
        raise ValueError(f"boxes must have a row for each of the {len(self)} masks, got {len(boxes)}")
    return _cropped(*_held(self), boxes.float(), mask_size, True) >= 0.5


def _mmdet(
    self: Any,
    bboxes: np.ndarray | Tensor,
    out_shape: tuple[int, int],
    inds: np.ndarray | Tensor,
    device: str | torch.device = "cpu",
    interpolation: str = "bilinear",  # which theirs ignores too
    binarize: bool = True,
) -> Any:
    kind = pkgutil.resolve_name(_MMDET)
    if not len(self.masks) or not len(bboxes):
        return kind([], *out_shape)
    masks = torch.as_tensor(self.masks, device=device)
    targets = _cropped(masks, torch.as_tensor(inds), torch.as_tensor(bboxes), out_shape, True)
    return kind((targets >= 0.5 if binarize else targets).cpu().numpy(), *out_shape)


@functools.cache
def _repeats_of(base: Any) -> Any:
    class Repeats(base):
        """detectron2's `BitMasks`, whose `tensor` is `source[index]`. That is only made if someone asks for it."""

        @functools.cached_property
        def tensor(self) -> Tensor:
            return self.source[self.index]

        @property
        def device(self) -> torch.device:
            return _held(self)[0].device

        def __len__(self) -> int:
            return len(_held(self)[1])

        def __reduce__(self) -> tuple[Any, ...]:
            return base, (self.tensor,)

    Repeats.__name__ = base.__name__  # which its repr shows
    return Repeats


def _held(bitmasks: Any) -> tuple[Tensor, Tensor]:
    """A stack of masks, and the index of each of `bitmasks` in it."""
    if "tensor" not in vars(bitmasks) and "source" in vars(bitmasks):
        return bitmasks.source, bitmasks.index
    return bitmasks.tensor, torch.arange(len(bitmasks.tensor), device=bitmasks.tensor.device)


def _detectron2_indexing(self: Any, item: Any) -> Any:
    """detectron2 picks a whole mask for each proposal. Where masks repeat, keep the few that there are instead."""
    if torch.compiler.is_compiling():
        return None
    base = pkgutil.resolve_name(_DETECTRON2)
    kind = _repeats_of(base)
    if type(self) not in (base, kind) or not isinstance(item, Tensor) or item.ndim != 1:
        return None
    source, index = _held(self)
    is_ours = "tensor" not in vars(self)  # so nobody else can write to `source`
    if not is_ours and len(item) <= len(source):
        return None
    picked = kind.__new__(kind)
    picked.source, picked.index, picked.image_size = source if is_ours else source.clone(), index[item], self.image_size
    return picked


_DETECTRON2, _MMDET = "detectron2.structures:BitMasks", "mmdet.structures.mask:BitmapMasks"
CROPPING = (
    Attribute("torchvision.models.detection:roi_heads", "project_masks_on_boxes", _torchvision),
    Attribute(_DETECTRON2, "crop_and_resize", _detectron2),
    Attribute(_MMDET, "crop_and_resize", _mmdet),
)
INDEXING = Attribute(_DETECTRON2, "__getitem__", _detectron2_indexing)
