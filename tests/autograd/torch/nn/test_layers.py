"""The modules without state: each hands every option to its function."""

import copy
import inspect
import io
import math

import numpy as np
import pytest
import torch

import tricaffe.torch as tc

pytestmark = pytest.mark.oldest

BOXES = torch.tensor([[0, 1.0, 2.0, 9.0, 11.0], [1, 3.5, 0.5, 12.0, 8.0]])
TURNED = torch.tensor([[0, 6.0, 7.0, 8.0, 5.0, 0.4], [1, 5.0, 5.0, 3.0, 9.0, -1.0]])
LABELS = torch.tensor([0, 1, -1, 3])
LAST = {"memory_format": torch.channels_last}
ROI = {"output_size": (2, 3), "spatial_scale": 0.5, **LAST}
CUBIC = {"interpolation": "bicubic", "pad_ratio": 0.1}
MARGINS = {"margin": 0.3, "cos_margin": 0.1, "scale": 8.0, "fallback": "easy", "straight_through": True}

# Per module: its function, the input's shape, further inputs, and a value other than the default for each option.
CASES = {
    "Power": (tc.power, (3, 5), (), {"power": 3.0, "scale": 0.5, "shift": 2.0}),
    "Tile": (tc.tile, (3, 5), (), {"tiles": 3, "axis": 0}),
    "BucketOneHot": (tc.bucket_one_hot, (9, 1), (), {"bins": 5, "min": -0.5, "max": 2.0, "axis": 1, "min_axes": 4}),
    "CosinAddm": (tc.cosin_add_m, (4, 5), (LABELS,), {"m": 0.3}),
    "AngularMargin": (tc.angular_margin, (4, 5), (LABELS,), MARGINS),
    "CaffeRoIAlign": (tc.caffe_roi_align, (2, 2, 7, 8), (BOXES,), {**ROI, **CUBIC, "multi_interpolate": True}),
    "RoIAlign": (
        tc.roi_align,
        (2, 2, 7, 8),
        (BOXES,),
        {**ROI, **CUBIC, "sampling_ratio": 2, "aligned": True, "reduction": "max", "box_grad": True},
    ),
    "RoIAlign3d": (
        tc.roi_align_3d,
        (2, 2, 3, 7, 8),
        (BOXES[:, [0, 1, 2, 0, 3, 4, 2]],),
        {"output_size": (1, 2, 3), "spatial_scale": (1.0, 0.5, 0.5), "sampling_ratio": 1, "aligned": True}
        | {"memory_format": torch.channels_last_3d},
    ),
    "RoIAlignRotated": (
        tc.roi_align_rotated,
        (2, 2, 7, 8),
        (TURNED,),
        {**ROI, "sampling_ratio": 1, "aligned": False, "clockwise": True},
    ),
}
every_module = pytest.mark.parametrize("name", CASES)


def build(name, device="cpu"):
    _, shape, others, options = CASES[name]
    x = torch.linspace(-0.9, 0.9, math.prod(shape))[torch.randperm(math.prod(shape))].view(shape)
    return getattr(tc.nn, name)(**options).to(device), [x.to(device), *(y.to(device) for y in others)]


def outcome(function, inputs):
    x = inputs[0].clone().requires_grad_()
    y = function(x, *inputs[1:])
    return y, torch.autograd.grad(y, x, torch.arange(y.numel(), device=y.device).view(y.shape).cos())


@every_module
def test_a_module_computes_its_function(name, device):
    function, *_, options = CASES[name]
    module, inputs = build(name, device)
    expected = outcome(lambda *args: function(*args, **options), inputs)
    torch.testing.assert_close(outcome(module, inputs), expected, check_stride=True)


@every_module
def test_a_module_has_its_functions_options_and_defaults(name):
    function, _, others, options = CASES[name]
    theirs = list(inspect.signature(function).parameters.values())[1 + len(others) :]
    ours = [p for p in inspect.signature(getattr(tc.nn, name)).parameters.values() if p.name != "transform_test"]
    assert [(p.name, p.default, p.kind) for p in ours] == [(p.name, p.default, p.kind) for p in theirs]
    assert {p.name for p in ours} == set(options)


@every_module
def test_the_repr_rebuilds_the_module(name):
    module, inputs = build(name)
    rebuilt = eval(repr(module), {"torch": torch, name: type(module)})
    torch.testing.assert_close(outcome(rebuilt, inputs), outcome(module, inputs), check_stride=True)


@every_module
def test_a_module_has_no_state_and_survives_saving_and_casting(name):
    module, inputs = build(name)
    assert not module.state_dict() and not list(module.buffers())
    torch.save(module, file := io.BytesIO())
    for other in (torch.load(io.BytesIO(file.getvalue()), weights_only=False), copy.deepcopy(module).bfloat16()):
        torch.testing.assert_close(other(*inputs), module(*inputs), check_stride=True, rtol=0, atol=0)


@every_module
def test_a_module_compiles_whole_and_exports(name):
    torch.compiler.reset()
    module, inputs = build(name)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(outcome(compiled, inputs), outcome(module, inputs))
    torch.testing.assert_close(torch.export.export(module, tuple(inputs)).module()(*inputs), module(*inputs))


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("Power", {"power": "2"}, TypeError, "power must be a real number"),
        ("Tile", {"tiles": 0}, ValueError, "tiles must be from 1"),
        ("BucketOneHot", {"bins": [0, 2, 1]}, ValueError, "rising edges"),
        ("BucketOneHot", {"axis": 1.0}, TypeError, "axis must be an integer"),
        ("BucketOneHot", {"min_axes": -1}, ValueError, "min_axes must be from 0"),
        ("CosinAddm", {"m": 28.6}, ValueError, "m must be in radians.*degrees"),
        ("CosinAddm", {"transform_test": 1}, TypeError, "transform_test must be a bool"),
        ("AngularMargin", {"margin": 28.6}, ValueError, "degrees"),
        ("AngularMargin", {"scale": math.nan}, ValueError, "scale must be finite"),
        ("AngularMargin", {"fallback": "hard"}, ValueError, "fallback must be one of"),
        ("CaffeRoIAlign", {"interpolation": "nearest"}, ValueError, "interpolation must be one of"),
        ("CaffeRoIAlign", {"memory_format": torch.preserve_format}, ValueError, "memory_format must be"),
        ("RoIAlign", {"aligned": "avg"}, TypeError, "aligned must be a bool, got 'avg'"),
        ("RoIAlignRotated", {"output_size": (1, 2, 3)}, TypeError, "output_size must be"),
    ],
)
def test_a_bad_option_raises_when_it_is_built_in_or_assigned(name, options, error, message):
    with pytest.raises(error, match=message):
        getattr(tc.nn, name)(**CASES[name][3] | options)
    module, _ = build(name)
    with pytest.raises(error, match=message):
        setattr(module, *next(iter(options.items())))
    assert repr(module) == repr(build(name)[0])


@pytest.mark.parametrize("name", [*CASES, "MultiScaleRoIAlign", "ArcFaceLoss", "CosFaceLoss", "CurricularFaceLoss"])
def test_every_option_is_checked_as_it_is_assigned(name):
    kind = getattr(tc.nn, name)
    module = build(name)[0] if name in CASES else kind(["a"], 2) if "RoI" in name else kind(3, 4)
    for option in inspect.signature(kind).parameters.keys() - {"device", "dtype"}:
        setattr(module, option, getattr(module, option))
        with pytest.raises((TypeError, ValueError, AttributeError), match=option):
            setattr(module, option, object())


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_graph_keeps_its_margin(strict):
    module, inputs = build("AngularMargin")
    wanted, exported = module(*inputs), torch.export.export(module, tuple(inputs), strict=strict).module()
    module.margin = 0.0
    torch.testing.assert_close(exported(*inputs), wanted)


def test_roi_align_gives_boxes_a_gradient_when_asked():
    x, boxes = torch.randn(2, 2, 14, 14), BOXES.clone().requires_grad_()
    tc.nn.RoIAlign(2, box_grad=True)(x, boxes).sum().backward()
    assert boxes.grad[:, 1:].ne(0).all()


def test_bucket_edges_are_copied_and_shown_briefly():
    edges = np.arange(101.0)
    module = tc.nn.BucketOneHot(edges)
    edges += 50
    assert module(torch.tensor([7.5])).argmax() == 7
    assert "bins=(0.0, 1.0, ..., 100.0)" in repr(module)


def test_cosin_add_m_is_the_identity_in_eval_mode_unless_told_otherwise():
    cosine = torch.rand(4, 5)
    assert tc.nn.CosinAddm().eval()(cosine) is cosine
    assert tc.nn.CosinAddm().eval()(cosine, LABELS) is cosine
    changed = tc.nn.CosinAddm(transform_test=True).eval()(cosine, LABELS)
    torch.testing.assert_close(changed[0, 0], (cosine[0, 0].acos() + 0.5).cos())
    with pytest.raises(TypeError, match="labels must be"):
        tc.nn.CosinAddm()(cosine)


def test_angular_margin_takes_margins_for_one_call():
    module, inputs = build("AngularMargin")
    before, rows = module(*inputs), {"margin": torch.rand(4), "cos_margin": torch.rand(4)}
    torch.testing.assert_close(module(*inputs, **rows), tc.angular_margin(*inputs, **MARGINS | rows))
    torch.testing.assert_close(module(*inputs), before)


@pytest.mark.parametrize(("name", "option"), [("CosinAddm", "m"), ("AngularMargin", "margin")])
def test_a_new_margin_compiles_nothing(name, option):
    torch.compiler.reset()
    function, *_, options = CASES[name]
    module, inputs = build(name)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for value in (0, 0.1, 0.2, 1.0):
        setattr(module, option, value)
        with torch.compiler.set_stance("fail_on_recompile" if value else "default"):
            torch.testing.assert_close(compiled(*inputs), function(*inputs, **options | {option: value}))


@every_module
def test_numpy_options_compile(name):
    torch.compiler.reset()
    module, inputs = build(name)
    options = {key: np.array(x)[()] if isinstance(x, (int, float, tuple)) else x for key, x in CASES[name][3].items()}
    compiled = torch.compile(getattr(tc.nn, name)(**options), backend="eager", fullgraph=True)
    assert torch.equal(compiled(*inputs), module(*inputs))


def test_a_shallow_copy_has_its_own_margin():
    torch.compiler.reset()
    module, inputs = build("AngularMargin")
    copy.copy(module).margin = 0.1
    assert torch.equal(torch.compile(module, backend="eager")(*inputs), module(*inputs))


def test_roi_align_traces_symbolically():
    module, inputs = build("RoIAlign")
    assert torch.equal(torch.fx.symbolic_trace(module)(*inputs), module(*inputs))
