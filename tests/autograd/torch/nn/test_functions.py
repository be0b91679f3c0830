"""`replace_functions`, against the real libraries. test_masks.py has its cropping of mask targets."""

import contextlib
import copy
import functools
import importlib
import inspect
import pickle
import subprocess
import sys
import types
from collections import Counter

import pytest
import torch
from pytest import importorskip
from torchvision.models.detection import KeypointRCNN, MaskRCNN, roi_heads, transform
from torchvision.ops import roi_align

import tricaffe
import tricaffe.torch as tc
from tests.support.frontends import Largest
from tests.support.switches import HAS_GPU
from tricaffe.torch import _executor
from tricaffe.torch.nn._swaps.handles import Handle
from tricaffe.torch.nn._swaps.operator import ROI_ALIGN

from .test_detectors import detectron2_model, mmdet_config, mmdet_sample
from .test_masks import HEIGHT, WIDTH, scene
from .test_poolers import detector

pytestmark = [pytest.mark.oldest, pytest.mark.gpu_check, pytest.mark.filterwarnings("ignore:.*torch.jit")]
DEVICE = "cuda" if HAS_GPU else "cpu"
BOTH = {"roi_align": 1, "roi_align_backward": 1}


@pytest.fixture
def ran(monkeypatch):
    """Counts our ops as they run, by name. A dispatch mode would not see those inside another operator."""
    counts, path_of = Counter(), _executor.path_of

    def counting(primitive, device):
        counts[primitive.name] += 1
        return path_of(primitive, device)

    monkeypatch.setattr(_executor, "path_of", counting)
    return counts


def inputs(dtype=torch.float32):
    rois = torch.tensor([[1, 1.3, 2.2, 15.9, 11.1], [0, -4.4, 3.1, 9.7, 30.3]], device=DEVICE)
    return torch.randn(2, 3, 9, 11, device=DEVICE).to(dtype).requires_grad_(), rois


def pool(x, rois):
    return roi_align(x, rois, (3, 2), 0.5, 2, True)


def step(function, x, rois):
    out = function(x, rois)
    return out, *torch.autograd.grad(out.sin().sum(), x)


@pytest.mark.parametrize("options", [(2,), ((3, 2), 0.5, 2, True), (4, 0.25, 0)], ids=str)
@pytest.mark.parametrize("listed", [False, True])
def test_a_function_that_was_imported_before_is_ours_and_then_theirs_again(ran, options, listed):
    x, rois = inputs()
    arguments = (lambda x, rois: roi_align(x, rois, *options)), x, [*rois[:, None, 1:]] if listed else rois
    theirs = step(*arguments)
    with tc.nn.replace_functions():
        torch.testing.assert_close(step(*arguments), theirs)
        with torch.inference_mode():
            torch.testing.assert_close(arguments[0](x, arguments[2]), theirs[0])
    torch.testing.assert_close(step(*arguments), theirs)
    assert ran == BOTH | {"roi_align": 2}


def test_under_autocast(ran):
    with torch.autocast(DEVICE, torch.bfloat16):
        theirs = step(pool, *(given := inputs(torch.bfloat16)))
        with tc.nn.replace_functions():
            torch.testing.assert_close(step(pool, *given), theirs, rtol=2**-7, atol=1e-3)
    assert ran == BOTH


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kind", ["compile", "export", "script", "trace"])
def test_a_graph_runs_ours_while_the_swap_lasts_and_does_not_need_it(ran, kind, autocast):
    class Pool(torch.nn.Module):
        def forward(self, x, rois):
            return roi_align(x, rois, (3, 2), 0.5, 2, True)

    given = inputs()
    theirs = step(pool, *given)
    torch.compiler.reset()
    with torch.autocast(DEVICE, enabled=autocast):
        with tc.nn.replace_functions():
            graph = {
                "compile": lambda: torch.compile(pool, backend="aot_eager", fullgraph=True),
                "export": lambda: torch.export.export(Pool(), given).module(),
                "script": lambda: torch.jit.script(Pool()),
                "trace": lambda: torch.jit.trace(pool, given),
            }[kind]()
            ran.clear()
            torch.testing.assert_close(step(graph, *given), theirs)
        assert ran == BOTH
        torch.testing.assert_close(step(graph, *given), theirs)
    assert ran == BOTH


@pytest.mark.parametrize("on_a_gpu", [False, True])
def test_deterministic_mode(ran, request, on_a_gpu):
    """On a GPU, torchvision calls its formula in place of its operator."""
    module, given = importlib.import_module("torchvision.ops.roi_align"), inputs()
    theirs, formula = step(pool, *given), module._roi_align
    torch.use_deterministic_algorithms(True)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    with pytest.MonkeyPatch.context() as change, tc.nn.replace_functions():
        if on_a_gpu:
            change.setattr(module, "_has_ops", lambda: False)  # which has the same effect
        torch.testing.assert_close(step(pool, *given), theirs)
    assert ran == BOTH and module._roi_align is formula


def test_a_torchvision_without_the_private_names_keeps_its_own(ran, monkeypatch):
    tc.nn.replace_functions().remove()  # the process's own kernels are registered only once
    monkeypatch.delattr(importlib.import_module("torchvision.ops.roi_align"), "_roi_align")
    monkeypatch.setattr("tricaffe.torch.nn._swaps.operator.TORCHVISION", types.SimpleNamespace(backward="renamed"))
    with Handle("a test", [type(ROI_ALIGN[0])("torchvision.ops", "roi_align"), ROI_ALIGN[1]]) as handle:
        step(pool, *inputs())
        assert ran == {"roi_align": 1} and "_roi_align" not in repr(handle)


def test_in_deterministic_mode_what_ours_cannot_serve_goes_to_torchvision(ran, monkeypatch):
    module, (x, rois) = importlib.import_module("torchvision.ops.roi_align"), inputs()
    theirs = inspect.unwrap(module._roi_align)(x, rois, 1.0, 1, 1, 300, False)
    monkeypatch.setattr(module, "_has_ops", lambda: False)
    monkeypatch.setattr(module, "_roi_align", module._roi_align)  # its first call replaces it
    monkeypatch.setattr(torch, "compile", lambda function, **_: lambda *x: function(*x))
    with tc.nn.replace_functions():
        torch.testing.assert_close(roi_align(x, rois, 1, 1.0, 300), theirs)
        assert not ran
        pool(x, rois)
    assert ran == {"roi_align": 1}


SWITCHING = """
import threading, torch, torchvision, tricaffe.torch as tc
torch.set_num_threads(1)
x, rois = torch.randn(1, 8, 32, 32, requires_grad=True), torch.tensor([[0.0, 1, 2, 28, 29]]).repeat(40, 1)
def step():
    return torch.autograd.grad(torchvision.ops.roi_align(x, rois, 7).sum(), x)
wanted, steps = step(), []
with tc.nn.replace_functions():
    step()
def work():
    for _ in range(300):
        steps.append(torch.testing.assert_close(step(), wanted, rtol=1e-3, atol=1e-3))
threads = [threading.Thread(target=work) for _ in range(3)]
[x.start() for x in threads]
while any(x.is_alive() for x in threads):
    with tc.nn.replace_functions():
        threads[0].join(1e-4)
assert len(steps) == 900
"""


@pytest.mark.slow
def test_swapping_while_other_threads_pool():
    subprocess.run([sys.executable, "-c", SWITCHING], check=True)


def test_a_handle_swaps_in_each_with_and_says_what(ran):
    handle, (x, rois) = tc.nn.replace_functions(), inputs()
    for _ in range(2):
        with handle:
            with handle:
                assert "torchvision.ops.roi_align, " in repr(handle) and "roi_heads.heatmaps_to_keypoints" in repr(
                    handle
                )
            pool(x, rois)
        pool(x, rois)
    assert ran == {"roi_align": 2} and repr(handle) == "<replace_functions handle: removed>"


def test_swapped_functions_keep_their_names_and_can_be_pickled():
    def functions():
        return roi_heads.project_masks_on_boxes, roi_heads.heatmaps_to_keypoints, transform.paste_masks_in_image

    theirs = functions()
    with tc.nn.replace_functions():
        for a, b in zip(functions(), theirs, strict=True):
            assert a is not b and (a.__name__, a.__doc__, inspect.signature(a)) == (
                b.__name__,
                b.__doc__,
                inspect.signature(b),
            )
        stored = pickle.dumps(functions())
        assert pickle.loads(stored) == functions()
    assert pickle.loads(stored) == theirs


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_what_ours_cannot_serve_goes_to_torchvision(ran):
    x, rois = (y.detach().cpu() for y in inputs())
    quantized = [torch.quantize_per_tensor(y, 0.25, 64, torch.quint8) for y in (x[:1], rois[1:])]

    def calls():
        with tricaffe.portable():
            portable = pool(x, rois)
        with pytest.raises(RuntimeError):
            pool(x.int(), rois.int())
        return portable, pool(*quantized).int_repr(), roi_align(x, rois, 1, 1.0, 300), roi_align(x, rois, 1, 0.0)

    theirs = calls()
    with tc.nn.replace_functions():
        torch.testing.assert_close(calls(), theirs)
        assert not ran
        with pytest.raises(ValueError, match="batch index in"):  # where theirs reads out of bounds
            pool(x, rois + 2)


def test_replace_poolers_names_it():
    with pytest.raises(ValueError, match=r"tc\.nn\.replace_functions\(\)"):
        tc.nn.replace_poolers(torch.nn.Linear(1, 1))


def predictions(count=40):
    """Smooth masks, and boxes within the image, of which some have no width or height."""
    masks = torch.nn.functional.interpolate(4 * torch.randn(count, 1, 4, 4), (14, 14), mode="bicubic").sigmoid()
    boxes = scene(count)[1].clamp(min=0).minimum(torch.tensor([WIDTH, HEIGHT] * 2) - 0.01)
    boxes[1:2] = torch.tensor([7.2, 9.1, 7.2, 30.4])
    return masks, boxes


def before_and_after(ran, work, pastes=1, op="paste_masks"):
    theirs = work()
    with tc.nn.replace_functions():
        ours = work()
    count = ran.pop(op, 0)
    assert count if pastes is None else count == pastes
    return ours, theirs


@pytest.mark.parametrize("count", [40, 0])
@pytest.mark.parametrize(("padding", "pastes"), [(1, 1), (2, 1), (0, 0)])
@pytest.mark.parametrize("owner", [roi_heads, transform], ids=["roi_heads", "transform"])
def test_torchvisions_pasting(ran, owner, padding, pastes, count):
    given = *(x.to(DEVICE) for x in predictions(count)), (HEIGHT, WIDTH), padding
    torch.testing.assert_close(*before_and_after(ran, lambda: owner.paste_masks_in_image(*given), pastes))


def test_torchvisions_pasting_of_boxes_with_scores_on_a_tensor_of_sides(ran):
    masks, boxes = predictions()
    given = masks, torch.nn.functional.pad(boxes, (0, 1), value=0.9), torch.tensor([HEIGHT, WIDTH])
    torch.testing.assert_close(*before_and_after(ran, lambda: transform.paste_masks_in_image(*given)))


def test_a_paste_is_float32_where_autocast_widens_the_resize(ran, monkeypatch):
    """CUDA's autocast does, and here a CPU is made to."""
    if not HAS_GPU:
        resize = torch._C._nn.upsample_bilinear2d
        monkeypatch.setattr(torch._C._nn, "upsample_bilinear2d", lambda x, *rest: resize(x.float(), *rest))
    masks, boxes = (x.to(DEVICE) for x in predictions())
    with torch.autocast(DEVICE, torch.bfloat16):
        both = before_and_after(ran, lambda: transform.paste_masks_in_image(masks.bfloat16(), boxes, (HEIGHT, WIDTH)))
    torch.testing.assert_close(*both)
    assert both[0].dtype == torch.float32


def keypoints_before_and_after(ran, work, calls=1):
    return before_and_after(ran, work, calls, "locate_keypoints")


@pytest.mark.parametrize("count", [40, 0])
@pytest.mark.parametrize("library", ["torchvision.models.detection.roi_heads", "detectron2.structures"])
def test_keypoints(ran, library, count):
    owner, given = importorskip(library), (torch.randn(count, 3, 14, 14).to(DEVICE), predictions(count)[1].to(DEVICE))
    both = keypoints_before_and_after(ran, lambda: owner.heatmaps_to_keypoints(*given))
    torch.testing.assert_close(*both, rtol=1e-5, atol=1e-4)


def test_keypoints_that_need_a_gradient_are_traced_or_have_16_bit_boxes_are_torchvisions(ran):
    maps, boxes = torch.randn(3, 2, 5, 5), predictions(3)[1]

    def scores(maps, boxes):
        return roi_heads.heatmaps_to_keypoints(maps, boxes)[1]

    def work():
        traced = torch.jit.trace(scores, (maps, boxes), check_trace=False)(maps, boxes)
        with tricaffe.portable():
            portable = scores(maps, boxes)
        return traced, portable, step(scores, maps.clone().requires_grad_(), boxes), scores(maps, boxes.half())

    torch.testing.assert_close(*keypoints_before_and_after(ran, work, 0))


@pytest.mark.parametrize("scripted", [False, True])
def test_a_torchvision_keypoint_rcnn_predicts_alike(ran, scripted):
    model, images = detector(KeypointRCNN), [torch.rand(3, 90, 120).double()]
    model.roi_heads.detections_per_img = 3
    with torch.no_grad():
        work = (lambda: torch.jit.script(model)(images)[1]) if scripted else lambda: model(images)
        ours, theirs = keypoints_before_and_after(ran, work, 1 - scripted)
    torch.testing.assert_close(ours, theirs)
    assert theirs[0]["keypoints"].shape == (3, 17, 3)


def test_a_detectron2_keypoint_rcnn_predicts_alike(ran):
    model = detectron2_model("COCO-Keypoints/keypoint_rcnn_R_50_FPN_1x.yaml").eval()
    model.roi_heads.box_predictor.test_score_thresh, model.roi_heads.box_predictor.test_topk_per_image = 0, 5
    batch = [{"image": 255 * torch.rand(3, 160, 192), "height": 200, "width": 240}]
    with torch.no_grad():
        ours, theirs = (x[0]["instances"].pred_keypoints for x in keypoints_before_and_after(ran, lambda: model(batch)))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    assert theirs.shape == (5, 17, 3)


def test_a_paste_that_needs_a_gradient_is_traced_or_is_scripted_is_torchvisions(ran):
    masks, boxes = predictions(3)

    def paste(masks, boxes):
        return transform.paste_masks_in_image(masks, boxes, (HEIGHT, WIDTH))

    def work():
        scripted = torch.jit.script(transform.paste_masks_in_image)(masks, boxes, (HEIGHT, WIDTH))
        traced = torch.jit.trace(paste, (masks, boxes), check_trace=False)(masks, boxes)
        return scripted, traced, step(paste, masks.clone().requires_grad_(), boxes)

    torch.testing.assert_close(*before_and_after(ran, work, 0))


def test_a_wrapper_around_ours_passes_calls_on_once_it_is_removed(ran, monkeypatch):
    masks, *rest = *predictions(3), (HEIGHT, WIDTH)
    monkeypatch.setattr(transform, "paste_masks_in_image", transform.paste_masks_in_image)  # undone at the end
    with tc.nn.replace_functions():
        transform.paste_masks_in_image = functools.partial(transform.paste_masks_in_image)
    theirs = transform.paste_masks_in_image(masks, *rest)
    with tc.nn.replace_functions():
        assert torch.equal(transform.paste_masks_in_image(masks.requires_grad_(), *rest), theirs)
    assert not ran


def test_a_compiled_paste(ran):
    def paste():
        return transform.paste_masks_in_image(*given, (HEIGHT, WIDTH))

    given = predictions(3)
    theirs = paste()
    torch.compiler.reset()
    with tc.nn.replace_functions():
        torch.testing.assert_close(torch.compile(paste, backend="aot_eager", fullgraph=True)(), theirs)
    assert ran == {"paste_masks": 1}


@pytest.mark.parametrize("scripted", [False, True])
def test_a_torchvision_mask_rcnn_predicts_alike(ran, scripted):
    model, images = detector(MaskRCNN).float(), [torch.rand(3, 90, 120)]
    model.roi_heads.detections_per_img = 5
    with torch.no_grad():
        work = (lambda: torch.jit.script(model)(images)[1]) if scripted else lambda: model(images)
        ours, theirs = before_and_after(ran, work, 1 - scripted)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    assert ran == {"roi_align": 2} and theirs[0]["masks"].shape == (5, 1, 90, 120)


def assert_same_masks(ours, theirs, soft, threshold=0.5):
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    assert theirs.any() and not ((ours != theirs) & (abs(soft - threshold) > 1e-5)).any()


@pytest.mark.parametrize(("threshold", "pastes"), [(0.5, 1), (0.8, 1), (0.2, 0), (0, 0), (-1, 0)])
def test_detectron2s_pasting(ran, threshold, pastes):
    layers, structures = importorskip("detectron2.layers"), importorskip("detectron2.structures")
    masks, boxes = predictions()
    soft, given = tc.paste_masks(masks[:, 0], boxes, (HEIGHT, WIDTH)), (structures.Boxes(boxes), (HEIGHT, WIDTH))
    ran.clear()
    both = before_and_after(ran, lambda: layers.paste_masks_in_image(masks[:, 0], *given, threshold), pastes)
    assert_same_masks(*both, soft, threshold)
    empty = before_and_after(ran, lambda: layers.paste_masks_in_image(masks[:0, 0], boxes[:0], given[1]), 0)
    torch.testing.assert_close(*empty)


def test_a_detectron2_value_of_exactly_the_threshold_is_on(ran):
    layers, given = importorskip("detectron2.layers"), (torch.full((1, 1, 1), 0.5), torch.tensor([[1.0, 0, 2, 1]]))
    ours, theirs = before_and_after(ran, lambda: layers.paste_masks_in_image(*given, (1, 3)))
    assert ours.tolist() == theirs.tolist() == [[[False, True, False]]]


@pytest.mark.parametrize("skip_empty", [False, True])
def test_mmdets_pasting(ran, skip_empty):
    head, (masks, boxes) = importorskip("mmdet.models.roi_heads.mask_heads.fcn_mask_head"), predictions()
    for rows in (slice(None), *(slice(i, i + 1) for i in range(12))):
        given = masks[rows], boxes[rows], HEIGHT, WIDTH, skip_empty
        ours, theirs = before_and_after(ran, lambda given=given: head._do_paste_mask(*given))
        torch.testing.assert_close(ours[0], theirs[0], rtol=0, atol=2e-4)  # theirs rounds a small box's grid
        assert ours[1] == theirs[1]


@pytest.mark.parametrize(
    ("first", "threshold", "pastes"), [(2, 0.5, 1), (2, 0.2, 10), (1, 0.5, 11)], ids=["whole", "low", "flat"]
)
@pytest.mark.parametrize(("rescale", "agnostic"), [(True, False), (False, True)])
def test_an_mmdet_head_pastes_in_one_call_where_it_can(ran, rescale, agnostic, first, threshold, pastes):
    head = importorskip("mmdet.models").FCNMaskHead(class_agnostic=agnostic)
    config = importorskip("mmengine").ConfigDict(mask_thr_binary=threshold)
    masks, boxes = predictions(12)
    boxes[2:, 2:] += 1
    logits, labels = torch.cat([masks.logit(1e-6), -masks.logit(1e-6)], 1)[first:], torch.arange(first, 12) % 2
    image = {"ori_shape": (HEIGHT, WIDTH), "scale_factor": (1.1, 1.3)}

    def work():
        own = boxes[first:].clone()
        return head._predict_by_feat_single(logits, own, labels, image, config, rescale), own

    ours, theirs = before_and_after(ran, work, pastes)
    assert ours[0].shape == theirs[0].shape and (ours[0] != theirs[0]).sum() <= 1 < theirs[0].sum()
    assert torch.equal(ours[1], theirs[1])


def few_differ(ours, theirs):
    """Untrained, a model's masks all lie near the threshold."""
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    assert theirs.sum() > 1000 and (ours != theirs).sum() <= 1e-4 * theirs.sum()


def test_a_detectron2_mask_rcnn_predicts_alike(ran):
    model, batch = detectron2_model().eval(), [{"image": 255 * torch.rand(3, 160, 192), "height": 200, "width": 240}]
    model.roi_heads.box_predictor.test_score_thresh = 0
    torch.nn.init.normal_(model.roi_heads.mask_head.predictor.weight)
    with torch.no_grad():
        ours, theirs = (x[0]["instances"] for x in before_and_after(ran, lambda: model(batch)))
    few_differ(ours.pred_masks, theirs.pred_masks)
    assert ran["roi_align"]


def test_an_mmdet_mask_rcnn_predicts_alike(ran):
    config, images = mmdet_config(), torch.randn(1, 3, 160, 192)
    config.test_cfg.rcnn.update(score_thr=0, max_per_img=20)
    with importorskip("mmengine").DefaultScope.overwrite_default_scope("mmdet"):
        model = importorskip("mmdet.registry").MODELS.build(config).eval()
    torch.nn.init.normal_(model.roi_head.mask_head.conv_logits.weight)

    def predicted():
        (sample := mmdet_sample()).set_metainfo({"ori_shape": (200, 240), "scale_factor": (0.8, 0.8)})
        with torch.no_grad():
            return model(images, [sample], mode="predict")[0].pred_instances.masks

    few_differ(*before_and_after(ran, predicted, None))


def test_detectron2_copies_no_mask_for_each_proposal():
    kind, (masks, boxes, index) = importorskip("detectron2.structures").BitMasks, scene()
    foreground = torch.arange(40) % 3 == 0
    with tc.nn.replace_mask_targets():
        theirs = kind(masks)[index][foreground].crop_and_resize(boxes[foreground], 14)
    with tc.nn.replace_functions(), Largest() as largest:
        picked = kind(masks)[index][foreground]
        assert (len(picked), picked.device, picked.image_size) == (14, masks.device, (HEIGHT, WIDTH))
        assert torch.equal(picked.crop_and_resize(boxes[foreground], 14), theirs)
    assert largest.elements == masks.numel()


@pytest.mark.parametrize("swapped", [False, True])
def test_detectron2s_picked_masks_behave_as_a_copy(swapped):
    kind, (masks, _, index) = importorskip("detectron2.structures").BitMasks, scene()
    wanted = masks[index]
    with tc.nn.replace_functions():
        picked = [kind(masks)[index] for _ in range(7)]
    masks.zero_()
    with tc.nn.replace_functions() if swapped else contextlib.nullcontext():
        found = [pickle.loads(pickle.dumps(picked[0])), copy.deepcopy(picked[1]), kind.cat(picked[2:3]), picked[3][:]]
        assert all(torch.equal(x.tensor, wanted) for x in [*found, picked[4].to("cpu")]) and type(found[0]) is kind
        assert torch.equal(picked[5][7].tensor[0], wanted[7])
        picked[6].tensor[0] = True
        assert picked[6][torch.zeros(50).long()].tensor.all()


def test_detectron2s_targets_compile_whole():
    kind, (masks, boxes, index) = importorskip("detectron2.structures").BitMasks, scene()

    def targets():
        return kind(masks)[index].crop_and_resize(boxes, 14)

    with tc.nn.replace_functions():
        assert torch.equal(torch.compile(targets, backend="eager", fullgraph=True)(), targets())
        assert repr(kind(masks)[index]) == "BitMasks(num_instances=40)"
