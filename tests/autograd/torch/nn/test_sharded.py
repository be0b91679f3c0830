"""The class-sharded head, in real processes on loopback."""

import functools
import pickle
import re
import subprocess
import sys

import pytest
import torch

from bench.gpu import REHEARSAL, cuda, sized
from tests.support.pages import ROOT
from tests.support.ranks import assert_passed, launch, run_checks
from tricaffe.torch.nn import ArcFaceLoss, ShardedArcFaceLoss

HEAD_CHECKS = "rules curriculum row_counts nearest"
CHANGES = "other_classes bfloat16_steps"
LOOPS = "wrapping clipping logging loss_scaling accumulation sparse_steps checkpointed_activations one_file"
CHECKS_BETWEEN_RANKS = "disagreements odd_calls lost_shards one_shard"
HABITS = """optimisers reassigned_gradients master_copies a_lone_log_at_any_point changing_the_weight initialisers
moving_averages writes_into_a_gathered_weight fsdp a_branch_on_one_rank copies conversions a_step_inside_backward
a_step_copies_no_shard sparse_sums full_checkpoints_through_pytorchs_helpers a_frozen_backbone
the_recipe_for_class_weights the_recipe_for_a_moving_average"""
HABITS_BETWEEN_RANKS = "optimisers_that_need_more refusals the_python_reducer a_lone_rank"
CLASSES = """the_usual_save distributed_checkpoints one_rank_loads writes_into_state_dicts centres a_centre_loss
fresh_centres the_recipes_for_classes reductions_with_each_ranks_own_data errors_name_their_cause made_without_a_group
the_order_on_gpus"""
# By name: the worker, its ranks and its checks. A launch may read the checkpoints of those before it.
LAUNCHES = {
    "three": (
        "loop",
        3,
        "parity options initial_state low_precision small_losses labels sampling subgroup "
        f"{HEAD_CHECKS} {CHANGES} {CHECKS_BETWEEN_RANKS} {LOOPS} stop save example",
    ),
    "kernels": ("loop", 2, f"resume parity low_precision small_losses {HEAD_CHECKS} example"),
    "two": ("loop", 2, f"{LOOPS} one_shard go_on"),
    "habits of three": ("habit", 3, f"{HABITS} {HABITS_BETWEEN_RANKS}"),
    "habits of two": ("habit", 2, "fsdp a_branch_on_one_rank saving_in_another_process"),
    "programs of three": ("program", 3, "each_step programs backward_passes"),
    "programs of two": ("program", 2, "programs"),
    "programs of one": ("program", 1, "programs backward_passes"),
    "classes of three": ("classes", 3, CLASSES),
}


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")

    @functools.cache
    def of(name):
        if name in ("kernels", "two"):
            of("three")
        worker, ranks, checks = LAUNCHES[name]
        variables = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": str(int(name == "kernels"))}
        return run_checks(f"{__package__}.{worker}_worker", ranks, "gloo", directory, checks.split(), **variables)

    return of


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "check"),
    [
        pytest.param(name, check, marks=pytest.mark.xdist_group(f"{worker} worker"))
        for name, (worker, _, checks) in LAUNCHES.items()
        for check in checks.split()
    ],
)
def test_on_several_ranks(outputs, name, check):
    assert_passed(outputs(name)[check], LAUNCHES[name][1], check)


@pytest.mark.slow
@pytest.mark.xdist_group("loop worker")
def test_the_example_goes_on_at_another_world_size(outputs):
    first, second = (
        {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss ([\d.]+)", outputs(name)["example"])}
        for name in ("three", "kernels")
    )
    assert list(second) == [40, 50, 60]
    assert second[40] < first[30] < first[0] / 2


@pytest.mark.slow
@pytest.mark.parametrize("library", ["lightning", "accelerate", "transformers"])
def test_a_trainer_clips_stops_and_resumes_as_with_a_whole_head(tmp_path, library):
    output = launch(
        2,
        [library, str(tmp_path)],
        True,
        {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"},
        f"{__package__}.trainer_worker",
    )
    assert output.count(" passed") == 2
    if library != "accelerate":
        command = [sys.executable, "-m", f"{__package__}.trainer_worker", library, tmp_path, "alone"]
        alone = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert "opened alone" in alone.stdout, alone.stderr[-3000:]


# A process compiles its kernels one after another, so each group gets its own.
ON_GPUS = {
    "first_checks": "no_waiting nearest",
    "waiting": "no_waiting_with_options",
    "parity": "parity options initial_state",
    "precision": "low_precision small_losses labels sampling",
    "training": "save resume example",
    "loops": f"{LOOPS} stop go_on",
    "habits": HABITS,
    "rules": f"rules {CHANGES}",
    "curriculum": "curriculum row_counts",
}


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("group", [*ON_GPUS, "between_ranks"])
@pytest.mark.gpu_check
@pytest.mark.where("early", group=["first_checks"])
def test_nccl(tmp_path, group):
    """A rehearsal has one rank, as most machines with a GPU do, on gloo."""
    ranks = cuda.device_count()
    if group not in ON_GPUS and ranks < 2:
        pytest.skip("needs two GPUs")
    if group in ("habits", "between_ranks"):
        pytest.importorskip("timm")
    checks = ON_GPUS.get(group, f"{CHECKS_BETWEEN_RANKS} {HABITS_BETWEEN_RANKS}").split()
    worker = f"{__package__}.{'habit' if group in ('habits', 'between_ranks') else 'loop'}_worker"
    found = run_checks(
        worker, ranks, sized("nccl", "gloo"), tmp_path, checks, True, TRITON_INTERPRET=str(int(REHEARSAL))
    )
    for check in checks:
        assert_passed(found[check], ranks, check)


@pytest.fixture
def one_rank():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def test_on_one_rank_a_head_and_its_optimiser_are_pickled_together(one_rank):
    head, batch = ShardedArcFaceLoss(10, 4), (torch.randn(2, 4), torch.tensor([3, 7]))
    assert head.predict(head.weight[[3, 7]]).tolist() == [3, 7]

    def stepped(head, optimizer):
        optimizer.zero_grad()
        head(*batch).backward()
        optimizer.step()
        return head.weight.tolist()

    both = head, torch.optim.Adam(head.parameters(), 0.1)
    stepped(*both)
    assert stepped(*pickle.loads(pickle.dumps(both))) == stepped(*both)


def test_without_a_private_name_building_a_sharded_head_raises(one_rank, monkeypatch):
    monkeypatch.setattr("tricaffe.torch._private._make_wrapper", None)
    with pytest.raises(RuntimeError, match=r"a sharded head needs Tensor\._make_wrapper_subclass"):
        ShardedArcFaceLoss(10, 4)


def test_a_sharded_weight_keeps_the_optimisers_fast_path(one_rank):
    from torch.optim.optimizer import _foreach_supported_types

    assert type(ShardedArcFaceLoss(10, 4).weight) in _foreach_supported_types


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("full", [True, False])
def test_without_a_process_group_it_is_the_one_device_head(tmp_path, full):
    import torch.distributed.checkpoint as dcp

    plain, batch = ArcFaceLoss(10, 4, sub_centers=2), (torch.randn(2, 4), torch.tensor([3, 7]))
    first, head = (ShardedArcFaceLoss(10, 4, sub_centers=2, full_state_dict=full) for _ in range(2))
    first.load_state_dict(plain.state_dict())
    dcp.save(first.state_dict(), checkpoint_id=tmp_path)
    dcp.load(state := head.state_dict(), checkpoint_id=tmp_path)
    head.load_state_dict(state)
    assert state["weight"].shape == ((20, 4) if full else (10, 2, 4))

    def results(x):
        grad = torch.autograd.grad(x(*batch), x.weight)
        return grad, x.logits(batch[0]), x.top_k(batch[0], 3), x.centres([1, -1]), x.with_classes([2]).weight

    for same in (head, pickle.loads(pickle.dumps(head)), head.unsharded()):
        torch.testing.assert_close(results(same), results(plain))
    for graph in (torch.export.export(head, batch).module(), torch.compile(head, backend="eager", fullgraph=True)):
        torch.testing.assert_close(graph(*batch), plain(*batch))
