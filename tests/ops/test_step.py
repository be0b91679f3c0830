"""The op behind `tc.optim`: its random bits, its traffic, and what it refuses."""

import math

import pytest
import torch

import tricaffe
from tests.support import switches
from tests.support.guards import watching
from tricaffe.ops.step.spec import Inputs, Options
from tricaffe.torch._framework import XP

pytestmark = [pytest.mark.oldest, pytest.mark.gpu_check, pytest.mark.usefixtures("guarded")]
NUMBERS = {"beta1": 0.5, "weight_decay": 0.0, "lr": 1.0, "dampening": 0.0, "beta2": 0.5, "eps": 0.0, "step": 1.0}


def inputs(**given):
    given = NUMBERS | given
    return [torch.tensor(x).double() if isinstance(x, float) else x for x in map(given.get, Inputs._fields)]


def step(options, **given):
    XP.call("optimizer_step", inputs(**given), options)


def full(device, shape, value=0.0):
    return torch.full(shape, value, dtype=torch.bfloat16, device=device)


def counter(device, *digits):
    return torch.tensor([*digits, *[0] * (8 - len(digits))], dtype=torch.bfloat16, device=device)


def _halfway(device, shape, **options):
    """An AdamW step of exact arithmetic, after which every entry of each table lies halfway between two bfloat16s."""
    tables = {name: full(device, shape, x) for name, x in (("parameter", 1.0), ("mean", 2**-7), ("squares", 2**-7))}
    tables["largest"], digits = full(device, shape), options.pop("digits", counter(device, 255, 255, 7, 200, 31))
    numbers = {"lr": 2.0**-60, "weight_decay": 2.0**51, "eps": 1.0}
    step(Options("adamw", **options), **tables, **numbers, counter=digits, grad=full(device, shape, 2.0))
    return tables, digits


def test_the_kernel_and_the_formula_draw_the_same_bits(kernels, small_blocks):
    with tricaffe.portable():
        wanted = _halfway(kernels, (9, 300), first_row=2**32 - 4)
    torch.testing.assert_close(_halfway(kernels, (9, 300), first_row=2**32 - 4), wanted, rtol=0, atol=0)
    assert wanted[1].tolist() == [0, 0, 8, 200, 31, 0, 0, 0] and len(wanted[0]["parameter"].unique()) == 2


def test_a_shard_gets_the_bits_of_its_rows(device):
    (whole, _), (shard, _) = _halfway(device, (9, 32)), _halfway(device, (4, 32), first_row=5)
    torch.testing.assert_close(shard, {name: x[5:] for name, x in whole.items()}, rtol=0, atol=0)


def test_the_tables_and_the_steps_have_independent_bits(device):
    """Each table's entries go up with a chance of their own. With shared bits, those events would be nested."""
    first, digits = _halfway(device, (128, 128))
    second, _ = _halfway(device, (128, 128), digits=digits)
    assert torch.equal(first["largest"], first["squares"])
    tables = [x[name] for x in (first, second) for name in ("parameter", "mean", "squares")]
    ups = torch.stack([(x > x.min()).flatten() for x in tables]).float()
    assert ((ups.mean(1) > 0.2) & (ups.mean(1) < 0.6)).all()
    assert (ups.corrcoef() - torch.eye(6, device=device)).abs().max() < 0.05  # six deviations


def test_each_value_goes_to_one_of_its_two_neighbours(device):
    special = [0.0, 1.5, math.inf, -math.inf, torch.finfo(torch.bfloat16).max]
    x = torch.cat([torch.tensor(special), torch.randn(70) * 10.0 ** torch.arange(-35, 0, 0.5)]).to(device)
    nans = torch.tensor([0x7FFFFFFF, -1, 0x7F800001], dtype=torch.int32, device=device).view(torch.float32)
    grad = torch.cat([x, nans]).expand(4000, -1)
    step(Options("sgd", maximize=True), parameter=(out := full(device, grad.shape)), counter=counter(device), grad=grad)
    assert out[:, -3:].isnan().all() and torch.equal(out[:, :5].float(), grad[:, :5])
    (low, high), x = out[:, 5:-3].aminmax(dim=0), x[5:].double()
    assert ((low == high) | (low.view(torch.int16) - high.view(torch.int16)).abs().eq(1)).all()
    assert ((out[:, 5:-3].double().mean(0) - x).abs() < 0.04 * x.abs() / 128).all()


@pytest.mark.parametrize("lazy", [False, True])
def test_an_overflow_changes_nothing(device, lazy):
    given = {"parameter": full(device, (4, 3), 1.0), "mean": full(device, (4, 3), 1.0), "counter": counter(device, 9)}
    before = {name: x.clone() for name, x in given.items()}
    others = {"rows": torch.tensor([2], device=device), "grad": full(device, (1, 3), math.nan)}
    step(Options("sgd", lazy), **given, **others, found_inf=torch.tensor(2.0, device=device))
    torch.testing.assert_close(given, before, rtol=0, atol=0)


@pytest.mark.parametrize("lazy", [False, True])
def test_the_kernel_skips_rows_that_the_parameter_lacks(kernels, lazy):
    x, rows = torch.zeros(3, 2, device=kernels), torch.tensor([-1, 1, 3, 2**40], device=kernels)
    step(Options("sgd", lazy), parameter=x, rows=rows, grad=torch.ones(4, 2, device=kernels))
    assert x.tolist() == [[0, 0], [-1, -1], [0, 0]]


@pytest.mark.skipif(switches.HAS_GPU, reason="only the interpreter shows its accesses")
@pytest.mark.parametrize("lazy", [False, True])
def test_each_entry_that_changes_is_read_and_written_once(kernels, lazy):
    tables = {name: full(kernels, (40, 512), 1.0) for name in ("parameter", "mean", "squares")}
    grad, moved = full(kernels, (4, 512), 1.0), {"load": 0, "store": 0}
    with watching(lambda kind, _, mask, width: moved.update({kind: moved[kind] + mask.sum() * width})):
        step(Options("adamw", lazy), **tables, counter=counter(kernels), rows=torch.tensor([1, 5, 6, 39]), grad=grad)
    changed = 3 * (grad if lazy else tables["mean"]).nbytes
    assert moved == pytest.approx({"load": changed + grad.nbytes, "store": changed}, rel=0.03)


def test_rows_past_2_to_the_31_entries(kernels):
    """Only the pages of those rows are touched."""
    x = torch.UntypedStorage(2 * (2**31 + 2**11), device=kernels)
    x = torch.empty(0, dtype=torch.bfloat16, device=kernels).set_(x).view(-1, 512)
    x[-2:], rows = 1, torch.tensor([len(x) - 1], device=kernels)
    step(Options("sgd", lazy=True), parameter=x, rows=rows, grad=full(kernels, (1, 512), 3.0))
    assert x[-2].eq(1).all() and x[-1].eq(-2).all()


def test_the_op_declares_what_it_writes(device):
    given = inputs(parameter=full(device, (4, 3)), mean=full(device, (4, 3)), grad=full(device, (4, 3), 1.0))
    torch.library.opcheck(torch.ops.tricaffe.optimizer_step.default, (*given, *Options("sgd")))
    loss = (given[0] * torch.ones(4, 3, device=device, requires_grad=True)).sum()
    XP.call("optimizer_step", given, Options("sgd"))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("adam", {}, "kind must be one of"),
        ("adamw", {}, "mean must be given"),
        ("sgd", {"mean": torch.ones(3, 3)}, r"mean must have shape \[4, 3\]"),
        ("sgd", {"mean": torch.ones(3).expand(4, 3)}, "mean must have memory for each entry"),
        ("sgd", {"rows": torch.arange(2)}, r"grad must have shape \[2, 3\]"),
        ("sgd", {"counter": torch.ones(4)}, r"counter must have shape \[8\]"),
        ("sgd", {"lr": torch.ones(2)}, r"lr must have shape \[\]"),
    ],
)
def test_bad_input(kind, changes, message):
    with pytest.raises(ValueError, match=message):
        step(Options(kind), **{"parameter": torch.ones(4, 3), "grad": torch.ones(4, 3)} | changes)
