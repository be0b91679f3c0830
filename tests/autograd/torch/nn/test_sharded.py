"""The class-sharded head, in real processes on loopback."""

import functools
import pickle
import re

import pytest
import torch

from bench.gpu import REHEARSAL, cuda, sized
from tests.support.ranks import assert_passed, launch, run_checks
from tricaffe.torch.nn import ShardedArcFaceLoss

HEAD_CHECKS = "rules curriculum row_counts nearest"
CHANGES = "other_classes bfloat16_steps"
LOOPS = "wrapping clipping logging loss_scaling accumulation sparse_steps checkpointed_activations one_file"
CHECKS_BETWEEN_RANKS = "disagreements odd_calls lost_shards one_shard"
HABITS = """optimisers reassigned_gradients master_copies a_lone_log_at_any_point changing_the_weight initialisers
moving_averages writes_into_a_gathered_weight fsdp a_branch_on_one_rank copies conversions a_step_inside_backward
a_step_copies_no_shard sparse_sums full_checkpoints_through_pytorchs_helpers a_frozen_backbone
the_recipe_for_class_weights the_recipe_for_a_moving_average"""
HABITS_BETWEEN_RANKS = "optimisers_that_need_more refusals the_python_reducer a_lone_rank"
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
    "programs of three": ("program", 3, "each_step programs"),
    "programs of two": ("program", 2, "programs"),
    "programs of one": ("program", 1, "programs"),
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


def test_module_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        ShardedArcFaceLoss(10, 4)
