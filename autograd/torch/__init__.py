"""The ops for PyTorch: `import tricaffe.torch as tc`. The modules are in `tc.nn`, and the optimisers in `tc.optim`."""

from tricaffe.ops import tuning_file as _tuning_file

from . import _library, nn, optim  # noqa: F401  (importing `_library` registers torch.ops.tricaffe)
from ._functions import (
    angular_margin,
    bucket_one_hot,
    caffe_roi_align,
    cosin_add_m,
    cosine_top_k,
    locate_keypoints,
    margin_cross_entropy,
    multiscale_roi_align,
    multiscale_roi_align_rotated,
    paste_masks,
    power,
    roi_align,
    roi_align_3d,
    roi_align_rotated,
    tile,
)

__all__ = [
    "angular_margin",
    "bucket_one_hot",
    "caffe_roi_align",
    "cosin_add_m",
    "cosine_top_k",
    "locate_keypoints",
    "margin_cross_entropy",
    "multiscale_roi_align",
    "multiscale_roi_align_rotated",
    "nn",
    "optim",
    "paste_masks",
    "power",
    "roi_align",
    "roi_align_3d",
    "roi_align_rotated",
    "tile",
]

_tuning_file.named_by_user()  # a bad file must not wait for the first GPU to show itself
