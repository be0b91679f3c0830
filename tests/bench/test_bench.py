"""The benchmark harness itself, on the CPU."""

import dataclasses
import json
import os
import re
import subprocess
import sys

import pytest
import torch

import tricaffe.torch as tc
from bench import __main__ as command
from bench import (
    cases,
    detector,
    fine_tuning,
    fingerprint,
    formulas,
    memory,
    overhead,
    partial_fc,
    publish,
    runner,
    serving,
    store,
    suite_run,
    trial,
)
from tests.support.pages import ROOT
from tricaffe._tune.trial import WrongResultError

HEAD = {"hardware": "abacus", "device": "cpu", "versions": {}}
REHEARSING = {"TRICAFFE_REHEARSAL": "1", "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}


def _bench(*arguments):
    command = [sys.executable, "-m", "bench", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def _row(ms, case="a", spread=0.01):
    return {"case": case, "pass": "both", "by": "tricaffe", "commit": "0", "wall": {"ms": ms, "spread": spread}}


@pytest.mark.slow
def test_a_quick_run_stores_every_op_with_its_environment(tmp_path):
    result = _bench("--quick", "--device", "cpu", "--output", tmp_path / "run.jsonl")
    assert result.returncode == 0, result.stdout + result.stderr
    head, rows = store.load(tmp_path / "run.jsonl")
    assert "torch" in head["versions"]
    for framework in ("tricaffe", "tricaffe.jax"):
        ours = [row for row in rows.values() if row["by"] == framework]
        torch_only = {"optimizer_step"} if framework == "tricaffe.jax" else set()
        assert {row["op"] for row in ours} == {case.op for case in cases.suite("sweep")} - torch_only
        assert all(row["wall"]["ms"] > 0 and row["error"] < 1e-4 and "of_ceiling" in row for row in ours)
    assert publish.Results(tmp_path / "run.jsonl").crossover().count("×") == 2 * len(cases.STREAMING)
    assert {"eager", "torchvision", "tricaffe.jax", "jax.numpy"} <= {row["by"] for row in rows.values()}


def test_a_wrong_result_is_not_timed():
    case = cases.suite("quick")[0]
    wrong = dataclasses.replace(case, ours=lambda api, x: case.ours(api, x) * 1.001)
    with pytest.raises(WrongResultError):
        next(runner.measure(wrong, "cpu", compiled=False, in_jax=False, budget=0))


@pytest.mark.skipif(not hasattr(torch.nn.functional, "linear_cross_entropy"), reason="needs a newer PyTorch")
@pytest.mark.filterwarnings("error:linear_cross_entropy")  # it warns when it falls back to the unfused formula
@pytest.mark.parametrize("autocast", [False, True])
def test_pytorchs_fused_loss_is_ours_without_the_margin(monkeypatch, autocast):
    monkeypatch.setattr(cases.workloads, "MARGIN", 0.0)
    loss = trial.Trial(cases._loss(8, 300, torch.bfloat16 if autocast else torch.float32, 32, autocast), "cpu")
    peer = loss.both(loss.peers()["linear_cross_entropy"])
    torch.testing.assert_close(
        peer[0].float(), loss.forward(loss.ours).detach(), rtol=0.02 if autocast else 1e-5, atol=0
    )
    assert all(grad.any() for grad in peer[1:])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_option_passes_the_check_and_no_other_passes_for_it(dtype):
    trials = [trial.Trial(case, "cpu") for case in cases._loss_options(32, 1000, dtype)]
    results = [x.both(x.ours) for x in trials]
    for own, result in zip(trials, results, strict=True):
        expected = own.expected()
        own.checked(result, expected)
        for other in (x for x in results if x is not result):
            with pytest.raises(WrongResultError):
                own.checked(other[-2:], expected[-2:])


@pytest.mark.slow
@pytest.mark.parametrize("case", list(cases._loss_options(8, 300, torch.float32)), ids=lambda case: case.label)
def test_the_options_formulas_in_jax(case):
    jax_runner = pytest.importorskip("bench.jax_runner")
    loss = trial.Trial(case, "cpu")
    direction = "both" if "stats" in case.label else "forward"
    step = jax_runner.jax.jit(jax_runner._step(lambda *x: case.formula(jax_runner.jnp, *x), 2, direction))
    results = step(*(x.numpy() for x in jax_runner._arguments(loss)))
    loss.checked([torch.from_dlpack(x) for x in results], loss.expected()[: None if direction == "both" else 1])


def test_a_search_is_timed_forward_only_and_its_classes_are_checked():
    case = cases._top_k(8, 300, torch.bfloat16)
    rows = list(runner.measure(case, "cpu", compiled=False, in_jax=False, budget=0))
    assert [(row["by"], row["pass"]) for row in rows] == [("tricaffe", "forward"), ("chunked", "forward")]
    search = trial.Trial(case, "cpu")
    cosines, classes = formulas.chunked_top_k(*search.inputs, 10, chunk=59)  # the last chunk is shorter than k
    search.checked([cosines, classes], search.expected())
    classes[3, 9] += 1
    with pytest.raises(WrongResultError):
        search.checked([cosines, classes], search.expected())


@pytest.mark.parametrize(("rate", "used"), [(1.0, 300), (0.2, 60)])
def test_partial_fc_is_our_loss_on_its_sample(rate, used):
    *leaves, labels = trial.Trial(next(cases._loss_options(8, 300, torch.float32)), "cpu").inputs
    loss = partial_fc.loss(*leaves, labels, rate)
    grads = torch.autograd.grad(loss, leaves)
    kept = grads[1].any(1).nonzero()[:, 0]
    assert len(kept) == used
    sample = leaves[0], leaves[1][kept], torch.searchsorted(kept, labels)
    ours = tc.margin_cross_entropy(*sample, straight_through=True)
    torch.testing.assert_close([loss, *grads], [ours, *torch.autograd.grad(ours, leaves)], rtol=1e-3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_steps_memory_counts_weight_gradient_and_momentum():
    ours, eager = (memory.measure(memory.Setup(name), memory.Size(8, 40_000), "cpu") for name in ("tricaffe", "eager"))
    assert 2.9 < ours["weights"] < 4 < eager["weights"]


def test_a_detectors_step_is_timed_before_and_after_each_swap_if_it_is_right(monkeypatch):
    rows = list(detector.rows(detector.QUICK, "cpu"))
    assert [x["swaps"] for x in rows[:5]] == ["none", "poolers", "poolers and functions", "none", "functions"]
    assert all(x["ms"] > 0 for x in rows)
    monkeypatch.setattr("tricaffe.torch.nn._swaps.masks.roi_align", lambda *x, **y: 1 - tc.roi_align(*x, **y))
    with pytest.raises(RuntimeError, match="another result with our"):
        list(detector.rows(detector.QUICK, "cpu"))


def test_the_first_partial_fc_is_our_lazy_step():
    head = tc.nn.ArcFaceLoss(300, 8, fallback="none", straight_through=True, sample_rate=0.2, sparse_grad=True)
    weight, momentum = head.weight.detach().clone(), torch.zeros(300, 8)
    ours = memory._stepping(head, tc.optim.SGD(head.parameters(), lazy=True, **memory.OPTIONS["SGD"]))
    for seed in range(2):
        labels = torch.arange(4) + 2 * seed
        embeddings = torch.nn.functional.normalize(weight[labels]) + 0.3 * torch.randn(4, 8)
        torch.manual_seed(seed)
        ours(embeddings, labels)
        torch.manual_seed(seed)
        partial_fc.first_step(weight, momentum, 0.2, memory.OPTIONS["SGD"], embeddings, labels)
    assert 60 < momentum.any(1).sum() <= 120
    torch.testing.assert_close(head.weight.detach(), weight, rtol=1e-3, atol=1e-3 * weight.abs().max().item())


def test_the_tables_give_an_options_cost_and_the_working_memory(tmp_path):
    writer = store.Writer(tmp_path / "run.jsonl", HEAD)
    sizes = {"of_ceiling": 0.5, "peak_bytes": 100e6, "gradient_bytes": 30e6, "output_bytes": 20e6}
    for label, ms in (("8x9", 2.0), ("8x99", 9.0), ("8x9 top-k", 2.5), ("7x9 stats", 1.0)):
        writer.add(_row(ms, f"margin_cross_entropy {label} bf16") | sizes)
    writer.add(_row(1.0, "search") | sizes | {"pass": "forward"})
    run = publish.Results(writer.path)
    assert run.option_costs().endswith("--- |\n| margin_cross_entropy 8x9 top-k bf16 | 2 | 2.5 | +25% |")
    assert re.findall(r"% \| (\d+)", run.times("8x99|search", memory=True)) == ["50", "80"]


def test_a_peer_that_runs_out_of_memory_is_recorded():
    def greedy(x):
        raise torch.OutOfMemoryError

    case = cases.suite("quick")[0]
    case = dataclasses.replace(case, peers={"greedy": greedy}, reference=lambda x: case.formula(torch, x))
    rows = list(runner.measure(case, "cpu", compiled=False, in_jax=False, budget=0))
    assert {row["by"] for row in rows if row.get("out_of_memory")} == {"greedy"}


def test_a_peer_that_fails_costs_no_other_row():
    case = cases.suite("quick")[0]
    case = dataclasses.replace(case, peers={"broken": lambda x: 1 / 0}, reference=lambda x: case.formula(torch, x))
    rows = []
    with pytest.raises(ExceptionGroup, match="power") as raised:
        rows.extend(runner.measure(case, "cpu", compiled=False, in_jax=False, budget=0))
    assert raised.group_contains(ZeroDivisionError, match="backward pass of broken")
    assert [row["by"] for row in rows] == ["tricaffe", "tricaffe", "eager", "eager"]


def test_the_gpus_way_of_timing_jax_and_its_lack_of_memory(monkeypatch):
    jax_runner = pytest.importorskip("bench.jax_runner")
    monkeypatch.setattr(jax_runner, "_timed_on_cpu", jax_runner._timed_on_gpu)

    def greedy(np, x):
        if np is not torch:
            raise jax_runner.jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return case.formula(np, x)

    case = cases.suite("quick")[0]
    rows = list(runner.measure(dataclasses.replace(case, formula=greedy), "cpu", compiled=False, in_jax=True, budget=0))
    assert {row["by"] for row in rows if row.get("out_of_memory")} == {"jax.numpy"}
    ours = [row for row in rows if row["by"] == "tricaffe.jax"]
    assert len(ours) == 2
    assert all(row["stream"]["ms"] > 0 and row["peak_bytes"] >= row["gradient_bytes"] for row in ours)


@pytest.mark.slow
def test_a_case_that_kills_its_process_costs_no_other_case(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, bench.formulas\nbench.formulas.tile = lambda *_, **__: os._exit(1)"
    )
    command = [sys.executable, "-m", "bench", "--suite=quick", "-k^(power|tile|bucket)", "--no-compile", "--no-jax"]
    environment = os.environ | REHEARSING | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    result = subprocess.run([*command, "--results", tmp_path], env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert re.findall(r"FAILED (\w+)", result.stdout) == ["tile"]
    ours = [row for row in store.load(*tmp_path.glob("*.jsonl"))[1].values() if row["by"] == "tricaffe"]
    assert [row["op"] for row in ours] == ["power", "power", "bucket_one_hot", "bucket_one_hot"]
    assert all(row.keys() >= {"fingerprint", "device", "of_ceiling", "commit"} for row in ours)


def test_a_tuners_file_is_adopted_into_the_table(monkeypatch, tmp_path):
    table = json.loads(command.TABLE.read_text())
    monkeypatch.setattr(command, "TABLE", tmp_path / "table.json")
    command.TABLE.write_text(json.dumps(table))
    entries = {"loss_statistics/rounding": {"fuse": 0}, "tile": {}}
    command.tuning_file.write(tmp_path / "tuned.json", command.tuning_file.Tuned("sm_90", "", "", entries))
    command.adopt(tmp_path / "tuned.json")
    table["sm_90"]["loss_statistics/rounding"]["fuse"] = 0
    assert json.loads(command.TABLE.read_text()) == table


def test_the_short_run_starts_with_roi_align_and_has_a_case_for_each_op():
    first = cases.suite("first")
    assert first[0].name == "roi_align P2 1024x7x7 NCHW float32"
    assert {case.op for case in first} == {case.op for case in cases.suite("headline")}


def test_peers_are_compiled_side_by_side_only_as_far_as_memory_allows():
    losses = [cases._loss(rows, 360_232, torch.bfloat16) for rows in (4096, 128, 1024)]
    sizes = [[len(batch) for batch in suite_run.batches(losses, gb * 1e9)] for gb in (56, 16, 1)]
    assert sizes == [[3], [2, 1], [1, 1, 1]]


@pytest.mark.slow
def test_inductor_moves_neither_tritons_cache_nor_its_assembler():
    script = """
import os, torch._inductor.runtime.compile_tasks as tasks
from bench import gpu
from triton import knobs

usual = knobs.cache.dir, knobs.nvidia.ptxas.path
gpu.pin_compiler()
tasks._set_triton_ptxas_path()
assert (os.environ["TRITON_CACHE_DIR"], os.environ["TRITON_PTXAS_PATH"]) == usual
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TRITON_")}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=ROOT, check=True)


def test_torchvisions_pyramid_reads_its_scales_once(monkeypatch):
    from torchvision.ops import poolers

    own, readings, read = trial.Trial(cases.suite("quick")[5], "cpu"), [], poolers._setup_scales
    monkeypatch.setattr(poolers, "_setup_scales", lambda *x: readings.append(x) or read(*x))
    for _ in range(2):
        own.checked(own.both(own.ours), own.expected())
    assert len(readings) == 1


def test_a_run_knows_its_commit(monkeypatch, tmp_path):
    def git(*arguments):
        settings = "-c", "user.name=test", "-c", "user.email=test@example.com"
        return subprocess.check_output(["git", *settings, *arguments], cwd=tmp_path, text=True).strip()

    monkeypatch.setattr(store, "ROOT", tmp_path)
    assert store.commit() == store.UNKNOWN
    git("init", "--quiet")
    git("commit", "--quiet", "--allow-empty", "--message", "Start")
    (tmp_path / "bench" / "results").mkdir(parents=True)
    (tmp_path / "bench" / "results" / "run.jsonl").touch()
    assert store.commit() == git("rev-parse", "--short", "HEAD")
    (tmp_path / "bench" / "cases.py").touch()
    assert store.commit() == git("rev-parse", "--short", "HEAD") + "+changes"


@pytest.mark.parametrize("path", sorted(store.RESULTS.rglob("*.jsonl")), ids=lambda path: path.name)
def test_every_stored_row_names_its_commit(path):
    rows = [row for row in map(json.loads, path.read_text().splitlines()) if "versions" not in row]
    assert all(re.search("[0-9a-f]{7}", row.get("commit", "")) for row in rows), "pass --commit, or COMMIT= to make"


@pytest.mark.parametrize(
    "case",
    [cases.suite("quick")[3], cases._loss(8, 300, torch.float32, subs=2), *cases._loss_options(8, 300, torch.float32)],
    ids=lambda case: case.name,
)
def test_the_where_peers_are_right(case):
    own = trial.Trial(case, "cpu")
    own.checked(own.both(lambda *x: case.fused(torch, *x)), own.expected())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:dynamo_pgo")
def test_the_auto_chunker_takes_its_peer():
    from torch._inductor import metrics

    own = trial.Trial(cases._loss(16, 300, torch.float32, 32), "cpu")
    metrics.reset()
    with torch.compiler.config.patch(force_disable_caches=True), torch._functorch.config.patch(donated_buffer=False):
        results = own.both(runner.compiled_peers(own)["auto-chunked"])
    assert metrics.num_auto_chunking == 1
    own.checked(results, own.both(formulas.without_margin))


def test_the_ceiling_reads_only_the_pixels_that_boxes_touch():
    case = cases._single_map("", (2, 4, 32, 48), 2, torch.float32, False, bins=2, stride=1)
    rois = torch.tensor([[1.0, 2, 2, 6, 6], [1, 4, 2, 8, 6]])  # they overlap, and touch 7 × 5 pixels
    own = trial.Trial(dataclasses.replace(case, make=lambda device: [case.make(device)[0], rois]), "cpu")
    assert own.floor_bytes("forward") == (7 * 5 + 2 * 2 * 2) * 4 * 4
    assert own.floor_bytes("backward") == (2 * 32 * 48 + 2 * 2 * 2) * 4 * 4


@pytest.mark.parametrize(("ratios", "size"), [((0.5, 1.2, 2), "b"), ((1.1, 0.9, 2), "c"), ((2, 2, 0.9), "never")])
def test_the_size_from_which_we_stay_ahead(ratios, size):
    assert publish.ahead_from(dict(zip("abc", ratios, strict=True))) == size


def test_the_overhead_table_covers_every_op(monkeypatch):
    monkeypatch.setattr(overhead, "ROUNDS", 1)
    rows = list(overhead.rows("cpu"))
    assert {row["Triton's launch"] for row in rows} == {"left out"}
    assert [row["op"] for row in rows[1:]] == [case.op for case in cases.suite("quick")]
    untimed = [(row["op"], name) for row in rows for name in overhead.COLUMNS if not row[name]]
    assert untimed == [
        (name, "with backward") for name in ("paste_masks", "locate_keypoints", "cosine_top_k", "optimizer_step")
    ]


def test_rows_are_saved_as_they_come_and_never_mixed_across_environments(tmp_path):
    path = tmp_path / "run.jsonl"
    store.Writer(path, HEAD).add(_row(1, "a"))
    store.Writer(path, HEAD).add(_row(1, "b"))
    assert [json.loads(line).get("case") for line in path.read_text().splitlines()] == [None, "a", "b"]
    store.Writer(path, HEAD | {"versions": {"torch": "9"}}).add(_row(1, "c"))
    assert [key[0] for key in store.load(path)[1]] == ["c"]


@pytest.mark.parametrize(("ms", "spread", "flagged"), [(1.2, 0.01, 1), (1.03, 0.01, 0), (1.2, 0.3, 0), (0.5, 0.01, 0)])
def test_compare_flags_what_is_slower_than_noise(tmp_path, ms, spread, flagged):
    store.Writer(tmp_path / "before", HEAD).add(_row(1.0))
    store.Writer(tmp_path / "after", HEAD).add(_row(ms, spread=spread))
    assert len(list(store.regressions(tmp_path / "before", tmp_path / "after", 0.05))) == flagged


KERNEL = """
import triton
import triton.language as tl

@triton.jit
def double_kernel(source, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(source + at, tl.load(source + at, at < count) * 2, at < count)
"""
EDITS = """
import runpy, sys
from bench.fingerprint import of_launches
from tricaffe.ops.launch import Launch
from tricaffe.ops.primitive import Array

def show(path, count=500, block=256, programs=2, warps=4):
    (kernel,) = (value for name, value in runpy.run_path(path).items() if name.endswith("_kernel"))
    arguments = dict(zip(kernel.arg_names, (Array((512,), "float32", (1,), 0), count, block)))
    print(of_launches([Launch(kernel, programs, arguments, (), warps)], "sm_90"))

for path in sys.argv[1:]:
    show(path)
for change in ({"count": 501}, {"block": 512}, {"programs": 3}, {"warps": 2}):
    show(sys.argv[1], **change)
"""


@pytest.mark.slow
def test_a_fingerprint_follows_what_runs_and_not_how_it_is_written(tmp_path):
    reworded = KERNEL.replace("source", "x").replace("double", "twice").replace("    at =", "    # Moved.\n\n    at =")
    texts = {"first.py": KERNEL, "reworded.py": re.sub(r"\bat\b", "i", reworded), "other.py": KERNEL.replace("2", "3")}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    command = [sys.executable, "-c", EDITS, *(tmp_path / name for name in texts)]
    first, same, *others = subprocess.check_output(command, cwd=publish.ROOT, text=True).split()
    assert same == first
    assert len({first, *others}) == 6


def _gpu_run(path, rows, triton=fingerprint.triton.__version__):
    machine = {"arch": "sm_86", "processors": 10, "allow_tf32": False}
    writer = store.Writer(path, HEAD | {"device": "cuda", "versions": {"triton": triton}, "machine": machine})
    for row in rows:
        writer.add(_row(1.0) | {"of_ceiling": 0.5} | row)
    return publish.Results(path)


@pytest.mark.slow
def test_publish_says_row_by_row_whether_the_kernels_are_current(tmp_path):
    listed = tmp_path / "listed.jsonl"
    result = _bench("fingerprint", "--suite=quick", "-k^tile", "--arch=sm_86", "--processors=10", "--output", listed)
    assert result.returncode == 0, result.stdout + result.stderr
    forward, backward, *in_jax = map(json.loads, listed.read_text().splitlines())
    assert [row["fingerprint"] for row in in_jax] == [forward["fingerprint"], backward["fingerprint"]]  # one plan
    changed, removed = backward | {"fingerprint": forward["fingerprint"]}, forward | {"case": "a removed case"}
    run = _gpu_run(tmp_path / "run.jsonl", [forward, changed, removed, {"case": "no fingerprint"}, *in_jax])
    assert re.findall("current|earlier", run.times("")) == ["current", "earlier", "earlier", "earlier"]
    assert re.findall("current|earlier", run.in_jax()) == ["current", "earlier"]  # a line has PyTorch's figure too
    assert "Only 3 of our 6" in run.summary()


@pytest.mark.slow
def test_fingerprints_of_a_triton_that_is_not_here_get_no_verdict(tmp_path):
    assert "None of our 1" in _gpu_run(tmp_path / "without.jsonl", [{}], triton="1.2.3").status()
    with pytest.raises(RuntimeError, match=r"pip install .* triton==1\.2\.3"):
        _gpu_run(tmp_path / "with.jsonl", [{"fingerprint": "0"}], triton="1.2.3").status()


def test_the_docs_hold_the_stored_results():
    stale = [path.name for path, text in publish.pages().items() if path.read_text() != text]
    assert not stale, "run `python -m bench publish`"


def test_fine_tuning_moves_bfloat16_centres_only_with_our_optimiser():
    gains = {
        (x["optimiser"], x["centres"]): x["after"] - x["before"] for x in fine_tuning.rows(fine_tuning.QUICK, "cpu")
    }
    assert gains["torch.optim", "bfloat16"] < 0.5 * gains["torch.optim", "float32"]
    assert gains["tc.optim", "bfloat16"] == pytest.approx(gains["tc.optim", "float32"], rel=0.2)


@pytest.mark.slow
def test_the_reports_for_a_cpu_import_without_triton():
    code = "import sys; sys.modules['triton'] = None; from bench import detector, memory, overhead, serving"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


def test_serving_is_timed_before_and_after_the_swaps_if_it_is_right(monkeypatch):
    rows = list(serving.rows(serving.QUICK, "cpu"))
    assert [x["swaps"] for x in rows[:4]] == ["none", "poolers and functions", "none", "functions"]
    monkeypatch.setattr("tricaffe.torch.nn._swaps.pasting.paste_masks", lambda *x: tc.paste_masks(*x).flip(-2))
    with pytest.raises(RuntimeError, match="another result with our"):
        list(serving.rows(serving.QUICK, "cpu"))
