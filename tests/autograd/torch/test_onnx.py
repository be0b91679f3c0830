"""Both ONNX exporters. Each file runs in onnxruntime and in OpenVINO, on other sizes than it was exported with."""

import copy
import io
import sys
from collections import Counter

import onnx
import onnxruntime
import pytest
import torch
from torch.export import Dim
from torchvision import ops
from torchvision.models.detection import FasterRCNN, MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import MultiScaleRoIAlign

import tricaffe
import tricaffe.torch as tc
from tests.support import reference

sys.modules["openvino_telemetry"] = None  # or the import reports itself over the network
import openvino  # noqa: E402

pytestmark = pytest.mark.slow
both_exporters = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "tracing"])
AWKWARD = torch.tensor(
    [
        [0, 30.3, 20.2, 4.1, 2.7],  # inverted
        [0, 30.3, 2.7, 4.1, 20.2],  # a negative area
        [0, 4.1, 20.2, 30.3, 2.7],
        [0, 5.3, 6.1, 5.3, 6.1],  # empty
        [0, 5.3, 2.2, 5.3, 17.9],
        [0, -70.2, -50.4, -20.7, -30.1],  # outside
        [0, 201.3, 180.6, 230.2, 222.1],
        [0, -41.3, -30.6, 150.2, 122.1],  # around the map
        [0, 7.7, 7.2, 8.6, 8.4],  # smaller than a pixel
    ]
)


class Calls(torch.nn.Module):
    """`function(api, *inputs)`, which returns a dict of results."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return list(self.function(tc, *inputs).values())


class Exported:
    """`axes` lists each input's dynamic axes."""

    def __init__(self, model, inputs, axes, dynamo, **options):
        self.names, model = [f"input{i}" for i in range(len(inputs))], model.eval()
        if dynamo:
            shapes = [dict.fromkeys(x, Dim.DYNAMIC) for x in axes]
            program = torch.onnx.export(model, (inputs,), input_names=self.names, dynamic_shapes=(shapes,), **options)
            self.proto = program.model_proto
        else:
            shapes = {name: {i: f"{name}_{i}" for i in x} for name, x in zip(self.names, axes, strict=True)}
            file = io.BytesIO()
            torch.onnx.export(
                model, (inputs,), file, input_names=self.names, dynamic_axes=shapes, dynamo=False, **options
            )
            self.proto = onnx.load_from_string(file.getvalue())
        onnx.checker.check_model(self.proto)
        assert {node.domain for node in self.proto.graph.node} == {""} and not self.proto.functions
        self.operators = Counter(node.op_type for node in self.proto.graph.node)
        assert not self.operators.keys() & {"IsNaN", "IsInf"}  # see `arrays.finite`
        self.load()

    def load(self):
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(self.proto.SerializeToString(), settings, ["CPUExecutionProvider"])

    def __call__(self, inputs, everywhere=True):
        used = {x.name for x in self.session.get_inputs()}
        feed = {name: x.numpy() for name, x in zip(self.names, inputs, strict=True) if name in used}
        results = [torch.from_numpy(x) for x in self.session.run(None, feed)]
        # It fuses other operators when it knows the sizes, but crashes on a fixed size of 0.
        for fixed in [False, True][: 1 + all(x.numel() for x in inputs)] if everywhere else []:
            for theirs, ours in zip(self.in_openvino(feed, fixed), results, strict=True):
                tolerance = 2**-10 if ours.dtype == torch.float16 else 1e-4  # it has no float64
                torch.testing.assert_close(theirs, ours, rtol=tolerance, atol=tolerance, equal_nan=True)
        return results

    def in_openvino(self, feed, fixed):
        core = openvino.Core()
        model = core.read_model(self.proto.SerializeToString())
        if fixed:
            model.reshape({name: x.shape for name, x in feed.items()})
        compiled = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1})
        return [torch.from_numpy(x) for x in compiled(feed).to_tuple()]


def check(exported, function, inputs, tolerance=2e-5):
    expected = function(reference, *(x.double() if x.is_floating_point() else x for x in inputs))
    results = dict(zip(expected, exported(inputs), strict=True))
    assert {x.dtype for x in results.values() if x.is_floating_point()} == {inputs[0].dtype}
    for name, x in results.items():
        torch.testing.assert_close(
            x, expected[name], rtol=tolerance, atol=tolerance, check_dtype=False, msg=f"{name}: {{}}".format
        )


def streaming(api, x, cosine, labels, margins):
    results = {
        "cube": api.power(x, 3, -1.5, 0.25),
        "root": api.power(x, 0.37, 0.83, 1.1),
        "constant": api.power(x, 2, 0, 3),
        "tile": api.tile(x, 3),
        "tile integers": api.tile(labels, 2, 0),
        "equal buckets": api.bucket_one_hot(x, 6, -0.8, 0.7),
        "edges": api.bucket_one_hot(x, [-1, -0.5, 0.1, 1]),
        "one bucket": api.bucket_one_hot(x, 1),
        "cosin_add_m": api.cosin_add_m(cosine, labels, 0.7),
        "float labels": api.cosin_add_m(cosine, labels.to(cosine.dtype), 0.7),
        "row margins": api.angular_margin(cosine, labels, margins, cos_margin=0.1, scale=3.0, straight_through=True),
    }
    for fallback in ("continuous", "easy", "clip", "none"):
        results[fallback] = api.angular_margin(cosine, labels, 1.2, fallback=fallback)
    return results


def streaming_inputs(rows, classes):
    x, cosine = torch.rand(rows, classes + 1, classes + 2) * 2 - 1, torch.rand(rows, classes) * 2.2 - 1.1
    return [x, cosine, torch.randint(-1, classes, (rows,)), torch.rand(rows)]


@both_exporters
def test_streaming_ops(dynamo):
    exported = Exported(Calls(streaming), streaming_inputs(3, 4), [(0, 1, 2), (0, 1), (0,), (0,)], dynamo)
    for sizes in ((40, 7), (1, 2), (0, 5)):
        check(exported, streaming, streaming_inputs(*sizes))


@both_exporters
def test_buckets_of_values_that_are_not_finite(dynamo):
    def buckets(api, x):
        return {"buckets": api.bucket_one_hot(x, 3)}

    x = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.9, 0.0]).repeat(8)
    check(Exported(Calls(buckets), [x], [(0,)], dynamo), buckets, [x])


class Logits(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = torch.nn.ModuleList([tc.nn.ArcFaceLoss(5, 8, sub_centers=3), tc.nn.CosFaceLoss(6, 8, scale=9.0)])

    def forward(self, inputs):
        return [head.logits(inputs[0]) for head in self.heads]


@both_exporters
def test_logits(dynamo):
    model = Logits()
    exported = Exported(model, [torch.randn(3, 8)], [(0,)], dynamo)
    for rows in (7, 1, 0):
        x = torch.randn(rows, 8)
        for head, result in zip(model.heads, exported([x]), strict=True):
            cosines = torch.cosine_similarity(x[:, None], head.weight, 2)
            expected = cosines.reshape(rows, head.num_classes, head.sub_centers).amax(2) * head.scale
            torch.testing.assert_close(result, expected, rtol=0, atol=1e-6 * head.scale)


class Nearest(Logits):
    def forward(self, inputs):
        embeddings, gallery = inputs
        own = torch.arange(embeddings.shape[0]) % 4 - 1
        return [*tc.cosine_top_k(embeddings, gallery, 4, exclude=own), self.heads[0].predict(embeddings)]


@both_exporters
def test_top_k(dynamo):
    model, opset = Nearest(), {} if dynamo else {"opset_version": 13}
    exported = Exported(model, [torch.randn(3, 8), torch.randn(6, 8)], [(0,), (0,)], dynamo, **opset)
    for rows, classes, tie in ((7, 30, True), (7, 30, False), (1, 4, False), (0, 5, False)):
        x, gallery = torch.randn(rows, 8), torch.randn(classes, 8)
        gallery[0], gallery[1], gallery[3], x[2:3] = torch.nan, *torch.eye(8)[[0, 1 - tie]], torch.nan
        expected = [
            *reference.cosine_top_k(x, gallery, 4, exclude=torch.arange(rows) % 4 - 1),
            reference.cosine_top_k(x, model.heads[0].weight, sub_centers=3)[1][:, 0],
        ]
        expected = [y.float() if y.is_floating_point() else y for y in expected]
        torch.testing.assert_close(exported([x, gallery], everywhere=not tie), expected, equal_nan=True)


def pooling_inputs(images, height, width, count, awkward=False):
    """Two maps, boxes, and a level for each."""
    low = torch.rand(count, 2) * torch.tensor([width, height]) * 2 - 4
    boxes = torch.cat([torch.randint(images, (count, 1)), low, low + torch.rand(count, 2) * 30], 1)
    boxes = torch.cat([boxes, AWKWARD]) if awkward else boxes
    maps = [torch.rand(images, 3, height // n, width // n) for n in (1, 2)]
    return [*maps, boxes, torch.randint(2, (len(boxes),))]


POOLING_AXES = [(0, 2, 3), (0, 2, 3), (0,), (0,)]
OTHER_SIZES = [(3, 13, 21, 20, True), (1, 4, 6, 1), (2, 9, 7, 0)]


def native(api, fine, coarse, boxes, levels):
    pyramid, by_area = ([fine, coarse], boxes, (3, 2), [0.5, 0.25]), {"canonical_scale": 16, "canonical_level": 2}
    results = {
        f"ratio {ratio}, {aligned=}": api.roi_align(fine, boxes, (3, 2), 0.5, ratio, aligned)
        for ratio in (0, 2)
        for aligned in (False, True)
    }
    return results | {
        "padded": api.roi_align(fine, boxes, 2, 0.3, 0, True, pad_ratio=0.15),
        "integer boxes": api.roi_align(fine, boxes.long(), 2, 0.37, 2),
        "by area": api.multiscale_roi_align(*pyramid, 2, pad_ratio=0.2, **by_area),
        "by levels": api.multiscale_roi_align(*pyramid, 0, True, levels=levels),
    }


@both_exporters
def test_mean_bilinear_pooling_is_roi_align(dynamo):
    exported = Exported(Calls(native), pooling_inputs(2, 10, 16, 5), POOLING_AXES, dynamo)
    assert exported.operators["RoiAlign"] == 10
    for sizes in OTHER_SIZES:
        check(exported, native, pooling_inputs(*sizes))
    inputs = pooling_inputs(1, 4, 6, 3)
    inputs[3] = torch.tensor([2, 1, -1])
    assert exported(inputs)[-1].isnan().flatten(1).all(1).tolist() == [True, False, True]


def listed(api, x, first, second):
    boxes = [first, second]
    if api is reference:
        boxes = torch.cat([torch.nn.functional.pad(part, (1, 0), value=i) for i, part in enumerate(boxes)])
    return {"list": api.roi_align(x, boxes, 2, 0.3, 2, pad_ratio=0.1)}


@both_exporters
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 2**-11), (torch.float64, 1e-12)], ids=str)
def test_box_lists_and_other_types(dynamo, dtype, tolerance):
    def inputs(height, width, *counts):
        x, _, boxes, _ = pooling_inputs(2, height, width, sum(counts))
        return [x.to(dtype), *(part.clone() for part in boxes[:, 1:].split(counts))]

    exported = Exported(Calls(listed), inputs(10, 16, 2, 3), [(2, 3), (0,), (0,)], dynamo)
    for sizes in ((13, 21, 6, 1), (5, 4, 0, 4), (5, 4, 0, 0)):
        check(exported, listed, inputs(*sizes), tolerance)


def gathered(api, fine, coarse, boxes, levels):
    angles = boxes[:, 1:2] * 0.3
    rotated = torch.cat([boxes[:, :3], boxes[:, 3:] - boxes[:, 1:3], angles], 1)
    return {
        "caffe": api.caffe_roi_align(fine, boxes, (3, 2), 1.5, 0.1),  # at a scale above 1, the map's size limits a box
        "caffe maximum": api.caffe_roi_align(fine, boxes, 2, 0.5, 0.0, "bicubic", True),
        "maximum": api.multiscale_roi_align([fine, coarse], boxes, 2, [0.5, 0.25], 2, levels=levels, reduction="max"),
        "bicubic": api.roi_align(fine, boxes, 2, 0.5, 2, interpolation="bicubic"),
        "adaptive bicubic": api.roi_align(fine, boxes, (3, 2), 0.5, 0, True, interpolation="bicubic"),
        "rotated": api.roi_align_rotated(fine, rotated, (3, 2), 0.5, 2),
    }


@both_exporters
def test_other_pooling(dynamo):
    exported = Exported(Calls(gathered), pooling_inputs(2, 10, 16, 5), POOLING_AXES, dynamo)
    for sizes in OTHER_SIZES:
        check(exported, gathered, pooling_inputs(*sizes))


def volumes(api, x, boxes):
    return {f"ratio {ratio}": api.roi_align_3d(x, boxes, (2, 3, 2), (1, 0.5, 0.5), ratio, True) for ratio in (0, 2)}


@both_exporters
def test_volumes(dynamo):
    def inputs(*sizes):
        x, _, boxes, _ = pooling_inputs(*sizes)
        depths = torch.rand(len(boxes), 2) * torch.tensor([3, 6]) - 1
        volume = torch.rand(*x.shape[:2], len(x) + 1, *x.shape[2:])
        return [volume, torch.cat([boxes[:, :3], depths[:, :1], boxes[:, 3:], depths[:, 1:]], 1)]

    exported = Exported(Calls(volumes), inputs(2, 10, 16, 5), [(0, 2, 3, 4), (0,)], dynamo)
    for sizes in OTHER_SIZES:
        check(exported, volumes, inputs(*sizes))


@pytest.mark.parametrize(
    ("dynamo", "dtype"),  # the tracing exporter knows no uint16
    [(True, torch.uint8), (True, torch.bool), (True, torch.uint16), (False, torch.bool), (False, torch.int16)],
    ids=str,
)
def test_a_batch_of_boxes_on_whole_numbers(dynamo, dtype):
    def crops(api, x, boxes):
        return {ratio: api.roi_align(x, boxes, (3, 2), 0.5, ratio) for ratio in (0, 2)}

    def inputs(images, height, width, count):
        x, _, boxes, _ = pooling_inputs(images, height, width, images * count)
        return [(x * 3).byte().to(dtype), boxes[:, 1:].reshape(images, count, 4).contiguous()]

    exported = Exported(Calls(crops), inputs(2, 10, 16, 3), [(0, 2, 3), (0, 1)], dynamo)
    assert exported.operators["RoiAlign"] == 2
    for sizes in ((3, 13, 21, 4), (1, 4, 6, 1), (2, 5, 6, 0)):
        x, boxes = inputs(*sizes)
        wanted = [y.unflatten(0, boxes.shape[:2]).float() for y in crops(reference, x.double(), list(boxes)).values()]
        torch.testing.assert_close(exported([x, boxes]), wanted)


@both_exporters
def test_pasting(dynamo):
    def pasted(api, masks, boxes):
        return {threshold: api.paste_masks(masks, boxes, (21, 33), threshold=threshold) for threshold in (None, 0.4)}

    exported = Exported(Calls(pasted), [torch.rand(3, 5, 4), AWKWARD[:3, 1:].clone()], [(0, 1, 2), (0,)], dynamo)
    boxes = torch.cat([AWKWARD[:, 1:], torch.tensor([[2.2, 3.1, 28.7, 17.3]])])
    for count, *shape in ((10, 3, 7), (1, 1, 1), (0, 2, 2)):
        check(exported, pasted, [torch.rand(count, *shape), boxes[len(boxes) - count :].contiguous()])


@both_exporters
def test_under_replace_functions_torchvision_exports_as_it_would(dynamo):
    def crops(api, x, _, boxes, __):
        return {"": (reference if api is reference else ops).roi_align(x, boxes, (3, 2), 0.5, 2)}

    with tc.nn.replace_functions():
        exported = Exported(Calls(crops), pooling_inputs(2, 10, 16, 5), POOLING_AXES, dynamo)
    assert exported.operators["RoiAlign"] == 1
    check(exported, crops, pooling_inputs(3, 13, 21, 7))


@both_exporters
def test_adaptive_maximum_raises(dynamo):
    model = Calls(lambda api, x, _, boxes, __: {"": api.roi_align(x, boxes, 2, reduction="max")})
    with pytest.raises(Exception, match="sampling_ratio must be above 0"):
        Exported(model, pooling_inputs(2, 10, 16, 5), POOLING_AXES, dynamo)


@both_exporters
def test_loss_raises(dynamo):
    model = Calls(lambda api, *inputs: {"": api.margin_cross_entropy(*inputs)})
    with pytest.raises(Exception, match="margin_cross_entropy has no ONNX form"):
        Exported(model, [torch.rand(2, 4), torch.rand(3, 4), torch.tensor([0, 2])], [(), (), ()], dynamo)


def test_exported_program_must_be_portable():
    model, inputs = tc.nn.Power(3), (torch.rand(4),)
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"under tricaffe\.portable"):
        torch.onnx.export(torch.export.export(model, inputs))
    with tricaffe.portable():
        program = torch.export.export(model, inputs)
    torch.testing.assert_close(torch.onnx.export(program)(*inputs)[0], inputs[0] ** 3)


def test_old_opset():
    def pooling(aligned):
        return lambda api, x, _, boxes, __: {"": api.roi_align(x, boxes, 2, 0.5, 0, aligned)}

    inputs = pooling_inputs(2, 10, 16, 5)
    exported = Exported(Calls(pooling(False)), inputs, POOLING_AXES, False, opset_version=11)
    check(exported, pooling(False), pooling_inputs(*OTHER_SIZES[0]))
    with pytest.raises(ValueError, match="opset_version must be at least 16 for aligned=True, got 15"):
        Exported(Calls(pooling(True)), inputs, POOLING_AXES, False, opset_version=15)
    with pytest.raises(ValueError, match="opset_version must be at least 13 for this call of bucket_one_hot, got 11"):
        Exported(Calls(lambda api, x: {"": api.bucket_one_hot(x, 5)}), inputs[:1], [()], False, opset_version=11)


class Pyramid(torch.nn.Module):
    def __init__(self, pooler):
        super().__init__()
        self.pooler = pooler

    def forward(self, inputs):
        image, boxes = inputs
        maps = {"fine": image[:, :, ::2, ::2], "coarse": image[:, :, ::4, ::4]}
        return [self.pooler(maps, [boxes], [image.shape[2:]])]


@both_exporters
def test_pooler_that_infers_its_scales(dynamo):
    def inputs(height, width, count):
        x, _, boxes, _ = pooling_inputs(1, height, width, count)
        return [x, boxes[:, 1:].clone()]

    by_area = {"canonical_scale": 16, "canonical_level": 2}
    model = Pyramid(tc.nn.MultiScaleRoIAlign(["fine", "coarse"], 2, 2, **by_area))
    exported = Exported(model, inputs(32, 48, 5), [(2, 3), (0,)], dynamo)
    image, boxes = inputs(56, 24, 12)
    maps, rois = [image[:, :, ::n, ::n].double() for n in (2, 4)], torch.nn.functional.pad(boxes, (1, 0))
    expected = reference.multiscale_roi_align(maps, rois, 2, [0.5, 0.25], **by_area)
    torch.testing.assert_close(exported([image, boxes])[0], expected.float())

    graph = exported.proto.graph  # each box is pooled once, on its own level
    graph.output.extend(onnx.ValueInfoProto(name=node.output[0]) for node in graph.node if node.op_type == "RoiAlign")
    exported.load()
    _, fine, coarse = map(len, exported([image, boxes]))
    assert fine + coarse == len(boxes) and fine and coarse


def detector(kind):
    stages = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 4, 4), torch.nn.Conv2d(8, 8, 2, 2))
    by_area = {"canonical_scale": 24, "canonical_level": 3}
    parts = {
        "rpn_anchor_generator": AnchorGenerator(((16,), (32,), (48,)), ((1.0,),) * 3),
        "box_roi_pool": MultiScaleRoIAlign(["0", "1"], 3, 2, **by_area),
        "box_head": TwoMLPHead(8 * 9, 16),
        "box_predictor": FastRCNNPredictor(16, 3),
    }
    if kind is MaskRCNN:
        parts["mask_roi_pool"] = MultiScaleRoIAlign(["0", "1"], 4, 2, **by_area)
        parts["mask_head"], parts["mask_predictor"] = MaskRCNNHeads(8, [8], 1), MaskRCNNPredictor(8, 8, 3)
    backbone = BackboneWithFPN(stages, {"0": "0", "1": "1"}, [8, 8], 8)
    return kind(backbone, min_size=64, max_size=128, rpn_post_nms_top_n_test=30, box_detections_per_img=8, **parts)


@pytest.mark.parametrize("kind", [FasterRCNN, MaskRCNN])
def test_swapped_detector(kind):
    """With the tracing exporter: the other takes neither original."""
    original = detector(kind).eval()
    swapped = tc.nn.replace_poolers(copy.deepcopy(original))
    exported = Exported(swapped, [torch.rand(3, 64, 64)], [(1, 2)], False)
    assert exported.operators["RoiAlign"] == (4 if kind is MaskRCNN else 2)
    image = torch.rand(3, 64, 96)
    with torch.no_grad():
        (expected,) = original([image])
    assert len(expected["boxes"]) == 8
    torch.testing.assert_close(dict(zip(expected, exported([image]), strict=True)), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dynamo", [False, True])
def test_keypoints_are_refused(dynamo):
    model = Calls(lambda api, *x: {"points": api.locate_keypoints(*x)[0]})
    with pytest.raises(Exception, match="locate_keypoints has no ONNX form"):
        Exported(model, [torch.rand(3, 2, 4, 4), torch.rand(3, 4)], [(0,), (0,)], dynamo)


@pytest.mark.parametrize(
    "call",
    [
        lambda api, x: api.paste_masks(x[0], x[0, :, 0], x.shape[2:]),
        lambda api, x: api.roi_align(x, [x[0, :, 0]], x.shape[2:]),
        lambda api, x: api.roi_align_3d(x[None], x.new_ones(1, 7), x.shape[2], 1.0, 1),
        lambda api, x: api.tile(x, x.shape[2]),
        lambda api, x: api.bucket_one_hot(x, x.shape[2]),
    ],
)
def test_tracing_refuses_a_size_that_it_would_fix(call):
    with pytest.raises(TypeError, match="a trace cannot follow"):
        Exported(Calls(lambda api, x: {"out": call(api, x)}), [torch.rand(1, 2, 3, 4)], [(2,)], False)
