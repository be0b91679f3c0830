"""How the formulas add up many samples without losing digits, or spreading a NaN."""

import functools
from typing import NamedTuple

from .. import checks
from ..arrays import Arrays, finite
from ..primitive import Tensor
from .options import WHOLE_NUMBERS

MOST_SAMPLES = 256  # of each bin at a time


def check_table(xp: Arrays, pixels: int, numbers: Tensor) -> None:
    """The table's rows are numbered in the type of `numbers`, which in JAX has 32 bits by default."""
    if xp.dtype(numbers) == "int32":
        checks.extent(xp.holds, "without jax_enable_x64, the number of pixels in a batch", pixels, 0, 2**31 - 1)


def add_to_sum(xp: Arrays, total: Tensor, lost: Tensor, term: Tensor) -> tuple[Tensor, Tensor]:
    """A running sum, and the digits that it could not hold. A traced formula has only one term."""
    recent = lost + term
    if xp.traced:
        return recent, lost
    larger = total + recent
    return larger, xp.np.where(xp.np.isfinite(larger), recent - (larger - total), 0)


def merged_repeats(xp: Arrays, grad: Tensor, *keys: Tensor | None) -> Tensor:
    """`grad`, with each run of boxes that are equal in their `keys` added up in its first box.

    Padding repeats one box thousands of times, whose equal terms would swamp a running sum in float32.
    """
    np, count = xp.np, grad.shape[0]
    rows = [x.reshape((count, -1)) for x in keys if x is not None]
    repeats = functools.reduce(np.logical_and, [(x[1:] == x[:-1]).all(1) for x in rows])
    first = np.concatenate([xp.arange(1, grad) == 0, ~repeats])
    run, flat = np.cumsum(first, 0) - 1, grad.reshape((count, -1))
    sums = xp.take(xp.add_rows(np.zeros_like(flat), run, flat), run)
    return np.where(first[:, None], sums, 0).reshape(grad.shape)


class Split(NamedTuple):
    """A matrix product would carry one NaN to every box, so the finite values and the others' places go apart."""

    finite: Tensor
    spoiled: Tensor  # 1 or 0; None for whole numbers


def split(xp: Arrays, x: Tensor, real: str) -> Split:
    if xp.dtype(x) in WHOLE_NUMBERS:
        return Split(xp.cast(x, real), None)
    fine = finite(x)
    return Split(xp.cast(xp.np.where(fine, x, 0), real), xp.cast(~fine, real))
