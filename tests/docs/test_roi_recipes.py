"""Each recipe in docs/roi_recipes.md computes what it says."""

import itertools

import numpy as np
import pytest
import torch
import torchvision
from torch.nn import functional

import tricaffe.torch as tc
from tests.support.pages import ROOT, python_blocks


@pytest.fixture(scope="module")
def recipes():
    names = {}
    for block in python_blocks(ROOT / "docs/roi_recipes.md"):
        exec(block, names)
    return names


def boxes_within(side, *shape, least=1.0):
    low = torch.rand(*shape, 2, dtype=torch.float64) * (side - least) / 2
    return torch.cat([low, low + least + torch.rand_like(low) * (side - least) / 2], -1)


@pytest.mark.parametrize("scale", [1.0, 0.25, 4.0])
def test_segments(recipes, scale):
    x = torch.randn(2, 3, 16)
    pooled = recipes["pool_segments"](x, torch.tensor([[1, 2 / scale, 14 / scale]]), 4, scale)
    torch.testing.assert_close(pooled, functional.avg_pool1d(x[1:, :, 2:14], 3))


def test_whole_number_segments(recipes):
    x = torch.randn(2, 3, 16)
    pooled = recipes["pool_segments"](x, torch.tensor([[1, 2, 14]]), 4)
    torch.testing.assert_close(pooled, functional.avg_pool1d(x[1:, :, 2:14], 3))


def test_position_sensitive_pooling_with_16_bit_boxes(recipes):
    x, boxes = torch.randn(8, 49, 12, 12), torch.tensor([[7, 1, 2, 10, 11]])
    torch.testing.assert_close(
        recipes["position_sensitive"](x, boxes.bfloat16(), 7), torchvision.ops.ps_roi_align(x, boxes.float(), 7)
    )


@pytest.mark.parametrize(
    ("name", "shape", "boxes"),
    [
        ("crop_with_air", (1, 4, 4, 4), lambda n: torch.tensor([[n - 1.0, -5, 0, 0, 3, 4, 4]]).repeat(n, 1)),
        ("position_sensitive", (8, 4, 4), lambda n: torch.tensor([[n - 1.0, 0, 1, 3, 4]]).repeat(n, 1)),
        ("pool_tubes", (1, 2, 4, 4), lambda n: boxes_within(4, n, 3, 2).float()),
    ],
)
def test_export_with_a_dynamic_batch(recipes, name, shape, boxes):
    class Recipe(torch.nn.Module):
        def forward(self, x, boxes):
            return recipes[name](x, boxes, 2)

    example, other = ((torch.randn(n, *shape), boxes(n)) for n in (3, 5))
    program = torch.export.export(Recipe(), example, dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}] * 2)
    torch.testing.assert_close(program.module()(*other), Recipe()(*other))


def test_tubes(recipes):
    clip, tubes = torch.randn(2, 3, 4, 8, 9).double(), boxes_within(16, 2, 5, 4)
    pooled = recipes["pool_tubes"](clip, tubes, 2, 0.5)
    for n, t in itertools.product(range(2), range(4)):
        wanted = torchvision.ops.roi_align(clip[n, None, :, t], [tubes[n, :, t]], 2, 0.5, aligned=True)
        torch.testing.assert_close(pooled[n, :, :, t], wanted)


@pytest.mark.parametrize("ratio", [-1, 2])
def test_position_sensitive_pooling(recipes, ratio):
    x = torch.randn(2, 18, 12, 12).double().requires_grad_()
    boxes = torch.cat([torch.tensor([[1], [0], [1], [0]]), boxes_within(24, 4)], 1)
    results = [pool(x, boxes, 3, 0.5, ratio) for pool in (recipes["position_sensitive"], torchvision.ops.ps_roi_align)]
    torch.testing.assert_close(*((y, torch.autograd.grad(y.sin().sum(), x)) for y in results))


def test_tensorflows_pyramid(recipes):
    """Its level is 4 + ⌊log2(side / 224)⌋, and a bin is the bilinear sample at its centre."""
    maps = {str(level): torch.randn(2, 512 >> level, 512 >> level, 3) for level in (4, 3)}
    boxes = torch.stack([boxes_within(200, 3, least=16), boxes_within(512, 3, least=250)]).float()
    pooled = recipes["multilevel_crop_and_resize"]({k: x.numpy() for k, x in maps.items()}, boxes.numpy(), 4)
    for image, level in enumerate((3, 4)):
        cells, centres = boxes[image, :, :, None] / 2**level, (torch.arange(4) + 0.5) / 4
        y, x = (cells[:, i] + centres * (cells[:, i + 2] - cells[:, i]) for i in (0, 1))
        grid = torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), 3) * 2 / ((512 >> level) - 1) - 1
        source = maps[str(level)][image].permute(2, 0, 1).expand(3, -1, -1, -1)
        wanted = functional.grid_sample(source, grid, padding_mode="border", align_corners=True)
        np.testing.assert_allclose(pooled[image], wanted.permute(0, 2, 3, 1), atol=1e-4)


def test_nndetections_order(recipes):
    a, b, c = (1.2, 4.4), (0.3, 7.1), (5.5, 10.9)
    rois = torch.tensor([[0, a[0], b[0], a[1], b[1], *c]], dtype=torch.float64)
    centres = [
        low + (torch.arange(n) + 0.5) * (high - low) / n for (low, high), n in zip((a, b, c), (2, 3, 4), strict=True)
    ]
    ramps = torch.stack(torch.meshgrid(*(torch.arange(n).double() for n in (6, 9, 12)), indexing="ij"))[None]
    wanted = torch.stack(torch.meshgrid(*centres, indexing="ij"))[None].double()
    torch.testing.assert_close(recipes["nndetection_roi_align"](ramps, rois, (2, 3, 4)), wanted, rtol=0, atol=1e-6)


def test_adaptive_crops_of_fine_stripes_are_grey_where_a_fixed_ratio_aliases(recipes):
    frames = (torch.arange(72) % 2 * 255).byte().expand(1, 3, 72, 72)
    boxes = torch.tensor([[0.0, 0, 0, 72, 72]])
    assert (recipes["person_crops"](frames, boxes, (8, 8)) - 0.5).abs().max() < 0.06
    assert (tc.roi_align(frames, boxes, 8, sampling_ratio=1, aligned=True) / 255 - 0.5).abs().min() == 0.5


def test_a_pyramid_of_volumes(recipes):
    volumes = [torch.full((1, 1, 8 >> i, 8 >> i, 8 >> i), i + 1.0) for i in range(4)]
    volumes[2][..., 1] = 9
    boxes, levels = torch.tensor([[0.0, 0, 0, 0, 4, 4, 4]]).repeat(5, 1), torch.tensor([2, 0, 1, 2, 0])
    boxes[3, 1:] += 4
    crops = recipes["pool_3d_pyramid"](volumes, boxes, levels, 1, [1, 0.5, 0.25, 0.125])
    assert crops.flatten().tolist() == [3.75, 1, 2, 8.25, 1]


def test_air_outside_a_scan(recipes):
    scan = torch.full((1, 1, 4, 4, 4), 40, dtype=torch.int16)
    crop = recipes["crop_with_air"](scan, torch.tensor([[0.0, -5, 0, 0, 3, 4, 4]]), (1, 1, 4))
    assert crop.flatten().tolist() == [-1000, -1000, 40, 40]


def test_labels_are_not_averaged(recipes):
    labels = torch.tensor([1, 1, 3, 1, 3, 3], dtype=torch.uint8).expand(1, 1, 2, 2, 6)
    crop = recipes["crop_labels"](labels, torch.tensor([[0.0, 0, 0, 0, 12, 2, 2]]), (1, 1, 4), 4)
    assert crop.flatten()[[0, 1, 3]].tolist() == [1, 3, 0]
