"""What `MultiScaleRoIAlign` computes, as a function that needs no torchvision."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from tricaffe.ops import checks

from .._framework import XP
from .._functions import Boxes, multiscale_roi_align


def pool_named_maps(
    x: Mapping[str, Tensor],
    boxes: Boxes,
    image_shapes: Sequence[Sequence[int]],
    featmap_names: Sequence[str],
    scales: Sequence[float] | None,
    **options: Any,
) -> Tensor:
    if not isinstance(x, Mapping):
        raise TypeError(f"x must be a dict from names to maps, got {type(x).__name__}")
    maps = [checks.array(XP, "each map in x", value) for name, value in x.items() if name in featmap_names]
    if not maps:
        raise ValueError(f"x must hold a map named in featmap_names, {featmap_names}, got {list(x)}")
    dtype = maps[0].dtype  # autocast may leave the levels in different types; torchvision returns the first's
    maps = [value if value.dtype == dtype else value.to(dtype) for value in maps]
    return multiscale_roi_align(
        maps, boxes, scales=_scales(maps, image_shapes) if scales is None else scales, **options
    )


def _is_size(shape: Any) -> bool:
    return not checks.is_real(shape) and len(shape) == 2 and shape[0] >= 1 and shape[1] >= 1


def _scales(maps: Sequence[Tensor], image_shapes: Sequence[Sequence[int]]) -> list[float]:
    """Each map's size over the largest image's, to the nearest power of two."""
    if len(image_shapes) == 0 or not all(map(_is_size, image_shapes)):
        raise ValueError(f"image_shapes must list a positive (height, width) per image, got {image_shapes}")
    height, width = max([shape[0] for shape in image_shapes]), max([shape[1] for shape in image_shapes])
    for x in maps:
        if x.ndim != 4 or x.shape[2] < 1 or x.shape[3] < 1:
            raise ValueError(f"each map in x must have shape [N, C, H, W], with some pixels, got {list(x.shape)}")
    # Padding makes a map look finer than it is, most of all along a short side, so trust the coarser reading.
    return [2.0 ** -max(_halvings(height, x.shape[2]), _halvings(width, x.shape[3])) for x in maps]


def _halvings(image: int, side: int) -> int:
    """round(log2(image / side)), by comparisons alone: torch.compile then guards on a range of sizes, not on one."""
    upper, lower, count = 2 * image * image, side * side, 0
    while upper < lower:
        upper, count = 4 * upper, count - 1
    while upper >= 4 * lower:
        lower, count = 4 * lower, count + 1
    return count
