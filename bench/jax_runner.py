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
    for name, function in functions.items():
        step = jax.jit(functools.partial(both, function))
        works = {
            "forward": functools.partial(jax.jit(function), *inputs),
            "backward": functools.partial(jax.jit(lambda *x, f=function: both(f, *x)[1:]), grad, *inputs),
            "both": functools.partial(step, grad, *inputs),
        }
        checked = {}
        if name == "tricaffe.jax":
            checked["error"] = trial.checked([to_torch(x) for x in step(grad, *inputs)], expected)
        for direction in case.passes:
            jax.block_until_ready(works[direction]())
            times = timing.stream_times(works[direction], jax.block_until_ready, 10 if case.product_flops else 50)
            yield {"pass": direction, "by": name, "stream": timing.summary(times), **checked}
