"""Give a custom op its primitive's derivatives.

`torch.library.register_autograd` has no forward mode: under it, `torch.func.jvp` silently returns zeros. So each op
gets an Autograd kernel of the kind that PyTorch generates for its own ops, and every transform works on the op itself,
in exported and compiled graphs too. That takes private names. Without them, ops are registered the public way, and
forward mode raises.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from tricaffe.ops.portable import as_ops
from tricaffe.ops.primitive import AnyOptions, Call, Primitive

from ._framework import XP, Caller, Inputs, describe
from ._private import ForwardMode
from ._schema import Schema

FORWARD = ForwardMode()
HAS_FORWARD_MODE = all(found is not None for found in FORWARD)
NO_FORWARD_MODE = f"tricaffe has no forward-mode derivatives on PyTorch {torch.__version__}; a later tricaffe may"
if not HAS_FORWARD_MODE:
    warnings.warn(NO_FORWARD_MODE, stacklevel=1)


@dataclass
class _Job:
    """A call, less its inputs."""

    primitive: Primitive
    options: AnyOptions
    run: Callable[[Inputs], Sequence[Tensor]]


def _save(ctx: Any, primitive: Primitive, options: AnyOptions, inputs: Inputs, outputs: Sequence[Tensor]) -> Inputs:
    kept_inputs, kept_outputs = primitive.kept(options, inputs, outputs)
    ctx.primitive, ctx.options, ctx.arrays = primitive, options, [None if x is None else describe(x) for x in inputs]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*kept_inputs, *kept_outputs.values())
    return *kept_inputs, *kept_outputs.values()


def _call(ctx: Any, saved: Inputs) -> Call[AnyOptions]:
    count = len(ctx.arrays)
    return Call(
        ctx.arrays, saved[:count], dict(zip(ctx.primitive.kept_outputs, saved[count:], strict=False)), ctx.options
    )


def _gradients(ctx: Any, needs: Sequence[bool], grads: Inputs) -> Inputs:
    """Autograd itself casts each to its input's type, and moves a scalar's to its device."""
    if all(grad is None for grad in grads):
        return [None] * len(needs)
    call = _call(ctx, ctx.saved_tensors)  # which may repeat a checkpointed forward
    with as_ops():
        results = ctx.primitive.vjp(XP, call, needs, *grads)
    return [x if need else None for x, need in zip(results, needs, strict=True)]


class _BothModes:
    """The methods of an autograd function."""

    @staticmethod
    def forward(ctx: Any, job: _Job, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        outputs = job.run(inputs)
        ctx.save_for_forward(*_save(ctx, job.primitive, job.options, inputs, outputs))
        ctx.results = [(x.shape, x.dtype, x.device) for x in outputs]
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Inputs:
        return None, *_gradients(ctx, ctx.needs_input_grad[1:], grads)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Inputs:
        if ctx.primitive.jvp is None:
            raise NotImplementedError(f"tricaffe::{ctx.primitive.name} has no forward-mode derivative")
        # Forward mode stays on for outer `torch.func` levels, so this level's tangents must be taken off.
        with FORWARD.set_enabled(True):
            saved = [None if x is None else unpack_dual(x, level=0).primal for x in ctx.saved_tensors]
            results = [*ctx.primitive.jvp(XP, _call(ctx, saved), *tangents), *[None] * len(ctx.results)]
            return tuple(
                (torch.zeros(shape, dtype=dtype, device=device) if x is None else x.to(dtype))
                if dtype.is_floating_point
                else None
                for x, (shape, dtype, device) in zip(results, ctx.results, strict=False)
            )


def _register_both_modes(library: torch.library.Library, op: Any, schema: Schema) -> None:
    primitive = schema.primitive
    # Its name is that of the node in autograd's messages.
    function: Any = type(f"{primitive.name}_", (_BothModes, FORWARD.Function), {})

    def kernel(keys: Any, *arguments: Any) -> Any:
        reverse, forward = torch.is_grad_enabled(), FORWARD.is_enabled()

        def redispatch(_: Inputs) -> Sequence[Tensor]:
            # A function's forward turns both modes off, but outer `torch.func` levels still need them.
            with torch.set_grad_enabled(reverse), FORWARD.set_enabled(forward), FORWARD.below_autograd():
                return schema.outputs(op.redispatch(keys & FORWARD.keys_below_autograd, *arguments))

        with FORWARD.allow_function():
            job = _Job(primitive, schema.options(arguments), redispatch)
            return schema.result(function.apply(job, *schema.inputs(arguments)))

    library.impl(primitive.name, kernel, "Autograd", with_keyset=True)


class _ReverseMode(torch.autograd.Function):
    """For `torch.func.grad`, which cannot use what `register_autograd` makes."""

    generate_vmap_rule = True

    @staticmethod
    def forward(job: _Job, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        return tuple(job.run(inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        job, *tensors = inputs
        _save(ctx, job.primitive, job.options, tensors, output)

    backward = staticmethod(_BothModes.backward)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> None:
        raise NotImplementedError(NO_FORWARD_MODE)


def _register_reverse_mode(library: torch.library.Library, op: Any, schema: Schema) -> None:
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        _save(ctx, schema.primitive, schema.options(inputs), schema.inputs(inputs), schema.outputs(output))

    def backward(ctx: Any, result: Any) -> tuple[Any, ...]:
        grads = _gradients(ctx, schema.inputs(ctx.needs_input_grad), schema.outputs(result))
        # PyTorch takes an empty option for a list of tensors.
        pairs = zip(schema.arguments(grads, ctx.options), ctx.needs_input_grad, strict=False)
        return tuple(x if need else [] if need == [] else None for x, need in pairs)

    torch.library.register_autograd(op, backward, setup_context=setup_context, lib=library)
    generated = torch.library.get_kernel(op, "AutogradCPU")

    def kernel(keys: Any, *arguments: Any) -> Any:
        if any(x is not None and unpack_dual(x, level=0).tangent is not None for x in schema.inputs(arguments)):
            raise NotImplementedError(NO_FORWARD_MODE)
        return generated.call_boxed(keys, *arguments)

    for device in ("CPU", "CUDA", "MPS", "XPU", "XLA", "HPU", "PrivateUse1"):
        library.impl(schema.primitive.name, kernel, f"Autograd{device}", with_keyset=True)


def register(library: torch.library.Library, op: Any, schema: Schema) -> Caller:
    """Returns the function through which tricaffe calls the op."""

    def call(inputs: Inputs, options: AnyOptions) -> Sequence[Tensor]:
        return schema.outputs(op(*schema.arguments(inputs, options)))

    def call_in_reverse_mode(inputs: Inputs, options: AnyOptions) -> Sequence[Tensor]:
        if torch.compiler.is_compiling() or all(x is None or torch.func.debug_unwrap(x) is x for x in inputs):
            return call(inputs, options)
        return _ReverseMode.apply(_Job(schema.primitive, options, functools.partial(call, options=options)), *inputs)

    (_register_both_modes if HAS_FORWARD_MODE else _register_reverse_mode)(library, op, schema)
    return call if HAS_FORWARD_MODE else call_in_reverse_mode
