"""What every general RoI function takes beside float maps and rows of boxes: whole numbers, and batched boxes."""

import contextlib
import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tricaffe
import tricaffe.torch as tc
from tests.support import switches
from tests.support.cases import BOXES, BY_NAME, CUBOIDS, ROTATED, Case, uniform
from tests.support.frontends import NchwJax, assert_close, differentiate, expected, jax_on, to_jax, to_torch, upstream

pytestmark = [pytest.mark.usefixtures("guarded"), pytest.mark.also("torch-formula", "torch-portable")]


def _case(name, op, shape, boxes, **options):
    return Case(name, lambda: [uniform(*shape), boxes], lambda api, *x: getattr(api, op)(*x, 2, 0.5, **options))


GENERAL = [
    *(BY_NAME[name] for name in ("roi_align", "roi_box_grad", "rotated", "multiscale", "turned_pyramid", "volume")),
    _case("adaptive", "roi_align", (2, 9, 10, 19), BOXES),
    _case("maximum", "roi_align", (2, 9, 10, 19), BOXES, sampling_ratio=2, reduction="max"),
    _case("adaptive volume", "roi_align_3d", (2, 1, 2, 3, 5), CUBOIDS / torch.tensor([1.0, *[3] * 6])),
]
every_case = pytest.mark.parametrize("case", GENERAL, ids=str)


def of_whole_numbers(case, dtype):
    inputs = case.inputs(torch.float32)
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    maps = [((x / 1.9 + 0.5) * (high - low) + low).round().to(dtype) for x in inputs[: case.data]]
    return maps, inputs[case.data]


@every_case
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bool, torch.int16, torch.uint16], ids=str)
def test_whole_numbers_give_what_their_values_would(front, case, dtype):
    maps, boxes = of_whole_numbers(case, dtype)
    leaves = case.leaves - case.data  # the boxes, if they have a gradient

    def call(api, boxes, *maps):
        return case.call(api, *maps, boxes)

    results = front.run(call, [boxes, *maps], leaves)
    assert results[0].dtype == torch.float32
    for actual, wanted in zip(results, expected(call, [boxes, *(x.float() for x in maps)], leaves), strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize("dtype", [torch.int16, torch.uint16], ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["NCHW", "NHWC"])
def test_a_scan_is_not_taken_for_16_bit_floats_when_the_loops_stage_it(dtype, layout):
    x, rois = torch.randint(2**16, (2, 40, 10, 19)).to(dtype).contiguous(memory_format=layout), BOXES.repeat(20, 1)
    assert torch.equal(tc.roi_align(x, rois, 7, 0.5, 2), tc.roi_align(x.float(), rois, 7, 0.5, 2))


@pytest.mark.also("jax-kernels")
def test_any_byte_but_0_is_true(front):
    """As in a mask that Pillow has made."""
    x = torch.tensor([0, 1, 2, 255], dtype=torch.uint8).view(torch.bool).view(1, 4, 1, 1)
    (out,) = front.run(lambda api, *x: api.roi_align(*x, 1), [x, torch.zeros(1, 5)], 0)
    assert out.flatten().tolist() == [0, 1, 1, 1]


class _LargestFloats(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize(
    ("op", "boxes"), [("roi_align", BOXES), ("roi_align_3d", CUBOIDS), ("roi_align_rotated", ROTATED)]
)
@pytest.mark.parametrize(("platform", "ratio"), [("tpu", 0), ("tpu", 2), ("portable", 2)])
def test_no_formula_makes_a_float_copy_of_whole_numbers(op, boxes, platform, ratio):
    x = torch.zeros(2, 1, *[97] * (2 + ("3d" in op)), dtype=torch.uint8)
    with jax_on("cpu", x64=False) as jax, tricaffe.portable() if platform == "portable" else contextlib.nullcontext():
        function = jax.jit(lambda *inputs: getattr(NchwJax(), op)(*inputs, 2, 1.0, ratio))
        text = function.trace(to_jax(x), to_jax(boxes.float())).lower(lowering_platforms=("tpu",)).as_text()
        with _LargestFloats() as largest:
            getattr(tc, op)(x, boxes, 2, 1.0, ratio)
    assert largest.elements < x.numel()
    assert not re.search(rf"\b({x.numel()}x1|2x(1x)?97x[\dx]+)xf32", text) and f"{x.numel()}x1xui8" in text


@pytest.mark.parametrize(("op", "shape"), [("roi_align", (17, 1, 2**13, 2**14)), ("roi_align_3d", (1, 1, *[1300] * 3))])
def test_a_jax_formula_refuses_more_pixels_than_it_can_number(op, shape):
    def trace(x64):
        with jax_on("cpu", x64) as jax, tricaffe.portable():
            arrays = jax.ShapeDtypeStruct(shape, "uint8"), jax.ShapeDtypeStruct((1, 2 * len(shape) - 3), "float32")
            return jax.eval_shape(lambda *x: getattr(NchwJax(), op)(*x, 1, 1.0, 1), *arrays)

    assert trace(x64=True).size == 1
    with pytest.raises(ValueError, match="without jax_enable_x64, the number of pixels"):
        trace(x64=False)


def batched(case, dtype=torch.float32, count=3):
    """The maps; the boxes as a batch; and the same boxes as rows."""
    *maps, rows = case.inputs(dtype)
    batch = torch.stack([rows[:count, 1:], rows.flip(0)[:count, 1:]])
    return maps, batch, torch.cat([torch.arange(2).repeat_interleave(count)[:, None], batch.flatten(0, 1)], 1)


@every_case
@pytest.mark.also("jax-portable")
def test_a_batch_is_its_rows(front, case):
    maps, batch, rows = batched(case)
    out, *grads = front.run(case.call, [*maps, batch], case.leaves)
    wanted, *wanted_grads = expected(
        case.call, [*maps, rows], case.leaves, upstream(out.shape, out.dtype).flatten(0, 1)
    )
    assert_close(out, wanted.unflatten(0, (2, 3)))
    for actual, exact in zip(grads, wanted_grads, strict=True):
        assert_close(actual, exact[:, 1:].view(batch.shape) if exact.ndim == 2 else exact)


@pytest.mark.also("jax-formula", "jax-portable")
def test_a_batch_with_levels_and_a_bad_box(front, unchecked):
    maps = [torch.tensor([value, 4 * value]).view(2, 1, 1, 1).repeat(1, 1, 8, 8) for value in (1.0, 2.0)]
    levels = [[1, 0, 2], [0, 1, 1]]
    batch = torch.tensor([2.0, 2, 9, 9]).repeat(2, 3, 1).bfloat16()
    batch[1, 1, 0] = torch.nan

    def call(api, fine, coarse, boxes, levels):
        return api.multiscale_roi_align([fine, coarse], boxes, 1, [0.5, 0.25], 1, levels=levels)

    out, *_ = front.run(call, [*maps, batch, torch.tensor(levels)], 2)
    assert out[:, :, 0].nan_to_num(-1).flatten().tolist() == [2, 1, -1, 4, -1, 8]


@pytest.mark.parametrize("name", ["roi_align", "volume"])
@pytest.mark.parametrize(("images", "count"), [(2, 0), (0, 3), (1, 3)])
@pytest.mark.also("jax-formula", "jax-portable")
def test_a_small_batch(front, name, images, count):
    (x,), batch, _ = batched(BY_NAME[name], count=count)
    out, grad = front.run(BY_NAME[name].call, [x[:images], batch[:images]])
    assert out.shape[:3] == (images, count, x.shape[1]) and grad.any() == (images * count > 0)


@pytest.mark.parametrize("name", ["roi_box_grad", "volume"])
@pytest.mark.parametrize("portable", [False, True])
def test_a_batch_exports_with_any_sizes(name, portable):
    class Model(torch.nn.Module):
        def forward(self, x, boxes):
            return case.call(tc, x, boxes)

    case, images, count = BY_NAME[name], torch.export.Dim.DYNAMIC, torch.export.Dim.DYNAMIC
    (x,), batch, _ = batched(case)
    with tricaffe.portable() if portable else contextlib.nullcontext():
        program = torch.export.export(Model(), (x, batch), dynamic_shapes=({0: images}, {0: images, 1: count}))
    inputs = x[[0, 1, 0]], batch[[1, 1, 0], 1:]
    assert_close(program.module()(*inputs), case.call(tc, *inputs))


def test_a_batch_exports_from_jax_with_any_sizes():
    case = BY_NAME["roi_align"]
    (x,), batch, _ = batched(case)
    inputs = x[[0, 1, 0]], batch[[1, 1, 0], 1:]
    with jax_on("cpu", x64=False) as jax, tricaffe.portable():
        shapes = jax.export.symbolic_args_specs((to_jax(x), to_jax(batch)), ("n, ...", "n, l, ..."))
        exported = jax.export.export(jax.jit(lambda *x: case.call(NchwJax(), *x)))(*shapes)
        out = to_torch(exported.call(*map(to_jax, inputs)))
    assert_close(out, case.call(tc, *inputs))


def _by_image(case):
    """`jax.vmap` over a call for one image, whose boxes are rows."""
    import jax

    def one(*arrays):
        return case.call(NchwJax(), *(x[None] for x in arrays[:-1]), jax.numpy.pad(arrays[-1], ((0, 0), (1, 0))))

    return jax.vmap(one)


@pytest.mark.parametrize(
    ("name", "route", "kind", "mapped"),
    [
        *((name, "portable", "Auto", False) for name in ("roi_box_grad", "multiscale", "volume")),
        *((name, "formula", "Auto", False) for name in ("roi_box_grad", "turned_pyramid", "volume")),
        *(("roi_align", route, "Explicit", False) for route in ("portable", "formula")),
        *((name, "formula", "Auto", True) for name in ("roi_align", "volume")),
    ],
)
def test_a_split_batch_stays_split_in_jax(name, route, kind, mapped):
    case = BY_NAME[name]
    maps, batch, _ = batched(case)
    inputs = [torch.cat([x, x.flip(0) / 2]) for x in (*maps, batch)]
    wanted = differentiate(tc, case.call, inputs, case.leaves, lambda out: out.detach())
    with jax_on("cpu", x64=False) as jax, switches.route(route):
        mesh = jax.make_mesh((2,), ("images",), (getattr(jax.sharding.AxisType, kind),), devices=jax.devices("cpu")[:2])
        split = jax.NamedSharding(mesh, jax.P("images"))
        arrays = jax.device_put([*map(to_jax, inputs)], split)

        def both(*x):
            out, pull_back = jax.vjp(_by_image(case) if mapped else lambda *x: case.call(NchwJax(), *x), *x)
            return out, *pull_back(out)[: case.leaves]

        with jax.set_mesh(mesh):
            compiled = jax.jit(both).lower(*arrays).compile()
            results = compiled(*arrays)
    assert not re.search("all-gather|all-reduce|all-to-all|collective-permute|callback", compiled.as_text())
    for actual, exact in zip(results, wanted, strict=True):
        assert actual.sharding.is_equivalent_to(split, actual.ndim)
        assert_close(to_torch(actual), exact)


@pytest.mark.parametrize("axes", [(0, 0), (None, 0), (0, None)], ids=str)
def test_a_batch_under_vmap_in_a_jax_formula(axes):
    case = BY_NAME["roi_align"]
    (x,), batch, _ = batched(case)
    items = [(x, batch), (-x.flip(0) if axes[0] == 0 else x, batch + 1 if axes[1] == 0 else batch)]
    with jax_on("cpu", x64=False) as jax, switches.route("formula"):

        def both(x, boxes):
            out, pull_back = jax.vjp(lambda x: case.call(NchwJax(), x, boxes), x)
            return out, *pull_back(out)

        pairs = zip(zip(*items, strict=True), axes, strict=True)
        results = jax.jit(jax.vmap(both, axes))(
            *(to_jax(x[0] if axis is None else torch.stack(x)) for x, axis in pairs)
        )
    for i, item in enumerate(items):
        for actual, exact in zip(results, differentiate(tc, case.call, item, 1, lambda out: out.detach()), strict=True):
            assert_close(to_torch(actual)[i], exact)
