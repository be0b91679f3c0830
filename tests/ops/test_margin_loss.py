"""The fused loss: parity with the plain formula, and the inputs that break other libraries."""

import pytest
import torch

import tricaffe.torch as tc
from bench import formulas
from tests.support.cases import uniform
from tests.support.frontends import (
    TOLERANCE,
    Largest,
    NchwJax,
    Torch,
    assert_close,
    differentiate,
    expected,
    jax_on,
    to_jax,
)
from tests.support.switches import HAS_GPU
from tricaffe.ops import tuning
from tricaffe.ops.margin_loss import formula, spec
from tricaffe.torch._arrays import InOp

pytestmark = [pytest.mark.usefixtures("guarded"), pytest.mark.also("torch-portable")]


def _loss(api, embeddings, weight, labels):
    return api.margin_cross_entropy(embeddings, weight, labels)


def _inputs(rows=6, classes=20, depth=16, dtype=torch.float32):
    return [uniform(rows, depth).to(dtype), uniform(classes, depth).to(dtype), torch.randint(classes, (rows,))]


@pytest.mark.parametrize("fallback", ["linear", "continuous", "easy", "clip", "none"])
def test_margin_gradients_on_both_sides_of_each_fallback(device, fallback):
    def call(api, embeddings, weight, margin, labels):
        return api.margin_cross_entropy(embeddings, weight, labels, margin, scale=2.0, fallback=fallback)

    angles, margins = torch.tensor([[0.2, 1.0, 2.0, 2.9], [-0.5, 0.5, 0.5, 0.7]], dtype=torch.float64)
    inputs = [torch.stack([angles.cos(), angles.sin()], 1), torch.eye(2).double(), margins, torch.zeros(4).long()]
    Torch(device).check(call, inputs, leaves=3)


@pytest.mark.parametrize("fuse", [0, 1])
@pytest.mark.parametrize("depth", [32, 24], ids=["direct", "copied"])
@pytest.mark.oldest
def test_fused_and_separate_kernels(kernels, small_blocks, fuse, depth):
    def call(api, *inputs):  # at a small scale every class has a share of the gradient
        return api.margin_cross_entropy(*inputs, scale=4.0)

    with tuning.overridden({f"{name}/float32": {"fuse": fuse} for name in ("loss_statistics", "loss_logits")}):
        labels = torch.tensor([0, 47, 48, 69, 15])  # at both ends of both chunks
        Torch(kernels).check(call, [*_inputs(5, 70, depth)[:2], labels], leaves=2)


@pytest.mark.parametrize("fuse", [0, 1])
@pytest.mark.parametrize("subs", [1, 2])
def test_a_small_batch_reads_a_float32_weight_in_place(kernels, small_blocks, guarded, fuse, subs):
    """Centres of any length, whose norms come from the unrounded weight."""

    def call(api, *inputs):
        return api.margin_cross_entropy(*inputs, scale=4.0, sub_centers=subs)

    embeddings, weight, labels = _inputs(5, 70, 32)
    weight = (weight * torch.logspace(-8, 8, 70)[:, None]).repeat_interleave(subs, 0) * torch.tensor([1, -1] * 70)[
        : 70 * subs, None
    ]
    inputs = [embeddings.bfloat16(), weight, labels]
    with tuning.overridden({f"{name}/rounding": {"fuse": fuse} for name in ("loss_statistics", "loss_logits")}):
        actual, wanted = Torch(kernels).run(call, inputs, 2), expected(call, inputs, 2)
    assert HAS_GPU or list(guarded).count("loss_norms_kernel") == 1 - fuse
    for x, y, unit in zip(actual, wanted, (1, 1, weight.norm(dim=1, keepdim=True)), strict=True):
        assert_close(x * unit, y * unit, 2 * TOLERANCE[torch.bfloat16])


@pytest.mark.parametrize("depth", [16, 12], ids=["direct", "copied"])
def test_sub_centres_over_several_tiles_granules_and_chunks(kernels, small_blocks, depth):
    def call(api, *inputs):
        return api.margin_cross_entropy(*inputs, scale=4.0, sub_centers=3)

    with tuning.overridden({"loss": {"granule": 32, "most_classes": 64}}):
        Torch(kernels).check(call, [*_inputs(3, 3 * 83, depth)[:2], torch.tensor([0, 64, 82])], leaves=2)


def test_embeddings_longer_than_a_row_block(device):
    Torch(device).check(_loss, _inputs(3, 5, 530, torch.float64), leaves=2)


def test_many_rows_share_a_label(device):
    embeddings, weight, _ = _inputs(9, dtype=torch.float64)
    Torch(device).check(_loss, [embeddings, weight, torch.tensor([4, 4, 7, 4, -100, 7, 4, 19, 4])], leaves=2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_an_embedding_on_or_opposite_its_centre(device, dtype):
    _, weight, _ = _inputs(dtype=dtype)
    inputs = [torch.cat([weight[:2], -weight[2:4]]), weight, torch.arange(4)]
    results = Torch(device).run(_loss, inputs, leaves=2)
    assert all(x.isfinite().all() for x in results)
    assert_close(results[0], expected(_loss, inputs)[0], 2e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
def test_zero_vectors_get_no_gradient(device, dtype):
    embeddings, weight, _ = _inputs(3, dtype=dtype)
    embeddings[1] = weight[2] = weight[5] = 0
    inputs = [embeddings, weight, torch.tensor([2, 0, 1])]
    _, by_embeddings, by_weight = Torch(device).check(_loss, inputs, 2, 2e-2 if dtype == torch.float16 else None)
    assert not by_embeddings[1].any()
    assert not by_weight[[2, 5]].any()


def test_all_rows_ignored(front):
    embeddings, weight, labels = _inputs()
    embeddings[0] = float("nan")
    results = front.run(_loss, [embeddings, weight, torch.full_like(labels, -100)], leaves=2)
    assert not any(x.any() for x in results)


def test_a_bad_label_makes_the_loss_nan_and_adds_no_gradient(front, unchecked):
    embeddings, weight, _ = _inputs(3, dtype=torch.float64)
    loss, *grads = front.run(_loss, [embeddings, weight, torch.tensor([1, 20, 3])], leaves=2)
    assert loss.isnan()
    for actual, wanted in zip(
        grads, expected(_loss, [embeddings, weight, torch.tensor([1, -1, 3])], 2)[1:], strict=True
    ):
        assert_close(actual, wanted)


def test_a_nan_in_the_weight_is_not_lost(device):
    embeddings, weight, _ = _inputs(2)
    weight[7, 3] = float("nan")
    assert all(x.isnan().any() for x in Torch(device).run(_loss, [embeddings, weight, torch.tensor([0, 1])], 2))


@pytest.mark.parametrize("wanted", [0, 1])
def test_one_input_frozen_and_two_backward_passes(device, wanted):
    inputs = [x.to(device) for x in _inputs(dtype=torch.float64)]
    truth = expected(_loss, inputs, 2, torch.tensor(1.0))
    with torch.no_grad():
        assert_close(_loss(tc, *inputs), truth[0])
    loss = _loss(tc, *[x.requires_grad_(i == wanted) for i, x in enumerate(inputs)])
    loss.backward(retain_graph=True)
    loss.backward()
    assert_close(inputs[wanted].grad, 2 * truth[1 + wanted])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("float32_weight", [False, True])
def test_16_bit_error_is_no_larger_than_the_unfused_formulas(device, dtype, float32_weight):
    def under_autocast(function):
        def call(api, *inputs):
            with torch.autocast(device, dtype):
                return function(api, *inputs)

        return call

    embeddings, weight, labels = _inputs(16, 200, 64, dtype)
    inputs = [x.to(device) for x in (embeddings, weight.float() * 1.001 if float32_weight else weight, labels)]
    truth = expected(_loss, inputs, 2)
    ours = differentiate(tc, under_autocast(_loss), inputs, 2)
    unfused = differentiate(torch, under_autocast(formulas.margin_cross_entropy), inputs, 2)
    for a, b, exact in zip(ours[1:], unfused[1:], truth[1:], strict=True):
        assert (a.cpu().double() - exact).norm() <= (b.cpu().double() - exact).norm()
    assert_close(ours[0], truth[0], torch.finfo(dtype).eps / 8)
    assert [x.dtype for x in ours] == [torch.float32, dtype, inputs[1].dtype]


@pytest.mark.parametrize("upstream", [1e-9, 6e4])
def test_float16_products_survive_any_upstream_scale(device, upstream):
    def call(api, *inputs):
        with torch.autocast(device, torch.float16, enabled=api is tc):
            return _loss(api, *inputs)

    inputs, grad = _inputs(), torch.tensor(upstream)
    for actual, wanted in zip(
        Torch(device).run(call, inputs, 2, grad)[1:], expected(call, inputs, 2, grad)[1:], strict=True
    ):
        assert_close(actual / upstream, wanted / upstream, 2e-2)


@pytest.mark.parametrize("bad", [float("inf"), float("nan")])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_non_finite_upstream_gradient_spoils_one_embedding_alone(device, bad, dtype):
    def call(api, *inputs):
        return api.margin_cross_entropy(*inputs, scale=4.0, reduction="none")

    inputs = _inputs(3, dtype=dtype)
    _, by_embeddings, by_weight = Torch(device).run(call, inputs, 2, torch.tensor([bad, 1, 2]))
    assert not by_embeddings[0].isfinite().any() and not by_weight.isfinite().all()
    assert_close(by_embeddings[1:], expected(call, inputs, 2, torch.tensor([0.0, 1, 2]))[1][1:], 4 * TOLERANCE[dtype])


def test_the_formula_never_holds_the_logits():
    embeddings, weight, labels = _inputs(512, 100_000, 8)
    inputs = spec.Inputs(embeddings, weight, labels, *torch.tensor([0.5, 0, 64]))
    options, xp = spec.options("linear", False, 1, 0.0, "mean"), InOp(on_cpu=True)
    with Largest() as largest:
        losses, _, *saved = formula.margin_cross_entropy(xp, options, *inputs)
        formula.margin_cross_entropy_backward(
            xp, spec.BackwardOptions(True, True, False, options), *inputs, *saved, losses, None
        )
    assert weight.numel() < largest.elements < 512 * 100_000 / 20
    with jax_on("cpu", x64=False) as jax:
        step = jax.jit(jax.grad(NchwJax().margin_cross_entropy, (0, 1)))
        plan = step.lower(to_jax(embeddings), to_jax(weight), to_jax(labels.int())).compile().memory_analysis()
    assert 2**20 < plan.temp_size_in_bytes < 512 * 100_000 * 4 / 4
