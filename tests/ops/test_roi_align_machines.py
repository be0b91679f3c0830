"""RoIAlign on a CPU is right whatever the state of Numba, of its cache, or of the processor."""

import ast
import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest

from tricaffe.ops.boxes.cpu import caching

POOLS = """
import torch, tricaffe.torch as tc
assert "numba" not in sys.modules or sys.modules["numba"] is None
for dtype, reduction in map(str.split, sys.argv[1:]):
    x = torch.arange(8.0, dtype=getattr(torch, dtype)).expand(1, 9, 8, 8)
    out = tc.roi_align(x, torch.tensor([[0.0, 1, 1, 5, 5]]), (4, 2), sampling_ratio=2, reduction=reduction)
    assert (out == torch.tensor([2, 4]) + (reduction == "max") / 2).all(), out
"""


def _pools(*calls, before="", after="", **variables):
    command = [sys.executable, "-c", f"import sys\n{before}{POOLS}{after}", *calls]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
    return result


@pytest.mark.slow
def test_without_numba():
    assert "cannot load Numba" in _pools("float32 mean", before='sys.modules["numba"] = None').stderr


@pytest.mark.slow
def test_with_numba_switched_off():
    _pools("float32 mean", NUMBA_DISABLE_JIT="1")


@pytest.mark.slow
def test_on_a_processor_without_half_floats():
    _pools("float32 mean", "float16 mean", "bfloat16 mean", NUMBA_CPU_NAME="generic")


@pytest.mark.slow
def test_processes_that_fill_the_cache_at_once(tmp_path):
    calls, cache = ["float32 mean", "float64 max"], {"NUMBA_CACHE_DIR": str(tmp_path)}
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda call: _pools(call, **cache), calls))
    assert {path.suffixes[-2] for path in tmp_path.rglob("*.nbc")} == {".1"}  # no two variants share an index
    loaded = """
from tricaffe.ops.roi_align.cpu.slabs import forward
assert [len(loop.stats.cache_hits) for loop in forward.loops.values()] == [1, 1]
"""
    _pools(*calls, after=loaded, **cache)


@pytest.mark.slow
def test_an_interruption_is_never_a_system_error():
    interrupted = """
import signal, time
signal.signal(signal.SIGALRM, signal.default_int_handler)
x, boxes, start, kinds = torch.ones(1, 1, 8, 8), torch.ones(1, 5) / 2, time.perf_counter(), set()
for _ in range(100):
    tc.roi_align(x, boxes, 2)
seconds = (time.perf_counter() - start) / 100
for step in range(1, 2000):
    try:
        signal.setitimer(signal.ITIMER_REAL, max(seconds * step / 2000, 1e-6))
        tc.roi_align(x, boxes, 2)
        signal.setitimer(signal.ITIMER_REAL, 0)
    except BaseException as error:
        kinds.add(type(error))
assert KeyboardInterrupt in kinds and SystemError not in kinds, kinds
"""
    _pools("float32 mean", after=interrupted)


def _double(x):
    return 2 * x[0]


def _loaded():
    """Whether a new entry point, which must be right, came from the cache."""
    entry = caching.EntryPoint(_double)
    assert entry(np.array([21])) == 42
    return any(loop.stats.cache_hits for loop in entry.loops.values())


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("files", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_damaged_cache_is_made_anew(cache, files, share):
    assert not _loaded()
    (path,) = cache.rglob(files)
    os.truncate(path, int(path.stat().st_size * share))
    assert [_loaded(), _loaded()] == [False, True]


@pytest.mark.parametrize("damaged", [False, True])
def test_a_full_disk(cache, monkeypatch, damaged):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if damaged:
        _loaded()
        os.truncate(*cache.rglob("*.nbi"), 0)
    monkeypatch.setattr(os, "replace", full)
    assert [_loaded(), _loaded()] == [False, False]


def test_without_a_folder_for_the_cache(monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_LOCATOR_CLASSES", "UserProvidedCacheLocator")
    monkeypatch.setattr(numba.config, "CACHE_DIR", f"{os.devnull}/cache")
    assert [_loaded(), _loaded()] == [False, False]


def test_the_cache_follows_every_file_that_compiled_code_imports(cache, monkeypatch):
    for path in (path for path in caching.SOURCES[0].parents[2].rglob("*.py") if "@compiled" in path.read_text()):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ImportFrom) and node.level > 1 and node.module:
                imported = path.parents[node.level - 1] / f"{node.module.replace('.', '/')}.py"
                assert imported in caching.SOURCES or imported.name == "options.py"  # which no loop reads
    monkeypatch.setattr(caching, "SOURCES", [source := cache / "source.py"])
    for text, loaded in (("a", False), ("a", True), ("b", False)):
        source.write_text(text)
        assert _loaded() == loaded
