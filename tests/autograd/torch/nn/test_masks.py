"""`replace_mask_targets`, against the real libraries. `make test-detectors` installs detectron2 and mmdetection."""

import contextlib
import sys

import numpy as np
import pytest
import torch
from pytest import importorskip
from torchvision.models.detection import MaskRCNN, roi_heads

import tricaffe.torch as tc
from tests.support.frontends import Recorder

from .test_poolers import detector

HEIGHT, WIDTH = 60, 83


def scene(count=40):
    """Three masks of blobs, and boxes on them. Some are tiny or empty, and some reach past the edge."""
    masks = torch.nn.functional.interpolate(torch.randn(1, 3, 7, 9), (HEIGHT, WIDTH), mode="bicubic")[0] > 0
    low, sides = torch.rand(count, 2) * 60 - 6, 2 ** (8 * torch.rand(count, 2) - 2)
    sides[:1] = 0
    return masks, torch.cat([low, low + sides], 1), torch.randint(3, (count,))


def before_and_after(crop):
    """Also checks that our op ran, and returns the type of the masks that it got."""
    theirs = crop()
    with tc.nn.replace_mask_targets(), Recorder() as recorder:
        ours = crop()
    ((_, arguments),) = recorder.calls
    return ours, theirs, arguments[3][0].dtype


@pytest.mark.parametrize(
    ("mask_type", "box_type", "read_as"),
    [
        (torch.uint8, torch.float32, torch.uint8),
        (torch.bool, torch.float32, torch.bool),
        (torch.int64, torch.float32, torch.float32),
        (torch.float16, torch.float32, torch.float32),
        (torch.uint8, torch.float64, torch.float64),
    ],
    ids=str,
)
@pytest.mark.parametrize("count", [40, 0])
def test_torchvision(mask_type, box_type, read_as, count):
    masks, boxes, index = scene(count)
    inputs = masks.to(mask_type), boxes.to(box_type), index, 14
    ours, theirs, read = before_and_after(lambda: roi_heads.project_masks_on_boxes(*inputs))
    torch.testing.assert_close(ours, theirs)
    assert read == read_as


def assert_same_targets(ours, theirs, soft):
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    assert not ((ours != theirs) & (abs(soft - 0.5) > 1e-5)).any()


@pytest.mark.parametrize("count", [40, 0])
def test_detectron2(count):
    structures, (masks, boxes, index) = importorskip("detectron2.structures"), scene(count)
    matched = structures.BitMasks(masks)[index]
    ours, theirs, read = before_and_after(lambda: matched.crop_and_resize(boxes, 14))
    rois = torch.cat([index[:, None], boxes], 1)
    soft = importorskip("detectron2.layers").ROIAlign(14, 1.0, 0)(masks[:, None].float(), rois)[:, 0]
    assert_same_targets(ours, theirs, soft)
    assert read == torch.bool
    with tc.nn.replace_mask_targets(), pytest.raises(ValueError, match="a row for each of the 3 masks"):
        structures.BitMasks(masks).crop_and_resize(boxes, 14)


@pytest.mark.parametrize("dtype", ["uint8", "bool", "float32"])
@pytest.mark.parametrize("given", [np.asarray, torch.as_tensor])
def test_mmdet(dtype, given):
    kind, (masks, boxes, index) = importorskip("mmdet.structures.mask").BitmapMasks, scene()
    bitmaps = kind(masks.numpy().astype(dtype), HEIGHT, WIDTH)

    def crop(binarize, bitmaps=bitmaps, count=40):
        result = bitmaps.crop_and_resize(given(boxes[:count]), (14, 9), given(index[:count]), binarize=binarize)
        assert (type(result), result.height, result.width) == (kind, 14, 9)
        return torch.from_numpy(result.to_ndarray())

    ours, soft, read = before_and_after(lambda: crop(False))
    torch.testing.assert_close(ours, soft)
    assert_same_targets(*before_and_after(lambda: crop(True))[:2], soft)
    assert read == getattr(torch, dtype)
    for empty in ({"count": 0}, {"bitmaps": kind([], HEIGHT, WIDTH)}):
        theirs = crop(True, **empty)
        with tc.nn.replace_mask_targets():
            torch.testing.assert_close(crop(True, **empty), theirs)


def half_on():
    """A mask, and a box whose one bin is exactly half on it. Unaligned, it would be wholly on it."""
    return (torch.arange(4) >= 2).expand(1, 4, 4).contiguous(), torch.tensor([[1.5, 1, 2.5, 2]])


def test_a_detectron2_target_of_exactly_a_half_is_on():
    masks, boxes = half_on()
    bitmasks = importorskip("detectron2.structures").BitMasks(masks.repeat(2, 1, 1))
    ours, theirs, _ = before_and_after(lambda: bitmasks.crop_and_resize(torch.cat([boxes, boxes - 0.25]), 1))
    assert ours.flatten().tolist() == theirs.flatten().tolist() == [True, False]


def test_an_mmdet_target_of_exactly_a_half_is_on():
    masks, boxes = half_on()
    bitmaps = importorskip("mmdet.structures.mask").BitmapMasks(masks.numpy(), 4, 4)
    arguments = torch.cat([boxes, boxes - 0.25]), (1, 1), torch.zeros(2).long()
    ours, theirs, _ = before_and_after(lambda: bitmaps.crop_and_resize(*arguments).masks)
    assert ours.ravel().tolist() == theirs.ravel().tolist() == [True, False]


def test_a_mask_rcnn_step_keeps_its_losses_and_leaves_torchvision_no_roi_align():
    model, (masks, _, _) = detector(MaskRCNN).float().train(), scene()
    boxes = torch.tensor([[3.0, 4, 50, 40], [20, 10, 80, 55], [5, 30, 30, 58]])
    inputs = [torch.rand(3, HEIGHT, WIDTH)], [{"boxes": boxes, "labels": torch.ones(3).long(), "masks": masks.byte()}]
    losses, calls = [], []
    for swapped in (False, True):
        torch.manual_seed(0)
        with tc.nn.replace_mask_targets() if swapped else contextlib.nullcontext(), torch.profiler.profile() as profile:
            losses.append((tc.nn.replace_poolers(model) if swapped else model)(*inputs))
        calls.append(any(event.name == "torchvision::roi_align" for event in profile.events()))
    torch.testing.assert_close(*losses)
    assert calls == [True, False]


def test_ours_stays_until_the_last_handle_is_removed():
    theirs = roi_heads.project_masks_on_boxes
    first, second = tc.nn.replace_mask_targets(), tc.nn.replace_mask_targets()
    first.remove()
    first.remove()
    assert roi_heads.project_masks_on_boxes is not theirs
    with pytest.raises(KeyError), second as handle:
        raise KeyError
    assert handle is second and roi_heads.project_masks_on_boxes is theirs


def test_removing_keeps_a_function_that_someone_has_put_in_since(monkeypatch):
    monkeypatch.setattr(roi_heads, "project_masks_on_boxes", roi_heads.project_masks_on_boxes)  # undone at the end
    with tc.nn.replace_mask_targets():
        roi_heads.project_masks_on_boxes = print
    assert roi_heads.project_masks_on_boxes is print


def test_it_imports_no_library(monkeypatch):
    for name in ("torchvision", "detectron2", "mmdet"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    with pytest.raises(ImportError, match="import torchvision, detectron2 or mmdet first"):
        tc.nn.replace_mask_targets()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_compiles_the_librarys_own():
    inputs = *scene(), 5
    with tc.nn.replace_mask_targets():
        scripted = torch.jit.script(roi_heads.project_masks_on_boxes)
    assert torch.equal(scripted(*inputs), roi_heads.project_masks_on_boxes(*inputs))
