"""The loss's statistics, its rules for the other classes, and the nearest classes."""

import functools
import math

import pytest
import torch

import tricaffe.torch as tc
from tests.support import reference
from tests.support.cases import uniform
from tests.support.frontends import TOLERANCE, NchwJax, Torch, assert_close, expected, jax_on, to_jax, to_torch
from tests.support.switches import gpu_blocks
from tricaffe.ops import tuning

pytestmark = [pytest.mark.usefixtures("guarded", "small_blocks"), pytest.mark.also("torch-portable")]
RULES = [{"inter_top_k": 3, "inter_margin": 0.3}, {"inter_filter": 0.2}, {"curriculum": 0.4}]
every_rule = pytest.mark.parametrize("rule", RULES, ids=lambda rule: next(iter(rule)))
direct_and_copied = pytest.mark.parametrize("depth", [16, 7], ids=["direct", "copied"])
NAN, INF = math.nan, math.inf


def _same(actual, wanted, tolerance=None):
    """Cosines, and then classes."""
    for x, y in zip(actual[:-1], wanted[:-1], strict=True):
        assert_close(x, y, tolerance)
    assert actual[-1].tolist() == wanted[-1].tolist()


def _stats(front, *inputs, **options):
    return front.run(lambda api, *x: api.margin_cross_entropy(*x, return_stats=True, **options)[1], inputs, leaves=0)


def _top(front, embeddings, weight, *k, **options):
    return front.run(lambda api, *x: api.cosine_top_k(*x, *k, **options), [embeddings, weight], leaves=0)


@every_rule
@pytest.mark.parametrize(("rows", "depth", "subs"), [(3, 16, 1), (18, 7, 2)], ids=["fused", "separate"])
@pytest.mark.oldest
def test_a_rule_with_every_gradient(kernels, rule, rows, depth, subs):
    def call(api, embeddings, weight, margin, scale, labels):
        options = {"sub_centers": subs, "label_smoothing": 0.1, "reduction": "none", "straight_through": subs > 1}
        return api.margin_cross_entropy(embeddings, weight, labels, margin, scale=scale, **options, **rule)

    labels = torch.randint(70, (rows,)).index_fill(0, torch.tensor(1), -1)
    inputs = [uniform(rows, depth), uniform(70 * subs, depth), uniform(rows, low=-0.5), torch.tensor(5.0).double()]
    Torch(kernels).check(call, [*inputs, labels], leaves=4)


@every_rule
def test_an_ignored_row_adds_nothing_at_a_large_scale(front, rule):
    inputs = [uniform(3, 16), uniform(20, 16), torch.tensor([1, -1, 3])]
    front.check(lambda api, *x: api.margin_cross_entropy(*x, scale=3000.0, **rule), inputs, 2)


def test_the_lower_of_equal_classes_is_picked(front):
    weight = torch.eye(16).double()[torch.arange(60) % 4]  # every fourth class is the same, across tiles and chunks
    inputs = [uniform(2, 16), weight, torch.tensor([0, 5])]
    front.check(lambda api, *x: api.margin_cross_entropy(*x, scale=4.0, inter_top_k=6, inter_margin=0.5), inputs, 2)


def test_a_pick_almost_on_its_embedding_fits_float16(kernels):
    """Its slope is in the hundreds, on top of the factor that brings the gradients into the type's range."""
    embeddings, weight = torch.eye(16)[:1].half(), torch.eye(16)[[0, 1]].half()
    embeddings[0, 2] = 0.035

    def call(api, *x):
        return api.margin_cross_entropy(*x, scale=8.0, inter_top_k=1, inter_margin=0.5)

    results = Torch(kernels).run(call, [embeddings, weight, torch.tensor([1])], 2)
    assert all(x.isfinite().all() for x in results) and results[1].any()


@pytest.mark.parametrize("rule", [{}, {"inter_top_k": 6, "inter_margin": 0.2}, *RULES[1:]], ids=str)
@pytest.mark.parametrize(("gap", "hard_row"), [(0.3, True), (0.46, False)], ids=["beside a hard row", "all easy"])
def test_float16_keeps_the_gradients_of_easy_rows(kernels, rule, gap, hard_row):
    """The easy rows' other classes have 1e-8, or 1e-13, of the softmax."""

    def call(api, *x):
        with torch.autocast(kernels, torch.float16, enabled=api is tc):
            return api.margin_cross_entropy(*x, 0.0, **rule)

    others = -rule.get("inter_margin", 0) - 0.02 * torch.rand(3, 7)  # so that the picks end near 0
    cosines = torch.where(torch.eye(3, 7).bool(), gap, others)
    embeddings = torch.cat([cosines, (1 - cosines.square().sum(1, keepdim=True)).sqrt()], 1)
    inputs = [embeddings, torch.eye(7, 8), torch.tensor([0, 1, 5 if hard_row else 2])]
    actual, wanted = Torch(kernels).run(call, inputs, 2)[1].double(), expected(call, inputs, 2)[1]
    assert ((actual - wanted).norm(dim=1) < 0.02 * wanted.norm(dim=1)).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@direct_and_copied
def test_no_returned_cosine_is_beyond_one(front, dtype, depth):
    x = uniform(12, depth).to(dtype)
    own, rival, _ = _stats(front, torch.cat([x, -x]), torch.cat([x, x]), torch.arange(24) % 12)
    every, _ = _top(front, x, torch.cat([x, -x]), 24)
    for cosines in (own, rival[:12], every[:, [0, -1]]):
        assert cosines.abs().max() <= 1 and cosines.abs().min() > 0.99
    cosines, classes = _top(front, x, torch.cat([x, 3 * x]), 2)
    assert (
        (cosines[:, 0] > cosines[:, 1]) | (classes[:, 0] < classes[:, 1])
    ).all()  # also where the clamp made the tie


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@direct_and_copied
def test_a_vector_whose_squares_overflow_counts_as_non_finite(front, dtype, depth):
    plain, labels = torch.eye(depth, dtype=dtype)[:2] + 0.5, torch.arange(2)
    huge = torch.stack([plain[0] * torch.finfo(dtype).max ** 0.5, plain[1]])
    cosines, classes = _top(front, huge, plain)
    assert cosines.isnan().tolist() == [[True], [False]] and classes.tolist() == [[-1], [1]]
    assert _top(front, plain, huge, 2)[1].tolist() == [[1, -1]] * 2
    for pair, spoiled in (((huge, plain), [True, False]), ((plain, huge), [True, True])):
        losses, grad = front.run(lambda api, *x: api.margin_cross_entropy(*x, reduction="none"), [*pair, labels])
        assert losses.isnan().tolist() == grad.isnan().any(1).tolist() == spoiled


@pytest.mark.parametrize("name", ["inter_margin", "curriculum"])
def test_a_rules_value_gets_no_gradient_and_compiles_once(name):
    def call(api, value):
        return api.margin_cross_entropy(*inputs, scale=4.0, inter_top_k=2 * (name == "inter_margin"), **{name: value})

    inputs = uniform(4, 8).requires_grad_(), uniform(9, 8), torch.arange(4)
    torch.compiler.reset()
    compiled = torch.compile(functools.partial(call, tc), backend="aot_eager", fullgraph=True)
    for step in range(3):
        value = torch.tensor(step / 5, dtype=torch.float64, requires_grad=True)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            loss = compiled(value)
        assert_close(loss, call(reference, step / 5))
        assert torch.autograd.grad(loss, value, allow_unused=True) == (None,)


@direct_and_copied
@pytest.mark.parametrize("options", [{}, {"sub_centers": 2, "curriculum": 0.3}], ids=["plain", "with a rule"])
def test_stats(front, depth, options):
    subs = options.get("sub_centers", 1)
    inputs = uniform(5, depth), uniform(70 * subs, depth), torch.tensor([0, 69, -1, 48, 7])
    inputs[0][1] = inputs[1][-1]  # the label is the nearest of all
    _same(_stats(front, *inputs, scale=-3.0, **options), reference.stats(*inputs, subs))


def test_stats_change_neither_loss_nor_gradients(front):
    def call(api, *inputs):
        if api is reference:
            return api.margin_cross_entropy(inputs[0].nan_to_num(0), *inputs[1:], scale=4.0)
        loss, stats = api.margin_cross_entropy(*inputs, scale=4.0, return_stats=True)
        assert stats._fields == ("label_cosine", "rival_cosine", "rival")
        return loss + stats.label_cosine[0] + stats.rival_cosine[0] - constant

    embeddings = uniform(3, 16).index_fill(0, torch.tensor(2), NAN)  # an ignored row may hold anything
    inputs = [embeddings, uniform(20, 16), torch.tensor([3, 19, -1])]
    constant = sum(x[0].item() for x in reference.stats(*inputs)[:2])
    front.check(call, inputs, 2)


def test_stats_at_the_edges(front, unchecked):
    weight = torch.eye(16).double()[torch.arange(40) % 4]
    weight[0, 3], weight[4, 0] = NAN, INF
    embeddings, labels = torch.eye(16).double()[[0, 0, 1]], torch.tensor([1, 8, 40])
    _same(_stats(front, embeddings, weight, labels), torch.tensor([[0, 1, NAN], [1, 1, NAN], [8, 12, -1]]).double())
    _same(_stats(front, embeddings[:1], weight[8:9], labels[:1] * 0), torch.tensor([[1], [-INF], [-1]]).double())
    assert [x.shape for x in _stats(front, embeddings[:0], weight, labels[:0])] == [(0,)] * 3


@direct_and_copied
def test_top_k_ties_and_values_that_are_not_finite(front, depth):
    weight = torch.eye(depth)[torch.arange(120) % 3]
    weight[2, 1], weight[7, 0] = NAN, INF  # in classes 1 and 3
    embeddings = torch.eye(depth)[[0, 1, 2, 0]] * torch.tensor([[1], [-1], [0], [INF]])
    for k in (4, 60):
        _same(_top(front, embeddings, weight, k, sub_centers=2), reference.cosine_top_k(embeddings, weight, k, 2))


@pytest.mark.parametrize("types", [("bfloat16", "bfloat16"), ("float16", "float16"), ("bfloat16", "float32")], ids=str)
@direct_and_copied
def test_top_k_is_as_exact_as_float32(device, types, depth):
    inputs = [uniform(n, depth).to(device, getattr(torch, name)) for n, name in zip((3, 50), types, strict=True)]
    with torch.autocast(device, torch.bfloat16):
        found = tc.cosine_top_k(inputs[0].requires_grad_(), inputs[1].T.contiguous().T if depth == 7 else inputs[1], 3)
    assert [(x.dtype, x.requires_grad) for x in found] == [(torch.float32, False), (torch.int64, False)]
    _same(found, reference.cosine_top_k(*(x.detach().cpu().double() for x in inputs), 3), TOLERANCE[torch.float32])


@pytest.mark.oldest
@pytest.mark.sanitized
def test_the_largest_k_with_a_gpus_block_sizes(kernels):
    inputs = uniform(2, 16).float(), uniform(300, 16).float()
    with gpu_blocks(2), tuning.overridden({"loss": {}, "top_k": {}}):
        _same(_top(Torch(kernels), *inputs, 128), reference.cosine_top_k(*(x.double() for x in inputs), 128))


def test_more_classes_than_the_kernels_keep(front, monkeypatch):
    monkeypatch.setattr("tricaffe.ops.top_k.formula.MOST_SHARE", 1500)
    inputs = uniform(3, 8), uniform(2100, 8)
    _same(_top(front, *inputs, 2048), reference.cosine_top_k(*inputs, 2048))


@pytest.mark.parametrize("spoiler", ["none", "ties", "NaN"])
def test_the_cpus_shortlist_in_several_tiles(monkeypatch, spoiler):
    monkeypatch.setattr("tricaffe.torch._arrays.CPU_ENTRIES", 2**10)
    embeddings, weight = uniform(70, 8), uniform(2501, 8)
    weight[[1023, 2500]] = embeddings[:2] + 0.01  # in the columns that fill no group
    if spoiler == "ties":
        weight = torch.eye(8).double()[torch.randint(8, (2501,))]
    weight[1700, 0] += NAN if spoiler == "NaN" else 0
    _same(_top(Torch("cpu"), embeddings, weight, 5), wanted := reference.cosine_top_k(embeddings, weight, 5))
    inputs = embeddings[:9], weight, wanted[1][:9, 0]  # each label is the nearest, and must be left out
    _same(_stats(Torch("cpu"), *inputs), reference.stats(*inputs))
    if spoiler != "NaN":
        Torch("cpu").check(lambda api, *x: api.margin_cross_entropy(*x, scale=4.0, inter_top_k=3), inputs, 2)


def _whole_head(api, embeddings, weight, labels):
    loss, stats = api.margin_cross_entropy(embeddings, weight, labels, scale=4.0, inter_top_k=2, return_stats=True)
    return loss, *stats, *api.cosine_top_k(embeddings, weight, 3)


def _wanted_of_whole_head(*inputs):
    loss = reference.margin_cross_entropy(*inputs, scale=4.0, inter_top_k=2)
    return loss, *reference.stats(*inputs), *reference.cosine_top_k(*inputs[:2], 3)


def _all_close(actual, wanted):
    for x, y in zip(actual, wanted, strict=True):
        assert_close(x.double(), y.double())


@pytest.mark.parametrize("how", ["compile", "export"])
@pytest.mark.oldest
def test_one_graph_serves_every_size(how):
    class Head(torch.nn.Module):
        def forward(self, embeddings, weight, labels):
            return _whole_head(tc, embeddings, weight, labels)

    first, second = ((uniform(n, 8), uniform(classes, 8), torch.arange(n)) for n, classes in ((4, 9), (6, 21)))
    torch.compiler.reset()
    if how == "export":
        free = {0: torch.export.Dim.DYNAMIC}
        head = torch.export.export(Head(), first, dynamic_shapes=[free] * 3).module()
    else:
        head = torch.compile(Head(), backend="aot_eager", fullgraph=True, dynamic=True)
    _all_close(head(*first), _wanted_of_whole_head(*first))
    with torch.compiler.set_stance("fail_on_recompile"):
        _all_close(head(*second), _wanted_of_whole_head(*second))


@pytest.mark.parametrize("axes", [(0, None, 0), (None, 0, None)], ids=["rows", "weights"])
def test_vmap(front, axes):
    def call(api, *x):
        return (torch.vmap if api is tc else pytest.importorskip("jax").vmap)(
            functools.partial(_whole_head, api), axes
        )(*x)

    both = uniform(2, 3, 8), uniform(2, 9, 8), torch.randint(9, (2, 3))
    found = front.run(call, [x[0] if axis is None else x for x, axis in zip(both, axes, strict=True)], leaves=0)
    for i in range(2):
        inputs = [x[0 if axis is None else i] for x, axis in zip(both, axes, strict=True)]
        _all_close([x[i] for x in found], _wanted_of_whole_head(*inputs))


def test_margins_as_columns(front):
    inputs = [uniform(3), uniform(3), uniform(3, 8), uniform(5, 8), torch.tensor([4, -1, 0])]
    for call in (
        lambda api, a, b, *x: api.margin_cross_entropy(*x, a, cos_margin=b),
        lambda api, a, b, x, _, y: api.angular_margin(x, y, a, cos_margin=b),
    ):
        results = front.run(call, [inputs[0][:, None], inputs[1][:, None], *inputs[2:]], 2)
        for actual, wanted in zip(
            [results[0], results[1][:, 0], results[2][:, 0]], expected(call, inputs, 2), strict=True
        ):
            assert_close(actual, wanted)


def test_labels_as_a_column(front):
    inputs = [uniform(3, 8), uniform(5, 8), torch.tensor([4, -1, 0])]
    for call in (lambda api, *x: api.margin_cross_entropy(*x), lambda api, x, _, y: api.angular_margin(x, y)):
        assert_close(front.run(call, [*inputs[:2], inputs[2][:, None]])[1], expected(call, inputs)[1])


def test_flax_parameters():
    nnx = pytest.importorskip("flax.nnx")

    class Head(nnx.Module):
        def __init__(self):
            self.weight, self.scale = nnx.Param(to_jax(inputs[1])), nnx.Param(to_jax(torch.tensor(8.0).double()))

    def call(api, weight, scale):
        return api.margin_cross_entropy(arrays[0], weight, arrays[2], scale=scale)

    arrays = inputs = [uniform(3, 8), uniform(5, 8), torch.tensor([4, -1, 0])]
    wanted = expected(call, [inputs[1], torch.tensor(8.0)], 2, torch.tensor(1.0))
    with jax_on("cpu"):
        arrays = [*map(to_jax, inputs)]
        grads = nnx.grad(lambda head: call(NchwJax(), head.weight, head.scale))(Head())
        assert_close(to_torch(grads["weight"][...]), wanted[1])
        assert_close(to_torch(grads["scale"][...]), wanted[2])
        assert (
            NchwJax().cosine_top_k(arrays[0], Head().weight)[1].tolist()
            == reference.cosine_top_k(*inputs[:2])[1].tolist()
        )
