"""The table of fixed calls, for the check and the tests. Between them, those that the check makes reach every kernel.

Rounding must never decide a maximum, a bucket or a level, so the random streams are ones that NumPy keeps fixed.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np


class Case(NamedTuple):
    """Float64 arrays take the type under test, and others keep theirs. The check compares every float's gradient."""

    op: str
    variant: str
    primitive: str
    inputs: Sequence[np.ndarray | list[np.ndarray]]
    options: dict[str, Any]  # which may hold arrays too
    layout: str = ""  # of a RoI op's maps and result, which are written here as NCHW
    tiles: bool = False  # which of the two RoI backward kernels runs
    ordered: bool = False  # whether its few boxes are put in order, as many would be
    checked: bool = True  # False for a call that only the tests make
    # For the tests, which take the float arrays first:
    name: str = ""  # without one, they leave the call to the check
    leaves: int = 1  # how many of those have a gradient
    rows: tuple[int, ...] = ()  # which arrays have an entry for each of the result's 5 rows; then transforms are tested

    @property
    def in_jax(self) -> bool:
        return not self.op.startswith("optim.")

    def arrays(self) -> list[np.ndarray]:
        keywords = [x for x in self.options.values() if isinstance(x, np.ndarray)]
        return [x for entry in self.inputs for x in (entry if isinstance(entry, list) else [entry])] + keywords

    def call(self, function: Callable[..., Any], arrays: Sequence[Any], **more: Any) -> Any:
        """With these in place of `arrays()`."""
        rest: Iterator[Any] = iter(arrays)
        inputs = [[next(rest) for _ in entry] if isinstance(entry, list) else next(rest) for entry in self.inputs]
        options = {name: next(rest) if isinstance(x, np.ndarray) else x for name, x in self.options.items()}
        return function(*inputs, **options, **more)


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
NEAR = _apart(6, 40, 32)
EACH: dict[str, Any] = {"scale": 8.0, "reduction": "none"}

# Five rows each. The second box is partly outside its map, and the fourth is smaller than a pixel.
FIVE_BOXES = np.array(
    [
        [0, 1.3, 2.2, 30.9, 17.1],
        [1, -9.4, -6.1, 11.7, 8.3],
        [1, 20.6, 3.4, 47.3, 25.2],
        [0, 7.7, 7.2, 8.6, 8.4],
        [1, 2.9, 4.1, 14.2, 13.3],
    ]
)
_IMAGE, _LOW, _HIGH = np.split(FIVE_BOXES, [1, 3], 1)
_ANGLE = np.array([[0.3], [-1.1], [2.0], [0.7], [-2.9]])
_FRONT, _BACK = np.array([[0.7, -3.1, 3.3, 4.1, 1.2], [6.9, 2.2, 11.4, 4.8, 5.3]])[..., None]
FIVE_ROTATED = np.hstack([_IMAGE, (_LOW + _HIGH) / 2, _HIGH - _LOW, _ANGLE])
FIVE_CUBOIDS = np.hstack([_IMAGE, _LOW * 0.6, _FRONT, _HIGH * 0.6, _BACK])
FIVE_LABELS = np.array([3, 0, -1, 10, 3], "int64")
UPRIGHT, TURNED, SOLID = (x.astype("float32") for x in (FIVE_BOXES, FIVE_ROTATED, FIVE_CUBOIDS))
PLANES, COARSE_PLANES, FEW_COSINES = _uniform(2, 3, 10, 19), _uniform(2, 3, 5, 10), 0.95 * _uniform(5, 11)
FIVE_MARGINS, COS_MARGIN, SCALE = (np.array(x, "float32") for x in (0.5 + 0.4 * _uniform(5), 0.2, 3))
CROP: dict[str, Any] = {"output_size": (3, 2), "spatial_scale": 0.5}
LEVELS: dict[str, Any] = {"output_size": 2, "scales": [0.5, 0.25], "canonical_scale": 16, "canonical_level": 2}


def _small(name: str, op: str, inputs: Sequence[Any], rows: tuple[int, ...], leaves: int = 1, **options: Any) -> Case:
    return Case(op, "", "", inputs, options, checked=False, name=name, leaves=leaves, rows=rows)


# fmt: off
TABLE = [
    Case("power", "", "power", [VALUES], {"power": 1.7, "scale": 0.5, "shift": 1.0}),
    _small("power", "power", [0.95 * _uniform(5, 3, 7)], (0,), power=3, scale=-1.5, shift=0.25),
    _small("power_fraction", "power", [0.95 * _uniform(5, 3, 2, 4)], (0,), power=0.37, scale=0.83, shift=1.1),
    Case("tile", "", "tile", [VALUES], {"tiles": 3}),
    _small("tile", "tile", [_uniform(5, 3, 32)], (0,), tiles=3),
    _small("tile_last", "tile", [_uniform(5, 3, 2)], (0,), tiles=5, axis=-1),
    Case("bucket_one_hot", "", "bucket_one_hot", [VALUES], {"bins": 6, "min": -0.9, "max": 0.8}),
    _small("one_hot", "bucket_one_hot", [_uniform(5, 7)], (0,), bins=6, min=-0.8, max=0.7),

    Case("cosin_add_m", "", "angular_margin", COSINES, {}),
    _small("cosin_add_m", "cosin_add_m", [FEW_COSINES, FIVE_LABELS], (0, 1), m=0.7),
    Case("angular_margin", "row margins", "angular_margin", [*COSINES, MARGINS], {"cos_margin": 0.1, "scale": 8.0}),
    _small("angular_margin", "angular_margin", [FEW_COSINES, FIVE_LABELS, FIVE_MARGINS], (0, 1, 4), 4,
           cos_margin=COS_MARGIN, scale=SCALE),

    Case(LOSS, "small batch", LOSS, _head(24, 150, 32), EACH),
    Case(LOSS, "large batch", LOSS, _head(136, 150, 32), {"scale": 8.0, "label_smoothing": 0.1}),
    Case(LOSS, "sub-centres", LOSS, _head(24, 40, 20, 2), EACH | {"sub_centers": 2}),
    Case(LOSS, "top-k rule", LOSS, NEAR, EACH | {"inter_top_k": 2}),
    Case(LOSS, "curriculum, stats", LOSS, NEAR, {"scale": 8.0, "curriculum": 0.3, "return_stats": True}),
    _small("loss", LOSS, [_uniform(5, 32), _uniform(11, 32), FIVE_LABELS], (0, 2), 2, margin=0.4, **EACH),
    _small("loss_options", LOSS, [_uniform(5, 7), _uniform(22, 7), FIVE_LABELS, FIVE_MARGINS], (0, 2, 4), 4,
           scale=np.array(6, "float32"), sub_centers=2, label_smoothing=0.1, cos_margin=0.1, reduction="none"),
    *(
        _small(next(iter(rule)).removeprefix("return_"), LOSS, NEAR, (), 2, scale=4.0, reduction="none", **rule)
        for rule in list[dict[str, Any]]([
            {"return_stats": True}, {"inter_top_k": 2, "inter_margin": 0.3}, {"inter_filter": 0.55}, {"curriculum": 0.3}
        ])
    ),
    Case("cosine_top_k", "", "cosine_top_k", NEAR[:2], {"k": 3}, name="cosine_top_k", leaves=0),
    _small("exclude", "cosine_top_k", NEAR[:2], (), 0, k=3, exclude=NEAR[2]),

    Case(ROI, "adaptive", ROI, [MAP, BOXES], POOL, "NCHW", tiles=True),
    Case(ROI, "2 x 2 samples", ROI, [MAP, BOXES], POOL | {"sampling_ratio": 2}, "NCHW", tiles=True),
    Case(ROI, "box gradient", ROI, [MAP, BOXES], POOL | {"sampling_ratio": 2, "box_grad": True}, "NHWC"),
    _small("roi_align", ROI, [PLANES, UPRIGHT], (1,), 1, sampling_ratio=2, **CROP),
    _small("roi_box_grad", ROI, [PLANES, UPRIGHT], (1,), 2, **CROP,
           sampling_ratio=1, aligned=True, interpolation="bicubic", pad_ratio=0.1, box_grad=True),
    Case("caffe_roi_align", "maximum", ROI, [MAP, BOXES], POOL | {"multi_interpolate": True}, "NCHW"),
    _small("caffe", "caffe_roi_align", [PLANES, UPRIGHT], (1,), 1, pad_ratio=0.1, **CROP),
    _small("caffe_max", "caffe_roi_align", [PLANES, UPRIGHT], (1,), 1, **CROP,
           interpolation="bicubic", multi_interpolate=True),
    Case("multiscale_roi_align", "", ROI, [[MAP, COARSE_MAP], BOXES], PYRAMID, "NHWC", tiles=True),
    Case("multiscale_roi_align", "in order", ROI, [[MAP, COARSE_MAP], BOXES], PYRAMID, "NCHW", ordered=True),
    _small("multiscale", "multiscale_roi_align", [[PLANES, COARSE_PLANES], UPRIGHT], (2,), 2, **LEVELS,
           sampling_ratio=0),
    Case("roi_align_rotated", "", ROI, [MAP, ROTATED], POOL | {"sampling_ratio": 2}, "NHWC", tiles=True),
    _small("rotated", "roi_align_rotated", [PLANES, TURNED], (1,), 1, sampling_ratio=2, **CROP),
    Case("multiscale_roi_align_rotated", "", ROI, [[MAP, COARSE_MAP], ROTATED], PYRAMID, "NCHW"),
    _small("turned_pyramid", "multiscale_roi_align_rotated", [[_uniform(2, 3, 6, 12), COARSE_PLANES], TURNED], (2,), 2,
           sampling_ratio=1, clockwise=True, **LEVELS),
    Case("roi_align_3d", "", "roi_align_3d", [VOLUME, CUBOIDS], POOL | {"output_size": (2, 3, 4)}, "NCDHW"),
    Case("roi_align_3d", "2 x 2 x 2 samples", "roi_align_3d", [VOLUME, CUBOIDS], BY_ROWS, "NCDHW"),
    _small("volume", "roi_align_3d", [_uniform(2, 3, 4, 6, 11), SOLID], (1,),
           output_size=(2, 3, 2), spatial_scale=(0.4, 0.5, 0.5), sampling_ratio=1, aligned=True),

    Case("paste_masks", "", "paste_masks", [_uniform(4, 5, 6), BOXES[:, 1:]], {"image_size": (20, 32)},
         name="paste", leaves=0),
    Case("paste_masks", "threshold", "paste_masks", BLOBS, {"image_size": (19, 150), "threshold": 0.501},
         name="paste_bool", leaves=0),
    Case("locate_keypoints", "", "locate_keypoints", [_uniform(4, 2, 11, 6), BOXES[:, 1:]], {},
         name="keypoints", leaves=0),

    Case("optim.SGD", "lazy", STEP, STEPS, {"lr": 0.5, "momentum": 0.9, "weight_decay": 0.1, "lazy": True}),
    Case("optim.AdamW", "", STEP, STEPS, {"lr": 0.5, "betas": (0.5, 0.9), "eps": 0.1, "amsgrad": True}),
]
# fmt: on
CASES = [case for case in TABLE if case.checked]
