"""The recipes in docs/recipes.md that change, clean or search the classes."""

import io

import pytest
import torch

import tricaffe.torch as tc
from tests.support.pages import ROOT, python_blocks


@pytest.fixture(scope="module")
def recipes():
    first, *blocks = python_blocks(ROOT / "docs/recipes.md")
    names = {}
    for block in [
        first,
        *(x for x in blocks if any(f"def {name}" in x for name in ("for_people", "clean", "recall", "update("))),
    ]:
        exec(block, names)
    return names


def test_new_people_are_learnt_and_the_others_stay_known(recipes):
    faces, head = torch.eye(16)[:4], tc.nn.ArcFaceLoss(3, 16, scale=8.0)
    head.load_state_dict({"weight": faces[:3]})
    tuned, faces = recipes["for_people"](head, "abc", "cda"), faces[[2, 3, 0]]
    assert tuned.predict(faces[::2]).tolist() == [0, 2]
    optimizer = torch.optim.AdamW(tuned.parameters(), 0.005)
    for _ in range(20):
        optimizer.zero_grad()
        tuned(faces, torch.arange(3)).backward()
        optimizer.step()
    cosines, classes = tuned.top_k(faces)
    assert classes.flatten().tolist() == [0, 1, 2] and cosines.min() > 0.6


def test_cleaning_keeps_the_dominant_centres_and_their_examples(recipes):
    head = tc.nn.CosFaceLoss(2, 64, 0.3, sub_centers=3, label_smoothing=0.1)
    head.load_state_dict({"weight": torch.eye(64)[:6]})
    centres = torch.tensor([1, 5, 1, 0, 5, 2, 1, 3, 5])
    single, kept = recipes["cleaned"](head, torch.eye(64)[centres] + 0.02 * torch.randn(9, 64), centres // 3)
    assert torch.equal(single.weight, torch.eye(64)[[1, 5]])
    assert repr(single) == repr(head).replace("sub_centers=3", "sub_centers=1")
    assert kept.tolist() == [x in (1, 5) for x in centres.tolist()]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_model_with_wespeakers_projection_is_scripted(recipes):
    class Speaker(torch.nn.Module):
        def forward(self, x):
            return 2 * x

    model = Speaker()
    model.add_module("projection", recipes["Projection"](4, 5))
    torch.jit.save(scripted := torch.jit.script(model), io.BytesIO())
    assert scripted(torch.ones(1)) == 2 and model.projection(torch.ones(2, 4), torch.arange(2))[1].requires_grad


def test_recall_and_duplicates_with_equal_rows(recipes):
    gallery = torch.tensor([[1.0, 0], [0, 1], [1, 0], [0.3, 1], [torch.nan, 0]])
    labels = torch.tensor([0, 1, 1, 1, 1])
    assert [recipes["recall"](gallery, labels, k).item() for k in (1, 2)] == pytest.approx([0.4, 0.6])
    assert recipes["duplicates"](gallery).tolist() == [[0, 2], [2, 0]]
