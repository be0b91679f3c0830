"""Read handwritten digits off photographs, with a compiled model that uses all five layers.

    python docs/examples/demo.py [--quick] [--out DIRECTORY]    (needs matplotlib, pillow, scikit-learn and tqdm)

Without a GPU, the Triton kernels run in Triton's interpreter. TRITON_INTERPRET=0 picks the faster CPU path instead.
"""

import argparse
import os
from importlib.util import find_spec
from pathlib import Path

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu" and find_spec("triton"):
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads this as it is imported

from matplotlib.figure import Figure  # noqa: E402
from sklearn.datasets import load_digits, load_sample_images  # noqa: E402
from torch import Tensor, nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from tqdm import tqdm  # noqa: E402

import tricaffe.torch as tc  # noqa: E402

SIDE, BATCH, HELD_OUT = 24, 64, 384
BINS, CHANNELS, EMBEDDING = 6, 4, 32


class Reader(nn.Module):
    """From a batch of scenes, and the box that holds their digits, to logits."""

    def __init__(self) -> None:
        super().__init__()
        self.contrast = tc.nn.Power(2.0)  # bright ink stays, and the dimmer photograph fades
        self.backbone = nn.Sequential(nn.Conv2d(1, CHANNELS, 5, stride=2, padding=2), nn.ReLU())
        self.pool = tc.nn.CaffeRoIAlign(BINS, spatial_scale=0.5)
        self.ink = tc.nn.BucketOneHot(4, min=0.0, max=0.4, axis=1, min_axes=3)
        self.spread = tc.nn.Tile(BINS * BINS, axis=2)
        width = (CHANNELS + 4) * BINS * BINS
        self.embed = nn.Sequential(nn.Flatten(), nn.Linear(width, EMBEDDING), nn.BatchNorm1d(EMBEDDING, momentum=0.3))
        self.centres = nn.Parameter(0.1 * torch.randn(10, EMBEDDING))
        self.margin = tc.nn.CosinAddm(0.2)

    def forward(self, scenes: Tensor, box: Tensor, labels: Tensor | None = None) -> Tensor:
        # The scenes share their box, so they are pooled as the channels of one map. The interpreter's time goes by the
        # number of Triton programs, and one program takes many channels but only one box.
        stack = self.backbone(self.contrast(scenes)).flatten(0, 1)[None].contiguous(memory_format=torch.channels_last)
        crops = self.pool(stack, box).reshape(-1, CHANNELS, BINS * BINS)
        # How strongly each crop responds, as a one-hot code that is repeated at every bin.
        code = self.spread(self.ink(crops.mean((1, 2))[:, None]))
        embeddings = self.embed(torch.cat([crops, code], 1))
        return 16 * self.margin(F.normalize(embeddings) @ F.normalize(self.centres).T, labels)


def compose(digits: Tensor, photographs: Tensor) -> tuple[Tensor, Tensor]:
    """Write each digit on a piece of a photograph, all in one box of random size and place."""
    pieces = photographs.unfold(2, SIDE, SIDE).unfold(3, SIDE, SIDE).mean(1).reshape(-1, 1, SIDE, SIDE)
    scenes = 0.4 * pieces[torch.randint(len(pieces), (len(digits),))]
    size = int(torch.randint(14, SIDE - 3, ()))
    x, y = torch.randint(SIDE - 2 - size, (2,)).tolist()
    ink = F.interpolate(digits[:, None], size, mode="bilinear")
    scenes[..., y : y + size, x : x + size].lerp_(torch.ones(()), ink)
    return scenes.to(DEVICE), torch.tensor([[0.0, x, y, x + size - 2, y + size - 2]], device=DEVICE)


def save_crops(photographs: Tensor, bins: int, path: Path) -> None:
    """Enlarge a small box of each photograph with both interpolations."""
    boxes = torch.tensor([[0.0, 232, 148, 255, 171], [1.0, 296, 196, 319, 219]])
    figure = Figure(figsize=(10, 6), layout="constrained")
    axes = figure.subplots(2, 3, width_ratios=[1.5, 1, 1])
    for column, interpolation in enumerate(("bilinear", "bicubic"), 1):
        crops = tc.caffe_roi_align(photographs.to(DEVICE), boxes.to(DEVICE), bins, interpolation=interpolation)
        for row, crop in enumerate(crops):
            axes[row, column].imshow(crop.clamp(0, 1).permute(1, 2, 0).cpu(), interpolation="nearest")
        axes[0, column].set_title(interpolation)
    for row, (_, x1, y1, x2, y2) in enumerate(boxes.tolist()):
        axes[row, 0].imshow(photographs[row].permute(1, 2, 0))
        axes[row, 0].plot([x1, x2, x2, x1, x1], [y1, y1, y2, y2, y1], color="cyan")
    axes[0, 0].set_title(f"a box of 24 × 24 pixels, pooled to {bins} × {bins}")
    for panel in axes.flat:
        panel.set_axis_off()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def path_name() -> str:
    if os.environ.get("TRITON_INTERPRET") == "1" and find_spec("triton"):
        return "Triton kernels in the interpreter"
    return f"Triton kernels on {torch.cuda.get_device_name()}" if DEVICE == "cuda" else "the CPU's formulas and loops"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="train briefly, and skip inductor's code generation")
    parser.add_argument("--steps", type=int, help="how many training steps")
    parser.add_argument("--out", type=Path, default=Path("out"), help="where the picture goes")
    args = parser.parse_args()
    steps = args.steps or (12 if args.quick else 1000 if DEVICE == "cuda" else 80)

    torch.manual_seed(0)
    photographs = torch.stack([torch.tensor(x).permute(2, 0, 1) for x in load_sample_images().images]) / 255
    data = load_digits()
    digits, labels = torch.tensor(data.images, dtype=torch.float32) / 16, torch.tensor(data.target)
    held_out, training = torch.randperm(len(digits)).tensor_split([BATCH if args.quick else HELD_OUT])

    model = Reader().to(DEVICE)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager" if args.quick else "inductor")
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps, pct_start=0.1)
    print(f"Path: {path_name()}. The first step compiles the model.", flush=True)
    for _ in (bar := tqdm(range(steps), desc="training")):
        chosen = training[torch.randperm(len(training))[:BATCH]]
        targets = labels[chosen].to(DEVICE)
        loss = F.cross_entropy(compiled(*compose(digits[chosen], photographs), targets), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)

    model.eval()
    with torch.no_grad():
        guesses = [model(*compose(digits[chosen], photographs)).argmax(1).cpu() for chosen in held_out.split(BATCH)]
    accuracy = (torch.cat(guesses) == labels[held_out]).float().mean()
    print(f"Held-out accuracy: {accuracy:.1%} of {len(held_out)} digits")
    save_crops(photographs, 16 if args.quick else 96, args.out / "crops.png")
    print(f"Saved {args.out / 'crops.png'}")


if __name__ == "__main__":
    main()
