"""What earlier releases stored: format 1 is commit 99ecbbd, 2 is ab4760b, 3 is e1d26d3, and 4 is 6f931cd."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch

import tricaffe.torch as tc

from . import write

pytestmark = pytest.mark.oldest

every_format = pytest.mark.parametrize("version", [1, 2, 3, 4])


@pytest.fixture(autouse=True)
def _one_rank():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def stored(version, kind="format"):
    return torch.load(Path(__file__).with_name(f"{kind}{version}.pt"), weights_only=False)


@every_format
def test_each_module_gives_what_it_gave(version):
    found = stored(version)
    assert len(found) >= 12
    for name, (module, inputs, result) in found.items():
        for same in (module, copy.deepcopy(module)):
            torch.testing.assert_close(same(*inputs), result, msg=f"{name}: {{}}".format)


@every_format
def test_each_module_has_todays_options_and_state(version):
    today = {name: module for name, module, _ in write.modules()}
    today["pyramid"].keep_scales = version != 2  # format 2 stored its default, which was False
    for name, (module, inputs, result) in stored(version).items():
        if isinstance(module, tc.nn.ShardedArcFaceLoss):  # likewise
            today[name].full_state_dict = False
        assert module._keywords() == today[name]._keywords()
        today[name].load_state_dict(module.state_dict())
        torch.testing.assert_close(today[name](*inputs), result)


@every_format
def test_an_old_head_follows_a_margin_schedule_when_compiled(version):
    head, inputs, _ = stored(version)["ArcFaceLoss"]
    torch.compiler.reset()
    compiled = torch.compile(head, backend="eager", fullgraph=True)
    for head.margin in (0.1, 0.2):
        wanted = tc.margin_cross_entropy(inputs[0], head.weight, inputs[1], head.margin, sub_centers=2)
        torch.testing.assert_close(compiled(*inputs), wanted)


def test_old_poolers_keep_their_scales_on_a_padded_canvas():
    first, (maps, boxes, _), result = stored(1)["pyramid"]
    first(maps, boxes, [(64, 64)])
    torch.testing.assert_close(first(maps, boxes, [(30, 30)]), result)
    second, (maps, boxes, _), result = stored(2)["kept scales"]
    torch.testing.assert_close(second(maps, boxes, [(30, 30)]), result)


@every_format
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_exported_and_scripted_files_give_what_they_gave(version):
    found = stored(version, "graphs")
    assert len(found) >= (1, 3, 4, 4)[version - 1]
    for name, (data, inputs, results) in found.items():
        file = io.BytesIO(data.numpy().tobytes())
        graph = torch.export.load(file).module() if name == "exported" else torch.jit.load(file)
        torch.testing.assert_close(graph(*inputs), results)


@pytest.mark.parametrize("version", [2, 3, 4])
def test_swapped_extractors_give_what_they_gave_without_their_libraries(version):
    found = stored(version, "extractors")
    assert len(found) == 3
    for module, inputs, result in found.values():
        torch.testing.assert_close(module(*inputs), result)


@pytest.mark.parametrize("version", [3, 4])
@pytest.mark.parametrize("as_state_dict", [False, True])
def test_an_optimiser_resumes(version, as_state_dict):
    found = stored(version, "optimisers")
    assert len(found) == 4
    for head, optimizer, grad, wanted in found.values():
        if as_state_dict:
            state, optimizer = optimizer.state_dict(), type(optimizer)(head.parameters())
            optimizer.load_state_dict(state)
        head.weight.grad = grad.to_sparse(1)
        optimizer.step()
        rounding = 2**-6 if wanted.dtype == torch.bfloat16 else 1e-6
        torch.testing.assert_close(head.weight.detach(), wanted, rtol=0, atol=rounding * wanted.abs().max().item())
        assert "step" not in optimizer.param_groups[0]


def test_pickled_statistics():
    stats = pickle.loads(b"ctricaffe.ops.margin_loss.head\nStats\n(I1\nI2\nI3\ntR.")
    assert (stats.label_cosine, stats.rival) == (1, 3)
