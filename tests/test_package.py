"""The package as a user gets it: built, installed outside the checkout, and beside only some of its dependencies."""

import ast
import compileall
import graphlib
import os
import shutil
import subprocess
import sys
from zipfile import ZipFile

import pytest

from tests.support.pages import ROOT, python_blocks

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("package")]
FOLDERS = {"autograd": "tricaffe", "ops": "tricaffe/ops"}
OFFLINE = ("--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir")

# The hidden packages look uninstalled, both to `import` and to `find_spec`.
BEFORE = """
import sys
from importlib.machinery import PathFinder

class Without(PathFinder):
    hidden = sys.argv[2:]

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in cls.hidden else super().find_spec(name, path, target)

sys.meta_path[sys.meta_path.index(PathFinder)] = Without
"""
# An editable install of the checkout would quietly supply a module that this copy lacks.
AFTER = """
import sys

files = [module.__file__ for name, module in sys.modules.items() if name.split(".")[0] == "tricaffe"]
assert files and all(file.startswith(sys.argv[1]) for file in files), files
assert not set(sys.argv[2:]) & set(sys.modules)
"""
# Every family of ops, forward and backward.
MODEL = """
import numpy as np

def model(api, x, boxes, labels):
    crops = api.roi_align(api.tile(api.power(x, 2.0), 2, axis=0), boxes, 2).reshape(2, 8)
    logits = api.cosin_add_m(crops + api.bucket_one_hot(crops[:, 0], 8), labels)
    return api.margin_cross_entropy(logits, crops, labels, scale=4.0)

ARRAYS = (
    np.linspace(0.1, 0.9, 32, dtype="float32").reshape(1, 2, 4, 4),
    np.array([[0, 0, 0, 2, 2], [1, 1, 1, 3, 3]], "float32"),
    np.array([1, 0], "int32"),
)
results = []
"""
FRONT_ENDS = {
    "torch": """
import torch
import tricaffe.torch as tc

x, *rest = map(torch.tensor, ARRAYS)
model(tc, x.requires_grad_(), *rest).backward()
results.append(x.grad.numpy())
""",
    "jax": """
import functools, types
import jax
import tricaffe.jax as tj

api = types.SimpleNamespace(**vars(tj) | {"roi_align": functools.partial(tj.roi_align, layout="NCHW")})
results.append(np.asarray(jax.jit(jax.grad(functools.partial(model, api)))(*ARRAYS)))
""",
}


def run(*command, cwd, **variables):
    result = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, (result.stdout + result.stderr)[-3000:]


def pip(*arguments, cwd):
    run(sys.executable, "-m", "pip", *arguments, *OFFLINE, cwd=cwd)


def run_in(site, code, hidden=(), **variables):
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    run(sys.executable, "-c", BEFORE + code + AFTER, site, *hidden, cwd=site.parent, PYTHONPATH=path, **variables)


def installed(requirement, factory):
    site = factory.mktemp("user") / "site"
    pip("install", "--target", site, requirement, cwd=site.parent)
    return site


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository that holds the working tree's package, so that builds leave nothing in the checkout."""
    folder = tmp_path_factory.mktemp("source")
    for name in FOLDERS:
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com")
    for arguments in (("init",), ("add", "."), ("commit", "--message", "Snapshot")):
        run(*git, *arguments, cwd=folder, GIT_CONFIG_GLOBAL=os.devnull)
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", source, cwd=folder)
    (path,) = folder.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    return installed(wheel, tmp_path_factory)


@pytest.fixture(scope="module")
def from_git(source, tmp_path_factory):
    return installed(f"git+{source.as_uri()}", tmp_path_factory)


def test_the_wheel_holds_every_module_and_nothing_else(wheel):
    modules = {
        f"{package}/{path.relative_to(ROOT / folder).as_posix()}"
        for folder, package in FOLDERS.items()
        for path in (ROOT / folder).rglob("*.py")
    }
    with ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert names == modules | {"tricaffe/py.typed", "tricaffe/ops/tuning.json"}


def test_only_the_jax_extra_names_triton(wheel):
    """PyTorch's ROCm and XPU builds bring their own, which pip would overwrite."""
    with ZipFile(wheel) as archive:
        (metadata,) = (archive.read(name).decode() for name in archive.namelist() if name.endswith("/METADATA"))
    (line,) = (line for line in metadata.splitlines() if line.startswith("Requires-Dist: triton"))
    assert 'extra == "jax"' in line


def test_no_two_modules_or_folders_import_each_other():
    graph = {}
    for folder, package in (FOLDERS | {"bench": "bench"}).items():
        for path in (ROOT / folder).rglob("*.py"):
            parts = [*package.split("/"), *path.relative_to(ROOT / folder).with_suffix("").parts]
            found = graph[".".join(parts)] = set()
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.ImportFrom):
                    base = ".".join([*(parts[: -node.level] if node.level else []), *filter(None, [node.module])])
                    found |= {base, *(f"{base}.{alias.name}" for alias in node.names)}
    assert "tricaffe.ops.primitive" in graph["tricaffe.ops.launch"]
    graphlib.TopologicalSorter(graph).prepare()  # raises on a circle
    siblings = {}  # an import counts between the two children of the deepest folder that holds both ends
    for name, imported in graph.items():
        for other in imported & graph.keys():
            own, theirs = name.split("."), other.split(".")
            depth = next((i for i, pair in enumerate(zip(own, theirs, strict=False)) if pair[0] != pair[1]), 0) + 1
            siblings.setdefault(".".join(own[:depth]), set()).add(".".join(theirs[:depth]))
    assert "tricaffe.torch.nn._pooling" in siblings["tricaffe.torch.nn._swaps"]
    assert "tricaffe.ops.roi_align" not in siblings["tricaffe.ops.roi_align_3d"]
    graphlib.TopologicalSorter({name: others - {name} for name, others in siblings.items()}).prepare()


@pytest.mark.parametrize("origin", ["from_wheel", "from_git"])
def test_an_installed_copy_runs_the_readme(origin, request):
    code = "".join(python_blocks(ROOT / "README.md"))
    assert "tricaffe.torch" in code
    run_in(request.getfixturevalue(origin), code)


@pytest.mark.parametrize(
    ("frameworks", "hidden", "interpret"),
    [
        pytest.param(["torch"], ["jax", "jaxlib", "jax_triton", "torchvision"], "1", id="torch alone"),
        pytest.param(["jax"], ["torch"], "1", id="jax alone"),
        pytest.param(["torch", "jax"], [], "1", id="both"),
        pytest.param(["jax", "torch"], ["triton", "jax_triton"], "0", id="both without Triton"),
    ],
)
def test_front_ends_run(from_wheel, frameworks, hidden, interpret):
    code = MODEL + "".join(FRONT_ENDS[name] for name in frameworks)
    code += "assert all(abs(x).max() > 1e-3 and np.allclose(x, results[0], atol=1e-5) for x in results), results\n"
    run_in(from_wheel, code, hidden, TRITON_INTERPRET=interpret, JAX_PLATFORMS="cpu")


@pytest.mark.parametrize("form", ["zipped", "without sources"])
def test_a_frozen_copy_pools_on_a_cpu(wheel, from_wheel, tmp_path, form):
    site = shutil.copy(wheel, tmp_path / "site.zip")
    if form == "without sources":
        site = shutil.copytree(from_wheel, tmp_path / "site")
        compileall.compile_dir(site, legacy=True, quiet=1)
        for path in site.rglob("*.py"):
            path.unlink()
    code = """
import warnings, torch, tricaffe.ops.tuning, tricaffe.torch as tc

warnings.filterwarnings("error", "tricaffe cannot load Numba")
assert tc.roi_align(torch.ones(1, 1, 4, 4), torch.tensor([[0.0, 0, 0, 2, 2]]), 1).item() == 1
"""
    run_in(site, code)


def test_the_tuner_needs_only_the_torch_extra(from_wheel):
    code = """
from tricaffe._tune import judge
from tricaffe.ops.launch import Machine

judge.compile_ahead("tile x3 256MB float32", True, Machine(), {})
"""
    run_in(from_wheel, code, ["jax", "jaxlib", "jax_triton", "torchvision", "matplotlib", "pytest"])


def test_ops_imports_no_framework(from_wheel):
    code = """
import importlib, pkgutil
import tricaffe.ops

for module in pkgutil.walk_packages(tricaffe.ops.__path__, "tricaffe.ops."):
    importlib.import_module(module.name)
assert "tricaffe.ops.roi_align.kernels" in sys.modules and not {"torch", "jax"} & set(sys.modules)
"""
    run_in(from_wheel, code, TRITON_INTERPRET="1")


@pytest.mark.parametrize(
    ("hidden", "status", "title"),
    [
        pytest.param(["jax", "jaxlib", "jax_triton", "torchvision"], 0, "PyTorch", id="torch alone"),
        pytest.param(["torch"], 0, "JAX", id="jax alone"),
        pytest.param(["torch", "jax"], 1, "FAILED: neither", id="neither"),
    ],
)
def test_the_check_runs(from_wheel, hidden, status, title):
    code = f"""
import contextlib, io, runpy
from unittest import mock

with contextlib.redirect_stdout(io.StringIO()) as out, mock.patch("sys.exit") as leave:
    with mock.patch("sys.argv", ["tricaffe", "check", "--device", "cpu"]):
        runpy.run_module("tricaffe", run_name="__main__")
assert leave.call_args.args == ({status},) and "\\n{title} " in out.getvalue(), out.getvalue()
"""
    run_in(from_wheel, code, [*hidden, "triton", "pytest", "hypothesis"], JAX_PLATFORMS="cpu")
