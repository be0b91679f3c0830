"""Strategies for sizes and values, which those of the ops are built from. Each shrinks toward its first choice."""

import math

import torch
from hypothesis import strategies as st

NAN, INF = math.nan, math.inf
FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
# Every block size is a power of two.
AROUND_BLOCKS = (7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 257, 513)


def among(*choices):
    """Name a choice twice to make it twice as likely."""
    return st.sampled_from(choices)


def one_in(n):
    return among(*[False] * (n - 1), True)


def multiples(step, low, high):
    return st.integers(round(low / step), round(high / step)).map(lambda n: n / round(1 / step))


@st.composite
def sizes(draw, *limits, small=(1, 2, 2, 3, 3, 4, 5)):
    """A size for each limit. Most are small; one or two may lie around a block's size, up to their limit."""
    found = [min(draw(among(*small)), limit) for limit in limits]
    for _ in range(draw(among(0, 1, 1, 2)) if limits else 0):
        axis = draw(st.integers(0, len(limits) - 1))
        room = min(limits[axis], 2500 * found[axis] // math.prod(found))  # the interpreter is slow
        found[axis] = draw(among(found[axis], *[n for n in AROUND_BLOCKS if n <= room]))
    return found


generators = st.integers(0, 999).map(lambda seed: torch.Generator().manual_seed(seed))


@st.composite
def tensors(draw, shape, dtype, awkward, step=0.001):
    """Drawn `awkward` values, at random places in noise.

    The noise makes neighbours differ, so that a wrong index shows. It lies in (-1, 1), in multiples of `step`. A
    failure shrinks to zeros and the few values that matter.
    """
    count, generator, steps = math.prod(shape), draw(generators), round(1 / step)
    x = torch.randint(1 - steps, steps, (count,), generator=generator).double() / steps
    x = x if draw(among(False, *[True] * 11)) else torch.zeros_like(x)
    placed = draw(st.lists(awkward, max_size=min(count, 12)))
    x[torch.randperm(count, generator=generator)[: len(placed)]] = torch.tensor(placed, dtype=torch.float64)
    return x.reshape(shape).to(dtype)


def each(elements, count, dtype):
    """A tensor whose every element, or row, is drawn."""
    return st.lists(elements, min_size=count, max_size=count).map(lambda values: torch.tensor(values, dtype=dtype))


def wide(dtype):
    """The type of the margins or boxes that go with this data."""
    return torch.promote_types(dtype, torch.float32)
