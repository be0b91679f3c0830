"""Swap the poolers of a Faster R-CNN and a Mask R-CNN, and see the same losses and gradients on a real photograph.

    python docs/examples/detector.py [--quick]    (needs pillow, scikit-learn and torchvision)

The weights are random. Both runs are in float64, so that rounding flips no ReLU and reorders no proposal.
"""

import argparse
import copy
import sys

import torch
from sklearn.datasets import load_sample_image
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN, MaskRCNN
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.resnet import resnet18

import tricaffe.torch as tc

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = 1e-9


def photograph() -> tuple[Tensor, dict[str, Tensor]]:
    """scikit-learn's flower, with a box and an elliptical mask on the blossom and on its heart."""
    image = torch.tensor(load_sample_image("flower.jpg"), device=DEVICE).permute(2, 0, 1).double() / 255
    boxes = image.new_tensor([[165, 80, 455, 385], [265, 175, 365, 275]])
    y, x = torch.meshgrid(*(torch.arange(n, device=DEVICE) for n in image.shape[1:]), indexing="ij")
    masks = [((2 * x - a - c) / (c - a)) ** 2 + ((2 * y - b - d) / (d - b)) ** 2 < 1 for a, b, c, d in boxes]
    return image, {"boxes": boxes, "labels": torch.tensor([1, 2], device=DEVICE), "masks": torch.stack(masks).byte()}


def build(kind: type[FasterRCNN], quick: bool) -> nn.Module:
    layers = {f"layer{i + 1}": str(i) for i in range(4)}
    backbone = BackboneWithFPN(resnet18(), layers, [64, 128, 256, 512], out_channels=8 if quick else 64)
    model = kind(backbone, num_classes=3, min_size=160 if quick else 427, box_batch_size_per_image=8 if quick else 128)
    return model.to(DEVICE, torch.float64)


def step(model: nn.Module, image: Tensor, target: dict[str, Tensor]) -> tuple[dict[str, Tensor], list[Tensor]]:
    torch.manual_seed(1)  # the model samples its proposals at random
    losses = model([image], [target])
    return losses, list(torch.autograd.grad(sum(losses.values()), list(model.parameters())))


def difference(ours: Tensor, theirs: Tensor) -> float:
    """The largest difference, as a share of the largest value."""
    return float((ours - theirs).detach().abs().max() / theirs.detach().abs().max().clamp(min=1e-30))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="a smaller picture, pyramid and batch of boxes")
    args = parser.parse_args()
    image, target = photograph()

    for kind in (FasterRCNN, MaskRCNN):
        torch.manual_seed(0)
        theirs = build(kind, args.quick)
        ours = tc.nn.replace_poolers(copy.deepcopy(theirs))  # the first of two lines that a user adds

        their_losses, their_gradients = step(theirs, image, target)
        with tc.nn.replace_functions():  # the second, which matters only to Mask R-CNN
            our_losses, our_gradients = step(ours, image, target)
        print(f"{kind.__name__:<20}{'torchvision':>16}{'tricaffe':>16}")
        for name, loss in their_losses.items():
            print(f"  {name:<18}{loss.item():16.10f}{our_losses[name].item():16.10f}")
        pairs = zip([*our_losses.values(), *our_gradients], [*their_losses.values(), *their_gradients], strict=True)
        errors = [difference(*pair) for pair in pairs]
        print(f"  largest relative difference, over the losses and {len(our_gradients)} gradients: {max(errors):.1e}")
        if not all(error < TOLERANCE for error in errors):
            sys.exit(f"The results differ by more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
