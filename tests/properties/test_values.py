"""Every path gives the reference's values and gradients. So kernels, formulas, loops, PyTorch and JAX all agree."""

import pytest
import torch

import tricaffe.torch as tc
from tests.support.frontends import differentiate

from .judge import assert_close, assert_same, expected
from .paths import on_a_gpu_or, paths
from .table import BY_NAME, OPS
from .values import wide

every_op = pytest.mark.parametrize("op", OPS, ids=str)
# An example takes the interpreter about a second, and JAX compiles for as long or longer.
EFFORT = {
    "torch-kernels": 1,
    "torch-cpu": 3,
    "torch-formula": 2,
    "torch-portable": 1,
    "jax-kernels": 0.05,
    "jax-cpu": 0.1,
    "jax-formula": 0.05,
    "jax-portable": 0.05,
}


def test_every_function_has_a_row():
    assert BY_NAME.keys() == set(tc.__all__) - {"nn"}


def matches_the_reference(call, path):
    results = path.run(call)
    assert results["out"].dtype == (wide(call.dtype) if "weight" in call.tensors else call.dtype)
    assert [results[name].dtype for name in call.leaves] == [x.dtype for x in call.leaves.values()]
    assert_same(call, results, expected(call))


@pytest.mark.parametrize(
    ("op", "where"),
    # On a CPU, the others run their formula anyway.
    [(op, front) for op in OPS for front in EFFORT if "formula" not in front or "roi_align" in str(op)],
    ids=str,
)
def test_matches_the_reference(for_all, op, where):
    for_all(matches_the_reference, EFFORT[where], call=op.calls(), path=paths(where))


def compiled_is_eager(call, path):
    function, leaves = path.function(call), len(call.leaves)
    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    with path.taken(call) as device:
        inputs = path.placed(call.tensors.values(), device)
        both = [call.named([x.cpu() for x in differentiate(tc, f, inputs, leaves)]) for f in (compiled, function)]
    assert_close(call, *both)


@every_op
def test_compiled_is_eager(for_all, op):
    for_all(compiled_is_eager, 0.05, call=op.calls(), path=on_a_gpu_or("torch-cpu", "torch-kernels"))
