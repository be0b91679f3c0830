"""The check's runner for PyTorch."""

import functools
import os
import shutil
import sysconfig
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import tricaffe.torch as tc
from tricaffe.ops.portable import portable
from tricaffe.ops.primitive import Primitive
from tricaffe.torch import _executor

from .cases import Case, upstream
from .runner import Results


def _tensor(x: np.ndarray, device: torch.device, layout: torch.memory_format) -> Tensor:
    tensor = torch.tensor(x.astype("float64")).to(getattr(torch, x.dtype.name)).to(device)
    return tensor.contiguous(memory_format=layout) if x.ndim == 4 else tensor


def _leaves(result: Tensor | tuple[Any, ...]) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else [leaf for part in result for leaf in _leaves(part)]


def _stepped(kind: type, weight: Tensor, rows: Tensor, grads: Tensor, **options: Any) -> Tensor:
    """The weight after an optimiser's step with each of the gradients."""
    optimizer = kind([weight := weight.detach().clone()], **options)
    for grad in grads.detach():
        weight.grad = torch.sparse_coo_tensor(rows[None], grad, weight.shape, check_invariants=False, is_coalesced=True)
        optimizer.step()
    return weight


def _results(case: Case, arrays: Sequence[np.ndarray], device: torch.device) -> Results:
    layout = torch.channels_last if case.layout == "NHWC" else torch.contiguous_format
    tensors = [_tensor(x, device, layout) for x in arrays]
    floats = [x.requires_grad_() for x in tensors if x.is_floating_point()]
    function: Any = attrgetter(case.op)(tc)
    function = functools.partial(_stepped, function) if isinstance(function, type) else function
    result = case.call(function, tensors, **({"memory_format": layout} if case.layout else {}))
    outputs = _leaves(result)
    if roots := [y for y in outputs if y.requires_grad]:
        torch.autograd.backward(roots, [_tensor(upstream(y.shape), device, layout).to(y.dtype) for y in roots])
    grads = [torch.zeros_like(x) if x.grad is None else x.grad for x in floats]
    return Results(*([_executor.as_numpy(x.detach()) for x in part] for part in (outputs, grads)))


def build_tools() -> str:
    """At its first call on a GPU, Triton builds a small Python extension. It looks for a compiler in this order."""
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    compiler = next(filter(None, map(shutil.which, names)), None)
    if compiler is None:
        return f"NO C COMPILER: Triton needs one on a GPU, and found no {' or '.join(names)}. Install gcc, or set CC"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return f"C compiler: {compiler}. NO Python.h: Triton needs it on a GPU. Install Python's headers (python3-dev)"
    return f"C compiler, for Triton: {compiler}"


class Runner:
    def __init__(self, device: str | None) -> None:
        self.device = torch.device(device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
        torch.zeros(1, device=self.device)  # one error for a missing device, rather than one for each case
        self.arch = _executor.machine_of(self.device).arch
        self.title = f"PyTorch {torch.__version__} on {self.device}"
        if self.device.type == "cuda":
            toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
            self.title += f" ({torch.cuda.get_device_name(self.device)}, {self.arch}, {toolkit})\n{build_tools()}"
        elif self.device.type == "xpu":
            self.title += f" ({torch.xpu.get_device_name(self.device)})"

    def path(self, primitive: Primitive) -> str:
        return _executor.path_of(primitive, self.device)

    def run(self, case: Case, arrays: Sequence[np.ndarray]) -> Results:
        matmul = torch.backends.cuda.matmul
        before, matmul.fp32_precision = matmul.fp32_precision, "ieee"  # some containers turn TF32 on for everyone
        try:
            return _results(case, arrays, self.device)
        finally:
            matmul.fp32_precision = before

    def reference(self, case: Case, arrays: Sequence[np.ndarray]) -> Results:
        with portable():
            return _results(case, arrays, torch.device("cpu"))
