"""Loads, stores and multiply-adds on bare addresses, for the loops.

A *value* is one channel as a float64, or LANES neighbouring channels as an LLVM vector. The loops are written once for
both. A *kind* names an element type at run time, so that one compiled loop serves them all.
"""

from collections.abc import Callable, Iterator
from typing import Any

import ml_dtypes
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from . import halves

LANES = 32
SQUARE = 8
FLOAT32, FLOAT64, FLOAT16, BFLOAT16, INT16, UINT16, UINT8, BOOL, INT8, INT32 = range(10)  # the last two are for winners
_NAMES = "float32", "float64", "float16", ml_dtypes.bfloat16, "int16", "uint16", "uint8", "bool", "int8", "int32"
KINDS = {np.dtype(name): kind for kind, name in enumerate(_NAMES)}
_WIDEN = {FLOAT16: halves.from_float16, BFLOAT16: halves.from_bfloat16}
_NARROW = {FLOAT16: halves.to_float16, BFLOAT16: halves.to_bfloat16}

# Python never calls these, and their wrappers would take longer to compile than they do.
_INNER = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
compiled, inlined = numba.njit(**_INNER), numba.njit(**_INNER, forceinline=True)
Intrinsic = tuple[Any, Callable[..., Any]]  # Numba's signature, and what emits the code


class _Vector(types.Type):
    def __init__(self, element: types.Float) -> None:
        self.element = element
        super().__init__(f"Vector({element})")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.element).get_value_type(), LANES))


@intrinsic
def as_type_of(_: Any, model: Any, value: Any) -> Intrinsic:
    """Numba would widen float32 arithmetic that meets a literal."""
    return model(model, value), lambda context, builder, _, args: context.cast(builder, args[1], value, model)


def _chooser(comparison: str) -> Any:
    """Numba compiles its own `min` and `max` anew for each pair of types, which would take seconds in all."""

    def choose(typing: Any, a: Any, b: Any) -> Intrinsic:
        def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
            compare = builder.fcmp_ordered if isinstance(common, types.Float) else builder.icmp_signed
            return builder.select(compare(comparison, args[1], args[0]), args[1], args[0])

        common = typing.unify_types(types.unliteral(a), types.unliteral(b))
        return common(common, common), emit

    return intrinsic(choose)


lesser, greater = _chooser("<"), _chooser(">")


@intrinsic
def zero_vector(_: Any, array: Any) -> Intrinsic:
    """Of the array's element type."""
    vector = _Vector(array.dtype)
    return vector(array), lambda context, *_: ir.Constant(context.get_value_type(vector), None)


@intrinsic
def lanes(_: Any, value: Any) -> Intrinsic:
    count = LANES if isinstance(value, _Vector) else 1
    return types.int64(value), lambda context, *_: context.get_constant(types.int64, count)


@intrinsic
def _peek(_: Any, address: Any, model: Any) -> Intrinsic:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], args[1].type.as_pointer()), align=1)

    return model(types.int64, model), emit


@intrinsic
def _poke(_: Any, address: Any, value: Any) -> Intrinsic:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        builder.store(args[1], builder.inttoptr(args[0], args[1].type.as_pointer()), align=1)

    return types.none(types.int64, value), emit


def _converter(convert: Callable[..., Any], source: Any, result: Any) -> Any:
    return intrinsic(lambda _, value: (result(source), lambda context, builder, _, args: convert(builder, args[0])))


_from_float16, _from_bfloat16 = (_converter(x, types.uint16, types.float32) for x in _WIDEN.values())
_to_float16, _to_bfloat16 = (_converter(x, types.float32, types.uint16) for x in _NARROW.values())


@intrinsic
def add_product(_: Any, total: Any, value: Any, weight: Any) -> Intrinsic:
    """total + value · weight."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        factor = args[2]
        if isinstance(total, _Vector):
            first, index = context.cast(builder, factor, types.float64, total.element), ir.IntType(32)
            factor = builder.insert_element(ir.Constant(args[0].type, None), first, index(0))
            factor = builder.shuffle_vector(factor, factor, ir.Constant(ir.VectorType(index, LANES), None))
        return builder.fadd(args[0], builder.fmul(args[1], factor, flags=["contract"]), flags=["contract"])

    return total(total, total, types.float64), emit


def _transposed(builder: Any, rows: list[Any]) -> list[Any]:
    """Each round interleaves the upper rows with the lower ones."""
    half = SQUARE // 2
    orders = [[first + i // 2 + i % 2 * SQUARE for i in range(SQUARE)] for first in (0, half)]
    masks = [ir.Constant(ir.VectorType(ir.IntType(32), SQUARE), order) for order in orders]
    for _ in range(half.bit_length()):
        rows = [builder.shuffle_vector(rows[i], rows[i + half], mask) for i in range(half) for mask in masks]
    return rows


@intrinsic
def move_square(_: Any, to: Any, to_step: Any, to_kind: Any, source: Any, step: Any, kind: Any, turn: Any) -> Intrinsic:
    """SQUARE rows of as many neighbouring values, as floats of up to 32 bits. With `turn`, rows become columns."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        floats, shorts = (ir.VectorType(element, SQUARE) for element in (ir.FloatType(), ir.IntType(16)))
        held = [cgutils.alloca_once(builder, floats) for _ in range(SQUARE)]

        def rows(start: Any, stride: Any, kind: Any) -> Iterator[tuple[int, Any, Any]]:
            """Within a branch for each kind: that kind, a row's place in `held`, and its address."""
            for known in (FLOAT32, *_WIDEN):
                with builder.if_then(builder.icmp_signed("==", kind, kind.type(known))):
                    for number, place in enumerate(held):
                        address = builder.add(start, builder.mul(stride, stride.type(number)))
                        row = floats if known == FLOAT32 else shorts
                        yield known, place, builder.inttoptr(address, row.as_pointer())

        for known, place, address in rows(*args[3:6]):
            row = builder.load(address, align=1)
            builder.store(row if known == FLOAT32 else _WIDEN[known](builder, row), place)
        with builder.if_then(args[6]):
            for row, place in zip(_transposed(builder, [builder.load(x) for x in held]), held, strict=True):
                builder.store(row, place)
        for known, place, address in rows(*args[:3]):
            row = builder.load(place)
            builder.store(row if known == FLOAT32 else _NARROW[known](builder, row), address, align=1)

    return types.none(*[types.int64] * 6, types.boolean), emit


@intrinsic
def clear(_: Any, address: Any, size: Any) -> Intrinsic:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        cgutils.memset(builder, builder.inttoptr(args[0], cgutils.voidptr_t), args[1], 0)

    return types.none(types.int64, types.int64), emit


@inlined
def item_size(kind: int) -> int:
    return 4 if kind == FLOAT32 else 8 if kind == FLOAT64 else 2 if kind < UINT8 else 1


@inlined
def load(address: int, kind: int) -> float:
    if kind == FLOAT32:
        return np.float64(_peek(address, np.float32(0)))
    if kind == FLOAT64:
        return _peek(address, 0.0)
    if kind >= UINT8:
        byte = _peek(address, np.uint8(0))
        return np.float64(byte if kind == UINT8 else np.uint8(byte != 0))
    bits = _peek(address, np.uint16(0))
    if kind >= INT16:
        return np.float64(np.int16(bits)) if kind == INT16 else np.float64(bits)
    return np.float64(_from_float16(bits) if kind == FLOAT16 else _from_bfloat16(bits))


@inlined
def store(address: int, kind: int, value: float) -> None:
    if kind == FLOAT32:
        _poke(address, np.float32(value))
    elif kind == FLOAT64:
        _poke(address, np.float64(value))
    elif kind == FLOAT16:
        _poke(address, _to_float16(np.float32(value)))
    else:
        _poke(address, _to_bfloat16(np.float32(value)))


@inlined
def load_number(address: int, kind: int) -> np.int32:
    return np.int32(_peek(address, np.int8(0))) if kind == INT8 else _peek(address, np.int32(0))


@inlined
def store_number(address: int, kind: int, number: int) -> None:
    if kind == INT8:
        _poke(address, np.int8(number))
    else:
        _poke(address, np.int32(number))


def read(address: int, kind: int, model: Any) -> Any:
    """A value like `model`. A vector is only ever read from memory of its own type."""


@numba.extending.overload(read, jit_options={"forceinline": True})
def _read(address, kind, model):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    if isinstance(model, _Vector):
        return lambda address, kind, model: _peek(address, model)
    return lambda address, kind, model: load(address, kind)


def write(address: int, kind: int, value: Any) -> None:
    """The inverse of `read`."""


@numba.extending.overload(write, jit_options={"forceinline": True})
def _write(address, kind, value):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    if isinstance(value, _Vector):
        return lambda address, kind, value: _poke(address, value)
    return lambda address, kind, value: store(address, kind, value)
