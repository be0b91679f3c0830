"""What `MultiScaleRoIAlign` remembers of the scales that it infers."""

import copy
import io
import warnings

import pytest
import torch
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator

import tricaffe.torch as tc

from .test_poolers import NAMES, SCALES, SMALL, boxes_for, pyramid

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "error:MultiScaleRoIAlign")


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


def test_by_default_each_call_is_read_and_the_first_change_warns():
    module = pooler()
    check(module, 128)
    check(module, 120)
    with pytest.warns(UserWarning, match=r"\[0.25, 0.125, 0.0625\].*\[0.5, 0.25, 0.125\].*keep_scales=True"):
        check(module, 64, 2)
    check(module, 128)


def test_the_coarsest_reading_is_kept():
    module = pooler(keep_scales=True)
    check(module, 64, 2)
    with pytest.warns(UserWarning, match="pass scales$"):
        check(module, 128)
    for same in (module, copy.deepcopy(module), reloaded(module)):
        check(same, 64)


def test_scales_are_kept_by_the_maps_name():
    module, x, boxes = pooler(keep_scales=True), pyramid([(128, 128)]), boxes_for([(128, 128)])
    for names in (["1", "2"], ["0", "1"], NAMES):
        some = {name: x[name] for name in names}
        torch.testing.assert_close(module(some, boxes, [(128, 128)]), pooler()(some, boxes, [(128, 128)]))


def test_a_pooler_pickled_before_the_option_reads_each_call():
    old = pooler()
    old._options = tuple(name for name in old._options if name != "keep_scales")
    del old.keep_scales, old._seen, old._warned
    module = reloaded(old)
    check(module, 128)
    with pytest.warns(UserWarning):
        check(module, 64, 2)
    assert "keep_scales=False" in repr(module)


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
    module = pooler(keep_scales=True)
    check(torch.fx.symbolic_trace(module), 64, 2)
    check(module, 128)
    check(torch.fx.symbolic_trace(module), 64)


def test_compiled_code_keeps_its_first_reading_and_then_compiles_no_more():
    torch.compiler.reset()
    module = pooler(keep_scales=True)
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
        self.pooler = pooler(keep_scales=True)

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
