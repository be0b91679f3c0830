"""LLVM code that converts between float32 and the 16-bit types, for one number or a vector of them.

It uses integer arithmetic. LLVM's own `half` needs either F16C or a runtime library, and Numba links none.
"""

from typing import Any

from llvmlite import ir

Value = Any  # of llvmlite's
BITS, SHORT_BITS, FLOAT = ir.IntType(32), ir.IntType(16), ir.FloatType()
INFINITY = 0x7F800000
REBIAS = (127 - 15) << 23  # from float16's exponent to float32's


def _like(value: Value, element: ir.Type) -> ir.Type:
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def from_bfloat16(code: ir.IRBuilder, short: Value) -> Value:
    n = _like(short, BITS)
    return code.bitcast(code.shl(code.zext(short, n), n(16)), _like(short, FLOAT))


def to_bfloat16(code: ir.IRBuilder, value: Value) -> Value:
    n = _like(value, BITS)
    bits = _rounded(code, code.bitcast(value, n), 16)
    return code.trunc(code.select(code.fcmp_ordered("==", value, value), bits, n(0x7FC0)), _like(value, SHORT_BITS))


def from_float16(code: ir.IRBuilder, short: Value) -> Value:
    n, real = _like(short, BITS), _like(short, FLOAT)
    bits = code.zext(short, n)
    size, sign = code.and_(bits, n(0x7FFF)), code.shl(code.and_(bits, n(0x8000)), n(16))
    bias = code.select(code.icmp_signed("<", size, n(0x7C00)), n(REBIAS), n(2 * REBIAS))  # the latter for inf and NaN
    normal = code.add(code.shl(size, n(13)), bias)
    subnormal = code.bitcast(code.fmul(code.sitofp(size, real), real(2.0**-24)), n)
    return code.bitcast(code.or_(code.select(code.icmp_signed("<", size, n(0x400)), subnormal, normal), sign), real)


def to_float16(code: ir.IRBuilder, value: Value) -> Value:
    n, real = _like(value, BITS), value.type
    bits = code.bitcast(value, n)
    size, sign = code.and_(bits, n(0x7FFFFFFF)), code.and_(code.lshr(bits, n(16)), n(0x8000))
    # Floats above ½ are 2⁻²⁴ apart, as float16's subnormal numbers are, so adding ½ rounds to one of those.
    subnormal = code.and_(code.bitcast(code.fadd(code.bitcast(size, real), real(0.5)), n), n(0x7FF))
    result = _rounded(code, code.sub(size, n(REBIAS)), 13)
    for comparison, bound, other in (
        ("<", REBIAS + (1 << 23), subnormal),
        (">=", REBIAS + (31 << 23), n(0x7C00)),
        (">", INFINITY, n(0x7E00)),
    ):
        result = code.select(code.icmp_signed(comparison, size, n(bound)), other, result)
    return code.trunc(code.or_(result, sign), _like(value, SHORT_BITS))


def _rounded(code: ir.IRBuilder, bits: Value, dropped: int) -> Value:
    """Without the last bits: to the nearest, and on a tie to the even one."""
    n = bits.type
    odd = code.and_(code.lshr(bits, n(dropped)), n(1))
    return code.lshr(code.add(code.add(bits, n(2 ** (dropped - 1) - 1)), odd), n(dropped))
