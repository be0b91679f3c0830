"""Swapped poolers against the real detectron2, mmcv, mmdetection and mmrotate. Each test skips without its library.

This file needs neither Triton nor JAX.
"""

import contextlib
import copy
import io
import math
import re
import types
from pathlib import Path

import pytest
import torch
from pytest import importorskip
from torch.nn import Sequential

import tricaffe.torch as tc
from tests.support.frontends import Recorder
from tests.support.pages import ROOT

STRIDES = [4, 8, 16, 32]


def maps(images=2, dtype=torch.float32):
    return [torch.randn(images, 2, 256 // s, 320 // s, dtype=dtype).requires_grad_() for s in STRIDES]


def random_rois(rotated, half_turn=math.pi):
    """Sorted by image. They span the levels, and come within a few floats of each boundary from both sides."""
    near = torch.tensor([112.0, 224, 448])[:, None] * (1 + torch.arange(-24, 8) * 2.0**-24)
    sides = torch.cat([near.reshape(-1, 1).expand(-1, 2), 2 ** (3 + 6.5 * torch.rand(32, 2))])
    places = 200 * torch.rand(len(sides), 2) - 20
    images = (torch.arange(len(sides)) >= 50).float()[:, None]
    if rotated:
        return torch.cat([images, places, sides, half_turn * (2 * torch.rand(len(sides), 1) - 1)], 1)
    places[: near.numel()] = 0  # or the sides would be rounded
    return torch.cat([images, places, places + sides], 1)


def outcome(pooler, x, *arguments):
    y = pooler(x, *arguments)
    return y, torch.autograd.grad(y, x, torch.arange(y.numel(), dtype=y.dtype).view(y.shape).cos())


def options_in(model):
    return [(type(x), {k: v for k, v in vars(x).items() if not k.startswith("_")}) for x in model.modules()]


def is_ours(module):
    return type(module).__module__.startswith("tricaffe")


def compare(theirs, *inputs, replaced=True):
    """Through a pickle, and back to the original."""
    torch.save(tc.nn.replace_poolers(Sequential(copy.deepcopy(theirs))), file := io.BytesIO())
    model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert is_ours(model[0]) == replaced and any(map(is_ours, model.modules()))
    # Float32 places a sample to 1e-5 of a pixel. A wrong level is off by about 1.
    torch.testing.assert_close(outcome(model[0], *inputs), outcome(theirs, *inputs), rtol=1e-4, atol=1e-4)
    assert options_in(tc.nn.restore_poolers(model)[0]) == options_in(theirs)


def box_lists(kind):
    structures, rotated = importorskip("detectron2.structures"), kind == "ROIAlignRotated"
    rois = random_rois(rotated, 180)
    rois[-1, 3] = -30  # a negative area
    return [(structures.RotatedBoxes if rotated else structures.Boxes)(rois[rois[:, 0] == i, 1:]) for i in (0, 1)]


def detectron2_pooler(kind, levels=4, ratio=0):
    return importorskip("detectron2.modeling.poolers").ROIPooler(3, [1 / s for s in STRIDES[:levels]], ratio, kind)


every_kind = pytest.mark.parametrize("kind", ["ROIAlign", "ROIAlignV2", "ROIAlignRotated"])


@every_kind
@pytest.mark.parametrize(("levels", "ratio"), [(4, 0), (3, 2), (1, 0)])
def test_detectron2_pooler(kind, levels, ratio):
    boxes = box_lists(kind)
    if levels == 1:  # which would hand the negative area to a layer that refuses it
        boxes[1] = boxes[1][:-1]
    compare(detectron2_pooler(kind, levels, ratio), maps()[:levels], boxes)


@every_kind
def test_detectron2_pooler_without_boxes_or_images(kind):
    theirs = detectron2_pooler(kind)
    (ours,) = tc.nn.replace_poolers(Sequential(theirs))
    for inputs in ((maps(), [boxes[:0] for boxes in box_lists(kind)]), (maps(0), [])):
        torch.testing.assert_close(ours(*inputs), theirs(*inputs))


@every_kind
def test_detectron2_pooler_compiles_whole(kind):
    torch.compiler.reset()
    (ours,) = tc.nn.replace_poolers(Sequential(detectron2_pooler(kind)))
    inputs = maps(), box_lists(kind)
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(outcome(compiled, *inputs), outcome(ours, *inputs))


def test_detectron2_roi_pool_is_left_alone():
    model = Sequential(pool := detectron2_pooler("ROIPool"), detectron2_pooler("ROIAlign"))
    with pytest.warns(UserWarning, match=r":\n  model.0 \(ROIPooler\): its layers are RoIPool, and not all [^\n]*$"):
        assert tc.nn.replace_poolers(model)[0] is pool and not any(map(is_ours, pool.modules()))


@pytest.mark.parametrize(
    ("library", "name", "options"),
    [
        ("detectron2.layers", "ROIAlign", {}),
        ("detectron2.layers", "ROIAlign", {"aligned": False}),
        ("detectron2.layers", "ROIAlignRotated", {}),
        ("mmcv.ops", "RoIAlign", {}),
        ("mmcv.ops", "RoIAlign", {"pool_mode": "max", "aligned": False}),
        ("mmcv.ops", "RoIAlign", {"pool_mode": "max", "use_torchvision": True}),
        ("mmcv.ops", "RoIAlignRotated", {}),
        ("mmcv.ops", "RoIAlignRotated", {"clockwise": True, "aligned": False}),
    ],
)
@pytest.mark.parametrize("ratio", [0, 2])
def test_bare_layer(library, name, options, ratio):
    layer = getattr(importorskip(library), name)((2, 3), 0.125, ratio, **options)
    rois = random_rois("Rotated" in name, math.pi if "mmcv" in library else 180)
    compare(layer, maps(dtype=torch.float64)[1], rois.double())


def extractor(name, **layer):
    rotated = "Rotated" in name
    kind = getattr(importorskip(f"{'mmrotate' if rotated else 'mmdet'}.models.roi_heads.roi_extractors"), name)
    layer = {"type": "RoIAlignRotated" if rotated else "RoIAlign", "output_size": (2, 3)} | layer
    return kind(roi_layer=layer, out_channels=2, featmap_strides=STRIDES)


@pytest.mark.parametrize(
    ("name", "layer", "factor"),
    [
        ("SingleRoIExtractor", {}, None),
        ("SingleRoIExtractor", {"sampling_ratio": 2, "aligned": False}, 1.3),
        ("SingleRoIExtractor", {"use_torchvision": True}, None),
        ("RotatedSingleRoIExtractor", {"sampling_ratio": 2, "clockwise": True}, (1.2, 1.4)),
        ("RotatedSingleRoIExtractor", {}, 1.3),
    ],
)
@pytest.mark.parametrize("levels", [4, 2, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_mm_extractor(name, layer, factor, levels, dtype):
    rois = random_rois("Rotated" in name)
    if levels > 1:
        rois[-1, 3] = -30  # a negative area
    compare(extractor(name, **layer), maps(dtype=dtype)[:levels], rois, factor)


def test_mmdet_extractor_of_maxima():
    compare(extractor("SingleRoIExtractor", pool_mode="max"), maps(dtype=torch.float64), random_rois(False))


def test_mmdet_extractor_that_we_leave_alone_works_with_our_layers():
    with pytest.warns(UserWarning, match=r"GenericRoIExtractor\): tricaffe has no counterpart of it, so only the"):
        compare(extractor("GenericRoIExtractor"), maps(), random_rois(False), replaced=False)


def test_our_layer_in_an_mmdet_config_must_be_told_whether_it_is_aligned():
    with pytest.raises(ValueError, match="aligned must be given"):
        extractor("SingleRoIExtractor", type=tc.nn.RoIAlign)
    ours, inputs = extractor("SingleRoIExtractor", type=tc.nn.RoIAlign, aligned=True), (maps(), random_rois(False))
    torch.testing.assert_close(ours(*inputs), extractor("SingleRoIExtractor")(*inputs), rtol=1e-4, atol=1e-4)


def compare_training(theirs, losses_of, poolers):
    ours = tc.nn.replace_poolers(copy.deepcopy(theirs))
    assert all(is_ours(ours.get_submodule(path)) for path in poolers)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    results = []
    for model in (copy.deepcopy(ours), theirs):
        torch.manual_seed(0)
        with contextlib.nullcontext() if model is theirs else tc.nn.replace_functions():
            losses = losses_of(model.train())
        sum(losses.values()).backward()
        results.append((losses, {name: x.grad for name, x in model.named_parameters()}))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    assert options_in(tc.nn.restore_poolers(ours).get_submodule(poolers[0])) == options_in(
        theirs.get_submodule(poolers[0])
    )


TRUTH, LABELS = torch.tensor([[10.0, 20, 60, 90], [5, 8, 180, 150]]), torch.tensor([0, 1])
MASKS = torch.arange(2 * 160 * 192).view(2, 160, 192) % 50 < 30


def detectron2_model(name="COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml"):
    config = importorskip("detectron2.model_zoo").get_config(name)
    model = config.MODEL
    model.DEVICE, model.PIXEL_STD, model.FPN.OUT_CHANNELS = "cpu", [60.0] * 3, 8
    model.RESNETS.DEPTH, model.RESNETS.RES2_OUT_CHANNELS, model.RESNETS.NORM = 18, 64, "GN"
    model.ROI_HEADS.BATCH_SIZE_PER_IMAGE, model.ROI_BOX_HEAD.FC_DIM, model.ROI_MASK_HEAD.CONV_DIM = 32, 16, 8
    return importorskip("detectron2.modeling").build_model(config)


def test_detectron2_mask_rcnn_trains_alike():
    structures, events = importorskip("detectron2.structures"), importorskip("detectron2.utils.events")
    truth = {"gt_boxes": structures.Boxes(TRUTH), "gt_classes": LABELS, "gt_masks": structures.BitMasks(MASKS)}
    batch = [
        {"image": 255 * torch.rand(3, 160, 192), "instances": structures.Instances((160, 192), **truth)}
        for _ in range(2)
    ]
    poolers = ["roi_heads.box_pooler", "roi_heads.mask_pooler"]
    with events.EventStorage():
        compare_training(detectron2_model(), lambda model: model(batch), poolers)


def mmdet_config():
    mmdet, mmengine = importorskip("mmdet"), importorskip("mmengine")
    path = Path(mmdet.__file__).parent / ".mim/configs/_base_/models/mask-rcnn_r50_fpn.py"
    config = mmengine.Config.fromfile(path).model
    config.backbone.update(depth=18, base_channels=8, stem_channels=8, init_cfg=None)
    config.neck.update(in_channels=[8, 16, 32, 64], out_channels=8)
    config.rpn_head.update(in_channels=8, feat_channels=8)
    head = config.roi_head
    head.bbox_roi_extractor.out_channels = head.mask_roi_extractor.out_channels = 8
    head.bbox_head.update(in_channels=8, fc_out_channels=16)
    head.mask_head.update(in_channels=8, conv_out_channels=8)
    config.train_cfg.rcnn.sampler.num = 32
    return config


def mmdet_sample():
    from mmdet.structures import DetDataSample
    from mmdet.structures.mask import BitmapMasks
    from mmengine.structures import InstanceData

    sample = DetDataSample(metainfo=dict.fromkeys(("img_shape", "pad_shape"), (160, 192)))
    sample.gt_instances = InstanceData(bboxes=TRUTH, labels=LABELS, masks=BitmapMasks(MASKS.numpy(), 160, 192))
    return sample


def test_mmdet_mask_rcnn_trains_alike():
    config, images = mmdet_config(), torch.randn(2, 3, 160, 192)

    def losses_of(model):
        losses = model(images, [mmdet_sample() for _ in images], mode="loss")
        return {name: sum(x) if isinstance(x, list) else x for name, x in losses.items() if "loss" in name}

    with importorskip("mmengine").DefaultScope.overwrite_default_scope("mmdet"):
        model = importorskip("mmdet.registry").MODELS.build(config)
    compare_training(model, losses_of, ["roi_head.bbox_roi_extractor", "roi_head.mask_roi_extractor"])


def test_an_mmdet_config_with_our_hook_trains_alike(tmp_path):
    """The hook's lines come from the manual."""
    model, page = mmdet_config(), (ROOT / "docs/detectors.md").read_text()
    (tmp_path / "config.py").write_text(re.search(r"^custom_hooks = .*", page, re.MULTILINE)[0])
    hooks = importorskip("mmengine").Config.fromfile(tmp_path / "config.py").custom_hooks
    kind, images = importorskip("mmdet.structures.mask").BitmapMasks, 255 * torch.rand(2, 3, 160, 192)
    theirs, weights, pooled = kind.crop_and_resize, [], []
    for custom_hooks in (None, hooks):
        batches = [{"inputs": list(images), "data_samples": [mmdet_sample() for _ in images]}]
        runner = importorskip("mmengine.runner").Runner(
            copy.deepcopy(model),
            str(tmp_path),
            train_dataloader=torch.utils.data.DataLoader(batches, collate_fn=lambda x: x[0]),
            train_cfg={"by_epoch": True, "max_epochs": 1},
            optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.01}},
            default_hooks={"checkpoint": None},
            custom_hooks=custom_hooks,
            default_scope="mmdet",
            randomness={"seed": 0},
            experiment_name=f"run{len(weights)}",
        )
        with Recorder() as recorder:
            weights.append(runner.train().state_dict())
        pooled.append([x[3][0].dtype for op, x in recorder.calls if op is torch.ops.tricaffe.roi_align.default])
    torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-5)
    assert pooled == [[], [torch.float32] * 2 + [torch.bool] * 2] and kind.crop_and_resize is theirs


@pytest.mark.parametrize("has_pooler", [False, True])
def test_the_hook_takes_options_and_any_model_in_run_after_run(has_pooler):
    config = {"type": "tricaffe.torch.mmdet.TricaffeHook", "interpolation": "bicubic"}
    hook, head = importorskip("mmengine").HOOKS.build(config), importorskip("mmdet.models").roi_heads.mask_heads
    model = Sequential(extractor("SingleRoIExtractor") if has_pooler else torch.nn.Identity())
    runner, theirs = types.SimpleNamespace(model=model), head.fcn_mask_head._do_paste_mask
    hook.before_run(runner)  # a run that raises does not reach after_run
    for _ in range(2):
        hook.before_run(runner)
        assert head.fcn_mask_head._do_paste_mask is not theirs
        hook.after_run(runner)
    assert head.fcn_mask_head._do_paste_mask is theirs
    assert not has_pooler or model[0].roi_layers[0].interpolation == "bicubic"


def test_the_manuals_way_to_serve_takes_the_hooks_options_from_a_dumped_config(tmp_path, request):
    kind, entry = importorskip("mmengine").Config, {"type": "tricaffe.torch.mmdet.TricaffeHook"}
    hooks = [{"type": "EmptyCacheHook"}, entry | {"interpolation": "bicubic", "memory_format": "channels_last"}]
    kind({"custom_hooks": hooks}).dump(tmp_path / "config.py")
    model = Sequential(extractor("SingleRoIExtractor"))
    model.cfg = kind.fromfile(tmp_path / "config.py")
    names = {"init_detector": lambda *_: model, "config": None, "checkpoint": None}
    exec(re.search(r"```py\n(.*?init_detector.*?)```", (ROOT / "docs/detectors.md").read_text(), re.DOTALL)[1], names)
    request.addfinalizer(lambda: names["hook"].after_run(None))
    layer = model[0].roi_layers[0]
    assert (layer.interpolation, layer.memory_format) == ("bicubic", torch.channels_last)
    with pytest.raises(ValueError, match="memory_format must be one of"):
        names["HOOKS"].build(entry | {"memory_format": "nhwc"})
