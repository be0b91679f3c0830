"""What only a GPU can show."""

import pytest
import torch
import torchvision

import tricaffe.torch as tc
from bench import cases as bench_cases
from bench import formulas
from bench.runner import deterministic
from tests.support.cases import BY_NAME, CASES
from tests.support.frontends import assert_close, differentiate, expected

pytestmark = pytest.mark.gpu
every_case = pytest.mark.parametrize("case", CASES, ids=str)


@pytest.fixture(autouse=True)
def _leave_room_for_other_workers():
    yield
    torch.cuda.empty_cache()


def _step(case, inputs):
    return differentiate(
        tc, case.call, inputs, case.leaves, torch.ones((), device=inputs[0].device).expand(case.call(tc, *inputs).shape)
    )


def _check(case, inputs, results):
    for actual, wanted in zip(
        results, expected(case.call, inputs, case.leaves, torch.ones(results[0].shape)), strict=True
    ):
        assert_close(actual, wanted)


@every_case
def test_no_host_wait_then_graph_replay_on_a_second_stream(case):
    inputs, stream, graph = case.inputs(torch.float32, "cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda.set_sync_debug_mode("error")
        try:
            _step(case, inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph, stream=stream):
        results = _step(case, inputs)
    inputs[0].copy_(inputs[0].flip(1))
    graph.replay()
    _check(case, inputs, results)


@every_case
def test_a_second_device(case):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    inputs = case.inputs(torch.float32, "cuda:1")
    _check(case, inputs, _step(case, inputs))


def test_new_sizes_and_margins_compile_no_new_kernel(monkeypatch):
    import triton

    def step(n):
        maps = [
            torch.randn(2 + n, 32, 16 * n + n % 3 >> i, 24 * n >> i, device="cuda").requires_grad_() for i in (0, 1)
        ]
        rois = bench_cases.clustered_boxes(8 * n + 1, (64, 64), (8, 40)).cuda()
        with deterministic(True):
            tc.multiscale_roi_align(maps, rois, 7, [0.5, 0.25]).sum().backward()
        weight, labels = torch.randn(100, 32, device="cuda").requires_grad_(), torch.zeros(8 * n, device="cuda").long()
        embeddings = torch.randn(8 * n, 32, device="cuda")
        tc.margin_cross_entropy(embeddings, weight, labels, n / 10).backward()
        tc.angular_margin(embeddings, labels, n / 10)

    step(1)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **what: compiled.append(what["repr"]))
    for n in range(2, 7):
        step(n)
    assert not compiled
    tc.power(torch.ones(3, device="cuda").half(), -3.5)
    assert compiled


@pytest.mark.parametrize("name", ["roi_align", "caffe_max", "rotated", "roi_box_grad"])
def test_deterministic_mode_repeats_its_bits(name):
    case = BY_NAME[name]
    _, rois = case.inputs(torch.float32, "cuda")
    inputs = [torch.randn(2, 64, 10, 19, device="cuda"), rois.repeat(300, 1) + torch.rand(1500, 1, device="cuda") * 0.9]
    with deterministic(True):
        first, *others = (differentiate(tc, case.call, inputs, case.leaves) for _ in range(4))
    assert all(all(map(torch.equal, first, other)) for other in others)
    for actual, wanted in zip(first[:2], differentiate(tc, case.call, [x.cpu() for x in inputs], 1), strict=True):
        assert (actual.cpu() - wanted).norm() < (1e-2 if "max" in name else 1e-5) * wanted.norm()  # near-ties may flip


@pytest.mark.parametrize(
    ("rows", "depth"),
    [pytest.param(*size, marks=pytest.mark.xdist_group(str(size))) for size in [(128, 512), (300, 192), (1024, 512)]],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 6e-3), (torch.float16, 1e-3), (torch.float32, 1e-5)])
def test_the_loss_has_no_race(rows, depth, dtype, tolerance):
    """Long pipelines at real sizes: a race shows as moving bits, or as an error above that of rounding."""
    inputs = [(0.05 * torch.randn(n, depth, device="cuda")).to(dtype) for n in (rows, 150_001)]
    inputs.append(torch.randint(50, (rows,), device="cuda"))
    first, *others = (
        differentiate(tc, lambda api, *x: api.margin_cross_entropy(*x), inputs, 2, torch.tensor(1024.0))
        for _ in range(8)
    )
    assert all(all(map(torch.equal, first, other)) for other in others)
    wide = [inputs[0].double(), inputs[1].double(), inputs[2]]
    wanted = differentiate(None, lambda _, *x: formulas.margin_cross_entropy_by_rows(*x), wide, 2, torch.tensor(1024.0))
    for actual, exact in zip(first, wanted, strict=True):
        assert (actual.double() - exact).norm() < tolerance * exact.norm()


@pytest.mark.parametrize("rows", [128, 1024])
@pytest.mark.parametrize("weight_type", [torch.bfloat16, torch.float32], ids=str)
def test_sub_centres_have_no_race(rows, weight_type):
    """Each class has one centre that faces the embeddings, so that rounding picks no other winner."""
    classes = 50_001
    side = torch.where(torch.arange(3) == torch.randint(3, (classes, 1)), 1.0, -1.0).reshape(-1, 1).cuda()
    embeddings, weight = (torch.randn(n, 512, device="cuda") + 0.7 for n in (rows, 3 * classes))
    inputs = [embeddings.bfloat16(), (weight * side).to(weight_type), torch.randint(classes, (rows,), device="cuda")]
    first, *others = (
        differentiate(tc, lambda api, *x: api.margin_cross_entropy(*x, sub_centers=3), inputs, 2) for _ in range(8)
    )
    assert all(all(map(torch.equal, first, other)) for other in others)
    wide = [inputs[0].double(), inputs[1].double(), inputs[2]]
    wanted = differentiate(None, lambda _, *x: formulas.margin_cross_entropy_by_rows(*x, 3), wide, 2)
    for actual, exact in zip(first, wanted, strict=True):
        assert (actual.double() - exact).norm() < 6e-3 * exact.norm()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["multiscale", "loss"])
def test_compiled_with_cuda_graphs(name):
    case = BY_NAME[name]
    compiled = torch.compile(lambda *x: case.call(tc, *x), mode="reduce-overhead", fullgraph=True)
    inputs = case.inputs(torch.float32, "cuda")
    for _ in range(4):  # a warm-up, the capture, then replays
        inputs[0] = inputs[0].roll(1, 1)
        torch.compiler.cudagraph_mark_step_begin()
        results = differentiate(None, lambda _, *x: compiled(*x), inputs, case.leaves)
        for actual, wanted in zip(results, expected(case.call, inputs, case.leaves), strict=True):
            assert_close(actual, wanted)


@pytest.mark.slow
@pytest.mark.parametrize("op", ["angular_margin", "margin_cross_entropy"])
def test_cuda_graphs_follow_a_margin_on_the_host(op):
    x, labels, margin = torch.rand(8, 8, device="cuda"), torch.arange(8, device="cuda"), torch.tensor(0.0)
    inputs = [x] * (1 + ("entropy" in op)) + [labels]
    compiled = torch.compile(getattr(tc, op), mode="reduce-overhead", fullgraph=True)
    for step in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        assert_close(compiled(*inputs, margin.fill_(step / 8)), getattr(tc, op)(*inputs, step / 8))


def test_a_nan_margin_reaches_every_centre():
    inputs = [torch.randn(2, 16), torch.randn(9, 16), torch.tensor([float("nan"), 0.5]), torch.tensor([0, 1])]
    results = differentiate(
        tc, lambda api, e, w, m, y: api.margin_cross_entropy(e, w, y, m), [x.cuda() for x in inputs], 2
    )
    assert results[2].isnan().all()


def test_a_base_that_cancels_is_zero():
    assert tc.power(torch.tensor([10.0], device="cuda"), 0.5, -0.1, 1.0).item() == 0


def test_subnormal_bases():
    x = torch.tensor([1e-40, 3e-39])
    for power in (0.5, -0.5, 1, 0.37):
        torch.testing.assert_close(tc.power(x.cuda(), power).cpu(), (x.double() ** power).float(), rtol=2e-6, atol=0)


@pytest.mark.xdist_group("large")
class TestPast2To31Elements:
    @pytest.fixture(autouse=True)
    def _room(self):
        if torch.cuda.get_device_properties("cuda").total_memory < 38 * 2**30:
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
        x = torch.empty(shape, dtype=torch.bfloat16, device="cuda").uniform_(-0.9, 0.9).requires_grad_()
        labels = torch.randint(shape[1], shape[:1], device="cuda")
        out = call(tc, x, labels)
        assert out.numel() > 2**31
        (grad,) = torch.autograd.grad(out, x, out.detach())
        wanted = expected(call, [x[-2:].detach(), labels[-2:]], 1, out[-2:].detach())
        assert_close(out[-2:].detach(), wanted[0])
        assert_close(grad[-2:], wanted[1])

    @pytest.mark.parametrize("repeatable", [False, True])
    def test_boxes(self, repeatable):
        x = torch.randn(2, 256, 50, 84, device="cuda").bfloat16().requires_grad_()
        rois = bench_cases.clustered_boxes(171_197, (200, 336), (16, 64), objects=500).cuda()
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
        x = torch.empty(33, 64, 1024, 1024, device="cuda", dtype=torch.bfloat16).normal_().requires_grad_()
        rois = torch.tensor([[32, 990.3, 1001.2, 1020.1, 1022.7]], device="cuda")
        out = tc.roi_align(x, rois, 7, 1.0, 2)
        (back,) = torch.autograd.grad(out, x, out.detach())
        inputs = [x[32:].detach().float(), rois * torch.tensor([0, 1, 1, 1, 1], device="cuda")]
        wanted = differentiate(torchvision.ops, lambda api, *x: api.roi_align(*x, 7, 1.0, 2), inputs, 1, out.detach())
        assert_close(out.detach(), wanted[0])
        assert_close(back[32:, :, 900:], wanted[1][:, :, 900:])
        assert not back[:32].any()

    def test_one_box(self):
        x, rois = torch.randn(1, 144, 8, 8, device="cuda").half(), torch.tensor([[0.0, 1, 1, 7, 7]], device="cuda")
        out = tc.roi_align(x, rois, 4096, 1.0, 2, memory_format=torch.channels_last)
        assert_close(out[:, -1:, -64:], torchvision.ops.roi_align(x[:, -1:].float(), rois, 4096, 1.0, 2)[:, :, -64:])

    def test_logits_within_256_mb(self):
        rows, classes = 1024, 2_200_000
        inputs = [torch.randn(n, 512, device="cuda").bfloat16() for n in (rows, classes)]
        inputs.append(torch.randint(classes - 5000, classes, (rows,), device="cuda"))
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        ours = differentiate(tc, lambda api, *x: api.margin_cross_entropy(*x), inputs, 2)
        assert torch.cuda.max_memory_allocated() - before - inputs[0].nbytes - inputs[1].nbytes < 256e6
        wide = [inputs[0].float(), inputs[1].float(), inputs[2]]
        wanted = differentiate(None, lambda _, *x: formulas.margin_cross_entropy_by_rows(*x), wide, 2)
        for actual, exact in zip(ours, wanted, strict=True):
            assert (actual.float() - exact).norm() < 1e-2 * exact.norm()
