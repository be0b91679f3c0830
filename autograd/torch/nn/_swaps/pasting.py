"""Swap the functions with which other libraries paste their predicted masks."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from tricaffe.ops.primitive import to_float32

from ..._functions import paste_masks
from .handles import Attribute

ENDLESS = 2.0**60  # pixels: in a box of this half-width, every pixel reads the mask's centre


def serves(masks: Tensor, boxes: Tensor) -> bool:
    """Ours has no gradient, and a trace must follow the sizes."""
    needs_gradient = torch.is_grad_enabled() and (masks.requires_grad or boxes.requires_grad)
    return masks.is_floating_point() and masks.device == boxes.device and not (needs_gradient or torch.jit.is_tracing())


def _takes(threshold: float, beside: Tensor) -> bool:
    """One below 0 asks for bytes. On a CPU, the libraries drop what lies beyond the box, which is below ½."""
    return threshold >= 0.5 if beside.is_cpu else to_float32(threshold) > 0


def _sides(shape: Any) -> Any:
    return [x.item() if isinstance(x, Tensor) else x for x in shape]


def _torchvision(masks: Tensor, boxes: Tensor, img_shape: Any, padding: int = 1) -> Tensor | None:
    """Theirs puts zeros around a mask, and resizes it to a box of whole pixels that includes its last ones."""
    if padding < 1 or not serves(masks, boxes.detach()):
        return None
    from torchvision.models.detection.roi_heads import expand_boxes

    grown = expand_boxes(boxes.detach(), (masks.shape[-1] + 2 * padding) / masks.shape[-1]).long()
    corners = torch.cat([grown[:, :2], grown[:, 2:4] + 1], 1)
    if len(masks) and masks.itemsize < 4:  # autocast may widen their resize
        masks = masks.to(interpolate(masks[:0], 1, mode="bilinear").dtype)
    return paste_masks(pad(masks[:, :1], (padding,) * 4), corners, _sides(img_shape))


def _detectron2(masks: Tensor, boxes: Any, image_shape: Any, threshold: float = 0.5) -> Tensor | None:
    corners = boxes if isinstance(boxes, Tensor) else boxes.tensor
    if not len(masks) or not _takes(threshold, masks) or not serves(masks.detach(), corners.detach()):
        return None
    return paste_masks(masks, corners, _sides(image_shape), threshold=threshold)


def _mmdet(masks: Tensor, boxes: Tensor, img_h: int, img_w: int, skip_empty: bool = True) -> tuple[Tensor, Any] | None:
    """With `skip_empty`, the result is only the region around the boxes, and comes with its slices."""
    if not len(masks) or not serves(masks, boxes):
        return None
    left, top, right, bottom = 0, 0, int(img_w), int(img_h)
    if skip_empty:
        (left, top), (x2, y2) = (
            (boxes[:, :2].amin(0).floor() - 1).clamp(min=0).tolist(),
            (boxes[:, 2:].amax(0).ceil() + 1).tolist(),
        )
        if not (left < min(x2, right) and top < min(y2, bottom)):
            return None
        left, top, right, bottom = int(left), int(top), int(min(x2, right)), int(min(y2, bottom))
        boxes = boxes - boxes.new_tensor([left, top, left, top], dtype=torch.float32)
    pasted = paste_masks(masks[:, 0].float(), _with_flat_sides_spread(boxes), (bottom - top, right - left))
    return pasted, (slice(top, bottom), slice(left, right)) if skip_empty else ()


def _with_flat_sides_spread(boxes: Tensor) -> Tensor:
    """mmdetection spreads the mask's centre along a side of no length."""
    low, high = boxes.to(torch.promote_types(boxes.dtype, torch.float32)).chunk(2, 1)
    return torch.cat([low.masked_fill(low == high, -ENDLESS), high.masked_fill(low == high, ENDLESS)], 1)


def _mmdet_head(
    self: Any,
    mask_preds: Tensor,
    bboxes: Tensor,
    labels: Tensor,
    img_meta: dict[str, Any],
    rcnn_test_cfg: Any,
    rescale: bool = False,
    activate_map: bool = False,
) -> Tensor | None:
    """The step around `_mmdet`, which would make float images and apply the threshold to those."""
    threshold, (height, width) = rcnn_test_cfg.mask_thr_binary, img_meta["ori_shape"][:2]
    if activate_map or not _takes(threshold, bboxes) or not serves(mask_preds.detach(), bboxes.detach()):
        return None
    if bboxes.is_cpu and (bboxes[:, :2] == bboxes[:, 2:]).any():  # there, theirs spreads it over two pixels only
        return None
    factors = torch.tensor(img_meta["scale_factor"], dtype=bboxes.dtype, device="cpu")
    if rescale:
        bboxes /= factors.repeat(2).to(bboxes.device)  # the caller's boxes change, as they do in theirs
    else:
        width, height = (
            round(float(side) * factor) for side, factor in zip((width, height), factors.tolist(), strict=True)
        )
    logits = (
        mask_preds[:, 0]
        if self.class_agnostic
        else mask_preds.take_along_dim(labels.long()[:, None, None, None], 1)[:, 0]
    )
    return paste_masks(logits.sigmoid(), _with_flat_sides_spread(bboxes), (height, width), threshold=threshold)


PASTING = (
    *(
        Attribute(x, "paste_masks_in_image", _torchvision)
        for x in ("torchvision.models.detection:roi_heads", "torchvision.models.detection:transform")
    ),
    *(Attribute(x, "paste_masks_in_image", _detectron2) for x in ("detectron2.layers", "detectron2.layers:mask_ops")),
    Attribute("mmdet.models.roi_heads.mask_heads:fcn_mask_head", "_do_paste_mask", _mmdet),
    Attribute("mmdet.models.roi_heads.mask_heads:FCNMaskHead", "_predict_by_feat_single", _mmdet_head),
)
