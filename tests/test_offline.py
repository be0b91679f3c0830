"""What can be known of the GPU code without a GPU."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def _check(*arguments):
    command = [sys.executable, "-m", "tests.offline_checks", *arguments]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    result = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100", "gfx942"])
def test_every_kernel_compiles(arch):
    _check("architecture", arch)


def test_extreme_sizes_compile():
    _check("extreme_sizes")


def test_machine_code_at_real_sizes():
    _check("machine_code")


def test_jax_lowers_to_triton_calls():
    if not (find_spec("jax_cuda12_plugin") or find_spec("jax_cuda13_plugin")):
        pytest.skip("needs JAX's CUDA plugin, which `make test` installs")
    _check("jax_lowering")
