"""The class-sharded loss and search, on several host devices."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import P

import tricaffe.jax as tj
from tests.autograd.torch.nn.sharded_worker import plain_loss
from tests.support import reference


def host_mesh(**sizes):
    devices = jax.devices("cpu")[: np.prod(list(sizes.values()))]
    return jax.sharding.Mesh(np.reshape(devices, list(sizes.values())), tuple(sizes))


def jax_problem(devices, classes, sub_centers=1):
    """Embeddings, the weight padded with NaN, per-row margins and the scale; then the labels."""
    rng = np.random.default_rng(classes)
    weight = rng.normal(size=(-(-classes // devices) * devices * sub_centers, 12))
    weight[classes * sub_centers :] = np.nan
    labels = rng.integers(classes, size=2 * devices)
    labels[:3] = 0, -100, classes - 1
    return (rng.normal(size=(len(labels), 12)), weight, rng.uniform(0.1, 0.9, len(labels)), np.float64(20)), labels


def plain_gradients(inputs, labels, classes, upstream=1.0, **options):
    embeddings, weight, margin, scale = leaves = [torch.tensor(x, requires_grad=True) for x in inputs]
    centres = weight[: classes * options.get("sub_centers", 1)]
    loss = plain_loss(embeddings, centres, torch.tensor(labels), margin, scale=scale, **options)
    grads = torch.autograd.grad((loss * torch.tensor(upstream, dtype=torch.float64)).sum(), leaves)
    return [x.detach().numpy() for x in (loss, *grads)]


def device_loss(axis, embeddings, weight, margin, scale, labels, **options):
    return tj.sharded_margin_cross_entropy(embeddings, weight, labels, margin, axis_name=axis, scale=scale, **options)


def mapped(mesh, axis, check_vma=True, **options):
    return jax.shard_map(
        functools.partial(device_loss, axis, **options),
        mesh=mesh,
        in_specs=(P(axis), P(axis), P(axis), P(), P(axis)),
        out_specs=P(axis) if options.get("reduction") == "none" else P(),
        check_vma=check_vma,
    )


def value_and_gradients(function, inputs, labels, upstream=1.0):
    @jax.jit
    def run(*inputs):
        loss, pull_back = jax.vjp(lambda *inputs: function(*inputs, labels), *inputs)
        return loss, *pull_back(jnp.asarray(upstream, loss.dtype))

    return run(*inputs)


def assert_same(actual, expected):
    for x, y in zip(actual, expected, strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-9, atol=1e-11)


@pytest.fixture
def x64():
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)  # the context manager does not reach the callbacks' threads
    yield
    jax.config.update("jax_enable_x64", before)


@pytest.mark.parametrize(
    ("devices", "classes", "options"),
    [
        (2, 10, {}),
        (4, 5, {"sub_centers": 2, "label_smoothing": 0.1, "reduction": "none"}),  # shards of 2, 2, 1 and 0 classes
    ],
)
def test_equals_one_device(device, x64, devices, classes, options):
    inputs, labels = jax_problem(devices, classes, options.get("sub_centers", 1))
    upstream = np.linspace(0.5, 2, len(labels)) if options else 1.5
    function = mapped(host_mesh(x=devices), "x", num_classes=classes if classes % devices else None, **options)
    actual = value_and_gradients(function, inputs, labels, upstream)
    assert_same(actual, plain_gradients(inputs, labels, classes, upstream, **options))


@pytest.mark.parametrize(("sizes", "axis", "check_vma"), [({"x": 2, "y": 2}, ("x", "y"), True), ({"x": 3}, "x", False)])
def test_two_axes_and_unchecked_types(x64, sizes, axis, check_vma):
    mesh, options = host_mesh(**sizes), {"fallback": "easy", "cos_margin": 0.1, "reduction": "sum"}
    inputs, labels = jax_problem(mesh.size, 23)
    actual = value_and_gradients(mapped(mesh, axis, check_vma, num_classes=23, **options), inputs, labels)
    assert_same(actual, plain_gradients(inputs, labels, 23, **options))


def test_gradient_inside_the_map_with_replicas_of_the_weight(x64):
    inputs, labels = jax_problem(4, 7)

    def loss(*arguments):
        return jax.lax.psum(device_loss("x", *arguments, num_classes=7, reduction="sum"), "replica")

    specs = P(("replica", "x")), P("x"), P(("replica", "x")), P()
    step = jax.shard_map(
        jax.value_and_grad(loss, (0, 1, 2, 3)),
        mesh=host_mesh(replica=2, x=2),
        in_specs=(*specs, specs[0]),
        out_specs=(P(), specs),
    )
    value, grads = jax.jit(step)(*inputs, labels)
    assert_same((value, *grads), plain_gradients(inputs, labels, 7, reduction="sum"))


@pytest.mark.parametrize("transform", ["pmap", "unchecked"])
def test_gradient_inside_an_unchecked_map_is_scaled_as_with_psum(x64, transform):
    inputs, labels = jax_problem(2, 10)

    def step(*arguments):
        *split, by_scale = jax.grad(functools.partial(device_loss, "x"), (0, 1, 2, 3))(*arguments)
        return *(x / jax.lax.axis_size("x") for x in split), jax.lax.pmean(by_scale, "x")

    if transform == "pmap":
        parts = [x.reshape(2, -1, *x.shape[1:]) if x.ndim else x for x in (*inputs, labels)]
        run = jax.pmap(step, "x", in_axes=(0, 0, 0, None, 0), out_axes=(0, 0, 0, None), devices=jax.devices("cpu")[:2])
        grads = [np.reshape(np.asarray(grad), x.shape) for grad, x in zip(run(*parts), inputs, strict=True)]
    else:
        specs = P("x"), P("x"), P("x"), P()
        run = jax.shard_map(step, mesh=host_mesh(x=2), in_specs=(*specs, P("x")), out_specs=specs, check_vma=False)
        grads = jax.jit(run)(*inputs, labels)
    assert_same(grads, plain_gradients(inputs, labels, 10)[1:])


@pytest.mark.parametrize(
    ("devices", "classes", "options"),
    [
        (4, 5, {"inter_top_k": 3, "inter_margin": 0.3, "sub_centers": 2}),  # shards of 2, 2, 1 and 0 classes
        (3, 4, {"curriculum": 0.4}),
        (2, 10, {"inter_filter": 0.2}),
    ],
)
def test_rules_and_stats(x64, devices, classes, options):
    subs = options.get("sub_centers", 1)
    inputs, labels = jax_problem(devices, classes, subs)
    function = jax.shard_map(
        functools.partial(device_loss, "x", num_classes=classes, return_stats=True, **options),
        mesh=host_mesh(x=devices),
        in_specs=(P("x"), P("x"), P("x"), P(), P("x")),
        out_specs=(P(), P("x")),
    )
    (loss, stats), grads = jax.jit(jax.value_and_grad(function, (0, 1, 2, 3), has_aux=True))(*inputs, labels[:, None])

    embeddings, weight, margin, scale = leaves = [torch.tensor(x, requires_grad=True) for x in inputs]
    problem = embeddings, weight[: classes * subs], torch.tensor(labels)
    expected = reference.margin_cross_entropy(*problem, margin, scale, **options)
    assert_same((loss, *grads), (expected.detach(), *torch.autograd.grad(expected, leaves)))
    assert_same((stats.label_cosine, stats.rival_cosine, stats.rival), reference.stats(*problem, subs))


@pytest.mark.parametrize(("sizes", "classes", "subs", "k"), [({"x": 2, "y": 2}, 5, 2, 5), ({"x": 2}, 23, 1, 4)])
def test_top_k(device, x64, sizes, classes, subs, k):
    """With a tie across shards, a NaN centre, a NaN embedding, and padding that would win."""
    mesh, axis = host_mesh(**sizes), tuple(sizes)
    (embeddings, weight, _, _), _ = jax_problem(mesh.size, classes, subs)
    weight[0] = weight[classes * subs - 1] = embeddings[0] = np.eye(12)[0]
    weight[subs], embeddings[1], weight[classes * subs :] = np.nan, np.nan, embeddings[2]

    def search(k, exclude=None):
        def function(embeddings, weight, exclude):
            options = {"axis_name": axis, "num_classes": classes, "sub_centers": subs, "exclude": exclude}
            return tj.sharded_cosine_top_k(embeddings, weight, k, **options)

        mapped = jax.shard_map(function, mesh=mesh, in_specs=P(axis), out_specs=P(axis))
        return jax.jit(mapped)(embeddings, weight, exclude)

    problem = torch.tensor(embeddings), torch.tensor(weight[: classes * subs]), k, subs
    assert_same(search(k), expected := reference.cosine_top_k(*problem))
    exclude = expected[1][:, 0].index_put((torch.tensor([3, -1]),), torch.tensor([-7, classes]))
    expected = reference.cosine_top_k(*problem, exclude)
    expected[0][-1], expected[1][-1] = np.nan, -1
    assert_same(search(k, exclude.numpy()), expected)
    with pytest.raises(ValueError, match=f"k must be at most the number of classes, {classes}"):
        search(classes + 1)


def test_bfloat16_embeddings():
    (embeddings, weight, margin, _), labels = jax_problem(2, 10)
    embeddings = embeddings.astype(jnp.bfloat16)
    actual = value_and_gradients(mapped(host_mesh(x=2), "x"), (embeddings, weight, margin, 4.0), labels)
    expected = plain_gradients((embeddings.astype(float), weight, margin, 4.0), labels, 10)
    assert [x.dtype.name for x in actual[:3]] == ["float32", "bfloat16", "float32"]
    for x, y in zip(actual, expected, strict=True):
        assert np.linalg.norm(np.asarray(x, float) - y) < 2**-7 * np.linalg.norm(y)


def test_ignored_and_bad_labels(x64, monkeypatch):
    inputs, labels = jax_problem(2, 9)
    function = mapped(host_mesh(x=2), "x", num_classes=9)
    run = jax.jit(jax.value_and_grad(function, (0, 1, 2, 3)))
    assert not any(np.any(x) for x in jax.tree.leaves(run(*inputs, np.full_like(labels, -1))))
    bad, ignored = (np.append(labels[:-1], last) for last in (9, -1))  # class 9 is padding
    loss, grads = run(*inputs, bad)
    assert np.isnan(loss)
    assert_same(grads, plain_gradients(inputs, ignored, 9)[1:])
    assert np.isnan(jax.jit(function)(*inputs, np.uint64([0, 1, 2, 2**64 - 1])))

    monkeypatch.setenv("TRICAFFE_CHECK", "1")
    checked = jax.jit(mapped(host_mesh(x=2), "x", num_classes=9))
    # JAX keeps a failed callback per thread, and would raise it again in later tests and at exit.
    with ThreadPoolExecutor(1) as thread, pytest.raises(Exception, match="below 9, got 9 in row 3"):
        thread.submit(lambda: checked(*inputs, bad).block_until_ready()).result()


def test_bad_arguments():
    inputs, labels = jax_problem(2, 10)
    with pytest.raises(ValueError, match="axis_name must name an axis"):
        device_loss("x", *inputs, labels)
    with pytest.raises(ValueError, match="num_classes must be from 1 to 10, got 11"):
        jax.eval_shape(mapped(host_mesh(x=2), "x", num_classes=11), *inputs, labels)
    with pytest.raises(ValueError, match=r"labels must have shape \[2\], got \[1\]"):
        jax.eval_shape(mapped(host_mesh(x=2), "x"), *inputs, labels[:2])
