"""Calls of `paste_masks` and `locate_keypoints`."""

import torch
from hypothesis import strategies as st

from .calls import Call
from .values import INF, NAN, among, each, multiples, one_in, sizes, tensors, wide


@st.composite
def paste_masks(draw, dtype):
    """In an exact call every side is a power of two and every value a short fraction, so nothing is rounded."""
    height, width = draw(sizes(129, 257, small=(1, 2, 3, 5, 8, 12)))
    count, shape = 0 if draw(one_in(16)) else draw(among(1, 2, 3, 5)), draw(sizes(33, 33))
    exact = draw(st.booleans())
    step, most = 1 / 4 if exact else 0.001, max(height, width)
    lengths = among(*[2.0**n for n in range(-1, 9) if 2**n <= 4 * most], 0.0, -2.0)
    corner = [multiples(step, -side / 2 - 1, side) for side in (width, height)]
    sides = [lengths if exact else multiples(step, 0.3, 1.5 * side) | lengths for side in (width, height)]
    boxes = draw(each(st.tuples(*corner, *sides), count, torch.float64)).view(-1, 4)
    boxes = torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], 1).to(wide(dtype))
    masks = draw(tensors((count, *shape), dtype, among(0.0, 1.0, 0.5), 1 / 4 if exact else 0.001))
    threshold = draw(among(None, 0.5, 0.25)) if exact and most <= 12 else None
    return Call("paste_masks", exact, masks=masks, boxes=boxes, image_size=(height, width), threshold=threshold)


@st.composite
def locate_keypoints(draw, dtype):
    """The heatmaps are noise, since drawn values would tie in ways that rounding decides."""
    count, points, shape = draw(among(0, 1, 2, 3, 5)), draw(among(1, 2)), draw(sizes(33, 65))
    noise = torch.randn(count, points, *shape, generator=torch.Generator().manual_seed(draw(st.integers(0, 99))))
    corner, side = multiples(1 / 4, -20, 50), multiples(1 / 4, -2, 40)
    boxes = draw(each(st.tuples(corner, corner, side, side), count, torch.float64)).view(-1, 4)
    boxes = torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], 1).to(wide(dtype))
    return Call("locate_keypoints", True, heatmaps=noise.to(dtype), boxes=boxes)


def in_floats(call):
    return call.replaced(threshold=None)


def faults(call):
    return [("boxes", (column,), value) for column in range(4) for value in (NAN, INF, -INF)]
