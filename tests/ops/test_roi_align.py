"""RoIAlign: parity with torchvision, `grid_sample` and the reference, and the inputs that break other libraries."""

import pytest
import torch
import torchvision
from torch.nn import functional

import tricaffe.torch as tc
from bench.runner import deterministic
from tests.support import switches
from tests.support.cases import BOXES, BY_NAME, CASES, Case, uniform
from tests.support.frontends import (
    Jax,
    Torch,
    assert_close,
    differentiate,
    expected,
    jax_on,
    to_jax,
    to_torch,
    upstream,
)
from tests.support.switches import HAS_GPU
from tricaffe.ops import host
from tricaffe.ops.launch import interpreting

pytestmark = [pytest.mark.usefixtures("guarded"), pytest.mark.also("torch-formula")]
NAN, INF = float("nan"), float("inf")

POOLING = [case for case in CASES if case.rows in ((1,), (2,)) and case.name != "volume"]


def _torchvision(x, rois, *args):
    return differentiate(torchvision.ops, lambda api, *inputs: api.roi_align(*inputs, *args), [x, rois], 1)


@pytest.mark.parametrize("case", POOLING, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, *[torch.bfloat16] * HAS_GPU], ids=str)
@pytest.mark.oldest
@pytest.mark.sanitized
def test_both_backward_kernels(kernels, backward_kernel, case, dtype, guarded):
    inputs = case.inputs(dtype)
    inputs[0] = inputs[0].contiguous(memory_format=torch.channels_last) if dtype == torch.bfloat16 else inputs[0]
    Torch(kernels).check(case.call, inputs, case.data)
    assert f"roi_{backward_kernel}_kernel" in guarded


def test_tile_backward_with_many_boxes(kernels):
    """Over 1,024 boxes fill more than a warp of mask words, and a tile gets several groups of them."""
    corner = uniform(1100, 2, low=-40, high=40)
    rois = torch.cat([torch.randint(2, (1100, 1)), corner, corner + uniform(1100, 2, low=1, high=20)], 1)
    x, grad = uniform(2, 2, 7, 16), upstream((1100, 2, 2, 2), torch.float64)
    options = (
        2,
        2,
        (1.0,),
        "box",
        2,
        False,
        False,
        "bilinear",
        0.0,
        "mean",
        224.0,
        4.0,
        False,
        (0,) * 4,
        False,
        False,
        True,
    )
    inputs = rois.to(kernels), None, None, grad.to(kernels)
    (actual,) = torch.ops.tricaffe.roi_align_backward(*inputs, x.shape, "float64", [False], *options)
    assert_close(actual, _torchvision(x, rois, 2, 1.0, 2)[1])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_samples_exactly_on_the_maps_edge(device, backward_kernel, layout):
    """A sample at -1 or at the map's size still counts; one a little further does not."""
    x = uniform(1, 2, 4, 8).contiguous(memory_format=layout)
    rois = torch.tensor([[0, -5.5, -3.5, 12.5, 6.5], [0, -5.75, -3.75, 12.75, 6.75]], dtype=torch.float64)
    results = Torch(device).run(lambda api, *inputs: api.roi_align(*inputs, 2, 1.0, 1), [x, rois])
    assert results[0].flatten(1).all(1).tolist() == [True, False]
    for actual, wanted in zip(results, _torchvision(x, rois, 2, 1.0, 1), strict=True):
        assert_close(actual, wanted)


def test_bicubic_matches_grid_sample(device):
    x, rois = uniform(1, 2, 7, 9), torch.tensor([[0, -0.4, 0.7, 8.9, 6.8]], dtype=torch.float64)
    at_x, at_y = (
        rois[0, 1 + i] + (torch.arange(4).double() + 0.5) / 4 * (rois[0, 3 + i] - rois[0, 1 + i]) for i in (0, 1)
    )
    grid = torch.stack(torch.meshgrid(at_x.clamp(0, 8) / 4 - 1, at_y.clamp(0, 6) / 3 - 1, indexing="xy"), -1)
    wanted = functional.grid_sample(x, grid[None], "bicubic", "border", align_corners=True)
    assert_close(tc.roi_align(x.to(device), rois.to(device), 4, 1.0, 1, interpolation="bicubic"), wanted)


def test_caffe_gives_zero_on_the_last_column(device):
    rois = torch.tensor([[0.0, 2, 1, 3, 2]], device=device)
    assert tc.caffe_roi_align(torch.ones(1, 1, 5, 4, device=device), rois, (1, 2)).flatten().tolist() == [1, 0]


def test_the_first_of_equal_maxima_gets_the_gradient(device):
    x = torch.ones(1, 1, 4, 4, device=device, requires_grad=True)
    tc.roi_align(x, torch.tensor([[0.0, 0, 0, 4, 4]], device=device), 1, 1.0, 2, reduction="max").sum().backward()
    assert x.grad.nonzero().tolist() == [[0, 0, 1, 1]]


BAD_BOXES = [
    [0, NAN, 1, 5, 5],
    [0, 1, 1, INF, 5],
    [2, 1, 1, 5, 5],
    [-1, 1, 1, 5, 5],
    [NAN, 1, 1, 5, 5],
    [1e12, 1, 1, 5, 5],
]


@pytest.mark.parametrize("name", ["roi_align", "caffe_max", "rotated", "multiscale"])
def test_bad_boxes_give_nan_and_no_gradient(device, unchecked, backward_kernel, name):
    case = BY_NAME[name]
    *features, good = case.inputs(torch.float32)
    good = good[:2]
    rois = torch.cat([good, functional.pad(torch.tensor(BAD_BOXES), (0, good.shape[1] - 5))])
    grad = torch.randn(len(rois), *case.call(tc, *features, good).shape[1:])
    out, *grads = Torch(device).run(case.call, [*features, rois], case.data, grad)
    assert out[2:].isnan().all()
    for actual, wanted in zip(
        [out[:2], *grads], expected(case.call, [*features, good], case.data, grad[:2]), strict=True
    ):
        assert_close(actual, wanted)


@pytest.mark.parametrize("reduction", ["mean", "max"])
def test_a_huge_box_costs_no_more_than_the_map(device, backward_kernel, reduction):
    """Its 100,000² samples are a pixel apart, so those on the map are the samples of a box just around it."""
    x, huge = uniform(1, 1, 4, 4), torch.tensor([[0, -5e4, -5e4, 5e4, 5e4]], dtype=torch.float64)

    def call(api, x, rois):
        return api.roi_align(x, rois, 1, reduction=reduction)

    share = (12 / 1e5) ** 2 if reduction == "mean" else 1
    small = expected(call, [x, torch.tensor([[0, -4, -4, 8, 8]], dtype=torch.float64)])
    for actual, wanted in zip(Torch(device).run(call, [x, huge]), small, strict=True):
        assert_close(actual / share, wanted, 1e-9)


def test_tiny_float16_weights_do_not_underflow(kernels):
    x, rois = torch.ones(1, 1, 2, 2).half(), torch.tensor([[0.0, -3000, -3000, 3000, 3000]])
    with deterministic(True):
        _, grad = Torch(kernels).run(
            lambda api, *x: api.roi_align(*x, 1), [x, rois], grad=torch.full((1, 1, 1, 1), 3e4)
        )
    assert_close(grad.double().sum(), torch.tensor(3e4 * 9 / 6000**2), 2**-10)  # 3 × 3 samples count


def test_images_that_share_a_mask_line(kernels, monkeypatch):
    from tricaffe.ops.roi_align import plan, tile_kernels

    if kernels == "cpu":  # 1,025 programs take the interpreter too long
        for module in (plan, tile_kernels):
            monkeypatch.setattr(module, "IMAGE_LINES", type(plan.IMAGE_LINES)(2))
    last = plan.IMAGE_LINES.value
    rois = torch.tensor([[0, 0.2, 0.3, 1.4, 1.1], [last, 0.6, 0.1, 1.9, 1.7]], dtype=torch.float64)
    with deterministic(True):
        Torch(kernels).check(lambda api, *x: api.roi_align(*x, 2, 1.0, 1), [uniform(last + 1, 1, 2, 2), rois])


@pytest.mark.parametrize("reduction", ["mean", "max"])
def test_a_tile_visits_its_own_part_of_a_large_bin(kernels, small_blocks, reduction):
    rois = torch.tensor([[0, 0.3, 0.4, 19.2, 2.9]], dtype=torch.float64)
    with deterministic(True):
        Torch(kernels).check(lambda api, *x: api.roi_align(*x, 1, reduction=reduction), [uniform(1, 2, 4, 20), rois])


def test_a_huge_rotated_box(device):
    x, rois = uniform(1, 1, 3, 3), torch.tensor([[0, 1.2, 1.3, 1e5, 1e5, 0.6]], dtype=torch.float64)

    def call(api, x, rois):
        return api.roi_align_rotated(x, rois, 1)

    small = expected(call, [x, torch.tensor([[0, 1.2, 1.3, 12, 12, 0.6]], dtype=torch.float64)])
    for actual, wanted in zip(Torch(device).run(call, [x, rois]), small, strict=True):
        assert_close(actual * (1e5 / 12) ** 2, wanted, 1e-9)


def test_geometry_is_not_rounded_to_the_features_type(device):
    wide = uniform(1, 1, 2, 1300).bfloat16()
    Torch(device).check(lambda api, *x: api.roi_align(*x, 2, 1.0, 2), [wide, torch.tensor([[0, 1260.9, 0, 1263.4, 1]])])
    many = torch.arange(259.0).remainder(7).reshape(259, 1, 1, 1).bfloat16().to(device)
    assert tc.roi_align(many, torch.tensor([[257.9, 0, 0, 1, 1]], device=device), 1).item() == 257 % 7
    listed = [torch.zeros(0, 4)] * 257 + [torch.tensor([[0.0, 0, 1, 1]])]
    assert tc.roi_align(many, [part.bfloat16().to(device) for part in listed], 1).item() == 257 % 7


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float16, torch.float64], ids=str)
def test_boxes_of_any_real_type(device, dtype):
    Torch(device).check(BY_NAME["roi_align"].call, [uniform(2, 3, 10, 19).float(), BOXES[:2].to(dtype)])


@pytest.mark.parametrize("reduction", ["mean", "max"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_non_finite_values_are_kept_and_contained(device, backward_kernel, reduction, layout):
    x = torch.rand(1, 2, 8, 20)
    x[0, 0, 0, 0] = x[0, 0, 2, 2] = NAN
    rois = torch.tensor([[0.0, 1, 1, 4, 4], [0, 17, 5, 19, 7], [0, -30, -30, -20, -20]])
    grad = torch.ones(3, 2, 2, 2)
    grad[0, 1, 0, 0] = INF
    inputs = [x.contiguous(memory_format=layout), rois]
    out, back = Torch(device).run(lambda api, *x: api.roi_align(*x, 2, 1.0, 2, reduction=reduction), inputs, grad=grad)
    assert out.isnan().flatten(2).any(2).tolist() == [[True, False], [False, False], [False, False]]
    assert not back[0, 1].isfinite().all()
    assert back[0, 0].isfinite().all()
    assert back[..., 16:].isfinite().all()


def test_memory_formats(device):
    x = torch.randn(2, 8, 10, 19, device=device).contiguous(memory_format=torch.channels_last).requires_grad_()
    rois = BOXES[:2].float().to(device)
    plain, last = tc.roi_align(x, rois, 2, 0.5, 2), tc.roi_align(x, rois, 2, 0.5, 2, memory_format=torch.channels_last)
    assert plain.is_contiguous()
    assert last.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(plain, last)
    assert torch.autograd.grad(last, x, last)[0].stride() == x.stride()


def test_only_the_boxes_are_saved_for_backward():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        tc.roi_align(uniform(2, 3, 10, 19).requires_grad_(), BOXES, 2)
    assert saved == [BOXES.shape]


def test_levels_by_area_and_by_choice(front, unchecked):
    features = [uniform(1, 2, 16 >> level, 16 >> level) for level in range(3)]
    sides = torch.tensor([[7.9, 8], [8, 8], [0, 0], [-3, 5], [-9, -9]], dtype=torch.float64)
    rois = torch.cat([torch.zeros(5, 1), torch.full((5, 2), 10.25), 10.25 + sides], 1)

    def call(api, *x):
        levels = x[4] if len(x) > 4 else None
        return api.multiscale_roi_align(
            x[:3], x[3], 2, [1, 0.5, 0.25], canonical_scale=8, canonical_level=1, levels=levels
        )

    out, *grads = front.check(call, [*features, rois], 3)
    assert not out[3].any()
    assert [bool(grad.any()) for grad in grads] == [True, True, False]
    front.check(call, [*features, rois, torch.tensor([2, 0, 1, 1, 2])], 3)
    out, *_ = front.run(call, [*features, rois[:3], torch.tensor([3, 0, -1])], 3)
    assert out.isnan().flatten(1).all(1).tolist() == [True, False, True]


def test_a_list_of_boxes(front):
    x = uniform(3, 2, 10, 19)
    (out,) = front.run(
        lambda api, x, *parts: api.roi_align(x, parts, 2, 0.5, 1), [x, BOXES[:2, 1:], BOXES[:0, 1:], BOXES[2:, 1:]], 0
    )
    assert_close(out, torchvision.ops.roi_align(x, [BOXES[:2, 1:], BOXES[:0, 1:], BOXES[2:, 1:]], 2, 0.5, 1))


@pytest.mark.parametrize("repeatable", [False, True])
@pytest.mark.where("gpu_check", device=["kernels"])
def test_jax_takes_nhwc_without_a_transpose(request, device, repeatable, guarded):
    x = uniform(2, 8, 10, 19).float()
    with jax_on(device, x64=False) as jax:
        import tricaffe.jax as tj

        def both(x, grad):
            pooled = lambda x: tj.roi_align(x, to_jax(BOXES.float()), (3, 2), 0.5, 2, deterministic=repeatable)  # noqa: E731
            out, pull_back = jax.vjp(pooled, x)
            return out, *pull_back(grad)

        inputs = [to_jax(t.permute(0, 2, 3, 1)) for t in (x, upstream((5, 8, 3, 2), torch.float32))]
        assert "transpose[" not in str(jax.make_jaxpr(both)(*inputs))
        results = [to_torch(t).permute(0, 3, 1, 2) for t in jax.jit(both)(*inputs)]
    for actual, wanted in zip(results, _torchvision(x.double(), BOXES, (3, 2), 0.5, 2), strict=True):
        assert_close(actual, wanted)
    backward = {"roi_tiles_kernel" if repeatable else "roi_scatter_kernel"} if "kernels" in request.node.name else set()
    assert {"roi_tiles_kernel", "roi_scatter_kernel"}.intersection(guarded) == backward


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("op", ["roi_align", "roi_align_rotated"])
def test_a_mean_of_very_many_samples_keeps_its_digits(device, layout, op):
    if interpreting():  # too slow for a million samples, so one is so large that a plain sum loses all the others
        x = torch.ones(1, 2, 128, 1).index_fill(2, torch.tensor(0), 2**25)
    else:
        x = torch.full((1, 8, 1000, 1000), 0.7)
    height, width = x.shape[2:]
    box = [0, 0, width, height] if op == "roi_align" else [width / 2, height / 2, width, height, 0]
    inputs = x.to(device, memory_format=layout), torch.tensor([[0.0, *box]], device=device)
    by_products = op == "roi_align" and not host.LOOPS  # that formula is as exact as the framework's matmul
    assert_close(
        getattr(tc, op)(*inputs, 1, aligned=True), x.double().mean((2, 3), True), 1e-5 if by_products else 1e-6
    )


@pytest.mark.parametrize("route", ["cpu", "formula"])
@pytest.mark.parametrize("op", ["roi_align", "roi_align_3d"])
def test_thousands_of_padding_boxes_keep_the_gradients_digits(route, op):
    axes = 3 if "3d" in op else 2
    x, boxes = torch.ones(1, 1, *[4] * axes), torch.zeros(2000, 1 + 2 * axes)
    with switches.route(route):
        _, grad = differentiate(tc, lambda api, *x: getattr(api, op)(*x, 7, 1.0, 2), [x, boxes], 1, torch.ones_like)
    assert_close(grad[(..., *[slice(2)] * axes)], torch.full((1, 1, *[2] * axes), 2000 * 3.5**axes), 5e-5)


def test_a_long_sum_keeps_an_infinity(kernels):
    x = torch.ones(1, 1, 40, 3, device=kernels).index_fill(2, torch.tensor(3, device=kernels), INF)
    assert tc.roi_align(x, torch.tensor([[0, 0.2, 0.3, 1.2, 38.1]], device=kernels), 1).item() == INF


def test_caffe_takes_its_rois_as_a_blob(front):
    x = uniform(2, 3, 10, 19)
    results = front.run(lambda api, *x: api.caffe_roi_align(*x, 2), [x, BOXES[..., None, None]])
    assert_close(results[0], expected(lambda api, *x: api.caffe_roi_align(*x, 2), [x, BOXES])[0])


@pytest.mark.parametrize("name", ["multiscale", "adaptive maximum", "adaptive rotated"])
def test_the_formula_in_chunks_of_boxes_and_samples(name, small_blocks, monkeypatch):
    monkeypatch.setattr(host, "LOOPS", {})
    adaptive = {
        "adaptive maximum": Case(
            name, BY_NAME["roi_align"].make, lambda api, *x: api.roi_align(*x, (3, 2), 0.5, reduction="max")
        ),
        "adaptive rotated": Case(name, BY_NAME["rotated"].make, lambda api, *x: api.roi_align_rotated(*x, (3, 2), 0.5)),
    }
    case = (BY_NAME | adaptive)[name]
    for front in (Torch("cpu"), Jax("cpu")):
        front.check(case.call, case.inputs(), case.leaves)
