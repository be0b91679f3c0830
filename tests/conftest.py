"""With a GPU the kernels run on it; without one, in Triton's interpreter."""

import os
from importlib import import_module

import pytest
import torch
from hypothesis import HealthCheck, settings

HAS_GPU = torch.cuda.is_available()

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.pop("TRICAFFE_CHECK", None)
if not HAS_GPU:
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    # Triton picks its mode as each kernel is defined. tricaffe reads the switch at each call, so tests can flip it.
    os.environ["TRITON_INTERPRET"] = "1"
    for family in ("margin", "margin_loss", "one_hot", "power", "roi_align", "tile"):
        import_module(f"tricaffe.ops.{family}.plan")
os.environ.pop("TRITON_INTERPRET", None)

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


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def kernels(monkeypatch):
    """The device on which the Triton kernels run."""
    if HAS_GPU:
        return "cuda"
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    return "cpu"


@pytest.fixture(params=["kernels", "numpy"])
def device(request):
    """Runs a test twice: on the kernels, and on the NumPy path."""
    return request.getfixturevalue("kernels") if request.param == "kernels" else "cpu"
