"""What the swaps gain in training: a whole step of Mask R-CNN, and each library's making of mask targets."""

import copy
import functools
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.models.detection import MaskRCNN, roi_heads
from torchvision.models.detection.backbone_utils import BackboneWithFPN, resnet_fpn_backbone

import tricaffe.torch as tc

from . import store, timing
from .timing import Work


class Size(NamedTuple):
    backbone: str
    channels: int  # of the pyramid
    height: int
    width: int
    boxes: int  # that the model samples in an image; a quarter of them lie on objects, and get masks
    rounds: int


FULL, QUICK = Size("resnet50", 256, 800, 1333, 512, 3), Size("resnet18", 8, 64, 64, 4, 1)
IMAGES, OBJECTS, BINS = 2, 8, 28
STEP = "Mask R-CNN step"


class Image(NamedTuple):
    """Elliptical objects, and proposals such as a trained model makes: as many on the objects as elsewhere."""

    pixels: Tensor
    objects: Tensor
    masks: Tensor
    matches: Tensor  # the object of each of the first proposals
    proposals: Tensor


def _boxes(count: int, size: Size) -> Tensor:
    limit = torch.tensor([size.width, size.height])
    sides = size.height * 0.04 * 12.5 ** torch.rand(count, 1) * (1 - 0.3 * torch.rand(count, 2))
    corners = torch.rand(count, 2) * (limit - sides)
    return torch.cat([corners, corners + sides], 1)


def _image(size: Size, device: str) -> Image:
    objects, matches = _boxes(OBJECTS, size), torch.randint(OBJECTS, (size.boxes,))
    x1, y1, x2, y2 = objects.T[:, :, None, None]
    across, down = 2 * torch.arange(size.width) - x1 - x2, 2 * torch.arange(size.height)[:, None] - y1 - y2
    masks = (across / (x2 - x1)) ** 2 + (down / (y2 - y1)) ** 2 < 1
    sides = (objects[:, 2:] - objects[:, :2]).repeat(1, 2)[matches]
    near = objects[matches] + sides * 0.2 * (torch.rand(size.boxes, 4) - 0.5)
    pixels, proposals = torch.rand(3, size.height, size.width), torch.cat([near, _boxes(size.boxes, size)])
    return Image(*(x.to(device) for x in (pixels, objects, masks.byte(), matches, proposals)))


def _croppers(image: Image, count: int) -> dict[str, Work]:
    """Each installed library's way from an image's masks to its targets, as its training code takes it."""
    boxes, matches = image.proposals[:count], image.matches[:count]
    found: dict[str, Work] = {
        "torchvision": lambda: roi_heads.project_masks_on_boxes(image.masks, boxes, matches, BINS)
    }
    if find_spec("detectron2"):
        truth = import_module("detectron2.structures").BitMasks(image.masks)
        foreground = torch.arange(count, device=boxes.device)
        found["detectron2"] = lambda: truth[image.matches][foreground].crop_and_resize(boxes, BINS)
    if find_spec("mmdet"):
        masks, corners, index = (x.cpu().numpy() for x in (image.masks, boxes, matches))
        bitmaps = import_module("mmdet.structures.mask").BitmapMasks(masks, *masks.shape[1:])
        found["mmdetection"] = lambda: bitmaps.crop_and_resize(corners, (BINS, BINS), index, boxes.device).masks
    return found


def mask_rcnn(size: Size) -> MaskRCNN:
    usual = resnet_fpn_backbone(backbone_name=size.backbone, weights=None)
    widths = [block[0].in_channels for block in usual.fpn.inner_blocks]
    backbone = BackboneWithFPN(usual.body, usual.body.return_layers, widths, size.channels)
    for name, scale in backbone.named_buffers():
        if name.endswith("weight"):  # of a frozen batch norm, which would let random weights' activations explode
            scale.fill_(0.7)
    return MaskRCNN(backbone, 81, size.height, size.width, box_batch_size_per_image=size.boxes)


def _stepper(model: MaskRCNN, images: list[Image]) -> Work:
    pixels = [x.pixels for x in images]
    labels = torch.arange(1, OBJECTS + 1, device=pixels[0].device)
    targets = [{"boxes": x.objects, "labels": labels, "masks": x.masks} for x in images]
    optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9)  # so that every step is the same

    def step() -> Tensor:
        torch.manual_seed(0)
        loss = torch.stack(list(model(pixels, targets).values())).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def with_our_functions(work: Work) -> object:
    with tc.nn.replace_functions():
        return work()


def compared(name: str, theirs: Work, ours: dict[str, Work], rounds: int, device: str) -> Iterator[dict[str, object]]:
    """The contenders take turns, so that a drifting machine treats them alike."""
    expected = torch.as_tensor(theirs()).float()
    for swaps, work in ours.items():
        if not (torch.as_tensor(work()).float() - expected).abs_().mean() <= 1e-3 * expected.abs().mean():
            raise RuntimeError(f"{name} gives another result with our {swaps}")
    works = {"none": theirs} | ours
    times = [[timing.wall_time(work, device) for work in works.values()] for _ in range(rounds)]
    for swaps, seconds in zip(works, zip(*times, strict=True), strict=True):
        yield {"work": name, "swaps": swaps, **timing.summary(list(seconds))}


def rows(size: Size, device: str) -> Iterator[dict[str, object]]:
    torch.manual_seed(0)
    environment, images = store.environment(device), [_image(size, device) for _ in range(IMAGES)]
    setting = {"hardware": environment["hardware"], "torch": environment["versions"]["torch"]}
    model = mask_rcnn(size).to(device)
    model.rpn.register_forward_hook(lambda _, __, result: ([x.proposals for x in images], result[1]))
    swapped = _stepper(tc.nn.replace_poolers(copy.deepcopy(model)), images)
    steps: dict[str, Work] = {
        "poolers": swapped,
        "poolers and functions": functools.partial(with_our_functions, swapped),
    }
    for row in compared(STEP, _stepper(model, images), steps, size.rounds, device):
        yield row | setting
    for library, crop in _croppers(images[0], size.boxes // 4).items():
        ours: dict[str, Work] = {"functions": functools.partial(with_our_functions, crop)}
        for row in compared(f"{library}'s mask targets", crop, ours, 5 * size.rounds, device):
            yield row | setting
