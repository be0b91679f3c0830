"""The loss modules, and the recipes in docs/recipes.md."""

import contextlib
import copy
import functools
import math
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tricaffe
import tricaffe.torch as tc
from tests.support import reference
from tests.support.frontends import Recorder
from tests.support.pages import ROOT

every_peer = pytest.mark.parametrize("name", ["ArcFaceLoss", "CosFaceLoss", "SubCenterArcFaceLoss"])
both_losses = pytest.mark.parametrize("kind", [tc.nn.ArcFaceLoss, tc.nn.CosFaceLoss])


def batch(rows=6, classes=5, size=8, device="cpu", dtype=torch.float64):
    embeddings = torch.randn(rows, size, dtype=dtype, device=device, requires_grad=True)
    return embeddings, torch.randint(classes, (rows,), device=device)


def plain_loss(embeddings, weight, labels, of_angle, scale=64.0):
    """`of_angle` turns each row's angle to its own class into that class's logit, before the scale."""
    cosines = F.cosine_similarity(embeddings[:, None], weight[None], dim=2)
    own = F.one_hot(labels, len(weight)).bool()
    return F.cross_entropy(scale * torch.where(own, of_angle(cosines[own].acos())[:, None], cosines), labels)


def assert_same_training(ours, theirs, *leaves):
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, leaves)) for loss in (ours, theirs)))


@pytest.fixture(scope="module")
def recipes():
    page = (ROOT / "docs" / "recipes.md").read_text(encoding="utf-8")
    names = {}
    for block in re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        exec(block, names)
    return names


def assert_matches_metric_learning(name, device, recipes, sizes, degrees, scale, seed):
    peer = pytest.importorskip("pytorch_metric_learning.losses")
    torch.manual_seed(seed)
    (_, classes, size), (embeddings, labels) = sizes, batch(*sizes, device)
    margin, centres = degrees / 120 if name == "CosFaceLoss" else degrees, {"sub_centers": 3} if "Sub" in name else {}
    theirs = getattr(peer, name)(num_classes=classes, embedding_size=size, margin=margin, scale=scale, **centres)
    theirs = theirs.to(device, torch.float64)
    if name == "CosFaceLoss":
        ours = tc.nn.CosFaceLoss(classes, size, margin, scale=scale, device=device, dtype=torch.float64)
        ours.load_state_dict({"weight": theirs.W.T})
    else:
        ours = recipes["from_metric_learning"](theirs.state_dict(), degrees, scale, **centres).to(device)

    loss, expected = ours(embeddings, labels), theirs(embeddings, labels)
    by_embeddings, by_weight = torch.autograd.grad(expected, (embeddings, theirs.W))
    results = loss, *torch.autograd.grad(loss, (embeddings, ours.weight)), ours.logits(embeddings)
    torch.testing.assert_close(results, (expected, by_embeddings, by_weight.T, theirs.get_logits(embeddings)))


@every_peer
@given(
    sizes=st.tuples(st.integers(1, 9), st.integers(2, 12), st.integers(2, 20)),
    degrees=st.floats(0, 120),  # far enough to reach the fallback
    scale=st.floats(1, 64),
    seed=st.integers(0, 1000),
)
def test_weights_from_metric_learning_give_its_loss_gradients_and_logits(name, recipes, sizes, degrees, scale, seed):
    assert_matches_metric_learning(name, "cpu", recipes, sizes, degrees, scale, seed)


@every_peer
def test_the_kernels_match_metric_learning(name, recipes, kernels):
    assert_matches_metric_learning(name, kernels, recipes, (9, 7, 12), 95.0, 64.0, 0)


def test_insightface_shards_give_its_loss_and_straight_through_gradient(recipes):
    weight, (embeddings, labels) = torch.randn(5, 8, dtype=torch.float64), batch()
    weight[labels[0]] = 0.1 * weight[labels[0]] - embeddings[0].detach()  # past pi, where a fallback would show
    head = recipes["from_insightface"]([{"state_dict_softmax_fc": {"weight": shard}} for shard in weight.split(3)])
    assert torch.equal(head.weight, weight)
    expected = plain_loss(embeddings, head.weight, labels, lambda t: t.cos() + ((t + 0.5).cos() - t.cos()).detach())
    assert_same_training(head(embeddings, labels), expected, embeddings, head.weight)


def test_the_adaface_recipe(recipes):
    module, (embeddings, labels) = recipes["AdaFace"](5, 8, h=0.9, momentum=0.999).double(), batch(12)
    norms = embeddings.detach().float().norm(dim=1)
    module.head.weight.data[labels[norms.argmax()]] += embeddings.data[norms.argmax()]  # an angle that clips at 0
    loss, (mean, deviation) = module(embeddings, labels), module.moments.view(torch.float32)
    torch.testing.assert_close((mean, deviation), (0.999 * norms.mean() + 0.02, 0.999 * norms.std() + 0.1))
    z = (0.9 * (norms - mean) / (deviation + 0.001)).clamp(-1, 1)
    expected = plain_loss(
        embeddings, module.head.weight, labels, lambda t: (t - 0.4 * z).clamp(0, math.pi).cos() - 0.4 * (1 + z)
    )
    assert_same_training(loss, expected, embeddings, module.head.weight)


def test_adafaces_moments_move_in_bfloat16_and_survive_odd_batches(recipes):
    module, labels = recipes["AdaFace"](5, 4).bfloat16(), torch.tensor([0, 1])
    embeddings = torch.full((2, 4), 11.0, dtype=torch.bfloat16)
    for _ in range(10):
        module(embeddings, labels)
    module(embeddings[:1], labels[:1])
    module(embeddings * math.nan, labels)
    torch.testing.assert_close(module.moments.view(torch.float32), torch.tensor([22 - 2 * 0.99**10, 100 * 0.99**10]))
    assert module(embeddings, labels).isfinite()


def test_the_magface_recipe(recipes):
    head, (directions, labels) = recipes["mag_head"].double(), batch(12, 100, 32)
    embeddings = torch.linspace(5, 130, 12)[:, None] * F.normalize(directions)
    embeddings = embeddings.detach().requires_grad_()
    a = embeddings.square().sum(1).sqrt().clamp(10, 110)
    margin = 0.45 + 0.0035 * (a - 10)
    expected = plain_loss(embeddings, head.weight, labels, lambda t: torch.where(t < math.pi / 2, t + margin, t).cos())
    expected = expected + 35 * (a / 12100 + a**-1).mean()
    assert_same_training(recipes["magface"](head, embeddings, labels), expected, embeddings, head.weight)


@pytest.mark.parametrize(
    ("name", "mean", "logit"),
    [("elastic_arc", 0.5, lambda t, m: (t + m).cos()), ("elastic_cos", 0.35, lambda t, m: t.cos() - m)],
)
def test_the_elasticface_recipe(recipes, name, mean, logit):
    head, (embeddings, labels) = recipes[name].double(), batch(6, 100, 32)
    with torch.random.fork_rng([]):
        margins = (mean + 0.0125 * torch.randn(6)).double()
    expected = plain_loss(embeddings, head.weight, labels, lambda t: logit(t, margins))
    assert_same_training(recipes["elasticface"](head, embeddings, labels), expected, embeddings, head.weight)


def test_the_schedule_and_evaluation_recipes(recipes):
    embeddings, weight, labels = recipes["embeddings"], recipes["head"].weight, recipes["labels"]
    margins = [0.05 * step for step in range(11)] + [0.5]
    expected = [plain_loss(embeddings, weight, labels, lambda t, m=m: (t + m).cos()).item() for m in margins]
    assert recipes["history"] == pytest.approx(expected, rel=1e-5)
    cosines = F.cosine_similarity(embeddings[:, None], weight[None], dim=2)
    torch.testing.assert_close(recipes["logits"] / 64, cosines)
    assert torch.equal(recipes["top"], cosines.argmax(1)) and torch.equal(recipes["top_5"], cosines.topk(5).indices)


def test_the_recipes_that_weight_rows_or_look_up_margins(recipes):
    embeddings, labels, head, by_row = (recipes[name] for name in ("embeddings", "labels", "head", "by_row"))
    margins = 0.05 + 0.45 / recipes["counts"][labels].sqrt().sqrt()
    wanted = reference.margin_cross_entropy(embeddings, head.weight, labels, margins)
    torch.testing.assert_close(recipes["per_class_loss"], wanted.float())
    logits = reference.angular_margin(reference.cosines(embeddings, by_row.weight, 1), labels, scale=16.0).float()
    torch.testing.assert_close(recipes["weighted_loss"], F.cross_entropy(logits, labels, 1 / recipes["counts"]))
    shares = logits.softmax(1)[range(16), labels]
    torch.testing.assert_close(recipes["focal_loss"], -((1 - shares) ** 2 * shares.log()).mean())
    both = [
        plain_loss(recipes["mixed"], head.weight, y, lambda t: (t + 0.5).cos())
        for y in (labels, labels[recipes["partners"]])
    ]
    torch.testing.assert_close(recipes["mixup_loss"], 0.7 * both[0] + 0.3 * both[1])


def test_the_sphereface_recipe(recipes):
    def blended(angle):
        c, k = angle.cos(), (4 * angle.detach() / math.pi).floor()
        return c + ((-1) ** k * (8 * c**4 - 8 * c**2 + 1) - 2 * k - c) / 6

    head, (embeddings, labels) = tc.nn.ArcFaceLoss(5, 3).double(), batch(30, size=3)
    expected = plain_loss(embeddings, head.weight, labels, blended, embeddings.norm(dim=1, keepdim=True))
    assert_same_training(recipes["sphereface"](head, embeddings, labels), expected, embeddings, head.weight)


def test_the_wespeaker_recipes(recipes):
    projection, (embeddings, labels) = recipes["Projection"](8, 5).double(), batch()
    projection.update(0.3)
    scores, loss = projection(embeddings, labels)
    expected = reference.margin_cross_entropy(embeddings, projection.weight, labels, 0.3, 32.0, fallback="continuous")
    assert_same_training(loss, expected, embeddings, projection.weight)
    assert torch.equal(scores.argmax(1), reference.cosines(embeddings, projection.weight, 1).argmax(1))


def test_the_as_norm_recipe_searches_each_utterance_once(recipes):
    (utterances, cohort), trials = F.normalize(torch.randn(404, 8).double()).split([4, 400]), torch.randint(4, (30, 2))
    enrolled, tested = utterances[trials[:, 0]], utterances[trials[:, 1]]
    nearest = [(side @ cohort.T).sort().values[:, -300:] for side in (enrolled, tested)]
    sides = [((enrolled * tested).sum(1) - x.mean(1)) / x.std(1, correction=0) for x in nearest]
    with Recorder() as recorder:
        torch.testing.assert_close(recipes["as_norm"](3 * utterances, trials, 2 * cohort), (sides[0] + sides[1]) / 2)
    assert [len(arguments[0]) for _, arguments in recorder.calls] == [4]


def test_the_recipe_that_samples_in_jax(recipes):
    jax, embeddings, weight, labels = (
        recipes["jax"],
        torch.randn(4, 8),
        torch.randn(50, 8),
        torch.tensor([49, -1, 7, 7]),
    )
    arrays = jax.random.key(0), embeddings.numpy(), weight.numpy(), labels.int().numpy()
    loss, grad = jax.jit(jax.value_and_grad(recipes["sampled_loss"], 2), static_argnums=4)(*arrays, 10)
    used = torch.tensor((grad != 0).any(1).tolist())
    assert used.sum() == 10 and used[[7, 49]].all()
    places = torch.where(labels < 0, -1, used.cumsum(0)[labels] - 1)
    assert float(loss) == pytest.approx(reference.margin_cross_entropy(embeddings, weight[used], places).item(), 1e-5)


def test_every_option_reaches_the_function(device):
    shared = {"scale": 9.0, "sub_centers": 2, "label_smoothing": 0.1, "reduction": "none"}
    arc = {"margin": 0.3, "cos_margin": 0.2, "fallback": "easy", "straight_through": True}
    embeddings, labels = batch(device=device)
    for head, options in (
        (tc.nn.ArcFaceLoss(5, 8, **arc, **shared), arc),
        (tc.nn.CosFaceLoss(5, 8, 0.2, **shared), {"margin": 0.0, "cos_margin": 0.2}),
    ):
        head.to(device, torch.float64)
        assert {name: x.shape for name, x in head.state_dict().items()} == {"weight": (10, 8)}
        assert "num_classes=5, embedding_size=8, margin=0." in repr(head) and not list(head.buffers())
        expected = tc.margin_cross_entropy(embeddings, head.weight, labels, **options, **shared)
        assert_same_training(head(embeddings, labels).square().sum(), expected.square().sum(), embeddings, head.weight)


@both_losses
@pytest.mark.parametrize("how", ["attribute", "per row"])
def test_a_schedule_compiles_nothing(kind, how):
    torch.compiler.reset()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    head, (embeddings, labels) = kind(5, 8).to(device, torch.float64), batch(device=device)
    compiled = torch.compile(head, fullgraph=True, backend="aot_eager")
    for step in range(4):
        margin, head.scale = step / 10, 10 + step
        if how == "attribute":
            head.margin = margin
        else:
            margin = margin * torch.rand(6, dtype=torch.float64, device=device)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            loss = compiled(embeddings, labels, margin=None if how == "attribute" else margin)
        margins = {"margin": margin} if kind is tc.nn.ArcFaceLoss else {"margin": 0.0, "cos_margin": margin}
        expected = tc.margin_cross_entropy(embeddings, head.weight, labels, scale=10.0 + step, **margins)
        assert_same_training(loss, expected, embeddings, head.weight)


@pytest.mark.parametrize(
    ("backend", "context"),
    [
        ("aot_eager", contextlib.nullcontext),
        ("aot_eager", tricaffe.portable),
        pytest.param("inductor", contextlib.nullcontext, marks=pytest.mark.slow),
    ],
)
def test_a_schedule_keeps_each_address_and_backward_keeps_what_forward_saw(backend, context):
    """A new address would make `mode="reduce-overhead"` record its graph again."""

    def noting(graph, inputs):
        run = torch._dynamo.lookup_backend(backend)(graph, inputs)
        return lambda *tensors: addresses.add(tuple(x.data_ptr() for x in tensors)) or run(*tensors)

    torch.compiler.reset()
    head, (embeddings, labels), addresses = tc.nn.ArcFaceLoss(5, 8, inter_top_k=2).double(), batch(), set()
    compiled, ours, theirs = torch.compile(head, fullgraph=True, backend=noting), 0, 0
    for step in range(1, 4):
        values = {"margin": step / 8, "cos_margin": step / 16, "scale": 3.0 + step, "inter_margin": step / 10}
        for name, value in values.items():
            setattr(head.double(), name, value)
        with context():
            ours = ours + compiled(embeddings, labels)
        theirs = theirs + reference.margin_cross_entropy(embeddings, head.weight, labels, inter_top_k=2, **values)
    assert len(addresses) == 1
    assert_same_training(ours, theirs, embeddings, head.weight)


def test_a_head_built_on_the_meta_device_and_cast_keeps_its_exact_margin():
    torch.compiler.reset()
    with torch.device("meta"):
        head = tc.nn.ArcFaceLoss(5, 8, 0.3)
    head.to_empty(device="cpu").bfloat16().double().reset_parameters()
    embeddings, labels = batch()
    expected = tc.margin_cross_entropy(embeddings, head.weight, labels, 0.3)
    torch.testing.assert_close(torch.compile(head, fullgraph=True, backend="eager")(embeddings, labels), expected)


def test_a_parameter_assigned_as_the_scale_is_learned():
    torch.compiler.reset()
    head, (embeddings, labels) = tc.nn.CosFaceLoss(5, 8).double(), batch()
    head.scale = torch.nn.Parameter(torch.tensor(7.0, dtype=torch.float64))
    assert set(head.state_dict()) == {"weight", "scale"} and "scale=<tensor of shape []>" in repr(head)
    expected = plain_loss(embeddings, head.weight, labels, lambda t: t.cos() - 0.35, head.scale)
    assert_same_training(torch.compile(head, fullgraph=True, backend="eager")(embeddings, labels), expected, head.scale)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_and_a_gradient_scaler_train_float32_weights(dtype, device):
    head = tc.nn.ArcFaceLoss(5, 16, scale=8.0, device=device)
    backbone, (inputs, labels) = torch.nn.Linear(8, 16, device=device), batch(device=device, dtype=torch.float32)
    optimizer = torch.optim.SGD([head.weight, *backbone.parameters()], lr=1.0)
    start = head.weight.detach().clone()
    (expected,) = torch.autograd.grad(head(backbone(inputs), labels), head.weight)

    def step(factor):
        scaler = torch.amp.GradScaler(device, init_scale=factor)
        optimizer.zero_grad()
        with torch.autocast(device, dtype):
            loss = head(backbone(inputs), labels)
        assert loss.dtype == torch.float32
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return scaler.get_scale()

    assert step(2.0**127) == 2.0**126, "an overflow must reach the scaler"
    assert torch.equal(head.weight, start)
    assert step(256.0) == 256.0
    # Each logit is off by up to the scale times the rounding of a cosine.
    assert (start - head.weight - expected).norm() < 8 * torch.finfo(dtype).eps * expected.norm()


@pytest.mark.parametrize("sub_centers", [1, 3])
def test_top_k_and_predict(sub_centers):
    head, (embeddings, _) = tc.nn.ArcFaceLoss(203, 8, sub_centers=sub_centers).double(), batch(40)
    head.weight.data[[7 * sub_centers, -1]] = embeddings.data[0]  # a tie
    cosines, classes = head.top_k(embeddings, 4)
    torch.testing.assert_close((cosines, classes), reference.cosine_top_k(embeddings, head.weight, 4, sub_centers))
    assert torch.equal(head.predict(embeddings), classes[:, 0]) and classes[0, :2].tolist() == [7, 202]
    assert head.predict(embeddings[:0]).shape == (0,) and not cosines.requires_grad


def test_a_nan_centre_hides_no_class_and_a_nan_embedding_has_none():
    head = tc.nn.ArcFaceLoss(6, 8)
    embeddings = head.weight.detach()[1:].clone()
    head.weight.data[0, 3] = embeddings[2, 5] = math.nan
    assert head.predict(embeddings).tolist() == [1, 2, -1, 4, 5]


@both_losses
@pytest.mark.parametrize("rule", [{"inter_top_k": 2, "inter_margin": 0.3}, {"inter_filter": 0.1}, {"curriculum": 0.4}])
def test_rules_and_stats_with_labels_as_a_column(kind, rule):
    head, (embeddings, labels) = kind(5, 8, 0.2, scale=4.0, **rule).double(), batch()
    margins = {"margin": 0.2} if kind is tc.nn.ArcFaceLoss else {"margin": 0.0, "cos_margin": 0.2}
    loss, stats = head(embeddings, labels[:, None], return_stats=True)
    expected = reference.margin_cross_entropy(embeddings, head.weight, labels, scale=4.0, **margins, **rule)
    assert_same_training(loss, expected, embeddings, head.weight)
    stats = stats.label_cosine, stats.rival_cosine, stats.rival
    torch.testing.assert_close(stats, reference.stats(embeddings, head.weight, labels))


@pytest.mark.parametrize(("name", "picks"), [("inter_margin", 2), ("curriculum", 0)])
def test_a_rules_schedule_compiles_nothing(name, picks):
    torch.compiler.reset()
    head, (embeddings, labels) = tc.nn.CosFaceLoss(5, 8, inter_top_k=picks).double(), batch()
    compiled = torch.compile(head, fullgraph=True, backend="eager")
    for step in range(3):
        setattr(head, name, step / 5)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            loss = compiled(embeddings, labels)
        rule = {"inter_top_k": picks, name: step / 5}
        expected = tc.margin_cross_entropy(embeddings, head.weight, labels, 0.0, cos_margin=0.35, **rule)
        torch.testing.assert_close(loss, expected)
    head.inter_top_k, head.curriculum = 0, None
    expected = tc.margin_cross_entropy(embeddings, head.weight, labels, 0.0, cos_margin=0.35)
    torch.testing.assert_close(compiled(embeddings, labels), expected)


@pytest.mark.parametrize(("rate", "size", "compiled"), [(0.25, 10, False), (0.01, 6, False), (0.25, 10, True)])
def test_a_sampled_step_is_the_loss_over_its_classes(rate, size, compiled):
    torch.compiler.reset()
    options = {"scale": 4.0, "sub_centers": 2, "label_smoothing": 0.1, "inter_top_k": 2}
    head, (embeddings, _) = tc.nn.ArcFaceLoss(40, 8, sample_rate=rate, **options).double(), batch()
    call = torch.compile(head, fullgraph=True, backend="aot_eager") if compiled else head
    labels, samples = torch.tensor([39, 7, -1, 7, 0, 22]), set()
    for _ in range(3):
        loss, stats = call(embeddings, labels[:, None].short(), return_stats=True)
        grads = torch.autograd.grad(loss, (embeddings, head.weight))
        chosen = grads[1].view(40, -1).any(1).nonzero()[:, 0]
        samples.add(tuple(classes := chosen.tolist()))
        local = torch.tensor([-1 if label < 0 else classes.index(label) for label in labels])
        centres = head.weight.view(40, 2, 8)[chosen].flatten(0, 1)
        expected = reference.margin_cross_entropy(embeddings, centres, local, **options)
        torch.testing.assert_close((loss, grads), (expected, torch.autograd.grad(expected, (embeddings, head.weight))))
        *cosines, rival = reference.stats(embeddings, centres, local, 2)
        torch.testing.assert_close(list(stats), [*cosines, chosen[rival]], equal_nan=True)
    assert {len(x) for x in samples} == {size} and len(samples) > 1
    whole = reference.margin_cross_entropy(embeddings, head.weight, labels, **options)
    torch.testing.assert_close(head.eval()(embeddings, labels), whole)


def test_a_bad_label_in_a_sampled_step(request):
    head, labels = (
        tc.nn.CosFaceLoss(40, 8, sample_rate=0.1, reduction="none"),
        torch.tensor([39, 41], dtype=torch.uint8),
    )
    with pytest.raises(ValueError, match="below 40, got 41 in row 1"):
        head(torch.randn(2, 8), labels)
    request.getfixturevalue("unchecked")
    losses, stats = head(torch.randn(2, 8), labels, return_stats=True)
    assert losses.isnan().tolist() == (stats.rival == -1).tolist() == [False, True]


@pytest.mark.parametrize("compiled", [False, True])
def test_curricularface_updates_t_before_each_use(compiled):
    torch.compiler.reset()
    head = tc.nn.CurricularFaceLoss(5, 8, scale=4.0, dtype=torch.float64)
    call = torch.compile(head, fullgraph=True, backend="aot_eager") if compiled else head
    assert head.t == 0 and list(head.state_dict()) == ["weight", "t"]
    head.t.fill_(t := 0.3)
    ours = theirs = 0
    for training in (False, True, True):  # one backward for all
        embeddings, labels = batch()
        labels[1] = -1
        if training:
            t = 0.99 * t + 0.01 * reference.stats(embeddings, head.weight, labels)[0].nanmean().item()
        ours = ours + (call if training else head).train(training)(embeddings, labels)
        theirs = theirs + reference.margin_cross_entropy(embeddings, head.weight, labels, scale=4.0, curriculum=t)
        assert head.t.item() == pytest.approx(t, rel=1e-12)
    assert_same_training(ours, theirs, embeddings, head.weight)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_checkpointing_a_curricular_head(reentrant, compiled):
    def call(*inputs):
        return checkpoint(head, *inputs, use_reentrant=reentrant)

    torch.compiler.reset()
    head, embeddings = tc.nn.CurricularFaceLoss(2, 2), torch.tensor([[1, 0.1]], requires_grad=True)
    head.load_state_dict({"weight": torch.tensor([[1, 0], [0.8, 0.6]]), "t": torch.tensor(0.0)})
    torch.compile(call, backend="aot_eager", disable=not compiled)(embeddings, torch.tensor([0])).backward()
    assert embeddings.grad[0].tolist() == pytest.approx([-0.0405, 0.4053], abs=1e-4)
    assert head.t.item() == pytest.approx(0.00995, abs=1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_checkpointing_several_calls_before_one_backward(reentrant, compiled):
    """Backward runs twice."""

    def outcome(head, call):
        loss = sum(factor * call(x, y) for factor, (x, y) in enumerate([first, second, (first[0], second[1])], 1))
        for _ in range(2):
            loss.backward(retain_graph=True)
        grads = [x.grad for x in (first[0], second[0], head.weight)]
        first[0].grad = second[0].grad = None
        return loss, grads, head.t

    torch.compiler.reset()
    plain, first, second = tc.nn.CurricularFaceLoss(5, 8, scale=4.0, dtype=torch.float64), batch(), batch()
    plain.t.fill_(0.5)
    head = copy.deepcopy(plain)
    call = functools.partial(
        checkpoint, torch.compile(head, backend="aot_eager") if compiled else head, use_reentrant=reentrant
    )
    with torch._functorch.config.patch(donated_buffer=False):
        ours = outcome(head, call)
    torch.testing.assert_close(ours, outcome(plain, plain), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("context", [contextlib.nullcontext, tricaffe.portable])
def test_a_repeat_that_fits_two_calls_raises(reentrant, context):
    head, inputs = tc.nn.CurricularFaceLoss(5, 8, scale=4.0, dtype=torch.float64), batch()
    plain, grads = copy.deepcopy(head), []
    with context():
        for call in (plain, functools.partial(checkpoint, head, use_reentrant=reentrant)):
            for _ in range(2):  # the same batch is no obstacle once its backward is over, nor in eval mode
                loss = call(*inputs)
                head.eval()(*inputs), head.train()
                loss.backward()
            grads.append(inputs[0].grad)
            inputs[0].grad = None
        torch.testing.assert_close(*grads, rtol=1e-12, atol=1e-12)
        loss = call(*inputs)
        loss.backward(retain_graph=True)
        with torch.no_grad():
            head(*inputs)
        with pytest.raises(RuntimeError, match="cannot be told from another call on the same batch"):
            loss.backward()


def test_a_repeat_of_a_forgotten_call_raises():
    head = tc.nn.CurricularFaceLoss(5, 8, dtype=torch.float64)
    loss = checkpoint(head, *batch(), use_reentrant=False)
    with torch.no_grad():
        for _ in range(256):
            head(torch.zeros(1, 8, dtype=torch.float64), torch.tensor([-1]))
    with pytest.raises(RuntimeError, match="none of its last 256"):
        loss.backward()


def test_equal_curricular_heads_compile_once_and_export_alike():
    torch.compiler.reset()
    heads, inputs = [tc.nn.CurricularFaceLoss(5, 8).double() for _ in range(2)], batch()
    torch.compile(heads[0], backend="eager", fullgraph=True)(*inputs)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.compile(heads[1], backend="eager", fullgraph=True)(*inputs)
    first, second = (torch.export.export(head, inputs).module() for head in heads)
    assert first.code == second.code
    with pytest.raises(RuntimeError, match="an exported graph remembers none"):
        checkpoint(first, *inputs, use_reentrant=True).backward()


@pytest.mark.parametrize("name", ["num_classes", "embedding_size", "sub_centers"])
def test_what_shapes_the_weight_is_read_only(name):
    head = tc.nn.ArcFaceLoss(10, 8)
    setattr(head, name, before := getattr(head, name))
    with pytest.raises(AttributeError, match=f"{name} is read-only"):
        setattr(head, name, 2)
    assert getattr(head, name) == before


def test_a_batch_without_a_finite_mean_leaves_t():
    head, embeddings = tc.nn.CurricularFaceLoss(5, 8), torch.randn(3, 8)
    head.t.fill_(0.25)
    head(embeddings, torch.tensor([-1, -1, -1]))
    head(embeddings[:0], torch.arange(0))
    embeddings[1, 0] = math.inf
    head(embeddings, torch.tensor([0, 1, 2]))
    assert head.t == 0.25
    head(embeddings, torch.tensor([0, -1, 2]))
    assert 0 < abs(head.t - 0.25) < 0.02


def test_t_stays_float32_and_is_reset():
    head = tc.nn.CurricularFaceLoss(5, 8, dtype=torch.float16)
    head.t.fill_(0.3)
    torch.nn.Sequential(head).bfloat16().half()
    assert (head.weight.dtype, head.t.dtype) == (torch.float16, torch.float32) and head.t == torch.tensor(0.3)
    head.reset_parameters()
    assert head.t == 0 and head.to("meta", torch.bfloat16).t.is_meta


def test_logits_of_a_vector_that_overflows_are_nan():
    assert tc.nn.ArcFaceLoss(3, 2).logits(torch.tensor([[2e19, 2e19], [1, 2]])).isnan().sum(1).tolist() == [3, 0]


def test_evaluation_tells_close_classes_apart_under_autocast():
    head = tc.nn.ArcFaceLoss(2, 2)
    head.weight.data = torch.tensor([[1.0, 0.02], [1.0, 0.01]])
    embeddings = torch.tensor([[1.0, 0.0]], dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        assert head.predict(embeddings) == 1 and head.logits(embeddings).argmax() == 1


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: tc.nn.ArcFaceLoss(5, 8, 28.6), ValueError, "degrees"),
        (lambda: setattr(tc.nn.ArcFaceLoss(5, 8), "margin", 28.6), ValueError, "degrees"),
        (lambda: setattr(tc.nn.ArcFaceLoss(5, 8), "fallback", "esay"), ValueError, "fallback must be one of"),
        (lambda: setattr(tc.nn.CosFaceLoss(5, 8), "inter_top_k", 33), ValueError, "inter_top_k must be from"),
        (lambda: setattr(tc.nn.CosFaceLoss(5, 8), "sample_rate", 0), ValueError, "sample_rate must be above 0"),
        (lambda: tc.nn.ArcFaceLoss(0, 8), ValueError, "num_classes must be from 1"),
        (lambda: tc.nn.ArcFaceLoss(5, 8.0), TypeError, "embedding_size must be an integer"),
        (lambda: tc.nn.ArcFaceLoss(5, 8, reduction="max"), ValueError, "reduction must be one of"),
        (lambda: tc.nn.ArcFaceLoss(5, 8, inter_top_k=2, inter_filter=0.4), ValueError, "at most one rule"),
        (lambda: tc.nn.CosFaceLoss(5, 8, inter_margin=3.4), ValueError, "degrees"),
        (lambda: tc.nn.CosFaceLoss(5, 8, sample_rate=0), ValueError, "sample_rate must be above 0"),
        (lambda: tc.nn.CosFaceLoss(5, 8, sample_rate=0.5)(torch.ones(2, 8), torch.ones(2)), TypeError, "labels must"),
        (lambda: setattr(tc.nn.CurricularFaceLoss(5, 8), "curriculum", 0.2), AttributeError, "from t"),
        (lambda: tc.nn.CosFaceLoss(5, 8).top_k(torch.ones(2, 8), 6), ValueError, "k must be at most"),
        (lambda: tc.nn.CosFaceLoss(5, 8, sub_centers=0), ValueError, "sub_centers must be from 1"),
        (lambda: tc.nn.CosFaceLoss(5, 8, dtype=torch.int32), TypeError, "weight must have one of the types"),
        (lambda: tc.nn.CosFaceLoss(5, 8).predict(torch.ones(2, 9)), ValueError, r"embeddings must have shape \[B, 8\]"),
        (lambda: tc.nn.CosFaceLoss(5, 8).logits(torch.ones(2, 8, device="meta")), ValueError, "weight's device"),
    ],
)
def test_bad_input_is_named(action, error, message):
    with pytest.raises(error, match=message):
        action()


def test_cosface_takes_its_margin_under_both_names():
    head, embeddings, labels = tc.nn.CosFaceLoss(5, 6), torch.randn(3, 6), torch.tensor([0, 4, 2])
    head.cos_margin = 0.9
    assert head.margin == head.cos_margin == 0.9
    wanted = tc.margin_cross_entropy(embeddings, head.weight, labels, 0.0, cos_margin=0.9)
    torch.testing.assert_close(head(embeddings, labels), wanted)
