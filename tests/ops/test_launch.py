"""The way from a PyTorch call to a launch: through the dispatcher and the cache of plans."""

from pathlib import Path

import numpy as np
import pytest
import torch

import tricaffe.torch as tc
from bench.runner import deterministic
from tests.support.cases import BY_NAME, CASES
from tests.support.frontends import Recorder, Torch, differentiate
from tests.support.guards import watching
from tests.support.switches import HAS_GPU, roi_backward
from tricaffe._tune.calls import planned
from tricaffe.ops import primitive, tuning
from tricaffe.ops.launch import Machine
from tricaffe.torch import _executor

pytestmark = [pytest.mark.usefixtures("guarded"), pytest.mark.oldest, pytest.mark.gpu_check]


def _check_twice(device, case, inputs):
    Torch(device).check(case.call, inputs, case.leaves)
    made = _executor._launchers.cache_info().misses
    Torch(device).check(
        case.call, [x.flip(-1) * 0.5 if i < case.data else x for i, x in enumerate(inputs)], case.leaves
    )
    assert _executor._launchers.cache_info().misses == made


@pytest.mark.parametrize("name", ["angular_margin", "loss"])
def test_a_cached_plan_runs_on_each_calls_own_tensors(kernels, name):
    _check_twice(kernels, BY_NAME[name], BY_NAME[name].inputs(torch.float32))


def test_scratch_is_zeroed_for_each_call(kernels):
    with tuning.overridden({"roi_backward": {"least_tiles": 2**62}}):
        _check_twice(kernels, BY_NAME["multiscale"], BY_NAME["multiscale"].inputs(torch.float16))


def test_deterministic_mode_fills_no_output_or_scratch_first(kernels):
    case = BY_NAME["roi_align"]
    x, rois = case.inputs(torch.float32, kernels)

    def fills(work):
        cpu = [torch.profiler.ProfilerActivity.CPU]
        with deterministic(True), torch.profiler.profile(activities=cpu, record_shapes=True) as profile:
            work()
        return sum(
            event.name == "aten::fill_" and event.cpu_parent.name.startswith("aten::empty")
            for event in profile.events()
            if event.cpu_parent and event.input_shapes[:1] != [[0]]
        )

    assert fills(lambda: differentiate(tc, case.call, [x, rois[:1]], 1, lambda out: out)) == 0
    assert fills(lambda: torch.empty(3)) == 1


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_rule_that_a_user_registers_applies_in_eager_mode(case):
    inputs = case.inputs(torch.float32)
    with Recorder() as recorder:
        case.call(tc, *inputs)
    ((op, _),) = recorder.calls
    library = torch.library.Library("tricaffe", "FRAGMENT")
    torch.library.register_autocast(op, "cpu", torch.bfloat16, lib=library)
    try:
        with torch.autocast("cpu", torch.float16):
            cast = case.call(tc, *inputs)
    finally:
        library._destroy()
    assert torch.equal(cast, case.call(tc, *[x.bfloat16() if x.dtype == torch.float32 else x for x in inputs]))


@pytest.mark.parametrize("op", ["angular_margin", "margin_cross_entropy"])
def test_a_compiled_graph_copies_host_margins_to_the_device(op):
    """A launch reads a host value once, and a CUDA graph would replay that value for good."""
    graphs, x = [], torch.ones(3, 3, device="meta")
    torch.compiler.reset()
    compiled = torch.compile(getattr(tc, op), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    compiled(*[x] * (1 + ("entropy" in op)), x[0].long(), torch.tensor(0.3), cos_margin=0.1, scale=torch.tensor(30))
    (call,) = (node for node in graphs[0].graph.nodes if "tricaffe" in str(node.target))
    assert [x.meta["example_value"].device.type for x in call.all_input_nodes].count("cpu") == 0


@pytest.mark.parametrize("entries", [{"powr": {}}, {"power/genral": {}}, {"tile/4": {}}, {"power": {"byte": 64}}])
def test_an_unknown_tuning_name_raises(entries):
    with pytest.raises(ValueError, match="the tuning table has no"), tuning.overridden(entries):
        pass


def test_a_plan_cannot_ask_for_an_unknown_variant():
    with pytest.raises(ValueError, match="roi_rows/loping"):
        tuning.settings(Machine(), "roi_rows", "loping")


@pytest.mark.parametrize(
    "name", ["power", "tile", "one_hot", "cosin_add_m", "roi_align", "multiscale", "volume", "loss"]
)
def test_a_launch_in_parts(kernels, small_blocks, monkeypatch, name, guarded):
    """Each op has more rows here than one program takes."""
    case = BY_NAME[name]
    copies = 4 if name == "loss" else 1 if case.rows != (0,) and name != "cosin_add_m" else 20
    inputs = [torch.cat([x] * copies) if i in case.rows else x for i, x in enumerate(case.inputs(torch.float32))]
    with roi_backward("tiles" if name == "multiscale" else "scatter"):
        whole = Torch(kernels).run(case.call, inputs, case.leaves)
    launches = len(guarded)
    monkeypatch.setattr(Machine, "most_programs", lambda *_: 1)
    with roi_backward("tiles" if name == "multiscale" else "scatter"):
        torch.testing.assert_close(Torch(kernels).run(case.call, inputs, case.leaves), whole)
    assert len(guarded) > 2 * launches


def test_no_kernel_reads_its_program_number_but_through_the_split():
    files = [path.name for path in Path(primitive.__file__).parent.rglob("*.py") if "program_id" in path.read_text()]
    assert files == ["blocks.py"]


@pytest.mark.parametrize(("arch", "parts"), [("gfx942", 2), ("gfx1100", 2), ("sm_90", 1)])
def test_a_grid_stays_within_rocms_count_of_threads(arch, parts):
    x = torch.ones(8, 1, 512, 512, 512, device="meta", requires_grad=True)
    out = tc.roi_align_3d(x, torch.ones(3, 7, device="meta"), 7)
    _, *tiles = planned(lambda: out.backward(out), Machine(arch))
    assert len(tiles) == parts
    assert sum(launch.programs for launch in tiles) == x.numel() // 64
    assert arch == "sm_90" or all(
        launch.programs * launch.warps * {"gfx942": 64, "gfx1100": 32}[arch] < 2**32 for launch in tiles
    )


def test_more_programs_than_can_be_numbered():
    x, boxes = torch.ones(1, 2**20, 1, 1, device="meta"), torch.ones(2**22, 5, device="meta")
    with pytest.raises(ValueError, match="too large for a GPU"):
        planned(lambda: tc.roi_align(x, boxes, 1), Machine())


@pytest.mark.skipif(HAS_GPU, reason="only the interpreter shows its accesses")
@pytest.mark.parametrize(
    "call",
    [
        lambda x: tc.power(x, 2),
        lambda x: tc.tile(x, 3),
        lambda x: tc.bucket_one_hot(x, 16),
        lambda x: tc.angular_margin(x, torch.tensor([5, 4000])),
    ],
    ids=["power", "tile", "one_hot", "margin"],
)
def test_streaming_kernels_move_each_byte_once(kernels, call):
    x, sectors = torch.rand(2, 2**14, dtype=torch.bfloat16, requires_grad=True), []
    with watching(lambda _, addresses, mask, __: sectors.append(len(np.unique(addresses[mask] // 32)))):
        y = call(x)
        forward = 32 * sum(sectors)
        y.backward(torch.ones_like(y))
    assert forward == pytest.approx(x.nbytes + y.nbytes, rel=0.02)
    assert 32 * sum(sectors) - forward <= 1.02 * (2 * x.nbytes + y.nbytes)
