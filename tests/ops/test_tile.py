"""Tile: other types than floats, and long sums."""

import pytest
import torch

from tests.support.frontends import assert_close
from tricaffe.ops import tuning

pytestmark = [pytest.mark.usefixtures("guarded", "small_blocks"), pytest.mark.also("torch-portable")]


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64], ids=str)
@pytest.mark.also("jax-kernels")
def test_tile_copies_integers(front, dtype):
    x = torch.randint(0, 2 if dtype == torch.bool else 100, (3, 150)).to(dtype)
    (out,) = front.run(lambda api, x: api.tile(x, 2), [x], leaves=0)
    assert torch.equal(out.to(dtype), torch.cat([x, x], 1))


def test_a_million_tiles_sum_as_exactly_as_pytorch(front):
    shape = 1, 3
    grad = torch.full((1, shape[1] * 10**6), 0.1)
    with tuning.overridden({"tile": {"bytes": 2**22}, "tile_backward": {"bytes": 256}}):
        _, total = front.run(lambda api, x: api.tile(x, 10**6), [torch.zeros(shape)], grad=grad)
    assert_close(total, torch.full(shape, 1e5), 1e-6)


def test_tile_gradient_is_rounded_once(front):
    grad = torch.tensor([[256.0] + [1.0] * 64])  # each 1 alone would be lost in bfloat16
    _, total = front.run(lambda api, x: api.tile(x, 65), [torch.zeros(1, 1).bfloat16()], grad=grad)
    assert total.item() == 320
