"""What `python -m tricaffe tune` tries for each entry of the tuning table. A new idea enters here, as a candidate."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

NEVER = 2**31


class Search(NamedTuple):
    key: str  # in the table
    cases: str  # a pattern for the names of the workloads that judge it
    direction: str
    candidates: list[dict[str, int]]
    given: Mapping[str, dict[str, int]] = {}  # other entries, which make those workloads run this one's kernel


def _grid(**choices: Sequence[int]) -> list[dict[str, int]]:
    return _tiles(" ".join(choices), *itertools.product(*choices.values()))


def _tiles(names: str, *points: tuple[int, ...]) -> list[dict[str, int]]:
    return [dict(zip(names.split(), point, strict=True)) for point in points]


def _streaming() -> Iterator[Search]:
    streams = _grid(bytes=(4096, 8192, 16384, 32768), warps=(4,))
    for size, dtype in ((4, "float32"), (2, "bf16")):
        yield Search(f"power/{size}", f"power 2 256MB {dtype}", "both", streams)
        blocks = _tiles("bytes warps", (1024, 2), (2048, 4), (4096, 4), (4096, 8), (8192, 4), (8192, 8))
        yield Search(f"step/{size}", f"^optimizer_step .* {dtype}", "forward", blocks)
        yield Search(f"margin/{size}", f"angular_margin 256MB {dtype}", "both", streams)
        yield Search(f"one_hot/{size}", f"one_hot 16 256MB {dtype}", "forward", streams)
        yield Search(f"one_hot_backward/{size}", f"one_hot 16 256MB {dtype}", "backward", streams)
    yield Search("power/general", "power 0.37 256MB", "both", _grid(bytes=(2048, 4096, 8192), warps=(4,)))
    yield Search("tile", "tile x3 256MB", "forward", _grid(bytes=(2048, 4096, 8192), warps=(4,)))
    yield Search("tile_backward", "tile x3 256MB", "backward", _grid(bytes=(2048, 4096, 8192), warps=(4,)))


def _pooling() -> Iterator[Search]:
    gathers = _tiles("bins channels warps", (8, 16, 1), (8, 32, 1), (8, 64, 1), (8, 64, 2), (16, 32, 1), (64, 32, 4))
    rows = _tiles("channels step warps", (16, 1, 4), (32, 1, 4), (32, 2, 8), (32, 1, 8), (64, 2, 8), (16, 2, 2))
    rows += _tiles("rows channels step warps", (2, 16, 1, 1), (2, 32, 1, 1))
    boxes = _tiles("taps channels warps", (32, 8, 8), (32, 16, 4), (32, 16, 8), (32, 32, 8), (32, 64, 8), (32, 16, 16))
    boxes += _tiles("taps channels warps", (16, 16, 8), (16, 32, 16))
    boxes = [*({"enabled": 1} | sizes for sizes in boxes), {"enabled": 0}]
    thresholds = _grid(least_boxes=(128, 256, 1024, 4096, NEVER))
    given = {"roi_boxes/nchw32": {"enabled": 1}}
    yield Search("roi_order", r"^roi_align P2 \d+x7x7 NCHW float32", "forward", thresholds, given)
    shapes = _tiles("height width", (4, 8), (4, 4), (2, 16), (8, 8))
    blocks = _tiles("channels warps entries", (64, 4, 32), (128, 4, 32), (256, 4, 32))
    for variant, kind in (
        ("nchw32", "NCHW float32"),
        ("nhwc16", "NHWC bf16"),
        ("nhwc32", "NHWC float32"),
        ("nchw16", "NCHW bf16"),
    ):
        cases = f"^(multiscale_)?roi_align (P2|FPN) 1024x7x7 {kind}"
        if "nchw" in variant:
            yield Search(f"roi_rows/{variant}", cases, "forward", rows, {f"roi_boxes/{variant}": {"enabled": 0}})
            yield Search(f"roi_boxes/{variant}", cases, "forward", boxes)
        else:
            yield Search(f"roi_gather/{variant}", cases, "forward", gathers)
        yield Search(f"roi_tiles/{variant}", cases, "backward", [a | b for a in shapes for b in blocks])

    looping = _tiles(
        "rows channels step warps", (1, 128, 32, 4), (2, 64, 16, 4), (2, 64, 8, 1), (4, 64, 16, 4), (8, 32, 8, 4)
    )
    yield Search("roi_rows/looping", "^roi_align C4", "forward", looping)

    gathers = _tiles(
        "bins channels warps", (64, 16, 4), (128, 4, 4), (128, 8, 4), (32, 16, 1), (32, 32, 4), (128, 16, 4)
    )
    yield Search("roi3d_gather/nchw32", "roi_align_3d", "forward", gathers, {"roi3d_rows/nchw32": {"enabled": 0}})
    rows = [*_grid(enabled=(1,), channels=(16, 32), warps=(4, 8)), {"enabled": 0}]
    yield Search("roi3d_rows/nchw32", "roi_align_3d", "forward", rows)
    shapes = _tiles("depth height width warps", (2, 4, 8, 4), (2, 2, 8, 4), (4, 4, 4, 4), (4, 4, 8, 8))
    tiles = [shape | block for shape in shapes for block in _grid(entries=(16, 32))]
    yield Search("roi3d_tiles/nchw32", "roi_align_3d", "backward", tiles)

    names = "rows steps columns warps"
    tiles = _tiles(names, (4, 4, 128, 4), (4, 16, 128, 4), (8, 8, 128, 4), (4, 8, 256, 8))
    yield Search("paste/float", "^paste_masks [^ ]* float32", "forward", tiles)
    tiles = _tiles(names, (16, 4, 128, 4), (16, 8, 128, 4), (16, 16, 128, 4), (8, 8, 256, 4), (16, 8, 256, 8))
    yield Search("paste/bool", "^paste_masks .* threshold", "forward", tiles)
    sides = (4, 64, 16, 16, 4), (8, 64, 16, 16, 4), (8, 64, 16, 32, 8), (4, 64, 8, 16, 2), (16, 64, 16, 16, 8)
    yield Search(
        "keypoints", "^locate_keypoints", "forward", _tiles("cell_rows cell_columns rows columns warps", *sides)
    )


def _heads() -> Iterator[Search]:
    names = "rows classes depth warps stages"
    forward = _tiles(
        names,
        (128, 64, 64, 4, 3),
        (128, 64, 64, 4, 4),
        (128, 64, 128, 4, 2),
        (128, 128, 64, 4, 3),
        (128, 128, 64, 8, 3),
        (128, 128, 128, 8, 3),
        (128, 256, 64, 8, 3),
        (64, 128, 64, 4, 3),
        (64, 256, 64, 4, 2),
    )
    centres = _tiles(names, (64, 128, 128, 4, 3), (32, 128, 128, 4, 5), (64, 128, 256, 8, 4), (32, 64, 256, 4, 5))
    embeddings = _tiles(
        names + " waves",
        (128, 64, 128, 4, 3, 2),
        (128, 64, 256, 8, 3, 1),
        (128, 64, 256, 8, 4, 1),
        (128, 128, 128, 8, 3, 1),
        (128, 64, 128, 8, 6, 1),
        (64, 64, 256, 4, 4, 1),
    )
    # Small chunks may stay in the L2 cache, but take more launches. These are multiples of 132 processors' tiles.
    chunks = _grid(most_classes=[132 * 128 * count for count in (1, 2, 4, 8, 12, 32)])
    for variant, cases in (("small", "entropy 128x360232 bf16"), ("large", "entropy 1024x360232 bf16")):
        tiles = [point | {"fuse": int(variant == "small")} for point in forward]
        early = _grid(prefetch=(2, 3), stages=(3, 4)) if variant == "small" else []
        unfused = [forward[6] | {"fuse": 0}] if variant == "small" else []
        yield Search(f"loss_statistics/{variant}", cases, "forward", tiles + unfused)
        yield Search(f"loss_embeddings/{variant}", cases, "backward", embeddings)
        yield Search(f"loss_logits/{variant}", cases, "backward", tiles + early)
        yield Search(f"loss/{variant}", cases, "both", chunks if variant == "small" else chunks[:2])
    yield Search("loss_centres/large", "entropy 1024x360232 bf16", "backward", centres)
    tiles = _tiles(names, (64, 128, 64, 4, 3), (64, 128, 128, 8, 3), (64, 64, 128, 4, 4))
    yield Search("loss_centres/copied", " 1024x360232 float32-weight", "backward", tiles)

    cases, shapes = " 128x360232 float32-weight", _grid(classes=(64, 128), warps=(4, 8), stages=(2, 3))
    yield Search("loss_statistics/rounding", cases, "forward", [*shapes, {"fuse": 0}])
    yield Search("loss_logits/rounding", cases, "backward", [*shapes, {"fuse": 0}])
    yield Search("loss_embeddings/rounding", cases, "backward", shapes)
    yield Search("loss/rounding", cases, "both", chunks)

    cases = " 1024x85742 float32"
    tiles = _tiles(names, (128, 64, 32, 4, 3), (128, 64, 32, 8, 3), (128, 128, 32, 8, 3))
    yield Search("loss_statistics/float32", cases, "forward", tiles)
    yield Search("loss_logits/float32", cases, "backward", tiles)
    yield Search("loss_centres/float32", cases, "backward", _tiles(names, (32, 128, 64, 4, 3), (32, 128, 128, 8, 3)))
    tiles = _tiles(names + " waves", (128, 32, 64, 4, 3, 2), (128, 32, 128, 8, 3, 1))
    yield Search("loss_embeddings/float32", cases, "backward", tiles)

    tiles = _tiles(names + " waves", (128, 128, 64, 8, 3, 2), (128, 128, 64, 8, 4, 1), (64, 128, 64, 4, 3, 2))
    yield Search("top_k/large", "^cosine_top_k", "forward", tiles)


SEARCHES = {search.key: search for search in (*_pooling(), *_heads(), *_streaming())}
"""In the order in which they run. Each starts from the winners before it."""
