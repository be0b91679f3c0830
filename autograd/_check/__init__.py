"""Run every op on the user's device, against its formula in float64 on the CPU."""

import math
import os
import platform
import textwrap
from collections.abc import Iterator, Sequence
from importlib import import_module, metadata
from importlib.util import find_spec

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

import tricaffe
from tricaffe.ops import tuning
from tricaffe.ops.launch import interpreting
from tricaffe.ops.registry import PRIMITIVES

from .cases import CASES, Case
from .runner import Runner

FRAMEWORKS = ("torch", "jax")
PACKAGES = ("torch", "triton", "jax", "jaxlib", "jax_triton", "numpy", "numba")
TOLERANCES = {"float32": 5e-5, "float16": 5e-3, "bfloat16": 4e-2}
"""A few times the error of a sound device. Plain TF32 products exceed the first."""
PATHS = {"kernels": "kernels", "formula": "formula", "loops": "CPU loops"}


def _versions() -> Iterator[str]:
    yield f"Python {platform.python_version()}"
    yield f"tricaffe {tricaffe.__version__}"
    for module in filter(find_spec, PACKAGES):
        try:
            yield f"{module.replace('_', '-')} {metadata.version(module)}"
        except metadata.PackageNotFoundError:  # ROCm's and XPU's Triton have other names
            yield from (
                f"{name} {metadata.version(name)}" for name in metadata.packages_distributions().get(module, ())
            )


def _error(got: np.ndarray, want: np.ndarray) -> float:
    """The largest difference, as a share of its row's largest entry: a loud row must not hide a quiet one."""
    if got.shape != want.shape:
        raise ValueError(f"expected shape {want.shape}, got {got.shape}")
    if want.dtype.kind in "iub":
        return 0.0 if np.array_equal(got, want) else math.inf
    rows = len(want) if want.ndim > 1 else 1
    sizes, gaps = (abs(x).reshape(rows, -1).max(1) for x in (want, got.astype("float64") - want))
    return float((gaps / np.maximum(sizes, max(sizes.max() / 50, 1e-30))).max())


def errors(runner: Runner, case: Case, dtype: str) -> list[float]:
    """Forward and backward. The formula gets the inputs as they were rounded."""
    arrays = [x.astype(dtype) if x.dtype == "float64" else x for x in case.arrays()]
    want = runner.reference(case, [x if x.dtype.kind == "i" else x.astype("float64") for x in arrays])
    kernels = {
        "roi_backward": {"least_tiles": 0 if case.tiles else 2**62, "tiles_per_atomic": 2**62},
        "roi_order": {"least_boxes": 0 if case.ordered else 2**62, "least_channels": 0},
    }
    with tuning.overridden(kernels):
        got = runner.run(case, arrays)
    return [float(np.max([*map(_error, *part)])) for part in zip(got, want, strict=True)]


def _brief(error: Exception) -> str:
    """A compiler's message starts with source code and ends with the reason."""
    text = " ".join(f"{type(error).__name__}: {error}".split())
    return text if len(text) <= 300 else f"{text[:150]} ... {text[-150:]}"


def _label(op: str, variant: str, path: str) -> str:
    return f"  {op:<{max(len(case.op) for case in CASES)}}  {variant:<27}  {path:<11}"


def _check_case(runner: Runner, case: Case, dtypes: Sequence[str]) -> bool:
    path = runner.path(PRIMITIVES[case.primitive])
    kernel = ("tiles" if case.tiles else "scatter") if case.primitive == "roi_align" and path == "kernels" else ""
    variant = ", ".join(filter(None, [case.variant, case.layout, kernel]))
    # Printed first, so that a crash in a driver shows which case it was.
    label = _label(case.op, variant, "interpreter" if path == "kernels" and interpreting() else PATHS[path])
    print(label, end="", flush=True)
    faults = []
    for dtype in dtypes:
        try:
            found = errors(runner, case, dtype)
        except Exception as error:
            print(f"{'raised':>8}{'':8}", end="")
            faults.append(f"{dtype}: {_brief(error)}")
            continue
        for direction, size in zip(("forward", "backward"), found, strict=True):
            print(f"{size:8.0e}" if size else f"{0:8}", end="")
            if not size <= TOLERANCES[dtype]:
                faults.append(f"{dtype} {direction}: off by {size:.1e}, and the limit is {TOLERANCES[dtype]:.0e}")
    print("  FAILED" if faults else "  ok", *(f"      {fault}" for fault in faults), sep="\n", flush=True)
    return not faults


def _check_framework(name: str, device: str | None) -> bool:
    try:
        runner: Runner = import_module(f"{__name__}.in_{name}").Runner(device)
    except Exception as error:
        print(f"\n{name} FAILED to start on {device or 'its default device'}: {_brief(error)}")
        return False
    before_ampere = runner.arch.startswith("sm_") and int(runner.arch[3:]) < 80
    dtypes = "float32", "float16" if before_ampere else "bfloat16"
    print(f"\n{runner.title}\nTuning table: {tuning.table_in_use(runner.arch)}")
    print(_label("", "", "") + "".join(f"{dtype + ' error':>16}" for dtype in dtypes))
    print(_label("op", "case", "path") + f"{'fwd':>8}{'bwd':>8}" * len(dtypes))
    passed = [_check_case(runner, case, dtypes) for case in CASES if case.in_jax or name != "jax"]
    return all(passed)


def check(framework: str | None, device: str | None) -> bool:
    """Print the report, and return whether everything passed."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch shares the GPU
    if (platforms := os.environ.get("JAX_PLATFORMS")) and "cpu" not in platforms.split(","):
        os.environ["JAX_PLATFORMS"] += ",cpu"  # for the reference
    print(textwrap.fill(", ".join([*_versions(), platform.platform()]), 120, break_on_hyphens=False))
    names = [framework] if framework else [*filter(find_spec, FRAMEWORKS)]
    if not names:
        print("\nFAILED: neither PyTorch nor JAX is installed; pip install 'tricaffe[torch]' or 'tricaffe[jax]'")
        return False
    failed = [name for name in names if not _check_framework(name, device)]
    print(f"\nFAILED in {' and '.join(failed)}." if failed else "\nEvery op matches its formula in float64.")
    return not failed
