"""Power, Tile, OneHot and the margin: properties over shapes, options and awkward values."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tricaffe.torch as tc
from tricaffe.ops import tuning
from tricaffe.ops.portable import SWITCH

from . import reference
from .cases import uniform
from .frontends import TOLERANCE, Torch, assert_close

pytestmark = [pytest.mark.usefixtures("guarded", "small_blocks"), pytest.mark.also("torch-portable")]
shapes = st.lists(st.integers(1, 7), max_size=3).map(tuple)
FALLBACKS = ["linear", "continuous", "easy", "clip", "none"]
NAN, INF = float("nan"), float("inf")


@given(
    shape=shapes,
    power=st.sampled_from([0, 1, 2, 3, 7, 12, -1, -2, 0.5, -0.5, 1.5, 0.37, -2.3]),
    scale=st.sampled_from([1.0, -0.3, 0.0, 2.5]),
    shift=st.sampled_from([3.1, 2.6]),
)
def test_power(front, shape, power, scale, shift):
    front.check(lambda api, x: api.power(x, power, scale, shift), [uniform(*shape)])


@pytest.mark.parametrize("power", [1, 2, 3, 11, -1, -2, 0.5, -0.5, 2.5, 0.37])
def test_power_at_zero_negative_and_extreme_bases(front, power):
    x = torch.tensor([0.0, -2.0, 1e-25, 1e3, INF, NAN])
    out, grad = front.run(lambda api, x: api.power(x, power), [x], grad=torch.ones(6))
    wide = x.double()
    torch.testing.assert_close(out, (wide**power).float(), rtol=2e-6, atol=0, equal_nan=True)
    torch.testing.assert_close(grad, (power * wide ** (power - 1)).float(), rtol=2e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize("power", [2**24 + 1, 2**24 + 2, -(2**24) - 1, 3 + 1e-9])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_negative_base_sees_the_unrounded_exponent(front, power, dtype):
    x = torch.tensor([-1.0, 1.0], dtype=torch.float64)
    results = front.run(lambda api, x: api.power(x, power), [x.to(dtype)], grad=torch.ones(2))
    torch.testing.assert_close(results, [(x**power).to(dtype), (power * x ** (power - 1)).to(dtype)], equal_nan=True)


def test_a_shift_of_minus_zero_is_zero():
    assert tc.power(torch.tensor([-0.0]), -1.0, 1.25, -0.0).item() == INF


@pytest.mark.parametrize("power", [11, 12, -11, 0.37])
def test_16_bit_power_of_any_sign(device, power):
    x = torch.tensor([0.0, -2.0, -0.75, 1.5, 3.0, INF, NAN]).bfloat16()
    wanted = (x.double() ** power).bfloat16()
    torch.testing.assert_close(tc.power(x.to(device), power).cpu(), wanted, rtol=2**-7, atol=0, equal_nan=True)


@pytest.mark.parametrize(("power", "scale", "value"), [(0, 2.0, 1.0), (2.5, 0.0, 32.0)])
def test_constant_power_ignores_its_input(front, power, scale, value):
    out, grad = front.run(lambda api, x: api.power(x, power, scale, 4.0), [torch.tensor([NAN, INF, 1.0])])
    assert (out.tolist(), grad.tolist()) == ([value] * 3, [0.0] * 3)


def test_power_keeps_channels_last(device):
    x = torch.rand(2, 3, 4, 5, device=device).contiguous(memory_format=torch.channels_last)
    assert tc.power(x, 2).stride() == x.stride()


@given(
    shape=st.lists(st.sampled_from([1, 2, 5, 16]), min_size=1, max_size=3),
    tiles=st.sampled_from([1, 2, 3, 5, 70]),
    axis=st.integers(0, 5),
)
def test_tile(front, shape, tiles, axis):
    shape = shape[-1:] if tiles > 5 else shape
    front.check(lambda api, x: api.tile(x, tiles, axis % (2 * len(shape)) - len(shape)), [uniform(*shape)])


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


@given(
    rows=st.sampled_from([1, 4, 70]),
    classes=st.sampled_from([1, 3, 16, 150]),
    fallback=st.sampled_from(FALLBACKS),
    straight_through=st.booleans(),
)
def test_angular_margin(front, rows, classes, fallback, straight_through):
    def call(api, cosine, margin, cos_margin, labels):
        options = {"scale": 1.5, "fallback": fallback, "straight_through": straight_through}
        return api.angular_margin(cosine, labels, margin, cos_margin=cos_margin, **options)

    classes = min(classes, 3) if rows > 4 else classes
    inputs = [uniform(rows, classes), uniform(rows, low=-2, high=3), uniform(rows), torch.randint(-1, classes, (rows,))]
    front.check(call, inputs, leaves=3)


@pytest.mark.parametrize("fallback", [*FALLBACKS, "caffe"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_margin_at_the_ends_and_the_threshold(front, fallback, dtype):
    def call(api, cosine, labels):
        if fallback == "caffe":
            return api.cosin_add_m(cosine, labels, 0.5)
        return api.angular_margin(cosine, labels, 0.5, fallback=fallback)

    threshold = math.cos(math.pi - 0.5)
    cosine = torch.tensor([1, -1, 1.25, -1.25, 0, 0.999, threshold - 1e-5, threshold + 1e-5], dtype=dtype)
    _, grad = front.check(call, [torch.stack([cosine, cosine], 1), torch.zeros(8, dtype=torch.int64)])
    assert grad.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.uint64, torch.float32], ids=str)
def test_cosin_add_m_takes_caffe_blobs(front, dtype):
    cosine, labels = uniform(3, 300), torch.tensor([2, 0, 200])
    blobs = [cosine[..., None, None], labels.to(dtype).reshape(3, 1, 1, 1)]
    out, _ = front.run(lambda api, x, y: api.cosin_add_m(x, y), blobs)
    assert_close(out, reference.cosin_add_m(cosine, labels)[..., None, None])


@pytest.mark.parametrize("bad", [150.0, 1e12, 0.5, NAN])
def test_a_bad_label_spoils_only_its_row(front, unchecked, bad):
    cosine, labels = uniform(3, 150), torch.tensor([1.0, bad, 149.0])
    out, grad = front.run(lambda api, x, y: api.cosin_add_m(x, y), [cosine, labels])
    assert out[1].isnan().all()
    assert not grad[1].any()
    assert_close(out[::2], reference.cosin_add_m(cosine[::2], labels[::2]))


@pytest.mark.parametrize("margin", [np.array(0.3), np.array([0.3, 0.1, 0.2], "float32"), np.arange(3)[::-1]], ids=str)
def test_a_numpy_array_does_as_a_margin(front, margin):
    def call(api, cosine, labels):
        return api.angular_margin(cosine, labels, torch.tensor(margin.copy()) if api is reference else margin)

    front.check(call, [uniform(3, 5), torch.tensor([0, 4, 2])])


def test_the_one_hot_gradient_of_very_many_buckets(kernels):
    x, grad = torch.zeros(1), torch.full((1, 2**17), 0.1)
    with tuning.overridden({"one_hot": {"bytes": 2**19}}):
        _, total = Torch(kernels).run(lambda api, x: api.bucket_one_hot(x, 2**17), [x], grad=grad)
    assert_close(total, torch.tensor([0.1 * (2 / 2**17 - 1)]), 3e-7)


def test_an_edge_just_above_zero(front):
    (out,) = front.run(lambda api, x: api.bucket_one_hot(x, [-1, 1e-50, 1]), [torch.tensor([0, 1e-30])], leaves=0)
    assert out.tolist() == [[1, 0], [0, 1]]


def test_the_margins_slope_at_values_that_are_not_finite(front):
    labels, grad = torch.zeros(2).long(), torch.tensor([[NAN], [1.0]])
    _, back = front.run(lambda api, *x: api.angular_margin(*x), [torch.tensor([[NAN], [0]]), labels], grad=grad)
    assert back.isnan().tolist() == [[True], [False]]
    _, back = front.run(lambda api, *x: api.cosin_add_m(*x), [torch.tensor([[INF], [-INF]]), labels], grad=grad > 0)
    assert back.tolist() == [[0], [1]]
