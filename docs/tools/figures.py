"""Draw docs/roi_samples.png and docs/margin_fallbacks.png from the ops. It needs PyTorch and Matplotlib."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

import tricaffe.torch as tc

DOCS = Path(__file__).parents[1]
SIDE, BOX, BINS, RATIO = 8, (1, 1, 5, 5), 2, 2
MARGIN = 0.5
BLUE, ORANGE = "#1f6fb2", "#d9730d"


def positions(pool: Callable[..., torch.Tensor], bins: int) -> torch.Tensor:
    """The x and y that each bin reads, [2, bins, bins]: pooling a map of coordinates gives the samples' own."""
    y, x = torch.meshgrid(torch.arange(float(SIDE)), torch.arange(float(SIDE)), indexing="ij")
    return pool(torch.stack([x, y])[None], torch.tensor([[0.0, *BOX]]), bins)[0]


def draw_samples(axes: Axes, title: str, pool: Callable[..., torch.Tensor], ratio: int) -> None:
    """`pool` takes one sample per bin. A bin's `ratio` samples lie where those of `ratio` times as many bins do."""
    centres = positions(pool, BINS)
    step = float(centres[0, 0, 1] - centres[0, 0, 0])
    for x, y in centres.flatten(1).T.tolist():
        bin_ = Rectangle((x - step / 2, y - step / 2), step, step, color=BLUE, alpha=0.18, linewidth=1.5, label="bin")
        axes.add_patch(bin_)
    x1, y1, x2, y2 = BOX
    axes.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, ec=ORANGE, ls="--", lw=1.5, label="box as given"))
    pixels = torch.cartesian_prod(torch.arange(SIDE), torch.arange(SIDE)).T
    axes.scatter(*pixels, s=8, color="0.55", label="pixel")
    axes.scatter(*positions(pool, BINS * ratio).flatten(1), s=50, color=BLUE, marker="x", label="sample", zorder=3)
    axes.set(title=title, xlim=(-0.5, SIDE - 0.5), ylim=(SIDE - 0.5, -0.5), xticks=range(SIDE), aspect="equal")
    axes.set_xlabel("column")


def roi_samples() -> Figure:
    figure = Figure(figsize=(10, 4.1), layout="constrained")
    caffe, unaligned, aligned = figure.subplots(1, 3, sharey=True)
    draw_samples(caffe, "caffe_roi_align", tc.caffe_roi_align, 1)
    draw_samples(unaligned, "roi_align, aligned=False", partial(tc.roi_align, sampling_ratio=1), RATIO)
    draw_samples(aligned, "roi_align, aligned=True", partial(tc.roi_align, sampling_ratio=1, aligned=True), RATIO)
    caffe.set_ylabel("row")
    handles, labels = caffe.get_legend_handles_labels()
    once = dict(zip(labels, handles, strict=True))
    figure.legend(once.values(), once.keys(), loc="outside lower center", ncols=4, frameon=False)
    return figure


def margin_fallbacks() -> Figure:
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    angles = torch.linspace(math.pi / 3, math.pi, 1500, dtype=torch.float64)
    cosine, labels = angles.cos()[:, None], torch.zeros(len(angles), dtype=torch.long)
    panels = figure.subplots(1, 5, sharey=True)
    for axes, fallback in zip(panels, ("linear", "continuous", "easy", "clip", "none"), strict=True):
        logits = tc.angular_margin(cosine, labels, MARGIN, fallback=fallback)[:, 0]
        logits[1:][logits.diff().abs() > 0.02] = math.nan  # leave a gap at a jump
        axes.plot(angles, cosine, color="0.55", ls="--", label="cos θ, without a margin")
        axes.plot(angles, logits, color=BLUE, lw=2, label=f"the label's entry with margin={MARGIN}")
        axes.axvline(math.pi - MARGIN, color=ORANGE, lw=1, ls=":", label="θ + margin = π")
        axes.set_xticks([math.pi / 2, 3 * math.pi / 4, math.pi], ["π/2", "3π/4", "π"])
        axes.set(title=f'"{fallback}"', xlabel="θ")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure


if __name__ == "__main__":
    roi_samples().savefig(DOCS / "roi_samples.png", dpi=110)
    margin_fallbacks().savefig(DOCS / "margin_fallbacks.png", dpi=110)
