"""Options, checks and output shapes."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from .. import checks
from ..boxes.options import MOST_SIDE
from ..primitive import Array, Extent, Framework, Output, Tensor, accumulator, to_float32


class Options(NamedTuple):
    height: Extent
    width: Extent
    binary: bool  # whether the result is `value >= threshold`
    threshold: float


def _sides(xp: Framework, image_size: Any) -> Any:
    """An array is read on the host."""
    if isinstance(image_size, (np.ndarray, *xp.array_types)):
        with contextlib.suppress(TypeError):  # JAX is tracing it
            return cast(Any, image_size).tolist()
    return image_size


def paste(xp: Framework, masks: Tensor, boxes: Tensor, image_size: Any, threshold: float | None) -> Tensor:
    masks, boxes = checks.array(xp, "masks", masks), checks.array(xp, "boxes", boxes)
    if not isinstance(sides := _sides(xp, image_size), (tuple, list)) or len(sides) != 2:
        raise TypeError(f"image_size must be (height, width), as a tuple, a list or a known array, got {image_size!r}")
    height, width = (checks.size("image_size", side) for side in sides)
    least = 0.0 if threshold is None else checks.real("threshold", threshold)
    options = Options(height, width, threshold is not None, least)
    if options.binary and least < 1e-30 and rounded_threshold(options, xp.dtype(masks)) <= 0:
        raise ValueError(
            f"threshold must be above 0 in the masks' precision, got {threshold}: the background is 0, and would all "
            "be true. For logits, paste their sigmoid with threshold=0.5"
        )
    has_channel = masks.ndim == 4 and masks.shape[1] == 1
    (out,) = xp.call("paste_masks", (xp.stopped(masks[:, 0] if has_channel else masks), xp.stopped(boxes)), options)
    return out[:, None] if has_channel else out


def rounded_threshold(options: Options, dtype: str) -> float:
    """In the type that masks of `dtype` are interpolated in, as a framework's own comparison would have it."""
    return options.threshold if accumulator(dtype) == "float64" else to_float32(options.threshold)


def outputs(options: Options, masks: Array, boxes: Array) -> list[Output]:
    for side in (options.height, options.width):
        checks.extent(masks.holds, "image_size", side, 1, MOST_SIDE)
    checks.dtype("masks", masks)
    checks.shape("masks", masks, "K", "h", "w")
    for name, side in zip(("height", "width"), masks.shape[1:], strict=True):
        checks.extent(masks.holds, f"the {name} of masks", side, 1, MOST_SIDE)
    checks.dtype("boxes", boxes, checks.FLOATS + checks.INTEGERS)
    checks.shape("boxes", boxes, masks.shape[0], 4)
    return [Output((masks.shape[0], options.height, options.width), "bool" if options.binary else masks.dtype)]


def verify(options: Options, arrays: Sequence[Array], boxes: np.ndarray) -> None:
    if not (good := np.isfinite(corners := boxes.astype(float)).all(1)).all():
        raise ValueError(f"boxes must be finite, got {corners[good.argmin()].tolist()} in row {good.argmin()}")
