"""The ops for JAX: `import tricaffe.jax as tj`."""

from tricaffe.ops import tuning_file as _tuning_file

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
from ._sharded import sharded_cosine_top_k, sharded_margin_cross_entropy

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
    "paste_masks",
    "power",
    "roi_align",
    "roi_align_3d",
    "roi_align_rotated",
    "sharded_cosine_top_k",
    "sharded_margin_cross_entropy",
    "tile",
]

_tuning_file.named_by_user()  # a bad file must not wait for the first GPU to show itself
