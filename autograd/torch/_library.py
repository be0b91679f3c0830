"""Register every primitive under `torch.ops.tricaffe`, with its fake kernel, derivatives and batching."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tricaffe.ops.primitive import AnyOptions, Primitive
from tricaffe.ops.registry import PRIMITIVES

from . import _derivatives, _executor, _onnx, _portable
from ._framework import OPS, XP, Caller, Inputs, is_portable
from ._schema import Schema

_LIBRARY = torch.library.Library("tricaffe", "DEF")
SCHEMAS: dict[object, Schema] = {}  # by the op


def _register(primitive: Primitive) -> None:
    schema = Schema(primitive)

    def kernel(run: Callable[[Primitive, Inputs, AnyOptions], Sequence[Tensor]]) -> Callable[..., Any]:
        return lambda *arguments: schema.result(run(primitive, schema.inputs(arguments), schema.options(arguments)))

    def fake(*arguments: Any) -> Any:
        _onnx.refuse_op(primitive.name)
        return kernel(_executor.empty_outputs)(*arguments)

    def vmap(info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
        # A list that is not mapped has one None for all its items.
        axes = [
            [None] * len(x) if axis is None and type(x) is list else axis
            for x, axis in zip(arguments, axes, strict=True)
        ]
        pairs = list(zip(schema.inputs(arguments), schema.inputs(axes), strict=True))
        inputs = [x if axis is None else x.movedim(axis, 0) for x, axis in pairs]
        batched = [axis is not None for _, axis in pairs]
        outputs = primitive.batched(XP, info.batch_size, schema.options(arguments), batched, inputs)
        return schema.result(outputs), schema.result([0] * len(outputs))

    _LIBRARY.define(str(schema), tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    op = getattr(torch.ops.tricaffe, primitive.name).default
    _LIBRARY.impl(primitive.name, kernel(_executor.run), "CompositeExplicitAutograd")  # every device
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    if primitive.mutates:
        call_op: Caller = functools.partial(schema.call, op)
    else:
        torch.library.register_vmap(op, vmap, lib=_LIBRARY)
        call_op = _derivatives.register(_LIBRARY, op, schema)

    def call(inputs: Inputs, options: AnyOptions) -> Sequence[Tensor]:
        return _portable.run(primitive, inputs, options) if is_portable() else call_op(inputs, options)

    OPS[primitive.name], SCHEMAS[op] = call, schema


for _primitive in PRIMITIVES.values():
    _register(_primitive)
