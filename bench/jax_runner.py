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
from .store import Row
from .trial import Trial

COPIED_BYTES = 2**31  # bounds the copies of the inputs


def _timed_on_cpu(step: Callable[..., Any], arguments: Sequence[jax.Array], budget: float) -> Row:
    compiled = jax.jit(step)

    def work() -> None:
        jax.block_until_ready(compiled(*arguments))

    work()
    return {
        "wall": timing.summary(timing.wall_times(work, "cpu", budget)),
        "peak_bytes": timing.peak_bytes(work, "cpu"),
    }


def _timed_on_gpu(step: Callable[..., Any], arguments: Sequence[jax.Array], budget: float) -> Row:
    """One dispatch runs the op on several copies, so that Python's time is hidden and the cache is cold."""
    count = min(max(COPIED_BYTES // sum(x.nbytes for x in arguments), 1), 8)
    copies = [[x.copy() for x in arguments] for _ in range(count)]
    work = functools.partial(jax.jit(lambda every: [step(*x) for x in every]), copies)
    jax.block_until_ready(work())
    times = [seconds / count for seconds in timing.stream_times(work, jax.block_until_ready, 6)]
    memory = jax.jit(step).lower(*arguments).compile().memory_analysis()
    peak = memory.temp_size_in_bytes + memory.output_size_in_bytes if memory else None
    return {"stream": timing.summary(times), "peak_bytes": peak}


def measure_in_jax(trial: Trial, expected: Sequence[Tensor], budget: float) -> Iterator[Row]:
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

    arguments = [to_jax(x) for x in (trial.grad, *trial.inputs)]
    functions = {"tricaffe.jax": functools.partial(case.ours, tj)}
    if case.formula:
        functions["jax.numpy"] = functools.partial(case.formula, jnp)
    timed = _timed_on_cpu if trial.device == "cpu" else _timed_on_gpu
    for name, function in functions.items():
        steps: dict[str, Callable[..., Any]] = {
            "forward": lambda _, *x, f=function: f(*x),
            "backward": lambda *x, f=function: both(f, *x)[1:],
            "both": functools.partial(both, function),
        }
        checked = {}
        if name == "tricaffe.jax":
            checked["error"] = trial.checked([to_torch(x) for x in jax.jit(steps["both"])(*arguments)], expected)
        for direction in case.passes:
            try:
                result = timed(steps[direction], arguments, budget)
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                if "RESOURCE_EXHAUSTED" not in str(error):
                    raise
                result = {"out_of_memory": True}
            yield {"pass": direction, "by": name, **checked, **result}
