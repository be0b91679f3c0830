"""`python -m tricaffe check` passes where the ops are right, and fails where they are not."""

import os
import re

import numpy as np
import pytest
import torch

import tricaffe.jax as tj
import tricaffe.torch as tc
from tests.support.pages import ROOT
from tricaffe import _check
from tricaffe.__main__ import main
from tricaffe._check import in_torch
from tricaffe._check.cases import CASES
from tricaffe.ops import host
from tricaffe.ops.host import LOOPS
from tricaffe.ops.launch import Machine
from tricaffe.ops.launcher import Launcher
from tricaffe.ops.portable import SWITCH
from tricaffe.ops.registry import PRIMITIVES
from tricaffe.torch import _executor

ON_CPU = ["check", "--device", "cpu"]


@pytest.fixture
def two_cases(monkeypatch):
    monkeypatch.setattr(_check, "CASES", [case for case in CASES if case.op in ("power", "tile")])


def rows(capsys):
    return re.findall(
        r"^  ([\w.]+) .*? (kernels|interpreter|formula|CPU loops) .* (ok|FAILED)$", capsys.readouterr().out, re.M
    )


def test_every_function_has_a_row():
    assert {case.op for case in CASES} == {*tc.__all__, *(f"optim.{x}" for x in tc.optim.__all__)} - {"nn", "optim"}
    reached = {case.primitive for case in CASES} | {"label_cosine" for case in CASES if "curriculum" in case.options}
    assert reached == {name for name in PRIMITIVES if not name.endswith("_backward")}


@pytest.mark.parametrize(
    ("framework", "cases"), [("torch", CASES), ("jax", [x for x in CASES[::3] if x.in_jax])], ids=["torch", "jax"]
)
def test_it_passes_and_names_each_path(framework, cases, monkeypatch, capsys):
    """JAX is slow to compile, and test_package.py runs all of its cases."""
    monkeypatch.setattr(_check, "CASES", cases)
    assert main([*ON_CPU, "--framework", framework]) == 0
    wanted = [(case.op, "CPU loops" if case.primitive in LOOPS else "formula", "ok") for case in cases]
    assert rows(capsys) == wanted


@pytest.mark.slow
def test_it_passes_on_every_kernel_in_both_types(kernels, monkeypatch, capsys):
    ran, launch, errors = {}, Launcher.__call__, _check.errors

    def recorded(runner, case, dtype):
        names = ran.setdefault(dtype, set())
        monkeypatch.setattr(Launcher, "__call__", lambda x, y: (names.add(x.launch.kernel.fn.__name__), launch(x, y)))
        return errors(runner, case, dtype)

    monkeypatch.setattr(_check, "errors", recorded)
    assert main(["check", "--framework", "torch"]) == 0
    assert {path for _, path, _ in rows(capsys)} == {"interpreter" if kernels == "cpu" else "kernels"}
    source = "".join(path.read_text() for path in (ROOT / "ops").rglob("*kernels.py"))
    every = set(re.findall(r"^def (\w+_kernel)\(", source, re.M))
    assert (
        ran == {dtype: every - ({"loss_boost_kernel"} if dtype != "float16" else set()) for dtype in ran}
        and len(ran) == 2
    )


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.op} {case.variant}")
def test_no_case_is_near_a_tie(case):
    """Inputs that move by several times float32's rounding leave the results close."""
    runner, random = in_torch.Runner("cpu"), np.random.default_rng(0)
    for dtype in _check.TOLERANCES:
        arrays = [x.astype(dtype) if x.dtype == "float64" else x for x in case.arrays()]
        results = []
        for noise in (0, 2e-6, 2e-6, 2e-6):
            moved = [x if x.dtype.kind == "i" else x * (1 + noise * random.uniform(0, 1, x.shape)) for x in arrays]
            forward, backward = runner.reference(case, moved)
            results.append([*forward, *backward])
        assert all(_check._error(x, y) < 1e-3 for other in results[1:] for x, y in zip(other, results[0], strict=True))


def _raise(x):
    raise RuntimeError("no kernel image " + "and so on " * 500)


@pytest.mark.parametrize(
    ("primitive", "spoil", "message"),
    [
        ("power", lambda x: x[-1, -1].mul_(1.001), "float32 forward"),
        ("power_backward", lambda x: x.mul_(1.001), "float32 backward"),
        ("power_backward", lambda x: x.dtype == torch.bfloat16 and x.mul_(1.1), "bfloat16 backward"),
        ("power", lambda x: x[3, 5].fill_(torch.nan), "forward: off by nan"),
        ("power", _raise, "RuntimeError: no kernel image"),
    ],
    ids=["forward", "backward", "16-bit", "NaN", "raises"],
)
def test_a_planted_fault_fails_its_row_alone(two_cases, monkeypatch, capsys, primitive, spoil, message):
    run = _executor.Prepared._run_formula

    def spoiled(op, *arguments):
        results = run(op, *arguments)
        if op.primitive.name == primitive:
            spoil(results[0])
        return results

    monkeypatch.setattr(_executor.Prepared, "_run_formula", spoiled)
    assert main([*ON_CPU, "--framework", "torch"]) == 1
    out = capsys.readouterr().out
    assert message in out and len(out) < 2000
    assert re.search(r"^  power .* FAILED$", out, re.M) and re.search(r"^  tile .* ok$", out, re.M)


@pytest.mark.parametrize(("name", "message"), [("roi_align", "forward"), ("roi_align_backward", "backward")])
def test_wrong_loops_fail_in_both_frameworks(monkeypatch, capsys, name, message):
    run = host.run

    def spoiled(primitive, options, outputs, *rest):
        run(primitive, options, outputs, *rest)
        outputs[0][...] *= 2 if primitive == name else 1

    monkeypatch.setattr(host, "run", spoiled)
    monkeypatch.setattr(_check, "CASES", [case for case in CASES if case.op == "roi_align_rotated"])
    assert main(ON_CPU) == 1
    out = capsys.readouterr().out
    assert out.count(f"float32 {message}") == out.count("float32 forward") + out.count("float32 backward") == 2


@pytest.mark.parametrize(("api", "framework"), [(tc, "torch"), (tj, "jax")])
def test_only_the_reference_is_float64_and_portable(two_cases, monkeypatch, api, framework):
    seen, power = set(), api.power

    def recorded(x, **options):
        seen.add((str(x.dtype).removeprefix("torch."), SWITCH.on))
        return power(x, **options)

    monkeypatch.setattr(api, "power", recorded)
    assert main([*ON_CPU, "--framework", framework]) == 0
    assert seen == {("float64", True), ("float32", False), ("bfloat16", False)}


def test_a_gpu_without_bfloat16_gets_float16(monkeypatch, capsys):
    monkeypatch.setattr(_executor, "machine_of", lambda device: Machine("sm_75"))
    assert main([*ON_CPU, "--framework", "torch"]) == 0
    out = capsys.readouterr().out
    assert " float16" in out and "bfloat16" not in out


def test_tf32_is_off_while_it_runs(two_cases, monkeypatch, request):
    seen, run = set(), _executor.Prepared._run_formula
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    request.addfinalizer(lambda: setattr(matmul, "fp32_precision", before))
    monkeypatch.setattr(
        _executor.Prepared,
        "_run_formula",
        lambda *x: seen.add(_executor.machine_of(torch.device("cpu")).allow_tf32) or run(*x),
    )
    assert main([*ON_CPU, "--framework", "torch"]) == 0
    assert seen == {False} and matmul.fp32_precision == "tf32"


def test_jax_keeps_a_cpu_and_leaves_the_gpu_s_memory(two_cases, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "true")
    main([*ON_CPU, "--framework", "torch"])
    assert (os.environ["JAX_PLATFORMS"], os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"]) == ("cuda,cpu", "false")


def test_a_missing_device_fails_once_in_each_framework(capsys):
    assert main(["check", "--device", "cuda:99"]) == 1
    assert capsys.readouterr().out.count("FAILED to start on cuda:99") == 2


def test_it_names_the_c_compiler_or_what_is_missing(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    assert in_torch.build_tools().startswith("NO C COMPILER: Triton needs one on a GPU, and found no gcc or clang")
    (tmp_path / "clang").touch(0o755)
    monkeypatch.setattr("sysconfig.get_path", lambda name: tmp_path)
    assert "NO Python.h" in in_torch.build_tools()
    (tmp_path / "Python.h").touch()
    assert in_torch.build_tools() == f"C compiler, for Triton: {tmp_path / 'clang'}"
    monkeypatch.setenv("CC", "icc")
    assert "found no icc" in in_torch.build_tools()
