"""The calls that the tuner times, with the shapes of real models. The benchmark builds its cases on them.

With `tiny`, a workload keeps its name and shrinks to what an interpreter can run.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import tricaffe.torch as tc
from tricaffe.ops.step import spec as step_spec
from tricaffe.torch._framework import XP

Array = Any  # of the framework at hand
MB = 2**20
SHORT = {torch.float32: "float32", torch.bfloat16: "bf16", torch.float16: "fp16"}
MARGIN, SCALE = 0.5, 64.0
POWER_SCALE, POWER_SHIFT = 0.75, 0.25
P2, IMAGE, PYRAMID = (2, 256, 200, 336), (800, 1344), (1 / 4, 1 / 8, 1 / 16, 1 / 32)
FRAME = 1080, 1920
# Large, so that a wrong step shows beside the rounding.
STEP = {"lr": 0.5, "weight_decay": 0.1, "beta1": 0.9, "dampening": 0.0, "beta2": 0.99, "eps": 0.1, "step": 7.0}
TINY_HEAD = 2, 40, 32  # rows, classes and depth


@dataclass(frozen=True)
class Workload:
    op: str
    label: str
    dtype: torch.dtype
    make: Callable[[str], list[Tensor]]  # inputs on a device; any that require a gradient come first
    ours: Callable[..., Array]  # (tricaffe.torch or tricaffe.jax, *inputs)
    peers: dict[str, Callable[..., Array]] = field(default_factory=dict)  # (*inputs)
    modes: Sequence[Callable[..., Array]] = ()  # as `ours`, with other options that take the same entries of the table
    autocast: bool = False
    written: int = 0  # how many of the first inputs a call changes in place

    @property
    def name(self) -> str:
        return f"{self.op} {self.label} {SHORT[self.dtype]}"


def uniform(shape: tuple[int, ...], dtype: torch.dtype, device: str, low: float = -1.0, high: float = 1.0) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device).uniform_(low, high).requires_grad_()


def streaming(tiny: bool, moved: int, dtype: torch.dtype, powers: Sequence[float]) -> list[Workload]:
    """Each power, then Tile, OneHot and the margin, sized so that forward reads and writes `moved` bytes."""
    count = 1024 if tiny else moved // dtype.itemsize
    size = f"{moved // MB}MB" if moved >= MB else f"{moved // 1024}kB"
    classes = 201 if tiny else 85_742 if moved >= 16 * MB else 1_001
    rows = max(count // 2 // classes, 1)
    return [
        *(
            Workload(
                "power",
                f"{exponent:g} {size}",
                dtype,
                lambda device: [uniform((count // 2,), dtype, device, 0.1, 2.0)],
                lambda api, x, p=exponent: api.power(x, p, POWER_SCALE, POWER_SHIFT),
            )
            for exponent in powers
        ),
        Workload(
            "tile",
            f"x3 {size}",
            dtype,
            lambda device: [uniform((4, count // 1024, 64), dtype, device)],
            lambda api, x: api.tile(x, 3),
        ),
        Workload(
            "bucket_one_hot",
            f"16 {size}",
            dtype,
            lambda device: [uniform((count // 17,), dtype, device)],
            lambda api, x: api.bucket_one_hot(x, 16),
        ),
        Workload(
            "angular_margin",
            size,
            dtype,
            lambda device: [uniform((rows, classes), dtype, device, -0.9, 0.9), _labels(rows, classes, device)],
            lambda api, x, labels: api.angular_margin(x, labels, MARGIN, scale=SCALE),
        ),
    ]


def _halved(x: Tensor) -> Tensor:
    """float16 shares its entries with bfloat16."""
    return x.half() if x.dtype == torch.bfloat16 else x


def _labels(rows: int, classes: int, device: str) -> Tensor:
    return torch.randint(classes, (rows,)).to(device)


def clustered_boxes(count: int, image: tuple[int, int], sides: tuple[float, float], objects: int = 8) -> Tensor:
    """[count, 5] in two images, jittered around a few objects in each, as a proposal network's are in training."""
    generator = torch.Generator().manual_seed(count)
    limit = torch.tensor(image[::-1], dtype=torch.float32)
    index = torch.arange(count) * 2 // count
    which = index * objects + torch.randint(objects, (count,), generator=generator)
    object_sides = sides[0] * (sides[1] / sides[0]) ** torch.rand(2 * objects, 1, generator=generator)
    size = (
        (object_sides[which] * (0.25 * torch.randn(count, 2, generator=generator)).exp()).clamp(*sides).minimum(limit)
    )
    centre = (0.1 + 0.8 * torch.rand(2 * objects, 2, generator=generator))[which] * limit
    corner = centre + size * (0.25 * torch.randn(count, 2, generator=generator) - 0.5)
    corner = corner.clamp(min=0).minimum(limit - size)
    return torch.cat([index[:, None], corner, corner + size], 1)


def feature_map(shape: tuple[int, ...], dtype: torch.dtype, nhwc: bool, device: str) -> Tensor:
    layout = torch.channels_last if nhwc else torch.contiguous_format
    return torch.empty(shape, dtype=dtype, device=device, memory_format=layout).normal_().requires_grad_()


def layout_keyword(api: ModuleType, nhwc: bool) -> dict[str, str]:
    return {} if api is tc else {"layout": "NHWC" if nhwc else "NCHW"}


def turned(rois: Tensor) -> Tensor:
    centre, sides = (rois[:, 1:3] + rois[:, 3:]) / 2, (rois[:, 3:] - rois[:, 1:3]) * 0.9
    return torch.cat([rois[:, :1], centre, sides, torch.linspace(-3, 3, len(rois), device=rois.device)[:, None]], 1)


def single_map(
    tiny: bool,
    name: str,
    shape: tuple[int, int, int, int],
    boxes: int,
    dtype: torch.dtype,
    nhwc: bool,
    bins: int = 7,
    ratio: int = 2,
    stride: int = 4,
    sides: tuple[float, float] = (56, 112),
    objects: int = 8,
) -> Workload:
    label = f"{name} {boxes}x{bins}x{bins} {'NHWC' if nhwc else 'NCHW'}"
    if tiny:
        shape, boxes, bins, sides = (2, 16, 8, 16), 2, 2, (8, 24)

    def make(device: str) -> list[Tensor]:
        rois = clustered_boxes(boxes, (shape[2] * stride, shape[3] * stride), sides, objects)
        if shape[0] != 2:
            rois[:, 0] = torch.arange(boxes) % shape[0]
        return [feature_map(shape, dtype, nhwc, device), rois.to(device)]

    def torchvision(x: Tensor, rois: Tensor) -> Tensor:
        from torchvision.ops import roi_align

        return roi_align(x, rois, bins, 1 / stride, ratio)

    return Workload(
        "roi_align",
        label,
        dtype,
        make,
        lambda api, x, rois: api.roi_align(x, rois, bins, 1 / stride, ratio, **layout_keyword(api, nhwc)),
        peers={"torchvision": torchvision},
        modes=(
            lambda api, x, rois: api.roi_align(x, rois, bins, 1 / stride, ratio, interpolation="bicubic"),
            lambda api, x, rois: api.roi_align_rotated(x, turned(rois), bins, 1 / stride, 2),
            lambda api, x, rois: api.roi_align(_halved(x), rois, bins, 1 / stride),
        ),
        autocast=dtype != torch.float32,
    )


def adaptive_map(tiny: bool) -> Workload:
    return single_map(tiny, "C4", (2, 1024, 50, 84), 1024, torch.float32, False, 14, 0, 16, (24, 640))


def pyramid(
    tiny: bool,
    channels: int,
    image: tuple[int, int],
    boxes: int,
    bins: int,
    dtype: torch.dtype,
    nhwc: bool,
    spread: bool = False,
) -> Workload:
    """With `spread`, the boxes lie all over the images."""
    label = f"FPN{'-spread' * spread} {boxes}x{bins}x{bins} {'NHWC' if nhwc else 'NCHW'}"
    if tiny:
        channels, image, boxes, bins = 16, (32, 32), 2, 2

    def make(device: str) -> list[Tensor]:
        shapes = [(2, channels, int(image[0] * scale), int(image[1] * scale)) for scale in PYRAMID]
        rois = clustered_boxes(boxes, image, (24, 640), 512 if spread else 8)
        return [*(feature_map(x, dtype, nhwc, device) for x in shapes), *rois[:, 1:].contiguous().to(device).chunk(2)]

    @functools.cache
    def pooler() -> torch.nn.Module:
        """As in a model, it is built once, and reads its scales in the first call alone."""
        from torchvision.ops import MultiScaleRoIAlign

        return MultiScaleRoIAlign(list("0123"), bins, 2)

    return Workload(
        "multiscale_roi_align",
        label,
        dtype,
        make,
        lambda api, *x: api.multiscale_roi_align(x[:4], x[4:], bins, PYRAMID, **layout_keyword(api, nhwc)),
        peers={"torchvision": lambda *x: pooler()(dict(zip("0123", x[:4], strict=True)), list(x[4:]), [image] * 2)},
        autocast=dtype != torch.float32,
    )


def volume(tiny: bool, ratio: int = 2) -> Workload:
    shape, boxes, bins, sides = ((2, 16, 4, 8, 8), 2, 2, (8, 12)) if tiny else ((2, 64, 32, 64, 64), 256, 7, (24, 96))

    def make(device: str) -> list[Tensor]:
        depth, height, width = (4 * side for side in shape[2:])
        across, deep = (clustered_boxes(boxes, (side, width), sides) for side in (height, depth))
        rois = torch.cat([across[:, :3], deep[:, 2:3], across[:, 3:], deep[:, 4:]], 1)
        return [uniform(shape, torch.float32, device), rois.to(device)]

    return Workload(
        "roi_align_3d",
        f"volume 256x7x7x7 ratio{ratio}",
        torch.float32,
        make,
        lambda api, *x: api.roi_align_3d(*x, bins, 0.25, ratio, **({} if api is tc else {"layout": "NCDHW"})),
        modes=(lambda api, *x: api.roi_align_3d(*x, bins, 0.25),),
    )


def loss(
    tiny: bool, rows: int, classes: int, dtype: torch.dtype, depth: int = 512, autocast: bool = False, subs: int = 1
) -> Workload:
    label = f"{rows}x{classes}" + (f"x{subs}" if subs > 1 else "") + (" float32-weight" if autocast else "")
    if tiny:
        rows, classes, depth = TINY_HEAD

    def make(device: str) -> list[Tensor]:
        weight = uniform((classes * subs, depth), torch.float32 if autocast else dtype, device, -0.02, 0.02)
        return [uniform((rows, depth), dtype, device), weight, _labels(rows, classes, device)]

    return Workload(
        "margin_cross_entropy",
        label,
        dtype,
        make,
        lambda api, *x: api.margin_cross_entropy(*x, MARGIN, scale=SCALE, sub_centers=subs),
        modes=(
            lambda api, e, w, labels: api.margin_cross_entropy(e, w, labels // 2, sub_centers=2, label_smoothing=0.1),
            lambda api, *x: api.margin_cross_entropy(*x, inter_top_k=5, return_stats=True)[0],
            lambda api, *x: api.margin_cross_entropy(*x, curriculum=0.5),
            lambda api, e, w, labels: api.margin_cross_entropy(_halved(e), _halved(w), labels),
        ),
        autocast=autocast,
    )


def planted(rows: int, classes: int, depth: int, cosines: list[float], dtype: torch.dtype, device: str) -> list[Tensor]:
    """Random embeddings and centres, but each row has classes of its own at `cosines`, which come third.

    In 512 dimensions chance gives no cosine near 0.3. So with `cosines` above that and well apart, no choice that
    matters hangs on rounding, and the check can be as strict as any other.
    """
    embeddings, weight = (uniform((n, depth), dtype, device, -x, x).detach() for n, x in ((rows, 1.0), (classes, 0.02)))
    near = torch.randperm(classes)[: rows * len(cosines)].view(rows, -1).to(device)
    along, centres = torch.nn.functional.normalize(embeddings.float())[:, None], weight[near].float()
    across = centres - (centres * along).sum(2, keepdim=True) * along
    cosine = torch.tensor(cosines, device=device)[:, None]
    weight[near] = (across * (1 - cosine**2).sqrt() + along * across.norm(dim=2, keepdim=True) * cosine).to(dtype)
    return [embeddings, weight, near]


def top_k(tiny: bool, rows: int, classes: int, dtype: torch.dtype, k: int = 10) -> Workload:
    sizes = (*TINY_HEAD[:2], 64) if tiny else (rows, classes, 512)
    return Workload(
        "cosine_top_k",
        f"{rows}x{classes} k{k}",
        dtype,
        lambda device: planted(*sizes, [0.32 + 0.02 * n for n in range(k)], dtype, device)[:2],
        lambda api, *x: api.cosine_top_k(*x, k),
        modes=(lambda api, *x: api.cosine_top_k(*x, min(128, sizes[1] // 2), sub_centers=2),),
    )


def detections(count: int, image: tuple[int, int]) -> Tensor:
    """[count, 4] all over an image. Their sides are from 3% to 60% of its height, evenly in the logarithm."""
    return clustered_boxes(count, image, (0.03 * image[0], 0.6 * image[0]), count)[:, 1:].contiguous()


def pasting(tiny: bool, threshold: float | None) -> Workload:
    count, cells, image = (2, 4, (24, 32)) if tiny else (100, 28, FRAME)
    return Workload(
        "paste_masks",
        f"100x1080x1920{'' if threshold is None else ' threshold'}",
        torch.float32,
        lambda device: [torch.rand(count, cells, cells, device=device), detections(count, image).to(device)],
        lambda api, *x: api.paste_masks(*x, image, threshold=threshold),
        modes=(lambda api, masks, boxes: api.paste_masks(masks.half(), boxes, (21, 33), threshold=threshold),),
    )


def locating(tiny: bool, noise: bool = False) -> Workload:
    """Each heatmap is a bump on a rough floor, as a trained head's logits are. In `noise`, little can be skipped."""
    count, points, cells, image = (2, 2, 6, (24, 32)) if tiny else (100, 17, 56, FRAME)

    def make(device: str) -> list[Tensor]:
        y, x = (torch.arange(cells) - torch.rand(2, count, points, 1) * cells).square()
        rough = torch.randn(count, points, cells, cells)
        heatmaps = rough if noise else 15 / (1 + (y[..., None] + x[:, :, None]) / 18) - 8 + 0.2 * rough
        return [heatmaps.to(device), detections(count, image).to(device)]

    label = f"100x17x56x56{' noise' * noise}"
    return Workload("locate_keypoints", label, torch.float32, make, lambda api, *x: api.locate_keypoints(*x))


def stepping(tiny: bool, kind: step_spec.Kind, lazy: bool, dtype: torch.dtype, classes: int = 360_232) -> Workload:
    """A tenth of the rows have a gradient. The inputs are the counter, the tables, those rows and their gradient."""
    (count, depth), tables = TINY_HEAD[1:] if tiny else (classes, 512), 2 if kind == "sgd" else 3
    numbers = {name: torch.tensor(value, dtype=torch.float64, device="cpu") for name, value in STEP.items()}

    def make(device: str) -> list[Tensor]:
        rows = torch.randperm(count)[: count // 10].sort().values.to(device)
        *floats, grad = (uniform((n, depth), dtype, device, 0.1).detach() for n in (*[count] * tables, len(rows)))
        return [torch.zeros(step_spec.DIGITS, dtype=dtype, device=device), *floats, rows, grad]

    def ours(_: ModuleType, *inputs: Tensor) -> tuple[Tensor, ...]:
        names = "counter", *step_spec.WRITTEN[:tables], "rows", "grad"
        given = numbers | dict(zip(names, inputs, strict=True))
        XP.call("optimizer_step", [*map(given.get, step_spec.Inputs._fields)], step_spec.Options(kind, lazy))
        return inputs[1:-2]

    label = f"{kind} {'lazy' if lazy else 'exact'} {classes}"
    return Workload("optimizer_step", label, dtype, make, ours, written=1 + tables)


@functools.cache
def by_name(tiny: bool) -> dict[str, Workload]:
    f32, bf16 = torch.float32, torch.bfloat16
    kinds = [(dtype, nhwc) for dtype in (f32, bf16) for nhwc in (False, True)]
    found = [
        *(single_map(tiny, "P2", P2, 1024, *kind) for kind in kinds),
        *(single_map(tiny, "P2", P2, boxes, f32, False) for boxes in (128, 256, 4096)),
        *(pyramid(tiny, 256, IMAGE, 1024, 7, *kind) for kind in ((f32, False), (bf16, True))),
        adaptive_map(tiny),
        volume(tiny),
        *(pasting(tiny, threshold) for threshold in (None, 0.5)),
        locating(tiny),
        *(loss(tiny, rows, 360_232, bf16, autocast=autocast) for autocast in (False, True) for rows in (128, 1024)),
        loss(tiny, 1024, 85_742, f32),
        top_k(tiny, 1024, 360_232, bf16),
        *(stepping(tiny, "sgd", lazy, dtype, 200_000) for lazy in (True, False) for dtype in (f32, bf16)),
        *(x for dtype in (f32, bf16) for x in streaming(tiny, 256 * MB, dtype, (2, 0.37))),
    ]
    return {x.name: x for x in found}
