"""Run a primitive on NumPy arrays: by its NumPy path, or by its kernels in Triton's interpreter."""

import os
from collections.abc import Sequence
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

from .launch import Machine
from .primitive import Array, Primitive


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def describe(x: np.ndarray, slot: int) -> Array:
    return Array(x.shape, x.dtype.name, tuple(step // x.itemsize for step in x.strides), slot)


def run(primitive: Primitive, machine: Machine, options: Any, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
    """Fill `outputs`."""
    if not any(output.size for output in outputs):
        return
    with np.errstate(all="ignore"):
        if not interpreting():
            primitive.cpu(options, outputs, *inputs)
            return
        from . import interpreter

        buffers = [*inputs, *outputs]
        arrays = [None if x is None else describe(x, slot) for slot, x in enumerate(buffers)]
        plan = primitive.plan(machine, options, arrays[len(inputs) :], *arrays[: len(inputs)])
        interpreter.run(plan, buffers)
