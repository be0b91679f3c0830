"""What each op should give, written from the formulas in plain PyTorch. Shares no code with the package."""

import math

import torch
from torch.nn import functional


def power(x, power=1.0, scale=1.0, shift=0.0):
    if power * scale == 0:
        return x.nan_to_num(0, 0, 0) * 0 + torch.tensor(float(shift), dtype=x.dtype) ** power
    base = shift + scale * x
    return base**power * torch.where((base < 0) & (power % 1 != 0), math.nan, 1.0)


def tile(x, tiles, axis=1):
    return torch.cat([x] * tiles, axis)


def bucket_one_hot(x, bins=16, min=-1.0, max=1.0, axis=None, min_axes=0):
    rank, x = (x.ndim + 1, x) if axis is None else (x.ndim, x.reshape(x.shape[:axis]))
    edges = list(bins) if not isinstance(bins, int) else [min + i * (max - min) / bins for i in range(bins + 1)]
    count = len(edges) - 1
    bucket = (x.detach().double()[..., None] >= torch.tensor(edges[1:-1], dtype=torch.float64)).sum(-1)
    hot = functional.one_hot(bucket, count).to(x.dtype)
    finite = x.nan_to_num(0, 0, 0).detach()
    out = hot + (2 * hot - 1) * (_passing(x, finite) - finite)[..., None] / count
    while out.ndim < rank or out.ndim < min_axes:
        out = out[..., None]
    return out


class _Passing(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, value):
        return value.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return grad, None

    @staticmethod
    def jvp(ctx, tangent, _):
        return tangent


_passing = _Passing.apply
"""_passing(x, value) is `value`, with the gradient of x."""


def _turned(c, m):
    """cos(acos c + m); at ±1 the angle's infinite slope is left out."""
    if abs(c) < 1:
        return torch.cos(torch.acos(c) + m)
    return c * torch.cos(m)


def cosin_add_m(cosine, labels, m=0.5):
    out, m = cosine.clone(), torch.as_tensor(m, dtype=cosine.dtype)
    for row, label in enumerate(labels.long().tolist()):
        c = cosine[row, max(label, 0)]
        if label >= 0 and c < 1:
            out[row, label] = _turned(c, m) if c > torch.cos(math.pi - m) else c - m * torch.sin(m)
    return out


def angular_margin(cosine, labels, margin=0.5, cos_margin=0.0, scale=1.0, fallback="linear", straight_through=False):
    out = cosine.clone()
    margins, drops = (torch.as_tensor(v, dtype=cosine.dtype).expand(len(labels)) for v in (margin, cos_margin))
    for row, label in enumerate(labels.long().tolist()):
        if label < 0:
            continue
        raw, m = cosine[row, label], margins[row]
        c = raw.detach().clamp(-1, 1) + (0 if straight_through else raw - raw.detach())
        angle = math.acos(c.item()) + m.item()
        if fallback == "linear" and angle >= math.pi:
            value = c - m * torch.sin(m)
        elif fallback == "continuous" and angle >= math.pi:
            value = c - (1 - torch.cos(m))
        elif fallback == "easy" and c <= 0:
            value = c
        elif fallback == "clip" and not 0 <= angle <= math.pi:
            value = c * 0 + (1 if angle < 0 else -1)
        else:
            value = _turned(c, m)
        out[row, label] = value - drops[row] + (raw - raw.detach() if straight_through else 0)
    return out * scale


def cosines(embeddings, weight, sub_centers):
    def unit(x):
        return functional.normalize(x) * (x.detach() != 0).any(1, keepdim=True)

    cosines = (unit(embeddings) @ unit(weight).T).unflatten(1, (-1, sub_centers))
    return cosines.gather(2, cosines.argmax(2, keepdim=True))[..., 0]


def _ranked(row, skipped=-1):
    """(cosine, class) pairs, nearest first."""
    return sorted(((c, n) for n, c in enumerate(row.tolist()) if n != skipped and c == c), key=lambda x: (-x[0], x[1]))


def cosine_top_k(embeddings, weight, k=1, sub_centers=1, exclude=None):
    skipped = [-1] * len(embeddings) if exclude is None else exclude.tolist()
    pairs = zip(cosines(embeddings, weight, sub_centers), skipped, strict=True)
    rows = [(_ranked(*pair) + [(math.nan, -1)] * k)[:k] for pair in pairs]
    found = torch.tensor(rows, dtype=torch.float64).reshape(-1, k, 2)
    return found[..., 0], found[..., 1].long()


def stats(embeddings, weight, labels, sub_centers=1):
    rows = [
        (row[label].item() if label >= 0 else math.nan, *[*_ranked(row, label), (-math.inf, -1)][0])
        for row, label in zip(cosines(embeddings, weight, sub_centers), labels.tolist(), strict=True)
    ]
    found = torch.tensor(rows, dtype=torch.float64).reshape(-1, 3)
    return found[:, 0], found[:, 1], found[:, 2].long()


def _ruled(cosine, labels, margin, inter_top_k, inter_margin, inter_filter, curriculum):
    out, margins = cosine.clone(), torch.as_tensor(margin, dtype=torch.float64).expand(len(labels)).tolist()
    for row, label in enumerate(labels.tolist()):
        own = cosine[row, label].clamp(-1, 1).item()
        hard = math.cos(math.acos(own) + margins[row]) if margins[row] else own
        for rank, (c, other) in enumerate(_ranked(cosine[row], label)):
            x = cosine[row, other]
            if rank < inter_top_k:
                out[row, other] = _turned(
                    x.detach().clamp(-1, 1) + x - x.detach(), -torch.as_tensor(inter_margin, dtype=x.dtype)
                )
            elif 0 < inter_filter < c:
                out[row, other] = 0
            elif curriculum is not None and c > hard:
                out[row, other] = x * (curriculum + x)
    return out


def loss_of_cosines(
    cosine, labels, margin=0.5, scale=64.0, label_smoothing=0.0, reduction="mean",
    inter_top_k=0, inter_margin=0.06, inter_filter=0.0, curriculum=None, **rest,
):  # fmt: skip
    labels = labels.long().clamp(min=-1)
    if inter_top_k or inter_filter or curriculum is not None:
        cosine = _ruled(cosine, labels, margin, inter_top_k, inter_margin, inter_filter, curriculum)
    logits = angular_margin(cosine, labels, margin, scale=scale, **rest)
    losses = functional.cross_entropy(
        logits, labels, ignore_index=-1, label_smoothing=label_smoothing, reduction="none"
    )
    if reduction != "none":
        losses = losses.sum() / ((labels >= 0).sum().clamp(min=1) if reduction == "mean" else 1)
    return losses


def margin_cross_entropy(
    embeddings, weight, labels, margin=0.5, scale=64.0, sub_centers=1, return_stats=False, **options
):
    loss = loss_of_cosines(cosines(embeddings, weight, sub_centers), labels, margin, scale, **options)
    return (loss, stats(embeddings, weight, labels.long().clamp(min=-1), sub_centers)) if return_stats else loss


def _keys(distance, a):
    d = distance.abs()
    return torch.where(d <= 1, (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d**3 - 5 * d**2 + 8 * d - 4))


def _caffe_axis(low, high, size, bins, scale, pad_ratio, cubic, spots):
    """[bins, spots, size] weights."""
    pad = (high - low + 1) * pad_ratio
    start = max((low - pad) * scale, 0)
    end = min((high + pad) * scale, math.floor(size / scale + 0.5) - 1)
    step = max(end - start + 1, 1) / bins
    weights = torch.zeros(bins, len(spots), size, dtype=torch.float64)
    for p in range(bins):
        for s, spot in enumerate(spots):
            at = min(max(start + (p + spot) * step, 0), size - 1)
            lo = math.floor(at)
            if cubic:
                for pixel in range(lo - 1, lo + 3):
                    weights[p, s, min(max(pixel, 0), size - 1)] += _keys(
                        torch.tensor(at - pixel, dtype=torch.float64), -1
                    )
            else:
                hi = min(lo + 1, size - 1)
                weights[p, s, lo] += hi - at
                weights[p, s, hi] += at - lo
    return weights


def _pair(size):
    return (size, size) if isinstance(size, int) else tuple(size)


def _joined(boxes):
    if isinstance(boxes, list):
        boxes = torch.cat([functional.pad(part, (1, 0), value=image) for image, part in enumerate(boxes)])
    return boxes.double()


def _first_largest(samples):
    return samples.gather(-1, samples.argmax(-1, keepdim=True))[..., 0]


def _stacked(crops, x, bins):
    return torch.stack(crops) if crops else x.new_zeros(0, x.shape[1], *bins) + x.sum() * 0


def caffe_roi_align(
    input, rois, output_size, spatial_scale=1.0, pad_ratio=0.0, interpolation="bilinear", multi_interpolate=False
):
    bins, crops = _pair(output_size), []
    rest = spatial_scale, pad_ratio, interpolation == "bicubic", (0.25, 0.75) if multi_interpolate else (0.5,)
    for image, x1, y1, x2, y2 in rois.tolist():
        rows, columns = (
            _caffe_axis(y1, y2, input.shape[2], bins[0], *rest),
            _caffe_axis(x1, x2, input.shape[3], bins[1], *rest),
        )
        samples = torch.einsum("psh,chw,qtw->cpqst", rows.to(input.dtype), input[int(image)], columns.to(input.dtype))
        crops.append(_first_largest(samples.flatten(3)))
    return _stacked(crops, input, bins)


def _interpolated(image, at_y, at_x, cubic):
    """[C, *positions]: 0 more than a pixel outside, else at the position clamped to the map."""

    def weights(at, size):
        counts = (at >= -1) & (at <= size)
        at = torch.where((at >= 0) & (at <= size - 1), at, at.detach().clamp(0, size - 1))  # an edge has a slope
        pixels = at.detach().floor()[..., None] + torch.tensor([-1, 0, 1, 2] if cubic else [0, 1])
        fraction = at - at.detach().floor()
        taps = _keys(at[..., None] - pixels, -0.75) if cubic else torch.stack([1 - fraction, fraction], -1)
        hot = functional.one_hot(pixels.clamp(0, size - 1).long(), size)
        return ((taps[..., None] * hot).sum(-2) * counts[..., None]).to(image.dtype)

    return torch.einsum("...h,chw,...w->c...", weights(at_y, image.shape[1]), image, weights(at_x, image.shape[2]))


def _grid(start, size, bins, ratio):
    """[bins, samples] positions."""
    samples = ratio if ratio > 0 else max(math.ceil((size / bins).item()), 0)
    step = size / bins
    return (
        start
        + torch.arange(bins)[:, None] * step
        + (torch.arange(samples, dtype=size.dtype) + 0.5) * step / max(samples, 1)
    )


def _reduced(samples, reduction, x):
    if not samples.shape[-1]:
        return samples.sum(-1) + x.sum() * 0
    return samples.mean(-1) if reduction == "mean" else _first_largest(samples)


def roi_align(
    input, boxes, output_size, spatial_scale=1.0, sampling_ratio=-1, aligned=False, interpolation="bilinear",
    pad_ratio=0.0, reduction="mean", box_grad=False,
):  # fmt: skip
    bins, crops = _pair(output_size), []
    for box in _joined(boxes) if box_grad else _joined(boxes).detach():
        pad = (box[3:] - box[1:3]) * pad_ratio
        low, high = ((corner * spatial_scale - 0.5 * aligned) for corner in (box[1:3] - pad, box[3:] + pad))
        size = high - low if aligned else torch.where(high - low < 1, 1, high - low)
        at_y, at_x = _grid(low[1], size[1], bins[0], sampling_ratio), _grid(low[0], size[0], bins[1], sampling_ratio)
        at_y, at_x = torch.broadcast_tensors(at_y[:, None, :, None], at_x[None, :, None, :])
        samples = _interpolated(input[int(box[0])], at_y.flatten(2), at_x.flatten(2), interpolation == "bicubic")
        crops.append(_reduced(samples, reduction, input))
    return _stacked(crops, input, bins)


def multiscale_roi_align(
    features, boxes, output_size, scales, sampling_ratio=2, aligned=False, canonical_scale=224, canonical_level=4,
    levels=None, pool=roi_align, **rest,
):  # fmt: skip
    crops, first, boxes = [], -math.log2(scales[0]), _joined(boxes)
    for row, (_, x1, y1, x2, y2, *angle) in enumerate(boxes.tolist()):
        area = x2 * y2 if angle else (x2 - x1) * (y2 - y1)
        level = canonical_level + math.log2(math.sqrt(area) / canonical_scale) + 1e-6 if area > 0 else -99
        level = int(min(max(math.floor(level) - first, 0), len(scales) - 1) if levels is None else levels[row])
        crop = pool(features[level], boxes[row : row + 1], output_size, scales[level], sampling_ratio, aligned, **rest)
        crops.append(crop[0] * (area >= 0 or levels is not None or len(scales) == 1))
    return _stacked(crops, features[0], _pair(output_size)) + sum(x.sum() * 0 for x in features)


def roi_align_rotated(input, boxes, output_size, spatial_scale=1.0, sampling_ratio=0, aligned=True, clockwise=False):
    bins, crops = _pair(output_size), []
    for box in _joined(boxes).detach():
        centre, size, angle = box[1:3] * spatial_scale - 0.5 * aligned, box[3:5] * spatial_scale, box[5]
        size, angle = size if aligned else size.clamp(min=1), -angle if clockwise else angle
        v = _grid(-size[1] / 2, size[1], bins[0], sampling_ratio)[:, None, :, None]
        u = _grid(-size[0] / 2, size[0], bins[1], sampling_ratio)[None, :, None, :]
        at_y, at_x = centre[1] + v * angle.cos() - u * angle.sin(), centre[0] + u * angle.cos() + v * angle.sin()
        crops.append(
            _reduced(_interpolated(input[int(box[0])], at_y.flatten(2), at_x.flatten(2), False), "mean", input)
        )
    return _stacked(crops, input, bins)


def multiscale_roi_align_rotated(features, boxes, output_size, scales, sampling_ratio=2, aligned=True, **rest):
    return multiscale_roi_align(
        features, boxes, output_size, scales, sampling_ratio, aligned, pool=roi_align_rotated, **rest
    )


class _Linear(torch.autograd.Function):
    """A linear `function` with derivatives of every order. PyTorch 2.11 differentiates `grid_sample` only once."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.zeros = function, torch.zeros_like(x)
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        def transposed(vector):
            return torch.autograd.functional.vjp(ctx.function, ctx.zeros, vector)[1]

        return None, _Transposed.apply(ctx.function, transposed, grad)


class _Transposed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, transposed, grad):
        ctx.function = function
        return transposed(grad)

    @staticmethod
    def backward(ctx, vector):
        return None, None, _Linear.apply(ctx.function, vector)


def _volume_crop(volume, box, bins, scales, ratio, aligned):
    """`box` is x1, y1, z1, x2, y2, z2, and the others are in the order z, y, x."""
    low, high = (corner.flip(0) * torch.tensor(scales, dtype=box.dtype) - 0.5 * aligned for corner in box.split(3))
    size = high - low if aligned else (high - low).clamp(min=1)
    axes = [_grid(*axis, ratio) for axis in zip(low, size, bins, strict=True)]
    if not all(x.numel() for x in axes):
        return volume.new_zeros(len(volume), *bins) + volume.flatten()[:0].sum()
    at, sides = torch.stack(torch.meshgrid(*map(torch.flatten, axes), indexing="ij"), 3), torch.tensor(volume.shape[1:])
    grid = ((2 * at + 1) / sides - 1).flip(3).to(volume.dtype)
    samples = functional.grid_sample(volume[None], grid[None], padding_mode="border", align_corners=False)[0]
    samples = torch.where(((at >= -1) & (at <= sides)).all(3), samples, 0)
    return samples.reshape(len(volume), *axes[0].shape, *axes[1].shape, *axes[2].shape).mean((2, 4, 6))


def roi_align_3d(input, boxes, output_size, spatial_scale=1.0, sampling_ratio=-1, aligned=False):
    bins, scales = ((x,) * 3 if isinstance(x, int | float) else tuple(x) for x in (output_size, spatial_scale))
    rows = _joined(boxes).detach()

    def pool(x):
        return _stacked(
            [_volume_crop(x[int(b[0])], b[1:], bins, scales, sampling_ratio, aligned) for b in rows], x, bins
        )

    return _Linear.apply(pool, input)


def paste_masks(masks, boxes, image_size, threshold=None):
    low, high = boxes[:, :2, None].double(), boxes[:, 2:, None].double()
    sides = torch.where(high > low, high - low, math.nan)
    x, y = ((torch.arange(n) + 0.5 - low[:, i]) / sides[:, i] * 2 - 1 for i, n in enumerate(image_size[::-1]))
    grid = torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), 3).nan_to_num(9).clamp(-9, 9)
    out = functional.grid_sample(masks[:, None].detach().double(), grid, align_corners=False)[:, 0]
    return out if threshold is None else out >= threshold


def locate_keypoints(heatmaps, boxes):
    """Values within float64's rounding of the peak count as tied."""
    points, peaks = torch.zeros(*heatmaps.shape[:2], 2).double(), torch.zeros(heatmaps.shape[:2]).double()
    for k, (maps, box) in enumerate(zip(heatmaps.detach().double(), boxes.detach().double(), strict=True)):
        sides = (box[2:] - box[:2]).clamp(min=1)
        width, height = sides.ceil().long().tolist()
        resized = functional.interpolate(maps[:, None], (height, width), mode="bicubic").flatten(1)
        peaks[k] = resized.amax(1)
        place = (resized >= (peaks[k] - 1e-13 * resized.abs().amax(1))[:, None]).byte().argmax(1)
        points[k] = box[:2] + (torch.stack([place % width, place // width], 1).double() + 0.5) * sides / sides.ceil()
    good = heatmaps.isfinite().flatten(2).all(2)
    return points.where(good[..., None], math.nan), peaks.where(good, math.nan)
