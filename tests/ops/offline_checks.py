"""Compile for GPUs that are not here. test_offline.py runs these in a process without Triton's interpreter."""

import base64
import functools
import itertools
import re
import zlib
from pathlib import Path
from unittest.mock import patch

import torch
import triton

import tricaffe.torch as tc
from bench import assembly, report
from bench import cases as bench_cases
from tests.support import switches
from tests.support.cases import BY_NAME, CASES, OTHER_CASES
from tests.support.frontends import NchwJax, differentiate
from tricaffe._tune.calls import planned
from tricaffe._tune.workloads import STEP
from tricaffe.ops import launch, offline, tuning
from tricaffe.ops.launch import Machine
from tricaffe.ops.roi_align import plan as roi_plan
from tricaffe.ops.step import spec as step_spec
from tricaffe.torch import _executor
from tricaffe.torch._framework import XP

from .idle_gpu import idle_gpu
from .pairs import PAIRS

# What a block may have. sm_80 stands for sm_86 and sm_89 too, and on AMD an eighth of the 64 kB is left as headroom.
SHARED_KB = {"sm_75": 64, "sm_80": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99, "gfx942": 56, "gfx1100": 56}
SPILL_FREE = ("sm_75", "sm_90", "gfx942", "gfx1100")
STREAMING = ("power", "tile", "tile_backward", "one_hot", "one_hot_backward", "margin")
LOSS_PRODUCTS = ("loss_statistics", "loss_logits_backward", "loss_centres_backward", "loss_embeddings_backward")
PRODUCTS = ("roi_tiles", "roi3d_tiles", "top_k_search", *LOSS_PRODUCTS)

STREAMING_CASES = r"(power 2|tile x3|one_hot 16|angular_margin) 256MB bf16"
MAIN_CASES = rf"{STREAMING_CASES}|roi_align FPN 1024x7x7|roi_align_3d| 1024x360232 bf16|^paste|sgd lazy \d+ bf16"
LOSS_VARIANTS = r" 128x360232 (float32-weight )?bf16| 1024x360232 (float32-weight|fp16)|x85742x3| 1024x85742 float32"


def _real(pattern, arch):
    """The launches of the benchmark's cases whose names match."""
    cases = [case for case in bench_cases.suite("sweep") if re.search(pattern, case.name)]
    assert cases, pattern
    return [x for case in cases for x in report.launches(case, Machine(arch))]


def _small(name, dtype, machine):
    case = BY_NAME[name]
    inputs = case.inputs(dtype, "meta")
    return planned(lambda: differentiate(tc, case.call, inputs, case.data), machine)


def relaunches():
    """A call launches what it would if it were the first, and its repeat does so without Triton's binder."""

    def launched(call, inputs):
        gpu.launches, gpu.bound = [], 0
        differentiate(tc, call, inputs, 1)
        return gpu.launches

    def forget():
        for cache in (_executor._prepared, tuning._settings, roi_plan._of_maps):
            cache.cache_clear()

    with idle_gpu() as gpu:
        for pair in PAIRS:
            alone = [forget() or launched(*call) for call in pair("cpu")]
            assert all(alone) and all(a != b for a, b in itertools.pairwise(alone)), pair.__name__
            forget()
            for call, wanted in zip(pair("cpu"), alone, strict=True):
                assert launched(*call) == wanted, pair.__name__
                assert launched(*call) == wanted and not gpu.bound, pair.__name__
        gpu.stream = 7
        assert {stream for *_, stream, _ in launched(*call)} == {7} and not gpu.bound
        with triton.knobs.runtime.scope():
            usual, triton.knobs.runtime.debug = launched(*call), True
            assert launched(*call) != usual


def _head(machine, rows, dtype, sub_centers=1, k=0, **options):
    """The launches of a step of the loss at a real size, or with `k` those of the nearest classes."""
    e, w = (torch.ones(n, 512, dtype=dtype, device="meta") for n in (rows, 85742 * sub_centers))
    labels = torch.ones(rows, dtype=torch.int64, device="meta")

    def step():
        loss = tc.margin_cross_entropy(
            e.requires_grad_(), w.requires_grad_(), labels, sub_centers=sub_centers, **options
        )
        (loss[0] if options.get("return_stats") else loss).backward()

    return planned((lambda: tc.cosine_top_k(e, w, k, sub_centers=sub_centers)) if k else step, machine)


def _name(x):
    return x.kernel.__name__.removesuffix("_kernel")


def _fitting(launches, arch, may_spill=False):
    """Compiles the launches and checks their memory. Returns each distinct kernel with its name."""
    found = {}
    for x in launches:
        compiled = offline.compile_launch(x, arch)
        found[compiled.hash] = _name(x), compiled
    for name, compiled in found.values():
        shared, spilled = compiled.metadata.shared, assembly.spilled_bytes(compiled)
        assert shared <= 1024 * SHARED_KB[arch], f"{name} needs {shared} bytes of shared memory"
        assert may_spill or not spilled, f"{name} spills {spilled} bytes"
    return list(found.values())


def every_kernel(arch):
    """Each kernel builds and fits, once; those with matrix products do so in each of the main cases."""
    launches = _small("roi_align", torch.float32, Machine(arch)) + _real(MAIN_CASES, arch)
    launches += _head(Machine(arch), 1024, torch.bfloat16, k=10)
    rare = _head(Machine(arch), 1024, torch.float16, curriculum=0.1) + _head(
        Machine(arch), 8, torch.float16, inter_top_k=2
    )
    launches += [x for x in rare if _name(x) in ("label_cosine", "loss_prepare", "loss_boost")]
    others = [x for name in BY_NAME for x in _small(name, torch.float32, Machine(arch))]
    for case in (x for x in OTHER_CASES if not x.leaves):
        others += planned(functools.partial(case.call, tc, *case.inputs(torch.float32, "meta")), Machine(arch))
    with switches.roi_forward("ordered"), tuning.overridden({"roi3d_rows": {"enabled": 1}}):
        others += _real("roi_align FPN 1024x7x7 NCHW float32|roi_align_3d", arch)
    last = {_name(x): x for x in others + launches}
    sources = "".join(path.read_text() for path in Path(offline.__file__).parent.glob("*/*kernels.py"))
    assert set(last) == set(re.findall(r"^def (\w+)_kernel\(", sources, re.MULTILINE))
    _fitting([*last.values(), *(x for x in launches if _name(x) in (*PRODUCTS, "paste"))], arch, arch not in SPILL_FREE)


def loss_variants(arch):
    """The loss's other block sizes and operand types fit too."""
    _fitting([x for x in _real(LOSS_VARIANTS, arch) if _name(x) in PRODUCTS], arch)


def head_variants(arch):
    """So do the stats, the rules for the other classes, and the most nearest classes."""
    machine, bf16 = Machine(arch), torch.bfloat16
    launches = _head(machine, 1024, bf16, inter_top_k=5, return_stats=True) + _head(machine, 128, bf16, k=128)
    with torch.device("meta"):
        e, w, labels = torch.ones(128, 512, dtype=bf16), torch.ones(85742, 512), torch.ones(128, dtype=torch.int64)
    launches += planned(lambda: tc.margin_cross_entropy(e, w, labels, inter_top_k=5), machine)
    launches += _head(machine, 128, bf16, curriculum=0.1) + _head(machine, 1024, torch.float16, 3, inter_filter=0.4)
    _fitting([x for x in launches if _name(x) in ("loss_statistics", "loss_logits_backward", "top_k_search")], arch)


def modes(arch):
    """The other modes and types build and fit, with 64-bit offsets."""
    with patch.object(launch, "INT32_REACH", 0):
        for name, dtype, repeatable in (
            ("power_fraction", torch.float64, False),
            ("tile", torch.float16, False),
            ("one_hot", torch.float64, False),
            ("cosin_add_m", torch.bfloat16, False),
            ("caffe_max", torch.float16, False),
            ("roi_align", torch.float64, True),
            ("rotated", torch.float32, True),
            ("volume", torch.float64, False),
            ("loss_options", torch.float16, False),
        ):
            _fitting(_small(name, dtype, Machine(arch, deterministic=repeatable)), arch, may_spill=True)


def box_variants(arch):
    """The boxes kernel holds a box's geometry in registers, so each shape of patch is checked for spills."""

    def pool(dtype, bins, ratio, levels):
        maps = [torch.ones(2, 256, 200 >> i, 336 >> i, dtype=dtype, device="meta") for i in range(levels)]
        tc.multiscale_roi_align(maps, torch.ones(1024, 5, device="meta"), bins, bench_cases.PYRAMID[:levels], ratio)

    def launches(*calls):
        with switches.roi_forward("ordered"):
            return [x for call in calls for x in planned(functools.partial(pool, *call), Machine(arch))]

    found = launches((torch.float16, 14, 2, 4), (torch.uint8, 28, 1, 1), (torch.float64, 8, 2, 2))
    with patch.object(launch, "INT32_REACH", 0):
        found += launches((torch.float32, 7, 2, 4))
    assert [name for name, _ in _fitting(found, arch)] == ["roi_order", "roi_boxes"] * 4


def masks(arch):
    """Maps of whole numbers build, in each forward kernel."""

    def pool():
        for dtype in (torch.uint8, torch.bool, torch.int16, torch.uint16):
            x, boxes = torch.ones(2, 1, 9, 9, dtype=dtype, device="meta"), torch.ones(2, 3, 6, device="meta")
            tc.roi_align(x, boxes[..., :4], 28, sampling_ratio=2)
            tc.roi_align(x, boxes[..., :4], 28), tc.roi_align_rotated(x, boxes[..., :5], 7)
            tc.roi_align_3d(x[:, None], boxes, 7)

    assert len(_fitting(planned(pool, Machine(arch)), arch)) == 16


def pasting(arch):
    """Every type, with a width that is no multiple of 16 and with more than 2³¹ pixels."""

    def paste():
        for dtype, threshold, size in (
            (torch.float16, None, (800, 1333)),
            (torch.bfloat16, 0.5, (800, 1333)),
            (torch.float64, None, (8, 8)),
            (torch.float32, 0.5, (2**13, 2**13)),
        ):
            masks, boxes = torch.ones(100, 28, 28, dtype=dtype, device="meta"), torch.ones(100, 4, device="meta")
            tc.paste_masks(masks, boxes.long() if dtype == torch.float16 else boxes, size, threshold=threshold)

    assert len(_fitting(planned(paste, Machine(arch)), arch)) == 4


def keypoints(arch):
    """Every type fits, and new sizes compile nothing."""

    def locate(dtype, box_type, *shape):
        heatmaps, boxes = torch.ones(shape, dtype=dtype, device="meta"), torch.ones(shape[0], 4, device="meta")
        return planned(lambda: tc.locate_keypoints(heatmaps, boxes.to(box_type)), Machine(arch))

    launches = locate(torch.float16, torch.int64, 3, 17, 56, 56) + locate(torch.float64, torch.float32, 3, 17, 56, 56)
    launches += locate(torch.bfloat16, torch.float64, 2**16, 17, 56, 56)
    for shape in ((100, 17, 56, 56), (1, 1, 1, 1), (16, 16, 64, 48)):
        launches += locate(torch.float32, torch.float32, *shape)
    assert len(_fitting(launches, arch)) == 4


def steps(arch):
    """Every option of each optimiser fits, and moves 16 bytes at a time. A new rate or row count compiles nothing."""

    def step(kind, dtype, lazy, count=300, depth=512, lr=0.1, **options):
        x = torch.ones(1000 + count, depth, dtype=dtype, device="meta")
        tables = [torch.empty_like(x) for _ in range(1 if kind == "sgd" else 3)]
        given = {name: torch.tensor(value) for name, value in (STEP | {"lr": lr}).items()}
        given |= dict(zip(step_spec.WRITTEN, [x, *tables], strict=False)) | {"counter": x.new_ones(8)}
        given |= {"rows": x.new_ones(count, dtype=torch.int64), "grad": x.new_ones(count, depth)}
        given |= dict.fromkeys(("grad_scale", "found_inf"), x.new_ones((), dtype=torch.float32))
        inputs = [*map(given.get, step_spec.Inputs._fields)]
        options = step_spec.Options(kind, lazy, first_row=count, **options)
        return planned(lambda: XP.call("optimizer_step", inputs, options), Machine(arch))

    launches = step("sgd", torch.bfloat16, True) + step("sgd", torch.float16, False, nesterov=True, maximize=True)
    launches += step("adamw", torch.bfloat16, False) + step("adamw", torch.float32, True, depth=200)
    launches += step("adamw", torch.float64, False, depth=5000)
    found = _fitting(launches, arch)
    for count, lr in ((1, 1.0), (16, 0.0), (2**22, 1e-9)):
        launches += step("sgd", torch.bfloat16, True, count, lr=lr)
    assert len(_fitting(launches, arch)) == len(found) == 10
    for code in (assembly.report(compiled) for name, compiled in found if name == "step"):
        assert code.load_bits == code.store_bits == 128, code


def jax_pasting():
    import jax

    shapes = jax.ShapeDtypeStruct((3, 28, 28), "float32"), jax.ShapeDtypeStruct((3, 4), "float32")
    traced = jax.jit(lambda *x: NchwJax().paste_masks(*x, (64, 64), threshold=0.5)).trace(*shapes)
    (call,) = (x for x in traced.lower(lowering_platforms=("cuda",)).as_text().splitlines() if "@triton_kernel" in x)
    assert re.search(rb"st\.global\S*\.v4\.b32", _kernel_code(call))


def jax_masks():
    import jax

    for dtype in ("uint8", "bool", "int16", "uint16"):
        shapes = jax.ShapeDtypeStruct((2, 1, 9, 9), dtype), jax.ShapeDtypeStruct((2, 3, 4), "float32")
        traced = jax.jit(lambda *x: NchwJax().roi_align(*x, 28)).trace(*shapes)
        (call,) = (
            x for x in traced.lower(lowering_platforms=("cuda",)).as_text().splitlines() if "@triton_kernel" in x
        )
        assert re.search(rb"ld\.global\S*\.[bus]%d" % (8 * shapes[0].dtype.itemsize), _kernel_code(call)), dtype


def _report(launches, name, arch, **changes):
    x = next(x for x in launches if _name(x) == name)
    return assembly.report(offline.compile_launch(x._replace(**changes), arch))


def spills_are_seen(arch, few_warps):
    """With too few warps, each thread has too much to hold."""
    launches = _real(" 1024x360232 bf16", arch)
    sound, cramped = (_report(launches, "loss_statistics", arch, warps=warps) for warps in (8, few_warps))
    assert sound.spilled_bytes == 0 < cramped.spilled_bytes, (sound, cramped)
    assert 0 < sound.registers < cramped.registers, (sound, cramped)


def amd_code_is_read(arch):
    """Reports tell wide accesses from narrow ones, and see the matrix cores."""
    launches = _real(MAIN_CASES, arch)
    wide, product = (_report(launches, name, arch) for name in ("tile", "loss_statistics"))
    narrow = _report(_small("tile_last", torch.float16, Machine(arch)), "tile", arch)
    assert (wide.load_bits, wide.store_bits, wide.tensor_cores, product.tensor_cores) == (128, 128, False, True), wide
    assert 0 < narrow.load_bits < 128, narrow


def extreme_sizes():
    """Blocks of a single element, and sizes past int32, build and bind."""

    def tiny(repeatable):
        x, rois = torch.ones(1, 1, 1, 1, device="meta").requires_grad_(), torch.ones(1, 5, device="meta")
        weight, labels = torch.ones(1, 1, device="meta").requires_grad_(), torch.ones(1, device="meta").long()
        outputs = [tc.roi_align(x, rois, 1, reduction=reduction) for reduction in ("mean", "max")]
        if not repeatable:
            outputs += [tc.bucket_one_hot(x, 1), tc.tile(x, 1), tc.angular_margin(weight, labels)]
            outputs += [tc.margin_cross_entropy(weight, weight, labels)]
        sum(out.sum() for out in outputs).backward()

    def huge():
        x = torch.ones(2**15 + 1, 2**16, device="meta", dtype=torch.bfloat16)
        return tc.power(x, 2), tc.tile(x, 2), tc.bucket_one_hot(x), tc.angular_margin(x, x[:, 0].long())

    for repeatable in (False, True):
        for x in planned(functools.partial(tiny, repeatable), Machine(deterministic=repeatable)):
            offline.compile_launch(x, "sm_90")
    for x in planned(huge, Machine()):
        assert offline.compile_launch(x, "sm_90").src.signature["count"] == "i64", x.kernel.__name__


def machine_code():
    """At real sizes on sm_90: no spill, and the wide accesses and tensor cores that speed depends on."""
    more = r"(power (2|-0.5)|tile x3|one_hot 16|angular_margin) 256MB|^roi_align P2 1024x7x7 (NCHW float32|NHWC bf16)"
    launches = _real(rf"{MAIN_CASES}|{LOSS_VARIANTS}|{more}|C4| 128x360232 float32-weight", "sm_90")
    launches += _head(Machine(), 1024, torch.bfloat16, k=10)
    with patch.object(launch, "INT32_REACH", 0):
        launches += _real(rf"{STREAMING_CASES}|^roi_align P2 1024x7x7 NHWC bf16", "sm_90")
    _fitting(_real("rotated FPN", "sm_90"), "sm_90")
    wide_loads = {*STREAMING, "roi_gather"} - {"one_hot"}  # OneHot's narrow side is a seventeenth of its traffic
    wide_stores = {*STREAMING, *PRODUCTS, "paste"} - {
        "one_hot_backward",
        "roi_tiles",
        "roi3d_tiles",
        "loss_statistics",
        "top_k_search",
    }
    watched = wide_loads | wide_stores | {*PRODUCTS}
    kernels = [(name, compiled) for name, compiled in _fitting(launches, "sm_90") if name in watched]
    assert {name for name, _ in kernels} == watched
    for name, compiled in kernels:
        found = assembly.report(compiled)
        assert found.load_bits == 128 or name not in wide_loads, (name, found)
        assert found.store_bits == 128 or name not in wide_stores, (name, found)
        assert found.tensor_cores or name not in PRODUCTS, (name, found)


def box_loads_stay_together(arch):
    """If ptxas puts a use between two of a channel's 28 loads, the warp waits for memory each time."""
    (x,) = (x for x in _real("roi_align FPN 1024x7x7 NCHW float32", arch) if _name(x) == "roi_boxes")
    compiled = offline.compile_launch(x, arch)
    assert "LDG " * 28 in " ".join(re.findall(r"\b(LDG|FFMA)\b", assembly.machine_code(compiled)))
    assert assembly.report(compiled).registers <= 128, "only one program would fit on a processor"


def jax_lowering():
    """Each op becomes Triton calls with vector loads and no callback, forward and backward, without PyTorch's help."""
    import jax

    def real_size(case, shape):
        if "loss" in case.name:
            return [{5: 256, 11: 1000, 22: 2000}.get(n, 64) for n in shape]
        if len(shape) >= 4 and case.rows != (0,):
            return shape[0], *shape[2:], 256  # NHWC
        return [64 * n for n in shape] if case.rows[0] == 0 else shape

    class Nhwc(NchwJax):
        def __getattr__(self, name):
            return lambda *args, **options: NchwJax.__getattr__(self, name)(
                *args, **options, **({"layout": "NDHWC" if "3d" in name else "NHWC"} if "roi" in name else {})
            )

    for case in CASES:
        if case.name in ("tile_last", "roi_box_grad", "loss_options", "power_fraction"):
            continue
        dtypes = ["float32" if x.is_floating_point() else "int32" for x in case.make()]
        shapes = [jax.ShapeDtypeStruct(real_size(case, x.shape), d) for x, d in zip(case.make(), dtypes, strict=True)]
        step = jax.value_and_grad(lambda *x, case=case: jax.numpy.sin(case.call(Nhwc(), *x)).sum(), range(case.data))
        text = jax.jit(step).trace(*shapes).lower(lowering_platforms=("cuda",)).as_text()
        calls = [line for line in text.splitlines() if "custom_call @triton_kernel_call" in line]
        assert len(calls) >= 2, case
        assert "callback" not in text, case
        code = b"".join(map(_kernel_code, calls))
        assert re.search(rb"ld\.global\S*\.v4\.b32|cp\.async\S+ .*0x10", code), case


def jax_order():
    """Many boxes on a pyramid take two calls: one to order them, and one to pool them all."""
    import jax

    maps = [jax.ShapeDtypeStruct((2, 64, 64 >> i, 64 >> i), "bfloat16") for i in (0, 1)]
    pool = jax.jit(lambda *x: NchwJax().multiscale_roi_align(*x, 7, [0.25, 0.125]))
    text = pool.trace(maps, jax.ShapeDtypeStruct((512, 5), "float32")).lower(lowering_platforms=("cuda",)).as_text()
    order, boxes = (_kernel_code(x) for x in text.splitlines() if "@triton_kernel_call" in x)
    assert b"roi_order_kernel" in order and b"roi_boxes_kernel" in boxes


def jax_head():
    """The rules, the stats and the search for the nearest classes lower too."""
    import jax

    def step(embeddings, weight, labels):
        loss, stats = api.margin_cross_entropy(embeddings, weight, labels, inter_top_k=2, return_stats=True)
        return loss + api.margin_cross_entropy(embeddings, weight, labels, curriculum=0.1), stats

    api, shapes = NchwJax(), [((16, 16), "bfloat16"), ((500, 16), "bfloat16"), ((16,), "int32")]
    traced = jax.jit(jax.grad(step, has_aux=True)).trace(*(jax.ShapeDtypeStruct(*x) for x in shapes))
    calls = [x for x in traced.lower(lowering_platforms=("cuda",)).as_text().splitlines() if "@triton_kernel_call" in x]
    code = b"".join(map(_kernel_code, calls))
    assert all(name in code for name in (b"top_k_search", b"top_k_merge", b"label_cosine", b"loss_logits_backward"))


def jax_compiles():
    """The loss's chunks share their kernels, so ten times the classes compile no more of them."""
    import jax

    def distinct(classes):
        shapes = [((16, 16), "float32"), ((classes, 16), "float32"), ((16,), "int32")]
        step = jax.jit(jax.value_and_grad(NchwJax().margin_cross_entropy, (0, 1)))
        before = len(_triton._entry_points)
        text = step.trace(*(jax.ShapeDtypeStruct(*x) for x in shapes)).lower(lowering_platforms=("cuda",)).as_text()
        return len(_triton._entry_points) - before, text.count("custom_call @triton_kernel_call")

    from tricaffe.jax import _triton

    (few, few_calls), (many, many_calls) = distinct(200_000), distinct(2_000_000)
    assert many <= few and many_calls > 5 * few_calls


def _kernel_code(call):
    """The call's configuration is a compressed message that holds the PTX."""
    escaped = re.search(r'(?:backend_config|opaque) = "((?:[^"\\]|\\.){99,})"', call)[1]
    return zlib.decompress(
        re.sub(rb"\\([0-9A-F]{2}|.)", lambda m: base64.b16decode(m[1]) if len(m[1]) == 2 else m[1], escaped.encode())
    )
