"""The plain formulas that we are timed against. `np` is `torch` or `jax.numpy`."""

import functools
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from tricaffe._tune.trial import outputs
from tricaffe._tune.workloads import MARGIN, POWER_SCALE, POWER_SHIFT, SCALE, STEP, Array

INTER_TOP_K, INTER_MARGIN, INTER_FILTER, CURRICULUM = 5, 0.06, 0.3, 0.5
HAS_LINEAR_CROSS_ENTROPY = hasattr(torch.nn, "LinearCrossEntropyOptions")  # not in PyTorch 2.11
# By default, the auto-chunker waits for a batch of 8 times the embeddings' length.
AUTO_CHUNKER = {
    "auto_chunker.enable": True,
    "auto_chunker.amplify_ratio_threshold": 0,
    "auto_chunker.output_size_threshold": 0,
}


def power(np: ModuleType, x: Array, exponent: float) -> Array:
    return (POWER_SHIFT + POWER_SCALE * x) ** exponent


def tile(np: ModuleType, x: Array, tiles: int) -> Array:
    return np.tile(x, (1, tiles, 1))


def bucket_one_hot(np: ModuleType, x: Array, bins: int) -> Array:
    """Equal buckets on [-1, 1]. The second term is zero, and carries the surrogate gradient."""
    if np is torch:
        bucket = ((x.detach().double() + 1) * (bins / 2)).floor().clamp(0, bins - 1).int()
        hot = (bucket[..., None] == torch.arange(bins, device=x.device)).to(x.dtype)
    else:
        bucket = np.clip(np.floor(x.astype("float32") * (bins / 2)) + bins // 2, 0, bins - 1)
        hot = (bucket[..., None] == np.arange(bins)).astype(x.dtype)
    return hot + (2 * hot - 1) * ((x - _constant(np, x)) / bins)[..., None]


def _with_margin(np: ModuleType, cosine: Array) -> Array:
    c = cosine.float() if np is torch else cosine.astype("float32")
    return np.where(c > -math.cos(MARGIN), _turned(np, c, MARGIN), c - MARGIN * math.sin(MARGIN))


def _is_label(np: ModuleType, cosine: Array, labels: Array) -> Array:
    place = {"device": labels.device} if np is torch else {}
    return labels[:, None] == np.arange(cosine.shape[1], **place)


def angular_margin(np: ModuleType, cosine: Array, labels: Array, by_where: bool = False) -> Array:
    """Eager code does best to gather and scatter the labels' entries. A compiler can fuse the form `by_where` whole."""
    if by_where:
        return SCALE * np.where(_is_label(np, cosine, labels), _with_margin(np, cosine).to(cosine.dtype), cosine)
    target = _with_margin(np, _take(np, cosine, labels[:, None]))
    if np is torch:
        return SCALE * _put(np, cosine, labels[:, None], target)
    return SCALE * np.where(_is_label(np, cosine, labels), target.astype(cosine.dtype), cosine)


def _nearest(np: ModuleType, cosine: Array, subs: int) -> Array:
    if subs == 1:
        return cosine
    by_class = cosine.reshape(len(cosine), -1, subs)
    return by_class.max(2).values if np is torch else by_class.max(2)


def _cosines(np: ModuleType, embeddings: Array, weight: Array) -> Array:
    if np is torch:
        return functional.linear(functional.normalize(embeddings), functional.normalize(weight))
    e, w = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (embeddings, weight))
    return e @ w.T.astype(e.dtype)


def _cross_entropy(np: ModuleType, cosine: Array, labels: Array, by_where: bool) -> Array:
    logits = angular_margin(np, cosine, labels, by_where)
    if np is torch:
        return functional.cross_entropy(logits.float(), labels)
    from jax.nn import log_softmax

    return -np.take_along_axis(log_softmax(logits.astype("float32")), labels[:, None], 1).mean()


def margin_cross_entropy(
    np: ModuleType, embeddings: Array, weight: Array, labels: Array, subs: int = 1, by_where: bool = False
) -> Array:
    return _cross_entropy(np, _nearest(np, _cosines(np, embeddings, weight), subs), labels, by_where)


def without_margin(embeddings: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """For Inductor's auto-chunker, which gives up on a margin in any form. That is less work than ours."""
    return functional.cross_entropy(SCALE * _cosines(torch, embeddings, weight).float(), labels)


def _take(np: ModuleType, x: Array, columns: Array) -> Array:
    return x.gather(1, columns) if np is torch else np.take_along_axis(x, columns, 1)


def _put(np: ModuleType, x: Array, columns: Array, values: Array) -> Array:
    if np is torch:
        return x.scatter(1, columns, values.to(x.dtype))
    return np.put_along_axis(x, columns, values, 1, inplace=False)


def _constant(np: ModuleType, x: Array) -> Array:
    if np is torch:
        return x.detach()
    from jax.lax import stop_gradient

    return stop_gradient(x)


def _nearest_others(np: ModuleType, cosine: Array, labels: Array, k: int) -> tuple[Array, Array]:
    others = np.where(_is_label(np, cosine, labels), -math.inf, _constant(np, cosine))
    if np is torch:
        values, classes = others.max(1, keepdim=True) if k == 1 else others.topk(k)
        return values, classes
    from jax.lax import top_k

    return top_k(others, k)


def _turned(np: ModuleType, cosine: Array, angle: float) -> Array:
    return cosine * math.cos(angle) - np.sqrt(np.clip(1 - cosine * cosine, 1e-12, 1)) * math.sin(angle)


def loss_with_option(
    np: ModuleType, embeddings: Array, weight: Array, labels: Array, option: str, by_where: bool = False
) -> Array:
    """The loss under the rule "top-k", "filter" or "curriculum". With "stats", those follow it in a tuple."""
    cosine = _cosines(np, embeddings, weight)
    own, is_label = _take(np, _constant(np, cosine), labels[:, None]), _is_label(np, cosine, labels)
    if option == "stats":
        stats = own, *_nearest_others(np, cosine, labels, 1)
        return _cross_entropy(np, cosine, labels, by_where), *(x[:, 0] for x in stats)
    if option == "top-k":
        nearest, picks = _nearest_others(np, cosine, labels, INTER_TOP_K)
        if by_where:
            changed = np.where(~is_label & (cosine >= nearest[:, -1:]), _turned(np, cosine, -INTER_MARGIN), cosine)
        else:
            changed = _put(np, cosine, picks, _turned(np, _take(np, cosine, picks), -INTER_MARGIN))
    elif option == "filter":
        changed = np.where(~is_label & (cosine > INTER_FILTER), 0, cosine)
    else:
        changed = np.where(~is_label & (cosine > _turned(np, own, MARGIN)), cosine * (CURRICULUM + cosine), cosine)
    return _cross_entropy(np, changed, labels, by_where)


def by_rows(loss: Callable[..., Array], embeddings: Tensor, weight: Tensor, labels: Tensor) -> Array:
    """A mean loss and any statistics after it, a few rows at a time, for sizes whose float32 logits do not fit."""
    from torch.utils.checkpoint import checkpoint

    rows = max(2**26 // len(weight), 1)
    chunks = list(zip(embeddings.split(rows), labels.split(rows), strict=True))
    parts = [outputs(checkpoint(loss, torch, e, weight, y, use_reentrant=False)) for e, y in chunks]
    losses, *stats = zip(*parts, strict=True)
    mean = torch.stack([part * (len(y) / len(labels)) for part, (_, y) in zip(losses, chunks, strict=True)]).sum()
    return (mean, *map(torch.cat, stats)) if stats else mean


def margin_cross_entropy_by_rows(embeddings: Tensor, weight: Tensor, labels: Tensor, subs: int = 1) -> Tensor:
    return by_rows(functools.partial(margin_cross_entropy, subs=subs), embeddings, weight, labels)


def chunked_top_k(embeddings: Tensor, weight: Tensor, k: int, chunk: int = 2**16) -> tuple[Tensor, Tensor]:
    """`matmul` and `topk` on each chunk of classes, in the inputs' type, then `topk` on the chunks' winners."""
    rows, cosines, classes = functional.normalize(embeddings), [], []
    for first in range(0, len(weight), chunk):
        centres = functional.normalize(weight[first : first + chunk])
        best = (rows @ centres.T).topk(min(k, len(centres)), sorted=False)
        cosines.append(best.values)
        classes.append(best.indices + first)
    best = torch.cat(cosines, 1).topk(k)
    return best.values, torch.cat(classes, 1).gather(1, best.indices)


def top_k_by_rows(embeddings: Tensor, weight: Tensor, k: int) -> tuple[Tensor, Tensor]:
    centres = functional.normalize(weight)
    best = [(rows @ centres.T).topk(k) for rows in functional.normalize(embeddings).split(256)]
    return torch.cat([x.values for x in best]), torch.cat([x.indices for x in best])


def linear_cross_entropy(embeddings: Tensor, weight: Tensor, labels: Tensor, chunk: int = 1024) -> Tensor:
    """PyTorch's own fused loss, on the scaled cosines.

    It cannot change the label's logit, so it runs without the margin. That is less work than ours, in its favour.
    Its default chunks save memory at the cost of time (2 rows each at 1,024 x 360,232), so it gets large ones.
    """
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=min(len(labels), chunk), chunking_method=None)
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


def roi_align_3d(x: Tensor, rois: Tensor, bins: int, scale: float, ratio: int) -> Tensor:
    """One `grid_sample` for the whole batch. Each image has equally many boxes, which lie inside it."""
    count = bins * ratio
    steps = (torch.arange(count, device=x.device) + 0.5) / count
    low, high = rois[:, 1:4, None] * scale, rois[:, 4:, None] * scale
    at = (low + steps * (high - low)).unbind(1)
    at_x, at_y, at_z = (place * (2 / (side - 1)) - 1 for place, side in zip(at, x.shape[:1:-1], strict=True))
    grid = torch.stack(torch.broadcast_tensors(at_x[:, None, None], at_y[:, None, :, None], at_z[:, :, None, None]), 4)
    samples = functional.grid_sample(
        x, grid.view(len(x), -1, count, count, 3), padding_mode="border", align_corners=True
    )
    means = functional.avg_pool3d(samples, ratio) if ratio > 1 else samples
    return means.unflatten(2, (-1, bins)).transpose(1, 2).flatten(0, 1)


def locate_keypoints(heatmaps: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    from torchvision.models.detection.roi_heads import heatmaps_to_keypoints

    points, peaks = heatmaps_to_keypoints(heatmaps, boxes)
    return points[..., :2], peaks


def paste_masks(masks: Tensor, boxes: Tensor, image: tuple[int, int], threshold: float | None) -> Tensor:
    """By `grid_sample` over the whole image, a few masks at a time."""
    parts = []
    for some, corners in zip(masks.split(10), boxes[:, :, None].split(10), strict=True):
        x, y = (
            (torch.arange(side, device=masks.device) + 0.5 - corners[:, i]) / (corners[:, i + 2] - corners[:, i]) * 2
            - 1
            for i, side in enumerate(image[::-1])
        )
        grid = torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), 3)
        pasted = torch.nn.functional.grid_sample(some[:, None], grid, align_corners=False)[:, 0]
        parts.append(pasted if threshold is None else pasted >= threshold)
    return torch.cat(parts)


def fused_step(_: Tensor, *inputs: Tensor, kind: str, lazy: bool) -> tuple[Tensor, ...]:
    """PyTorch's fused optimiser: on the dense gradient, or on a copy of the rows that have one."""
    *tables, rows, grad = inputs
    parts = [table[rows] if lazy else table for table in tables]
    x, grads = parts[:1], [grad if lazy else torch.zeros_like(parts[0]).index_copy_(0, rows, grad)]
    options: dict[str, Any] = {"lr": STEP["lr"], "weight_decay": STEP["weight_decay"], "maximize": False, "fused": True}
    if kind == "sgd":
        sgd(x, grads, [parts[1]], momentum=STEP["beta1"], dampening=STEP["dampening"], nesterov=False, **options)
    else:
        options |= {name: STEP[name] for name in ("beta1", "beta2", "eps")}
        step = torch.full((), STEP["step"] - 1, device=grad.device)
        adamw(x, grads, parts[1:2], parts[2:], [], [step], amsgrad=False, **options)
    return tuple(x.index_copy_(0, rows, part) if lazy else x for x, part in zip(tables, parts, strict=True))
