"""Run a primitive on real tensors."""

from collections.abc import Sequence
from importlib import import_module

import numpy as np
import torch
from torch import Tensor

from tricaffe.ops import host
from tricaffe.ops.checks import value_checks_on
from tricaffe.ops.launch import Machine, Plan, float_parts, interpreting
from tricaffe.ops.primitive import AnyOptions, Array, Output, Primitive

from ._framework import DTYPES, Inputs, describe


def common_device(primitive: Primitive, inputs: Inputs) -> torch.device:
    """As in PyTorch's own ops, a 0-d CPU tensor goes with any device."""
    named = [(primitive.input_name(i), x) for i, x in enumerate(inputs) if x is not None]
    placed = [(name, x) for name, x in named if not (name in primitive.scalars and x.is_cpu and x.ndim == 0)]
    first, device = placed[0][0], placed[0][1].device
    for name, x in placed:
        if x.device != device:
            raise ValueError(f"{first} and {name} must be on one device, got {device} and {x.device}")
    return device


def _describe_all(tensors: Inputs, device: torch.device) -> list[Array | None]:
    return [None if x is None else describe(x, slot, x.device != device) for slot, x in enumerate(tensors)]


def _allocate(output: Output, inputs: Inputs, device: torch.device) -> Tensor:
    if output.like is not None and (model := inputs[output.like]) is not None:
        return torch.empty_like(model, dtype=DTYPES[output.dtype], device=device)
    layout = torch.channels_last if output.channels_last else torch.contiguous_format
    return torch.empty(output.shape, dtype=DTYPES[output.dtype], device=device, memory_format=layout)


def empty_outputs(primitive: Primitive, inputs: Inputs, options: AnyOptions) -> list[Tensor]:
    """Check a call and allocate its results. This is the op's fake kernel too."""
    device = common_device(primitive, inputs)
    return [_allocate(x, inputs, device) for x in primitive.outputs(options, *_describe_all(inputs, device))]


def machine_of(device: torch.device) -> Machine:
    switches = torch.are_deterministic_algorithms_enabled(), torch.backends.cuda.matmul.fp32_precision == "tf32"
    if device.type != "cuda":
        return Machine("interpreter", 2, *switches)
    gpu = torch.cuda.get_device_properties(device)
    arch = gpu.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    return Machine(arch, gpu.multi_processor_count, *switches)


def plan_of(
    primitive: Primitive, machine: Machine, options: AnyOptions, outputs: Sequence[Tensor], inputs: Inputs
) -> Plan:
    arrays = _describe_all([*inputs, *outputs], outputs[0].device)
    return primitive.plan(machine, options, tuple(arrays[len(inputs) :]), *arrays[: len(inputs)])


def _launches_kernels(device: torch.device) -> bool:
    return device.type == "cuda" or interpreting()


def _launch(plan: Plan, tensors: Inputs, device: torch.device) -> None:
    buffers = {slot: x for slot, x in enumerate(tensors) if x is not None}
    for x in plan.scratch:
        buffers[x.slot] = torch.empty_strided(x.shape, x.strides, dtype=DTYPES[x.dtype], device=device)
    for x in plan.zeroed:
        buffers[x.slot].zero_()
    with import_module("tricaffe.ops.interpreter").mended() if interpreting() else torch.cuda.device(device):
        for launch in plan.launches:
            launch.run(lambda x: float_parts(buffers[x.slot].item(), "float64") if x.on_host else buffers[x.slot])


def _numpy(x: Tensor) -> np.ndarray:
    if x.dtype is torch.bfloat16:
        return x.detach().view(torch.int16).numpy(force=True).view(np.dtype("bfloat16"))
    return x.numpy(force=True)


def run(primitive: Primitive, inputs: Inputs, options: AnyOptions) -> Sequence[Tensor]:
    outputs = empty_outputs(primitive, inputs, options)
    device = outputs[0].device
    if primitive.verify and value_checks_on(default=device.type == "cpu"):
        values = [x if x is None else _numpy(x) for x in primitive.to_verify(inputs)]
        primitive.verify(options, _describe_all(inputs, device), *values)
    if not any(x.numel() for x in outputs):
        return outputs
    if interpreting() and device.type != "cpu":  # as in Triton itself
        return [x.to(device) for x in run(primitive, [x if x is None else x.cpu() for x in inputs], options)]
    if _launches_kernels(device):
        _launch(plan_of(primitive, machine_of(device), options, outputs, inputs), [*inputs, *outputs], device)
    else:
        arrays = [x if x is None else _numpy(x) for x in inputs]
        host.run(primitive, options, [*map(_numpy, outputs)], arrays, torch.get_num_threads())
    return outputs
