"""What one call leaves for the next. `relaunches` in offline_checks.py makes the same pairs on compiled kernels."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tricaffe.torch as tc
from tests.support.cases import BOXES, BY_NAME, CASES, LABELS, uniform
from tests.support.frontends import Torch, assert_close, differentiate, expected
from tests.support.switches import HAS_GPU
from tricaffe.ops.launcher import Launcher
from tricaffe.torch import _executor, _private, _remembered

from .pairs import PAIRS

pytestmark = [pytest.mark.oldest, pytest.mark.gpu_check]


@pytest.mark.parametrize("pair", PAIRS, ids=lambda pair: pair.__name__)
def test_each_call_of_a_pair_gets_its_own_result(kernels, guarded, pair):
    for call, inputs in pair(kernels):
        for _ in range(2):  # Triton's binder makes the first launch, and what is remembered the second
            results = differentiate(tc, call, inputs, 1)
            if pair.__name__ != "tf32" or inputs[0].any():
                for actual, wanted in zip(results, expected(call, inputs), strict=True):
                    assert_close(actual, wanted)
    assert guarded


def test_another_device_is_another_call(kernels):
    x, boxes = uniform(2, 3, 10, 19).to(kernels), BOXES.to(kernels)
    assert tc.roi_align(x, boxes, 2).device.type == kernels
    assert tc.roi_align(x.cpu(), boxes.cpu(), 2).is_cpu
    with pytest.raises(ValueError, match="must be on one device"):
        tc.roi_align(x, boxes.to("cpu" if HAS_GPU else "meta"), 2)


def test_value_checks_follow_their_switch(device, monkeypatch):
    cosine, labels = uniform(2, 3).to(device), torch.tensor([0, 3], device=device)
    for _ in range(2):
        monkeypatch.setenv("TRICAFFE_CHECK", "0")
        assert tc.angular_margin(cosine, labels)[1].isnan().all()
        monkeypatch.setenv("TRICAFFE_CHECK", "1")
        with pytest.raises(ValueError, match="in row 1"):
            tc.angular_margin(cosine, labels)


def test_the_interpreters_switch_is_read_at_each_call(kernels, guarded, monkeypatch):
    x = torch.ones(3, device=kernels)
    for _ in range(2):
        monkeypatch.setenv("TRITON_INTERPRET", "0")
        assert tc.power(x, 2.0, 3.0).tolist() == [9] * 3
        assert guarded == ["power_kernel"] * HAS_GPU
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        if HAS_GPU:
            with pytest.raises(RuntimeError, match="must be set before Triton is imported"):
                tc.power(x, 2.0, 3.0)
        else:
            assert tc.power(x, 2.0, 3.0).tolist() == [9] * 3
        assert guarded == ["power_kernel"]
        guarded.clear()


MAP = torch.ones(2, 1, 8, 8)


@pytest.mark.parametrize(
    ("call", "good", "bad"),
    [
        (lambda x: tc.roi_align(MAP, BOXES, x), 1, [1.0, True]),
        (lambda x: tc.roi_align(MAP, BOXES, x), (1, 1), [(1, 1.0), (True, 1)]),
        (lambda x: tc.roi_align(MAP, BOXES, 1, x), 1.0, [True]),
        (lambda x: tc.roi_align(MAP, BOXES, 1, 1.0, x), np.int64(0), [np.float64(0), bytes(8)]),
        (lambda x: tc.roi_align(MAP, BOXES, 1, aligned=x), True, [1, 1.0]),
        (lambda x: tc.multiscale_roi_align([MAP], BOXES, 1, [x]), 1, [True]),
        (lambda x: tc.roi_align_3d(MAP[None], torch.zeros(1, 7), [1, x, 1]), 1, [1.0, True]),
        (lambda x: tc.margin_cross_entropy(MAP[0, 0, :5], MAP.view(16, 8), LABELS, sub_centers=x), 1, [1.0, True]),
        (lambda x: tc.nn.ArcFaceLoss(11, 8)(MAP[0, 0, :5], LABELS, return_stats=x), True, [1]),
        (lambda x: tc.tile(MAP, x), 1, [1.0, True]),
        (lambda x: tc.power(MAP, x), 1.0, [True]),
    ],
)
def test_options_that_compare_equal_are_each_checked(call, good, bad):
    for value in bad:
        call(good)
        with pytest.raises(TypeError):
            call(value)


def test_the_op_itself_takes_equal_options_for_the_same(kernels):
    x = torch.full((3,), 2.0, device=kernels)
    assert [torch.ops.tricaffe.power(x, 2.0, one, one).tolist() for one in (True, 1, 1.0)] == [[9] * 3] * 3


@pytest.mark.parametrize("case", CASES, ids=str)
def test_no_tensor_is_kept(kernels, case):
    inputs = case.inputs(torch.float32, kernels)
    results = differentiate(tc, case.call, inputs, case.leaves)
    storages = [weakref.ref(x.untyped_storage()) for x in (*inputs, *results)]
    del inputs, results
    gc.collect(0)
    assert [storage() for storage in storages] == [None] * len(storages)


def test_what_is_kept_is_bounded_and_what_is_in_use_stays(kernels, monkeypatch):
    monkeypatch.setattr(Launcher, "__call__", lambda *_: None)
    x, caches = torch.ones(1, device=kernels), (_executor._prepared, _executor._launchers)
    for cache in caches:
        cache.cache_clear()
    for shift in range(_executor.MOST_CALLS + 5):
        tc.power(x, 2.0, 1.0, shift)
        tc.power(x, 3.0)
    for info in (cache.cache_info() for cache in caches):
        assert (info.currsize, info.misses) == (_executor.MOST_CALLS, _executor.MOST_CALLS + 6)


def test_remembered_options_are_bounded():
    class Result:
        pass

    made, check = weakref.WeakSet(), _remembered.remembered(lambda _: Result())
    for number in range(3 * _remembered.MOST_RESULTS):
        made.add(check(number))
    assert 0 < len(made) <= _remembered.MOST_RESULTS
    assert check(7) is check(7) is not check(7.0)


def test_threads_share_a_call_but_not_its_buffers(kernels):
    case = BY_NAME["loss"]
    embeddings, *others = case.inputs(torch.float32)

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream() if HAS_GPU else None):
            return Torch(kernels).check(case.call, [embeddings.roll(number, 1), *others], case.leaves)[0].sum().item()

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(work, range(8)))) == 8


def test_a_users_kernel_for_the_device_runs_in_place_of_ours(kernels):
    x = torch.ones(1, 2, device=kernels, requires_grad=True)
    assert tc.tile(x, 2).tolist() == [[1] * 4]
    library = torch.library.Library("tricaffe", "FRAGMENT")
    try:
        torch.library.register_kernel("tricaffe::tile", kernels, lambda x, *_: x.new_full((1, 4), 7), lib=library)
        assert tc.tile(x, 2).tolist() == [[7] * 4]
    finally:
        library._destroy()
    assert tc.tile(x, 2).tolist() == [[1] * 4]


@pytest.mark.parametrize("has_names", [True, False])
def test_a_plain_call_is_dispatched_once_and_the_profiler_sees_the_same(kernels, monkeypatch, has_names):
    x, op, again = torch.ones(3, device=kernels, requires_grad=True), type(torch.ops.tricaffe.power.default), []
    redispatch = op.redispatch
    monkeypatch.setattr(op, "redispatch", lambda op, *given: again.append(op) or redispatch(op, *given))
    if not has_names:
        monkeypatch.setattr(_private, "_PLAIN_KEY_SETS", {})
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        tc.power(x, 2.0).sum().backward()
    assert x.grad.tolist() == [2] * 3 and len(again) == (0 if has_names else 2)
    assert [x.name for x in profile.events() if "tricaffe" in x.name] == ["tricaffe::power", "tricaffe::power_backward"]


def test_a_lazily_negated_input_is_resolved_first(device):
    x = torch.tensor([1 + 2j, 3 + 4j], device=device).conj().imag
    assert x.is_neg() and tc.power(x, 3.0).tolist() == [-8, -64]


def test_forward_mode_inside_a_compiled_graph(device):
    """Its dual level is entered without Python's knowledge."""
    x, dual = torch.tensor([1.0, 2.0], device=device), torch.autograd.forward_ad

    def slope(x):
        with dual.dual_level():
            return dual.unpack_dual(tc.power(dual.make_dual(x, torch.ones_like(x)), 2.0)).tangent

    assert torch.compile(slope, backend="eager")(x).tolist() == [2, 4]
