"""The JAX rows of a case, on the same inputs as the PyTorch rows."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from unittest.mock import patch

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

import tricaffe.jax as tj
from tricaffe._tune.trial import outputs
from tricaffe.ops.launch import Launch, Machine
from tricaffe.ops.primitive import Array

from . import gpu, timing
from .cases import Case
from .store import Row
from .trial import Trial

COPIED_BYTES = 2**31  # bounds the copies of the inputs
Step = Callable[..., list[jax.Array]]  # takes the output's gradient, then the inputs


def _timed_on_cpu(step: Step, arguments: Sequence[jax.Array], budget: float) -> Row:
    compiled = jax.jit(step)

    def work() -> None:
        jax.block_until_ready(compiled(*arguments))

    work()
    return {
        "wall": timing.summary(timing.wall_times(work, "cpu", budget)),
        "peak_bytes": timing.peak_bytes(work, "cpu"),
    }


def _timed_on_gpu(step: Step, arguments: Sequence[jax.Array], budget: float) -> Row:
    """One dispatch runs the op on several copies, so that Python's time is hidden and the cache is cold."""
    count = min(max(COPIED_BYTES // sum(x.nbytes for x in arguments), 1), gpu.sized(8, 1))
    copies = [[x.copy() for x in arguments] for _ in range(count)]
    work = functools.partial(jax.jit(lambda every: [step(*x) for x in every]), copies)
    jax.block_until_ready(work())
    times = [seconds / count for seconds in timing.stream_times(work, jax.block_until_ready, gpu.sized(6, 1))]
    memory = jax.jit(step).lower(*arguments).compile().memory_analysis()
    peak = memory.temp_size_in_bytes + memory.output_size_in_bytes if memory else None
    return {"stream": timing.summary(times), "peak_bytes": peak}


def _step(function: Callable[..., jax.Array], leaves: int, direction: str) -> Step:
    def step(grad: jax.Array, *inputs: jax.Array) -> list[jax.Array]:
        def split(*x: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
            out, *others = outputs(function(*x, *inputs[leaves:]))
            return out, others

        if direction == "forward" or not leaves:
            return outputs(function(*inputs))
        out, pull_back, others = jax.vjp(split, *inputs[:leaves], has_aux=True)
        grads = pull_back(grad.astype(out.dtype))
        return [out, *others, *grads] if direction == "both" else [*grads]

    return step


def _arguments(trial: Trial) -> Iterator[Tensor]:
    """A step's arguments, in the layout and types that JAX gets."""
    for x in (trial.grad, *trial.inputs):
        x = x.permute(0, 2, 3, 1) if "NHWC" in trial.case.label and x.ndim == 4 else x
        yield (x.detach() if x.is_floating_point() else x.int()).contiguous()


def launches_in_jax(case: Case, machine: Machine, direction: str) -> list[Launch]:
    """The launches that a pass lowers to on `machine`, which need not be present."""
    trial, found = Trial(case, "meta"), []

    def record(launch: Launch, _: Machine, buffers: object, writes: Sequence[Array]) -> dict[int, jax.Array]:
        found.append(launch)
        return {x.slot: jnp.zeros(x.shape, x.dtype) for x in writes}

    step = _step(functools.partial(case.ours, tj), len(trial.leaves), direction)
    shapes = [jax.ShapeDtypeStruct(x.shape, str(x.dtype).removeprefix("torch.")) for x in _arguments(trial)]
    with (
        patch("tricaffe.jax._executor.gpu_machine", lambda tf32: machine._replace(allow_tf32=tf32)),
        patch("tricaffe.jax._triton.triton_call", record),
    ):
        # A remembered lowering would hide its launches from us, and ours must not be remembered.
        jax.clear_caches()
        jax.jit(step).trace(*shapes).lower(lowering_platforms=("cuda",))
        jax.clear_caches()
    return found


def measure_in_jax(trial: Trial, expected: Sequence[Tensor], budget: float) -> Iterator[Row]:
    case, leaves = trial.case, len(trial.leaves)

    def to_torch(x: jax.Array) -> Tensor:
        result = torch.from_dlpack(x.block_until_ready())
        return result.permute(0, 3, 1, 2) if "NHWC" in case.label and x.ndim == 4 else result

    arguments = [jnp.from_dlpack(x).copy() for x in _arguments(trial)]
    functions = {"tricaffe.jax": functools.partial(case.ours, tj)}
    if case.formula:
        functions["jax.numpy"] = functools.partial(case.formula, jnp)
    timed = _timed_on_gpu if trial.device == gpu.DEVICE else _timed_on_cpu
    for name, function in functions.items():
        checked: Row = {}
        if name == "tricaffe.jax":
            both = jax.jit(_step(function, leaves, "both"))
            checked["error"] = trial.checked([to_torch(x) for x in both(*arguments)], expected)
        for direction in case.passes:
            try:
                result = timed(_step(function, leaves, direction), arguments, budget)
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                if "RESOURCE_EXHAUSTED" not in str(error):
                    raise
                result = {"out_of_memory": True}
            yield {"pass": direction, "by": name, **checked, **result}
