"""With a GPU the kernels run on it; without one, in Triton's interpreter."""

import gc
import os
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch
from hypothesis import HealthCheck, settings

from bench.gpu import pin_compiler
from tests.support import switches
from tests.support.switches import AS_ON_A_GPU, HAS_GPU
from tricaffe.ops.registry import PRIMITIVES

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # or inductor builds a trial program per instruction set
os.environ.pop("TRICAFFE_CHECK", None)
os.environ.pop("TRICAFFE_TUNING", None)
if not HAS_GPU:
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    # Triton picks its mode as each kernel is defined. tricaffe reads the switch at each call, so tests can flip it.
    os.environ["TRITON_INTERPRET"] = "1"
    if find_spec("triton"):  # test_detectors.py also runs where it is absent
        for primitive in PRIMITIVES.values():
            import_module(f"{primitive.family}.plan")
os.environ.pop("TRITON_INTERPRET", None)
if AS_ON_A_GPU:
    pin_compiler()

# On a GPU nearly every example compiles a kernel, which takes far longer than interpreting it.
settings.register_profile(
    "tricaffe",
    max_examples=int(os.environ.get("TRICAFFE_EXAMPLES", 6 if HAS_GPU else 20)),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("tricaffe")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as failed")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"skipped under --no-skips: {report.longrepr}"
    return report


def pytest_itemcollected(item):
    given = {name: str(value) for name, value in item.callspec.params.items()} if hasattr(item, "callspec") else {}
    for mark in list(item.iter_markers("where")):
        if all(given.get(name) in values for name, values in mark.kwargs.items()):
            item.add_marker(*mark.args)


def pytest_collection_finish():
    gc.freeze()  # or the collector walks all of PyTorch and JAX again and again


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not AS_ON_A_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def pytest_generate_tests(metafunc):
    """A test that takes `device` or `front` runs on the kernels and the CPU, and on any paths that it is marked `also`.

    The interpreter is slow and runs the same plans for both frameworks, so JAX gets it only where a test asks.
    """
    also = [name for mark in metafunc.definition.iter_markers("also") for name in mark.args]
    fronts = dict.fromkeys(["torch-kernels", "torch-cpu", "jax-cpu", *["jax-kernels"] * AS_ON_A_GPU, *also])
    if "front" in metafunc.fixturenames:
        metafunc.parametrize("front", list(fronts), indirect=True)
    if "device" in metafunc.fixturenames:
        paths = [name.removeprefix("torch-") for name in fronts if name.startswith("torch-")]
        metafunc.parametrize("device", paths, indirect=True)


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setenv("TRICAFFE_CHECK", "0")


@pytest.fixture
def kernels():
    """The device on which the Triton kernels run."""
    with switches.route("kernels") as device:
        yield device


@pytest.fixture
def device(request):
    with switches.route(request.param) as device:
        yield device


@pytest.fixture
def front(request):
    from tests.support import frontends

    framework, route = request.param.split("-")
    with switches.route(route) as device:
        yield {"torch": frontends.Torch, "jax": frontends.Jax}[framework](device)


@pytest.fixture
def small_blocks():
    with switches.small_blocks():
        yield


@pytest.fixture(params=["scatter", "tiles"])
def backward_kernel(request):
    with switches.roi_backward(request.param):
        yield request.param


@pytest.fixture
def guarded():
    """Poisons outputs and, in the interpreter, checks every access. Yields the names of the kernels that ran."""
    from tests.support import guards

    with guards.poisoned(), guards.in_bounds() as ran:
        yield ran
