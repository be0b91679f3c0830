"""The custom ops under PyTorch's transforms. These exercise the rules, so most run on the quicker CPU path."""

import functools
import io
from pathlib import Path

import pytest
import torch
from torch import func

import tricaffe.torch as tc
from tests.support import reference
from tests.support.cases import BY_NAME, CASES, uniform
from tests.support.frontends import Recorder, assert_close, differentiate, expected
from tests.support.switches import HAS_GPU

DEVICE = "cuda" if HAS_GPU else "cpu"
every_case = pytest.mark.parametrize("case", CASES, ids=str)
smooth_cases = pytest.mark.parametrize("case", [case for case in CASES if case.forward_mode], ids=str)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def _closed(api, case, device):
    """The case as a function of its differentiable inputs, and those inputs."""
    inputs = case.inputs(device=device)
    return lambda *leaves: case.call(api, *leaves, *inputs[case.leaves :]), tuple(inputs[: case.leaves])


def _compare(case, transform, device=DEVICE):
    ours, truth = (transform(*_closed(api, case, where)) for api, where in ((tc, device), (reference, "cpu")))
    for actual, wanted in zip(*map(torch.utils._pytree.tree_leaves, (ours, truth)), strict=True):
        assert_close(actual, wanted, 1e-9)


def _directions(leaves):
    return tuple(torch.cos(torch.arange(x.numel()).double() * 1.7).reshape(x.shape).to(x) for x in leaves)


def _energy(function):
    return lambda *leaves: function(*leaves).sin().sum()


def _backward(function, leaves, create_graph=False):
    leaves = [x.requires_grad_() for x in leaves]
    return torch.autograd.grad(_energy(function)(*leaves), leaves, create_graph=create_graph, materialize_grads=True)


def _hessian_product(function, leaves):
    grads = _backward(function, leaves, create_graph=True)
    along = sum((g * v).sum() for g, v in zip(grads, _directions(leaves), strict=True))
    return torch.autograd.grad(along, leaves, materialize_grads=True)


@every_case
@pytest.mark.oldest
def test_opcheck(case):
    with Recorder() as recorder:
        differentiate(tc, case.call, case.inputs(torch.float32, DEVICE), case.leaves)
    calls = dict(reversed(recorder.calls))
    assert len(recorder.calls) >= 2, "forward and backward each call an op"
    for op, args in calls.items():
        once = op is torch.ops.tricaffe.margin_cross_entropy_backward.default

        def fresh(x, once=once):
            return x.detach().requires_grad_(x.is_floating_point() and not once)

        # The compiler's part of opcheck is slow, and `test_dynamic_shapes_compile_once` covers it.
        checks = "test_schema", "test_autograd_registration", "test_faketensor"
        torch.library.opcheck(op, torch.utils._pytree.tree_map_only(torch.Tensor, fresh, args), test_utils=checks)


@every_case
@pytest.mark.oldest
def test_func_grad(case):
    function, leaves = _closed(tc, case, DEVICE)
    grads = func.grad(_energy(function), tuple(range(case.leaves)))(*leaves)
    for actual, wanted in zip(grads, _backward(*_closed(reference, case, "cpu")), strict=True):
        assert_close(actual, wanted)


@smooth_cases
def test_dual_tensors(case):
    function, leaves = _closed(tc, case, DEVICE)
    truth, exact = _closed(reference, case, "cpu")
    wanted = torch.autograd.functional.jvp(truth, exact, _directions(exact))[1]
    with torch.autograd.forward_ad.dual_level():
        out = function(*map(torch.autograd.forward_ad.make_dual, leaves, _directions(leaves)))
        assert_close(torch.autograd.forward_ad.unpack_dual(out).tangent, wanted)


def test_second_derivatives_by_the_boxes_on_the_kernels(kernels, backward_kernel):
    def call(api, x, rois):
        return api.roi_align(x, rois[:1], 1, 0.5, 1, interpolation="bicubic", box_grad=True)

    case = BY_NAME["roi_box_grad"]
    _compare(type(case)("few", lambda: [uniform(1, 2, 8, 12), case.make()[1]], call, 2), _hessian_product, kernels)


def test_the_loss_refuses_what_it_cannot_do():
    function, leaves = _closed(tc, BY_NAME["loss"], DEVICE)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        func.jvp(function, leaves, leaves)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        _hessian_product(function, leaves)


def test_vmap_keeps_a_bad_batch_index_bad(unchecked):
    rois = torch.tensor([[1.0, 0, 0, 2, 2]])
    assert func.vmap(lambda x: tc.roi_align(x, rois, 1))(torch.ones(2, 1, 1, 3, 3)).isnan().all()


@pytest.mark.slow
def test_inductor_forward_and_backward():
    """All cases share one graph, since inductor takes long to start."""
    inputs = [[x.requires_grad_(i < case.leaves) for i, x in enumerate(case.inputs(device=DEVICE))] for case in CASES]
    compiled = torch.compile(lambda: [case.call(tc, *x) for case, x in zip(CASES, inputs, strict=True)], fullgraph=True)
    outputs = compiled()
    torch.autograd.backward(outputs, [torch.ones_like(out) for out in outputs])
    for case, given, out in zip(CASES, inputs, outputs, strict=True):
        wanted = expected(case.call, given, case.leaves, torch.ones(out.shape))
        for actual, exact in zip((out.detach(), *(x.grad for x in given[: case.leaves])), wanted, strict=True):
            assert_close(actual, exact)


def _may_compile(allowed):
    return torch.compiler.set_stance("default" if allowed else "fail_on_recompile")


@every_case
def test_dynamic_shapes_compile_once(case):
    compiled = torch.compile(functools.partial(case.call, tc), backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (13, 4, 17):
        inputs = [x[torch.arange(rows) % 5] if i in case.rows else x for i, x in enumerate(case.inputs(device=DEVICE))]
        with _may_compile(rows == 13):
            results = differentiate(None, lambda _, *x: compiled(*x), inputs, case.leaves)
        for actual, wanted in zip(results, expected(case.call, inputs, case.leaves), strict=True):
            assert_close(actual, wanted)


@pytest.mark.parametrize("op", ["angular_margin", "cosin_add_m"])
@pytest.mark.parametrize(("kind", "compiles"), [(float, 2), (lambda m: torch.tensor(m, dtype=torch.float64), 1)])
def test_a_changing_margin_does_not_recompile(op, kind, compiles):
    compiled = torch.compile(getattr(tc, op), backend="aot_eager", fullgraph=True)
    cosine, labels = BY_NAME["cosin_add_m"].inputs(device=DEVICE)
    for step in range(1, 12):
        wanted = getattr(reference, op)(cosine.cpu(), labels.cpu(), step / 20)
        with _may_compile(step <= compiles):
            assert_close(compiled(cosine, labels, kind(step / 20)), wanted)


def test_jvp_inside_a_compiled_graph():
    x = uniform(4).to(DEVICE)
    slope = torch.compile(
        lambda x: func.jvp(lambda v: tc.power(v, 3), (x,), (torch.ones_like(x),))[1], backend="aot_eager"
    )
    assert_close(slope(x), 3 * x**2)


@every_case
@pytest.mark.oldest
def test_export_save_and_load(case):
    class Model(torch.nn.Module):
        def forward(self, inputs):
            return case.call(tc, *inputs)

    inputs, file, rows = case.inputs(device=DEVICE), io.BytesIO(), torch.export.Dim.DYNAMIC
    shapes = ([{0: rows} if i in case.rows else None for i in range(len(inputs))],)
    torch.export.save(torch.export.export(Model(), (inputs,), dynamic_shapes=shapes), file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    inputs = [x[:4] if i in case.rows else x for i, x in enumerate(inputs)]
    results = differentiate(None, lambda _, *x: loaded(list(x)), inputs, case.leaves)
    for actual, wanted in zip(results, expected(case.call, inputs, case.leaves), strict=True):
        assert_close(actual, wanted)


@smooth_cases
def test_autocast_changes_and_copies_nothing(case):
    inputs = case.inputs(torch.bfloat16, DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16), Recorder() as recorder:
        out = case.call(tc, *inputs)
    assert torch.equal(out, case.call(tc, *inputs))
    assert any(x is inputs[0] for x in torch.utils._pytree.tree_leaves(recorder.calls[0][1]))


def test_a_margin_first_seen_in_inference_mode_still_trains():
    cosine, labels = BY_NAME["cosin_add_m"].inputs(device=DEVICE)
    with torch.inference_mode():
        out = tc.cosin_add_m(cosine, labels, 0.123)
    assert torch.equal(differentiate(tc, lambda api, *x: api.cosin_add_m(*x, 0.123), [cosine, labels], 1)[0], out)


def test_schemas_stay_compatible():
    """Exported graphs name these. schemas.txt holds every schema that was released, so it only ever gains lines."""
    current = {x.name: x for x in torch._C._jit_get_all_schemas() if x.name.startswith("tricaffe::")}
    lines = [x for x in Path(__file__).with_name("schemas.txt").read_text().splitlines() if not x.startswith("#")]
    for line in lines:
        released = torch._C.parse_schema(line.replace("SymInt", "int"))
        today = torch._C.parse_schema(str(current[released.name]).replace("SymInt", "int"))
        assert today.is_backward_compatible_with(released), line
    missing = [str(x) for x in current.values() if str(x) not in lines]
    assert not missing, "append to schemas.txt:\n" + "\n".join(missing)


@pytest.mark.parametrize(
    ("name", "axes"),
    [("loss", [{0: "rows"}, {0: "classes"}, {0: "rows"}]), ("roi_align", [{2: "h", 3: "w"}, {0: "k"}])],
)
def test_size_limits_narrow_no_exported_range(name, axes):
    class Model(torch.nn.Module):
        def forward(self, inputs):
            return BY_NAME[name].call(tc, *inputs)

    inputs, dims = BY_NAME[name].inputs(device=DEVICE), functools.cache(torch.export.Dim)
    shapes = [{axis: dims(label) for axis, label in named.items()} for named in axes]
    exported = torch.export.export(Model(), (inputs,), dynamic_shapes=(shapes,)).module()
    assert torch.equal(exported(inputs), Model()(inputs))
    if name == "roi_align":
        with pytest.raises(ValueError, match="the width of input must be from 1 to"):
            exported([inputs[0][..., :1].expand(-1, -1, -1, 2**23), inputs[1]])


@every_case
def test_vmap_over_nothing(case):
    first, *others = case.inputs(device=DEVICE)
    out = func.vmap(lambda x: case.call(tc, x, *others))(first.new_empty(0, *first.shape))
    assert out.shape == (0, *case.call(tc, first, *others).shape)


def test_the_custom_op_keeps_tangents():
    x = torch.rand(4).double()
    with torch.autograd.forward_ad.dual_level(), torch.no_grad():
        out = torch.ops.tricaffe.power(torch.autograd.forward_ad.make_dual(x, torch.ones_like(x)), 3.0, 1.0, 0.0)
        assert_close(torch.autograd.forward_ad.unpack_dual(out).tangent, 3 * x**2)


class _SizedByAShape(torch.nn.Module):
    def forward(self, x, rois, like):
        n = like.shape[0]
        return (
            tc.roi_align(x, rois, n, 0.5, 2),
            tc.caffe_roi_align(x, rois, (n, 2)),
            tc.tile(x, n),
            tc.bucket_one_hot(x, n),
        )


@pytest.mark.parametrize("how", ["compile", "export"])
def test_an_option_taken_from_a_shape_stays_symbolic(how):
    model, (x, rois) = _SizedByAShape(), BY_NAME["roi_align"].inputs(device=DEVICE)
    traced = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    if how == "export":
        shapes = None, None, {0: torch.export.Dim("n")}
        traced = torch.export.export(model, (x, rois, torch.ones(7)), dynamic_shapes=shapes).module()
    for n in (7, 4, 6):
        with _may_compile(n == 7):
            results = traced(x.requires_grad_(), rois, torch.ones(n))
        wanted = model(x, rois, torch.ones(n))
        torch.testing.assert_close(*((y, torch.autograd.grad([z.sum() for z in y], x)) for y in (results, wanted)))


def test_a_list_of_boxes_marked_unbacked_compiles_once():
    x, rois = BY_NAME["roi_align"].inputs(device=DEVICE)
    compiled = torch.compile(tc.roi_align, backend="aot_eager", fullgraph=True)
    for counts in ([2, 3], [0, 5], [4, 1], [1, 0]):
        boxes = [torch.empty(len(part), 4).to(part).copy_(part) for part in rois[: sum(counts), 1:].split(counts)]
        for part in boxes:
            torch._dynamo.decorators.mark_unbacked(part, 0)
        with _may_compile(counts == [2, 3]):
            assert torch.equal(compiled(x, boxes, 2), tc.roi_align(x, boxes, 2))
