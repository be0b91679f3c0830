"""Power: extreme bases and exponents."""

import pytest
import torch

import tricaffe.torch as tc

pytestmark = [
    pytest.mark.usefixtures("guarded", "small_blocks"),
    pytest.mark.also("torch-portable"),
    pytest.mark.where("gpu_check", front=["torch-kernels", "jax-kernels"]),
    pytest.mark.where("gpu_check", device=["kernels"]),
]
NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize("power", [1, 2, 3, 11, -1, -2, 0.5, -0.5, 2.5, 0.37])
def test_power_at_zero_negative_and_extreme_bases(front, power):
    x = torch.tensor([0.0, -2.0, 1e-25, 1e3, INF, NAN])
    out, grad = front.run(lambda api, x: api.power(x, power), [x], grad=torch.ones(6))
    wide = x.double()
    torch.testing.assert_close(out, (wide**power).float(), rtol=2e-6, atol=0, equal_nan=True)
    torch.testing.assert_close(grad, (power * wide ** (power - 1)).float(), rtol=2e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize("power", [2**24 + 1, -(2**24) - 2, 3 + 1e-9])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_negative_base_sees_the_unrounded_exponent(front, power, dtype):
    x = torch.tensor([-1.0, 1.0], dtype=torch.float64)
    results = front.run(lambda api, x: api.power(x, power), [x.to(dtype)], grad=torch.ones(2))
    torch.testing.assert_close(results, [(x**power).to(dtype), (power * x ** (power - 1)).to(dtype)], equal_nan=True)


@pytest.mark.also("jax-portable")
@pytest.mark.parametrize("power", [1e-20, -1 + 2**-53, 0.5 - 2**52])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_negative_base_without_a_value_has_no_slope(front, power, dtype):
    """In each case, power − 1 would round to a whole number."""
    x = torch.tensor([-1.0, 1.0], dtype=dtype)
    results = front.run(lambda api, x: api.power(x, power), [x], grad=torch.ones(2))
    wanted = torch.tensor([[NAN, 1], [NAN, power]], dtype=dtype)
    torch.testing.assert_close(torch.stack(results), wanted, rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.also("jax-portable")
@pytest.mark.parametrize("power", [-(2**52), 2**52 - 1, 2**30])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_largest_powers_keep_their_sign_and_larger_ones_raise(front, power, dtype):
    x, sign = torch.tensor([-1.0], dtype=dtype), -1 if power % 2 else 1
    results = front.run(lambda api, x: api.power(x, power), [x], grad=torch.ones(1))
    torch.testing.assert_close(torch.cat(results), torch.tensor([sign, -sign * power], dtype=dtype))
    with pytest.raises(ValueError, match="power must be from"):
        front.run(lambda api, x: api.power(x, power * 2.0**24), [x])


@pytest.mark.also("jax-portable")
@pytest.mark.parametrize("power", [0.5, -1.5, 0.37])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_minus_infinity_is_a_negative_base(front, power, dtype):
    x = torch.tensor([-INF, INF], dtype=dtype)
    out, grad = front.run(lambda api, x: api.power(x, power), [x], grad=torch.ones(2))
    assert out.isnan().tolist() == grad.isnan().tolist() == [True, False]


@pytest.mark.also("jax-portable")
@pytest.mark.parametrize(("power", "shift"), [(-1, -0.0), (-9, 0.0), (-0.5, 0.0)])
def test_a_zero_base_has_no_sign(front, power, shift):
    (out,) = front.run(lambda api, x: api.power(x, power, -1.25, shift), [torch.tensor([0.0, -0.0])], leaves=0)
    assert out.tolist() == [INF, INF]


@pytest.mark.also("jax-portable")
def test_the_product_is_rounded_before_the_shift(front):
    """In a fused multiply-add, 1 − 0.1·10 is below zero."""
    (out,) = front.run(lambda api, x: api.power(x, 0.5, -0.1, 1.0), [torch.full((64,), 10.0)], leaves=0)
    assert not out.any()


@pytest.mark.also("jax-portable")
def test_a_nan_reaches_the_gradient(front):
    _, grad = front.run(lambda api, x: api.power(x, 3, 2.0), [torch.tensor([NAN, 0.0, 1.0])], grad=torch.ones(3))
    assert grad[0].isnan() and grad[1:].tolist() == [0, 24]


@pytest.mark.parametrize("power", [11, 12, -11, 0.37])
def test_16_bit_power_of_any_sign(device, power):
    x = torch.tensor([0.0, -2.0, -0.75, 1.5, 3.0, INF, NAN]).bfloat16()
    wanted = (x.double() ** power).bfloat16()
    torch.testing.assert_close(tc.power(x.to(device), power).cpu(), wanted, rtol=2**-7, atol=0, equal_nan=True)


@pytest.mark.parametrize(("power", "scale", "value"), [(0, 2.0, 1.0), (2.5, 0.0, 32.0)])
def test_constant_power_ignores_its_input(front, power, scale, value):
    out, grad = front.run(lambda api, x: api.power(x, power, scale, 4.0), [torch.tensor([NAN, INF, 1.0])])
    assert (out.tolist(), grad.tolist()) == ([value] * 3, [0.0] * 3)


def test_forward_mode_twice(device):
    def slope(function):
        return lambda x: torch.func.jvp(function, (x,), (torch.ones_like(x),))[1]

    x = torch.tensor([2.0], device=device)
    assert slope(slope(lambda x: tc.power(x, 3, 1.0, 1.0)))(x).item() == 18


def test_power_keeps_channels_last(device):
    x = torch.rand(2, 3, 4, 5, device=device).contiguous(memory_format=torch.channels_last)
    assert tc.power(x, 2).stride() == x.stride()
