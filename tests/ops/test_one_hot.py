"""OneHot: edges, shapes and long sums."""

import pytest
import torch

from tests.support import reference
from tests.support.cases import uniform
from tests.support.frontends import Torch, assert_close
from tricaffe.ops import tuning

pytestmark = [pytest.mark.usefixtures("guarded", "small_blocks"), pytest.mark.also("torch-portable")]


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
