"""DTensor inputs and FSDP2, in real processes on loopback."""

import subprocess
import sys

import pytest

from tests.support.ranks import assert_passed, run_checks

WORKER = f"{__package__}.dtensor_worker"
CHECKS = """placements unit_axes box_lists no_gather own_rows head errors second_derivatives compiled
top_k sampled_curriculum ddp fsdp bfloat16_centres fsdp_beside_sharded_head"""


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    return run_checks(WORKER, 4, "gloo", tmp_path_factory.mktemp("ranks"), CHECKS.split(), CUDA_VISIBLE_DEVICES="")


@pytest.mark.slow
@pytest.mark.xdist_group("dtensor worker")
@pytest.mark.parametrize("check", CHECKS.split())
def test_on_four_ranks(outputs, check):
    assert_passed(outputs[check], 4, check)


@pytest.mark.slow
def test_plain_calls_do_not_import_dtensor():
    script = """
import sys, torch, tricaffe.torch as tc
tc.nn.ArcFaceLoss(3, 2).logits(tc.power(torch.ones(1, 2)))
assert "torch.distributed.tensor" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
