"""What `MultiScaleRoIAlign` computes, as a function that needs no torchvision."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tricaffe.ops import checks

from ..._framework import XP
from ..._functions import Boxes, multiscale_roi_align
from . import reading
from .reading import Reading, Sides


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
    return list(reading.scales(reading.read(*_sizes(maps, image_shapes), {})).values())


def revise_scales(
    x: Mapping[str, Tensor],
    image_shapes: Sequence[Sequence[int]],
    featmap_names: Sequence[str],
    last: Mapping[str, Reading],
    keep: bool,
) -> tuple[list[float], dict[str, Reading], str]:
    """The scales to pool at, their readings, and a warning or "". `last` holds the earlier calls' readings."""
    sides, image = _sizes(_named(x, featmap_names), image_shapes)
    readings = reading.read(sides, image, last if keep else {})
    before = list(reading.scales({name: last.get(name, now) for name, now in readings.items()}).values())
    scales, first, doubt = list(reading.scales(readings).values()), next(iter(readings)), ""
    if scales != before:
        doubt = f"pooled at scales {before}, but this call's sizes give {scales}"
    elif first not in last and (stride := reading.odd_stride(image, list(sides.values()))):
        doubt = f"takes the scales for {scales}, but a map's stride seems to be {stride}, which is no power of two"
    elif first not in last and reading.is_doubtful(image, sides[first], readings[first][0]):
        doubt = f"takes the scales for {scales}, but the sizes of its maps and images are far from that ratio"
    advice = "Check that image_shapes are the sizes that the maps came from. If so, or if they are padded, pass scales"
    return scales, readings, doubt and f"MultiScaleRoIAlign {doubt}. {advice}"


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


def _side(side: Any) -> Any:
    """A NumPy or tensor number would overflow in its own type."""
    return side if isinstance(side, int | torch.SymInt) else float(side)


def _is_size(shape: Any) -> bool:
    if checks.is_real(shape) or len(shape) != 2:
        return False
    return all([side >= 1 and (not isinstance(side, float) or side < 2**53) for side in map(_side, shape)])  # noqa: C419


def _sizes(maps: Mapping[str, Tensor], image_shapes: Sequence[Sequence[int]]) -> tuple[dict[str, Sides], Sides]:
    """Each map's height and width, and the largest of the images'."""
    if len(image_shapes) == 0 or not all(map(_is_size, image_shapes)):
        raise ValueError(f"image_shapes must list a positive, finite (height, width) per image, got {image_shapes}")
    for x in maps.values():
        if x.ndim != 4 or x.shape[2] < 1 or x.shape[3] < 1:
            raise ValueError(f"each map in x must have shape [N, C, H, W], with some pixels, got {list(x.shape)}")
    image = [max([_side(shape[axis]) for shape in image_shapes]) for axis in (0, 1)]
    return {name: x.shape[2:] for name, x in maps.items()}, image
