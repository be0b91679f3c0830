"""What the swaps gain in inference: whole R-CNNs on a 1080p frame, and the libraries' last steps."""

import copy
import functools
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.models.detection import KeypointRCNN, MaskRCNN, roi_heads, transform

import tricaffe.torch as tc
from tricaffe._tune.workloads import FRAME, detections, locating

from . import detector, store
from .detector import BINS, compared, with_our_functions
from .timing import Work


class Size(NamedTuple):
    model: detector.Size
    frame: tuple[int, int]
    detections: int
    rounds: int


FULL, QUICK = Size(detector.FULL, FRAME, 100, 7), Size(detector.QUICK, (72, 96), 3, 1)
INFERENCE = "Mask R-CNN inference"


def _model(size: Size, boxes: Tensor, keypoints: bool = False) -> MaskRCNN:
    """Its weights are random, so it is handed `boxes` in place of those that it would keep."""
    model = detector.mask_rcnn(size.model)
    if keypoints:
        model = KeypointRCNN(model.backbone, 2, size.model.height, size.model.width)
    model = model.to(boxes.device).eval()
    choose, labels = model.roi_heads.postprocess_detections, torch.ones_like(boxes[:, 0], dtype=torch.int64)

    def chosen(logits: Tensor, offsets: Tensor, proposals: list[Tensor], shapes: list[tuple[int, int]]) -> object:
        choose(logits, offsets, proposals, shapes)
        return [boxes * shapes[0][0] / size.frame[0]], [labels.float()], [labels]

    model.roi_heads.postprocess_detections = chosen
    return model


def _pasters(masks: Tensor, boxes: Tensor, frame: tuple[int, int]) -> dict[str, Work]:
    """Each installed library's way from masks to images of them. torchvision's are floats, and the others' bool."""
    found: dict[str, Work] = {"torchvision": lambda: transform.paste_masks_in_image(masks, boxes, frame)}
    if find_spec("detectron2"):
        layers = import_module("detectron2.layers")
        found["detectron2"] = lambda: layers.paste_masks_in_image(masks[:, 0], boxes, frame)
    if find_spec("mmdet"):
        head = import_module("mmdet.models").FCNMaskHead(class_agnostic=True)
        image = {"ori_shape": frame, "scale_factor": (1.0, 1.0)}
        config, logits = import_module("mmengine").ConfigDict(mask_thr_binary=0.5), masks.logit()
        results = import_module("mmengine.structures").InstanceData(bboxes=boxes, labels=boxes[:, 0].long() * 0)
        found["mmdetection"] = lambda: head.predict_by_feat([logits], [results], [image], config, True)[0].masks
    return found


def _keypoint_rows(size: Size, boxes: Tensor, frames: list[Tensor], device: str) -> Iterator[dict[str, object]]:
    model = _model(size, boxes, keypoints=True)
    swapped, name = tc.nn.replace_poolers(copy.deepcopy(model)), "keypoints_scores"
    both: dict[str, Work] = {"poolers and functions": lambda: with_our_functions(lambda: swapped(frames)[0][name])}
    yield from compared("Keypoint R-CNN inference", lambda: model(frames)[0][name], both, size.rounds, device)
    for noise, work in enumerate(("torchvision's keypoints", "torchvision's keypoints, in noise")):
        given = locating(size is QUICK, bool(noise)).make(device)
        locate = functools.partial(_located, *given)
        ours: dict[str, Work] = {"functions": functools.partial(with_our_functions, locate)}
        yield from compared(work, locate, ours, size.rounds, device)


def _located(heatmaps: Tensor, boxes: Tensor) -> Tensor:
    return roi_heads.heatmaps_to_keypoints(heatmaps, boxes)[0]


@torch.inference_mode()
def rows(size: Size, device: str) -> Iterator[dict[str, object]]:
    torch.manual_seed(0)
    environment, boxes = store.environment(device), detections(size.detections, size.frame).to(device)
    setting = {"hardware": environment["hardware"], "torch": environment["versions"]["torch"]}
    model, frames = _model(size, boxes), [torch.rand(3, *size.frame, device=device)]
    swapped = tc.nn.replace_poolers(copy.deepcopy(model))
    both = functools.partial(with_our_functions, lambda: swapped(frames)[0]["masks"])
    found = compared(INFERENCE, lambda: model(frames)[0]["masks"], {"poolers and functions": both}, size.rounds, device)
    yield from (row | setting for row in found)
    masks = torch.rand(size.detections, 1, BINS, BINS, device=device)
    for library, paste in _pasters(masks, boxes, size.frame).items():
        ours: dict[str, Work] = {"functions": functools.partial(with_our_functions, paste)}
        yield from (row | setting for row in compared(f"{library}'s pasting", paste, ours, 2 * size.rounds, device))
    yield from (row | setting for row in _keypoint_rows(size, boxes, frames, device))
