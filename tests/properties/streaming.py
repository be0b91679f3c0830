"""Calls of Power, Tile and OneHot."""

import torch
from hypothesis import strategies as st

from .calls import Call
from .values import INF, NAN, among, one_in, sizes, tensors


@st.composite
def _shapes(draw, least_rank=0, limit=513):
    shape = draw(sizes(*[limit] * draw(among(*[rank for rank in (1, 2, 2, 3, 4, 0) if rank >= least_rank]))))
    if shape and draw(one_in(16)):
        shape[draw(st.integers(0, len(shape) - 1))] = 0
    return shape


@st.composite
def power(draw, dtype):
    exponent = draw(among(2, 1, 0, 3, 4, 5, 7, 8, 9, 12, -1, -2, -3, -9, 0.5, -0.5, 1.5, 2.5, 0.37, -2.3))
    if exact := draw(st.booleans()):
        scale, shift = draw(among(1.0, -1.0, 2.0, -0.5, 0.0)), draw(among(0.0, 0.0, 1.0, -0.5, 4.0))
        awkward, step = among(-shift / (scale or 1), 0.0, 1.0, -1.0, -2.0, 2.0**-12, 64.0, INF, -INF, NAN), 1 / 64
    else:
        scale, shift = draw(among(0.83, -0.3, 1.0, 2.5)), draw(among(3.1, 2.6, -2.7))
        awkward, step = among(0.0, 1.0, -1.0), 0.001
    x = draw(tensors(draw(_shapes()), dtype, awkward, step)).requires_grad_()
    return Call("power", exact, x=x, power=exponent, scale=scale, shift=shift)


@st.composite
def tile(draw, dtype):
    tiles = draw(among(2, 1, 3, 5, 8, 63, 64, 65, 130))
    shape = draw(_shapes(1, 513 if tiles < 9 else 9))
    x = draw(tensors(shape, dtype, among(0.0, 1.0, INF, NAN))).requires_grad_()
    return Call("tile", True, x=x, tiles=tiles, axis=draw(st.integers(-len(shape), len(shape) - 1)))


@st.composite
def bucket_one_hot(draw, dtype):
    bins = draw(among(2, 1, 3, 4, 6, 8, 10, 16, 17, 32, 33, 100, 300))
    low, high = draw(among((-1.0, 1.0), (0.0, 1.0), (0.1, 0.7), (-3e4, 17.0)))
    edges, options = [low + i * (high - low) / bins for i in range(bins + 1)], {"bins": bins, "min": low, "max": high}
    if bins < 40 and draw(one_in(3)):
        edges = [low + (high - low) * (i / bins) ** 2 for i in range(bins + 1)]
        options = {"bins": edges}
    on = torch.tensor(edges, dtype=torch.float64).to(dtype)
    near = torch.cat([on, *(torch.nextafter(on, torch.full_like(on, way)) for way in (-INF, INF))])
    near = near[(near == 0) | (near.abs() >= torch.finfo(dtype).tiny)].tolist()  # XLA flushes subnormal numbers
    shape = draw(_shapes(limit=513 if bins < 20 else 17))
    if draw(one_in(4)):
        ones = draw(among(1, 2))
        options |= {"axis": draw(among(len(shape), -ones)), "min_axes": draw(among(0, 4, 6))}
        shape += [1] * ones
    awkward = among(*near, *[NAN, INF, -INF] * draw(among(0, 1 + bins // 10)))
    return Call("bucket_one_hot", True, x=draw(tensors(shape, dtype, awkward)).requires_grad_(), **options)
