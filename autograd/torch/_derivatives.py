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

from tricaffe.ops.portable import SWITCH, as_ops
from tricaffe.ops.primitive import AnyOptions, Array, Call, Primitive

from ._executor import Prepared, prepared
from ._framework import DTYPES, XP, Caller, Inputs, describe
from ._private import ForwardMode, leads_to_default_kernel
from ._schema import Schema

FORWARD = ForwardMode()
HAS_FORWARD_MODE = all(found is not None for found in FORWARD)
NO_FORWARD_MODE = f"tricaffe has no forward-mode derivatives on PyTorch {torch.__version__}; a later tricaffe may"
if not HAS_FORWARD_MODE:
    warnings.warn(NO_FORWARD_MODE, stacklevel=1)


@dataclass
class _Job:
    """A call, less its inputs. `Prepared` has these attributes too."""

    primitive: Primitive
    options: AnyOptions
    arrays: Sequence[Array | None]
    run: Callable[[Inputs], Sequence[Tensor]]


def _described(inputs: Inputs) -> list[Array | None]:
    return [None if x is None else describe(x) for x in inputs]


def _save(ctx: Any, call: tuple[Primitive, AnyOptions, Sequence[Any]], inputs: Inputs, outputs: Inputs) -> Inputs:
    """`call` is a job without its `run`, which may hold the inputs."""
    primitive, options, _ = ctx.call = call
    kept_inputs, kept_outputs = primitive.kept(options, inputs, outputs)
    saved = *kept_inputs, *kept_outputs.values()
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*saved)
    return saved


def _call(ctx: Any, saved: Inputs) -> Call[AnyOptions]:
    primitive, options, arrays = ctx.call
    count = len(arrays)
    return Call(arrays, saved[:count], dict(zip(primitive.kept_outputs, saved[count:], strict=False)), options)


def _gradients(ctx: Any, needs: Sequence[bool], grads: Inputs) -> Inputs:
    """Autograd itself casts each to its input's type, and moves a scalar's to its device."""
    if not [grad for grad in grads if grad is not None]:
        return [None] * len(needs)
    call = _call(ctx, ctx.saved_tensors)  # which may repeat a checkpointed forward
    vjp = as_ops()(ctx.call[0].vjp) if SWITCH.on else ctx.call[0].vjp
    results = vjp(XP, call, needs, *grads)
    return [x if need else None for x, need in zip(results, needs, strict=True)]


class _BothModes:
    """The methods of an autograd function."""

    @staticmethod
    def forward(ctx: Any, job: _Job | Prepared, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        with FORWARD.below_autograd():
            outputs = job.run(inputs)
        ctx.save_for_forward(*_save(ctx, (job.primitive, job.options, job.arrays), inputs, outputs))
        ctx.device = outputs[0].device
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Inputs:
        return None, *_gradients(ctx, ctx.needs_input_grad[1:], grads)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Inputs:
        primitive, options, arrays = ctx.call
        if primitive.jvp is None:
            raise NotImplementedError(f"tricaffe::{primitive.name} has no forward-mode derivative")
        outputs = [(x.shape, DTYPES[x.dtype]) for x in primitive.outputs(options, *arrays)]
        # Forward mode stays on for outer `torch.func` levels, so this level's tangents must be taken off.
        with FORWARD.set_enabled(True):
            saved = [None if x is None else unpack_dual(x, level=0).primal for x in ctx.saved_tensors]
            results = [*primitive.jvp(XP, _call(ctx, saved), *tangents), *[None] * len(outputs)]
            return tuple(
                (torch.zeros(shape, dtype=dtype, device=ctx.device) if x is None else x.to(dtype))
                if dtype.is_floating_point
                else None
                for x, (shape, dtype) in zip(results, outputs, strict=False)
            )


def _register_both_modes(library: torch.library.Library, op: Any, schema: Schema) -> None:
    primitive, name = schema.primitive, op.name()
    # Its name is that of the node in autograd's messages.
    function: Any = type(f"{primitive.name}_", (_BothModes, FORWARD.Function), {})

    def kernel(keys: Any, *arguments: Any) -> Any:
        inputs, options = schema.inputs(arguments), schema.options(arguments)
        if leads_to_default_kernel(name, keys):  # so a second dispatch would only convert the arguments again
            return schema.result(function.apply(prepared(primitive, inputs, options), *inputs))
        reverse, forward = torch.is_grad_enabled(), FORWARD.is_enabled()

        def redispatch(_: Inputs) -> Sequence[Tensor]:
            # A function's forward turns both modes off, but outer `torch.func` levels still need them.
            with torch.set_grad_enabled(reverse), FORWARD.set_enabled(forward):
                return schema.outputs(op.redispatch(keys & FORWARD.keys_below_autograd, *arguments))

        with FORWARD.allow_function():
            return schema.result(function.apply(_Job(primitive, options, _described(inputs), redispatch), *inputs))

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
        _save(ctx, (job.primitive, job.options, _described(tensors)), tensors, output)

    backward = staticmethod(_BothModes.backward)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> None:
        raise NotImplementedError(NO_FORWARD_MODE)


def _register_reverse_mode(library: torch.library.Library, op: Any, schema: Schema) -> None:
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        tensors = schema.inputs(inputs)
        _save(ctx, (schema.primitive, schema.options(inputs), _described(tensors)), tensors, schema.outputs(output))

    def backward(ctx: Any, result: Any) -> tuple[Any, ...]:
        grads = _gradients(ctx, schema.inputs(ctx.needs_input_grad), schema.outputs(result))
        # PyTorch takes an empty option for a list of tensors.
        pairs = zip(schema.arguments(grads, ctx.call[1]), ctx.needs_input_grad, strict=False)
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

    call = functools.partial(schema.call, op)

    def call_in_reverse_mode(inputs: Inputs, options: AnyOptions) -> Sequence[Tensor]:
        if torch.compiler.is_compiling() or all(x is None or torch.func.debug_unwrap(x) is x for x in inputs):
            return call(inputs, options)
        job = _Job(schema.primitive, options, (), functools.partial(call, options=options))
        return _ReverseMode.apply(job, *inputs)

    (_register_both_modes if HAS_FORWARD_MODE else _register_reverse_mode)(library, op, schema)
    return call if HAS_FORWARD_MODE else call_in_reverse_mode
