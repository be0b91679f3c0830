"""The calls that the check makes. Between them they reach every kernel.

Rounding must never decide a maximum, a bucket or a level, so the random streams are ones that NumPy keeps fixed.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np


class Case(NamedTuple):
    """Float64 inputs take the type under test, and others keep theirs. Every float input's gradient is compared."""

    op: str
    variant: str
    primitive: str
    inputs: Sequence[np.ndarray | list[np.ndarray]]
    options: dict[str, Any]
    layout: str = ""  # of a RoI op's maps and result, which are written here as NCHW
    tiles: bool = False  # which of the two RoI backward kernels runs
    ordered: bool = False  # whether its few boxes are put in order, as many would be

    @property
    def in_jax(self) -> bool:
        return not self.op.startswith("optim.")

    def arrays(self) -> list[np.ndarray]:
        return [x for entry in self.inputs for x in (entry if isinstance(entry, list) else [entry])]

    def arguments(self, arrays: Sequence[Any]) -> list[Any]:
        """The inverse of `arrays`."""
        rest: Iterator[Any] = iter(arrays)
        return [[next(rest) for _ in entry] if isinstance(entry, list) else next(rest) for entry in self.inputs]


def _uniform(*shape: int) -> np.ndarray:
    return np.random.RandomState(shape).uniform(-1, 1, shape)


def upstream(shape: Sequence[int]) -> np.ndarray:
    """A result's gradient, which every type holds exactly."""
    return np.asarray(np.random.RandomState(0).randint(-128, 129, tuple(shape)) / 128, "float32")


def _labels(rows: int, classes: int) -> np.ndarray:
    """The first row has none."""
    return np.array([-1, *np.random.RandomState(0).randint(classes, size=rows - 1)], "int32")


def _head(rows: int, classes: int, depth: int, sub_centers: int = 1) -> list[np.ndarray]:
    embeddings, weight = _uniform(rows, depth), _uniform(classes * sub_centers, depth)
    if sub_centers > 1:  # one centre of each class is by far the nearest
        centre = np.arange(len(weight))
        embeddings[:, 0], weight[:, 0] = 2, np.where(centre % sub_centers == centre // sub_centers % sub_centers, 2, -4)
    return [embeddings, weight, _labels(rows, classes)]


def _apart(rows: int, classes: int, depth: int) -> list[np.ndarray]:
    """Each row has four near classes, at well separated cosines, and its label is the second of them."""
    embeddings, weight = np.eye(rows, depth), 0.05 * _uniform(classes, depth)
    weight[:, rows:] *= 8
    for rank, pull in enumerate((3.0, 1.4, 0.8, 0.5)):
        weight[rank * rows : (rank + 1) * rows] += pull * embeddings
    return [embeddings + 0.02 * _uniform(rows, depth), weight, np.arange(rows, 2 * rows, dtype="int32")]


VALUES = _uniform(7, 150)
COSINES = [0.98 * _uniform(40, 70), _labels(40, 70)]
MARGINS = (0.4 + 0.2 * _uniform(40)).astype("float32")
MAP, COARSE_MAP = _uniform(2, 16, 10, 13), _uniform(2, 16, 5, 7)
# Inside the map, over two of its edges, and within a pixel.
BOXES = np.array(
    [[0, 2.3, 1.7, 19.1, 15.2], [1, -4.9, 6.1, 9.4, 23.3], [1, 11.2, 3.4, 21.9, 9.7], [0, 6.3, 8.2, 7.4, 9.5]],
    "float32",
)
ROTATED = np.array([[0, 12.3, 9.1, 15.2, 8.7, 0.6], [1, 4.4, 15.8, 11.3, 13.1, -2.1]], "float32")
VOLUME = _uniform(2, 16, 3, 5, 9)
CUBOIDS = np.array([[0, 2.3, 1.7, 0.4, 15.1, 8.2, 4.9], [1, -2.9, 4.1, 2.6, 6.4, 11.3, 7.7]], "float32")
BLOBS = [(_uniform(2, 2, 4) > -0.4) * 1.0, np.array([[-3, 2, 29, 18], [120, -1, 136, 7]], "float32")]  # give n / 256
POOL = {"output_size": (3, 4), "spatial_scale": 0.5}
BY_ROWS = POOL | {"output_size": (2, 2, 5), "sampling_ratio": 2}
PYRAMID = {"output_size": (3, 4), "scales": (0.5, 0.25), "canonical_scale": 12, "canonical_level": 2}
STEPS = [_uniform(9, 40), np.array([1, 4, 8], "int64"), _uniform(2, 3, 40)]  # a weight, some rows, and their gradients
LOSS, ROI, STEP = "margin_cross_entropy", "roi_align", "optimizer_step"

# fmt: off
CASES = [
    Case("power", "", "power", [VALUES], {"power": 1.7, "scale": 0.5, "shift": 1.0}),
    Case("tile", "", "tile", [VALUES], {"tiles": 3}),
    Case("bucket_one_hot", "", "bucket_one_hot", [VALUES], {"bins": 6, "min": -0.9, "max": 0.8}),
    Case("cosin_add_m", "", "angular_margin", COSINES, {}),
    Case("angular_margin", "row margins", "angular_margin", [*COSINES, MARGINS], {"cos_margin": 0.1, "scale": 8.0}),
    Case(LOSS, "small batch", LOSS, _head(24, 150, 32), {"scale": 8.0, "reduction": "none"}),
    Case(LOSS, "large batch", LOSS, _head(136, 150, 32), {"scale": 8.0, "label_smoothing": 0.1}),
    Case(LOSS, "sub-centres", LOSS, _head(24, 40, 20, 2), {"scale": 8.0, "sub_centers": 2, "reduction": "none"}),
    Case(LOSS, "top-k rule", LOSS, _apart(6, 40, 32), {"scale": 8.0, "inter_top_k": 2, "reduction": "none"}),
    Case(LOSS, "curriculum, stats", LOSS, _apart(6, 40, 32), {"scale": 8.0, "curriculum": 0.3, "return_stats": True}),
    Case("cosine_top_k", "", "cosine_top_k", _apart(6, 40, 32)[:2], {"k": 3}),
    Case(ROI, "adaptive", ROI, [MAP, BOXES], POOL, "NCHW", tiles=True),
    Case(ROI, "2 x 2 samples", ROI, [MAP, BOXES], POOL | {"sampling_ratio": 2}, "NCHW", tiles=True),
    Case(ROI, "box gradient", ROI, [MAP, BOXES], POOL | {"sampling_ratio": 2, "box_grad": True}, "NHWC"),
    Case("caffe_roi_align", "maximum", ROI, [MAP, BOXES], POOL | {"multi_interpolate": True}, "NCHW"),
    Case("multiscale_roi_align", "", ROI, [[MAP, COARSE_MAP], BOXES], PYRAMID, "NHWC", tiles=True),
    Case("multiscale_roi_align", "in order", ROI, [[MAP, COARSE_MAP], BOXES], PYRAMID, "NCHW", ordered=True),
    Case("roi_align_rotated", "", ROI, [MAP, ROTATED], POOL | {"sampling_ratio": 2}, "NHWC", tiles=True),
    Case("multiscale_roi_align_rotated", "", ROI, [[MAP, COARSE_MAP], ROTATED], PYRAMID, "NCHW"),
    Case("roi_align_3d", "", "roi_align_3d", [VOLUME, CUBOIDS], POOL | {"output_size": (2, 3, 4)}, "NCDHW"),
    Case("roi_align_3d", "2 x 2 x 2 samples", "roi_align_3d", [VOLUME, CUBOIDS], BY_ROWS, "NCDHW"),
    Case("paste_masks", "", "paste_masks", [_uniform(4, 5, 6), BOXES[:, 1:]], {"image_size": (20, 32)}),
    Case("paste_masks", "threshold", "paste_masks", BLOBS, {"image_size": (19, 150), "threshold": 0.501}),
    Case("optim.SGD", "lazy", STEP, STEPS, {"lr": 0.5, "momentum": 0.9, "weight_decay": 0.1, "lazy": True}),
    Case("optim.AdamW", "", STEP, STEPS, {"lr": 0.5, "betas": (0.5, 0.9), "eps": 0.1, "amsgrad": True}),
]
# fmt: on
