"""The adapters and level rules for detectron2, mmdetection and mmrotate, on mock-ups that hold only their options.

test_detectors.py compares with the libraries themselves.
"""

import copy
import io
import math
import sys
import types
from types import ModuleType, SimpleNamespace

import pytest
import torch
from torch.nn import Module, ModuleList, Sequential

import tricaffe.torch as tc

STRIDES = [4, 8, 16]
SCALES = [1 / stride for stride in STRIDES]


class Mock(Module):
    def __init__(self, **options):
        super().__init__()
        for name, value in options.items():
            setattr(self, name, value)


class ROIPooler(Mock):
    def __init__(self, output_size, scales, sampling_ratio, pooler_type, **options):
        layers = ModuleList()
        for scale in scales:
            sampling = {"output_size": output_size, "spatial_scale": scale, "sampling_ratio": sampling_ratio}
            rotated = pooler_type == "ROIAlignRotated"
            layers.append(ROIAlignRotated(**sampling) if rotated else ROIAlign(**sampling, aligned=True))
        levels = {"min_level": round(-math.log2(scales[0])), "max_level": round(-math.log2(scales[-1]))}
        super().__init__(output_size=output_size, level_poolers=layers, **levels, **options)


class Extractor(Mock):
    def __init__(self, roi_layer, featmap_strides, **options):
        sampling = {name: value for name, value in roi_layer.items() if name != "type"}
        layers = ModuleList(globals()[roi_layer["type"]](spatial_scale=1 / s, **sampling) for s in featmap_strides)
        super().__init__(roi_layers=layers, featmap_strides=featmap_strides, **options)


class ROIAlign(Mock): ...


class ROIAlignRotated(Mock): ...


class RoIAlign(Mock): ...


class RoIAlignRotated(Mock): ...


class SingleRoIExtractor(Extractor): ...


class RotatedSingleRoIExtractor(Extractor): ...


LIBRARIES = {
    "detectron2.layers": (ROIAlign, ROIAlignRotated),
    "detectron2.modeling.poolers": (ROIPooler,),
    "mmcv.ops": (RoIAlign, RoIAlignRotated),
    "mmdet.models.roi_heads.roi_extractors": (SingleRoIExtractor,),
    "mmrotate.models.roi_heads.roi_extractors": (RotatedSingleRoIExtractor,),
}


@pytest.fixture(autouse=True)
def _libraries(monkeypatch):
    for name, kinds in LIBRARIES.items():
        monkeypatch.setitem(sys.modules, name, library := ModuleType(name))
        vars(library).update({kind.__name__: kind for kind in kinds})


SAMPLING = {"output_size": (2, 3), "sampling_ratio": 2, "aligned": True}
UPRIGHT = {"type": "RoIAlign", "pool_mode": "avg", "use_torchvision": False, **SAMPLING}
TURNED = {"type": "RoIAlignRotated", "clockwise": True, **SAMPLING}
MM = {"out_channels": 2, "featmap_strides": STRIDES, "finest_scale": 16, "init_cfg": {"type": "Constant"}}
CANONICAL = {"canonical_box_size": 32, "canonical_level": 3}
POOLERS = {  # all go to the second map at a size of 32, and to the third at 64
    "detectron2": lambda: ROIPooler((2, 3), SCALES, 2, "ROIAlignV2", **CANONICAL),
    "detectron2 rotated": lambda: ROIPooler((2, 3), SCALES, 2, "ROIAlignRotated", **CANONICAL),
    "mmdet": lambda: SingleRoIExtractor(UPRIGHT, **MM),
    "mmdet rotated": lambda: RotatedSingleRoIExtractor(TURNED, **MM),
}
every_pooler = pytest.mark.parametrize("name", POOLERS)


def swapped(pooler, **options):
    return tc.nn.replace_poolers(Sequential(pooler), **options)[0]


def maps(device="cpu"):
    return [torch.randn(1, 2, 96 // s, 96 // s, dtype=torch.float64, device=device).requires_grad_() for s in STRIDES]


def rois_of(name, sides, device="cpu"):
    rows = [[0, 40, 44, w, h, 0.5] if "rotated" in name else [0, 0, 0, w, h] for w, h in sides]
    return torch.tensor(rows, dtype=torch.float64, device=device)


def call(name, pooler, x, rois):
    if "mmdet" in name:
        return pooler(x, rois)
    return pooler(x, [SimpleNamespace(tensor=torch.cat([rois[:, 1:5], rois[:, 5:] * (180 / math.pi)], 1))])


def expected(name, x, rois, levels):
    levels = torch.tensor(levels, device=rois.device)
    if "rotated" in name:
        return tc.multiscale_roi_align_rotated(x, rois, (2, 3), SCALES, 2, True, "mmdet" in name, levels=levels)
    return tc.multiscale_roi_align(x, rois, (2, 3), SCALES, 2, True, levels=levels)


def options_in(model):
    return [(type(x), {k: v for k, v in vars(x).items() if not k.startswith("_")}) for x in model.modules()]


@every_pooler
def test_each_library_has_its_own_boundaries(name):
    """mmdetection's lie 1e-6 of `finest_scale` early, and detectron2's 1e-8 of the canonical size."""
    slack = 16e-6 if "mmdet" in name else 32e-8
    sides = [0, 1, 32 - 1.1 * slack, 32 - 0.9 * slack, 32, 64 - 1.1 * slack, 64 - 0.9 * slack, 900]
    x, rois = maps(), rois_of(name, [*zip(sides, sides, strict=True), (16, 64)])
    pooled = call(name, swapped(POOLERS[name]()), x, rois)
    torch.testing.assert_close(pooled, expected(name, x, rois, [0, 0, 0, 1, 1, 1, 2, 2, 1]))


@every_pooler
def test_a_negative_area_gives_zeros_and_an_unused_map_a_zero_gradient(name, device):
    x, rois = maps(device), rois_of(name, [(-9, 20), (40, 40)], device)
    pooled = call(name, swapped(POOLERS[name]()), x, rois)
    assert not pooled[0].any() and pooled[1].all()
    assert [bool(grad.any()) for grad in torch.autograd.grad(pooled.sum(), x)] == [False, True, False]


@every_pooler
def test_a_box_that_is_not_finite_stays_bad(name):
    with pytest.raises(ValueError, match="finite"):
        call(name, swapped(POOLERS[name]()), maps(), rois_of(name, [(math.nan, 20)]))


def test_mmdet_levels_ignore_the_strides_and_stop_at_the_maps_given():
    pooler = swapped(SingleRoIExtractor(UPRIGHT, **MM | {"featmap_strides": [16, 4, 8]}))
    x, rois = maps()[:2], rois_of("mmdet", [(20, 20), (80, 80)])
    levels = torch.tensor([0, 1])
    torch.testing.assert_close(
        pooler(x, rois), tc.multiscale_roi_align(x, rois, (2, 3), [1 / 16, 1 / 4], 2, True, levels=levels)
    )
    assert (pooler.num_inputs, pooler.featmap_strides) == (3, [16, 4, 8])


def test_areas_do_not_overflow_beside_half_precision_maps():
    x, rois = [y.half() for y in maps()], rois_of("mmdet", [(300, 300)]).half()
    pooler = swapped(SingleRoIExtractor(UPRIGHT, **MM | {"finest_scale": 200}))
    torch.testing.assert_close(pooler(x, rois), expected("mmdet", x, rois, [0]))


@pytest.mark.parametrize(
    ("name", "factor", "grown"),
    [
        ("mmdet", 2.0, [0, -10, -15, 30, 45]),
        ("mmdet rotated", 2.0, [0, 40, 44, 40, 60, 0.5]),
        ("mmdet rotated", (2.0, 3.0), [0, 40, 44, 60, 60, 0.5]),
    ],
)
def test_a_box_grows_after_its_level_is_chosen_and_not_on_one_map(name, factor, grown):
    pooler, x, rois = swapped(POOLERS[name]()), maps(), rois_of(name, [(20, 30)])
    torch.testing.assert_close(pooler(x, rois, factor), expected(name, x, rois.new_tensor([grown]), [0]))
    torch.testing.assert_close(pooler(x[:1], rois, roi_scale_factor=factor), expected(name, x, rois, [0]))


@every_pooler
def test_an_extractor_compiles_whole_and_reads_no_value(name):
    torch.compiler.reset()
    pooler, x, rois = swapped(POOLERS[name]()), maps(), rois_of(name, [(20, 20), (40, 40), (-1, 5)])
    compiled = torch.compile(pooler, fullgraph=True, backend="eager")
    torch.testing.assert_close(call(name, compiled, x, rois), call(name, pooler, x, rois))
    assert call(name, pooler, [y.to("meta") for y in x], rois.to("meta")).shape == (3, 2, 2, 3)


@every_pooler
def test_a_pickled_copy_goes_back_to_what_it_was(name):
    pooler = POOLERS[name]().eval()
    model = ModuleList([pooler, Sequential(pooler)])
    before = options_in(model)
    torch.save(copy.deepcopy(tc.nn.replace_poolers(model)), file := io.BytesIO())
    assert options_in(pooler) == options_in(POOLERS[name]().eval())
    model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert model[0] is model[1][0] and not model.state_dict()
    assert not any(isinstance(x, Mock) or x.training for x in model[0].modules())
    assert options_in(tc.nn.restore_poolers(model)) == before and model[0] is model[1][0]


@pytest.mark.parametrize(("use_torchvision", "reduction"), [(False, "max"), (True, "mean")])
def test_mmcvs_maximum_holds_unless_it_uses_torchvision(use_torchvision, reduction):
    model = Sequential(RoIAlign(**SAMPLING, spatial_scale=0.5, pool_mode="max", use_torchvision=use_torchvision))
    before = options_in(model)
    assert repr(tc.nn.replace_poolers(model)[0]) == repr(tc.nn.RoIAlign((2, 3), 0.5, 2, True, reduction=reduction))
    assert options_in(tc.nn.restore_poolers(model)) == before


def test_a_bare_rotated_layer_of_detectron2_takes_degrees():
    layer = swapped(ROIAlignRotated(output_size=(2, 3), spatial_scale=0.25, sampling_ratio=2))
    x, rois = maps(), rois_of("rotated", [(20, 30)])
    in_degrees = rois * rois.new_tensor([1, 1, 1, 1, 1, 180 / math.pi])
    torch.testing.assert_close(layer(x[0], in_degrees), expected("rotated", x, rois, [0]))


def test_a_config_that_names_our_layer_must_say_whether_it_is_aligned():
    def build_roi_layers(**config):
        return [tc.nn.RoIAlign(spatial_scale=scale, **config) for scale in SCALES]

    assert not build_roi_layers(output_size=7)[0].aligned  # a user's own function of that name
    names = {"__name__": "mmdet.models.roi_heads", "tc": tc, "SCALES": SCALES}
    build_roi_layers = types.FunctionType(build_roi_layers.__code__, names)
    with pytest.raises(ValueError, match=r"aligned must be given.*TricaffeHook"):
        build_roi_layers(output_size=7, sampling_ratio=0)
    assert [build_roi_layers(output_size=7, aligned=x)[0].aligned for x in (False, True)] == [False, True]


def test_an_extractor_that_one_launch_cannot_serve_stays_with_its_layers_swapped():
    class Custom(SingleRoIExtractor): ...

    uneven, foreign = POOLERS["mmdet"](), POOLERS["mmdet"]()
    uneven.roi_layers[1].sampling_ratio = 3
    foreign.roi_layers[1] = other = Mock()
    kept = [uneven, foreign, Custom(UPRIGHT, **MM), SingleRoIExtractor(TURNED, **MM)]
    with pytest.warns(UserWarning, match="leaves these alone") as caught:
        assert list(tc.nn.replace_poolers(ModuleList(kept))) == kept and foreign.roi_layers[1] is other
    (warning,), inside = caught, ", so only the layers inside it are swapped"
    assert warning.filename == __file__ and str(warning.message).splitlines()[1:] == [
        f"  model.0 (SingleRoIExtractor): its layers differ in more than their scale{inside}",
        f"  model.1 (SingleRoIExtractor): its layers are Mock and RoIAlign, and not all mmcv.ops.RoIAlign{inside}",
        "  model.2 (Custom): a subclass of mmdet.models.roi_heads.roi_extractors.SingleRoIExtractor may compute "
        f"something else{inside}",
        f"  model.3 (SingleRoIExtractor): its layers are RoIAlignRotated, and not all mmcv.ops.RoIAlign{inside}",
    ]
    assert [type(x.roi_layers[0]) for x in kept] == [tc.nn.RoIAlign] * 3 + [tc.nn.RoIAlignRotated]
    assert all(x.roi_layers[0].output_size == (2, 3) for x in kept)


@every_pooler
def test_options_reach_an_extractor_and_keep_it_from_going_back(name):
    model = Sequential(pooler := swapped(POOLERS[name](), memory_format=torch.channels_last))
    assert call(name, pooler, maps(), rois_of(name, [(9, 9)] * 2)).is_contiguous(memory_format=torch.channels_last)
    with pytest.raises(ValueError, match=r"model\.0\.\w+\.0 must have only options that (mmcv|detectron2).*memory_f"):
        tc.nn.restore_poolers(model)
    assert model[0] is pooler
    with pytest.raises(ValueError, match="as a submodule"):
        tc.nn.restore_poolers(pooler)


def test_restore_poolers_imports_no_library(monkeypatch):
    came_from_mmcv = Sequential(swapped(RoIAlignRotated(**SAMPLING, spatial_scale=0.5, clockwise=False)))
    built = Sequential(tc.nn.RoIAlignRotated(2), tc.nn.RoIAlign(2))
    assert type(tc.nn.restore_poolers(copy.deepcopy(built))[0]) is RoIAlignRotated
    monkeypatch.delitem(sys.modules, "mmcv.ops")
    assert [type(x).__module__.split(".")[0] for x in tc.nn.restore_poolers(built)] == ["tricaffe", "torchvision"]
    with pytest.raises(ImportError, match=r"model\.0 goes back to mmcv.ops.RoIAlignRotated: import mmcv.ops first"):
        tc.nn.restore_poolers(came_from_mmcv)


X, BOXES = [torch.ones(1, 2, 4, 4)] * 3, SimpleNamespace(tensor=torch.ones(1, 4))


@pytest.mark.parametrize(
    ("name", "inputs", "error", "message"),
    [
        ("mmdet", (X[0], torch.ones(1, 5)), TypeError, "feats must be a list of maps"),
        ("mmdet", (X * 2, torch.ones(1, 5)), ValueError, "maps in feats must be from 1 to 3, got 6"),
        ("mmdet rotated", (X, torch.ones(1, 5)), ValueError, r"rois must have shape \[K, 6\]"),
        ("detectron2", (X[:2], [BOXES]), ValueError, "maps in x must be from 3 to 3, got 2"),
        ("detectron2", (X, [BOXES.tensor]), TypeError, "box_lists must be a list of Boxes"),
        ("detectron2", (X, [BOXES] * 2), ValueError, "each of the 1 images, got 2"),
        ("detectron2 rotated", (X, [BOXES]), ValueError, r"box_lists must have shape \[K, 5\]"),
    ],
)
def test_an_extractor_names_bad_input(name, inputs, error, message):
    with pytest.raises(error, match=message):
        swapped(POOLERS[name]())(*inputs)
