"""Every bound on a value, with a fixed case on each side of it, on every path."""

import math

import pytest
import torch

from tests.support.cases import uniform
from tests.support.frontends import assert_close, expected
from tests.support.switches import roi_backward, roi_forward

pytestmark = [
    pytest.mark.usefixtures("guarded", "unchecked"),
    pytest.mark.also("torch-formula", "torch-portable"),
]
IMAGES, CLASSES = 2, 5
UPRIGHT, CUBE = [0.6, 0.4, 3.1, 2.7], [0.6, 0.4, 0.2, 3.1, 2.7, 1.9]
POOLINGS = {  # a box, and the call
    "roi_align": (UPRIGHT, lambda api, x, rois: api.roi_align(x, rois, 2, 1.0, 2)),
    "adaptive": (UPRIGHT, lambda api, x, rois: api.roi_align(x, rois, 2)),
    "caffe": (UPRIGHT, lambda api, x, rois: api.caffe_roi_align(x, rois, 2, multi_interpolate=True)),
    "rotated": ([*UPRIGHT, 0.3], lambda api, x, rois: api.roi_align_rotated(x, rois, 2, 1.0, 1)),
    "3-D": (CUBE, lambda api, x, rois: api.roi_align_3d(x[:, :, None], rois, 2, 1.0, 1)),
    "3-D by rows": (CUBE, lambda api, x, rois: api.roi_align_3d(x[:, :, None], rois, (1, 1, 5), 1.0, 2)),
}


@pytest.mark.parametrize("name", POOLINGS)
def test_image_indices(request, front, name):
    (box, call), x = POOLINGS[name], uniform(IMAGES, 16 if "rows" in name else 2, 4, 5).float()
    rois = torch.tensor([[index, *box] for index in (-0.9, IMAGES - 0.1, -1, IMAGES)])
    for kernel in ("scatter", "tiles") if "torch-kernels" in request.node.name else ("tiles",):
        with roi_backward(kernel):
            _only_two_rows_count(front, call, [x, rois], [x, torch.tensor([[0, *box], [IMAGES - 1, *box]])])


def _only_two_rows_count(front, call, inputs, first_two):
    wanted = expected(call, first_two, 1, torch.ones_like)
    out, grad = front.run(call, inputs, 1, torch.ones(4, *wanted[0].shape[1:]))
    assert out[2:].isnan().all()
    assert_close(out[:2], wanted[0])
    assert_close(grad, wanted[1])


@pytest.mark.parametrize("kernel", ["ordered", "rows"])
def test_levels(front, kernel):
    def call(api, x, rois, levels):
        return api.multiscale_roi_align([x, x[:, :, :2, :3]], rois, 2, [1.0, 0.5], levels=levels)

    x, rois, levels = uniform(1, 2, 4, 5).float(), torch.tensor([[0, *UPRIGHT]] * 4), torch.tensor([0, 1, -1, 2])
    with roi_forward(kernel):
        _only_two_rows_count(front, call, [x, rois, levels], [x, rois[:2], levels[:2]])


@pytest.mark.parametrize("axes", [2, 3])
def test_samples_at_the_edges_of_each_axis(front, axes):
    """A sample counts from -1 up to the side's size."""
    sides, rois = (3, 4, 5)[:axes], []
    for axis, side in enumerate(reversed(sides)):
        for at in (-1, side, -1.125, side + 0.125):
            centre = torch.ones(axes).index_fill(0, torch.tensor(axis), at)
            rois.append(torch.cat([torch.zeros(1), centre - 0.5, centre + 0.5]))
    op = "roi_align" if axes == 2 else "roi_align_3d"
    out, grad = front.run(
        lambda api, *x: getattr(api, op)(*x, 1, 1.0, 1),
        [torch.ones(1, 1, *sides), torch.stack(rois)],
        1,
        torch.ones(4 * axes, *[1] * (axes + 1)),
    )
    assert out.flatten().tolist() == [1, 1, 0, 0] * axes and grad.sum() == 2 * axes


@pytest.mark.parametrize("op", ["cosin_add_m", "angular_margin", "margin_cross_entropy"])
def test_labels(front, op):
    def call(api, x, labels, *weight):
        return getattr(api, op)(x, *weight, labels, **{"scale": 4.0, "reduction": "none"} if weight else {})

    x, labels = uniform(4, CLASSES).float(), torch.tensor([-1, 0, CLASSES - 1, CLASSES])
    weight = [uniform(CLASSES, CLASSES).float()] if "entropy" in op else []
    wanted = expected(call, [x[:3], labels[:3], *weight], 1, torch.ones_like)
    out, grad = front.run(call, [x, labels, *weight], 1, torch.ones(4, *wanted[0].shape[1:]))
    assert out[3].isnan().all() and not grad[3].any()
    assert_close(out[:3], wanted[0])
    assert_close(grad[:3], wanted[1])


def test_the_first_and_last_bucket(front):
    edges = torch.tensor([-1.0, -0.5, 0.5, 1.0])
    x = torch.stack([edges.nextafter(torch.tensor(-math.inf)), edges], 1).flatten()
    (out,) = front.run(lambda api, x: api.bucket_one_hot(x, 4), [x], 0)
    assert out.argmax(1).tolist() == [0, 0, 0, 1, 2, 3, 3, 3] and out.sum() == 8


def test_as_many_nearest_classes_as_there_are(front):
    inputs = [uniform(2, 4).float(), uniform(CLASSES, 4).float()]
    _, classes = front.run(lambda api, *x: api.cosine_top_k(*x, CLASSES), inputs, 0)
    assert classes.sort().values.tolist() == [[*range(CLASSES)]] * 2
    with pytest.raises(ValueError, match="k must be at most"):
        front.run(lambda api, *x: api.cosine_top_k(*x, CLASSES + 1), inputs, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_excluded_classes(front, dtype):
    exclude = torch.tensor([-1, 0, CLASSES - 1, CLASSES])
    inputs = [uniform(4, 16).to(dtype), uniform(CLASSES, 16).to(dtype), exclude]
    cosines, classes = front.run(lambda api, x, w, skip: api.cosine_top_k(x, w, CLASSES, exclude=skip), inputs, 0)
    every = [*range(CLASSES)]
    assert classes.sort().values.tolist() == [every, [-1, *every[1:]], [-1, *every[:-1]], [-1] * CLASSES]
    assert torch.equal(cosines.isnan(), classes < 0)
