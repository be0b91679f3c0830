"""`tc.optim`'s step on drawn tables, against PyTorch's optimisers in float64 on the dense gradient."""

import contextlib

import pytest
import torch
from hypothesis import strategies as st

import tricaffe.torch as tc
from tests.support import guards, switches

from .paths import LAYOUTS
from .values import FLOATS, among

# Of the largest entry. Stochastic rounding may be off by a whole unit in the last place.
TOLERANCE = {torch.float16: 2**-10, torch.bfloat16: 2**-7, torch.float32: 2e-6, torch.float64: 1e-12}


@st.composite
def steps(draw):
    kind, count = draw(among("SGD", "AdamW")), draw(among(1, 2, 9, 37))
    options = {"lr": draw(among(0.5, 0.01)), "weight_decay": draw(among(0.0, 0.1)), "maximize": draw(st.booleans())}
    if kind == "SGD":
        momenta = {}, {"momentum": 0.9}, {"momentum": 0.5, "dampening": 0.25}, {"momentum": 0.9, "nesterov": True}
        options |= draw(among(*momenta))
    else:
        options |= {"amsgrad": draw(st.booleans()), "betas": draw(among((0.9, 0.999), (0.0, 0.5))), "eps": 1e-3}
    shape = count, *draw(among((), (1,), (7,), (16,), (300,), (2, 3)))
    return {
        "kind": kind,
        "options": options,
        "shape": shape,
        "dtype": draw(among(*FLOATS)),
        "rows": draw(st.lists(st.integers(0, count - 1), max_size=count + 2)),
        "lazy": draw(st.booleans()),
        "layout": draw(among("dense", "transposed", "gapped")) if len(shape) < 3 else "dense",
        "rate_is_a_tensor": draw(st.booleans()),
        "scale": draw(among(None, 4.0)),
        "small_blocks": draw(st.booleans()),
    }


def _tables(optimizer):
    (x,) = optimizer.param_groups[0]["params"]
    return {"parameter": x.detach()} | {
        name: table for name, table in optimizer.state[x].items() if name not in ("step", "rounding")
    }


def is_pytorchs_step(call, where):
    """The second step, from the state that ours has after the first."""
    shape, dtype, rows = call["shape"], call["dtype"], torch.tensor(call["rows"], dtype=torch.int64)
    blocks = switches.small_blocks() if call["small_blocks"] else contextlib.nullcontext()
    with switches.route(where) as device, blocks, guards.poisoned(), guards.in_bounds() as ran:
        x = LAYOUTS[call["layout"]](torch.randn(shape).to(device, dtype)).requires_grad_()
        rate = {"lr": torch.tensor(call["options"]["lr"], dtype=torch.float64, device=device)}
        options = call["options"] | (rate if call["rate_is_a_tensor"] else {})
        ours = getattr(tc.optim, call["kind"])([x], **options, fused=bool(call["scale"]))
        exact = getattr(torch.optim, call["kind"])([y := x.detach().double().cpu().clone()], **call["options"])
        x.grad, y.grad = (grad := torch.randn(shape).to(dtype)).to(device).to_sparse(1), grad.double()
        ours.step(), exact.step()
        before = {name: table.double().cpu().clone() for name, table in _tables(ours).items()}
        for name, table in _tables(exact).items():
            table.copy_(before[name])

        values = torch.randn(len(rows), *shape[1:]).bfloat16().to(dtype)
        ours.param_groups[0]["lazy"] = call["lazy"]
        if call["scale"]:
            ours.grad_scale, ours.found_inf = (torch.tensor(n, device=device) for n in (call["scale"], 0.0))
        grad = torch.sparse_coo_tensor(rows[None], values * (call["scale"] or 1), shape, check_invariants=True)
        x.grad = grad.to(device)
        y.grad = torch.zeros_like(y).index_add(0, rows, values.double())
        ours.step(), exact.step()
    assert ("step_kernel" in ran) == (where == "kernels")
    idle = torch.ones(shape[0], dtype=torch.bool).index_fill(0, rows, False) & call["lazy"]
    for name, wanted in _tables(exact).items():
        wanted[idle], found = before[name][idle], _tables(ours)[name].double().cpu()
        assert torch.equal(found[idle], wanted[idle])
        size = max(wanted.abs().max().item(), before[name].abs().max().item(), 1.0)
        torch.testing.assert_close(found, wanted, rtol=0, atol=TOLERANCE[dtype] * size)


@pytest.mark.parametrize(("where", "effort"), [("kernels", 3), ("cpu", 6), ("portable", 1)])
@pytest.mark.where("sanitized", where=["kernels"])
def test_a_step_is_pytorchs(for_all, where, effort):
    for_all(is_pytorchs_step, effort, call=steps(), where=st.just(where))
