"""What is particular to `locate_keypoints`."""

import itertools
import math

import pytest
import torch

import tricaffe
import tricaffe.torch as tc
from tests.support import reference
from tests.support.frontends import Largest, assert_close
from tricaffe.ops import host
from tricaffe.ops.keypoints import spec

pytestmark = [pytest.mark.usefixtures("guarded"), pytest.mark.also("torch-formula", "torch-portable")]


def located(front, heatmaps, boxes):
    return front.run(lambda api, *x: api.locate_keypoints(*x), [heatmaps, torch.as_tensor(boxes)], 0)


def check(front, heatmaps, boxes):
    found = located(front, heatmaps, boxes)
    for actual, wanted in zip(found, reference.locate_keypoints(heatmaps, torch.as_tensor(boxes)), strict=True):
        assert_close(actual, wanted)
    return found


@pytest.mark.gpu_check
def test_the_peak_may_lie_far_from_the_highest_cell(front):
    """The four cells of 1 overshoot by nearly all that any can, and just pass the lone cell."""
    signs, heatmaps = torch.tensor([-1.0, 1, 1, -1]), torch.zeros(1, 1, 20, 70)
    heatmaps[0, 0, 13:17, 63:67], heatmaps[0, 0, 2, 2] = (signs[:, None] * signs + 1) / 2, 1.45
    points, peaks = check(front, heatmaps, [[0, 0, 385, 110]])
    assert points[0, 0, 0] > 200 and peaks.item() > 1.44


def test_the_bounds_hold_and_are_tight():
    weights = torch.nn.functional.interpolate(torch.eye(4).double()[:, None, None], (1, 4004), mode="bicubic")[:, 0, 0]
    lobes = -weights[:, 1501:2503].clamp(max=0).sum(0).min().item()
    assert 0 < spec.OVERSHOOT_1D - lobes < 2e-4 and 0 < spec.OVERSHOOT_2D - 2 * lobes * (1 + lobes) < 2e-4


@pytest.mark.gpu_check
def test_the_first_pixel_in_row_order_wins_a_tie(front, small_blocks):
    heatmaps = torch.full((1, 5, 9, 10), 0.3)
    heatmaps[0, 1, 4, 5] = heatmaps[0, 2, 5] = heatmaps[0, 3, :, 6] = heatmaps[0, 4, 2, 7] = heatmaps[0, 4, 6, 2] = 1.7
    points, _ = check(front, heatmaps, [[0.0, 0, 40, 18]])
    assert (points[0] - 0.5).tolist() == [[0, 0], [21, 8], [0, 10], [25, 0], [29, 4]]


@pytest.mark.gpu_check
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_mirrored_rows_tie_midway_between_cells_too(front, dtype):
    half = torch.rand(1, 12, 1, 2, dtype=dtype)
    points, _ = located(front, torch.cat([half, half.flip(3)], 3).expand(1, 12, 5, 4), [[0.0, 0, 2, 13]])
    assert (points == 0.5).all()


def test_small_inverted_and_whole_number_boxes(front):
    boxes = torch.tensor([[3, 4, 3, 4], [9, 9, 2, 30], [-5, -7, -2, -3], [0, 0, 1, 17]])
    for kind in (torch.int32, torch.float16):
        check(front, torch.randn(4, 2, 7, 6), boxes.to(kind))


def test_the_boxes_own_precision_counts_their_pixels(front):
    """In float32 this side is 3, and in float64 a little more."""
    heatmaps = torch.tensor([[[[0, 0, 1.0]]]], dtype=torch.float64)
    points, peaks = located(front, heatmaps, [[-1e-9, 0, 3, 1]])
    assert peaks.item() == 1 and points[0, 0, 0].item() == pytest.approx(2.5)


@pytest.mark.gpu_check
def test_a_bad_box_or_heatmap_spoils_only_its_own_points(front, unchecked):
    heatmaps = torch.randn(5, 4, 3, 5)
    heatmaps[0, :3, 2, 4] = torch.tensor([math.nan, math.inf, -math.inf])
    boxes = torch.tensor(
        [[0, 0, 9, 9], [0, 0, 16385, 1], [0, -3e38, 1, 3e38], [math.inf, 0, 1, 1], [0, 0, 1, math.nan]]
    )
    for actual, wanted in zip(located(front, heatmaps, boxes), check(front, heatmaps[:1], boxes[:1]), strict=True):
        assert actual[1:].isnan().all() and actual[0, :3].isnan().all() and torch.equal(actual[0, 3], wanted[0, 3])


def test_values_near_the_end_of_the_type(front):
    check(front, torch.tensor([[[[-3e38, 2e38, -2.9e38], [-1e38, -3e38, 0]]]]), [[0.0, 0, 11, 7]])


@pytest.mark.gpu_check
def test_the_longest_side(front):
    heatmaps = torch.randn(2, 1, 40, 40).double()
    check(front, heatmaps, [[0, 0, spec.MOST_SIDE, 1], [0, 0, 1, spec.MOST_SIDE]])


def test_the_largest_box_on_a_cpu():
    """Its resized heatmap would take a gigabyte."""
    heatmaps = torch.zeros(1, 2, 64, 64)
    heatmaps[0, 1, 60, 3] = 1
    points, _ = tc.locate_keypoints(heatmaps, torch.tensor([[0, 0, spec.MOST_SIDE, spec.MOST_SIDE]]))
    assert points.tolist() == [[[0.5, 0.5], [3.5 * 256 - 0.5, 60.5 * 256 - 0.5]]]


def test_the_formula_stores_no_resized_heatmap(monkeypatch):
    monkeypatch.setattr(host, "LOOPS", {})
    with tricaffe.portable(), Largest() as largest:
        tc.locate_keypoints(torch.randn(1, 1, 8, 8), torch.tensor([[0, 0, 1000, 1000]]))
    assert largest.elements < 10_000


def test_no_boxes_or_no_points(front):
    for count, points in ((0, 3), (2, 0)):
        found = located(front, torch.ones(count, points, 4, 4), torch.ones(count, 4))
        assert [x.shape for x in found] == [(count, points, 2), (count, points)]


def test_vmap_compile_and_export():
    class Locate(torch.nn.Module):
        def forward(self, heatmaps, boxes):
            return tc.locate_keypoints(heatmaps, boxes)

    heatmaps, boxes = torch.randn(2, 5, 3, 6, 7), torch.rand(2, 5, 4).cumsum(2) * 20
    wanted = [reference.locate_keypoints(*x) for x in zip(heatmaps, boxes, strict=True)]
    count = torch.export.Dim("count")
    exported = torch.export.export(Locate(), (heatmaps[0, :3], boxes[0, :3]), dynamic_shapes=[{0: count}] * 2).module()
    found = [[x[1] for x in torch.vmap(Locate())(heatmaps, boxes)], exported(heatmaps[1], boxes[1])]
    found.append(torch.compile(Locate(), backend="aot_eager", fullgraph=True)(heatmaps[1], boxes[1]))
    for results, i in itertools.product(found, range(2)):
        assert_close(results[i], wanted[1][i])


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
def test_a_portable_trace_is_refused():
    with tricaffe.portable(), pytest.raises(ValueError, match="portable graph"):
        torch.jit.trace(tc.locate_keypoints, (torch.ones(1, 1, 2, 2), torch.ones(1, 4)))
