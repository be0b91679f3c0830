"""`python -m tricaffe tune`, on a CPU that plays a GPU, and the file that it writes."""

import contextlib
import itertools
import json
import os
import re
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch

import tricaffe.torch as tc
from bench.gpu import Rehearsed
from tests.support.cases import BOXES, uniform
from tests.support.frontends import Jax, Torch
from tests.support.pages import ROOT
from tricaffe import _check, _tune
from tricaffe.__main__ import main
from tricaffe._tune import calls, judge, saving, trial, workloads
from tricaffe._tune.processes import Worker, workers
from tricaffe.ops import tuning, tuning_file
from tricaffe.ops.launch import Machine
from tricaffe.ops.launcher import Launcher
from tricaffe.ops.searches import SEARCHES
from tricaffe.ops.tuning_file import Tuned
from tricaffe.torch import _executor

BUILT_IN = tuning.settings(Machine(), "tile")["bytes"]


def _size():
    return tuning.settings(Machine(), "tile")["bytes"]


class Clocked(Rehearsed):
    """Its clock follows Tile's block size."""

    def device_times(self, work, repeats, head_start):
        return [{BUILT_IN: 9e-6, 4096: 2e-6, 8192: 1e-6}[_size()]]

    def host_times(self, work, repeats):
        return [5e-6]


@pytest.fixture
def tune(monkeypatch, tmp_path):
    """Runs the command in this process, and returns the file's entries."""
    here = SimpleNamespace(call=lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(_tune, "Worker", lambda **_: contextlib.nullcontext(here))
    monkeypatch.setattr(_tune, "_compile_ahead", lambda *_: None)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.chdir(tmp_path)

    def run(pattern="^tile$", gpu=Clocked, status=0):
        monkeypatch.setattr(judge, "_judges", {})
        assert main(["tune", "-k", pattern], gpu()) == status
        return tuning_file.read(tmp_path / "tricaffe-sm_90.json").entries

    return run


def _spoil(monkeypatch, fault, sizes=(8192,)):
    """`fault(run, out)` takes the place of each launch of Tile with those block sizes."""
    run = Launcher.__call__

    def spoiled(launcher, buffers):
        if launcher.launch.kernel.__name__ == "tile_kernel" and _size() in sizes:
            return fault(lambda: run(launcher, buffers), buffers[launcher.launch.writes[0].slot])
        return run(launcher, buffers)

    monkeypatch.setattr(Launcher, "__call__", spoiled)


def test_it_keeps_the_quickest_candidate_and_ends_with_a_table(tune, capsys):
    assert tune() == {"tile": {"bytes": 8192, "warps": 4}}
    out = capsys.readouterr().out
    assert "imaginary GPU (sm_90)" in out and "| tile x3 256MB float32 | forward | 9 | 1 |  | 5, 5 |" in out


def test_a_gain_within_the_noise_changes_nothing(tune):
    class Level(Clocked):
        def device_times(self, *_):
            return [1e-4 if _size() == BUILT_IN else 0.99e-4]

    assert tune(gpu=Level) == {"tile": {}}


def test_a_further_launch_must_earn_its_python(tune, monkeypatch):
    class Ordering(Rehearsed):
        def device_times(self, *_):
            return [1e-5 if self.orders() else 2e-5]

        def host_times(self, *_):
            return [8e-5 if self.orders() else 5e-5]

        def orders(self):
            return tuning.settings(Machine(), "roi_order")["least_boxes"] <= 2  # the tiny workloads' boxes

    search = SEARCHES["roi_order"]._replace(cases="P2 128x", candidates=[{"least_boxes": 1, "least_channels": 1}])
    monkeypatch.setitem(SEARCHES, "roi_order", search)
    assert tune("roi_order", Ordering) == {"roi_order": {}}
    monkeypatch.setattr(Ordering, "host_times", Clocked.host_times)
    assert tune("roi_order", Ordering) == {"roi_order": search.candidates[0]}


def test_a_gpu_can_overrule_the_default_kernel(tune, capsys):
    class LikesRows(Rehearsed):
        def device_times(self, *_):
            return [1e-4 * (1 + tuning.settings(Machine(), "roi_boxes", "nchw16")["enabled"])]

    assert tune("roi_boxes/nchw16", LikesRows) == {"roi_boxes/nchw16": {"enabled": 0}}
    assert "| roi_align P2 1024x7x7 NCHW bf16 | forward | 200 | 100 | 200 |" in capsys.readouterr().out


def _does_not_compile(run, out):
    raise RuntimeError("out of resource: shared memory")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (_does_not_compile, "shared memory"),
        (lambda run, out: None, "holds NaN"),
        (lambda run, out: (run(), out.mul_(1.1)), "relative errors"),
        (lambda run, out: (run(), out[0, 0, 0].add_(5e-4)), "an entry is off"),
        (lambda run, out: (run(), out.add_(1e-6 * torch.rand(out.shape))), "from run to run"),
    ],
    ids=["raises", "unwritten", "wrong", "one entry", "race"],
)
def test_a_faulty_candidate_is_left_out(tune, monkeypatch, capsys, fault, reason):
    _spoil(monkeypatch, fault)
    assert tune()["tile"]["bytes"] == 4096
    assert re.search(f"left out tile .*8192.*{reason}", capsys.readouterr().out)


def test_a_winner_must_serve_the_other_options_too(tune, monkeypatch):
    def mode(api, x):
        assert _size() != 8192
        return api.tile(x, 3)

    for case in workloads.by_name(True).values():
        monkeypatch.setitem(vars(case), "modes", [mode])
    assert tune()["tile"]["bytes"] == 4096


def test_a_candidate_replaces_a_built_in_entry_that_fails_and_with_none_left_it_fails(tune, monkeypatch, capsys):
    _spoil(monkeypatch, _does_not_compile, (BUILT_IN, 8192))
    assert tune()["tile"]["bytes"] == 4096
    _spoil(monkeypatch, _does_not_compile, (4096,))
    assert tune(status=1)["tile"]["bytes"] == 4096  # the earlier result stays
    assert "FAILED" in capsys.readouterr().out


def test_results_are_saved_as_they_come_and_added_to(tune, tmp_path):
    class Interrupted(Clocked):
        def device_times(self, *arguments):
            if tuning.settings(Machine(), "tile_backward")["bytes"] == 8192:
                raise KeyboardInterrupt
            return super().device_times(*arguments)

    with pytest.raises(SystemExit, match="Stopped"):
        tune("^tile", Interrupted)
    assert tune("tile_backward") == {"tile": {"bytes": 8192, "warps": 4}, "tile_backward": {}}
    assert [path.name for path in tmp_path.iterdir() if path.suffix != ".lock"] == ["tricaffe-sm_90.json"]


def test_a_tuner_keeps_what_another_saves_meanwhile(tune, tmp_path):
    theirs = {"tile_backward": SEARCHES["tile_backward"].candidates[0]}
    saving.add(tmp_path / "tricaffe-sm_90.json", Tuned("sm_90", "", "", {"tile_backward": {}}))

    class Shared(Clocked):
        def host_times(self, *arguments):
            saving.add(tmp_path / "tricaffe-sm_90.json", Tuned("sm_90", "", "", theirs))
            return super().host_times(*arguments)

    assert tune(gpu=Shared) == theirs | {"tile": {"bytes": 8192, "warps": 4}}


@pytest.mark.slow
def test_tuners_that_save_at_once_lose_nothing(tmp_path):
    with workers(2) as pool:
        list(pool.map(time.sleep, (1, 1)))  # until both have started
        results = [Tuned("sm_90", "", "", {key: {}}) for key in SEARCHES]
        list(pool.map(saving.add, itertools.repeat(tmp_path / "tuned.json"), results))
    assert tuning_file.read(tmp_path / "tuned.json").entries.keys() == SEARCHES.keys()


def test_the_output_may_be_in_the_home_folder(tune, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert main(["tune", "-k", "^tile$", "--output=~/mine.json"], Clocked()) == 0
    assert "tile" in tuning_file.read(tmp_path / "mine.json").entries


@pytest.mark.parametrize(
    ("text", "message"),
    [("notes", "cannot add to"), (json.dumps(Tuned("sm_80", "", "", {})._asdict()), "is for sm_80")],
)
def test_another_file_is_not_overwritten(tune, tmp_path, text, message):
    (path := tmp_path / "tricaffe-sm_90.json").write_text(text)
    with pytest.raises(SystemExit, match=message):
        tune()
    assert path.read_text() == text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-k", "nothing"], "matches none of roi_order"),
        (["-k", "("], "no regular expression"),
        (["--output", "missing/tuned.json"], "cannot write"),
        (["--output", "."], "cannot add to"),
    ],
)
def test_bad_arguments(tune, arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(["tune", *arguments], Clocked())


def test_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="needs an NVIDIA or AMD GPU"):
        main(["tune"])


@pytest.mark.parametrize("search", SEARCHES.values(), ids=SEARCHES.keys())
def test_each_candidate_is_another_way_to_launch_its_cases(search):
    def plans(point):
        with tuning.overridden({**search.given, search.key: point}):
            return [trial.launches(case, Machine(), search.direction) for case in cases]

    cases = [workloads.by_name(False)[name] for name in _tune.cases_of(search)]
    found = [*map(plans, search.candidates)]
    assert len(found) > 1 and all(found.count(x) == 1 for x in found)


def test_no_tile_changes_which_gradients_repeat():
    def kernels(height, width):
        x = torch.ones(1, 64, 32, 32, device="meta", requires_grad=True)
        out = tc.roi_align(x, torch.ones(9, 5, device="meta"), 7)
        with tuning.overridden({"roi_tiles": {"height": height, "width": width}}):
            return [x.kernel for x in calls.planned(lambda: out.backward(out), Machine())]

    assert kernels(8, 8) == kernels(4, 8)


@pytest.mark.slow
def test_a_worker_that_dies_is_replaced():
    with Worker() as worker:
        first = worker.call(os.getpid)
        assert worker.call(os.getpid) == first
        with pytest.raises(Exception, match="terminated abruptly"):
            worker.call(os._exit, 1)
        assert worker.call(os.getpid) not in (first, os.getpid())


@pytest.mark.slow
def test_the_timing_worker_has_tf32_off_where_a_container_turns_it_on(monkeypatch):
    monkeypatch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")
    for start, allowed in ((Worker, True), (_tune.timing_worker, False)):
        with start() as worker:
            assert worker.call(_executor.machine_of, torch.device("cpu")).allow_tf32 == allowed
    assert os.environ["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"] == "1" and "TRICAFFE_CHECK" not in os.environ


@pytest.fixture
def name_file(monkeypatch, tmp_path):
    def name(arch, entries):
        tuning_file.write(path := tmp_path / f"{arch}.json", Tuned(arch, "an abacus", "no versions", entries))
        monkeypatch.setenv("TRICAFFE_TUNING", str(path))

    return name


@pytest.mark.parametrize("framework", [Torch, Jax])
@pytest.mark.parametrize("own", [True, False])
def test_the_file_applies_on_its_architecture_alone(kernels, guarded, name_file, framework, own):
    arch = _executor.machine_of(torch.device(kernels)).arch
    name_file(arch if own else "sm_1", {"roi_boxes/nchw32": {"enabled": 0}})
    framework(kernels).check(lambda api, *x: api.roi_align(*x, 2, 0.5, 2), [uniform(2, 2, 9, 9).float(), BOXES], 0)
    assert set(guarded) == {"roi_rows_kernel" if own else "roi_boxes_kernel"}


def test_the_check_says_which_table_is_in_use(name_file, monkeypatch, capsys):
    def said():
        main(["check", "--device", "cpu", "--framework", "torch"])
        return re.search("Tuning table: (.*)", capsys.readouterr().out)[1]

    monkeypatch.setattr(_check, "CASES", _check.CASES[:1])
    assert said() == "built in"
    name_file("sm_80", {})
    assert re.fullmatch(r"built in; TRICAFFE_TUNING=.*sm_80\.json is for sm_80, and is not used here", said())
    name_file("interpreter", {})
    assert re.fullmatch(r"TRICAFFE_TUNING=.*, tuned on an abacus with no versions", said())


def _file(entries, arch="sm_90"):
    return json.dumps(Tuned(arch, "", "", entries)._asdict())


@pytest.mark.parametrize(
    "text",
    [
        None,
        "",
        "[]",
        '{"sm_90": {}}',
        _file({}, 90),
        _file([]),
        _file({"tiles": {}}),
        _file({"tile": 4096}),
        _file({"tile": {"bytes": 4096.0, "warps": 4}}),
        _file({"tile": {"bytes": 3, "warps": 4}}),
        _file({"loss/small": {"scratch_bytes": 2**40}}),
        _file({"roi_backward": {"least_tiles": 2**40}}),
    ],
)
def test_a_missing_or_malformed_file_raises(monkeypatch, tmp_path, text):
    if text is not None:
        (tmp_path / "tuned.json").write_text(text)
    monkeypatch.setenv("TRICAFFE_TUNING", str(tmp_path / "tuned.json"))
    with pytest.raises(ValueError, match=r"TRICAFFE_TUNING=.*tuned\.json cannot be used"):
        tuning.settings(Machine(), "tile")


def test_another_architectures_entries_are_not_read(name_file):
    name_file("sm_80", {"a kernel that is gone": {"bytes": 3}})
    assert tuning_file.named_by_user().arch == "sm_80" and _size() == BUILT_IN


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("name", ["~/tuned.json", "tuned.json"])
def test_the_file_may_be_in_any_encoding_and_stays_named_after_a_chdir(monkeypatch, tmp_path, encoding, name):
    (tmp_path / "tuned.json").write_text(_file({"tile": {"bytes": 8192, "warps": 4}}), encoding)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TRICAFFE_TUNING", name)
    monkeypatch.chdir(tmp_path)
    tuning_file.named_by_user()  # as the import does
    monkeypatch.chdir(ROOT)
    assert _size() == 8192
    worker = "from tricaffe.ops import tuning_file; print(tuning_file.named_by_user().arch)"
    assert subprocess.check_output([sys.executable, "-c", worker], text=True) == "sm_90\n"


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_missing_file_raises_at_import(framework):
    command = [sys.executable, "-c", f"import tricaffe.{framework}"]
    result = subprocess.run(command, env=os.environ | {"TRICAFFE_TUNING": "none.json"}, capture_output=True, cwd=ROOT)
    assert b"ValueError: TRICAFFE_TUNING=none.json" in result.stderr
