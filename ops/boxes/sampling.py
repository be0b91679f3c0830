"""The constants of sampling, which the kernels, the formula and the CPU's loops share."""

import math
from collections.abc import Sequence

from .options import Options

SPARE_SAMPLES = 6
"""Adaptive samples are about a pixel apart, so a bin has at most this many more on the map than the map has pixels."""


def tap_polynomials(options: Options, order: int) -> tuple[tuple[float, ...], ...]:
    """Each tap's weight, differentiated `order` times: coefficients in the sample's fraction, highest power first."""
    a = -1.0 if options.geometry == "caffe" else -0.75
    keys = [(a, -2 * a, a, 0), (a + 2, -a - 3, 0, 1), (-a - 2, 2 * a + 3, -a, 0), (-a, a, 0, 0)]
    taps: Sequence[Sequence[float]] = keys if options.interpolation == "bicubic" else [(-1, 1), (1, 0)]
    for _ in range(order):
        taps = [[term * (len(tap) - 1 - i) for i, term in enumerate(tap[:-1])] or [0] for tap in taps]
    return tuple([tuple([float(term) for term in tap]) for tap in taps])


def least_areas(options: Options) -> list[float]:
    """The area from which a box belongs to each map: the level formula, solved for the area."""
    return [
        (options.canonical_scale * 2 ** (round(-math.log2(scale)) - options.canonical_level - 1e-6)) ** 2
        for scale in options.scales
    ]


def caffe_limit(size: int, scale: float) -> float:
    """The original's last image coordinate, which it compares with map coordinates."""
    return math.floor(size / scale + 0.5) - 1.0
