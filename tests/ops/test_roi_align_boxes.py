"""The forward kernel in which a warp takes a whole box, and the order in which it takes them."""

from unittest.mock import patch

import pytest
import torch

import tricaffe.torch as tc
from tests.support.cases import BOXES, uniform
from tests.support.frontends import Jax, Torch, assert_close, expected
from tests.support.switches import roi_forward, wide_offsets
from tricaffe._tune.calls import planned
from tricaffe.ops.launch import Machine
from tricaffe.ops.launcher import Launcher

pytestmark = [pytest.mark.usefixtures("guarded"), pytest.mark.gpu_check]
NAN, INF = float("nan"), float("inf")
KERNELS = {
    "rows": ["roi_rows_kernel"],
    "boxes": ["roi_boxes_kernel"],
    "ordered": ["roi_order_kernel", "roi_boxes_kernel"],
}
every_kernel = pytest.mark.parametrize("kernel", KERNELS)


def _scattered(count, images=2, side=24):
    """Many of them are partly or wholly off a map of that side."""
    corner = uniform(count, 2, low=-0.5 * side, high=1.1 * side)
    return torch.cat([torch.randint(images, (count, 1)), corner, corner + uniform(count, 2, low=0, high=side)], 1)


def _pyramid(api, fine, coarse, boxes, levels=None):
    options = {"canonical_scale": 12, "canonical_level": 2, "levels": levels}
    return api.multiscale_roi_align([fine, coarse], boxes, (3, 2), [0.5, 0.25], **options)


def _maps(channels=2):
    return [uniform(2, channels, 12, 12), uniform(2, channels, 6, 6)]


@pytest.mark.parametrize("ratio", [1, 2])
@pytest.mark.parametrize("bins", [1, 7, 8, 14, (2, 17), (19, 3)], ids=str)
def test_every_shape_of_patch(kernels, guarded, bins, ratio):
    inputs = [uniform(2, 2, 12, 12), _scattered(9)]
    with roi_forward("ordered"):
        Torch(kernels).check(lambda api, *x: api.roi_align(*x, bins, 0.5, ratio, True), inputs, 0)
    assert guarded == KERNELS["ordered"]


@every_kernel
@pytest.mark.parametrize("framework", [Torch, Jax])
@pytest.mark.oldest
@pytest.mark.early
def test_a_pyramid(kernels, guarded, framework, kernel):
    with roi_forward(kernel):
        framework(kernels).check(_pyramid, [*_maps(), _scattered(7)], 0)
    assert list(dict.fromkeys(guarded)) == KERNELS[kernel]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.uint8, torch.bool, torch.int16], ids=str)
def test_narrow_maps_and_a_last_block_of_channels_that_is_not_full(kernels, guarded, dtype):
    maps, boxes = [(100 * x.clamp(min=0)).to(dtype) for x in _maps(19)], _scattered(5).float()
    with roi_forward("ordered"):
        (out,) = Torch(kernels).run(_pyramid, [*maps, boxes], 0)
    assert_close(out, *expected(_pyramid, [*(x.double() for x in maps), boxes], 0))
    assert guarded == KERNELS["ordered"]


def test_wide_offsets_and_small_blocks(kernels, small_blocks):
    with roi_forward("ordered"), wide_offsets():
        Torch(kernels).check(_pyramid, [*_maps(3), _scattered(6), torch.tensor([1, 0, 0, 1, 1, 0])], 0)


def test_the_order_changes_no_bit(kernels):
    maps, boxes, shuffle = [x.float() for x in _maps()], _scattered(40).float(), torch.randperm(40)
    with roi_forward("boxes"):
        (plain,) = Torch(kernels).run(_pyramid, [*maps, boxes], 0)
    with roi_forward("ordered"):
        (ordered,), (shuffled,) = (Torch(kernels).run(_pyramid, [*maps, x], 0) for x in (boxes, boxes[shuffle]))
    assert torch.equal(ordered, plain)
    assert torch.equal(shuffled, plain[shuffle])


def _order_of(device, x, boxes):
    """The result, and the rows in the order in which they were pooled."""
    orders, run = [], Launcher.__call__

    def noting(launcher, buffers):
        orders.append(buffers[launcher.launch.arguments["order"].slot])
        run(launcher, buffers)

    with roi_forward("ordered"), patch.object(Launcher, "__call__", noting):
        out = tc.roi_align(x.to(device), boxes.to(device), 1, 1.0, 1)
    return out.cpu(), orders[0].tolist()


def test_boxes_go_by_image_and_then_along_a_z_curve(kernels):
    places = [(0, 0, 0), (0, 0, 1), (0, 1, 0), (0, 1, 1), (0, 0, 2), (0, 1, 3), (0, 2, 0), (0, 3, 3), (1, 0, 0)]
    boxes = torch.tensor([[n, 8 * x + 1, 8 * y + 1, 8 * x + 5, 8 * y + 5] for n, y, x in places], dtype=torch.float32)
    shuffle = torch.randperm(len(boxes))
    assert _order_of(kernels, torch.ones(2, 1, 32, 32), boxes[shuffle])[1] == shuffle.argsort().tolist()


@pytest.mark.early
def test_the_order_holds_each_row_once_whatever_the_boxes(kernels, unchecked):
    """Over 1,024 of them make two runs. Some are equal, some far away and some bad."""
    x, boxes = uniform(2, 1, 24, 24), _scattered(1100)
    boxes[100:200], boxes[1050:1060, 1:] = boxes[0], 1e30
    wanted = expected(lambda api, *x: api.roi_align(*x, 1, 1.0, 1), [x, boxes], 0)[0]
    for row, column, value in ((5, 0, 2), (6, 0, -1), (1023, 1, NAN), (1024, 4, -INF), (1099, 0, NAN)):
        boxes[row, column], wanted[row] = value, NAN
    out, order = _order_of(kernels, x, boxes)
    assert sorted(order) == list(range(1100))
    assert_close(out, wanted)


@every_kernel
@pytest.mark.parametrize("ratio", [1, 2])
def test_samples_off_the_map_read_no_other_pixel(kernels, kernel, ratio):
    """Each pixel that is not finite is one that no sample touches, but that a clamped or zeroed position would."""
    x = uniform(1, 1, 12, 12)
    spoiled = x.clone()
    spoiled[..., :3, :], spoiled[..., :3] = NAN, INF
    boxes = torch.tensor([[0, 5, 6, 19, 21], [0, 4, 4, 9, 30], [0, -20, 5, -4, 9], [0, 14, 14, 19, 19]]).double()

    def call(api, *x):
        return api.roi_align(*x, 3, 1.0, ratio)

    with roi_forward(kernel):
        assert_close(*Torch(kernels).run(call, [spoiled, boxes], 0), *expected(call, [x, boxes], 0))


@every_kernel
def test_bad_levels_and_negative_areas(kernels, unchecked, kernel):
    maps, boxes = _maps(), torch.cat([BOXES[:2], torch.tensor([[0, 9, 2, 3, 8]])])
    with roi_forward(kernel):
        (by_area,) = Torch(kernels).check(_pyramid, [*maps, boxes], 0)
        (by_choice,) = Torch(kernels).run(_pyramid, [*maps, boxes, torch.tensor([2, 1, -1])], 0)
    assert not by_area[2].any()
    assert by_choice.isnan().flatten(1).all(1).tolist() == [True, False, True]


def test_without_images_every_box_is_bad(kernels, unchecked):
    assert tc.roi_align(torch.ones(0, 2, 4, 4, device=kernels), BOXES.to(kernels), 2, 1.0, 2).isnan().all()


def test_more_boxes_than_int32_can_number():
    x, boxes = torch.ones(1, 1, 8, 8, device="meta"), torch.ones(2**31 + 5, 5, device="meta")
    with pytest.raises(ValueError, match="too large for a GPU"):
        planned(lambda: tc.roi_align(x, boxes, 1, 1.0, 2), Machine())


@pytest.mark.parametrize(
    ("arch", "boxes", "channels", "options", "kernel"),
    [
        ("sm_90", 256, 32, {}, "ordered"),
        ("gfx942", 256, 32, {"sampling_ratio": 1}, "ordered"),
        ("sm_90", 255, 32, {}, "boxes"),
        ("sm_90", 256, 31, {}, "boxes"),
        ("sm_90", 256, 32, {"sampling_ratio": 3}, "rows"),
        ("sm_90", 256, 32, {"interpolation": "bicubic"}, "rows"),
        ("sm_75", 256, 32, {}, "rows"),
    ],
)
def test_which_kernels_are_the_default(arch, boxes, channels, options, kernel):
    inputs = torch.ones(2, channels, 50, 50, device="meta"), torch.ones(boxes, 5, device="meta")
    launches = planned(lambda: tc.roi_align(*inputs, 7, **{"sampling_ratio": 2} | options), Machine(arch))
    assert [x.kernel.__name__ for x in launches] == KERNELS[kernel]
