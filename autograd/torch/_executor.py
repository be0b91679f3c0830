"""Run a primitive on real tensors. What follows from a call's shapes is worked out once, and kept."""

import functools
from collections.abc import Hashable, Sequence
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tricaffe.ops import host, tuning
from tricaffe.ops.checks import value_checks_on
from tricaffe.ops.launch import Machine, Plan, contiguous, float_parts, interpreting
from tricaffe.ops.primitive import AnyOptions, Array, Output, Primitive

from ._arrays import InOp, without_autocast
from ._buffers import allocate, laid_out, unfilled
from ._framework import XP, Inputs, describe, scalar_type, type_name

MOST_CALLS = 1024
Facts = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device, int]
"""Of an input: its shape, strides, type and device, and its address modulo 16, on which Triton specialises."""


def common_device(primitive: Primitive, inputs: Inputs) -> torch.device:
    return _placed(primitive, [x if x is None else (x.device, x.ndim) for x in inputs])[0]


def _placed(primitive: Primitive, inputs: Sequence[tuple[torch.device, int] | None]) -> tuple[torch.device, list[int]]:
    """From each input's device and rank: the call's device, and the slots of 0-d CPU tensors, which go with any."""
    on_host, device, first = [], None, 0
    for slot, x in enumerate(inputs):
        if x is None:
            continue
        if not x[1] and primitive.input_name(slot) in primitive.scalars and x[0].type == "cpu":
            on_host.append(slot)
        elif device is None:
            device, first = x[0], slot
        elif x[0] != device:
            name = dict(primitive.shown).get(name := primitive.input_name(slot), name)
            raise ValueError(f"{primitive.input_name(first)} and {name} must be on one device, got {device} and {x[0]}")
    assert device is not None
    return device, on_host


def empty_outputs(primitive: Primitive, inputs: Inputs, options: AnyOptions) -> list[Tensor]:
    """The op's fake kernel."""
    device, arrays = common_device(primitive, inputs), [x if x is None else describe(x) for x in inputs]
    return [allocate(x, inputs, device) for x in primitive.outputs(options, *arrays)]


@functools.cache
def _hardware(device: torch.device) -> tuple[str, int]:
    if device.type != "cuda":
        return "interpreter", 2
    gpu = torch.cuda.get_device_properties(device)
    arch = gpu.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    return arch, gpu.multi_processor_count


def machine_of(device: torch.device) -> Machine:
    switches = torch.are_deterministic_algorithms_enabled(), torch.backends.cuda.matmul.fp32_precision == "tf32"
    return Machine(*_hardware(device), *switches)


def _launches_kernels(device: torch.device) -> bool:
    return device.type == "cuda" or (device.type == "cpu" and interpreting())


def path_of(primitive: Primitive, device: torch.device) -> str:
    return "kernels" if _launches_kernels(device) else path_without_kernels(primitive, device)


def path_without_kernels(primitive: Primitive, device: torch.device) -> str:
    return "loops" if device.type == "cpu" and host.has_loops(primitive.name) else "formula"


def as_numpy(x: Tensor) -> np.ndarray:
    """A view of a CPU tensor, or a copy of any other. `Tensor.numpy` would keep FSDP from ever resizing its storage."""
    x, size = x.cpu(), x.element_size()
    if not x.numel():
        return np.empty(x.shape, XP.dtype(x))
    layout = {"shape": x.shape, "strides": tuple([size * step for step in x.stride()]), "typestr": f"|V{size}"}
    owner = SimpleNamespace(tensor=x, __array_interface__=layout | {"data": (x.data_ptr(), False), "version": 3})
    return np.asarray(owner).view(XP.dtype(x))


class Prepared:
    """A call that has passed its checks, less its tensors. It reads every switch anew when it runs."""

    def __init__(self, primitive: Primitive, options: AnyOptions, *inputs: Facts | None) -> None:
        self.primitive, self.options = primitive, options
        self.device, self.on_host = _placed(primitive, [x and (x[3], len(x[0])) for x in inputs])
        self.arrays = [
            x and Array(tuple(x[0]), type_name(x[2]), x[1], slot, slot in self.on_host) for slot, x in enumerate(inputs)
        ]
        self.outputs = primitive.outputs(options, *self.arrays)
        self.results = tuple([laid_out(x, self.arrays, slot) for slot, x in enumerate(self.outputs, len(inputs))])
        self._is_empty = all(0 in x.shape for x in self.outputs) and not primitive.mutates
        self.written = [slot for slot, x in enumerate(inputs) if x and primitive.input_name(slot) in primitive.mutates]
        self._is_cpu, self._has_kernels = self.device.type == "cpu", primitive.has_kernels(options)

    def plan(self, machine: Machine) -> Plan:
        return self.primitive.plan(machine, self.options, self.results, *self.arrays)

    def run(self, inputs: Inputs) -> list[Tensor]:
        primitive = self.primitive
        if primitive.verify and value_checks_on(default=self._is_cpu):
            values = [x if x is None else as_numpy(x) for x in primitive.to_verify(inputs)]
            primitive.verify(self.options, self.arrays, *values)
        return self.run_on(path_of(primitive, self.device), inputs)

    def run_on(self, path: str, inputs: Sequence[Any], results: list[Tensor] | None = None) -> list[Tensor]:
        """The kernels and the loops fill `results`, if those are given."""
        if self._is_empty:
            return [allocate(x, inputs, self.device) for x in self.outputs]
        if self.written:
            torch.autograd.graph.increment_version([inputs[slot] for slot in self.written])
        if path == "formula" or not self._has_kernels:
            return self._run_formula(inputs)
        results = results or unfilled(self.results, self.device)
        if path == "loops":
            arrays = [x if x is None else as_numpy(x) for x in inputs]
            host.run(self.primitive.name, self.options, [*map(as_numpy, results)], arrays, torch.get_num_threads())
        elif not interpreting():
            with torch.cuda.device(self.device.index):
                self._launch(inputs, results)
        elif self._is_cpu:
            with import_module("tricaffe.ops.interpreter").mended():
                self._launch(inputs, results)
        else:  # on a host copy, as in Triton itself
            copies: list[Any] = [x if x is None else x.cpu() for x in inputs]
            found = [*run(self.primitive, copies, self.options), *[copies[slot] for slot in self.written]]
            for x, copy in zip([*results, *[inputs[slot] for slot in self.written]], found, strict=True):
                x.copy_(copy)
        return results

    def _launch(self, inputs: Inputs, results: list[Tensor]) -> None:
        buffers: list[Any] = [*inputs, *results]
        lengths = []  # a very large or small number has more parts, and so takes another kernel
        for slot in self.on_host:
            buffers[slot] = parts = float_parts(buffers[slot].item(), "float64")
            lengths.append(len(parts))
        plan, launchers = _launchers(self, machine_of(self.device), tuning.in_force(), *lengths)
        if plan.scratch:
            buffers += unfilled(plan.scratch, self.device)
        for x in plan.zeroed:
            buffers[x.slot].zero_()
        for launcher in launchers:
            launcher(buffers)

    def _run_formula(self, inputs: Inputs) -> list[Tensor]:
        """The results have the strides that the fake kernel promises, and are no views."""
        device, placed = self.device, list[Any](inputs)
        for slot in () if self._is_cpu or self.written else self.on_host:  # a step reads them on the host
            placed[slot] = torch.full((), placed[slot].item(), dtype=scalar_type(device), device=device)
        with without_autocast(device):
            results = self.primitive.formula(InOp(self._is_cpu), self.options, *placed)
        return [
            x.detach() if _is_laid_out(x, output, inputs) else allocate(output, inputs, device).copy_(x)
            for x, output in zip(results, self.outputs, strict=True)
        ]


def _is_laid_out(x: Tensor, output: Output, inputs: Inputs) -> bool:
    """Whether `allocate` would have made the same. If not, or if in doubt, the result is copied."""
    model = None if output.like is None else inputs[output.like]
    strides = contiguous(output.shape) if model is None else model.stride()
    return not output.channels_last and x.stride() == strides and x.untyped_storage().nbytes() == x.nbytes > 0


@functools.lru_cache(MOST_CALLS)
def _launchers(call: Prepared, machine: Machine, *conditions: Hashable) -> tuple[Plan, list[Any]]:
    """`conditions` are all else that the plan, or Triton's choice of kernels, rests on."""
    plan = call.plan(machine)
    return plan, [*map(import_module("tricaffe.ops.launcher").Launcher, plan.launches)]


_prepared = functools.lru_cache(MOST_CALLS)(Prepared)


def prepared(primitive: Primitive, inputs: Inputs, options: AnyOptions) -> Prepared:
    """The dispatcher has given each option its schema's type, so options that are equal are the same."""
    facts = [
        x if x is None else (x.shape, x.stride(), x.dtype, x.device, (x.is_cuda or x.is_cpu) and x.data_ptr() % 16)
        for x in inputs
    ]
    return _prepared(primitive, options, *facts)


def run(primitive: Primitive, inputs: Inputs, options: AnyOptions) -> Sequence[Tensor]:
    return prepared(primitive, inputs, options).run(inputs)
