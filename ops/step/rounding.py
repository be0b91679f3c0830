"""Stochastic rounding to bfloat16, in array functions. The kernels make the same bits."""

from ..primitive import Framework, Tensor
from .spec import DIGITS

MULTIPLIER = 0x45D9F3B
SEEDS = 4  # of the rows and of the columns, for each of two words
DROPPED_BITS = 16  # of a float32


def scrambled(x: Tensor) -> Tensor:
    """A hash of the low 32 bits of int64 numbers. No product overflows."""
    x = x & 0xFFFFFFFF
    for _ in range(2):
        x = ((x ^ (x >> 16)) * MULTIPLIER) & 0xFFFFFFFF
    return x ^ (x >> 16)


def to_digits(xp: Framework, number: Tensor) -> Tensor:
    return (number >> 8 * xp.arange(DIGITS, number)) & 255


def from_digits(xp: Framework, digits: Tensor) -> Tensor:
    return (xp.cast(digits, "int64") << 8 * xp.arange(DIGITS, digits)).sum()


class Rounding:
    """One step's rounding of a parameter and of its state.

    An entry's bits are the exclusive or of its row's key and its column's. That costs far less than a hash for each
    entry, and any two entries' bits are still independent. Each table has its own half of a 32-bit word, but the
    running maximum shares the second moment's, and so stays above it.
    """

    def __init__(self, xp: Framework, number: Tensor, rows: Tensor, depth: int) -> None:
        """`number` is the counter's, and `rows` are all those of this step, numbered as in the whole parameter."""
        self.xp = xp
        seeds = scrambled(scrambled(number ^ scrambled(number >> 32)) + xp.arange(SEEDS, number))
        self.rows, self.columns = self._keys(seeds[::2], rows), self._keys(seeds[1::2], xp.arange(depth, number))

    def _keys(self, seeds: Tensor, places: Tensor) -> list[Tensor]:
        first, second = (scrambled(seed ^ places) for seed in seeds)
        keys = [self.xp.cast(x, "int32") for x in (first >> 16, first & 0xFFFF, second >> 16)]
        return [*keys, keys[-1]]

    def store(self, target: Tensor, wide: Tensor, table: int, own: slice) -> None:
        """Round some of the step's rows of the table with this number. They come in float32, and are overwritten."""
        np = self.xp.np
        # A GPU's NaN has every bit set, so a carry would turn it into 0. This one has room.
        bits = wide.nan_to_num_(np.nan, np.inf, -np.inf).view(np.int32)
        bits += self.rows[table][own, None] ^ self.columns[table]
        bits >>= DROPPED_BITS
        target.view(np.int16).copy_(bits)
