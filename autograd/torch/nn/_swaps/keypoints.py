"""Swap the functions with which other libraries find their keypoints in heatmaps."""

import torch
from torch import Tensor

from ..._framework import is_portable
from ..._functions import locate_keypoints
from .handles import Attribute
from .pasting import serves


def _located(maps: Tensor, rois: Tensor) -> tuple[Tensor, Tensor] | None:
    """Ours has no portable graph. The libraries round a 16-bit box's sides to that type, which changes its pixels."""
    if not serves(maps, rois) or rois.itemsize < 4 or is_portable() or torch.onnx.is_in_onnx_export():
        return None
    return locate_keypoints(maps, rois[:, :4])


def _torchvision(maps: Tensor, rois: Tensor) -> tuple[Tensor, Tensor] | None:
    if (found := _located(maps, rois)) is None:
        return None
    points, peaks = found
    return torch.nn.functional.pad(points.float(), (0, 1), value=1), peaks.float()


def _detectron2(maps: Tensor, rois: Tensor) -> Tensor | None:
    """The last column is the peak's share in a softmax over the heatmap."""
    if (found := _located(maps := maps.detach(), rois.detach())) is None:
        return None
    points, peaks = found
    shares = (maps - peaks[..., None, None]).exp_().sum((2, 3)).reciprocal_()
    return torch.cat([points, peaks[..., None], shares[..., None]], 2).to(maps.dtype)


_DETECTRON2 = "detectron2.structures", "detectron2.structures:keypoints", "detectron2.modeling.roi_heads:keypoint_head"
LOCATING = (
    Attribute("torchvision.models.detection:roi_heads", "heatmaps_to_keypoints", _torchvision),
    *(Attribute(x, "heatmaps_to_keypoints", _detectron2) for x in _DETECTRON2),
)
