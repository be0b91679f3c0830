"""`tc.optim` on a head's sparse gradient, against PyTorch's optimisers on the dense one, in float64."""

import copy
import math

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils._python_dispatch import TorchDispatchMode

import tricaffe.torch as tc
from tests.support.switches import HAS_GPU

pytestmark = [pytest.mark.oldest, pytest.mark.gpu_check]

DEVICE = "cuda" if HAS_GPU else "cpu"
EXACT = {"rtol": 1e-10, "atol": 1e-12}
SETTINGS = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.01, "foreach": True}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01, "nesterov": True, "maximize": True, "fused": True}),
    ("AdamW", {"lr": 0.02, "amsgrad": True}),
    ("AdamW", {"lr": 0.02, "betas": (0.8, 0.9), "weight_decay": 0.1, "fused": True}),
]
every_setting = pytest.mark.parametrize(
    ("kind", "options"), SETTINGS, ids=lambda x: "-".join(x) if type(x) is dict else x
)
lazy_or_not = pytest.mark.parametrize("lazy", [False, True], ids=["exact", "lazy"])


@pytest.fixture(autouse=True)
def _several_chunks(monkeypatch):
    monkeypatch.setattr("tricaffe.torch._arrays.CPU_ENTRIES", 40)


class Run:
    """A backbone and a sampled head. The dense run puts back the rows that a lazy one would leave."""

    def __init__(self, sparse, kind, options, lazy=False, rate=0.2):
        torch.manual_seed(0)
        self.backbone = torch.nn.Linear(6, 6)
        self.head = tc.nn.ArcFaceLoss(40, 6, scale=4.0, sub_centers=2, sample_rate=rate, sparse_grad=sparse)
        torch.nn.init.normal_(self.head.weight)
        self.parameters = [*torch.nn.ModuleList([self.backbone, self.head]).to(DEVICE, torch.float64).parameters()]
        library, extra = (tc.optim, {"lazy": lazy}) if sparse else (torch.optim, {})
        self.optimizer = getattr(library, kind)(self.parameters, **options, **extra)
        self.put_back = lazy and not sparse

    def loss(self, seed):
        torch.manual_seed(seed)
        inputs, labels = torch.randn(4, 6, dtype=torch.float64), torch.randint(40, (4,))
        return self.head(self.backbone(inputs.to(DEVICE)), labels.to(DEVICE))

    def tables(self):
        weight = self.head.weight
        state = sorted(self.optimizer.state.get(weight, {}).items())
        return [weight.detach(), *(x for _, x in state if x is not None and x.ndim)]

    def step(self, step=None):
        before = [x.clone() for x in self.tables()]
        idle = ~self.head.weight.grad.view(40, -1).any(1).repeat_interleave(2) if self.put_back else None
        (step or self.optimizer.step)()
        for i, x in enumerate(self.tables() if self.put_back else ()):
            x[idle] = before[i][idle] if i < len(before) else 0

    def train(self, seeds):
        for seed in seeds:
            self.optimizer.zero_grad()
            self.loss(seed).backward()
            self.step()
        return self

    def outcome(self):
        return self.backbone.weight, self.tables(), self.optimizer.state[self.head.weight].get("step")


def assert_same(loop, *settings, **more):
    runs = [Run(sparse, *settings, **more) for sparse in (True, False)]
    torch.testing.assert_close(*[(loop(run), run.outcome()) for run in runs], **EXACT)


@every_setting
@lazy_or_not
def test_accumulation_clipping_and_a_schedule(kind, options, lazy):
    def loop(run):
        schedule, norms = torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.8), []
        for step in range(5):
            run.optimizer.zero_grad(set_to_none=step % 2)
            for seed in [step, step, 9][: step + 1]:  # one seed gives the same rows twice
                run.loss(seed).backward()
            assert run.head.weight.grad.is_sparse == run.head.sparse_grad
            if step == 3:
                clip_grad_value_(run.parameters, 0.01)
            norms.append(
                clip_grad_norm_(run.parameters, 0.05, [2, math.inf][step == 1], foreach=[None, True, False][step % 3])
            )
            run.step()
            schedule.step()
        assert min(norms) > 0.05
        return norms

    assert_same(loop, kind, options, lazy)


@every_setting
@lazy_or_not
def test_a_gradient_scaler(kind, options, lazy):
    def loop(run):
        scaler = torch.amp.GradScaler(DEVICE, init_scale=8.0)
        for step in range(4):
            run.optimizer.zero_grad()
            scaler.scale(run.loss(step)).backward()
            if step == 1:
                grad = run.head.weight.grad
                (grad.values() if grad.is_sparse else grad)[-1, 0] = math.inf
            if step == 2:
                scaler.unscale_(run.optimizer)
                clip_grad_norm_(run.parameters, 0.05)
            run.step(lambda: scaler.step(run.optimizer))
            scaler.update()
        assert scaler.get_scale() == 4

    assert_same(loop, kind, options, lazy)


@every_setting
def test_state_dicts_load_into_pytorchs_and_back(kind, options):
    unbroken, run = Run(False, kind, options).train(range(6)), Run(True, kind, options).train(range(2))
    for sparse, seeds in ((False, (2, 3)), (True, (4, 5))):
        before, run = run, Run(sparse, kind, options)
        run.backbone.load_state_dict(before.backbone.state_dict())
        run.head.load_state_dict(before.head.state_dict())
        run.optimizer.load_state_dict(copy.deepcopy(before.optimizer.state_dict()))
        run.train(seeds)
    torch.testing.assert_close(run.outcome(), unbroken.outcome(), **EXACT)


def test_each_group_keeps_its_own_laziness():
    first, second = torch.nn.Embedding(5, 2, sparse=True), torch.nn.Embedding(5, 2, sparse=True)
    groups = [{"params": first.parameters(), "lazy": True}, {"params": second.parameters()}]
    optimizer = tc.optim.SGD(groups, 0.1, weight_decay=1.0)
    optimizer.load_state_dict(
        torch.optim.SGD([{"params": [x.weight]} for x in (first, second)], 0.1, 0, 0, 1.0).state_dict()
    )
    assert [group["lazy"] for group in copy.deepcopy(optimizer).param_groups] == [True, False]
    before = [x.weight.detach().clone() for x in (first, second)]
    optimizer.step(lambda: sum(x(torch.tensor([3, 1, 3])).sum() for x in (first, second)).backward())
    counts = torch.tensor([0, 1, 0, 2, 0])[:, None]
    torch.testing.assert_close(
        first.weight.detach(), torch.where(counts > 0, 0.9 * before[0] - 0.1 * counts, before[0])
    )
    torch.testing.assert_close(second.weight.detach(), 0.9 * before[1] - 0.1 * counts)
    with pytest.raises(TypeError, match="lazy must be a bool"):
        optimizer.add_param_group({"params": [torch.zeros(1)], "lazy": "yes"})


@pytest.mark.parametrize(("kind", "options"), [SETTINGS[1], SETTINGS[3]], ids=["SGD", "AdamW"])
def test_a_compiled_head_and_step(kind, options):
    def loop(run):
        if run.head.sparse_grad:
            torch.compiler.reset()
            run.head.compile(backend="aot_eager")
            run.optimizer.step = torch.compile(run.optimizer.step, backend="eager")
        run.train(range(3))

    runs = [Run(sparse, kind, options, lazy=True) for sparse in (True, False)]
    for run in runs:
        loop(run)
    torch.testing.assert_close(
        *(run.outcome() for run in runs), rtol=1e-5, atol=1e-7, check_device=False
    )  # compiled, AdamW counts in float32


def test_rows_that_come_twice_are_merged_whatever_was_sampled_last():
    """On a GPU, a sum of sparse gradients joins their rows, here to as many as the last sample had."""
    head = tc.nn.ArcFaceLoss(40, 6, sample_rate=0.01, sparse_grad=True, device=DEVICE)
    for rows in (2, 4):
        loss = head(torch.randn(rows, 6, device=DEVICE), torch.arange(rows, device=DEVICE))
    joined = torch.sparse_coo_tensor([[0, 1, 0, 1]], torch.ones(4, 6), (40, 6), device=DEVICE, check_invariants=True)
    head.weight.register_hook(lambda _: joined)
    loss.backward()
    assert head.weight.grad.values().tolist() == [[2] * 6] * 2


def test_another_sparse_gradient_with_as_many_rows_is_not_taken_for_the_samples():
    head = tc.nn.ArcFaceLoss(40, 6, sample_rate=0.1, sparse_grad=True, device=DEVICE)
    optimizer, labels = tc.optim.SGD(head.parameters(), 1.0), torch.tensor([3, 3, 1, 3], device=DEVICE)
    (loss := head(torch.randn(4, 6, device=DEVICE), labels)).backward()
    assert len(head.weight.grad.values()) == len(labels) and loss.grad_fn  # whose graph keeps the hooks
    optimizer.zero_grad()
    wanted = head.weight.detach() - torch.bincount(labels, minlength=40)[:, None]
    torch.nn.functional.embedding(labels, head.weight, sparse=True).sum().backward()
    optimizer.step()
    torch.testing.assert_close(head.weight.detach(), wanted)


def test_a_step_inside_backward():
    def loop(run):
        optimizer = type(run.optimizer)([run.head.weight], 0.1)
        run.head.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step() or optimizer.zero_grad())
        run.train(range(3))

    assert_same(loop, *SETTINGS[0])


def test_loading_by_swapping(request):
    def loop(run):
        run.train([0]).optimizer.zero_grad()
        run.head.load_state_dict({"weight": run.head.weight.detach() * 2})
        run.loss(1).backward()
        return clip_grad_norm_(run.parameters, 0.05)

    torch.__future__.set_swap_module_params_on_conversion(True)
    request.addfinalizer(lambda: torch.__future__.set_swap_module_params_on_conversion(False))
    assert_same(loop, *SETTINGS[0])


@pytest.mark.parametrize("order", [1, 2, math.inf])
def test_the_norm_of_a_zeroed_gradient(order):
    run = Run(True, *SETTINGS[0]).train([0])
    run.optimizer.zero_grad(set_to_none=False)
    assert clip_grad_norm_(run.parameters, 1.0, order) == 0


def test_a_clamp_that_would_move_the_zeros_is_not_taken_for_clipping():
    grad = Run(True, *SETTINGS[0]).train([0]).head.weight.grad
    assert grad.clamp_(max=0.01, min=-0.01).values().abs().max() == 0.01
    with pytest.raises(NotImplementedError):
        grad.clamp_(min=0.1)


def test_float16_gradients_add_up():
    grads = []
    for sparse in (True, False):
        torch.manual_seed(0)
        head = tc.nn.ArcFaceLoss(40, 6, scale=1.0, sample_rate=0.2, sparse_grad=sparse, device=DEVICE, dtype=torch.half)
        torch.nn.init.normal_(head.weight)
        batch = torch.randn(4, 6, device=DEVICE).half(), torch.arange(4, device=DEVICE)
        for _ in range(3):
            head(*batch).backward()
        grads.append(head.weight.grad.to_dense())
    torch.testing.assert_close(*grads, rtol=0, atol=2**-9 * grads[1].abs().max().item())


def test_a_sample_of_every_class_is_sparse_too_and_hooks_run_once():
    run, calls = Run(True, *SETTINGS[0], rate=0.999), []
    torch.optim.SGD(run.parameters)  # which puts hooks around PyTorch's own step
    run.optimizer.register_step_pre_hook(lambda *_: calls.append(1))
    assert run.train([0]).head.weight.grad.values().shape == (80, 6) and len(calls) == 1
    run.head.eval()
    assert not run.train([1]).head.weight.grad.is_sparse


@lazy_or_not
def test_an_ordinary_step_makes_nothing_dense_and_needs_no_size_from_the_data(lazy):
    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if args and isinstance(args[0], torch.Tensor) and not (args[0].ndim == 0 and args[0].is_cpu):
                used.add(op.overloadpacket.__name__)
            result = op(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and not (result.is_sparse or op.is_view or op._schema.is_mutable):
                made.append(result.numel())
            return result

    run, used, made = Run(True, *SETTINGS[4], lazy=lazy).train([0]), set(), []
    run.optimizer.zero_grad()
    loss = run.loss(1)
    with Noting():
        loss.backward()
        clip_grad_norm_(run.parameters, 0.05)
        run.optimizer.step()
    assert "optimizer_step" in used and not used & {"_coalesce", "nonzero", "_local_scalar_dense", "_to_dense"}
    assert made and max(made) < run.head.weight.numel() / 2


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop", "Adadelta", "Adagrad", "NAdam"])
@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.1}, {"foreach": True, "weight_decay": 0.1}], ids=str)
def test_pytorchs_optimisers_are_right_or_raise(name, options):
    runs = [Run(False, name, {"lr": 0.1} | options) for _ in range(2)]
    runs[0].head.sparse_grad, before = True, runs[0].head.weight.detach().clone()
    try:
        runs[0].train(range(2))
    except RuntimeError as error:
        assert "sparse" in str(error).lower() and torch.equal(runs[0].head.weight, before)
    else:
        torch.testing.assert_close(runs[0].head.weight, runs[1].train(range(2)).head.weight, **EXACT)
