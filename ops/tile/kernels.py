"""The Tile kernels."""

import triton
import triton.language as tl

from ..blocks import load_block, offsets, program_number, store_block, widened


@triton.jit(do_not_specialize=["count", "copies"])
def tile_kernel(
    x: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    x_axes: tl.tuple,
    out_axes: tl.tuple,
    copies: tl.tensor,
    copy_stride: tl.tensor,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
    first_program: tl.tensor,
) -> None:
    """A program reads BLOCK elements of `x` once and writes them `copies` times, `copy_stride` apart."""
    start = widened(program_number(first_program), WIDE) * BLOCK
    index = start + tl.arange(0, BLOCK)
    inside, whole = index < count, start + BLOCK <= count
    values = load_block(x + offsets(index, x_axes), inside, whole).to(out.dtype.element_ty)
    place = offsets(index, out_axes)
    for _ in range(copies):
        store_block(out + place, values, inside, whole)
        place += copy_stride


@triton.jit(do_not_specialize=["count", "tiles"])
def tile_backward_kernel(
    grad: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    grad_axes: tl.tuple,
    tiles: tl.tensor,
    tile_stride: tl.tensor,
    REAL: tl.constexpr,
    TILES: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
    first_program: tl.tensor,
) -> None:
    """A program owns BLOCK neighbours of the contiguous `out` and adds up their copies, TILES at a time."""
    start = widened(program_number(first_program), WIDE) * BLOCK
    index = start + tl.arange(0, BLOCK)
    inside, whole = index < count, start + BLOCK <= count
    first_copy = grad + offsets(index, grad_axes)
    sums = tl.zeros((TILES, BLOCK), REAL)
    for first in range(0, tiles, TILES):
        tile = widened(first + tl.arange(0, TILES), WIDE)[:, None]
        pointers = first_copy[None, :] + tile * tile_stride
        if whole:
            copies = tl.load(pointers, mask=tile < tiles, other=0)
        else:
            copies = tl.load(pointers, mask=(tile < tiles) & inside[None, :], other=0)
        sums += copies.to(REAL)
    store_block(out + index, tl.sum(sums, 0).to(out.dtype.element_ty), inside, whole)
