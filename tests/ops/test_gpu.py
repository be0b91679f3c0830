"""What only a GPU can show. `make gpu-rehearsal` runs these on a CPU, at the tiny sizes, to keep their code working."""

import pytest
import torch
import torchvision

import tricaffe.torch as tc
from bench import cases as bench_cases
from bench import formulas, gpu
from bench.gpu import DEVICE, REHEARSAL, cuda, sized
from bench.runner import deterministic
from tests.support.cases import BY_NAME, CASES, OTHER_CASES
from tests.support.frontends import assert_close, differentiate, expected
from tests.support.switches import roi_forward

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("kernels"), pytest.mark.gpu_check]
every_case = pytest.mark.parametrize("case", CASES + OTHER_CASES, ids=str)


@pytest.fixture(autouse=True)
def _leave_room_for_other_workers():
    yield
    cuda.empty_cache()


def _ones(out):
    return torch.ones(out.shape, device=out.device)


def _step(case, inputs):
    return differentiate(tc, case.call, inputs, case.leaves, _ones)


def _check(case, inputs, results):
    for actual, wanted in zip(results, expected(case.call, inputs, case.leaves, _ones), strict=True):
        assert_close(actual, wanted)


def _repeated(call, inputs, leaves, grad=None):
    """The results, which must have the same bits on every run."""
    first, *others = (differentiate(tc, call, inputs, leaves, grad) for _ in range(sized(8, 2)))
    assert all(all(map(torch.equal, first, other)) for other in others)
    return first


@pytest.mark.early
@pytest.mark.parametrize("lazy", [False, True])
def test_an_optimisers_step_does_not_wait_and_replays(lazy):
    def fresh():
        x = torch.ones(40, 64, dtype=torch.bfloat16, device=DEVICE)
        x.grad = (torch.ones_like(x) * (torch.arange(40, device=DEVICE)[:, None] % 3 == 0)).to_sparse(1)
        optimizer = tc.optim.AdamW([x], torch.tensor(1e-3, device=DEVICE), capturable=not REHEARSAL, lazy=lazy)
        optimizer.step()
        return x, optimizer

    (x, optimizer), (wanted, eager), graph = fresh(), fresh(), cuda.CUDAGraph()
    with cuda.graph(graph):  # which refuses a wait
        optimizer.step()
    for _ in range(sized(3, 1)):
        graph.replay()
        eager.step()
    assert torch.equal(x, wanted) and (x != 1).any()


@every_case
@pytest.mark.early
def test_no_host_wait_then_graph_replay_on_a_second_stream(case):
    inputs, stream, graph = case.inputs(torch.float32, DEVICE), cuda.Stream(), cuda.CUDAGraph()
    stream.wait_stream(cuda.current_stream())
    with cuda.stream(stream):
        cuda.set_sync_debug_mode("error")
        try:
            _step(case, inputs)
        finally:
            cuda.set_sync_debug_mode("default")
    with cuda.graph(graph, stream=stream):
        results = _step(case, inputs)
    if not REHEARSAL:  # whose replay computes nothing
        inputs[0].copy_(inputs[0].flip(0))
    graph.replay()
    _check(case, inputs, results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.where("early", dtype=["torch.bfloat16"])
def test_a_replayed_graph_orders_its_new_boxes(dtype):
    count, channels = sized((1500, 64), (3, 2))
    maps = [torch.randn(2, channels, 64 >> i, 96 >> i, device=DEVICE).to(dtype) for i in (0, 1)]
    boxes, graph = bench_cases.clustered_boxes(count, (256, 384), (8, 250)).to(DEVICE), cuda.CUDAGraph()

    def call(api, *x):
        return api.multiscale_roi_align(x[:2], x[2], 7, [0.25, 0.125], canonical_scale=64, canonical_level=3)

    with roi_forward("ordered"):
        (first,) = _repeated(call, [*maps, boxes], 0)
        with cuda.graph(graph):
            out = call(tc, *maps, boxes)
    shuffle = torch.arange(count) if REHEARSAL else torch.randperm(count)
    boxes.copy_(boxes[shuffle])
    graph.replay()
    assert torch.equal(out, first[shuffle])
    with roi_forward("rows"):
        assert_close(out, call(tc, *(x.float() for x in maps), boxes))


@every_case
def test_a_second_device(case):
    if sized(cuda.device_count(), 2) < 2:
        pytest.skip("needs two GPUs")
    inputs = case.inputs(torch.float32, f"{DEVICE}:1")
    _check(case, inputs, _step(case, inputs))


@pytest.mark.early
def test_new_sizes_and_margins_compile_no_new_kernel(monkeypatch):
    import triton

    def step(n):
        rows, side = sized(8, 1) * n, sized(8, 2) * n
        shapes = [(2 + sized(n, 0), 32, 2 * side + n % 3 >> i, 3 * side >> i) for i in (0, 1)]
        maps = [torch.randn(shape, device=DEVICE).requires_grad_() for shape in shapes]
        rois = bench_cases.clustered_boxes(rows + 1, (64, 64), (8, 40)).to(DEVICE)
        with deterministic(True):
            tc.multiscale_roi_align(maps, rois, 7, [0.5, 0.25]).sum().backward()
        tc.roi_align_3d(maps[0].unflatten(1, (16, 2)), rois[:, [0, 1, 2, 0, 3, 4, 0]], 2).sum().backward()
        weight, labels = torch.randn(100, 32, device=DEVICE).requires_grad_(), torch.zeros(rows, device=DEVICE).long()
        embeddings = torch.randn(rows, 32, device=DEVICE)
        tc.margin_cross_entropy(embeddings, weight, labels, n / 10).backward()
        tc.angular_margin(embeddings, labels, n / 10)
        tc.paste_masks(torch.rand(len(rois), n, 3, device=DEVICE), rois[:, 1:], (5 * n, 16 * n), threshold=n / 10)

    step(1)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **what: compiled.append(what["repr"]))
    for n in range(2, sized(7, 3)):
        step(n)
    assert not compiled
    tc.power(torch.ones(3, device=DEVICE).half(), -3.5)
    assert compiled or REHEARSAL


@pytest.mark.parametrize("name", ["roi_align", "caffe_max", "rotated", "roi_box_grad", "volume"])
@pytest.mark.early
def test_deterministic_mode_repeats_its_bits(name):
    case = BY_NAME[name]
    x, rois = case.inputs(torch.float32, DEVICE)
    rois = sized(rois.repeat(300, 1), rois[:1])
    inputs = [torch.randn(2, sized(64, 2), *x.shape[2:], device=DEVICE), rois + torch.rand_like(rois[:, :1]) * 0.9]
    with deterministic(True):
        first = _repeated(case.call, inputs, case.leaves)
    for actual, wanted in zip(first[:2], differentiate(tc, case.call, [x.cpu() for x in inputs], 1), strict=True):
        assert (actual.cpu() - wanted).norm() < (1e-2 if "max" in name else 1e-5) * wanted.norm()  # near-ties may flip


@pytest.mark.parametrize(("rows", "depth"), [(128, 512), (300, 192), (1024, 512)])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.bfloat16, 6e-3), (torch.float16, 1e-3), (torch.float32, 1e-5)], ids=str
)
@pytest.mark.where("early", dtype=["torch.bfloat16"], depth=["512"])
def test_the_loss_has_no_race(rows, depth, dtype, tolerance):
    """Long pipelines at real sizes: a race shows as moving bits, or as an error above that of rounding."""
    rows, classes, depth = sized((rows, 150_001, depth), (2, 60, 64))
    inputs = [(0.05 * torch.randn(n, depth, device=DEVICE)).to(dtype) for n in (rows, classes)]
    inputs.append(torch.randint(50, (rows,), device=DEVICE))
    first = _repeated(lambda api, *x: api.margin_cross_entropy(*x), inputs, 2, torch.tensor(1024.0))
    wide = [inputs[0].double(), inputs[1].double(), inputs[2]]
    wanted = differentiate(None, lambda _, *x: formulas.margin_cross_entropy_by_rows(*x), wide, 2, torch.tensor(1024.0))
    for actual, exact in zip(first, wanted, strict=True):
        assert (actual.double() - exact).norm() < tolerance * exact.norm()


@pytest.mark.parametrize("picks", [0, 3])
@pytest.mark.early
def test_rounding_a_float32_weight_has_no_race(picks):
    """The rule's margin is so small that another choice among near ties changes little."""
    rows, classes, depth = sized((128, 150_001, 512), (2, 60, 64))
    inputs = [torch.randn(rows, depth, device=DEVICE).bfloat16(), torch.randn(classes, depth, device=DEVICE)]
    inputs.append(torch.randint(50, (rows,), device=DEVICE))
    first = _repeated(lambda api, *x: api.margin_cross_entropy(*x, inter_top_k=picks, inter_margin=1e-6), inputs, 2)
    wide = [inputs[0].double(), inputs[1].double(), inputs[2]]
    wanted = differentiate(None, lambda _, *x: formulas.margin_cross_entropy_by_rows(*x), wide, 2)
    for actual, exact in zip(first, wanted, strict=True):
        assert (actual.double() - exact).norm() < sized(1e-2, 5e-2) * exact.norm()


@pytest.mark.parametrize("rows", [128, 1024])
@pytest.mark.parametrize("weight_type", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.early
def test_sub_centres_have_no_race(rows, weight_type):
    """Each class has one centre that faces the embeddings, so that rounding picks no other winner."""
    rows, classes, depth = sized((rows, 50_001, 512), (2, 20, 64))
    side = torch.where(torch.arange(3) == torch.randint(3, (classes, 1)), 1.0, -1.0).reshape(-1, 1).to(DEVICE)
    embeddings, weight = (torch.randn(n, depth, device=DEVICE) + 0.7 for n in (rows, 3 * classes))
    inputs = [embeddings.bfloat16(), (weight * side).to(weight_type), torch.randint(classes, (rows,), device=DEVICE)]
    first = _repeated(lambda api, *x: api.margin_cross_entropy(*x, sub_centers=3), inputs, 2)
    wide = [inputs[0].double(), inputs[1].double(), inputs[2]]
    wanted = differentiate(None, lambda _, *x: formulas.margin_cross_entropy_by_rows(*x, 3), wide, 2)
    for actual, exact in zip(first, wanted, strict=True):
        assert (actual.double() - exact).norm() < 6e-3 * exact.norm()


@pytest.mark.parametrize("rows", [128, 1024])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.where("early", dtype=["torch.bfloat16"])
def test_the_search_has_no_race(rows, dtype):
    """Near ties may go either way, so each cosine is checked against its rank's, and against its own class's."""
    rows, classes, depth = sized((rows, 150_001, 512), (2, 70, 32))
    inputs = [torch.randn(n, depth, device=DEVICE).to(dtype) for n in (rows, classes)]
    cosines, found = _repeated(lambda api, *x: api.cosine_top_k(*x, 10), inputs, 0)
    exact = torch.nn.functional.linear(*(torch.nn.functional.normalize(x.double()) for x in inputs))
    assert_close(cosines, exact.topk(10).values)
    assert_close(cosines, exact.gather(1, found))
    assert found.sort().values.diff().all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["multiscale", "loss"])
@pytest.mark.early
def test_compiled_with_cuda_graphs(name):
    case = BY_NAME[name]
    compiled = gpu.compiled(lambda *x: case.call(tc, *x), mode="reduce-overhead", fullgraph=True)
    inputs = case.inputs(torch.float32, DEVICE)
    for _ in range(sized(4, 1)):  # a warm-up, the capture, then replays
        inputs[0] = inputs[0].roll(1, 1)
        torch.compiler.cudagraph_mark_step_begin()
        results = differentiate(None, lambda _, *x: compiled(*x), inputs, case.leaves)
        for actual, wanted in zip(results, expected(case.call, inputs, case.leaves), strict=True):
            assert_close(actual, wanted)


@pytest.mark.slow
@pytest.mark.parametrize("op", ["angular_margin", "margin_cross_entropy"])
@pytest.mark.early
def test_cuda_graphs_follow_a_margin_on_the_host(op):
    x, labels, margin = torch.rand(8, 8, device=DEVICE), torch.arange(8, device=DEVICE), torch.tensor(0.0)
    inputs = [x] * (1 + ("entropy" in op)) + [labels]
    compiled = gpu.compiled(getattr(tc, op), mode="reduce-overhead", fullgraph=True)
    for step in range(sized(5, 2)):
        torch.compiler.cudagraph_mark_step_begin()
        assert_close(compiled(*inputs, margin.fill_(step / 8)), getattr(tc, op)(*inputs, step / 8))


@pytest.mark.slow
@pytest.mark.early
def test_a_margin_schedule_records_no_new_cuda_graph(monkeypatch):
    head = tc.nn.ArcFaceLoss(9, 16, scale=4.0, device=DEVICE)
    inputs = torch.randn(2, 16, device=DEVICE), torch.tensor([3, 8], device=DEVICE)
    compiled, captures = gpu.compiled(head, mode="reduce-overhead", fullgraph=True), []
    begin = torch.cuda.CUDAGraph.capture_begin
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", lambda *x, **y: captures.append(step) or begin(*x, **y))
    for step in range(sized(6, 2)):
        head.margin = step / 8
        torch.compiler.cudagraph_mark_step_begin()
        loss = compiled(*inputs)
        head.margin = 1.0
        wanted = tc.margin_cross_entropy(inputs[0], head.weight, inputs[1], step / 8, scale=4.0)
        assert_close(*(torch.autograd.grad(x, head.weight)[0] for x in (loss, wanted)))
    assert REHEARSAL or max(captures) < 3  # the first steps warm up and record


@pytest.mark.early
def test_a_nan_margin_reaches_every_centre():
    inputs = [torch.randn(2, 16), torch.randn(9, 16), torch.tensor([float("nan"), 0.5]), torch.tensor([0, 1])]
    results = differentiate(
        tc, lambda api, e, w, m, y: api.margin_cross_entropy(e, w, y, m), [x.to(DEVICE) for x in inputs], 2
    )
    assert results[2].isnan().all()


@pytest.mark.early
def test_a_base_that_cancels_is_zero():
    assert tc.power(torch.tensor([10.0], device=DEVICE), 0.5, -0.1, 1.0).item() == 0


@pytest.mark.early
def test_subnormal_bases():
    x = torch.tensor([1e-40, 3e-39])
    for power in (0.5, -0.5, 1, 0.37):
        torch.testing.assert_close(
            tc.power(x.to(DEVICE), power).cpu(), (x.double() ** power).float(), rtol=2e-6, atol=0
        )


@pytest.mark.xdist_group("large")
@pytest.mark.early
class TestPast2To31Elements:
    @pytest.fixture(autouse=True)
    def _room(self):
        if cuda.get_device_properties(DEVICE).total_memory < 38 * 2**30:
            pytest.skip("needs a GPU with 40 GB")

    @pytest.mark.parametrize(
        ("shape", "call"),
        [
            ((2**15 + 1, 2**16), lambda api, x, _: api.power(x, 2, 0.5, 1)),
            ((2**14 + 1, 2**16), lambda api, x, _: api.tile(x, 2)),
            ((2**15 + 1, 2**12), lambda api, x, _: api.bucket_one_hot(x)),
            ((2**15 + 1, 2**16 + 3), lambda api, x, labels: api.angular_margin(x, labels, scale=2.0)),
        ],
        ids=["power", "tile", "one_hot", "margin"],
    )
    def test_streaming(self, shape, call):
        shape = sized(shape, (3, 70))
        x = torch.empty(shape, dtype=torch.bfloat16, device=DEVICE).uniform_(-0.9, 0.9).requires_grad_()
        labels = torch.randint(shape[1], shape[:1], device=DEVICE)
        out = call(tc, x, labels)
        assert out.numel() > sized(2**31, 0)
        (grad,) = torch.autograd.grad(out, x, out.detach())
        wanted = expected(call, [x[-2:].detach(), labels[-2:]], 1, out[-2:].detach())
        assert_close(out[-2:].detach(), wanted[0])
        assert_close(grad[-2:], wanted[1])

    @pytest.mark.parametrize("repeatable", [False, True])
    def test_boxes(self, repeatable):
        x = torch.randn(sized((2, 256, 50, 84), (2, 2, 8, 16)), device=DEVICE).bfloat16().requires_grad_()
        rois = bench_cases.clustered_boxes(
            sized(171_197, 2), (4 * x.shape[2], 4 * x.shape[3]), (16, 64), objects=500
        ).to(DEVICE)
        out = tc.roi_align(x, rois, 7, 0.25, 2)
        grad = torch.zeros_like(out)
        grad[-50:].normal_()
        with deterministic(repeatable):
            (back,) = torch.autograd.grad(out, x, grad)
        inputs = [x.detach().float(), rois[-50:]]
        wanted = differentiate(torchvision.ops, lambda api, *x: api.roi_align(*x, 7, 0.25, 2), inputs, 1, grad[-50:])
        assert_close(out[-50:].detach(), wanted[0])
        assert_close(back, wanted[1])

    def test_maps(self, backward_kernel):
        images, channels, side = sized((33, 64, 1024), (2, 2, 16))
        x = torch.empty(images, channels, side, side, device=DEVICE, dtype=torch.bfloat16).normal_().requires_grad_()
        rois = torch.tensor([[images - 1, side - 13.7, side - 12.8, side - 3.9, side - 1.3]], device=DEVICE)
        out = tc.roi_align(x, rois, 7, 1.0, 2)
        (back,) = torch.autograd.grad(out, x, out.detach())
        inputs = [x[-1:].detach().float(), rois * torch.tensor([0, 1, 1, 1, 1], device=DEVICE)]
        wanted = differentiate(torchvision.ops, lambda api, *x: api.roi_align(*x, 7, 1.0, 2), inputs, 1, out.detach())
        assert_close(out.detach(), wanted[0])
        assert_close(back[-1:, :, -124:], wanted[1][:, :, -124:])
        assert not back[:-1].any()

    def test_a_volume(self):
        channels, side = sized((17, 512), (2, 16))
        x = torch.empty(1, channels, side, side, side, device=DEVICE, dtype=torch.bfloat16).normal_().requires_grad_()
        inside = torch.tensor([[0, 2.25, 3.5, 1.75, 14.5, 15.25, 12.5]])
        out = tc.roi_align_3d(x, (inside + torch.tensor([0, *[side - 16] * 6])).to(DEVICE), 3, 1.0, 1)
        (back,) = torch.autograd.grad(out, x, out.detach())
        corner = ..., *[slice(-16, None)] * 3
        wanted = expected(
            lambda api, *x: api.roi_align_3d(*x, 3, 1.0, 1), [x[corner].detach(), inside], 1, out.detach()
        )
        assert_close(out.detach(), wanted[0])
        assert_close(back[corner], wanted[1])
        assert not back[:, :, :-16].any()

    def test_one_box(self):
        channels, bins = sized((144, 4096), (2, 4))
        x, rois = torch.randn(1, channels, 8, 8, device=DEVICE).half(), torch.tensor([[0.0, 1, 1, 7, 7]], device=DEVICE)
        out = tc.roi_align(x, rois, bins, 1.0, 2, memory_format=torch.channels_last)
        assert_close(out[:, -1:, -64:], torchvision.ops.roi_align(x[:, -1:].float(), rois, bins, 1.0, 2)[:, :, -64:])

    def test_logits_within_256_mb(self):
        rows, classes, depth = sized((1024, 2_200_000, 512), (2, 60, 64))
        inputs = [torch.randn(n, depth, device=DEVICE).bfloat16() for n in (rows, classes)]
        inputs.append(torch.randint(classes - sized(5000, 9), classes, (rows,), device=DEVICE))
        cuda.reset_peak_memory_stats()
        before = cuda.memory_allocated()
        ours = differentiate(tc, lambda api, *x: api.margin_cross_entropy(*x), inputs, 2)
        assert cuda.max_memory_allocated() - before - inputs[0].nbytes - inputs[1].nbytes < 256e6
        wide = [inputs[0].float(), inputs[1].float(), inputs[2]]
        wanted = differentiate(None, lambda _, *x: formulas.margin_cross_entropy_by_rows(*x), wide, 2)
        for actual, exact in zip(ours, wanted, strict=True):
            assert (actual.float() - exact).norm() < 1e-2 * exact.norm()


@pytest.mark.xdist_group("large")
def test_pasting_more_than_2_to_the_31_pixels():
    side = sized(2**15, 8)
    boxes = torch.tensor([[0, 0, 2, 2]] * 2 + [[side - 2, side - 2, side, side]], device=DEVICE)
    out = tc.paste_masks(torch.ones(3, 2, 2, device=DEVICE), boxes, (side, side), threshold=0.5)
    assert out[:2, :2, :2].all() and out[2, -2:, -2:].all()
    out[:2, :2, :2] = out[2, -2:, -2:] = False
    assert not out.any()
