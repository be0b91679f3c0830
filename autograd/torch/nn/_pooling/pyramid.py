"""What `MultiScaleRoIAlign` computes, as a function that needs no torchvision."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tricaffe.ops import checks

from ..._framework import XP
from ..._functions import Boxes, multiscale_roi_align
from ..._remembered import remembered
from . import reading
from .reading import Reading, Sides


def pool_named_maps(x: Mapping[str, Tensor], boxes: Boxes, featmap_names: Sequence[str], **options: Any) -> Tensor:
    return pool_maps(named(x, featmap_names), boxes, options)


def pool_maps(maps: Mapping[str, Tensor], boxes: Boxes, options: Mapping[str, Any]) -> Tensor:
    return multiscale_roi_align(in_one_type(list(maps.values())), boxes, **options)


def read_scales(
    x: Mapping[str, Tensor],
    image_shapes: Sequence[Sequence[int]],
    featmap_names: Sequence[str],
    known: Mapping[str, float],
) -> list[float]:
    """If every map's scale is `known`, this looks at no size."""
    maps = named(x, featmap_names)
    if all(name in known for name in maps):
        return [known[name] for name in maps]
    return list(reading.scales(reading.read(*sizes(maps, image_shapes), {})).values())


def revise_scales(
    x: Mapping[str, Tensor],
    image_shapes: Sequence[Sequence[int]],
    featmap_names: Sequence[str],
    last: Mapping[str, Reading],
    keep: bool,
) -> tuple[list[float], dict[str, Reading], str]:
    """The scales to pool at, their readings, and a warning or "". `last` holds the earlier calls' readings."""
    return revised(*sizes(named(x, featmap_names), image_shapes), last, keep)


@remembered
def revised(
    sides: dict[str, Sides], image: Sides, last: Mapping[str, Reading], keep: bool
) -> tuple[list[float], dict[str, Reading], str]:
    readings = reading.read(sides, image, last if keep else {})
    before = list(reading.scales({name: last.get(name, now) for name, now in readings.items()}).values())
    scales, first, doubt = list(reading.scales(readings).values()), next(iter(readings)), ""
    if keep and scales[0] < before[0] and reading.read(sides, image[::-1], last)[first][0] == last[first][0]:
        raise ValueError(
            f"image_shapes must hold (height, width), got sizes that fit the kept scales {before} only "
            "as (width, height). If they are right, pass scales, or assign scales = None to forget the kept ones"
        )
    is_open = first not in last or (keep and not last[first][1])
    turned = is_open and reading.fits_turned(image, sides[first], readings[first][0])
    if turned:  # padding could explain that too, so the reading counts, but yields to the next
        readings[first] = readings[first][0], False
    if scales != before:
        doubt = f"pooled at scales {before}, but this call's sizes give {scales}"
    elif first not in last and turned:
        doubt = f"takes the scales for {scales}, but image_shapes fit its maps better as (width, height)"
    elif first not in last and (stride := reading.odd_stride(image, list(sides.values()))):
        doubt = f"takes the scales for {scales}, but a map's stride seems to be {stride}, which is no power of two"
    elif first not in last and reading.is_doubtful(image, sides[first], readings[first][0]):
        doubt = f"takes the scales for {scales}, but the sizes of its maps and images are far from that ratio"
    advice = "Check that image_shapes are the sizes that the maps came from. If so, or if they are padded, pass scales"
    return scales, readings, doubt and f"MultiScaleRoIAlign {doubt}. {advice}"


def in_one_type(maps: Sequence[Tensor]) -> list[Tensor]:
    """Autocast may leave the levels in different types. Other libraries' poolers return the first's."""
    return [x if x.dtype == maps[0].dtype else x.to(maps[0].dtype) for x in maps]


def named(x: Mapping[str, Tensor], featmap_names: Sequence[str]) -> dict[str, Tensor]:
    if not isinstance(x, Mapping):
        raise TypeError(f"x must be a dict from names to maps, got {type(x).__name__}")
    maps = {name: checks.array(XP, "each map in x", value) for name, value in x.items() if name in featmap_names}
    if not maps:
        raise ValueError(f"x must hold a map named in featmap_names, {featmap_names}, got {list(x)}")
    return maps


def _side(side: Any) -> Any:
    """0 for a bad one. A NumPy or tensor number would overflow in its own type."""
    if isinstance(side, (int, torch.SymInt)):
        return side
    return side if (side := float(side)) < 2**53 else 0


def sizes(maps: Mapping[str, Tensor], image_shapes: Sequence[Sequence[int]]) -> tuple[dict[str, Sides], Sides]:
    """Each map's height and width, and the largest of the images'."""
    heights, widths = [], []
    sides: dict[str, Sides] = {}
    for shape in image_shapes:
        is_pair = (type(shape) is tuple or not checks.is_real(shape)) and len(shape) == 2
        if is_pair and (height := _side(shape[0])) >= 1 and (width := _side(shape[1])) >= 1:
            heights.append(height)
            widths.append(width)
    if not heights or len(heights) != len(image_shapes):
        raise ValueError(f"image_shapes must list a positive, finite (height, width) per image, got {image_shapes}")
    for name, x in maps.items():
        if len(shape := x.shape) != 4 or shape[2] < 1 or shape[3] < 1:
            raise ValueError(f"each map in x must have shape [N, C, H, W], with some pixels, got {list(shape)}")
        sides[name] = shape[2], shape[3]
    return sides, (max(heights), max(widths))
