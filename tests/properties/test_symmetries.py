"""Rows do not affect each other: they may be permuted, split or mapped over, and a bad one spoils only itself."""

import pytest
import torch
from hypothesis import strategies as st
from torch import func
from torch.utils import _pytree as pytree

import tricaffe.torch as tc
from tests.support.frontends import upstream

from .judge import assert_same
from .paths import ON_THE_CPU, on_a_gpu_or, paths
from .table import BY_NAME, OPS
from .values import among

FRONTS = {"cpu": (paths(*ON_THE_CPU), 0.5), "kernels": (paths("torch-kernels"), 0.05)}
every_op = pytest.mark.parametrize("op", OPS, ids=str)
every_front = pytest.mark.parametrize(("path", "effort"), FRONTS.values(), ids=FRONTS)
seeds = st.integers(0, 99)


def _by_row(call):
    """The names of the tensors that have an entry for each row."""
    return [name for name, x in call.tensors.items() if name in BY_NAME[call.name].rows and x.ndim]


def _with_rows(op):
    def has_rows(call):
        if call is None or any(isinstance(call.arguments.get(name), list) for name in op.rows):
            return False
        return any(len(call.tensors[name]) for name in _by_row(call))

    return op.calls([torch.float64, torch.float32]).map(op.by_row).filter(has_rows)


def _rows(call, index):
    return call.mapped(lambda name, x: x[index] if name in _by_row(call) else x)


def _by_parts(call, path, parts, like):
    """The results of a call on each part of the rows, put together. Shared inputs get the sum of their gradients."""
    grad, whole = upstream(like["out"].shape, call.dtype), {name: torch.zeros_like(x) for name, x in like.items()}
    for index in parts:
        for name, x in path.run(_rows(call, index), grad[index]).items():
            if name.startswith("out") or name in _by_row(call):
                whole[name][index] = x
            else:
                whole[name] += x
    return whole


def rows_may_be_permuted_and_split(call, path, seed, pieces):
    whole = path.run(call)
    order = torch.randperm(len(whole["out"]), generator=torch.Generator().manual_seed(seed))
    assert_same(call, _by_parts(call, path, order.tensor_split(pieces), whole), whole)


@every_front
@every_op
def test_permuting_and_splitting_the_rows(for_all, op, path, effort):
    for_all(rows_may_be_permuted_and_split, effort, call=_with_rows(op), path=path, seed=seeds, pieces=among(1, 2, 3))


def a_bad_row_spoils_only_itself(call, path, seed):
    faults, rows = BY_NAME[call.name].faults(call), torch.arange(len(call.tensors[_by_row(call)[0]]))
    (name, column, value), row = faults[seed % len(faults)], seed // len(faults) % len(rows)
    spoiled = call.mapped(lambda _, x: x.clone())
    spoiled.tensors[name].detach()[(row, *column)] = value
    results = path.run(spoiled)
    assert results["out"][row].isnan().all()
    without = _by_parts(call, path, [rows[rows != row]], results)
    for key in results.keys() - call.leaves.keys():
        without[key][row] = results[key][row]
    assert_same(call, results, without)


@every_front
@pytest.mark.parametrize("op", [op for op in OPS if op.faults], ids=str)
def test_a_bad_row(for_all, unchecked, op, path, effort):
    for_all(a_bad_row_spoils_only_itself, effort, call=_with_rows(op), path=path, seed=seeds)


def vmap_is_a_loop(call, path, mapped, last):
    """`mapped` has a bit for each tensor. The new axis is the first or the `last`."""
    names = [name for i, name in enumerate(call.tensors) if mapped >> i & 1] or [*call.tensors][:1]
    moved = call.moved(0.1, seed=2).mapped(lambda name, x: x.flip(0) if name in _by_row(call) else x)
    items = [call, call.mapped(lambda name, x: moved.tensors[name].detach() if name in names else x)]

    def step(*tensors):
        def function(*leaves):
            out, *others = pytree.tree_leaves(path.function(call)(tc, *leaves, *tensors[len(leaves) :]))
            return out, others

        if not call.leaves:
            return function()
        out, pull_back, others = func.vjp(function, *tensors[: len(call.leaves)], has_aux=True)
        return out, others, pull_back(grad.to(out))

    wanted = [path.run(item) for item in items]
    axes, grad = (
        [-last if name in names else None for name in call.tensors],
        upstream(wanted[0]["out"].shape, call.dtype),
    )
    both = [
        x if axis is None else torch.stack([x, items[1].tensors[name]], axis)
        for (name, x), axis in zip(call.tensors.items(), axes, strict=True)
    ]
    with path.taken(call) as device:
        results = pytree.tree_leaves(func.vmap(step, tuple(axes))(*path.placed(both, device)))
    for i in range(2):
        assert_same(items[i], call.named([x[i].cpu() for x in results]), wanted[i])


@every_op
def test_vmap(for_all, op):
    calls = op.calls([torch.float64]).map(lambda call: call.moved(1e-3, seed=1))
    for_all(
        vmap_is_a_loop, 0.9, call=calls, path=on_a_gpu_or("torch-cpu"), mapped=st.integers(1, 255), last=among(0, 1)
    )
