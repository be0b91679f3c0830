"""Gradients, tangents and second derivatives: against the op's own values, each other, and the reference."""

import pytest
import torch
from hypothesis import assume
from torch import func
from torch.utils import _pytree as pytree

import tricaffe.torch as tc
from tests.support import reference
from tests.support.frontends import NchwJax, jax_on, to_jax, to_torch, upstream

from .judge import assert_within, tolerance
from .paths import ON_THE_CPU, paths
from .table import BY_NAME, OPS

STEP = 1e-6


def _on(ops, **efforts):
    fronts = {"cpu": ON_THE_CPU, "kernels": ["torch-kernels"], "jax": ["jax-cpu", "jax-portable"]}
    rows = [
        pytest.param(op, paths(*fronts[name]), effort, id=f"{op}-{name}")
        for op in ops
        for name, effort in efforts.items()
    ]
    return pytest.mark.parametrize(("op", "path", "effort"), rows)


def _off_the_edges(op):
    """Float64 calls, moved a little: no derivative is right on an edge, where a result bends or jumps."""
    moved = op.calls([torch.float64]).map(lambda call: call.moved(1e-3, seed=1))
    return moved.filter(lambda call: all(x.isfinite().all() for x in call.tensors.values()))


def _dot(xs, ys):
    return sum(((x.double() * y.double()).sum() for x, y in zip(xs, ys, strict=True)), torch.tensor(0.0).double())


def _assert_equal_products(left, right, relative, name):
    """Two sums of products are equal, within a share of their terms."""
    size = sum(_dot(*([x.abs() for x in xs] for xs in side)) for side in (left, right))
    assume(size.isfinite())
    assert_within(_dot(*left), _dot(*right), relative * (size + 1), name)


def gradients_are_finite_differences(call, path):
    op, results = BY_NAME[call.name], path.run(call)
    assume(op.true_slope(call) and all(x.isfinite().all() for x in (results["out"], *map(results.get, call.leaves))))
    grad = upstream(results["out"].shape, torch.float64)
    for name in call.leaves:
        along = call.direction(name)
        ahead, behind = (
            path.run(call.mapped(lambda key, x: x + step * along if key == name else x), backward=False)["out"]  # noqa: B023
            for step in (STEP, -STEP)
        )
        right, left = (ahead - results["out"]) / STEP, (results["out"] - behind) / STEP
        # The two sides differ by the curvature, or by an edge that is still within a step.
        allowed = (grad.abs() * ((right - left).abs() + 1e-7 * op.size(call, results["out"]))).sum()
        assume(allowed.isfinite())
        slope = _dot([grad], [(right + left) / 2])
        assert_within(_dot([results[name]], [along]), slope, allowed + 1e-7 * (1 + slope.abs()), f"the slope by {name}")


@_on([op for op in OPS if op.differentiable and str(op) != "bucket_one_hot"], cpu=1, kernels=0.05)
def test_finite_differences(for_all, op, path, effort):
    for_all(gradients_are_finite_differences, effort, call=_off_the_edges(op), path=path)


def backward_is_the_adjoint(call, path):
    """⟨A x, g⟩ = ⟨x, Aᵀ g⟩. It holds on every edge too: both directions must put a sample on the same side."""
    results = path.run(call)
    names = [name for name in call.leaves if name.startswith(BY_NAME[call.name].linear_in)]
    forward = [results["out"]], [upstream(results["out"].shape, call.dtype)]
    backward = [call.tensors[name].detach() for name in names], [results[name] for name in names]
    _assert_equal_products(forward, backward, tolerance(call, call.dtype), "⟨A x, g⟩")


@_on([op for op in OPS if op.linear_in], cpu=1, kernels=0.1)
def test_the_adjoint_identity(for_all, op, path, effort):
    for_all(backward_is_the_adjoint, effort, call=op.calls([torch.float64, torch.float32]), path=path)


def _transformed(transform, call, path):
    """`transform(transforms, function, leaves, directions, grad)` in the path's framework, as a list of tensors."""
    directions = [call.direction(name).to(x.dtype) for name, x in call.leaves.items()]
    with torch.no_grad():
        grad = upstream(pytree.tree_leaves(call(tc, *call.tensors.values()))[0].shape, call.dtype)
    tensors, count = [*call.tensors.values(), *directions, grad], len(call.leaves)

    def apply(transforms, api, tensors):
        fixed, directions = tensors[count : len(call.tensors)], tuple(tensors[len(call.tensors) : -1])
        function = path.function(call)
        return transform(
            transforms, lambda *x: function(api, *x, *fixed), tuple(tensors[:count]), directions, tensors[-1]
        )

    with path.taken(call) as device:
        if path.front.startswith("torch"):
            return [x.cpu() for x in pytree.tree_leaves(apply(func, tc, path.placed(tensors, device)))]
        with jax_on(device) as jax:
            results = jax.jit(lambda arrays: apply(jax, NchwJax(), arrays))([*map(to_jax, tensors)])
            return [*map(to_torch, jax.tree.leaves(results))]


def jvp_is_the_transpose_of_vjp(call, path):
    def both(transforms, function, leaves, directions, grad):
        tangent = transforms.jvp(function, leaves, directions)[1]
        return tangent, grad, directions, transforms.vjp(function, *leaves)[1](grad)

    tangent, grad, *others = _transformed(both, call, path)
    backward = others[: len(call.leaves)], others[len(call.leaves) :]
    assert tangent.dtype == call.dtype or not tangent.ndim  # PyTorch's own ops widen a 0-d tangent
    _assert_equal_products(([tangent], [grad]), backward, tolerance(call, call.dtype), "⟨J v, g⟩")


@_on([op for op in OPS if op.differentiable and op.forward_mode], cpu=1, kernels=0.05, jax=0.05)
def test_jvp_against_vjp(for_all, op, path, effort):
    for_all(jvp_is_the_transpose_of_vjp, effort, call=op.calls([torch.float64, torch.float32]), path=path)


def second_derivatives_match_the_reference(call, path):
    """The Hessian times a vector, by each mix of forward and reverse mode."""

    # A surrogate slope is no function's gradient, so its mixed derivatives depend on their order.
    assume(BY_NAME[call.name].true_slope(call) or len(call.leaves) == 1)

    def energy(out, grad):
        return (grad * out * (1 + out)).sum()

    def products(transforms, function, leaves, directions, grad):
        def scalar(*x):
            return energy(function(*x), grad)

        def slope(*x):
            return transforms.jvp(scalar, x, directions)[1]

        gradient = transforms.grad(scalar, tuple(range(len(leaves))))
        return (
            transforms.vjp(gradient, *leaves)[1](directions),
            transforms.jvp(gradient, leaves, directions)[1],
            transforms.grad(slope, tuple(range(len(leaves))))(*leaves),
            transforms.jvp(slope, leaves, directions)[1],
        )

    def truth(*x):
        out = call(reference, *x)
        return energy(out, upstream(out.shape, out.dtype))

    directions = tuple(map(call.direction, call.leaves))
    wanted = torch.autograd.functional.vhp(truth, tuple(call.leaves.values()), directions)[1]
    assume(all(x.isfinite().all() for x in (truth(*call.leaves.values()), *wanted)))
    *vectors, curvature = _transformed(products, call, path)
    size = max([1, *[x.abs().max().item() for x in wanted if x.numel()]])
    modes = "reverse over reverse", "forward over reverse", "reverse over forward"
    names = [f"{mode}, by {name}" for mode in modes for name in call.leaves]
    for name, actual, exact in zip(names, vectors, wanted * 3, strict=True):
        assert_within(actual, exact, 1e-9 * size, name)
    assert_within(curvature, _dot(wanted, directions), 1e-8 * size, "forward over forward")


@_on([op for op in OPS if op.differentiable and op.forward_mode], cpu=0.6, jax=0.05)
@pytest.mark.where("oldest", effort=["0.6"])  # the CPU's
def test_second_derivatives(for_all, op, path, effort):
    for_all(second_derivatives_match_the_reference, effort, call=_off_the_edges(op), path=path)
