"""One or more calls of every op, which the contract and transform suites of both frameworks share."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

BOXES = torch.tensor(
    [
        [0, 1.3, 2.2, 30.9, 17.1],
        [1, -9.4, -6.1, 11.7, 8.3],  # partly outside
        [1, 20.6, 3.4, 47.3, 25.2],
        [0, 7.7, 7.2, 8.6, 8.4],  # smaller than a pixel
        [1, 2.9, 4.1, 14.2, 13.3],
    ],
    dtype=torch.float64,
)
ROTATED = torch.cat([BOXES[:, :1], (BOXES[:, 1:3] + BOXES[:, 3:]) / 2, BOXES[:, 3:] - BOXES[:, 1:3]], 1)
ROTATED = torch.cat([ROTATED, torch.tensor([[0.3], [-1.1], [2.0], [0.7], [-2.9]])], 1)
DEPTHS = torch.tensor([[0.7, 6.9], [-3.1, 2.2], [3.3, 11.4], [4.1, 4.8], [1.2, 5.3]], dtype=torch.float64)
CUBOIDS = torch.cat([BOXES[:, :1], BOXES[:, 1:3] * 0.6, DEPTHS[:, :1], BOXES[:, 3:] * 0.6, DEPTHS[:, 1:]], 1)
LABELS = torch.tensor([3, 0, -1, 10, 3])


@dataclass(frozen=True)
class Case:
    name: str
    make: Callable  # () -> float64 tensors: first those with gradients, then the fixed ones
    call: Callable  # (api, *tensors), where api is tricaffe.torch, a JAX adapter or tests.support.reference
    leaves: int = 1
    data: int = 1  # how many leading tensors take the type under test; other floats stay float32 or float64
    rows: tuple = (0,)  # the inputs that have one entry per row of the result
    forward_mode: bool = True

    def inputs(self, dtype=torch.float64, device="cpu"):
        torch.manual_seed(1)
        wide = torch.float64 if dtype == torch.float64 else torch.float32
        return [
            x.to(device, (dtype if i < self.data else wide) if x.is_floating_point() else x.dtype, copy=True)
            for i, x in enumerate(self.make())
        ]

    def __str__(self):
        return self.name


def uniform(*shape, low=-0.95, high=0.95):
    return torch.empty(shape, dtype=torch.float64).uniform_(low, high)


def _pooling(name, op, boxes=BOXES, leaves=1, **options):
    def call(api, x, rois):
        return getattr(api, op)(x, rois, (3, 2), 0.5, **options)

    return Case(name, lambda: [uniform(2, 3, 10, 19), boxes], call, leaves, rows=(1,))


def _pyramid(api, fine, coarse, boxes):
    return api.multiscale_roi_align([fine, coarse], boxes, 2, [0.5, 0.25], 0, canonical_scale=16, canonical_level=2)


def _turned_pyramid(api, fine, coarse, boxes):
    options = {"clockwise": True, "canonical_scale": 16, "canonical_level": 2}
    return api.multiscale_roi_align_rotated([fine, coarse], boxes, 2, [0.5, 0.25], 1, **options)


def _volume(api, x, boxes):
    return api.roi_align_3d(x, boxes, (2, 3, 2), (0.4, 0.5, 0.5), 1, True)


def _margins(api, cosine, margin, cos_margin, scale, labels):
    return api.angular_margin(cosine, labels, margin, cos_margin=cos_margin, scale=scale)


def _loss_with_everything(api, embeddings, weight, margin, scale, labels):
    options = {"sub_centers": 2, "label_smoothing": 0.1, "cos_margin": 0.1, "reduction": "none"}
    return api.margin_cross_entropy(embeddings, weight, labels, margin, scale=scale, **options)


CASES = [
    Case("power", lambda: [uniform(5, 3, 7)], lambda api, x: api.power(x, 3, -1.5, 0.25)),
    Case("power_fraction", lambda: [uniform(5, 3, 2, 4)], lambda api, x: api.power(x, 0.37, 0.83, 1.1)),
    Case("tile", lambda: [uniform(5, 3, 32)], lambda api, x: api.tile(x, 3)),
    Case("tile_last", lambda: [uniform(5, 3, 2)], lambda api, x: api.tile(x, 5, -1)),
    Case("one_hot", lambda: [uniform(5, 7)], lambda api, x: api.bucket_one_hot(x, 6, -0.8, 0.7)),
    Case("cosin_add_m", lambda: [uniform(5, 11), LABELS], lambda api, x, y: api.cosin_add_m(x, y, 0.7), rows=(0, 1)),
    Case(
        "angular_margin",
        lambda: [uniform(5, 11), uniform(5, low=0.1), torch.tensor(0.2).double(), torch.tensor(3.0).double(), LABELS],
        _margins,
        leaves=4,
        rows=(0, 1, 4),
    ),
    _pooling("caffe", "caffe_roi_align", pad_ratio=0.1),
    _pooling("caffe_max", "caffe_roi_align", interpolation="bicubic", multi_interpolate=True),
    _pooling("roi_align", "roi_align", sampling_ratio=2),
    _pooling(
        "roi_box_grad",
        "roi_align",
        leaves=2,
        sampling_ratio=1,
        aligned=True,
        interpolation="bicubic",
        pad_ratio=0.1,
        box_grad=True,
    ),
    _pooling("rotated", "roi_align_rotated", ROTATED, sampling_ratio=2),
    Case("multiscale", lambda: [uniform(2, 3, 10, 19), uniform(2, 3, 5, 10), BOXES], _pyramid, 2, 2, rows=(2,)),
    Case("turned_pyramid", lambda: [uniform(2, 3, 6, 12), uniform(2, 3, 5, 10), ROTATED], _turned_pyramid, 2, 2, (2,)),
    Case("volume", lambda: [uniform(2, 3, 4, 6, 11), CUBOIDS], _volume, rows=(1,)),
    Case(
        "loss",
        lambda: [uniform(5, 32), uniform(11, 32), LABELS],
        lambda api, e, w, y: api.margin_cross_entropy(e, w, y, 0.4, scale=8.0, reduction="none"),
        2,
        2,
        rows=(0, 2),
        forward_mode=False,
    ),
    Case(
        "loss_options",
        lambda: [uniform(5, 7), uniform(22, 7), uniform(5, low=0.1), torch.tensor(6.0).double(), LABELS],
        _loss_with_everything,
        4,
        2,
        rows=(0, 2, 4),
        forward_mode=False,
    ),
]
BY_NAME = {case.name: case for case in CASES}


def _apart():
    """Each of three rows has four near classes, at cosines that no rounding reorders. Its label is the second."""
    embeddings, weight = torch.eye(3, 32).double() + 0.02 * uniform(3, 32), 0.3 * uniform(23, 32)
    weight[:, :3] = 0
    for rank, pull in enumerate((2.0, 1.2, 0.7, 0.4)):
        weight[3 * rank : 3 * rank + 3] += pull * torch.eye(3, 32)
    return [embeddings, weight, torch.arange(3, 6)]


def _loss_with(name, **options):
    def call(api, *inputs):
        return api.margin_cross_entropy(*inputs, scale=4.0, reduction="none", **options)

    return Case(name, _apart, call, 2, 2)


def _blobs():
    """Every pasted value is a multiple of 1/256."""
    return [(uniform(2, 2, 4) > -0.4).double(), torch.tensor([[-3.0, 2, 29, 18], [120, -1, 136, 7]]).double()]


# These have several results, or no gradient, so only the tests that ask for them get them.
OTHER_CASES = [
    _loss_with("stats", return_stats=True),
    _loss_with("inter_top_k", inter_top_k=2, inter_margin=0.3),
    _loss_with("inter_filter", inter_filter=0.5),
    _loss_with("curriculum", curriculum=0.3),
    Case("cosine_top_k", lambda: _apart()[:2], lambda api, *inputs: api.cosine_top_k(*inputs, 3), 0, 2),
    Case("exclude", _apart, lambda api, e, w, labels: api.cosine_top_k(e, w, 3, exclude=labels), 0, 2),
    Case("paste", lambda: [uniform(5, 3, 4), BOXES[:, 1:]], lambda api, *x: api.paste_masks(*x, (21, 32)), 0),
    Case("paste_bool", _blobs, lambda api, *x: api.paste_masks(*x, (19, 150), threshold=0.501), 0),
]
