"""RoIAlign's compiled CPU loops. The other suites' few channels go one by one; these reach the vectors and threads."""

import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torchvision

import tricaffe.torch as tc
from bench import timing
from bench.cases import clustered_boxes
from tests.support.cases import BOXES, CASES, uniform
from tests.support.frontends import TOLERANCE, Jax, Torch, assert_close, differentiate
from tricaffe.ops.roi_align import cpu

POOLING = [case for case in CASES if 0 not in case.rows and case.name != "volume"]
layouts = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
pytestmark = pytest.mark.usefixtures("guarded")


@pytest.fixture
def cores():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def _widened(case, dtype, layout=torch.contiguous_format, channels=43):
    """A full vector of channels, and part of a second."""
    return [
        uniform(2, channels, *x.shape[2:]).to(dtype, memory_format=layout) if x.ndim == 4 else x
        for x in case.inputs(dtype)
    ]


@pytest.mark.parametrize("case", POOLING, ids=str)
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@layouts
def test_many_channels(case, dtype, layout):
    Torch("cpu").check(case.call, _widened(case, dtype, layout), case.leaves)


@layouts
@pytest.mark.parametrize("size", [(3, 5), (65, 64)], ids=["staged", "too many bins"])
def test_few_boxes_far_apart_in_a_strided_map(layout, size):
    x = uniform(1, 24, 120, 160).float().contiguous(memory_format=layout)[:, ::2, 1:]
    rois = torch.tensor([[0, 1.5, 2.2, 9.1, 8.3], [0, 150.2, 110.4, 163.3, 121.7]])
    ours = differentiate(tc, lambda api, *x: api.roi_align(*x, size, 1.0, 2, memory_format=layout), [x, rois], 1)
    theirs = differentiate(torchvision.ops, lambda api, *x: api.roi_align(*x, size, 1.0, 2), [x.contiguous(), rois], 1)
    for actual, wanted in zip(ours, theirs, strict=True):
        assert_close(actual, wanted)


def test_jax_with_many_channels():
    Jax("cpu").check(POOLING[1].call, _widened(POOLING[1], torch.float32))


def test_a_16_bit_gradient_too_large_to_stage_is_rounded_once():
    x, rois = torch.zeros(1, 9, 900, 900).bfloat16(), torch.tensor([[0.0, 0, 0, 899, 899]]).repeat(300, 1)
    grad = torch.ones(300, 9, 2, 2)
    ours = differentiate(tc, lambda api, *x: api.roi_align(*x, 2, 1.0, 1), [x, rois], 1, grad)
    theirs = differentiate(torchvision.ops, lambda api, *x: api.roi_align(*x, 2, 1.0, 1), [x.float(), rois], 1, grad)
    assert torch.equal(ours[1], theirs[1].bfloat16())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("bins", [1, 3], ids=["one by one", "in squares"])
@pytest.mark.parametrize("along", [0.25, 0.5, 0.75])
def test_16_bit_results_round_as_pytorch_does(dtype, bins, along):
    """Each bin lies between two neighbours in the type. Halfway is a tie."""
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    x = torch.stack([every, every + 1] * bins**2, 1).view(dtype)[None, :, None]
    out = tc.roi_align(x, torch.tensor([[0.0, along - 1, -0.5, along - 1 + 2 * bins**2, 0.5]]), (1, bins**2), 1.0, 1)
    low, high = x[..., ::2].double(), x[..., 1::2].double()
    finite = low.isfinite() & high.isfinite()
    assert torch.equal(out[finite], torch.lerp(low, high, along).float().to(dtype)[finite])
    assert not out[~finite].isfinite().any()


def test_a_float16_gradient_overflows_as_pytorchs_does():
    grad = torch.tensor([[32752.0] * 4, [32752, 32768, 65504, torch.nan]]).half()[..., None, None]
    x, rois = torch.ones(1, 4, 1, 1).half(), torch.zeros(2, 5)
    _, back = differentiate(tc, lambda api, *x: api.roi_align(*x, 1, 1.0, 1), [x, rois], 1, grad)
    torch.testing.assert_close(back, grad.float().sum(0, keepdim=True).half(), rtol=0, atol=0, equal_nan=True)


def test_a_pixel_that_very_many_boxes_share():
    rois, grad = torch.tensor([[0.0, 0, 0, 1, 1]]).expand(200_000, 5), torch.full((200_000, 1, 1, 1), 0.1)
    _, back = differentiate(tc, lambda api, *x: api.roi_align(*x, 1, 1.0, 1), [torch.ones(1, 1, 1, 1), rois], 1, grad)
    assert_close(back, torch.full_like(back, 20_000), 1e-7)


@pytest.mark.parametrize("channels", [3, 70])
@pytest.mark.parametrize("options", [{}, {"reduction": "max"}], ids=["mean", "max"])
def test_threads_change_no_bit_and_end_with_the_call(cores, monkeypatch, channels, options):
    def step():
        return differentiate(tc, lambda api, *x: api.roi_align(*x, 7, 0.5, 2, **options), inputs, 1)

    started, start = [], threading.Thread.start
    monkeypatch.setattr("tricaffe.ops.boxes.cpu.threads.TAPS_PER_THREAD", 100)
    monkeypatch.setattr(threading.Thread, "start", lambda thread: started.append(thread) or start(thread))
    inputs = [uniform(2, channels, 10, 19).float(), BOXES.float().repeat(5, 1)]
    cores(1)
    alone = step()
    assert not started
    cores(3)
    assert all(map(torch.equal, alone, step()))
    assert len(started) == 4 and not any(thread.is_alive() for thread in started)
    with ThreadPoolExecutor(3) as pool:
        assert all(all(map(torch.equal, alone, job.result())) for job in [pool.submit(step) for _ in range(6)])


def test_an_interrupt_waits_for_the_threads():
    def loop(share, count):
        if threading.current_thread() is threading.main_thread():
            running.wait(10)
            return
        running.set()
        time.sleep(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.2)
        finished.append(share)

    running, finished = threading.Event(), []
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            cpu.on_threads(loop, 1e9, 2)
    finally:
        signal.signal(signal.SIGINT, before)
    assert len(finished) == 1


def test_in_forked_data_loader_workers(cores):
    def crops(indices):
        return tc.roi_align(x, rois + indices[0] * torch.tensor([0, 1, 1, 1, 1]), 7, 0.25, 2)

    cores(2)
    x, rois = torch.randn(2, 64, 50, 60), clustered_boxes(200, (200, 240), (16, 64))
    wanted = [crops([i]) for i in range(3)]
    loader = torch.utils.data.DataLoader(range(3), num_workers=2, collate_fn=crops, multiprocessing_context="fork")
    assert all(map(torch.equal, loader, wanted))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's peak memory")
@pytest.mark.parametrize("options", [{}, {"reduction": "max", "sampling_ratio": 8}], ids=["mean", "max"])
def test_large_boxes_need_little_memory(options):
    x, rois = torch.ones(1, 3, 800, 1333).requires_grad_(), torch.tensor([[0.0, 9, 9, 709, 509]]).repeat(30, 1)
    tc.roi_align(x, rois[:1], 14, **options).sum().backward()
    assert timing.peak_bytes(lambda: tc.roi_align(x, rois, 14, **options).sum().backward(), "cpu") < x.nbytes + 2**24
