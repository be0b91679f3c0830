"""Every path gives the reference's values and gradients. So kernels, formulas, loops, PyTorch and JAX all agree."""

import pytest
import torch
from hypothesis import assume

import tricaffe.torch as tc
from tests.support.frontends import differentiate
from tricaffe.ops.host import LOOPS

from .judge import NOISE, assert_close, assert_same, expected, is_telling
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
HAVE_LOOPS = [name for name in BY_NAME if "roi_align" in name or name in LOOPS]


def test_every_function_has_a_row():
    assert BY_NAME.keys() == set(tc.__all__) - {"nn", "optim"}


def matches_the_reference(call, path):
    wanted = expected(call)
    assume(is_telling(call, wanted))
    results = path.run(call)
    dtype = wide(call.dtype) if call.tensors.keys() & {"weight", "heatmaps"} else call.dtype
    assert results["out"].dtype == (dtype if call.arguments.get("threshold") is None else torch.bool)
    assert [results[name].dtype for name in call.leaves] == [x.dtype for x in call.leaves.values()]
    assert_same(call, results, wanted)


def wrong_gradients_fail(call):
    wanted = expected(call)
    assume(is_telling(call, wanted))
    right = wanted | {name: wanted[name].to(x.dtype) for name, x in call.leaves.items()}
    assert_same(call, right, wanted)
    for name in (name for name in call.leaves if (wanted[name].abs() > NOISE).any()):
        for factor in (0, 0.9, 1.1):
            with pytest.raises(AssertionError, match=f"the gradient of {name}"):
                assert_same(call, right | {name: right[name] * factor}, wanted)


def test_the_16_bit_tolerance_of_the_loss_refuses_zeros_and_a_tenth(for_all):
    for_all(wrong_gradients_fail, 5, call=BY_NAME["margin_cross_entropy"].calls([torch.float16, torch.bfloat16]))


@pytest.mark.parametrize(
    ("op", "where"),
    # On a CPU, the others run their formula anyway.
    [(op, front) for op in OPS for front in EFFORT if "formula" not in front or str(op) in HAVE_LOOPS],
    ids=str,
)
@pytest.mark.where("sanitized", where=["torch-kernels"])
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
