"""What is particular to `paste_masks`."""

import math

import numpy as np
import pytest
import torch
from torch.export import Dim

import tricaffe.torch as tc
from tests.support import reference, switches
from tests.support.cases import BOXES, uniform
from tests.support.frontends import Largest, assert_close
from tricaffe.ops import interpreter, launch
from tricaffe.ops.launcher import Launcher
from tricaffe.ops.paste.spec import Options
from tricaffe.ops.registry import PRIMITIVES

pytestmark = [pytest.mark.usefixtures("guarded"), pytest.mark.also("torch-formula", "torch-portable")]


def pasted(front, masks, boxes, size, threshold=None):
    inputs = [masks, torch.as_tensor(boxes)]
    return front.run(lambda api, *x: api.paste_masks(*x, size, threshold=threshold), inputs, 0)[0]


@pytest.mark.parametrize("axis", [1, 2])
def test_a_mask_fades_to_zero_half_a_cell_beyond_its_box(front, axis):
    masks, box, size = torch.tensor([[[4.0, 8.0]]]), [3, 0, 11, 1], (1, 14)
    if axis == 1:
        masks, box, size = masks.mT, [0, 3, 1, 11], (14, 1)
    wanted = [0, 0.5, 1.5, 2.5, 3.5, 4.5, 5.5, 6.5, 7.5, 7, 5, 3, 1, 0]
    assert pasted(front, masks, [box], size).flatten().tolist() == wanted
    assert pasted(front, masks, [box], size, 3.5).flatten().tolist() == [x >= 3.5 for x in wanted]


def test_empty_inverted_bad_and_enormous_boxes(front, unchecked):
    nan, inf = math.nan, math.inf
    boxes = [[1, 0, 1, 3], [0, 1.5, 3, 1.5], [3, 0, 0, 3], [3, 3, 0, 0], [0, 0, 1e-44, 3], [1e30, 0, 2e30, 3]]
    boxes += [[nan, 0, 3, 3], [0, 0, 3, inf], [-3e38, -3e38, 3e38, 3e38]]
    values = torch.tensor([*[0.0] * 6, nan, nan, 1])[:, None, None].expand(9, 3, 3)
    assert_close(pasted(front, torch.ones(9, 2, 2), boxes, (3, 3)), values)
    for threshold in (0.5, 1e-30):
        assert torch.equal(pasted(front, torch.ones(9, 2, 2), boxes, (3, 3), threshold), values >= threshold)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_mask_that_is_not_finite_stays_in_its_box(front, value):
    masks = torch.tensor([value, 1.0]).view(2, 1, 1).repeat(1, 2, 2)
    out = pasted(front, masks, [[2.0, 4, 4, 6]] * 2, (9, 7))
    assert not out[0, 4:6, 2:4].isfinite().any() and out[1].sum() == 4
    out[0, 3:7, 1:5] = 0  # a tap of weight 0 may be read
    assert not out[0].any()


@pytest.mark.parametrize("box_type", [torch.float32, torch.float64], ids=str)
def test_the_threshold_is_rounded_as_the_masks_are(front, box_type):
    """In float32, 0.7 lies below 0.7."""
    masks = torch.tensor([[[0.7, 0.69999]]])
    assert pasted(front, masks, torch.tensor([[0, 0, 2, 1]], dtype=box_type), (1, 2), 0.7).tolist() == [[[True, False]]]


def test_boxes_are_not_rounded_to_the_masks_type(front):
    out = pasted(front, torch.ones(1, 1, 1).bfloat16(), [[1001.0, 0, 1002, 1]], (1, 1004))
    assert out.flatten().nonzero().tolist() == [[1001]] and out.dtype == torch.bfloat16


@pytest.mark.parametrize("threads", [2, 7])
def test_threads_share_the_rows(monkeypatch, threads):
    inputs = uniform(5, 3, 4), BOXES[:, 1:], (23, 31)
    monkeypatch.setattr("tricaffe.ops.boxes.cpu.threads.TAPS_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert_close(tc.paste_masks(*inputs), reference.paste_masks(*inputs))


def test_with_a_threshold_the_formula_makes_no_float_image():
    class LargestFloats(Largest):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            before, result = self.elements, super().__torch_dispatch__(function, types, args, kwargs)
            self.elements = self.elements if getattr(result, "dtype", None) == torch.float32 else before
            return result

    from tricaffe.torch._arrays import InOp

    xp, inputs = InOp(on_cpu=True), (torch.rand(2, 4, 4), BOXES[:2, 1:].float())
    xp.entries = 1000
    with LargestFloats() as largest:
        (out,) = PRIMITIVES["paste_masks"].formula(xp, Options(100, 100, True, 0.5), *inputs)
    assert 0 < largest.elements <= 1000 and torch.equal(out, reference.paste_masks(*inputs, (100, 100), 0.5))


@pytest.mark.slow
def test_more_than_2_to_the_31_pixels_on_a_cpu():
    side, boxes = 2**15, torch.tensor([[0, 0, 2, 2]]).repeat(3, 1)
    boxes[2] += side - 2
    out = tc.paste_masks(torch.ones(3, 2, 2), boxes, (side, side), threshold=0.5)
    assert np.count_nonzero(out.numpy()) == 12 and out[2, -2:, -2:].all()


@pytest.mark.skipif(switches.HAS_GPU, reason="test_gpu.py uses a whole result of this size")
def test_the_kernel_reaches_past_2_to_the_31(kernels, monkeypatch):
    """Only the last program runs, so only its pages are touched."""
    side = 2**15

    def last_program(whole):
        arguments = whole.arguments | {"first_program": launch.Varying(whole.programs - 1)}
        return Launcher(whole._replace(programs=1, arguments=arguments))

    monkeypatch.undo()  # the guards would read the whole result
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(interpreter, "Launcher", last_program)
    out, boxes = np.zeros((3, side, side), bool), np.tile(np.float32([side - 2, side - 2, side, side]), (3, 1))
    inputs = np.ones((3, 2, 2), "float32"), boxes
    options = Options(side, side, True, 0.5)
    interpreter.run_on_numpy(PRIMITIVES["paste_masks"], launch.Machine("interpreter"), options, [out], inputs)
    assert out[2, -3:, -3:].tolist() == [[False] * 3, *[[False, True, True]] * 2]


class _OnItsImage(torch.nn.Module):
    def forward(self, masks, boxes, image):
        return tc.paste_masks(masks, boxes, image.shape)


@pytest.mark.parametrize("portable", [False, True])
def test_an_exported_graph_takes_any_sizes_and_has_no_gradient(portable):
    def inputs(count, *size):
        return uniform(count, 3, 4).requires_grad_(), BOXES[:count, 1:].clone(), torch.empty(size)

    shapes = {0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}, {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    with switches.route("portable" if portable else "cpu"):
        program = torch.export.export(_OnItsImage(), inputs(2, 9, 11), dynamic_shapes=shapes)
    assert ("tricaffe.paste_masks" in str(program.graph)) != portable
    masks, boxes, image = inputs(5, 21, 30)
    assert_close(out := program.module()(masks, boxes, image), reference.paste_masks(masks, boxes, image.shape))
    assert not out.requires_grad


@pytest.mark.parametrize("threshold", [2.3e-308, 1e-60, 1.2345678912345e-40, 1e50, 1.7e308])
def test_a_float64_threshold_beyond_float32(front, threshold):
    masks = torch.tensor([[[threshold, math.nextafter(threshold, 0)]]], dtype=torch.float64)
    assert pasted(front, masks, [[0.0, 0, 2, 1]], (1, 3), threshold).tolist() == [[[True, False, False]]]


def test_masks_with_a_channel_keep_it(front):
    masks, boxes = uniform(5, 1, 3, 4).float(), BOXES[:, 1:].float()
    assert_close(pasted(front, masks, boxes, (9, 8)), reference.paste_masks(masks[:, 0], boxes, (9, 8))[:, None])


def test_a_tensor_as_image_size():
    given = uniform(5, 3, 4), BOXES[:, 1:]
    assert_close(tc.paste_masks(*given, torch.tensor([9, 8])), reference.paste_masks(*given, (9, 8)))
