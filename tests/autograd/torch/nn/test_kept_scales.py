"""What `MultiScaleRoIAlign` remembers of the scales that it infers."""

import copy
import io
import math
import warnings

import numpy as np
import pytest
import torch
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator

import tricaffe.torch as tc

from .test_poolers import NAMES, SCALES, SMALL, boxes_for, pyramid

pytestmark = [pytest.mark.filterwarnings("ignore:.*torch.jit", "error:MultiScaleRoIAlign"), pytest.mark.oldest]


def pooler(**options):
    return tc.nn.MultiScaleRoIAlign(NAMES, 2, **SMALL, **options)


def check(module, side, factor=1, canvas=(128, 128)):
    """An image with this side, on the canvas, is pooled at `factor` times the true scales."""
    x, boxes = pyramid([canvas]), boxes_for([canvas])
    expected = tc.multiscale_roi_align(list(x.values()), boxes, 2, [factor * scale for scale in SCALES], **SMALL)
    torch.testing.assert_close(module(x, boxes, [(side, side)]), expected)


def reloaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_without_keeping_each_call_stands_alone():
    module = pooler(keep_scales=False)
    check(module, 128)
    check(module, 120)
    with pytest.warns(UserWarning, match=r"\[0.25, 0.125, 0.0625\].*\[0.5, 0.25, 0.125\].*pass scales"):
        check(module, 64, 2)
    check(module, 128)


def test_the_coarsest_reading_is_kept():
    module = pooler()
    check(module, 64, 2)
    with pytest.warns(UserWarning, match="pass scales$"):
        check(module, 128)
    for same in (module, copy.deepcopy(module), reloaded(module)):
        check(same, 64)


STORIES = {  # each call's image, its maps' sides, the strides that it must use, and whether it warns
    "a padded canvas": [((900, 1024), [(64, 64)], [16], False), ((400, 600), [(64, 64)], [16], False)],
    "a padded image first": [
        ((400, 600), [(64, 64)], [8], True),
        ((900, 1024), [(64, 64)], [16], True),
        ((400, 600), [(64, 64)], [16], False),
    ],
    "a revision": [
        ((512, 512), [(64, 64)], [8], False),
        ((1024, 512), [(64, 64)], [16], True),
        ((512, 512), [(64, 64)], [16], False),
        ((2048, 512), [(64, 64)], [32], True),
    ],
    "(width, height) first": [
        ((1333, 800), [(200, 336)], [8], True),
        ((1333, 800), [(200, 336)], [8], False),
        ((800, 1333), [(200, 336)], [4], True),
        ((400, 600), [(200, 336)], [4], False),
    ],
    "unpadded convolutions": [
        ((640, 640), [(39, 39)], [16], False),
        ((32, 1200), [(1, 74)], [16], False),
        ((32, 32), [(1, 1)], [16], False),
        ((640, 640), [(39, 39)], [16], False),
    ],
    "a stride of 14": [((448, 672), [(32, 48)], [16], True), ((448, 448), [(32, 32)], [16], False)],
    "a flat image first": [((32, 1200), [(1, 74)], [16], False)],
    "a tiny image first": [((32, 32), [(1, 1)], [32], False), ((640, 640), [(39, 39)], [16], True)],
    "only short sides": [((64, 64), [(4, 4)], [16], False), ((40, 40), [(6, 6)], [16], False)],
    "a coarse map whose first long side is padding": [
        ((64, 64), [(16, 16), (8, 8), (4, 4)], [4, 8, 16], False),
        ((64, 64), [(32, 32), (16, 16), (8, 8)], [4, 8, 16], False),
    ],
    "a revision reaches a short map": [
        ((64, 64), [(32, 32), (16, 16), (8, 8)], [2, 4, 8], False),
        ((64, 64), [(16, 16), (8, 8), (4, 4)], [4, 8, 16], True),
    ],
}
WAYS = {
    "eager": lambda module: module,
    "scripted": torch.jit.script,
    "compiled": lambda module: torch.compile(module, fullgraph=True, backend="eager"),
    "dynamic": lambda module: torch.compile(module, fullgraph=True, backend="eager", dynamic=True),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("story", STORIES)
def test_every_way_of_running_reads_alike(story, way, capfd):
    torch.compiler.reset()
    module, boxes = WAYS[way](pooler()), boxes_for([None])
    for image, sides, strides, warns in STORIES[story]:
        x = {name: torch.randn(1, 1, *size).double() for name, size in zip(NAMES, sides, strict=False)}
        with warnings.catch_warnings(record=True, action="always") as caught:
            pooled = module(x, boxes, [image])
        wanted = tc.multiscale_roi_align(list(x.values()), boxes, 2, [1 / stride for stride in strides], **SMALL)
        torch.testing.assert_close(pooled, wanted)
        assert ("".join(str(x.message) for x in caught) + capfd.readouterr().err).count("pass scales") == warns


@pytest.mark.parametrize("way", ["eager", "scripted", "compiled"])
def test_a_call_that_raises_changes_no_scale(way):
    torch.compiler.reset()
    module, boxes = WAYS[way](pooler()), boxes_for([None])
    check(module, 128)
    with pytest.raises((ValueError, RuntimeError)):
        module(pyramid([(128, 128)]), boxes * 3, [(1024, 1024)])
    check(module, 128)


@pytest.mark.parametrize("way", ["eager", "scripted", "compiled"])
def test_image_shapes_as_width_and_height_raise_and_change_nothing(way):
    torch.compiler.reset()
    module, x, boxes = WAYS[way](pooler()), pyramid([(96, 192)]), boxes_for([None])
    wanted = module(x, boxes, [(96, 192)])
    with pytest.raises((ValueError, RuntimeError), match=r"only as \(width, height\)"):
        module(x, boxes, [(192, 96)])
    assert torch.equal(module(x, boxes, [(96, 192)]), wanted)


def test_kept_scales_are_shown_and_can_be_forgotten():
    module = pooler()
    check(module, 128)
    assert "kept={'0': 0.25, '1': 0.125, '2': 0.0625}" in repr(module)
    module.scales = None
    assert repr(module) == repr(pooler())
    check(module, 64, 2)


@pytest.mark.parametrize("kind", [np.int16, np.uint8, np.float16, lambda x: torch.tensor(x, dtype=torch.int16)])
def test_image_sizes_of_a_narrow_type(kind):
    check(pooler(), kind(250), canvas=(256, 256))


@pytest.mark.parametrize("side", [math.inf, math.nan, torch.tensor(math.inf), 1e300])
def test_an_image_size_that_is_not_finite(side):
    with pytest.raises(ValueError, match="image_shapes must list a positive, finite"):
        check(pooler(), side)


def test_scales_are_kept_by_the_maps_name():
    module, x, boxes = pooler(), pyramid([(128, 128)]), boxes_for([(128, 128)])
    for names in (["1", "2"], ["0", "1"], NAMES):
        some = {name: x[name] for name in names}
        torch.testing.assert_close(module(some, boxes, [(128, 128)]), pooler()(some, boxes, [(128, 128)]))


@pytest.mark.parametrize("keep", [False, True])
def test_a_scripted_pooler_keeps_and_warns_alike(keep, capfd):
    module = torch.jit.script(pooler(keep_scales=keep))
    check(module, 64, 2)
    with warnings.catch_warnings(record=True, action="always") as caught:
        check(module, 128)
    assert "pass scales" in "".join(str(x.message) for x in caught) + capfd.readouterr().err
    torch.jit.save(module, file := io.BytesIO())
    check(torch.jit.load(io.BytesIO(file.getvalue())), 64, 1 if keep else 2)


def test_a_symbolic_trace_takes_the_kept_scales():
    module = pooler()
    check(torch.fx.symbolic_trace(module), 64, 2)
    check(module, 128)
    check(torch.fx.symbolic_trace(module), 64)


def test_padding_compiles_nothing_new():
    torch.compiler.reset()
    module = pooler()
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for _ in range(2):
        check(compiled, 300, canvas=(320, 416))
    with torch.compiler.set_stance("fail_on_recompile"):
        for side in (40, 100, 200):
            check(compiled, side, canvas=(256, 224))
            check(module, side, canvas=(256, 224))


class Padded(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.pooler = pooler()

    def forward(self, image, x, boxes):
        return self.pooler(x, boxes, [image.shape[-2:]])


@pytest.mark.parametrize("strict", [False, True])
def test_kept_scales_export_over_a_range_of_sizes(strict):
    def inputs(image, canvas):
        return torch.zeros(image), {name: x.detach() for name, x in pyramid([canvas]).items()}, boxes_for([canvas])

    model, example = Padded(), inputs((120, 150), (128, 160))
    model(*example)
    sides = {name: {axis: torch.export.Dim(f"map{name}_{axis}", min=2, max=512) for axis in (2, 3)} for name in NAMES}
    image = [torch.export.Dim(name, min=8, max=2048) for name in ("height", "width")]
    exported = torch.export.export(model, example, dynamic_shapes=(image, sides, [None]), strict=strict).module()
    for sizes in (((40, 50), (256, 256)), ((500, 300), (512, 320))):
        other = inputs(*sizes)
        torch.testing.assert_close(exported(*other), pooler(scales=SCALES)(*other[1:], []))


@pytest.mark.parametrize("keep", [False, True])
def test_restore_poolers_carries_kept_scales_back(keep):
    model = torch.nn.Sequential(pooler(keep_scales=keep))
    check(model[0], 128)
    check(tc.nn.restore_poolers(model)[0], 64, 1 if keep else 2)


def test_a_swapped_detector_matches_on_a_padded_canvas():
    backbone = torch.nn.Conv2d(3, 4, 16, stride=16)
    backbone.out_channels = 4
    options = {"rpn_anchor_generator": AnchorGenerator(((32,),), ((1.0,),)), "box_batch_size_per_image": 8}
    theirs = detection.FasterRCNN(backbone, 2, min_size=(128, 256), size_divisible=256, **options).double()
    ours = tc.nn.replace_poolers(copy.deepcopy(theirs))
    images = [torch.rand(3, 64, 64, dtype=torch.float64)]
    targets = [{"boxes": torch.tensor([[8.0, 10, 40, 50]], dtype=torch.float64), "labels": torch.tensor([1])}]
    for side in (256, 128):
        losses = []
        for model in (ours, theirs):
            torch.manual_seed(0)
            model.transform.min_size = (side,)
            losses.append(model(images, targets))
        torch.testing.assert_close(*losses)
