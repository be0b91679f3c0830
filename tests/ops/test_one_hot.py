"""OneHot: edges, shapes and long sums."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import reference
from tests.support.cases import uniform
from tests.support.frontends import TOLERANCE, Torch, assert_close
from tricaffe.ops import tuning
from tricaffe.ops.portable import SWITCH

pytestmark = [pytest.mark.usefixtures("guarded", "small_blocks"), pytest.mark.also("torch-portable")]
NAN, INF = float("nan"), float("inf")


@given(
    bins=st.sampled_from([1, 3, 8, 10, 33, 300]),
    limits=st.sampled_from([(-1.0, 1.0), (0.0, 1.0), (0.1, 0.7), (-3e4, 17.0)]),
    dtype=st.sampled_from(list(TOLERANCE)),
    explicit=st.booleans(),
)
def test_one_hot_on_and_beside_every_edge(front, bins, limits, dtype, explicit):
    low, high = limits
    edges = [low + i * (high - low) / bins for i in range(bins + 1)]
    on = torch.tensor(edges[:: max(bins // 6, 1)], dtype=torch.float64).to(dtype)
    around = [torch.nextafter(on, torch.full_like(on, way)) for way in (-INF, INF)]
    x = torch.cat([on, *around, torch.tensor([NAN, INF, -INF]).to(dtype)])
    x = x[(x == 0) | ~(x.abs() < torch.finfo(dtype).tiny)]  # XLA flushes subnormal numbers to zero
    x = x[x.isfinite()] if SWITCH.on else x  # there, nothing can carry a slope past a value that is not finite
    options = (edges[:40],) if explicit else (bins, low, high)
    out, _ = front.check(lambda api, x: api.bucket_one_hot(x, *options), [x])
    assert out.sum() == len(x)


@pytest.mark.parametrize(
    ("shape", "options", "result"),
    [
        ((), {}, (4,)),
        ((2, 3), {"min_axes": 5}, (2, 3, 4, 1, 1)),
        ((2, 3, 1, 1), {"axis": 2}, (2, 3, 4, 1)),
        ((2, 1), {"axis": -1, "min_axes": 4}, (2, 4, 1, 1)),
    ],
)
def test_one_hot_shapes(front, shape, options, result):
    x = uniform(*shape)
    out, _ = front.run(lambda api, x: api.bucket_one_hot(x, 4, **options), [x])
    assert out.shape == result
    assert torch.equal(out.flatten(), reference.bucket_one_hot(x, 4).flatten())


def test_the_one_hot_gradient_of_very_many_buckets(kernels):
    x, grad = torch.zeros(1), torch.full((1, 2**17), 0.1)
    with tuning.overridden({"one_hot": {"bytes": 2**19}}):
        _, total = Torch(kernels).run(lambda api, x: api.bucket_one_hot(x, 2**17), [x], grad=grad)
    assert_close(total, torch.tensor([0.1 * (2 / 2**17 - 1)]), 3e-7)


def test_an_edge_just_above_zero(front):
    (out,) = front.run(lambda api, x: api.bucket_one_hot(x, [-1, 1e-50, 1]), [torch.tensor([0, 1e-30])], leaves=0)
    assert out.tolist() == [[1, 0], [0, 1]]
