"""What holds for every op, on every path, in both frameworks."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import tricaffe.torch as tc
from tests.support.cases import BOXES, BY_NAME, CASES, LABELS, OTHER_CASES, Case, uniform
from tests.support.frontends import TOLERANCE, Torch, assert_close, differentiate, expected
from tests.support.switches import AS_ON_A_GPU, HAS_GPU, gpu_blocks
from tricaffe.ops import interpreter, launch
from tricaffe.ops.registry import PRIMITIVES
from tricaffe.ops.roi_align import spec as roi_spec
from tricaffe.torch._framework import XP

pytestmark = [pytest.mark.usefixtures("guarded"), pytest.mark.also("torch-formula", "torch-portable")]
every_case = pytest.mark.parametrize("case", CASES, ids=str)
gpu_types = pytest.mark.parametrize("dtype", TOLERANCE if AS_ON_A_GPU else [torch.bfloat16], ids=str)
KNOWN = [json.loads(line) for line in Path(__file__).with_name("original_layers.jsonl").read_text().splitlines()]


@every_case
@pytest.mark.also("jax-kernels")
@gpu_types
@pytest.mark.where("oldest", front=["torch-kernels"])
@pytest.mark.where("newest", front=["jax-kernels"])
@pytest.mark.where("gpu_check", front=["torch-kernels", "jax-kernels"])
@pytest.mark.where("early", front=["torch-kernels"], dtype=["torch.bfloat16"])
@pytest.mark.where(
    "early", front=["jax-kernels"], dtype=["torch.bfloat16"], case=["multiscale", "stats", "power_fraction"]
)
@pytest.mark.where("sanitized", front=["torch-kernels"], dtype=["torch.bfloat16", "torch.float32"])
def test_a_fixed_call(request, front, case, dtype, guarded):
    """Kernels run where they should, and nowhere else. This is also the quick check of a new GPU or Triton."""
    # Rounded operands move a logit by scale · epsilon, so the loss is judged apart, against PyTorch's own error.
    rounded_products = "loss" in case.name and dtype.itemsize == 2
    out, *_ = front.check(
        case.call, case.inputs(dtype), case.leaves, 4 * TOLERANCE[dtype] if rounded_products else None
    )
    assert out.dtype == (torch.float32 if rounded_products else dtype)
    assert (len(guarded) >= 2) == ("kernels" in request.node.name)


@pytest.mark.parametrize("case", OTHER_CASES, ids=str)
@pytest.mark.also("jax-kernels")
@gpu_types
@pytest.mark.where("oldest", front=["torch-kernels"])
@pytest.mark.where("newest", front=["jax-kernels"])
@pytest.mark.where("gpu_check", front=["torch-kernels", "jax-kernels"])
@pytest.mark.where("early", front=["torch-kernels"], dtype=["torch.bfloat16"])
@pytest.mark.where(
    "early", front=["jax-kernels"], dtype=["torch.bfloat16"], case=["multiscale", "stats", "power_fraction"]
)
@pytest.mark.where("sanitized", front=["torch-kernels"], dtype=["torch.bfloat16", "torch.float32"])
def test_another_fixed_call(request, front, case, dtype, guarded):
    inputs = case.inputs(dtype)
    results = front.run(case.call, inputs, case.leaves)
    for actual, wanted in zip(results, expected(case.call, inputs, case.leaves), strict=True):
        assert_close(actual, wanted, 4 * TOLERANCE[dtype] if case.leaves and dtype.itemsize == 2 else None)
    assert bool(guarded) == ("kernels" in request.node.name)


@every_case
def test_stride_zero_inputs_and_gradient(device, case):
    inputs = case.inputs(torch.float32, device)
    inputs[0] = inputs[0][:1].expand_as(inputs[0])
    grad = torch.tensor(0.5, device=device).expand(case.call(tc, *inputs).shape)
    results = differentiate(tc, case.call, inputs, case.leaves, grad)
    for actual, wanted in zip(results, expected(case.call, inputs, case.leaves, grad), strict=True):
        assert_close(actual, wanted)


@every_case
@pytest.mark.also("jax-kernels", "jax-formula", "jax-portable")
def test_no_rows(front, case):
    full = case.inputs(torch.float32)
    inputs = [x[:0] if i in case.rows else x for i, x in enumerate(full)]
    out, *grads = front.run(case.call, inputs, case.leaves)
    assert out.shape == (0, *case.call(tc, *full).shape[1:])
    assert all(torch.equal(grad, torch.zeros_like(x)) for grad, x in zip(grads, inputs, strict=False))


def _wide_rows(api, x, rois):
    return api.roi_align(x, rois, (3, 14), 0.5)


def _many_centres(api, *inputs):
    return api.margin_cross_entropy(*inputs, scale=4.0, sub_centers=2)


@pytest.mark.parametrize(
    "case",
    [
        Case("wide_rows", lambda: [uniform(2, 133, 4, 19), BOXES[:1] * 1.1], _wide_rows),
        Case("many_centres", lambda: [uniform(5, 144), uniform(600, 144), LABELS], _many_centres, 2, 2),
    ],
    ids=str,
)
@pytest.mark.oldest
@pytest.mark.gpu_check
@pytest.mark.sanitized
def test_beyond_a_gpus_block_sizes(kernels, case):
    with gpu_blocks():
        Torch(kernels).check(case.call, case.inputs(torch.float32), case.leaves)


def _spread_out(x, axis):
    """The same values, 2^31 elements apart from end to end. Only the pages in use are ever touched."""
    others = x.select(axis, 0)
    strides = [*others.contiguous().stride()]
    strides.insert(axis, 2**31 // (x.shape[axis] - 1) + 1)
    room = np.zeros(2**31 + x.numel() + x.shape[axis], np.float16)
    return torch.from_numpy(room).as_strided(x.shape, strides).copy_(x)


@pytest.mark.skipif(HAS_GPU, reason="test_gpu.py uses dense arrays of this size")
@pytest.mark.parametrize(
    "name", ["power", "tile", "one_hot", "cosin_add_m", "roi_align", "caffe_max", "volume", "loss"]
)
@pytest.mark.parametrize("axis", [1, -1])
def test_elements_far_apart(kernels, name, axis):
    """The interpreter's int32 wraps as a GPU's does, so an offset that was not widened lands out of bounds."""
    case = BY_NAME[name]
    dense = [x[:2] if i in case.rows else x for i, x in enumerate(case.inputs(torch.float16))]
    grad = torch.randn(case.call(tc, *dense).shape).half()
    wanted = differentiate(tc, case.call, dense, case.leaves, grad)
    inputs = [_spread_out(x, axis % x.ndim) if i < case.data else x for i, x in enumerate(dense)]
    grad = _spread_out(grad, axis % grad.ndim) if grad.ndim > 1 else grad
    for actual, exact in zip(differentiate(tc, case.call, inputs, case.leaves, grad), wanted, strict=True):
        assert_close(actual, exact)


@pytest.mark.skipif(HAS_GPU, reason="test_gpu.py uses a dense output of this size")
def test_output_rows_far_apart(kernels):
    x, rois = BY_NAME["roi_align"].inputs(torch.float16)
    wanted = tc.roi_align(x, rois[:1], (3, 2), 0.5, 2)
    out, options = _spread_out(torch.zeros_like(wanted), 2), roi_spec.box_options(XP, (3, 2), 0.5, 2, False)
    inputs = rois[:1].numpy(), None, None, x.numpy()
    interpreter.run_on_numpy(PRIMITIVES["roi_align"], launch.Machine("interpreter"), options, [out.numpy()], inputs)
    assert torch.equal(out, wanted)


@pytest.mark.parametrize("known", KNOWN, ids=lambda known: known["name"])
def test_known_answers_of_the_original_layers(front, known):
    def tensor(spec):
        return torch.tensor(spec["data"], dtype=getattr(torch, spec["dtype"])).reshape(spec["shape"])

    def call(api, *inputs):
        return getattr(api, known["op"])(*inputs, **known["options"])

    grad = tensor(known["grad_output"]) if "grad_output" in known else None
    results = front.run(call, [tensor(x) for x in known["arrays"]], grad=grad)
    for actual, name in zip(results, ("expected", "expected_grad"), strict=True):
        if name in known:
            torch.testing.assert_close(actual, tensor(known[name]), rtol=known["tolerance"], atol=known["tolerance"])


@pytest.mark.parametrize("number", [np.asarray, lambda x: np.asarray(x)[()], lambda x: torch.tensor(np.asarray(x))])
def test_a_0_d_host_array_does_for_any_number(number):
    def calls(n):
        x, cosine = uniform(2, 3, 10, 19), uniform(5, 11)
        return [
            tc.power(x, n(2), n(0.5), n(1.0)),
            tc.tile(x, n(2), n(-1)),
            tc.bucket_one_hot(x, n(4), n(-0.5), n(0.5), min_axes=n(6)),
            tc.roi_align(x, BOXES, n(2), n(0.5), n(2), n(True), pad_ratio=n(0.1)),
            tc.multiscale_roi_align([x], BOXES, (n(2), n(3)), [n(0.5)]),
            tc.margin_cross_entropy(cosine, cosine.repeat(2, 1), LABELS % 5, n(0.3), sub_centers=n(2), scale=n(8)),
        ]

    with torch.random.fork_rng([]):
        wanted = calls(lambda x: x)
    torch.testing.assert_close(calls(number), wanted, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["multiscale", "roi_align", "loss"])
def test_autocast_to_another_type_leaves_a_formula_alone(name, monkeypatch):
    monkeypatch.setattr("tricaffe.ops.host.LOOPS", {})
    case = BY_NAME[name]
    with torch.autocast("cpu", torch.bfloat16):
        out = case.call(tc, *case.inputs(torch.float16))
    assert torch.equal(out, case.call(tc, *case.inputs(torch.float16)))


@every_case
def test_a_result_may_be_edited_in_place(case, monkeypatch):
    def call(api, *inputs):
        return case.call(api, *inputs).relu_()

    monkeypatch.setattr("tricaffe.ops.host.LOOPS", {})
    Torch("cpu").check(call, case.inputs(), case.leaves)
