"""`tc.optim` on bfloat16 parameters."""

import copy
import io
import json
import math
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.utils._python_dispatch import TorchDispatchMode

import tricaffe.torch as tc

from .test_optim import DEVICE, SETTINGS, every_setting, lazy_or_not

pytestmark = [pytest.mark.oldest, pytest.mark.gpu_check]


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype, device=DEVICE).requires_grad_()


def step(optimizer, grad, count=1):
    (x,) = optimizer.param_groups[0]["params"]
    for _ in range(count):
        x.grad = grad.to(x).to_sparse(1)
        optimizer.step()


def tables(optimizer):
    (x,) = optimizer.param_groups[0]["params"]
    return [
        x.detach(),
        *(table for name, table in sorted(optimizer.state[x].items()) if table.ndim and name != "rounding"),
    ]


@lazy_or_not
@pytest.mark.parametrize("shape", [(64, 64), (4096,), (1, 16, 256)], ids=str)
def test_steps_far_below_the_spacing_add_up(shape, lazy):
    """Each entry moves by 2⁻⁸ in about one step of twenty, so the mean's deviation is 0.00014."""
    x, state = ones(*shape), torch.get_rng_state()
    step(tc.optim.SGD([x], 2e-4, lazy=lazy), torch.ones(shape), 100)
    assert x.float().mean().item() == pytest.approx(0.98, abs=6e-4)
    share = 2e-4 * 256
    assert x.float().std().item() == pytest.approx(math.sqrt(100 * share * (1 - share)) / 256, rel=0.1)
    assert torch.equal(torch.get_rng_state(), state)


@every_setting
@lazy_or_not
def test_the_parameter_and_its_state_follow_float64_on_average(kind, options, lazy):
    """The gradient falls, and the moments with it. Rounded to nearest, the second would never decay."""
    options = options | {"lr": 1e-4} | ({"betas": (0.9, 0.999)} if kind == "AdamW" else {})
    ours = getattr(tc.optim, kind)([ones(128, 128)], **options, lazy=lazy)
    exact = getattr(torch.optim, kind)([x := ones(1, dtype=torch.float64)], **options)
    for value in [1.0] * 5 + [0.125] * 45:
        step(ours, torch.full((128, 128), value))
        x.grad = torch.full_like(x, value)
        exact.step()
    for table, wanted in zip(tables(ours), tables(exact), strict=True):
        assert table.dtype == torch.bfloat16
        assert table.double().mean().item() == pytest.approx(wanted.item(), rel=4e-4, abs=0)
    assert tables(ours)[0].double().mean().item() - 1 == pytest.approx(x.item() - 1, rel=0.1)


@pytest.mark.parametrize("kind", ["SGD", "AdamW"])
def test_a_new_optimiser_has_new_bits(kind):
    """As in federated rounds. With the same bits in each, nearly nine entries in ten would never move."""
    x = ones(64, 64)
    for _ in range(50):
        step(getattr(tc.optim, kind)([x], 1e-4, weight_decay=0.0), torch.ones(64, 64), 4)
    assert (x == 1).float().mean() < 0.02 and x.float().mean().item() == pytest.approx(0.98, abs=6e-4)


def test_the_bits_go_on_where_adamws_count_has_stopped():
    step(optimizer := tc.optim.AdamW([x := ones(64, 64)], 1e-4, (0.0, 0.0), weight_decay=0.0), torch.ones(64, 64))
    optimizer.state[x]["step"].fill_(2**24)
    step(optimizer, torch.ones(64, 64), 199)
    assert optimizer.state[x]["step"] == 2**24 and (x == 1).float().mean() < 0.02


def test_equal_parameters_of_one_optimiser_round_apart():
    both = [ones(64, 64), ones(64, 64)]
    for x in both:
        x.grad = torch.ones_like(x).to_sparse(1)
    tc.optim.SGD(both, 2**-9).step()
    assert (both[0] == both[1]).float().mean().item() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("beside_a_sample", [False, True])
def test_repeated_rows_are_summed_in_float32(dtype, beside_a_sample):
    head = tc.nn.ArcFaceLoss(40, 6, sample_rate=0.2, sparse_grad=True, device=DEVICE, dtype=dtype)
    labels = torch.zeros(4992, dtype=torch.int64, device=DEVICE)
    if beside_a_sample:  # whose graph keeps the hooks that coalesce
        (loss := 0 * head(torch.ones(1, 6, device=DEVICE, dtype=dtype), labels[:1])).backward()
    torch.nn.functional.embedding(labels, head.weight, sparse=True).sum().backward()
    torch.nn.init.zeros_(head.weight)
    tc.optim.SGD(head.parameters(), 1.0).step()
    assert head.weight[0].tolist() == [-4992] * 6 and (not beside_a_sample or loss.grad_fn)


def _swapped_in(head):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        head.load_state_dict(copy.deepcopy(head.state_dict()))
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    return head


def _written_in(head):
    head._parameters["weight"] = torch.nn.Parameter(head.weight.detach())
    head(torch.ones(1, 64, device=DEVICE), torch.zeros(1, dtype=torch.int64, device=DEVICE))
    return head


@pytest.mark.parametrize("kind", ["SGD", "AdamW"])
@pytest.mark.parametrize(
    "way",
    [
        lambda head: head,
        copy.deepcopy,
        lambda head: pickle.loads(pickle.dumps(head)),
        lambda head: head.with_classes(range(64)),
        lambda head: head.to("meta").to_empty(device=DEVICE),
        lambda head: head.load_state_dict(head.state_dict(), assign=True) and head,
        _swapped_in,
        _written_in,
    ],
    ids=["built", "copied", "pickled", "with_classes", "to_empty", "assigned", "swapped", "written"],
)
def test_a_heads_dense_gradient_is_rounded_stochastically(kind, way):
    weight = torch.nn.init.ones_(way(tc.nn.ArcFaceLoss(64, 64, device=DEVICE).bfloat16()).weight)
    optimizer, weight.grad = getattr(tc.optim, kind)([weight], 2e-4, weight_decay=0.0), torch.ones_like(weight)
    for _ in range(25):
        optimizer.step()
    assert weight.float().mean().item() == pytest.approx(0.995, abs=4e-4)


@every_setting
def test_a_groups_options_are_plain(kind, options):
    groups = Run(kind, options, False).train([0]).optimizer.state_dict()["param_groups"]
    assert json.loads(json.dumps(groups))[0]["lr"] == options["lr"]


class Run:
    def __init__(self, kind, options, lazy, library=tc.optim):
        torch.manual_seed(0)
        self.head = tc.nn.ArcFaceLoss(40, 6, sample_rate=0.2, sparse_grad=True, device=DEVICE, dtype=torch.bfloat16)
        self.optimizer = getattr(library, kind)(self.head.parameters(), **options, **{"lazy": lazy} if lazy else {})

    def loss(self, seed):
        torch.manual_seed(seed)
        self.optimizer.zero_grad()
        return self.head(torch.randn(4, 6, device=DEVICE).bfloat16(), torch.randint(40, (4,), device=DEVICE))

    def train(self, seeds):
        for seed in seeds:
            self.loss(seed).backward()
            self.optimizer.step()
        return self


def assert_same_bits(*runs):
    torch.testing.assert_close(*(tables(run.optimizer) for run in runs), rtol=0, atol=0)


@every_setting
@lazy_or_not
def test_a_resumed_run_is_an_unbroken_one_through_pytorchs_optimiser_and_with_other_chunks(
    monkeypatch, kind, options, lazy
):
    unbroken, first = (Run(kind, options, lazy).train(range(steps)) for steps in (5, 2))
    (theirs := Run(kind, options, False, torch.optim)).optimizer.load_state_dict(first.optimizer.state_dict())
    torch.save((first.head.state_dict(), theirs.optimizer.state_dict()), file := io.BytesIO())
    file.seek(0)
    second, (weights, state) = Run(kind, options, lazy), torch.load(file, map_location="cpu")
    second.head.load_state_dict(weights)
    second.optimizer.load_state_dict(state)
    monkeypatch.setattr("tricaffe.torch._arrays.CPU_ENTRIES", 3 * 6)
    assert_same_bits(copy.deepcopy(second).train(range(2, 5)), unbroken)


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:TypedStorage")
@pytest.mark.parametrize("counted", [True, False])
def test_a_distributed_checkpoint_of_sgd(tmp_path, counted):
    """Those of formats 3 and 4 have no counter, and format 4 has a count of SGD's steps."""

    def state(run):
        return dict(zip(("model", "optimizer"), get_state_dict(run.head, run.optimizer), strict=True))

    first, second = Run(*SETTINGS[1], True).train(range(2)), Run(*SETTINGS[1], True)
    saved, loaded = state(first), state(second)
    if not counted:
        del saved["optimizer"]["state"]["weight"]["rounding"]
        saved["optimizer"]["param_groups"][0]["step"] = torch.tensor(2)
        first.optimizer.state[first.head.weight]["rounding"] = loaded["optimizer"]["state"]["weight"][
            "rounding"
        ].clone()
    dcp.save(saved, checkpoint_id=tmp_path)
    dcp.load(loaded, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=not counted))
    set_state_dict(
        second.head, second.optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )
    assert_same_bits(first.train([2, 3]), second.train([2, 3]))


@every_setting
@lazy_or_not
def test_a_scaler_and_a_skipped_step_change_no_bit(kind, options, lazy):
    class AsOnAGpu(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert "unscale" not in str(op) or args[0][0].dtype != torch.bfloat16, "a GPU has no such kernel"
            return op(*args, **kwargs or {})

    run, scaler = Run(kind, options, lazy), torch.amp.GradScaler(DEVICE, init_scale=8.0)
    for seed in range(4):
        scaler.scale(run.loss(seed)).backward()
        if seed == 1:
            run.head.weight.grad.values()[-1, 0] = math.nan
        with AsOnAGpu():
            scaler.step(run.optimizer)
        scaler.update()
    assert scaler.get_scale() == 4
    assert_same_bits(run, Run(kind, options, lazy).train([0, 2, 3]))


@every_setting
def test_any_other_dense_gradient_is_rounded_as_pytorch_does(kind, options):
    options = options | {"fused": None}  # on a CPU, PyTorch 2.11's own fused SGD is wrong in bfloat16, and unrepeatable
    both = [getattr(library, kind)([ones(8, 8)], **options) for library in (tc.optim, torch.optim)]
    for grad in torch.randn(3, 8, 8, device=DEVICE).bfloat16():
        for optimizer in both:
            optimizer.param_groups[0]["params"][0].grad = grad.clone()
            optimizer.step()
    torch.testing.assert_close(*map(tables, both), rtol=0, atol=0)
