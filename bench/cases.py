"""What is measured: named shapes, each with our op, its peers and a reference.

A rehearsal keeps the names, and shrinks the shapes behind them.
"""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, get_args

import torch
from torch import Tensor

from tricaffe._tune import workloads
from tricaffe._tune.workloads import (
    IMAGE,
    MB,
    P2,
    PYRAMID,
    Array,
    Workload,
    clustered_boxes,
    feature_map,
    layout_keyword,
    turned,
)
from tricaffe.ops.step.spec import Kind

from . import formulas
from .gpu import REHEARSAL, sized

SUITES = ("first", "headline", "sweep", "cpu", "quick")
STREAMING = ("power", "tile", "bucket_one_hot", "angular_margin")
FIRST = (
    r"roi_align(?!.*(256x14x14|determ))|entropy \d+x360232 bf16|^cosine|^paste|^locate|"
    r"^(power 2|tile|bucket|angular|optimizer_step sgd).*bf16"
)
IN_JAX = {  # each JAX row compiles its own kernels, which would take most of a short run
    "first": r"^roi_align P2 1024x7x7 NHWC bf16|^power 2",
    "headline": r"^(power 2|tile|bucket|angular).*bf16|^roi_align P2 1024x7x7 N... (float32|bf16)| 128x360232 bf16",
}
REHEARSED_ANYWAY = r"x85742|x2059906 bf16|4096x|128x360232 float32-weight|256x14x14"  # as another case, once tiny
LOSS_OPTIONS: dict[str, dict[str, float]] = {
    "stats": {"return_stats": True},
    "top-k": {"inter_top_k": formulas.INTER_TOP_K, "inter_margin": formulas.INTER_MARGIN},
    "filter": {"inter_filter": formulas.INTER_FILTER},
    "curriculum": {"curriculum": formulas.CURRICULUM},
}


@dataclass(frozen=True)
class Case(Workload):
    formula: Callable[..., Array] | None = None  # (torch or jax.numpy, *inputs): timed eager, compiled and under jit
    fused: Callable[..., Array] | None = None  # (torch, *inputs): another form of the formula, only timed compiled
    chunked: Callable[..., Array] | None = None  # (*inputs): the form that Inductor's auto-chunker takes
    reference: Callable[..., Array] | None = None  # on float32 inputs; by default the first peer or the formula
    passes: tuple[str, ...] = ("forward", "backward")
    backward_reads_input: bool = False
    product_flops: int = 0  # of one matrix product, where those bound the op
    deterministic: bool = False
    in_jax: bool = True
    small: bool = False  # there to find the size from which we beat eager PyTorch, so it has no compiled peer


def _case(workload: Workload, **fields: Any) -> Case:
    return Case(**vars(workload) | fields)


def _streaming(moved: int, dtype: torch.dtype, powers: tuple[float, ...]) -> Iterator[Case]:
    *raised, tile, one_hot, margin = workloads.streaming(REHEARSAL, moved, dtype, powers)
    for power, p in zip(raised, powers, strict=True):
        yield _case(power, formula=functools.partial(formulas.power, exponent=p), backward_reads_input=p != 1)
    yield _case(tile, formula=functools.partial(formulas.tile, tiles=3))
    yield _case(one_hot, formula=functools.partial(formulas.bucket_one_hot, bins=16), backward_reads_input=True)
    yield _case(
        margin, formula=formulas.angular_margin, fused=functools.partial(formulas.angular_margin, by_where=True)
    )


def _ladder(*sizes: int) -> list[Case]:
    return [
        replace(case, small=True, in_jax=False) for moved in sizes for case in _streaming(moved, torch.float32, (2,))
    ]


def _pooling(workload: Workload, **fields: Any) -> Case:
    return _case(workload, passes=("forward", "both"), **fields)


def _single_map(*arguments: Any, **options: Any) -> Case:
    return _pooling(workloads.single_map(REHEARSAL, *arguments, **options))


def _pyramid(*arguments: Any, **options: Any) -> Case:
    return _pooling(workloads.pyramid(REHEARSAL, *arguments, **options))


def _rotated_pyramid(channels: int, image: tuple[int, int], boxes: int, dtype: torch.dtype, nhwc: bool) -> Case:
    def make(device: str) -> list[Tensor]:
        maps = [feature_map((2, channels, int(image[0] * s), int(image[1] * s)), dtype, nhwc, device) for s in PYRAMID]
        rim = min(image) // 4  # the peer needs every sample inside the map
        rois = clustered_boxes(boxes, (image[0] - 2 * rim, image[1] - 2 * rim), (24, 2 * rim))
        rois[:, 1:] += rim
        return [*maps, turned(rois).to(device)]

    return Case(
        "multiscale_roi_align_rotated",
        f"FPN {boxes}x7x7 {'NHWC' if nhwc else 'NCHW'}",
        dtype,
        make,
        lambda api, *x: api.multiscale_roi_align_rotated(x[:4], x[4], 7, PYRAMID, **layout_keyword(api, nhwc)),
        peers={"grid_sample": lambda *x: formulas.rotated_pyramid(x[:4], x[4], 7, PYRAMID)},
        passes=("forward", "both"),
    )


def _volume(ratio: int = 2, tiny: bool = REHEARSAL) -> Case:
    peer = functools.partial(formulas.roi_align_3d, bins=2 if tiny else 7, scale=0.25, ratio=ratio)
    return _pooling(workloads.volume(tiny, ratio), peers={"grid_sample": peer})


def _pasting(threshold: float | None, tiny: bool = REHEARSAL) -> Case:
    """The peer `fill` only writes zeros to a result of that size, which no paste can beat."""
    image, dtype = (24, 32) if tiny else workloads.FRAME, torch.float32 if threshold is None else torch.bool
    peers: dict[str, Callable[..., Array]] = {
        "grid_sample": functools.partial(formulas.paste_masks, image=image, threshold=threshold),
        "fill": lambda masks, _: masks.new_zeros((len(masks), *image), dtype=dtype),
    }
    return _case(workloads.pasting(tiny, threshold), peers=peers, passes=("forward",))


def _locating(noise: bool = False, tiny: bool = REHEARSAL) -> Case:
    return _case(workloads.locating(tiny, noise), peers={"torchvision": formulas.locate_keypoints}, passes=("forward",))


def _small_calls() -> list[Case]:
    """Those that cannot pay for any set-up."""
    pooling = functools.partial(_single_map, dtype=torch.float32, nhwc=False)
    cases = [
        pooling("masks", (16, 1, 800, 1333), 128, bins=28, ratio=0, stride=1, sides=(32, 400)),
        pooling("RGB", (2, 3, 800, 1333), 16, bins=112, stride=1, sides=(64, 400)),
        pooling("RGB-adaptive", (1, 3, 800, 1333), 100, bins=14, ratio=0, stride=1, sides=(500, 700)),
        pooling("few", (2, 256, 100, 168), 5),
        pooling("one", (2, 96, 180, 300), 1),
    ]
    return [replace(case, in_jax=False) for case in cases]


def _other_geometries(name: str, shape: tuple[int, int, int, int], boxes: int, nhwc: bool) -> Iterator[Case]:
    def make(device: str, rotated: bool) -> list[Tensor]:
        rois = clustered_boxes(boxes, (4 * shape[2] - 64, 4 * shape[3] - 64), (56, 112))
        rois[:, 1:] += 32
        return [feature_map(shape, torch.float32, nhwc, device), (turned(rois) if rotated else rois).to(device)]

    for op in ("caffe_roi_align", "roi_align_rotated"):
        ratio = (2,) if op == "roi_align_rotated" else ()
        yield Case(
            op,
            f"{name} {boxes}x7x7 {'NHWC' if nhwc else 'NCHW'}",
            torch.float32,
            functools.partial(make, rotated=bool(ratio)),
            lambda api, x, rois, op=op, ratio=ratio: getattr(api, op)(
                x, rois, 7, 0.25, *ratio, **layout_keyword(api, nhwc)
            ),
            peers={"grid_sample": functools.partial(getattr(formulas, op), bins=7, scale=0.25)},
            passes=("forward", "both"),
        )


def _loss(rows: int, classes: int, dtype: torch.dtype, depth: int = 512, autocast: bool = False, subs: int = 1) -> Case:
    has_fused_peer = subs == 1 and formulas.HAS_LINEAR_CROSS_ENTROPY
    return _case(
        workloads.loss(REHEARSAL, rows, classes, dtype, depth, autocast, subs),
        formula=functools.partial(formulas.margin_cross_entropy, subs=subs),
        peers={"linear_cross_entropy": formulas.linear_cross_entropy} if has_fused_peer else {},
        fused=functools.partial(formulas.margin_cross_entropy, subs=subs, by_where=True),
        chunked=formulas.without_margin if subs == 1 else None,
        reference=functools.partial(formulas.margin_cross_entropy_by_rows, subs=subs),
        passes=("both",),
        product_flops=2 * rows * classes * subs * depth,
    )


def _loss_options(rows: int, classes: int, dtype: torch.dtype) -> Iterator[Case]:
    size = f"{rows}x{classes}"
    rows, classes = sized((rows, classes), workloads.TINY_HEAD[:2])

    def make(device: str) -> list[Tensor]:
        label = 0.5  # classes near the curriculum's bound, 0.02, have no share of the softmax beside the hard ones
        hard = [formulas.INTER_FILTER + 0.02 * (n + 1) for n in range(formulas.INTER_TOP_K)]
        embeddings, weight, near = workloads.planted(rows, classes, sized(512, 64), [label, *hard], dtype, device)
        return [embeddings.requires_grad_(), weight.requires_grad_(), near[:, 0].contiguous()]

    def ours(api: ModuleType, *inputs: Array, option: str) -> Array:
        result = api.margin_cross_entropy(*inputs, formulas.MARGIN, scale=formulas.SCALE, **LOSS_OPTIONS[option])
        return (result[0], *result[1]) if option == "stats" else result

    for option in LOSS_OPTIONS:
        formula = functools.partial(formulas.loss_with_option, option=option)
        yield Case(
            "margin_cross_entropy",
            f"{size} {option}",
            dtype,
            make,
            functools.partial(ours, option=option),
            formula=formula,
            fused=functools.partial(formula, by_where=True),
            reference=functools.partial(formulas.by_rows, formula),
            passes=("both",),
            product_flops=2 * rows * classes * 512,
        )


def _top_k(rows: int, classes: int, dtype: torch.dtype, k: int = 10) -> Case:
    return _case(
        workloads.top_k(REHEARSAL, rows, classes, dtype, k),
        peers={"chunked": functools.partial(formulas.chunked_top_k, k=k)},
        passes=("forward",),
        product_flops=2 * rows * classes * 512,
    )


def _search(rows: int, classes: int, k: int, depth: int = 192) -> Case:
    """As speaker scoring has it. Random cosines nearly tie, so only they are checked, and not their classes."""
    return Case(
        "cosine_top_k",
        f"{rows}x{classes} D{depth} k{k}",
        torch.float32,
        lambda device: [torch.randn(n, depth, device=device) for n in (rows, classes)],
        lambda api, *x: api.cosine_top_k(*x, k)[0],
        peers={"by rows": lambda *x: formulas.top_k_by_rows(x[0], x[1], k)[0]},
        passes=("forward",),
        product_flops=2 * rows * classes * depth,
        in_jax=False,
    )


def _stepping(kind: Kind, lazy: bool, dtype: torch.dtype, tiny: bool = REHEARSAL) -> Case:
    peer = functools.partial(formulas.fused_step, kind=kind, lazy=lazy)
    workload = workloads.stepping(tiny, kind, lazy, dtype)
    return _case(workload, peers={"fused": peer}, passes=("forward",), in_jax=False)


def suite(name: str) -> list[Case]:
    """ "first" is the part of "headline" that five minutes hold, and "sweep" adds other sizes, types and options."""
    f32, bf16 = torch.float32, torch.bfloat16
    if name == "quick":
        return [
            *_streaming(64 * 1024, f32, (2,)),
            _single_map("tiny", (2, 4, 32, 48), 6, f32, False),
            _pyramid(4, (128, 128), 6, 7, f32, True),
            *_other_geometries("tiny", (2, 4, 48, 48), 6, False),
            _rotated_pyramid(4, (256, 256), 6, f32, False),
            _volume(tiny=True),
            _pasting(0.5, tiny=True),
            _locating(tiny=True),
            _loss(8, 300, f32, 32),
            _top_k(8, 300, f32),
            _stepping("sgd", True, f32, tiny=True),
        ]
    if name == "cpu":
        p3 = 2, 256, 100, 168
        return [
            *_ladder(MB // 16, MB // 4, MB, 4 * MB, 16 * MB),
            *_streaming(64 * MB, f32, (2, -0.5, 0.37)),
            *_streaming(64 * MB, bf16, (2,)),
            *(_single_map("P3", p3, 1024, *kind) for kind in ((f32, False), (f32, True), (bf16, True))),
            _single_map("P3-adaptive", p3, 1024, f32, False, ratio=0),
            *(_pyramid(256, IMAGE, 1024, 7, f32, False, spread=spread) for spread in (False, True)),
            *_other_geometries("P3", p3, 1024, False),
            _rotated_pyramid(256, IMAGE, 256, f32, False),
            *_small_calls(),
            *map(_volume, (2, 1)),
            *map(_locating, (False, True)),
            _loss(128, 85_742, f32),
            *_loss_options(128, 85_742, f32),
            _top_k(128, 360_232, f32),
            *(_search(*sizes) for sizes in ((1024, 200_000, 10), (16_000, 6_000, 100), (2048, 6_000, 300))),
        ]
    cases = [
        nchw := _single_map("P2", P2, 1024, f32, False),
        replace(nchw, label=f"{nchw.label} deterministic", deterministic=True, in_jax=False),
        _single_map("P2", P2, 1024, bf16, True),
        _pooling(workloads.adaptive_map(REHEARSAL)),
        *(
            _pyramid(256, IMAGE, *boxes, *kind)
            for boxes in ((1024, 7), (256, 14))
            for kind in ((f32, False), (bf16, True))
        ),
        _volume(),
        *map(_pasting, (None, 0.5)),
        *map(_locating, (False, True)),
        *(_loss(rows, classes, bf16) for rows in (128, 1024, 4096) for classes in (85_742, 360_232, 2_059_906)),
        *(_loss(rows, 360_232, bf16, autocast=True) for rows in (128, 1024, 4096)),
        *_loss_options(1024, 360_232, bf16),
        _top_k(1024, 2_059_906, bf16),
        *(_stepping(kind, lazy, dtype) for kind in get_args(Kind) for lazy in (True, False) for dtype in (f32, bf16)),
        *(case for dtype in (f32, bf16) for case in _streaming(256 * MB, dtype, (1, 2, 3, 0.5, -0.5, -1, 0.37))),
    ]
    if name in IN_JAX:
        cases = [case for case in cases if name == "headline" or re.search(FIRST, case.name)]
        cases = sized(cases, [case for case in cases if not re.search(REHEARSED_ANYWAY, case.name)])
        return [replace(case, in_jax=bool(re.search(IN_JAX[name], case.name))) for case in cases]
    return [
        *cases,
        *_ladder(MB // 16, MB, 4 * MB, 16 * MB, 64 * MB),
        _single_map("P2", P2, 1024, f32, True),
        _single_map("P2", P2, 1024, bf16, False),
        _single_map("P2", P2, 1024, torch.float16, True),
        _single_map("P2-spread", P2, 1024, f32, False, objects=512),
        _pyramid(256, IMAGE, 1024, 7, f32, False, spread=True),
        _single_map("P2", P2, 10240, f32, False),
        *(_single_map("P2-adaptive", P2, 1024, *kind, ratio=0) for kind in ((f32, False), (bf16, True))),
        *(case for nhwc in (False, True) for case in _other_geometries("P2", P2, 1024, nhwc)),
        *(_rotated_pyramid(256, IMAGE, 1024, f32, nhwc) for nhwc in (False, True)),
        _volume(1),
        _loss(1024, 360_232, torch.float16),
        _loss(128, 85_742, bf16, subs=3),
        _loss(1024, 85_742, f32),
        *_loss_options(128, 360_232, bf16),
        _top_k(1024, 2_059_906, f32),
    ]


def named(suite_name: str, name: str) -> Case:
    """For a worker process, since a case cannot be pickled."""
    return next(case for case in suite(suite_name) if case.name == name)
