"""The JAX rows of a case, on the same inputs as the PyTorch rows."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

import tricaffe.jax as tj

from . import timing
from .runner import Row, Trial


def measure_in_jax(trial: Trial, expected: Sequence[Tensor]) -> Iterator[Row]:
    case, leaves = trial.case, len(trial.leaves)
    nhwc = "NHWC" in case.label

    def to_jax(x: Tensor) -> jax.Array:
        x = x.permute(0, 2, 3, 1) if nhwc and x.ndim == 4 else x
        return jnp.from_dlpack((x.detach() if x.is_floating_point() else x.int()).contiguous()).copy()

    def to_torch(x: jax.Array) -> Tensor:
        result = torch.from_dlpack(x.block_until_ready())
        return result.permute(0, 3, 1, 2) if nhwc and x.ndim == 4 else result

    def both(function: Callable[..., Any], grad: jax.Array, *inputs: jax.Array) -> list[jax.Array]:
        out, pull_back = jax.vjp(lambda *x: function(*x, *inputs[leaves:]), *inputs[:leaves])
        return [out, *pull_back(grad.astype(out.dtype))]

    grad, *inputs = map(to_jax, (trial.grad, *trial.inputs))
    functions = {"tricaffe.jax": functools.partial(case.ours, tj)}
    if case.formula:
        functions["jax.numpy"] = functools.partial(case.formula, jnp)
    # One dispatch runs the op on several copies, so that Python's time is hidden and the cache is cold.
    copies = [[x.copy() for x in (grad, *inputs)] for _ in range(2 if case.product_flops else 8)]
    for name, function in functions.items():
        steps: dict[str, Callable[..., Any]] = {
            "forward": lambda _, *x, f=function: f(*x),
            "backward": lambda *x, f=function: both(f, *x)[1:],
            "both": functools.partial(both, function),
        }
        checked = {}
        if name == "tricaffe.jax":
            checked["error"] = trial.checked([to_torch(x) for x in jax.jit(steps["both"])(grad, *inputs)], expected)
        for direction in case.passes:
            work = functools.partial(jax.jit(lambda every, step=steps[direction]: [step(*x) for x in every]), copies)
            jax.block_until_ready(work())
            times = [seconds / len(copies) for seconds in timing.stream_times(work, jax.block_until_ready, 6)]
            yield {"pass": direction, "by": name, "stream": timing.summary(times), **checked}
