"""Each primitive becomes a JAX primitive, with its derivatives."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad, batching, mlir, xla

from tricaffe.ops import portable
from tricaffe.ops.checks import value_checks_on
from tricaffe.ops.primitive import AnyOptions, Array, Call, Output, Primitive, Tensor
from tricaffe.ops.registry import PRIMITIVES

from . import _executor
from ._arrays import OPS, XP, Formulas

_PORTABLE = jax.make_user_context(default_value=False)
portable.CACHE_KEYS.append(lambda: _PORTABLE(True))


def _allows_tf32() -> bool:
    """Whether the user asked for matrix products that are no more exact than TF32's, by any of JAX's names."""
    name = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    return bool(name and re.fullmatch(r"default|fastest|high|bfloat16|tensorfloat32|(ANY_F8|B?F16|TF32)_[^X]*", name))


def _with_auto_axes(
    run: Callable[..., list[jax.Array]], args: Sequence[Tensor], outputs: Sequence[Output]
) -> list[jax.Array]:
    """On explicitly sharded arrays, let XLA split the work. Each result is sharded as the first input is, if it can."""
    sharded = next((x for x in args if any(jax.typeof(x).sharding.spec)), None)
    if sharded is None:
        return run(*args)
    sharding = jax.typeof(sharded).sharding if isinstance(sharded, jax.core.Tracer) else sharded.sharding
    first = [*zip(args[0].shape, jax.typeof(args[0]).sharding.spec, strict=True)]
    specs = [
        jax.P(*[axes if size and n % size == 0 else None for n, (size, axes) in zip(x.shape, first, strict=False)])
        for x in outputs
    ]
    return jax.sharding.auto_axes(run, out_sharding=[sharding.update(spec=spec) for spec in specs])(*args)


def _varying(aval: Any) -> frozenset[Any]:
    return aval.manual_axis_type.varying


def _equally_varying(args: Sequence[jax.Array]) -> list[jax.Array]:
    """Inside `shard_map`, mark shared inputs as varying like the others, so that their gradients are summed."""
    axes = [_varying(jax.typeof(x)) for x in args]
    union = frozenset().union(*axes)
    return [
        x if own == union else jax.lax.pcast(x, tuple(union - own), to="varying")
        for x, own in zip(args, axes, strict=True)
    ]


def _describe(x: Tensor) -> Array | None:
    aval = x.aval if ad.is_undefined_primal(x) else x
    return None if x is None else Array(aval.shape, aval.dtype.name)


def _verify(primitive: Primitive, options: AnyOptions, inputs: Sequence[Tensor]) -> None:
    arrays, values = [_describe(x) for x in inputs], primitive.to_verify(inputs)

    def verify(*values: Any) -> None:
        assert primitive.verify is not None
        primitive.verify(options, arrays, *(None if x is None else numpy.asarray(x) for x in values))

    if any(isinstance(x, jax.core.Tracer) for x in values):
        jax.debug.callback(verify, *values)
    else:
        verify(*values)


def _dense(vectors: Sequence[Any]) -> list[Any]:
    return [None if isinstance(x, (ad.Zero, SymbolicZero)) else x for x in vectors]


class _Op:
    """Its parameters: `options`; `present`, which of the inputs are not None; and `tf32`."""

    def __init__(self, primitive: Primitive) -> None:
        self.primitive = primitive
        self.jax = core.Primitive(f"tricaffe_{primitive.name}")
        self.jax.multiple_results = True
        self.jax.def_impl(functools.partial(xla.apply_primitive, self.jax))
        self.jax.def_abstract_eval(self._shapes)
        ad.primitive_jvps[self.jax] = self._jvp
        ad.primitive_transposes[self.jax] = self._transpose
        batching.primitive_batchers[self.jax] = self._batch
        for platform, run in (
            ("cpu", _executor.run_on_cpu),
            ("cuda", _executor.run_on_gpu),
            ("rocm", _executor.run_on_gpu),
        ):
            mlir.register_lowering(self.jax, mlir.lower_fun(functools.partial(run, primitive)), platform=platform)
        mlir.register_lowering(self.jax, mlir.lower_fun(functools.partial(_executor.run_formula, primitive)))

    def call(self, inputs: Sequence[Tensor], options: AnyOptions) -> Sequence[jax.Array]:
        primitive, present = self.primitive, tuple(x is not None for x in inputs)
        args = _equally_varying([jnp.asarray(x) for x in inputs if x is not None])
        outputs = primitive.outputs(options, *map(_describe, _executor.spread(present, args)))
        params = {"options": options, "present": present, "tf32": _allows_tf32()}
        if primitive.verify and not portable.SWITCH.on and value_checks_on(default=False):
            _verify(primitive, options, _executor.spread(present, args))

        def run(*args: Tensor) -> list[jax.Array]:
            if portable.SWITCH.on:
                xp = Formulas(True, _allows_tf32())
                return _executor.evaluate(primitive, xp, options, _executor.spread(present, args))
            return self.jax.bind(*args, **params) if primitive.jvp else self.reverse_only(args, params)

        return _with_auto_axes(run, args, outputs)

    def _shapes(self, *avals: Any, options: AnyOptions, present: tuple[bool, ...], tf32: bool) -> list[Any]:
        outputs = self.primitive.outputs(options, *map(_describe, _executor.spread(present, avals)))
        mesh = avals[0].sharding.mesh
        return [
            avals[0].update(
                shape=x.shape,
                dtype=numpy.dtype(x.dtype),
                weak_type=False,
                sharding=jax.sharding.NamedSharding(mesh, jax.P(*[None] * len(x.shape))),
            )
            for x in outputs
        ]

    def _call(self, args: Sequence[Tensor], outputs: Sequence[Any], params: dict[str, Any]) -> Call:
        inputs = _executor.spread(params["present"], args)
        known = [None if ad.is_undefined_primal(x) else x for x in inputs]
        kept = self.primitive.kept(params["options"], known, outputs)
        return Call([_describe(x) for x in inputs], *kept, params["options"])

    @portable.as_ops()
    def _jvp(self, args: Sequence[Tensor], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        if self.primitive.jvp is None:
            raise NotImplementedError(f"{self.primitive.name} has no forward mode and no second derivative")
        outputs = self.jax.bind(*args, **params)
        along = _executor.spread(params["present"], _dense(tangents))
        results = [*self.primitive.jvp(XP, self._call(args, outputs, params), *along), *[None] * len(outputs)]
        return outputs, [
            ad.Zero(jax.typeof(y).to_tangent_aval()) if x is None else x.astype(y.dtype)
            for x, y in zip(results, outputs, strict=False)
        ]

    @portable.as_ops()
    def _vjp(self, call: Call, needs: Sequence[bool], grads: Sequence[Tensor], present: Sequence[bool]) -> list[Any]:
        grads = _dense(grads)
        if all(grad is None for grad in grads):
            return [None] * len(needs)
        wanted = [bool(need) for need in _executor.spread(present, needs)]
        results = self.primitive.vjp(XP, call, wanted, *grads)
        return [
            x.astype(array.dtype) if need and x is not None else None
            for x, need, array in zip(results, wanted, call.arrays, strict=True)
            if array is not None
        ]

    def _transpose(self, grads: Sequence[Tensor], *args: Any, **params: Any) -> list[Any]:
        """Tangents only ever enter an input that the primitive is linear in, where its gradient is the transpose."""
        needs = [ad.is_undefined_primal(x) for x in args]
        return self._vjp(self._call(args, (), params), needs, grads, params["present"])

    def _batch(self, args: Sequence[Tensor], axes: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        moved = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(args, axes, strict=True)]
        size = next(x.shape[0] for x, axis in zip(moved, axes, strict=True) if axis is not None)
        batched = [axis is not None for axis in _executor.spread(params["present"], axes)]
        inputs = _executor.spread(params["present"], moved)
        outputs = self.primitive.batched(XP, size, params["options"], batched, inputs)
        return outputs, [0] * len(outputs)

    def reverse_only(self, args: Sequence[Tensor], params: dict[str, Any]) -> list[jax.Array]:
        def forward(*primals: Any) -> tuple[Any, Any]:
            values = [x.value for x in primals]
            outputs = self.jax.bind(*values, **params)
            # The flags travel as the shape of a pytree, since a residual's leaves are traced.
            return outputs, (values, outputs, [() if x.perturbed else None for x in primals])

        def backward(residuals: Any, grads: Sequence[Tensor]) -> tuple[Any, ...]:
            values, outputs, flags = residuals
            needs = [flag is not None for flag in flags]
            return tuple(self._vjp(self._call(values, outputs, params), needs, grads, params["present"]))

        function = jax.custom_vjp(lambda *values: self.jax.bind(*values, **params))
        function.defvjp(forward, backward, symbolic_zeros=True)
        return function(*args)


OPS.update({name: _Op(primitive).call for name, primitive in PRIMITIVES.items() if not primitive.mutates})
