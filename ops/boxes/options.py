"""How the boxes of a plane are sampled, and the limits on that. A volume has such options for each axis."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from .. import checks
from ..primitive import Extent, Holds

MOST_BINS = 4096  # per axis
MOST_RATIO = 256
MOST_SIDE = 2**22  # float32 still places a sample within half a pixel
WHOLE_NUMBERS = ("uint8", "bool", "int16", "uint16")  # images, masks and scans, which are read as they are
Size = int | Sequence[int]
NO_DERIVATIVE = (0, 0, 0, 0)
Geometry = Literal["box", "caffe", "rotated"]
Interpolation = Literal["bilinear", "bicubic"]
Reduction = Literal["mean", "max"]


class Options(NamedTuple):
    height: Extent
    width: Extent
    scales: tuple[float, ...]
    geometry: Geometry = "box"
    sampling_ratio: int = 0  # 0: adaptive
    aligned: bool = False
    clockwise: bool = False
    interpolation: Interpolation = "bilinear"
    pad_ratio: float = 0.0
    reduction: Reduction = "mean"
    canonical_scale: float = 224.0
    canonical_level: float = 4.0
    box_grad: bool = False
    derivative: tuple[int, ...] = NO_DERIVATIVE  # how often the result is differentiated by x1, y1, x2 and y2
    nhwc: bool = False  # the order of the axes, of maps and result alike
    channels_last: bool = False  # the order in memory, of the result
    deterministic: bool = False
    # Above 0, the images come in groups of this many, and the rows hold equally many boxes of each group in turn.
    group: Extent = 0


def check_ranges(holds: Holds, options: Options) -> None:
    checks.extent(holds, "output_size", options.height, 1, MOST_BINS)
    checks.extent(holds, "output_size", options.width, 1, MOST_BINS)
    check_numbers(options)


def check_numbers(options: Options) -> None:
    checks.within("sampling_ratio", options.sampling_ratio, 0, MOST_RATIO)
    checks.within("pad_ratio", options.pad_ratio, -1e6, 1e6)
    checks.within("canonical_scale", options.canonical_scale, 1e-6, 1e9)
    checks.within("canonical_level", options.canonical_level, -32, 32)
    for scale in options.scales:
        checks.within("spatial_scale" if len(options.scales) == 1 else "scales", scale, 1e-9, 1e9)


def pooled_type(dtype: str) -> str:
    return "float32" if dtype in WHOLE_NUMBERS else dtype
