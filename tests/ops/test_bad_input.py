"""Each kind of bad input raises, and says which argument it was, what was expected and what came."""

import numpy
import pytest
import torch

import tricaffe.torch as tc
from tests.support.frontends import NchwJax, jax_on, to_jax

ARRAYS = {
    "x": torch.zeros(2, 3),
    "whole": torch.zeros(2, 3, dtype=torch.int32),
    "maps": torch.zeros(2, 3, 4, 5),
    "half": torch.zeros(2, 3, 4, 5).half(),
    "rois": torch.zeros(1, 5),
    "volume": torch.zeros(2, 1, 3, 4, 5),
    "cuboids": torch.zeros(1, 7),
    "batch": torch.zeros(2, 3, 4),
    "labels": torch.zeros(2, dtype=torch.int32),
}
WRONG = [
    ("power([1.0])", TypeError, "x must be a .*, got list"),
    ("power(whole, 2)", TypeError, "x must have one of the types .*float32.*, got int32"),
    ("power(x, '2')", TypeError, "power must be a real number, got str"),
    ("power(x, 2, float('nan'))", ValueError, "scale must be finite, got nan"),
    ("tile(x, 0)", ValueError, "tiles must be from 1 to .*, got 0"),
    ("tile(x, 2.0)", TypeError, "tiles must be an integer, got float"),
    ("tile(x, 2, 2)", ValueError, "axis must name one of the 2 axes of x, got 2"),
    ("bucket_one_hot(x, 0)", ValueError, "bins must be from 1 to .*, got 0"),
    ("bucket_one_hot(x, 4, 1.0, 1.0)", ValueError, "max must be above min"),
    ("bucket_one_hot(x, [0, 2, 1])", ValueError, "bins must hold rising edges, got 1.0 after 2.0, at index 2"),
    ("bucket_one_hot(x, range(2**60))", ValueError, "the number of edges in bins must be from 2 to 4097"),
    ("angular_margin(x, labels, numpy.array(28.6))", ValueError, "margin must be in radians.*degrees"),
    ("bucket_one_hot(x, x[0])", TypeError, "bins must be an integer or a host sequence"),
    ("bucket_one_hot(x, axis=1)", ValueError, r"x must have size 1 from axis 1 on, got shape \[2, 3\]"),
    ("cosin_add_m(x, labels, 28.6)", ValueError, "m must be in radians.*28.6.*degrees"),
    ("angular_margin(x, labels, 28.6)", ValueError, "margin must be in radians.*degrees"),
    ("angular_margin(x, labels, numpy.float32(28.6))", ValueError, "margin must be in radians.*degrees"),
    ("angular_margin(x, labels[:1])", ValueError, r"labels must have shape \[2\], got \[1\]"),
    ("angular_margin(x, x[:, 0])", TypeError, "labels must have one of the types .*int64.*, got float32"),
    ("angular_margin(maps, labels)", ValueError, r"cosine must have shape \[N, classes\], got \[2, 3, 4, 5\]"),
    ("angular_margin(x, labels, x[0])", ValueError, r"margin must have shape \[2\], got \[3\]"),
    ("angular_margin(x, labels, fallback='caffe')", ValueError, "fallback must be one of 'linear'.*, got 'caffe'"),
    ("margin_cross_entropy(x, x, labels, 28.6)", ValueError, "degrees"),
    ("margin_cross_entropy(x, x.T, labels)", ValueError, "embeddings must have as many columns as weight, 2, got 3"),
    ("margin_cross_entropy(x, maps, labels)", ValueError, r"weight must have shape \[.*, D\], got \[2, 3, 4, 5\]"),
    ("cosin_add_m(x, labels, x[0])", ValueError, r"^m must have shape \[2\]"),
    ("power(x, x[0])", TypeError, "power must be a real number, got .*static"),
    ("margin_cross_entropy(x, x, labels, sub_centers=3)", ValueError, "weight must have a multiple of 3"),
    ("margin_cross_entropy(x, x, labels, reduction='max')", ValueError, "reduction must be one of"),
    ("margin_cross_entropy(x, x, labels, label_smoothing=2)", ValueError, "label_smoothing must be from 0.0 to 1.0"),
    ("margin_cross_entropy(x, x, labels, inter_top_k=33)", ValueError, "inter_top_k must be from 0 to 32, got 33"),
    ("margin_cross_entropy(x, x, labels, inter_top_k=1, inter_margin=3.5)", ValueError, "inter_margin.*degrees"),
    ("margin_cross_entropy(x, x, labels, inter_filter=-1)", ValueError, "inter_filter must be above 0"),
    ("margin_cross_entropy(x, x, labels, inter_filter=1, curriculum=0)", ValueError, "got inter_filter and curriculum"),
    ("margin_cross_entropy(x, x, labels, curriculum=x[:, 0])", ValueError, r"curriculum must have shape \[\]"),
    ("cosine_top_k(x, x, 3)", ValueError, "k must be at most the number of classes, 2, got 3"),
    ("cosine_top_k(x, x, 2049)", ValueError, "k must be from 1 to 2048, got 2049"),
    ("cosine_top_k(x, x, exclude=labels[:1])", ValueError, r"exclude must have shape \[2\], got \[1\]"),
    ("cosine_top_k(x, x, exclude=x[:, 0])", TypeError, "exclude must have one of the types .*, got float32"),
    ("cosine_top_k(x, x, exclude=[0, 1])", TypeError, "exclude must be a .*, got list"),
    ("paste_masks(x, rois[:, 1:], (3, 3))", ValueError, r"masks must have shape \[K, h, w\], got \[2, 3\]"),
    ("paste_masks(whole[None], rois[:, 1:], (3, 3))", TypeError, "masks must have one of the types .*, got int32"),
    ("paste_masks(x[None, :0], rois[:, 1:], (3, 3))", ValueError, "the height of masks must be from 1 to"),
    ("paste_masks(batch, rois[:, 1:], (3, 3))", ValueError, r"boxes must have shape \[2, 4\], got \[1, 4\]"),
    ("paste_masks(x[None], rois[:, 1:], numpy.array(3))", TypeError, r"image_size must be \(height, width\), as"),
    ("paste_masks(x[None], rois[:, 1:], (3, 2.0))", TypeError, "image_size must be an integer, got float"),
    ("paste_masks(x[None], rois[:, 1:], (0, 3))", ValueError, "image_size must be from 1 to 4194304, got 0"),
    *(
        (f"paste_masks(x[None], rois[:, 1:], (3, 3), threshold={x})", ValueError, "must be above 0.*sigmoid")
        for x in (0, -0.25, 1e-60)
    ),
    ("locate_keypoints(x, rois[:, 1:])", ValueError, r"heatmaps must have shape \[K, P, h, w\], got \[2, 3\]"),
    (
        "locate_keypoints(whole[None, None], rois[:, 1:])",
        TypeError,
        "heatmaps must have one of the types .*, got int32",
    ),
    ("locate_keypoints(x[None, None, :0], rois[:, 1:])", ValueError, "the height of heatmaps must be from 1 to 16384"),
    ("locate_keypoints(x[None, None], rois)", ValueError, r"boxes must have shape \[1, 4\], got \[1, 5\]"),
    ("paste_masks(x[None], rois[:, 1:], (3, 3), threshold=True)", TypeError, "threshold must be a real number"),
    ("cosine_top_k(x, x.T)", ValueError, "embeddings must have as many columns as weight"),
    ("caffe_roi_align(maps, x, 2)", ValueError, r"rois must have shape \[K, 5\], got \[2, 3\]"),
    ("caffe_roi_align(maps, rois, 2, interpolation='nearest')", ValueError, "interpolation must be one of"),
    ("roi_align(x, rois, 2)", ValueError, r"input must have shape \[N, C, H, W\], got \[2, 3\]"),
    ("roi_align(maps[:, :, :0], rois, 2)", ValueError, "the height of input must be from 1"),
    ("roi_align(maps, rois, 0)", ValueError, "output_size must be from 1 to 4096, got 0"),
    ("roi_align(maps, rois, (1, 2, 3))", TypeError, r"output_size must be an integer or \(height, width\)"),
    ("roi_align(maps, rois, (2, True))", TypeError, "output_size must be an integer, got bool"),
    ("roi_align(maps, rois, 2, aligned=1)", TypeError, "aligned must be a bool, got 1"),
    ("roi_align(maps, rois, 2, 0.0)", ValueError, "spatial_scale must be from"),
    ("roi_align(maps, rois, 2, 1.0, 10**6)", ValueError, "sampling_ratio must be from 0 to 256"),
    ("roi_align(maps, rois, 2, 1.0, 0, 'avg')", TypeError, "aligned must be a bool, got 'avg'"),
    ("roi_align(maps, [rois], 2)", ValueError, r"each array in boxes must have shape \[L, 4\]"),
    ("roi_align(maps, [rois[:, 1:]] * 3, 2)", ValueError, "boxes must list from 1 to 2 arrays, one per image, got 3"),
    ("roi_align_rotated(maps, rois, 2)", ValueError, r"boxes must have shape \[K, 6\]"),
    ("roi_align(maps, batch[:1], 2)", ValueError, r"batched boxes must have shape \[2, L, 4\], got \[1, 3, 4\]"),
    ("roi_align_rotated(maps, batch, 2)", ValueError, r"batched boxes must have shape \[2, L, 5\]"),
    ("roi_align(maps, batch > 0, 2)", TypeError, "boxes must have a real type, got bool"),
    ("roi_align(maps, [batch[0] > 0], 2)", TypeError, "boxes must have a real type, got bool"),
    (
        "roi_align(whole[None, None], rois, 2)",
        TypeError,
        "input must have one of the types .*bool, int16, uint16, got int32",
    ),
    ("caffe_roi_align(maps > 0, rois, 2)", TypeError, "input must have one of the types .*float64, got bool"),
    ("multiscale_roi_align([maps], batch, 2, [1], levels=whole.T)", ValueError, r"levels must have shape \[2, 3\]"),
    ("roi_align_3d(maps, cuboids, 2)", ValueError, r"input must have shape \[N, C, D, H, W\], got \[2, 3, 4, 5\]"),
    ("roi_align_3d(volume[:, :, :0], cuboids, 2)", ValueError, "the depth of input must be from 1"),
    ("roi_align_3d(volume, rois, 2)", ValueError, r"boxes must have shape \[K, 7\], got \[1, 5\]"),
    ("roi_align_3d(volume, cuboids, (2, 2))", TypeError, r"output_size must be one number or \(depth, height"),
    ("roi_align_3d(volume, cuboids, (1, 1, 4097))", ValueError, "output_size must be from 1 to 4096, got 4097"),
    ("roi_align_3d(volume, cuboids, 1025)", ValueError, "the product of output_size must be from 1 to 1073741824"),
    ("roi_align_3d(volume, cuboids, 2, (1, 0, 1))", ValueError, "spatial_scale must be from"),
    ("roi_align_3d(volume, cuboids, 2, 1.0, 257)", ValueError, "sampling_ratio must be from 0 to 256"),
    ("multiscale_roi_align(maps, rois, 2, [1])", TypeError, "features must be a list of maps"),
    ("multiscale_roi_align([maps, maps], rois, 2, [1])", ValueError, "scales must have one entry for each of the 2"),
    ("multiscale_roi_align([maps, maps], rois, 2, [0.5, 1])", ValueError, "scales must fall"),
    ("multiscale_roi_align([maps, maps[:1]], rois, 2, [1, 0.5])", ValueError, r"features must have shape \[2, 3, H"),
    ("multiscale_roi_align([maps, half], rois, 2, [1, 0.5])", TypeError, "type of the first, float32, got float16"),
    ("multiscale_roi_align([maps], rois, 2, [1], levels=labels)", ValueError, r"levels must have shape \[1\]"),
]
BAD_VALUES = [
    ("angular_margin(x, labels + 3)", "labels must be whole and below 3, got 3 in row 0"),
    ("margin_cross_entropy(x, x, labels + 2)", "labels must be whole and below 2, got 2 in row 0"),
    ("cosine_top_k(x, x, exclude=labels + 2)[0]", "exclude must be whole and below 2, got 2 in row 0"),
    (
        "locate_keypoints(x[None, None], (rois[:, 1:] + 1).cumsum(1) * 1e5)[0]",
        "boxes must be finite, with sides of at most 16384, got .* row 0",
    ),
    ("paste_masks(x[None], rois[:, 1:] / 0, (3, 3))", r"boxes must be finite, got \[nan, .*\] in row 0"),
    ("roi_align(maps, rois + 2, 2)", r"batch index in \[0, 2\), got \[2.0, .*\] in row 0"),
    ("roi_align_3d(volume, cuboids + 2, 2)", r"batch index in \[0, 2\), got \[2.0, .*\] in row 0"),
    ("caffe_roi_align(maps, rois / 0, 2)", r"rois must be finite.*nan\] in row 0"),
    (
        "multiscale_roi_align([maps], rois, 2, [1], levels=labels[:1] + 1)",
        r"levels must be in \[0, 1\), got 1 in row 0",
    ),
]


def _run(call, api, arrays):
    return eval(f"api.{call}", {"api": api, "numpy": numpy, **arrays})


@pytest.mark.parametrize(("call", "error", "message"), WRONG)
def test_wrong_arguments_in_pytorch(kernels, call, error, message):
    with pytest.raises(error, match=message):
        _run(call, tc, {name: x.to(kernels) for name, x in ARRAYS.items()})


@pytest.mark.parametrize(("call", "error", "message"), WRONG)
def test_wrong_arguments_raise_as_jax_traces(call, error, message):
    with jax_on("cpu", x64=False) as jax, pytest.raises(error, match=message):
        jax.eval_shape(lambda arrays: _run(call, NchwJax(), arrays), {name: to_jax(x) for name, x in ARRAYS.items()})


def test_mixed_devices():
    with pytest.raises(ValueError, match="cosine and labels must be on one device, got meta and cpu"):
        tc.angular_margin(ARRAYS["x"].to("meta"), ARRAYS["labels"])
    with pytest.raises(ValueError, match="embeddings and exclude must be on one device, got cpu and meta"):
        tc.cosine_top_k(ARRAYS["x"], ARRAYS["x"], exclude=ARRAYS["labels"].to("meta"))


def test_wrong_memory_format():
    with pytest.raises(ValueError, match="memory_format must be"):
        tc.roi_align(ARRAYS["maps"], ARRAYS["rois"], 2, memory_format="NHWC")


@pytest.mark.parametrize(("call", "message"), BAD_VALUES)
def test_bad_values_in_pytorch(device, call, message, monkeypatch):
    arrays = {name: x.to(device) for name, x in ARRAYS.items()}
    if device == "cuda":
        assert _run(call, tc, arrays).isnan().all()
        monkeypatch.setenv("TRICAFFE_CHECK", "1")
    with pytest.raises(ValueError, match=message):
        _run(call, tc, arrays)


@pytest.mark.parametrize(("call", "message"), BAD_VALUES)
def test_bad_values_in_jax(call, message, monkeypatch):
    with jax_on("cpu", x64=False) as jax:
        arrays = {name: to_jax(x) for name, x in ARRAYS.items()}
        assert jax.numpy.isnan(_run(call, NchwJax(), arrays)).all()
        monkeypatch.setenv("TRICAFFE_CHECK", "1")
        with pytest.raises(ValueError, match=message):
            _run(call, NchwJax(), arrays)
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
            jax.block_until_ready(jax.jit(lambda arrays: _run(call, NchwJax(), arrays))(arrays))


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_numpy_integers_past_32_bits_do_not_wrap_in_jax(dtype):
    with jax_on("cpu", x64=False):
        api, wide = NchwJax(), numpy.array([2**32, 0], dtype)
        x, maps, rois = (ARRAYS[name].numpy() for name in ("x", "maps", "rois"))
        for out in (
            api.angular_margin(x, wide + 1),
            api.cosin_add_m(x, wide + 1),
            api.cosine_top_k(x, x, exclude=wide + 1)[0],
            api.margin_cross_entropy(x, x, wide + 1, reduction="none"),
            api.multiscale_roi_align([maps], rois.repeat(2, 0), 1, [1.0], levels=wide),
        ):
            assert numpy.isnan(out).reshape(2, -1).all(1).tolist() == [True, False]
        with pytest.raises(ValueError, match=r"x must fit in u?int32 without jax_enable_x64, got 4294967296"):
            api.tile(wide, 2, 0)
        with pytest.raises(ValueError, match="boxes must fit"):
            api.roi_align(maps, wide[:1].repeat(5)[None], 1)


def test_an_option_that_needs_a_gradient_is_refused():
    with pytest.raises(TypeError, match=r"power must be a real number.*differentiated"):
        tc.power(ARRAYS["x"], torch.tensor(2.0, requires_grad=True))
