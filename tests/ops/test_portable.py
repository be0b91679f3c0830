"""`portable()`, and the formulas on devices that are not here. The contract suite checks their values."""

import re
import subprocess
import sys
import threading

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tricaffe
import tricaffe.torch as tc
from tests.support.cases import BY_NAME, CASES
from tests.support.frontends import NchwJax, Recorder, assert_close, differentiate, expected, jax_on, to_jax, to_torch
from tricaffe.ops.registry import PRIMITIVES
from tricaffe.torch import _arrays

every_case = pytest.mark.parametrize("case", CASES, ids=str)


class Model(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.call = case.call

    def forward(self, *inputs):
        return self.call(tc, *inputs)


def _resized(case, dtype=torch.float64):
    """Other rows than the case's own, and other maps."""
    inputs = [x[torch.arange(13) % 5] if i in case.rows else x for i, x in enumerate(case.inputs(dtype))]
    return [x[..., 1:, 2:].contiguous() if x.ndim >= 4 and 0 not in case.rows else x for x in inputs]


def _dynamic(case, row, side):
    return [
        {0: row} if i in case.rows else {axis: side(i, axis) for axis in range(2, x.ndim)} if x.ndim >= 4 else None
        for i, x in enumerate(case.inputs())
    ]


def _check(function, case, inputs):
    results = differentiate(None, lambda _, *x: function(*x), inputs, case.leaves)
    for actual, wanted in zip(results, expected(case.call, inputs, case.leaves), strict=True):
        assert_close(actual, wanted)


@every_case
def test_a_trace_names_no_op_of_ours_and_fixes_no_size(case):
    with tricaffe.portable():
        traced = torch.jit.trace(Model(case), tuple(case.inputs()), check_trace=False)
    assert "tricaffe::" not in str(traced.inlined_graph)
    with torch.jit.optimized_execution(False):
        _check(traced, case, _resized(case))


@pytest.mark.slow
def test_exported_graphs_take_other_sizes_and_run_without_tricaffe(tmp_path):
    dynamic = torch.export.Dim.DYNAMIC
    for case in CASES:
        with tricaffe.portable():
            shapes = (tuple(_dynamic(case, dynamic, lambda *_: dynamic)),)
            program = torch.export.export(Model(case), tuple(case.inputs()), dynamic_shapes=shapes)
        _check(program.module(), case, _resized(case))
        torch.export.save(program, tmp_path / f"{case}.pt2")
        torch.save((_resized(case), expected(case.call, _resized(case), 0)[0]), tmp_path / f"{case}.pt")
    script = """
import pathlib, sys, torch
sys.modules["tricaffe"] = None
for path in pathlib.Path().glob("*.pt"):
    inputs, wanted = torch.load(path)
    torch.testing.assert_close(torch.export.load(path.with_suffix(".pt2")).module()(*inputs), wanted)
    print(path)
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert len(result.stdout.split()) == len(CASES), result.stderr[-2000:]


@every_case
def test_torch_compile_follows_the_switch(case):
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(Model(case), backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True)
    _check(compiled, case, case.inputs())
    with tricaffe.portable():
        _check(compiled, case, case.inputs())
    _check(compiled, case, case.inputs())
    assert ["tricaffe" in code for code in graphs] == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["power_fraction", "one_hot", "cosin_add_m", "caffe", "multiscale", "loss"])
def test_dynamic_shapes_compile_once(name):
    case = BY_NAME[name]
    torch.compiler.reset()
    compiled = torch.compile(Model(case), backend="eager", fullgraph=True, dynamic=True)
    with tricaffe.portable():
        _check(compiled, case, _resized(case))
        with torch.compiler.set_stance("fail_on_recompile"):
            _check(compiled, case, [x[:12] if i in case.rows else x for i, x in enumerate(_resized(case))])


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("name", ["cosin_add_m", "loss", "roi_align", "tile"])
def test_a_filtered_batch_compiles_whole(name, portable, request):
    case, keep = BY_NAME[name], torch.tensor([True, False, True, True, False])

    def filtered(*inputs):
        return [x[keep] if i in case.rows else x for i, x in enumerate(inputs)]

    torch.compiler.reset()
    compiled = torch.compile(lambda *x: case.call(tc, *filtered(*x)), backend="aot_eager", fullgraph=True)
    with tricaffe.portable() if portable else torch.enable_grad():
        results = differentiate(None, lambda _, *x: compiled(*x), case.inputs(), case.leaves)
    wanted = expected(lambda api, *x: case.call(api, *filtered(*x)), case.inputs(), case.leaves)
    for actual, exact in zip(results, wanted, strict=True):
        assert_close(actual, exact)


def test_the_switch_nests_is_per_thread_and_turns_checks_off():
    def ops_called():
        with Recorder() as recorder:
            tc.power(torch.ones(1), 2.0)
        found.append(len(recorder.calls))

    found = []
    with pytest.raises(KeyError), tricaffe.portable():
        with tricaffe.portable():
            ops_called()
        ops_called()
        (thread := threading.Thread(target=ops_called)).start()
        thread.join()
        assert tc.angular_margin(torch.zeros(1, 2), torch.tensor([2])).isnan().all()
        with pytest.raises(ValueError, match=r"labels must have shape \[3\], got \[1\]"):
            tc.angular_margin(torch.zeros(3, 2), torch.tensor([0]))
        raise KeyError
    ops_called()
    assert found == [0, 0, 1, 1]


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_shapes_that_would_depend_on_the_boxes_raise(framework):
    x, boxes = torch.ones(1, 1, 4, 4), torch.ones(1, 6)
    api, x, boxes = (tc, x, boxes) if framework == "torch" else (NchwJax(), x.numpy(), boxes.numpy())
    with tricaffe.portable():
        with pytest.raises(ValueError, match="sampling_ratio must be above 0"):
            api.roi_align(x, boxes[:, :5], 2, reduction="max")
        with pytest.raises(ValueError, match="sampling_ratio must be above 0"):
            api.roi_align_rotated(x, boxes, 2)


class _Types(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.seen |= {x.dtype for x in torch.utils._pytree.tree_leaves(result) if isinstance(x, torch.Tensor)}
        return result


@every_case
def test_formulas_need_no_float64_and_no_value_on_the_host(case):
    """A meta tensor has no values to read, and may not be mixed with one on the CPU."""
    inputs = case.inputs(torch.float32, "meta")
    with Recorder() as recorder:
        differentiate(tc, case.call, inputs, case.leaves)
    with _Types() as types:
        for op, arguments in recorder.calls:
            primitive = PRIMITIVES[op.name().removeprefix("tricaffe::")]
            schema = tc._schema.Schema(primitive)
            given = [x if x is None or x.is_meta else x.float().to("meta") for x in schema.inputs(arguments)]
            primitive.formula(_arrays.InOp(on_cpu=False), schema.options(arguments), *given)
        with tricaffe.portable():
            differentiate(tc, case.call, inputs, case.leaves)
    assert torch.float32 in types.seen and torch.float64 not in types.seen


def test_without_triton_the_error_names_portable(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setitem(sys.modules, "tricaffe.ops.power.plan", None)
    with pytest.raises(RuntimeError, match=r"needs Triton.*portable"):
        tc.power(torch.ones(3), 1.2345)


@pytest.mark.slow
def test_large_calls_work_as_python_shuts_down():
    script = """
import atexit, threading, torch, tricaffe.torch as tc

def work():
    x = torch.ones(1, 128, 128, 128)
    crops = tc.roi_align(x, torch.tensor([[0.0, 0, 0, 99, 99]]).repeat(300, 1), 7, 1.0, 2)
    print(tc.power(x, 2.0).mean().item(), round(crops.mean().item(), 3))

torch.set_num_threads(2)
atexit.register(work)
threading.Thread(target=lambda: (threading.main_thread().join(), work())).start()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert result.stdout.split() == ["1.0"] * 4, result.stderr[-2000:]


def _jax_step(jax, case):
    def step(*arrays):
        return jax.value_and_grad(lambda *x: jax.numpy.sin(case.call(NchwJax(), *x)).sum(), range(case.leaves))(*arrays)

    return jax.jit(step)


def _jax_inputs(inputs):
    return [to_jax(x if x.is_floating_point() else x.int()) for x in inputs]


@every_case
def test_jax_lowers_for_a_tpu_without_float64_or_callbacks(case):
    with jax_on("cpu", x64=False) as jax:
        traced = _jax_step(jax, case).trace(*_jax_inputs(case.inputs(torch.float32)))
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "stablehlo" in text and not re.search("custom_call|f64", text)


@every_case
def test_jax_export_with_symbolic_sizes(case):
    with jax_on("cpu") as jax:
        scope, inputs = jax.export.SymbolicScope(), _jax_inputs(case.inputs())
        sizes = _dynamic(case, "rows", lambda i, axis: f"side{i}_{axis}")
        specs = [
            ", ".join((named or {}).get(axis, "_") for axis in range(x.ndim))
            for named, x in zip(sizes, inputs, strict=True)
        ]
        shapes = [
            jax.ShapeDtypeStruct(jax.export.symbolic_shape(spec, scope=scope, like=x.shape), x.dtype)
            for spec, x in zip(specs, inputs, strict=True)
        ]
        step = _jax_step(jax, case)
        assert "tricaffe" in str(jax.make_jaxpr(step)(*inputs))
        with tricaffe.portable():
            assert "tricaffe" not in str(jax.make_jaxpr(step)(*inputs))
            stored = jax.export.export(step)(*shapes).serialize()
        results = jax.export.deserialize(stored).call(*_jax_inputs(_resized(case)))
    wanted = expected(lambda api, *x: case.call(api, *x).sin().sum(), _resized(case), case.leaves, torch.tensor(1.0))
    for actual, exact in zip(jax.tree.leaves(results), wanted, strict=True):
        assert_close(to_torch(actual), exact)


@pytest.mark.parametrize("case", [case for case in CASES if 0 in case.rows], ids=str)
def test_jax_exports_all_but_roi_align_as_it_is(case):
    """No callback, which the compilation cache refuses too."""
    with jax_on("cpu", x64=False) as jax:
        exported = jax.export.export(_jax_step(jax, case))(*_jax_inputs(case.inputs(torch.float32)))
    assert "callback" not in exported.mlir_module()


@pytest.mark.parametrize("kind", ["Explicit", "Auto"])
@pytest.mark.parametrize("name", ["power", "tile", "one_hot", "cosin_add_m", "loss"])
def test_a_jax_formula_keeps_its_inputs_sharding(name, kind):
    case = BY_NAME[name]
    with jax_on("cpu") as jax:
        mesh = jax.make_mesh((2,), ("rows",), (getattr(jax.sharding.AxisType, kind),), devices=jax.devices("cpu")[:2])
        by_rows, whole = jax.NamedSharding(mesh, jax.P("rows")), jax.NamedSharding(mesh, jax.P())
        inputs = [
            jax.device_put(to_jax(x[:4]), by_rows) if i in case.rows else jax.device_put(to_jax(x), whole)
            for i, x in enumerate(case.inputs())
        ]

        def both(x, *others):
            out, pull_back = jax.vjp(lambda x: case.call(NchwJax(), x, *others), x)
            return out, *pull_back(out)

        with jax.set_mesh(mesh):
            compiled = jax.jit(both).lower(*inputs).compile()
            results = compiled(*inputs)
    assert all(x.sharding.is_equivalent_to(by_rows, x.ndim) for x in results)
    assert "all-gather" not in compiled.as_text()


@pytest.mark.parametrize("name", ["volume", "maximum", "rotated"])
def test_backward_inside_portable_after_a_forward_outside(name):
    import jax

    from tests.support import cases, frontends

    inputs = cases.BY_NAME[{"maximum": "roi_align"}.get(name, name)].inputs(torch.float32)
    op = {"volume": "roi_align_3d", "maximum": "roi_align", "rotated": "roi_align_rotated"}[name]

    def call(api, x, boxes):
        return getattr(api, op)(x, boxes, 2, 0.5, **{"reduction": "max"} if name == "maximum" else {})

    out = call(tc, inputs[0].requires_grad_(), inputs[1])
    x, boxes, grad = map(frontends.to_jax, (*inputs, torch.ones_like(out)))
    _, pull_back = jax.vjp(lambda x: call(frontends.NchwJax(), x, boxes), x)
    with tricaffe.portable():
        found = torch.autograd.grad(out.sum(), inputs[0])[0], frontends.to_torch(pull_back(grad)[0])
    for result in found:
        frontends.assert_close(result, frontends.expected(call, inputs, 1, torch.ones_like)[1])
