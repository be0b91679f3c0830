"""Stochastic rounding to bfloat16, whose random bits depend only on a step's number and an entry's place."""

import torch
from torch import Tensor

DROPPED_BITS = 16  # of a float32
TABLES = 3  # a parameter and two moments


def _scrambled(x: Tensor) -> Tensor:
    """A hash of the low 32 bits of int64 numbers. No product overflows."""
    x = x & 0xFFFFFFFF
    for _ in range(2):
        x = ((x ^ (x >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
    return x ^ (x >> 16)


def _keys(seeds: Tensor, places: Tensor) -> Tensor:
    """16 bits for each seed and place."""
    return (_scrambled(seeds[:, None] ^ places) >> DROPPED_BITS).int()


class Rounding:
    """One step's rounding of a parameter and of its state, for the rows that this rank holds from `first_row` on.

    An entry's bits are the exclusive or of its row's key and its column's. That costs far less than a hash for each
    entry, and any two entries' bits are still independent.
    """

    def __init__(self, step: Tensor, first_row: int, parameter: Tensor) -> None:
        device, self.first_row = parameter.device, first_row
        step = step.to(device, torch.int64, non_blocking=parameter.is_cuda)
        self.row_seeds, seeds = _scrambled(step * 2 * TABLES + torch.arange(2 * TABLES, device=device)).chunk(2)
        self.columns = _keys(seeds, torch.arange(parameter.shape[1:].numel(), device=device))

    def __call__(self, parts: list[Tensor], rows: Tensor) -> list[Tensor]:
        """Round these rows of each table, which come in float32 and are overwritten."""
        keys, rounded = _keys(self.row_seeds, rows + self.first_row), []
        for number, part in enumerate(parts):
            table = min(number, TABLES - 1)  # with the second moment's bits, its running maximum stays above it
            noise = (keys[table, :, None] ^ self.columns[table]).view(part.shape)
            # A GPU's NaN has every bit set, so a carry would turn it into 0. This one has room.
            bits = part.nan_to_num_(torch.nan, torch.inf, -torch.inf).view(torch.int32)
            rounded.append(bits.add_(noise).bitwise_right_shift_(DROPPED_BITS).short().view(torch.bfloat16))
        return rounded
