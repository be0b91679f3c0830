"""Device functions that add up many terms without losing digits."""

import triton
import triton.language as tl

from ..blocks import product

TRIPS = tl.constexpr(16)


@triton.jit
def banked(total: tl.tensor, recent: tl.tensor, trip: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Every few trips, move the `recent` sum into the `total`. What the total cannot hold stays behind.

    One running float32 sum of a million samples would be 3% off. This one loses only the digits of a few samples.
    """
    if trip & (TRIPS - 1) == TRIPS - 1:
        larger = total + recent
        recent = tl.where(tl.abs(larger) < float("inf"), recent - (larger - total), 0.0)
        total = larger
    return total, recent


@triton.jit
def _tf32_part(x: tl.tensor) -> tl.tensor:
    return ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def add_product(values: tl.tensor, weights: tl.tensor, sums: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """sums + values @ weightsᵀ."""
    if values.dtype == tl.float32 and PRECISION == "tf32x3":
        # Written out, because Triton's own tf32x3 takes its operands through shared memory twice, at three times the
        # instructions. Tensor cores truncate as they add, so the terms are summed apart from the running total.
        big_values, big_weights = _tf32_part(values), _tf32_part(weights)
        term = tl.dot(values - big_values, tl.trans(big_weights), input_precision="tf32")
        term = tl.dot(big_values, tl.trans(weights - big_weights), term, input_precision="tf32")
        sums += tl.dot(big_values, tl.trans(big_weights), term, input_precision="tf32")
    else:
        sums = product(values, tl.trans(weights.to(values.dtype)), sums, PRECISION)
    return sums
