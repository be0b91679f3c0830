"""What `MultiScaleRoIAlign` computes, as a function that needs no torchvision."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from tricaffe.ops import checks

from .._framework import XP
from .._functions import Boxes, multiscale_roi_align


def pool_named_maps(x: Mapping[str, Tensor], boxes: Boxes, featmap_names: Sequence[str], **options: Any) -> Tensor:
    return multiscale_roi_align(in_one_type(list(_named(x, featmap_names).values())), boxes, **options)


def read_scales(
    x: Mapping[str, Tensor],
    image_shapes: Sequence[Sequence[int]],
    featmap_names: Sequence[str],
    known: Mapping[str, float],
) -> list[float]:
    """If every map's scale is `known`, this looks at no size."""
    maps = _named(x, featmap_names)
    if all(name in known for name in maps):
        return [known[name] for name in maps]
    return _scales(list(maps.values()), image_shapes)


def in_one_type(maps: Sequence[Tensor]) -> list[Tensor]:
    """Autocast may leave the levels in different types. Other libraries' poolers return the first's."""
    return [x if x.dtype == maps[0].dtype else x.to(maps[0].dtype) for x in maps]


def _named(x: Mapping[str, Tensor], featmap_names: Sequence[str]) -> dict[str, Tensor]:
    if not isinstance(x, Mapping):
        raise TypeError(f"x must be a dict from names to maps, got {type(x).__name__}")
    maps = {name: checks.array(XP, "each map in x", value) for name, value in x.items() if name in featmap_names}
    if not maps:
        raise ValueError(f"x must hold a map named in featmap_names, {featmap_names}, got {list(x)}")
    return maps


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
