"""Which image a box belongs to. An op takes rows that begin with the image's index, and users have other forms too."""

from collections.abc import Callable, Sequence

from .. import checks
from ..primitive import Framework, Tensor, accumulator


def _checked_type(xp: Framework, boxes: Tensor) -> str:
    if (dtype := xp.dtype(boxes)) not in checks.FLOATS and dtype not in checks.INTEGERS:
        raise TypeError(f"boxes must have a real type, got {dtype}")
    return dtype


def joined(xp: Framework, boxes: Sequence[Tensor], images: int, columns: int) -> Tensor:
    """Rows, from a list with one [L, columns] array per image."""
    if not boxes or len(boxes) > images:
        raise ValueError(f"boxes must list from 1 to {images} arrays, one per image, got {len(boxes)}")
    dtypes = set()
    for part in boxes:
        if checks.array(xp, "each item of boxes", part).ndim != 2 or part.shape[1] != columns:
            raise ValueError(f"each array in boxes must have shape [L, {columns}], got {list(part.shape)}")
        dtypes.add(_checked_type(xp, part))
    real = accumulator(*dtypes)  # 16-bit floats cannot hold every batch index
    return xp.with_image_numbers(boxes if dtypes == {real} else [xp.cast(part, real) for part in boxes])


def pool_batch(
    xp: Framework, pool: Callable[[Tensor, Tensor], Tensor], boxes: Tensor, levels: Tensor, images: int, columns: int
) -> Tensor:
    """`pool(rows, levels)` for [images, L, columns] boxes and [images, L] levels. The result begins with those axes."""
    _checked_type(xp, boxes)
    if xp.holds(boxes.shape[0] != images) or xp.holds(boxes.shape[2] != columns):
        raise ValueError(f"batched boxes must have shape [{images}, L, {columns}], got {list(boxes.shape)}")
    if levels is not None and (levels.ndim != 2 or any(xp.holds(levels.shape[i] != boxes.shape[i]) for i in (0, 1))):
        raise ValueError(f"levels must have shape {list(boxes.shape[:2])}, like the boxes, got {list(levels.shape)}")
    # L is left to be inferred where it can be: exported by tracing, a size of 0 would mean "as before" to ONNX.
    rows = xp.with_image_column(xp.cast(boxes, accumulator(xp.dtype(boxes)))).reshape((-1, columns + 1))
    pooled = pool(rows, None if levels is None else levels.reshape((-1,)))
    ambiguous = any(xp.holds(n == 0) for n in (images, *pooled.shape[1:]))
    return pooled.reshape((images, boxes.shape[1] if ambiguous else -1, *pooled.shape[1:]))


def _with_index(xp: Framework, boxes: Tensor, index: Tensor) -> Tensor:
    return xp.np.concatenate([index, boxes[..., 1:]], 2)


def _first_images(xp: Framework, boxes: Tensor, images: int) -> Tensor:
    return xp.cast(xp.arange(boxes.shape[0], boxes)[:, None, None] * images, xp.dtype(boxes))


def on_own_images(xp: Framework, boxes: Tensor, images: int, dtype: str) -> Tensor:
    """Point each of [batch, K] rows at its image among batch · `images`. A bad index stays bad."""
    boxes = xp.cast(boxes, accumulator(xp.dtype(boxes), dtype))
    index = xp.np.trunc(boxes[..., :1])
    moved = index + _first_images(xp, boxes, images)
    return _with_index(xp, boxes, xp.np.where((index >= 0) & (index < images), moved, -1))


def in_groups(xp: Framework, group: int, images: int, boxes: Tensor, *others: Tensor) -> list[Tensor] | None:
    """Give the inputs a leading axis of groups, each of `group` images and their boxes. None if there is only one."""
    if group == 0 or images in (0, group):
        return None
    count = images // group
    boxes, *parts = [
        x if x is None else x.reshape((count, x.shape[0] // count, *x.shape[1:])) for x in (boxes, *others)
    ]
    return [_with_index(xp, boxes, boxes[..., :1] - _first_images(xp, boxes, group)), *parts]
