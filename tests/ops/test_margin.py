"""The angular margin: thresholds, bad labels, and the forms that labels and margins take."""

import math

import numpy as np
import pytest
import torch

from tests.support import reference
from tests.support.cases import uniform
from tests.support.frontends import assert_close

pytestmark = [pytest.mark.usefixtures("guarded", "small_blocks"), pytest.mark.also("torch-portable")]
NAN, INF = float("nan"), float("inf")

FALLBACKS = ["linear", "continuous", "easy", "clip", "none"]


@pytest.mark.parametrize("fallback", [*FALLBACKS, "caffe"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_margin_at_the_ends_and_the_threshold(front, fallback, dtype):
    def call(api, cosine, labels):
        if fallback == "caffe":
            return api.cosin_add_m(cosine, labels, 0.5)
        return api.angular_margin(cosine, labels, 0.5, fallback=fallback)

    threshold = math.cos(math.pi - 0.5)
    cosine = torch.tensor([1, -1, 1.25, -1.25, 0, 0.999, threshold - 1e-5, threshold + 1e-5], dtype=dtype)
    _, grad = front.check(call, [torch.stack([cosine, cosine], 1), torch.zeros(8, dtype=torch.int64)])
    assert grad.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.uint64, torch.float32], ids=str)
def test_cosin_add_m_takes_caffe_blobs(front, dtype):
    cosine, labels = uniform(3, 300), torch.tensor([2, 0, 200])
    blobs = [cosine[..., None, None], labels.to(dtype).reshape(3, 1, 1, 1)]
    out, _ = front.run(lambda api, x, y: api.cosin_add_m(x, y), blobs)
    assert_close(out, reference.cosin_add_m(cosine, labels)[..., None, None])


@pytest.mark.parametrize("bad", [150.0, 1e12, 0.5, NAN])
def test_a_bad_label_spoils_only_its_row(front, unchecked, bad):
    cosine, labels = uniform(3, 150), torch.tensor([1.0, bad, 149.0])
    out, grad = front.run(lambda api, x, y: api.cosin_add_m(x, y), [cosine, labels])
    assert out[1].isnan().all()
    assert not grad[1].any()
    assert_close(out[::2], reference.cosin_add_m(cosine[::2], labels[::2]))


@pytest.mark.parametrize("margin", [np.array(0.3), np.array([0.3, 0.1, 0.2], "float32"), np.arange(3)[::-1]], ids=str)
def test_a_numpy_array_does_as_a_margin(front, margin):
    def call(api, cosine, labels):
        return api.angular_margin(cosine, labels, torch.tensor(margin.copy()) if api is reference else margin)

    front.check(call, [uniform(3, 5), torch.tensor([0, 4, 2])])


@pytest.mark.also("jax-portable")
def test_the_margins_slope_at_values_that_are_not_finite(front):
    labels, grad = torch.zeros(2).long(), torch.tensor([[NAN], [1.0]])
    _, back = front.run(lambda api, *x: api.angular_margin(*x), [torch.tensor([[NAN], [0]]), labels], grad=grad)
    assert back.isnan().tolist() == [[True], [False]]
    _, back = front.run(lambda api, *x: api.cosin_add_m(*x), [torch.tensor([[INF], [-INF]]), labels], grad=grad > 0)
    assert back.tolist() == [[0], [1]]
