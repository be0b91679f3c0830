"""Run a primitive on real tensors."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from tricaffe.ops import host
from tricaffe.ops.checks import value_checks_on
from tricaffe.ops.launch import Machine, Plan, contiguous, float_parts, interpreting
from tricaffe.ops.primitive import AnyOptions, Array, Output, Primitive

from ._arrays import InOp, without_autocast
from ._framework import DTYPES, XP, Inputs, describe, scalar_type


def common_device(primitive: Primitive, inputs: Inputs) -> torch.device:
    """As in PyTorch's own ops, a 0-d CPU tensor goes with any device."""
    named = [(primitive.input_name(i), x) for i, x in enumerate(inputs) if x is not None]
    placed = [(name, x) for name, x in named if not (name in primitive.scalars and x.is_cpu and x.ndim == 0)]
    first, device = placed[0][0], placed[0][1].device
    for name, x in placed:
        if x.device != device:
            name = dict(primitive.shown).get(name, name)
            raise ValueError(f"{first} and {name} must be on one device, got {device} and {x.device}")
    return device


def _describe_all(tensors: Inputs, device: torch.device) -> list[Array | None]:
    return [None if x is None else describe(x, slot, x.device != device) for slot, x in enumerate(tensors)]


def layout_of(output: Output) -> torch.memory_format:
    if not output.channels_last:
        return torch.contiguous_format
    return torch.channels_last if len(output.shape) == 4 else torch.channels_last_3d


def _allocate(output: Output, inputs: Inputs, device: torch.device) -> Tensor:
    if output.like is not None and (model := inputs[output.like]) is not None:
        return torch.empty_like(model, dtype=DTYPES[output.dtype], device=device)
    return torch.empty(output.shape, dtype=DTYPES[output.dtype], device=device, memory_format=layout_of(output))


def _unfilled(empty: Callable[..., Tensor], device: torch.device) -> Tensor:
    """In deterministic mode PyTorch fills a new tensor with NaN, but not a new storage. We write all that is read."""
    if not torch.are_deterministic_algorithms_enabled():
        return empty(device=device)
    model = empty(device="meta")
    storage = torch.UntypedStorage(model.untyped_storage().nbytes(), device=device)
    return model.new_empty(0, device=device).set_(storage, 0, model.shape, model.stride())


def empty_outputs(primitive: Primitive, inputs: Inputs, options: AnyOptions) -> list[Tensor]:
    """The op's fake kernel."""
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
    return device.type == "cuda" or (device.type == "cpu" and interpreting())


def _launch(plan: Plan, tensors: Inputs, device: torch.device) -> None:
    buffers = {slot: x for slot, x in enumerate(tensors) if x is not None}
    for x in plan.scratch:
        buffers[x.slot] = _unfilled(partial(torch.empty_strided, x.shape, x.strides, dtype=DTYPES[x.dtype]), device)
    for x in plan.zeroed:
        buffers[x.slot].zero_()
    with import_module("tricaffe.ops.interpreter").mended() if interpreting() else torch.cuda.device(device):
        for launch in plan.launches:
            launch.run(lambda x: float_parts(buffers[x.slot].item(), "float64") if x.on_host else buffers[x.slot])


def as_numpy(x: Tensor) -> np.ndarray:
    """A view of a CPU tensor, or a copy of any other. `Tensor.numpy` would keep FSDP from ever resizing its storage."""
    x, size = x.cpu(), x.element_size()
    if not x.numel():
        return np.empty(x.shape, XP.dtype(x))
    layout = {"shape": x.shape, "strides": tuple([size * step for step in x.stride()]), "typestr": f"|V{size}"}
    owner = SimpleNamespace(tensor=x, __array_interface__=layout | {"data": (x.data_ptr(), False), "version": 3})
    return np.asarray(owner).view(XP.dtype(x))


def _run_formula(
    primitive: Primitive, inputs: Inputs, options: AnyOptions, outputs: Sequence[Output], device: torch.device
) -> list[Tensor]:
    """The results have the strides that the fake kernel promises, and are no views."""
    placed = [
        x if x is None or x.device == device else torch.full((), x.item(), dtype=scalar_type(device), device=device)
        for x in inputs
    ]
    with without_autocast(device):
        results = primitive.formula(InOp(device.type == "cpu"), options, *placed)
    return [
        x.detach() if _is_laid_out(x, output, inputs) else _allocate(output, inputs, device).copy_(x)
        for x, output in zip(results, outputs, strict=True)
    ]


def _is_laid_out(x: Tensor, output: Output, inputs: Inputs) -> bool:
    """Whether `_allocate` would have made the same. If not, or if in doubt, the result is copied."""
    model = None if output.like is None else inputs[output.like]
    strides = contiguous(output.shape) if model is None else model.stride()
    return not output.channels_last and x.stride() == strides and x.untyped_storage().nbytes() == x.nbytes > 0


def path_of(primitive: Primitive, device: torch.device) -> str:
    if _launches_kernels(device):
        return "kernels"
    return "loops" if device.type == "cpu" and host.has_loops(primitive.name) else "formula"


def run(primitive: Primitive, inputs: Inputs, options: AnyOptions) -> Sequence[Tensor]:
    device = common_device(primitive, inputs)
    path = path_of(primitive, device) if primitive.has_kernels(options) else "formula"
    described = _describe_all(inputs, device)
    outputs = primitive.known_outputs(options, *described)
    if primitive.verify and value_checks_on(default=device.type == "cpu"):
        primitive.verify(options, described, *[x if x is None else as_numpy(x) for x in primitive.to_verify(inputs)])
    if all(0 in x.shape for x in outputs):
        return [_allocate(x, inputs, device) for x in outputs]
    if path == "formula":
        return _run_formula(primitive, inputs, options, outputs, device)
    if device.type == "cuda" and interpreting():  # on a host copy, as in Triton itself
        return [x.to(device) for x in run(primitive, [x if x is None else x.cpu() for x in inputs], options)]
    results = [_unfilled(partial(_allocate, x, inputs), device) for x in outputs]
    if path == "kernels":
        _launch(plan_of(primitive, machine_of(device), options, results, inputs), [*inputs, *results], device)
    else:
        arrays = [x if x is None else as_numpy(x) for x in inputs]
        host.run(primitive.name, options, [*map(as_numpy, results)], arrays, torch.get_num_threads())
    return results
