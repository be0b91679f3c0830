"""Run a primitive on real tensors."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.cuda import _exchange_device, _maybe_exchange_device

from tricaffe.ops import host
from tricaffe.ops.checks import value_checks_on
from tricaffe.ops.launch import Launch, Machine, float_parts, holds_arrays, resolved
from tricaffe.ops.primitive import Array, Output, Primitive
from tricaffe.ops.tuning import plan_cache

from ._framework import DTYPES, describe

MOST_PLANS = 4096
Inputs = Sequence[Tensor | None]
_scalar_parts = functools.lru_cache(functools.partial(float_parts, dtype="float64"))
_current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # absent from CPU builds


def describe_all(inputs: Inputs, device: torch.device) -> list[Any]:
    return [None if x is None else describe(x, slot, x.device != device) for slot, x in enumerate(inputs)]


def common_device(primitive: Primitive, inputs: Inputs) -> torch.device:
    """As in PyTorch's own ops, a 0-d CPU tensor goes with any device."""
    named = [(primitive.input_name(i), x) for i, x in enumerate(inputs) if x is not None]
    placed = [(name, x) for name, x in named if not (x.is_cpu and x.ndim == 0 and name in primitive.scalars)]
    first, device = placed[0][0], placed[0][1].device
    for name, x in placed:
        if x.device != device:
            raise ValueError(f"{name} must be on the device of {first}, {device}, got {x.device}")
    return device


def allocate(output: Output, inputs: Sequence[Any], device: torch.device) -> Tensor:
    if output.like is not None:
        return torch.empty_like(inputs[output.like], dtype=DTYPES[output.dtype], device=device)
    layout = torch.channels_last if output.channels_last else torch.contiguous_format
    return torch.empty(output.shape, dtype=DTYPES[output.dtype], device=device, memory_format=layout)


def describe_call(primitive: Primitive, inputs: Inputs, options: Any, device: torch.device) -> tuple[Any, list[Array]]:
    """The inputs and outputs, as a launch plan takes them."""
    arrays, meta = describe_all(inputs, device), torch.device("meta")
    outputs = primitive.outputs(options, *arrays)
    return arrays, [describe(allocate(x, inputs, meta), slot) for slot, x in enumerate(outputs, len(inputs))]


def machine_of(device: torch.device) -> Machine:
    switches = torch.are_deterministic_algorithms_enabled(), torch.backends.cuda.matmul.fp32_precision == "tf32"
    if device.type != "cuda":
        return Machine("interpreter", 2, *switches)
    gpu = torch.cuda.get_device_properties(device)
    arch = gpu.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    return Machine(arch, gpu.multi_processor_count, *switches)


def _numpy(x: Tensor | None) -> Any:
    if x is None:
        return None
    x = x.detach().cpu().resolve_neg()
    return x.view(torch.int16).numpy().view(np.dtype("bfloat16")) if x.dtype == torch.bfloat16 else x.numpy()


def _verify(primitive: Primitive, options: Any, arrays: Sequence[Array], inputs: Inputs) -> None:
    assert primitive.verify is not None
    primitive.verify(options, arrays, *(_numpy(inputs[i]) for i in primitive.verified))


def run_on_host(primitive: Primitive, inputs: Inputs, options: Any) -> list[Tensor]:
    """CPU tensors; and GPU tensors too under TRITON_INTERPRET, as Triton itself does."""
    device = common_device(primitive, inputs)
    arrays = describe_all(inputs, device)
    outputs = [allocate(output, inputs, device) for output in primitive.outputs(options, *arrays)]
    if primitive.verify and value_checks_on(default=device.type == "cpu"):
        _verify(primitive, options, arrays, inputs)
    results = [x.cpu() for x in outputs]
    host.run(primitive, machine_of(device), options, [_numpy(x) for x in results], [_numpy(x) for x in inputs])
    return results if device.type == "cpu" else [x.copy_(y) for x, y in zip(outputs, results, strict=True)]


class _Step:
    """One launch. After its first run it calls the compiled kernel with bare addresses, and skips Triton's binding."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.values = [launch.arguments[name] for name in launch.kernel.arg_names]
        self.buffers = [(i, x.slot) for i, x in enumerate(self.values) if isinstance(x, Array)]
        self.tuples = [(i, x) for i, x in enumerate(self.values) if type(x) is tuple and holds_arrays(x)]
        self.compiled: Any = None

    def arguments(self, buffers: Sequence[Any]) -> list[Any]:
        values = self.values.copy()
        for i, slot in self.buffers:
            values[i] = buffers[slot]
        for i, group in self.tuples:
            values[i] = resolved(group, lambda array: buffers[array.slot])
        return values

    def first_run(self, buffers: Sequence[Any]) -> Any:
        grid = self.launch.programs, 1, 1
        return self.launch.kernel[grid](*self.arguments(buffers), **self.launch.options())[grid]


class _Prepared:
    """Everything about a GPU call that its shapes, strides, types and options decide."""

    def __init__(self, primitive: Primitive, inputs: Inputs, options: Any) -> None:
        self.device = common_device(primitive, inputs)
        self.arrays, outputs = describe_call(primitive, inputs, options, self.device)
        self.outputs = slice(len(inputs), len(inputs) + len(outputs))
        self.scalars = [x.slot for x in self.arrays if x and x.on_host]
        self.steps: list[_Step] = []
        self.zeroed: list[int] = []
        if any(0 not in x.shape for x in outputs):
            try:
                plan = primitive.plan(machine_of(self.device), options, outputs, *self.arrays)
            except ModuleNotFoundError as error:
                raise RuntimeError(f"tricaffe needs Triton for GPU tensors: {error}") from error
            self.steps = [_Step(launch) for launch in plan.launches]
            self.zeroed = [x.slot for x in plan.zeroed]
            outputs += plan.scratch
        self.allocations = [(x.shape, x.strides, DTYPES[x.dtype]) for x in outputs]

    def __call__(self, inputs: Inputs) -> list[Tensor]:
        device, buffers = self.device, list[Any](inputs)
        for shape, strides, dtype in self.allocations:
            buffers.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))
        addresses = [x if x is None else x.data_ptr() for x in buffers]
        for slot in self.scalars:
            addresses[slot] = buffers[slot] = _scalar_parts(buffers[slot].item())
        for slot in self.zeroed:
            buffers[slot].zero_()
        previous = _exchange_device(device.index)
        try:
            stream = _current_stream(device.index)
            for step in self.steps:
                if step.compiled is None:
                    step.compiled = step.first_run(buffers)
                else:
                    step.compiled(*step.arguments(addresses), stream=stream)
        finally:
            _maybe_exchange_device(previous)
        return buffers[self.outputs]


def run_on_gpu(primitive: Primitive, inputs: Inputs, options: Any) -> list[Tensor]:
    key = (
        primitive,
        options,
        torch._C._get_deterministic_algorithms(),
        torch._C._get_fp32_precision_getter("cuda", "matmul"),
        *[None if x is None else (x.shape, x.stride(), x.dtype, x.get_device(), x.data_ptr() & 15) for x in inputs],
    )
    prepared = plan_cache.get(key)
    if prepared is None:
        if host.interpreting():
            return run_on_host(primitive, inputs, options)
        if len(plan_cache) >= MOST_PLANS:
            plan_cache.clear()
        prepared = plan_cache[key] = _Prepared(primitive, inputs, options)
    if primitive.verify and value_checks_on(default=False):
        _verify(primitive, options, prepared.arrays, inputs)
    return prepared(inputs)
