"""RoIAlign for volumes, beyond what the property and contract suites check of every op."""

import math
from contextlib import nullcontext

import pytest
import torch

import tricaffe.torch as tc
from tests.support.cases import BY_NAME, CUBOIDS, uniform
from tests.support.frontends import Largest, Torch, assert_close, differentiate, expected, jax_on, to_jax, to_torch
from tests.support.switches import gpu_blocks, wide_offsets
from tricaffe.ops import tuning
from tricaffe.ops.roi_align_3d import formula
from tricaffe.ops.roi_align_3d.spec import Options
from tricaffe.torch._arrays import InOp

pytestmark = [pytest.mark.usefixtures("guarded"), pytest.mark.also("torch-formula")]
layouts = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d], ids=str)


def pooling(*arguments, **options):
    return lambda api, x, boxes: api.roi_align_3d(x, boxes, *arguments, **options)


def test_x_runs_along_the_width_and_z_along_the_depth(front):
    ramps = torch.stack(torch.meshgrid(*map(torch.arange, (5.0, 7.0, 9.0)), indexing="ij"))[None]
    out, _ = front.run(pooling(1, (0.5, 1, 2), 1), [ramps, torch.tensor([[0.0, 1, 2, 1, 4, 4, 3]])])
    assert out.flatten().tolist() == [1, 3, 5]


@layouts
@pytest.mark.oldest
@pytest.mark.sanitized
def test_beyond_a_gpus_block_sizes(kernels, layout):
    x = uniform(1, 67, 3, 5, 9).float().contiguous(memory_format=layout)
    with gpu_blocks():
        Torch(kernels).check(pooling((3, 5, 5), 1.0, 1), [x, torch.tensor([[0, 0.3, 0.2, -0.4, 8.1, 4.4, 2.3]])])


@pytest.mark.parametrize(("bins", "dtype"), [((1, 2, 5), torch.bfloat16), ((2, 1, 9), torch.float64)], ids=str)
def test_the_rows_kernel(kernels, small_blocks, guarded, bins, dtype):
    with wide_offsets() if dtype == torch.float64 else nullcontext():
        Torch(kernels).check(pooling(bins, 0.5, 2, True), [uniform(2, 3, 5, 6, 11).to(dtype), CUBOIDS[:3]], 0)
    assert guarded == ["roi3d_rows_kernel"]


def test_the_rows_kernel_takes_nothing_from_off_the_volume(kernels, guarded, unchecked):
    """A sample off the volume, and a bad box, load its first voxels. No other sample touches those."""
    x = uniform(1, 16, 8, 8, 8)
    spoiled = x.clone()
    spoiled[:, :, :2] = spoiled[:, :, :, :2] = spoiled[..., :2] = math.nan
    boxes = torch.tensor([[0, 3, 3, 3, 15, 14, 16], [0, -9, 3, 3, -4, 6, 6], [1, 3, 3, 3, 6, 6, 6]]).double()
    call = pooling((2, 2, 5), 1.0, 2)
    with tuning.overridden({"roi3d_rows": {"enabled": 1}}):
        (out,), (no_images,) = (Torch(kernels).run(call, [y, boxes], 0) for y in (spoiled, spoiled[:0]))
    assert_close(out[:2], *expected(call, [x, boxes[:2]], 0))
    assert out[2].isnan().all() and no_images.isnan().all()
    assert guarded == ["roi3d_rows_kernel", "roi3d_gather_kernel"]


def test_more_boxes_than_a_tile_looks_at_in_one_go(kernels, monkeypatch, small_blocks):
    monkeypatch.setattr("tricaffe.ops.roi_align_3d.plan.BOXES", 2)
    Torch(kernels).check(pooling(2, 0.5, 1), BY_NAME["volume"].inputs(torch.float32))


def test_a_tile_visits_its_own_part_of_a_large_bin(kernels, small_blocks):
    boxes = torch.tensor([[0, -3.3, 0.2, 0.1, 20.4, 1.1, 0.9], [0, 0.2, 0.3, -2.2, 1.1, 0.9, 12.6]])
    Torch(kernels).check(pooling(1), [uniform(1, 1, 11, 2, 18).float(), boxes])


def test_the_loops_go_through_a_large_volume_by_slices(monkeypatch):
    monkeypatch.setattr("tricaffe.ops.roi_align_3d.cpu.MOST_STAGED", 2 * 8 * 6 * 11)
    Torch("cpu").check(pooling((3, 2, 2), 0.5), [uniform(2, 19, 5, 6, 11), CUBOIDS])


def test_no_result_depends_on_the_number_of_threads(monkeypatch):
    monkeypatch.setattr("tricaffe.ops.boxes.cpu.threads.TAPS_PER_THREAD", 1)
    inputs, results = [uniform(2, 19, 5, 6, 11).float(), CUBOIDS.repeat(9, 1)], []
    for threads in (1, 2, 5):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(differentiate(tc, pooling(3, 0.5), inputs, 1))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.also("torch-portable")
def test_a_huge_box_costs_no_more_than_the_volume(device):
    """Its samples lie on whole positions, and those from −1 to a side's size count."""
    x, far = torch.ones(1, 1, 1, 1, 2, device=device, dtype=torch.float64), 2.0**30
    boxes = torch.tensor([[0, -far - 0.5, 0, -far - 0.5, far - 0.5, 1, far - 0.5]], device=device, dtype=torch.float64)
    out, grad = differentiate(tc, pooling(1), [x, boxes], 1, torch.ones(1, 1, 1, 1, 1))
    assert [y.sum().item() * (2 * far) ** 2 for y in (out, grad)] == pytest.approx([3 * 4] * 2)


def test_backward_finds_a_huge_boxs_rounded_samples(kernels, small_blocks):
    x, boxes = torch.ones(1, 1, 1, 1, 24, device=kernels), torch.tensor([[0, -1e8, 0, 0, 1e8, 1, 1]], device=kernels)
    out, grad = differentiate(tc, pooling(1), [x, boxes], 1, torch.ones(1, 1, 1, 1, 1))
    assert grad.sum().item() == pytest.approx(out.item(), rel=1e-5, abs=0) and out > 0


def test_a_long_sum_of_bins_keeps_its_digits(kernels, small_blocks, monkeypatch):
    """After the first bin, a running sum in float32 would be too coarse for any of the others."""
    monkeypatch.setattr("tricaffe.ops.roi_align_3d.plan.MANY_BINS", 0)
    grad = torch.full((1, 1, 4, 16, 16), 1 / 32)
    grad[0, 0, 0, 0, 0] = 2**24
    inputs = [torch.ones(1, 1, 1, 1, 1, device=kernels), torch.zeros(1, 7, device=kernels)]
    with tuning.overridden({"roi3d_gather": {"bins": 512, "warps": 16}}):
        _, back = differentiate(tc, pooling((4, 16, 16), 1.0, 1, True), inputs, 1, grad)
    assert back.item() - 2**24 >= 22  # of 32: those up to the first banking are lost


@pytest.mark.also("torch-portable")
def test_a_box_that_overflows_is_bad(device, unchecked):
    boxes = torch.tensor([[0, 0, 0, -3e38, 1, 1, 3e38], [0, 0, 0, 0, 1, 1, -math.inf], [0, 0, 0, 0, 1, 1, 1]])
    x = torch.ones(1, 1, 2, 2, 2, device=device)
    out, grad = differentiate(tc, pooling(1), [x, boxes.to(device)], 1, torch.ones(3, 1, 1, 1, 1))
    assert out.isnan().flatten().tolist() == [True, True, False] and grad.sum() == 1


def test_a_mean_of_very_many_samples_keeps_its_digits(device, request):
    ratio = 5 if "kernels" in request.node.name else 40  # the interpreter is slow
    x, boxes = torch.full((1, 1, 2, 2, 2), 0.7, device=device), torch.tensor([[0.0, 0, 0, 0, 1, 1, 1]], device=device)
    assert tc.roi_align_3d(x, boxes, 1, 1.0, ratio).item() == pytest.approx(0.7, rel=1e-6)


@pytest.mark.also("torch-portable")
@pytest.mark.parametrize("ratio", [0, 1])
def test_a_non_finite_value_is_kept_and_contained(device, ratio):
    x = torch.ones(2, 2, 2, 2, 20, device=device)
    x[0, 1, 0, 0, 1] = math.inf
    boxes = torch.tensor([[0.0, 0, 0, 0, 2, 1, 1], [0, 17, 0, 0, 19, 1, 1], [1, 0, 0, 0, 2, 1, 1]], device=device)
    out = tc.roi_align_3d(x, boxes, 1, 1.0, ratio)
    assert out.isfinite().flatten().tolist() == [True, False, True, True, True, True]


def test_a_non_finite_gradient_is_kept_and_contained(device):
    grad, boxes = torch.tensor([math.inf, 1, 1, 1]).view(2, 2, 1, 1, 1), torch.tensor([[0.0] * 7, [1.0] + [0] * 6])
    _, back = differentiate(tc, pooling(1), [torch.ones(2, 2, 2, 2, 2, device=device), boxes.to(device)], 1, grad)
    assert back.isfinite().flatten(2).all(2).tolist() == [[False, True], [True, True]]


@layouts
def test_memory_formats(device, layout):
    x, boxes = BY_NAME["volume"].inputs(torch.float32, device)
    out = tc.roi_align_3d(x, boxes, 2, 0.5, 1, memory_format=layout)
    assert out.is_contiguous(memory_format=layout)
    _, grad = differentiate(tc, pooling(2, 0.5, 1), [x.contiguous(memory_format=layout), boxes], 1)
    assert grad.is_contiguous(memory_format=layout)


def test_only_the_boxes_are_saved_for_backward():
    saved, (x, boxes) = [], BY_NAME["volume"].inputs()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        tc.roi_align_3d(x.requires_grad_(), boxes, 2)
    assert saved == [boxes.shape]


@pytest.mark.parametrize("ratio", [0, 3])
def test_the_formula_goes_in_chunks(small_blocks, ratio):
    x, boxes = uniform(2, 1, 3, 4, 5), CUBOIDS.repeat(3, 1)
    with Largest() as largest:
        (out,) = formula.roi_align_3d(InOp(True), Options((2,) * 3, (0.5,) * 3, ratio, False), boxes, x)
    assert largest.elements <= out.numel()
    assert_close(out, expected(pooling(2, 0.5, ratio), [x, boxes], 0)[0])


def test_jax_takes_channels_last_by_default():
    import tricaffe.jax as tj

    x, boxes = BY_NAME["volume"].inputs(torch.float32)
    with jax_on("cpu", x64=False):
        out = to_torch(tj.roi_align_3d(to_jax(x.movedim(1, 4)), to_jax(boxes), (3, 2, 1), 0.5))
    assert_close(out.movedim(4, 1), expected(pooling((3, 2, 1), 0.5), [x, boxes], 0)[0])
