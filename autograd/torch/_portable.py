"""A primitive's formula in place of its op, for `portable()` and for ONNX export."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from tricaffe.ops.primitive import AnyOptions, Primitive, outline

from . import _onnx
from ._arrays import Traced, without_autocast
from ._buffers import layout_of
from ._executor import common_device, prepared
from ._framework import XP, Inputs


def _run(primitive: Primitive, inputs: Inputs, options: AnyOptions) -> Sequence[Tensor]:
    device = common_device(primitive, inputs)
    outputs = primitive.outputs(options, *[x if x is None else outline(XP, x) for x in inputs])
    with without_autocast(device):
        if torch.onnx.is_in_onnx_export():
            results = _onnx.run(primitive, inputs, options)
        else:
            results = primitive.formula(Traced(differentiated=True), options, *inputs)
    return [
        x.contiguous(memory_format=layout_of(output)) if output.like is None else x
        for x, output in zip(results, outputs, strict=True)
    ]


def run(primitive: Primitive, inputs: Inputs, options: AnyOptions) -> Sequence[Tensor]:
    if primitive.mutates:  # no graph records an optimiser's step
        return prepared(primitive, inputs, options).run_on("formula", inputs)
    if not torch.jit.is_tracing():
        return _run(primitive, inputs, options)
    with warnings.catch_warnings():  # the checks compare sizes, which are tensors there
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        return _run(primitive, inputs, options)
