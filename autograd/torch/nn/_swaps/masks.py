"""Swap the functions with which other libraries crop their mask targets. Theirs first convert whole masks to float."""

from __future__ import annotations

import pkgutil
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._functions import Size, roi_align


def _cropped(masks: Tensor, index: Tensor, boxes: Tensor, size: Size, aligned: bool) -> Tensor:
    """Each box from the mask at its `index`, in float32 or the boxes' wider type."""
    real = torch.promote_types(boxes.dtype, torch.float32)
    if masks.dtype not in (torch.uint8, torch.bool) or real == torch.float64:
        masks = masks.to(real)
    rois = torch.cat([index.to(masks.device, real)[:, None], boxes.to(masks.device, real)], 1)
    return roi_align(masks[:, None], rois, size, aligned=aligned)[:, 0]


def _torchvision(gt_masks: Tensor, boxes: Tensor, matched_idxs: Tensor, M: int) -> Tensor:
    return _cropped(gt_masks.to(boxes.device), matched_idxs, boxes, M, False).to(boxes.dtype)


def _detectron2(self: Any, boxes: Tensor, mask_size: int) -> Tensor:
    if len(boxes) != len(self):
        raise ValueError(f"boxes must have a row for each of the {len(self)} masks, got {len(boxes)}")
    index = torch.arange(len(boxes), device=self.tensor.device)
    return _cropped(self.tensor, index, boxes.float(), mask_size, True) >= 0.5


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


class _Swap:
    """Our function stands in for a library's for as long as any handle holds it."""

    def __init__(self, owner: str, name: str, ours: Callable[..., Any]) -> None:
        self.library, self.owner, self.name, self.ours = owner.partition(".")[0], owner, name, ours
        self.holders, self.theirs = 0, ours
        ours.__prepare_scriptable__ = lambda: self.theirs  # type: ignore[attr-defined]  # what TorchScript compiles

    def hold(self, owner: Any) -> None:
        if not self.holders:
            self.theirs = getattr(owner, self.name)
            setattr(owner, self.name, self.ours)
        self.holders += 1

    def release(self, owner: Any) -> None:
        self.holders -= 1
        if not self.holders and getattr(owner, self.name) is self.ours:  # or someone has since put in their own
            setattr(owner, self.name, self.theirs)


_MMDET = "mmdet.structures.mask:BitmapMasks"
_SWAPS = (
    _Swap("torchvision.models.detection:roi_heads", "project_masks_on_boxes", _torchvision),
    _Swap("detectron2.structures:BitMasks", "crop_and_resize", _detectron2),
    _Swap(_MMDET, "crop_and_resize", _mmdet),
)


class MaskTargetsHandle:
    """Undoes one call of `replace_mask_targets`."""

    def __init__(self, owners: dict[_Swap, Any]) -> None:
        self._owners = owners
        for swap, owner in owners.items():
            swap.hold(owner)

    def remove(self) -> None:
        """Put the libraries' own functions back, unless another handle still wants ours."""
        while self._owners:
            swap, owner = self._owners.popitem()
            swap.release(owner)

    def __enter__(self) -> MaskTargetsHandle:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def replace_mask_targets() -> MaskTargetsHandle:
    """Make torchvision, detectron2 and mmdetection crop their mask targets with tricaffe, in this whole process.

    Those libraries convert whole ground-truth masks to float before they crop them, and ours reads them as they are.
    The targets are the same, up to rounding. Only the libraries that are already imported are changed.

    Returns:
        A handle whose `remove()` undoes the change. It is also a context manager.

    Raises:
        ImportError: If none of the three libraries has been imported.

    Examples:
        >>> from torchvision.models.detection import roi_heads
        >>> masks, boxes = torch.ones(1, 8, 8, dtype=torch.uint8), torch.tensor([[1.0, 1, 5, 5]])
        >>> with tc.nn.replace_mask_targets():
        ...     roi_heads.project_masks_on_boxes(masks, boxes, torch.tensor([0]), 1)
        tensor([[[1.]]])
    """
    owners = {swap: pkgutil.resolve_name(swap.owner) for swap in _SWAPS if sys.modules.get(swap.library)}
    if not owners:
        raise ImportError("replace_mask_targets has nothing to replace: import torchvision, detectron2 or mmdet first")
    return MaskTargetsHandle(owners)
