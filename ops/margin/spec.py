"""Options, checks and output shapes."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple, get_args

import numpy as np

from .. import checks
from ..primitive import Array, Framework, Output, Tensor, accumulator, without_trailing_ones

Fallback = Literal["linear", "continuous", "easy", "clip", "none"]
FALLBACKS: tuple[Fallback, ...] = get_args(Fallback)
Form = Literal[Fallback, "caffe"]  # the last is the original layer's, which has no clamp


class Values(NamedTuple):
    """What may change from call to call: each is a float or an array."""

    margin: Tensor
    cos_margin: Tensor
    scale: Tensor


PARAMETERS = Values._fields


class Options(NamedTuple):
    fallback: Form
    straight_through: bool


def options(fallback: str, straight_through: bool) -> Options:
    return Options(checks.choice("fallback", fallback, FALLBACKS), checks.flag("straight_through", straight_through))


def angle(name: str, value: float) -> float:
    if not -math.pi < (value := checks.real(name, value)) < math.pi:
        raise ValueError(f"{name} must be in radians, between -pi and pi, got {value}; is it in degrees?")
    return value


def parameters(xp: Framework, beside: Tensor, values: Values, name: str = "margin") -> Values:
    """All three as arrays, so that a new value recompiles nothing. `name` is the margin's, for errors."""
    return Values(
        without_trailing_ones(as_array(xp, name, values.margin, beside, angle), 1),
        without_trailing_ones(as_array(xp, "cos_margin", values.cos_margin, beside, checks.real), 1),
        as_array(xp, "scale", values.scale, beside, checks.real),
    )


def as_array(xp: Framework, name: str, value: Tensor, beside: Tensor, check: Callable[[str, Tensor], float]) -> Tensor:
    if type(value) is float:
        value = check(name, value)
    elif isinstance(value := checks.unwrapped(value), np.ndarray) and value.ndim and value.dtype.kind in "fiu":
        value = value.astype(np.float64)
    elif not isinstance(value, xp.array_types) or (isinstance(value, (np.generic, np.ndarray)) and not value.ndim):
        value = check(name, value)
    elif xp.dtype(value := xp.accept(name, value)) in checks.INTEGERS:  # jax.jit makes an integer array of scale=64
        value = xp.cast(value, "float32")
    return xp.parameter(value, beside)


def _apply(xp: Framework, cosine: Tensor, labels: Tensor, values: Values, options: Options) -> Tensor:
    (out,) = xp.call("angular_margin", (without_trailing_ones(cosine, 2), labels, *values), options)
    return out if cosine.ndim == 2 else out.reshape(cosine.shape)


def cosin_add_m(xp: Framework, cosine: Tensor, labels: Tensor, m: Tensor) -> Tensor:
    cosine = checks.array(xp, "cosine", cosine)
    labels = without_trailing_ones(checks.array(xp, "labels", labels), 1)
    return _apply(xp, cosine, labels, parameters(xp, cosine, Values(m, 0.0, 1.0), "m"), Options("caffe", False))


def angular_margin(xp: Framework, cosine: Tensor, labels: Tensor, values: Values, options: Options) -> Tensor:
    cosine, labels = checks.array(xp, "cosine", cosine), without_trailing_ones(checks.array(xp, "labels", labels), 1)
    return _apply(xp, cosine, labels, parameters(xp, cosine, values), options)


def check_rows(options: Options, rows: int, labels: Array, margin: Array, cos_margin: Array, scale: Array) -> None:
    checks.choice("fallback", options.fallback, (*FALLBACKS, "caffe"))
    checks.dtype("labels", labels, checks.INTEGERS + (checks.FLOATS if options.fallback == "caffe" else ()))
    checks.shape("labels", labels, rows)
    for name, value in (("m" if options.fallback == "caffe" else "margin", margin), ("cos_margin", cos_margin)):
        checks.dtype(name, value)
        if value.shape:
            checks.shape(name, value, rows)
    checks.dtype("scale", scale)
    checks.shape("scale", scale)


def outputs(options: Options, cosine: Array, labels: Array, *values: Array) -> list[Output]:
    checks.dtype("cosine", cosine)
    checks.shape("cosine", cosine, "N", "classes")
    check_rows(options, cosine.shape[0], labels, *values)
    return [Output(cosine.shape, cosine.dtype)]


def backward_outputs(options: Options, *arrays: Array) -> list[Output]:
    *forward, grad = arrays
    result = outputs(options, *forward)
    checks.dtype("grad", grad)
    checks.shape("grad", grad, *result[0].shape)
    return result


def sort_labels(labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Which rows have a target and which are bad, from int64 or float labels; the rest are ignored."""
    bad = (labels >= classes) | ~(labels % 1 == 0)
    return (labels >= 0) & ~bad, bad


def signed_labels(xp: Framework, labels: Tensor, classes: int) -> Tensor:
    """Integer labels in the widest signed type. An unsigned one that does not fit stays a bad label."""
    signed = xp.cast(labels, "int64")
    return xp.np.where(signed < 0, classes, signed) if xp.dtype(labels).startswith("u") else signed


def read_labels(xp: Framework, labels: Tensor, classes: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's column (0 without a target), which rows have a target, and which are bad."""
    dtype = xp.dtype(labels)
    labels = xp.cast(labels, accumulator(dtype)) if "float" in dtype else signed_labels(xp, labels, classes)
    labelled, bad = sort_labels(labels, classes)
    return xp.cast(xp.np.where(labelled, labels, 0), "int64"), labelled, bad


def comparable(labels: np.ndarray) -> np.ndarray:
    """NumPy labels in a type that holds every class count."""
    return labels.astype(np.int64 if labels.dtype.kind == "i" else np.float64)


def verify_labels(labels: np.ndarray, classes: int, name: str = "labels") -> None:
    with np.errstate(invalid="ignore"):
        (bad,) = np.nonzero(sort_labels(comparable(labels), classes)[1])
    if bad.size:
        raise ValueError(f"{name} must be whole and below {classes}, got {labels[bad[0]]} in row {bad[0]}")
