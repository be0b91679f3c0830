"""The plain formulas that we are timed against. `np` is `torch` or `jax.numpy`."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Array = Any  # of the framework that `np` names, which a type cannot say
MARGIN, SCALE = 0.5, 64.0
POWER_SCALE, POWER_SHIFT = 0.75, 0.25


def power(np: ModuleType, x: Array, exponent: float) -> Array:
    return (POWER_SHIFT + POWER_SCALE * x) ** exponent


def tile(np: ModuleType, x: Array, tiles: int) -> Array:
    return np.tile(x, (1, tiles, 1))


def bucket_one_hot(np: ModuleType, x: Array, bins: int) -> Array:
    """Equal buckets on [-1, 1]. The second term is zero, and carries the surrogate gradient."""
    if np is torch:
        bucket = ((x.detach().double() + 1) * (bins / 2)).floor().clamp(0, bins - 1).int()
        hot, zero = (bucket[..., None] == torch.arange(bins, device=x.device)).to(x.dtype), x - x.detach()
    else:
        from jax.lax import stop_gradient

        bucket = np.clip(np.floor(x.astype("float32") * (bins / 2)) + bins // 2, 0, bins - 1)
        hot, zero = (bucket[..., None] == np.arange(bins)).astype(x.dtype), x - stop_gradient(x)
    return hot + (2 * hot - 1) * (zero / bins)[..., None]


def angular_margin(np: ModuleType, cosine: Array, labels: Array) -> Array:
    c = cosine.gather(1, labels[:, None]).float() if np is torch else np.take_along_axis(cosine, labels[:, None], 1)
    c = c if np is torch else c.astype("float32")
    turned = c * math.cos(MARGIN) - np.sqrt(np.clip(1 - c * c, 1e-12, 1)) * math.sin(MARGIN)
    target = np.where(c > -math.cos(MARGIN), turned, c - MARGIN * math.sin(MARGIN))
    if np is torch:
        return SCALE * cosine.scatter(1, labels[:, None], target.to(cosine.dtype))
    return SCALE * np.where(labels[:, None] == np.arange(cosine.shape[1]), target.astype(cosine.dtype), cosine)


def _nearest(np: ModuleType, cosine: Array, subs: int) -> Array:
    if subs == 1:
        return cosine
    by_class = cosine.reshape(len(cosine), -1, subs)
    return by_class.max(2).values if np is torch else by_class.max(2)


def margin_cross_entropy(np: ModuleType, embeddings: Array, weight: Array, labels: Array, subs: int = 1) -> Array:
    if np is torch:
        cosine = functional.linear(functional.normalize(embeddings), functional.normalize(weight))
        return functional.cross_entropy(angular_margin(np, _nearest(np, cosine, subs), labels).float(), labels)
    from jax.nn import log_softmax

    e, w = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (embeddings, weight))
    logits = angular_margin(np, _nearest(np, e @ w.T.astype(e.dtype), subs), labels).astype("float32")
    return -np.take_along_axis(log_softmax(logits), labels[:, None], 1).mean()


def margin_cross_entropy_by_rows(embeddings: Tensor, weight: Tensor, labels: Tensor, subs: int = 1) -> Tensor:
    """The same loss, a few rows at a time, for sizes whose float32 logits do not fit."""
    from torch.utils.checkpoint import checkpoint

    rows = max(2**26 // len(weight), 1)
    parts = [
        checkpoint(margin_cross_entropy, torch, e, weight, y, subs, use_reentrant=False) * (len(y) / len(labels))
        for e, y in zip(embeddings.split(rows), labels.split(rows), strict=True)
    ]
    return torch.stack(parts).sum()


def linear_cross_entropy(embeddings: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """PyTorch's own fused loss, on the scaled cosines.

    It cannot change the label's logit, so it runs without the margin. That is less work than ours, in its favour.
    Its default chunks save memory at the cost of time (2 rows each at 1,024 x 360,232), so it gets large ones.
    """
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=min(len(labels), 1024), chunking_method=None)
    with torch.autocast(weight.device.type, enabled=False):  # both operands take the embeddings' type, as in ours
        rows, centres = SCALE * functional.normalize(embeddings), functional.normalize(weight).to(embeddings.dtype)
        return functional.linear_cross_entropy(rows, centres, labels, options=options)


def sampled(x: Tensor, image: Tensor, at_y: Tensor, at_x: Tensor) -> Tensor:
    """Bilinear samples [K, C, h, w] at positions [K, h, w] inside the map."""
    height, width = x.shape[2:]
    grid = torch.stack([at_x / (width - 1), at_y / (height - 1)], -1) * 2 - 1
    out = x.new_zeros(x.shape[1], *at_y.shape)
    for n in range(len(x)):
        values = functional.grid_sample(x[n : n + 1], grid.flatten(0, 1)[None].to(x.dtype), align_corners=True)
        out = out + values.view(out.shape) * (image == n)[:, None, None]
    return out.transpose(0, 1)


def caffe_roi_align(x: Tensor, rois: Tensor, bins: int, scale: float) -> Tensor:
    middle = (torch.arange(bins, device=x.device) + 0.5) / bins
    start, end = rois[:, 1:3] * scale, rois[:, 3:] * scale
    at_x, at_y = (start[:, i, None] + middle * (end - start + 1)[:, i, None] for i in (0, 1))
    at_y, at_x = torch.broadcast_tensors(at_y[:, :, None], at_x[:, None, :])
    inside = (at_y < x.shape[2] - 1) & (at_x < x.shape[3] - 1)
    return sampled(x, rois[:, 0], at_y, at_x) * inside[:, None]


def roi_align_rotated(x: Tensor, boxes: Tensor, bins: int, scale: float) -> Tensor:
    """Two samples a side, for boxes well inside the map."""
    steps = (torch.arange(2 * bins, device=x.device) + 0.5) / (2 * bins) - 0.5
    image, centre_x, centre_y, width, height, angle = boxes.T[:, :, None, None]
    u, v = steps * width * scale, steps[:, None] * height * scale
    at_y, at_x = v * angle.cos() - u * angle.sin(), u * angle.cos() + v * angle.sin()
    samples = sampled(x, image.flatten(), at_y + centre_y * scale - 0.5, at_x + centre_x * scale - 0.5)
    return functional.avg_pool2d(samples, 2)


def rotated_pyramid(maps: Sequence[Tensor], boxes: Tensor, bins: int, scales: Sequence[float]) -> Tensor:
    """A loop over the levels, as mmrotate has."""
    level = (2 + ((boxes[:, 3] * boxes[:, 4]).sqrt() / 224).log2() + 1e-6).floor().clamp(0, len(maps) - 1)
    out = maps[0].new_zeros(len(boxes), maps[0].shape[1], bins, bins) + sum(x[:, :, :0].sum() for x in maps)
    for number, (x, scale) in enumerate(zip(maps, scales, strict=True)):
        if (here := level == number).any():
            out[here] = roi_align_rotated(x, boxes[here], bins, scale)
    return out


def torchvision_pyramid(maps: Sequence[Tensor], boxes: Sequence[Tensor], bins: int) -> Tensor:
    from torchvision.ops import MultiScaleRoIAlign

    named = {str(level): x for level, x in enumerate(maps)}
    image_size = 4 * maps[0].shape[2], 4 * maps[0].shape[3]
    return MultiScaleRoIAlign(list(named), bins, 2)(named, list(boxes), [image_size] * len(boxes))
