"""`centres` and `with_classes` on one device. The workers beside this file have them on several."""

import numpy as np
import pytest
import torch

import tricaffe.torch as tc
from tests.support.switches import HAS_GPU

DEVICE = "cuda" if HAS_GPU else "cpu"


@pytest.mark.parametrize("kind", [tc.nn.ArcFaceLoss, tc.nn.CosFaceLoss, tc.nn.CurricularFaceLoss])
@pytest.mark.parametrize("form", [list, torch.tensor, lambda x: np.array(x[::-1], np.int16)[::-1]])
def test_classes_are_added_dropped_and_reordered(monkeypatch, kind, form):
    for name in ("CPU_ENTRIES", "DEVICE_ENTRIES"):
        monkeypatch.setattr(f"tricaffe.torch.nn._heads.classes.{name}", 800)
    head = kind(5, 200, 0.3, scale=8.0, sub_centers=2, sample_rate=0.9, device=DEVICE, dtype=torch.float64)
    torch.nn.init.normal_(head.weight)
    batch = torch.randn(7, 200, device=DEVICE), torch.arange(7, device=DEVICE)
    head(batch[0], batch[1] % 5).backward()
    before = {name: x.clone() for name, x in head.eval().state_dict().items()}
    new = head.with_classes(form([4, -1, 0, 0, 2, -1, 1]))
    assert type(new) is kind and not new.training and new.weight.grad is None
    assert repr(new) == repr(head).replace("num_classes=5", "num_classes=7")
    centres = new.weight.detach().view(7, 400)
    assert torch.equal(centres[[0, 2, 3, 4, 6]], before["weight"].view(5, 400)[[4, 0, 0, 2, 1]])
    assert centres[[1, 5]].std(1).tolist() == pytest.approx([0.01] * 2, rel=0.2)
    assert not head.curricular or new.t == head.t != 0

    new.train()(*batch).backward()
    assert new.weight.grad.view(7, 400).any(1).all()
    torch.optim.SGD(new.parameters(), 1.0).step()
    new.margin = 0.1
    torch.testing.assert_close(head.state_dict(), before, rtol=0, atol=0)
    assert (head.margin, head.num_classes) == (0.3, 5)


def test_a_learnt_scale_is_copied_a_frozen_weight_stays_frozen_and_no_number_is_drawn_in_vain():
    head = tc.nn.ArcFaceLoss(5, 4, scale=torch.nn.Parameter(torch.tensor(8.0)))
    head.weight.requires_grad_(False)
    state = torch.get_rng_state()
    new = head.with_classes(range(3))
    assert torch.equal(torch.get_rng_state(), state)
    assert new.scale == 8 and new.scale is not head.scale and new.scale.requires_grad and not new.weight.requires_grad


@pytest.mark.parametrize(
    ("classes", "error", "message"),
    [
        ([0, 5], ValueError, "classes must be from -1 to 4, got 5 at index 1"),
        ([-2], ValueError, "got -2 at index 0"),
        (np.array([2**64 - 1], np.uint64), ValueError, "got 18446744073709551615 at index 0"),
        ([], ValueError, "at least one class"),
        (3, ValueError, r"classes must have shape \[classes\], got \[\]"),
        ([[0]], ValueError, "classes must have shape"),
        ([0.0], TypeError, "classes must have one of the types .*, got float"),
        (torch.ones(5, dtype=torch.bool), TypeError, "got bool"),
        ({0, 1}, TypeError, "classes must be a sequence of integers, got set"),
        ([2**70], TypeError, "classes must be a sequence of integers"),
    ],
)
def test_bad_classes(classes, error, message):
    with pytest.raises(error, match=message):
        tc.nn.ArcFaceLoss(5, 4).with_classes(classes)


def test_a_computed_weight_is_refused():
    head = torch.nn.utils.parametrizations.weight_norm(tc.nn.ArcFaceLoss(5, 4))
    with pytest.raises(TypeError, match="weight must be a plain parameter"):
        head.with_classes([0])


def test_the_parameters_keep_their_order_and_hooks_their_owners():
    class Log:
        calls = 0

        def note(self, *_):
            self.calls += 1

    head, log = tc.nn.ArcFaceLoss(5, 4), Log()
    head.scale, head.margin = torch.nn.Parameter(torch.tensor(8.0)), torch.tensor(0.3, requires_grad=True) * 1
    head.register_forward_hook(log.note)
    new = head.with_classes([0, -1])
    new(torch.ones(1, 4), torch.tensor([1]))
    assert [name for name, _ in new.named_parameters()] == ["weight", "scale"] and log.calls == 1


@pytest.mark.parametrize("shape", [(2, 4), (2, 3, 4)], ids=str)
def test_fresh_centres_go_to_the_fresh_classes_in_order(shape):
    head, fresh = tc.nn.CosFaceLoss(5, 4, sub_centers=3, device=DEVICE), torch.randn(shape, requires_grad=True)
    state = torch.get_rng_state()
    centres = head.with_classes([-1, 2, -1], fresh).weight.detach().view(3, 3, 4).cpu()
    assert torch.equal(centres[::2], fresh.detach().view(2, -1, 4).expand(2, 3, 4))
    assert torch.equal(centres[1], head.weight[6:9].cpu()) and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("classes", "options", "message"),
    [
        ([0, -1], {"fresh": torch.ones(2, 4)}, r"fresh must have shape \[1, 4\]"),
        ([0, -1], {"fresh": torch.ones(1, 2, 4)}, r"fresh must have shape \[1, 3, 4\]"),
        ([-1], {"fresh": torch.ones(0, 4).mean(0, True)}, "fresh must be finite"),
        ([0, -1], {"sub_centers": 1}, "sub_centers must stay 3 unless all classes are fresh"),
        ([-1], {"sub_centers": 0}, "sub_centers must be from 1 to 64"),
    ],
)
def test_bad_fresh_centres(classes, options, message):
    with pytest.raises(ValueError, match=message):
        tc.nn.ArcFaceLoss(5, 4, sub_centers=3).with_classes(classes, **options)


def test_a_wrapped_method_is_refused():
    head = tc.nn.ArcFaceLoss(5, 4)
    head.forward = torch.autocast("cpu")(head.forward)
    with pytest.raises(TypeError, match="the new head's forward would call the old head"):
        head.with_classes([0])
    del head.forward
    assert head.with_classes([0]).num_classes == 1


@pytest.mark.parametrize("sparse", [False, True])
def test_centres_and_their_gradient(sparse):
    head = tc.nn.ArcFaceLoss(5, 4, sub_centers=2, sample_rate=0.5, sparse_grad=sparse, device=DEVICE)
    found, whole = head.centres([3, -2, 1, 3]), head.weight.detach().view(5, 2, 4)
    assert torch.equal(found, whole[[3, 0, 1, 3]] * torch.tensor([1, 0, 1, 1], device=DEVICE)[:, None, None])
    found.sum().backward()
    assert head.weight.grad.to_dense()[::2, 0].tolist() == [0, 1, 0, 2, 0] and head.centres([]).shape == (0, 2, 4)
    assert not sparse or head.weight.grad.indices().tolist() == [[2, 3, 6, 7]]


def test_centres_compile_and_refuse_a_class_out_of_range(monkeypatch):
    head, classes = tc.nn.ArcFaceLoss(5, 4), torch.tensor([4, 5], dtype=torch.uint8)
    with pytest.raises(ValueError, match="classes must be whole and below 5, got 5 in row 1"):
        head.centres(classes)
    monkeypatch.setenv("TRICAFFE_CHECK", "0")
    for centres in (head.centres, torch.compile(head.centres, backend="aot_eager", fullgraph=True)):
        assert torch.equal(centres(classes)[0], head.weight[4:]) and centres(classes)[1].isnan().all()
