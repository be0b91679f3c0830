"""Train a small Faster R-CNN with tricaffe's pooler, export it to ONNX, and run the file where tricaffe cannot load.

    python docs/examples/deploy.py [--quick]    (needs onnx, onnxruntime and torchvision)

The detector finds a red or a green rectangle in noise. It is written to out/detector.onnx.
"""

import argparse
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import box_iou

import tricaffe.torch as tc

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
OUT = Path("out")
CHANNELS, BINS, SIDE = 16, 4, 64
TOLERANCE = 1e-2  # pixels
SERVER = """
import sys

sys.modules["tricaffe"] = sys.modules["torch"] = None  # importing either now fails

import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession("detector.onnx", providers=["CPUExecutionProvider"])
found = [session.run(["boxes", "labels"], {"image": image}) for image in np.load("images.npy")]
np.savez("found.npz", boxes=[boxes[0] for boxes, _ in found], labels=[labels[0] for _, labels in found])
"""


def scene(width: int = SIDE, device: str = "cpu") -> tuple[Tensor, dict[str, Tensor]]:
    image, label, size = torch.rand(3, SIDE, width) * 0.4, torch.randint(1, 3, (1,)), torch.randint(16, 32, (2,))
    corner = (torch.rand(2) * (torch.tensor([width, SIDE]) - size)).long()
    box = torch.cat([corner, corner + size])
    image[label[0] - 1, box[1] : box[3], box[0] : box[2]] += 0.6
    return image.to(device), {"boxes": box[None].float().to(device), "labels": label.to(device)}


def build() -> nn.Module:
    layers = [x for depth in (3, CHANNELS, CHANNELS) for x in (nn.Conv2d(depth, CHANNELS, 3, 2, 1), nn.ReLU())]
    backbone = nn.Sequential(*layers)
    backbone.out_channels = CHANNELS
    return FasterRCNN(
        backbone,
        min_size=SIDE,
        rpn_anchor_generator=AnchorGenerator(((24,),), ((1.0,),)),
        rpn_post_nms_top_n_train=16,
        rpn_post_nms_top_n_test=16,
        box_roi_pool=tc.nn.MultiScaleRoIAlign(["0"], BINS, aligned=True),
        box_head=TwoMLPHead(CHANNELS * BINS**2, 64),
        box_predictor=FastRCNNPredictor(64, 3),
        box_score_thresh=0.0,
    )


def train(model: nn.Module, steps: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(steps):
        images, targets = zip(*(scene(device=DEVICE) for _ in range(4)), strict=True)
        optimizer.zero_grad()
        sum(model(list(images), list(targets)).values()).backward()
        optimizer.step()


def export(model: nn.Module, path: Path) -> None:
    """torchvision's detectors need the tracing exporter, whichever pooler they have."""
    with warnings.catch_warnings(action="ignore"):  # the tracer's, about sizes read in Python
        torch.onnx.export(
            model,
            ([scene()[0]],),
            path,
            dynamo=False,
            input_names=["image"],
            output_names=["boxes", "labels", "scores"],
            dynamic_axes={"image": {1: "height", 2: "width"}},
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="fewer training steps")
    args = parser.parse_args()
    torch.manual_seed(0)
    OUT.mkdir(exist_ok=True)

    model = build().to(DEVICE)
    train(model, 120 if args.quick else 1000)
    export(model.cpu().eval(), OUT / "detector.onnx")
    nodes = onnx.load(OUT / "detector.onnx").graph.node
    print(f"{len(nodes)} nodes; RoiAlign: {sum(node.op_type == 'RoiAlign' for node in nodes)}")

    images, targets = zip(*(scene(width=96) for _ in range(50)), strict=True)  # wider than at export
    np.save(OUT / "images.npy", torch.stack(images).numpy())
    subprocess.run([sys.executable, "-c", SERVER], cwd=OUT, check=True)
    with np.load(OUT / "found.npz") as found:
        boxes, labels = torch.from_numpy(found["boxes"]), torch.from_numpy(found["labels"])

    true_boxes, true_labels = (torch.cat([target[name] for target in targets]) for name in ("boxes", "labels"))
    right = (box_iou(boxes, true_boxes).diagonal() > 0.5) & (labels == true_labels)
    print(f"onnxruntime's best box on {len(images)} new images, accuracy: {100 * right.float().mean():.0f}%")
    with torch.no_grad():
        difference = (boxes - torch.stack([x["boxes"][0] for x in model(list(images))])).abs().max()
    print(f"largest difference from PyTorch, in pixels: {difference:.1e}")
    if not difference < TOLERANCE:
        sys.exit(f"The boxes differ by more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
