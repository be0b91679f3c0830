"""With a GPU the kernels run on it; without one, in Triton's interpreter."""

import os
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch
from hypothesis import HealthCheck, settings

import tricaffe

HAS_GPU = torch.cuda.is_available()

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # or inductor builds a trial program per instruction set
os.environ.pop("TRICAFFE_CHECK", None)
if not HAS_GPU:
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    # Triton picks its mode as each kernel is defined. tricaffe reads the switch at each call, so tests can flip it.
    os.environ["TRITON_INTERPRET"] = "1"
    for family in ("margin", "margin_loss", "one_hot", "power", "roi_align", "tile", "top_k"):
        if find_spec("triton"):  # test_detectors.py also runs where it is absent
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


def pytest_generate_tests(metafunc):
    """A test that takes `device` or `front` runs on the kernels and the CPU, and on any paths that it is marked `also`.

    The interpreter is slow and runs the same plans for both frameworks, so JAX gets it only where a test asks.
    """
    also = [name for mark in metafunc.definition.iter_markers("also") for name in mark.args]
    fronts = dict.fromkeys(["torch-kernels", "torch-cpu", "jax-cpu", *["jax-kernels"] * HAS_GPU, *also])
    if "front" in metafunc.fixturenames:
        metafunc.parametrize("front", list(fronts), indirect=True)
    if "device" in metafunc.fixturenames:
        paths = [name.removeprefix("torch-") for name in fronts if name.startswith("torch-")]
        metafunc.parametrize("device", paths, indirect=True)


def _take(request, path):
    """ "formula" is what RoIAlign runs on devices that are not here."""
    if path == "formula":
        request.getfixturevalue("monkeypatch").setattr("tricaffe.ops.host.LOOPS", {})
    if path == "portable":
        block = tricaffe.portable()
        block.__enter__()
        request.addfinalizer(lambda: block.__exit__(None, None, None))
    return request.getfixturevalue("kernels") if path == "kernels" else "cpu"


@pytest.fixture
def device(request):
    return _take(request, request.param)


@pytest.fixture
def front(request):
    from tests.support import frontends

    framework, path = request.param.split("-")
    return {"torch": frontends.Torch, "jax": frontends.Jax}[framework](_take(request, path))


@pytest.fixture
def small_blocks(monkeypatch):
    """Blocks so small that a test's few elements span several programs, loop trips and chunks."""
    from tricaffe.ops import tuning

    monkeypatch.setattr("tricaffe.torch._arrays.PIECE", 24)
    for module in ("torch._arrays", "ops.arrays"):
        monkeypatch.setattr(f"tricaffe.{module}.CPU_ENTRIES", 64)
    streaming = {"bytes": 512, "warps": 1}
    products = {"rows": 16, "classes": 16, "depth": 16, "warps": 1}
    entries = dict.fromkeys(("power", "tile", "tile_backward", "one_hot", "one_hot_backward", "margin"), streaming)
    entries |= dict.fromkeys(("loss_statistics", "loss_logits", "loss_centres", "loss_embeddings", "top_k"), products)
    entries["roi_gather"] = entries["roi_scatter"] = {"bins": 4, "channels": 4, "warps": 1}
    entries["loss"] = {"granule": 16, "most_classes": 48}
    entries["roi_rows"] = {"rows": 2, "channels": 4, "step": 2, "warps": 1}
    entries["roi_tiles"] = {"height": 4, "width": 8, "channels": 16, "entries": 16, "warps": 1}
    with tuning.overridden(entries):
        yield


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setenv("TRICAFFE_CHECK", "0")


@pytest.fixture(params=["scatter", "tiles"])
def backward_kernel(request):
    """Each of RoIAlign's two backward kernels, whatever the sizes."""
    from tricaffe.ops import tuning

    limits = {"least_tiles": 2**62 if request.param == "scatter" else 0, "tiles_per_atomic": 2**62}
    with tuning.overridden({"roi_backward": limits}):
        yield request.param


@pytest.fixture
def guarded():
    """Poisons outputs and, in the interpreter, checks every access. Yields the names of the kernels that ran."""
    from tests.support import guards

    with guards.poisoned(), guards.in_bounds() as ran:
        yield ran
