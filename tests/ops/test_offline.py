"""What can be known of the GPU code without a GPU."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.slow


def _run(name, *arguments):
    os.environ["JAX_PLATFORMS"] = "cpu"
    getattr(import_module("tests.ops.offline_checks"), name)(*arguments)


@pytest.fixture(scope="module")
def check():
    """Runs a function of offline_checks.py. They share one process, whose kernels are not the interpreter's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda *arguments: pool.submit(_run, *arguments).result()


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90", "sm_100", "sm_120", "gfx942", "gfx1100"])
@pytest.mark.where("oldest", arch=["sm_75", "sm_90", "gfx942"])
@pytest.mark.where("newest", arch=["sm_90"])
def test_every_kernel_compiles(check, arch):
    check("every_kernel", arch)


@pytest.mark.parametrize("arch", ["sm_75", "gfx942", "gfx1100"])
def test_loss_variants_fit(check, arch):
    check("loss_variants", arch)


@pytest.mark.parametrize("arch", ["sm_75", "sm_90", "gfx942", "gfx1100"])
@pytest.mark.where("oldest", arch=["sm_90"])
def test_box_variants_fit(check, arch):
    check("box_variants", arch)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_120"])
@pytest.mark.where("oldest", arch=["sm_90"])
def test_box_loads_stay_together(check, arch):
    check("box_loads_stay_together", arch)


@pytest.mark.oldest
def test_head_variants_fit(check):
    check("head_variants", "sm_90")


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
@pytest.mark.where("oldest", arch=["sm_90"])
def test_modes_compile(check, arch):
    check("modes", arch)


@pytest.mark.parametrize(("arch", "few_warps"), [("sm_75", 4), ("gfx1100", 1)])
def test_reports_show_spills(check, arch, few_warps):
    check("spills_are_seen", arch, few_warps)


@pytest.mark.parametrize("arch", ["gfx942", "gfx1100"])
def test_reports_read_amd_code(check, arch):
    check("amd_code_is_read", arch)


@pytest.mark.parametrize("arch", ["sm_75", "sm_90", "gfx942", "gfx1100"])
@pytest.mark.where("oldest", arch=["sm_90"])
def test_pasting_and_keypoints_fit(check, arch):
    check("pasting", arch)
    check("keypoints", arch)


@pytest.mark.parametrize("arch", ["sm_75", "sm_90", "gfx942", "gfx1100"])
@pytest.mark.where("oldest", arch=["sm_90"])
def test_steps_fit(check, arch):
    check("steps", arch)


def test_maps_of_whole_numbers_compile(check):
    check("masks", "sm_90")


@pytest.mark.oldest
def test_extreme_sizes_compile(check):
    check("extreme_sizes")


@pytest.mark.oldest
@pytest.mark.newest
def test_what_is_remembered_launches_what_triton_would_choose(check):
    check("relaunches")


def test_machine_code_at_real_sizes(check):
    check("machine_code")


@pytest.mark.parametrize("name", ["jax_lowering", "jax_head", "jax_compiles", "jax_masks", "jax_pasting", "jax_order"])
@pytest.mark.where("newest", name=["jax_lowering"])
def test_jax_lowers_to_triton_calls(check, name):
    if not (find_spec("jax_cuda12_plugin") or find_spec("jax_cuda13_plugin")):
        pytest.skip("needs JAX's CUDA plugin, which `make test` installs")
    check(name)
