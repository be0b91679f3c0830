"""Read the scales of a pyramid's maps from their sizes, to the nearest power of two.

Padding makes a map look finer than it is, so the coarsest reading counts. Unpadded convolutions make a short side look
coarser, so that yields to a long one. Sizes are only ever compared: torch.compile then guards on ranges of them.
"""

from collections.abc import Mapping, Sequence

LONG = 8  # cells
Sides = Sequence[int]
Reading = tuple[int, bool]
"""The level, which is −log2(scale), and whether a long side gave it."""


def read(maps: Mapping[str, Sides], image: Sides, kept: Mapping[str, Reading]) -> dict[str, Reading]:
    """Each map's reading, after the `kept` ones and this call's sizes.

    All maps have the same padding, so only the first is measured against the image, and the others against the first.
    """
    (first, canvas), *others = maps.items()
    found = {first: _settled(image, canvas, kept.get(first))}
    level, earlier = found[first][0], kept.get(first, found[first])[0]
    for name, sides in others:
        steps, firm = _settled(canvas, sides, (kept[name][0] - earlier, kept[name][1]) if name in kept else None)
        found[name] = level + steps, firm
    return found


def scales(readings: Mapping[str, Reading]) -> dict[str, float]:
    return {name: 2.0**-level for name, (level, _) in readings.items()}


def is_doubtful(image: Sides, sides: Sides, level: int) -> bool:
    """Whether the image would overhang the map by 15% at this level, or fill under 80% of it both ways."""
    pairs = [_stretched(*pair, level, 2) for pair in _long(image, sides) or zip(image, sides, strict=True)]
    return any(100 * a > 115 * b for a, b in pairs) or all(100 * a < 80 * b for a, b in pairs)


def fits_turned(image: Sides, sides: Sides, level: int) -> bool:
    """Whether the image, with its sides exchanged, fits the map well at a finer level."""
    if len(_long(image, sides)) < 2:
        return False
    finer = _settled(image[::-1], sides, None)[0]
    return finer < level and not is_doubtful(image[::-1], sides, finer)


def odd_stride(image: Sides, maps: Sequence[Sides]) -> int:
    """A whole stride that both sides of some map give, and that is no power of two; or 0.

    Padding gives a coarse map such a stride by chance, so only the first map counts where padding explains the sizes.
    """
    for number, (height, width) in enumerate(maps):
        if image[0] % height == 0 and image[0] * width == image[1] * height:
            stride = int(image[0] // height)
            padding = 2 ** stride.bit_length() - stride  # per cell, at the next power of two
            if stride & (stride - 1) and (number == 0 or padding * max(height, width) >= 2 * (stride + padding)):
                return stride
    return 0


def _long(lengths: Sides, sides: Sides) -> list[tuple[int, int]]:
    return [(length, side) for length, side in zip(lengths, sides, strict=True) if side >= LONG]


def _settled(lengths: Sides, sides: Sides, kept: Reading | None) -> Reading:
    """The level of a map with these `sides`, which stand for `lengths`."""
    pairs = list(zip(lengths, sides, strict=True))
    long = [] if kept and kept[1] else _long(lengths, sides)
    if long or not kept:
        return max([_level(*pair) for pair in long or pairs]), len(long) > 0
    level, firm = kept
    for length, side in pairs:  # any finer reading passes the same guard, and so compiles nothing new
        while _is_coarser(length, side, level) and (not firm or side >= LONG):
            level += 1
    return level, firm


def _level(length: int, side: int) -> int:
    """round(log2(length / side))."""
    level = 0
    while not _is_coarser(length, side, level - 1):
        level -= 1
    while _is_coarser(length, side, level):
        level += 1
    return level


def _is_coarser(length: int, side: int, level: int) -> bool:
    a, b = _stretched(length * length, side * side, level, 4)
    return a >= 2 * b


def _stretched(a: int, b: int, level: int, base: int) -> tuple[int, int]:
    """Whole numbers in the ratio a : b · base^level."""
    return a * base ** max(-level, 0), b * base ** max(level, 0)
