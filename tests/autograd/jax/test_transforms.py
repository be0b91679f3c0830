"""The primitives under JAX's transforms, and their lowering for GPUs."""

import inspect
import sys
import types

import pytest
import torch

import tricaffe.torch as tc
from tests.support import reference
from tests.support.cases import BY_NAME, CASES
from tests.support.frontends import NchwJax, assert_close, expected, jax_on, to_jax, to_torch
from tests.support.switches import HAS_GPU

jax = pytest.importorskip("jax")
jnp, API = jax.numpy, NchwJax()
every_case = pytest.mark.parametrize("case", CASES, ids=str)
smooth_cases = pytest.mark.parametrize("case", [case for case in CASES if case.forward_mode], ids=str)


@pytest.fixture(autouse=True)
def _x64():
    with jax_on("cuda" if HAS_GPU else "cpu"):
        yield


def _step(case):
    return jax.value_and_grad(lambda *x: jnp.sin(case.call(API, *x)).sum(), tuple(range(case.leaves)))


def _expected_step(case, inputs):
    return expected(lambda api, *x: case.call(api, *x).sin().sum(), inputs, case.leaves, torch.tensor(1.0))


def _same(actual, wanted):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(wanted), strict=True):
        assert_close(to_torch(a), b if isinstance(b, torch.Tensor) else to_torch(b), 1e-9)


def test_both_front_ends_have_the_same_signatures():
    import tricaffe.jax as tj

    def shared(function):
        own = ("memory_format", "layout", "deterministic")
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values() if p.name not in own
        ]

    names = set(tc.__all__) - {"nn", "optim"}
    assert names == set(tj.__all__) - {"sharded_cosine_top_k", "sharded_margin_cross_entropy"}
    assert all(shared(getattr(tc, name)) == shared(getattr(tj, name)) for name in names)


def test_the_loss_refuses_what_it_cannot_do():
    case = BY_NAME["loss"]
    embeddings, *rest = map(to_jax, case.inputs())
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(lambda x: case.call(API, x, *rest), (embeddings,), (embeddings,))
    with pytest.raises(NotImplementedError, match="no second derivative"):
        jax.grad(lambda x: _step(case)(x, *rest)[1][0].sum())(embeddings)


@pytest.mark.parametrize(
    "name",  # one for each rule of batching
    ["power", "tile", "one_hot", "angular_margin", "roi_box_grad", "caffe_max", "multiscale", "volume", "loss"],
)
def test_vmap_scan_and_checkpoint(name):
    case = BY_NAME[name]
    inputs, step = [to_jax(x) for x in case.inputs()], _step(case)
    both = [jnp.stack([x, jnp.flip(x, 0) if x.ndim else x * 1.1]) for x in inputs]
    wanted = jax.lax.map(lambda x: step(*x), both)  # a scan
    _same(jax.tree.map(lambda x: x[0], wanted)[1], _expected_step(case, case.inputs())[1:])
    _same(jax.jit(jax.vmap(step))(*both), wanted)

    def mapped_inside(*x):
        return jnp.sin(jax.checkpoint(jax.vmap(lambda *x: case.call(API, *x)))(*x)).sum()

    _same(jax.jit(jax.grad(mapped_inside, tuple(range(case.leaves))))(*both), wanted[1])
    assert jax.eval_shape(step, *inputs)[1][0].shape == inputs[0].shape


@smooth_cases
def test_vmap_is_not_a_loop(case):
    inputs = [to_jax(x) for x in case.inputs()]
    axes = [0 if x.ndim else None for x in inputs]
    text = str(jax.make_jaxpr(jax.vmap(_step(case), axes))(*[jnp.stack([x, x]) if x.ndim else x for x in inputs]))
    assert "tricaffe_" in text
    assert "scan" not in text


@every_case
def test_shard_map_over_the_rows(case):
    """Inputs that the devices share get the sum of their gradients."""
    with jax_on("cpu"):
        mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("rows",))
        inputs = [x[:4] if i in case.rows else x for i, x in enumerate(case.inputs())]
        specs = tuple(jax.P("rows") if i in case.rows else jax.P() for i in range(len(inputs)))
        sharded = jax.shard_map(lambda *x: case.call(API, *x), mesh=mesh, in_specs=specs, out_specs=jax.P("rows"))
        step = jax.value_and_grad(lambda *x: jnp.sin(sharded(*x)).sum(), tuple(range(case.leaves)))
        wanted = _expected_step(case, inputs)
        _same(jax.jit(step)(*map(to_jax, inputs)), wanted)


def test_a_traced_margin_compiles_once():
    cosine, labels = BY_NAME["cosin_add_m"].inputs()
    function = jax.jit(lambda m: API.angular_margin(to_jax(cosine), to_jax(labels), m))
    for margin in (0.1, 0.4):
        _same(function(margin), reference.angular_margin(cosine, labels, margin))
    assert function._cache_size() == 1


@pytest.mark.parametrize("kind", ["Explicit", "Auto"])
@every_case
def test_inputs_sharded_over_a_mesh(case, kind):
    with jax_on("cpu"):
        mesh = jax.make_mesh((2,), ("rows",), (getattr(jax.sharding.AxisType, kind),), devices=jax.devices("cpu")[:2])
        inputs = [x[:4] if i in case.rows else x for i, x in enumerate(case.inputs())]
        wanted, inputs = _expected_step(case, inputs), [*map(to_jax, inputs)]
        specs = [jax.P("rows") if x.ndim and x.shape[0] % 2 == 0 else jax.P() for x in inputs]
        sharded = [jax.device_put(x, jax.NamedSharding(mesh, spec)) for x, spec in zip(inputs, specs, strict=True)]
        _same(jnp.sin(case.call(API, *sharded)).sum(), wanted[0])
        with jax.set_mesh(mesh):
            _same(jax.jit(_step(case))(*sharded), wanted)


@every_case
def test_no_rule_needs_rank_promotion(case):
    inputs = [to_jax(x) for x in case.inputs()]
    with jax.numpy_rank_promotion("raise"):
        strict = jax.jit(_step(case))(*inputs)
    _same(strict, _expected_step(case, case.inputs()))


def test_a_whole_scale_may_be_traced():
    cosine, labels = map(to_jax, BY_NAME["cosin_add_m"].inputs())
    traced = jax.jit(lambda scale: API.angular_margin(cosine, labels, scale=scale))(64)
    _same(traced, API.angular_margin(cosine, labels, scale=64.0))


def test_a_jax_without_buffer_callbacks(monkeypatch):
    case = BY_NAME["caffe_max"]
    with jax_on("cpu"):
        inputs = [to_jax(x) for x in case.inputs()]
        wanted = jax.jit(_step(case))(*inputs)
        monkeypatch.setitem(sys.modules, "jax.experimental.buffer_callback", None)
        lowered = jax.jit(_step(case)).lower(*inputs)
        assert "buffer" not in lowered.as_text()
        _same(lowered.compile()(*inputs), wanted)


@pytest.mark.parametrize(
    ("allowed", "names"),
    [
        (True, ["default", "high", "bfloat16", "tensorfloat32", "TF32_TF32_F32", "BF16_BF16_F32", "F16_F16_F16"]),
        (True, ["BF16_BF16_BF16", "F16_F16_F32", "ANY_F8_ANY_F8_F32", "ANY_F8_ANY_F8_ANY_FAST_ACCUM"]),
        (False, [None, "highest", "float32", "F32_F32_F32", "F64_F64_F64", "TF32_TF32_F32_X3", "BF16_BF16_F32_X3"]),
    ],
)
def test_every_name_of_a_matmul_precision_counts(allowed, names):
    case = BY_NAME["loss"]
    for name in names:
        with jax.default_matmul_precision(name):
            assert f"tf32={allowed}" in str(jax.make_jaxpr(lambda *x: case.call(API, *x))(*map(to_jax, case.inputs())))


def test_the_loss_keeps_one_copy_of_its_scratch_on_a_gpu(monkeypatch):
    """XLA plans the buffers of the GPU's lowering, in which callbacks stand in for the launches."""
    from jax.experimental.buffer_callback import buffer_callback

    from tricaffe.jax import _executor
    from tricaffe.ops.margin_loss import spec
    from tricaffe.ops.registry import PRIMITIVES

    def stand_in(launch, machine, buffers, writes):
        used = {}
        launch.bound(lambda array: used.setdefault(array.slot))
        read = [slot for slot in used if slot in buffers]
        aliases = {read.index(x.slot): i for i, x in enumerate(writes) if x.slot in buffers}
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in writes]
        results = buffer_callback(print, shapes, input_output_aliases=aliases)(*[buffers[slot] for slot in read])
        return {x.slot: result for x, result in zip(writes, results, strict=True)}

    def backward(*arrays):
        options = spec.BackwardOptions(True, True, False, spec.options("linear", False, 1, 0.0, "mean"))
        present = (True,) * 6 + (False,) * 3 + (True,) * 4 + (False,)
        primitive = PRIMITIVES["margin_cross_entropy_backward"]
        return _executor.run_on_gpu(primitive, *arrays, options=options, present=present, tf32=False)

    monkeypatch.setitem(sys.modules, "tricaffe.jax._triton", types.SimpleNamespace(triton_call=stand_in))
    rows, classes = 1024, 2_059_906
    shapes = [((rows, 512), "bfloat16"), ((classes, 512), "bfloat16"), ((rows,), "int32")]
    shapes += [(shape, "float32") for shape in ((), (), (), (rows,), (classes,), (1,), (rows,))]
    with jax_on("cpu"):  # XLA drops barriers before it inserts copies for a CPU, and after it for a GPU
        lowered = jax.jit(backward).lower(*(jax.ShapeDtypeStruct(*x) for x in shapes))
        compiled = lowered.compile({"xla_disable_hlo_passes": "cse_barrier_expander"})
    assert 100e6 < compiled.memory_analysis().temp_size_in_bytes < 170e6
