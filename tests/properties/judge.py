"""How close two results must be."""

import itertools

import torch
from hypothesis import assume

from tests.support import frontends
from tests.support.frontends import TOLERANCE

from .table import BY_NAME
from .values import wide

STEEPEST = 2000  # times the inputs' relative change, beyond which the results' change is taken for a jump


def expected(call, grad=None):
    return call.named(frontends.expected(call, call.tensors.values(), len(call.leaves), grad))


def _gap(a, b):
    """Equal infinities are no distance apart, nor are two NaNs."""
    a, b = a.double(), b.double()
    return (a - b).abs().nan_to_num(torch.inf, torch.inf).masked_fill((a == b) | (a.isnan() & b.isnan()), 0)


def _size(call, wanted):
    return torch.as_tensor(BY_NAME[call.name].size(call, wanted.double()), dtype=torch.float64).nan_to_num(0, 0)


def tolerance(call, dtype):
    """Of a result of this type, relative to its size."""
    roundings = BY_NAME[call.name].roundings
    if roundings > 1 and call.dtype.itemsize == 2:
        return roundings * TOLERANCE[call.dtype]
    return max(TOLERANCE[dtype], TOLERANCE[wide(call.dtype)])


def assert_within(actual, wanted, allowed, name):
    assert actual.shape == wanted.shape, name
    wrong = _gap(actual, wanted) > allowed
    assert not wrong.any(), (
        f"{name} is {actual[wrong][:4].tolist()} at {wrong.nonzero()[:4].tolist()}, "
        f"where {wanted[wrong][:4].tolist()} was expected"
    )


def _leeway(call):
    """For each result, how far it moves when the inputs move by a few roundings. No code can be held to less.

    A call whose results jump lies on an edge, where either side is right, so it is rejected.
    """
    wanted, step = expected(call), 8 * torch.finfo(wide(call.dtype)).eps
    found = dict.fromkeys(wanted, torch.tensor(0.0))
    for seed, sign in itertools.product(range(4), (1, -1)):  # in one direction, two coordinates' moves may cancel
        for name, x in expected(call.moved(sign * step, seed)).items():
            gap, size = _gap(x, wanted[name]), _size(call, wanted[name])
            assume(bool((gap <= STEEPEST * step * size).all()))
            found[name] = found[name].maximum(4 * (gap if size.ndim or not gap.numel() else gap.max()))
    return found


def assert_close(call, actual, wanted, leeway=None):
    assert actual.keys() == wanted.keys()
    for name, x in actual.items():
        truth, allowed = wanted[name], 0
        if x.is_floating_point():
            truth = torch.where(truth.to(x.dtype).isinf(), truth.to(x.dtype), truth)  # it may overflow
            allowed = tolerance(call, x.dtype) * _size(call, truth) + torch.finfo(x.dtype).tiny
            allowed = allowed + (leeway[name] if leeway else 0)
        assert_within(x, truth, allowed, name if name.startswith("out") else f"the gradient of {name}")


def assert_same(call, actual, wanted):
    """Within the tolerance, or else within what the rounding of an inexact call's inputs explains."""
    try:
        return assert_close(call, actual, wanted)
    except AssertionError:
        if call.exact:
            raise
    return assert_close(call, actual, wanted, _leeway(call))
