"""JAX's array functions, as derivatives and formulas see them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy
from jax import lax

from tricaffe.ops.arrays import DEVICE_ENTRIES, State
from tricaffe.ops.primitive import AnyOptions, Holds, Tensor, accumulator

OPS: dict[str, Callable[[Sequence[Tensor], AnyOptions], Sequence[jax.Array]]] = {}
"""Calls each primitive. `_framework` fills this."""


class Jax:
    np: Any = jnp
    array_types: tuple[type, ...] = (jax.Array, numpy.ndarray, numpy.generic)
    array_name = "JAX or NumPy array"
    holds: Holds = bool

    def call(self, name: str, inputs: Sequence[Tensor], options: AnyOptions) -> Sequence[jax.Array]:
        return OPS[name](inputs, options)

    def accept(self, name: str, x: Tensor) -> Any:
        """Without x64, JAX would keep the low 32 bits of a NumPy integer. A label or level stays out of range."""
        if isinstance(x, jax.Array) or x.dtype.kind not in "iu" or x.dtype == jax.dtypes.canonicalize_dtype(x.dtype):
            return x
        limits = numpy.iinfo(jax.dtypes.canonicalize_dtype(x.dtype))
        clipped = numpy.clip(x, limits.min, limits.max)
        if name not in ("labels", "levels", "exclude") and (clipped != x).any():
            raise ValueError(f"{name} must fit in {limits.dtype} without jax_enable_x64, got {x[clipped != x][0]}")
        return clipped.astype(limits.dtype)

    def dtype(self, x: Tensor) -> str:
        return str(x.dtype.name)

    def cast(self, x: Tensor, dtype: str) -> jax.Array:
        return jnp.asarray(x, jax.dtypes.canonicalize_dtype(dtype))

    def stopped(self, x: Tensor) -> jax.Array:
        return lax.stop_gradient(x)

    def arange(self, n: int, beside: Tensor) -> jax.Array:
        return jnp.arange(n)

    def zeros(self, shape: tuple[int, ...], dtype: str, beside: Tensor) -> jax.Array:
        return jnp.zeros(shape, dtype)

    def with_image_numbers(self, parts: Sequence[Any]) -> jax.Array:
        return jnp.concatenate([jnp.pad(x, ((0, 0), (1, 0)), constant_values=image) for image, x in enumerate(parts)])

    def with_image_column(self, batch: Tensor) -> jax.Array:
        numbers = jnp.arange(batch.shape[0], dtype=batch.dtype)[:, None, None]
        return jnp.concatenate([jnp.zeros_like(batch[..., :1]) + numbers, batch], 2)  # the zeros bring its sharding

    def loop(self, function: Callable[[Sequence[Any]], Sequence[Any]], inputs: Sequence[Tensor]) -> Any:
        return jax.lax.map(function, inputs)

    def parameter(self, value: Any, beside: Tensor) -> jax.Array:
        if not isinstance(value, float):
            return value
        return self.cast(value, accumulator(self.dtype(beside)))


class Formulas(Jax):
    """XLA fuses elementwise steps, so only loops over classes and boxes need chunks."""

    def __init__(self, traced: bool, tf32: bool, entries: int = DEVICE_ENTRIES) -> None:
        self.traced = self.differentiated = traced
        self.tf32, self.entries = tf32, entries

    def unfused(self, product: Tensor) -> jax.Array:
        # XLA drops an added 0, so −0 turns into 0 here. Both branches pass the gradient, or a NaN's would be lost.
        return jnp.where(abs(product) > 0, product, product - self.stopped(product))

    def constant(self, make: Callable[..., Sequence[float]], key: tuple, dtype: str, beside: Tensor) -> jax.Array:
        values, tiny = numpy.array(make(*key), dtype), numpy.finfo(dtype).tiny
        return jnp.asarray(numpy.where((values > 0) & (values < tiny), tiny, values))  # XLA would read those as 0

    def matmul(self, a: Tensor, b: Tensor) -> jax.Array:
        return jnp.matmul(a, b, precision=lax.Precision.HIGH if self.tf32 else lax.Precision.HIGHEST)

    def norms(self, x: Tensor) -> jax.Array:
        squares = (x * x).sum(-1)
        return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))

    def take(self, table: Tensor, index: Tensor) -> jax.Array:
        return jnp.take(table, index, 0, mode="clip")

    def pick(self, x: Tensor, index: Tensor, axis: int) -> jax.Array:
        return jnp.take_along_axis(x, jnp.expand_dims(index, axis), axis, mode="clip").squeeze(axis)

    def gather(self, matrix: Tensor, columns: Tensor) -> jax.Array:
        return jnp.take_along_axis(matrix, columns, 1, mode="clip")

    def top(self, matrix: Tensor, k: int) -> tuple[jax.Array, jax.Array]:
        if k == 1:
            return matrix.max(1, keepdims=True), matrix.argmax(1, keepdims=True)
        values, columns = lax.top_k(jnp.where(matrix == 0, 0, matrix), k)  # it would put -0 below 0
        return values, columns

    def shortlist(self, matrix: Tensor, k: int) -> None:
        return None

    def put(self, matrix: Tensor, columns: Tensor, values: Tensor) -> jax.Array:
        return jnp.where(columns[:, None] == jnp.arange(matrix.shape[1])[None], values[:, None], matrix)

    def fill_rows(self, matrix: Tensor, chosen: Tensor, value: float) -> jax.Array:
        return jnp.where(chosen[:, None], value, matrix)

    def add_rows(self, table: Tensor, index: Tensor, rows: Tensor) -> jax.Array:
        return table.at[index].add(rows)

    def scaled(self, matrix: Tensor, factor: Tensor) -> jax.Array:
        return matrix * factor

    def as_base(self, x: Tensor) -> jax.Array:
        return x + jnp.where(x < 0, jnp.nan, 0)

    def exp_below(self, matrix: Tensor, top: Tensor, floor: float) -> jax.Array:
        return jnp.exp(jnp.maximum(matrix - top[:, None], floor))

    def piecewise(self, function: Callable[..., Tensor], *arrays: Tensor, weight: int = 1) -> jax.Array:
        return function(*arrays)

    def scan(
        self, step: Callable[..., tuple[State, Sequence[Tensor]]], state: State, arrays: Sequence[Tensor], length: int
    ) -> tuple[State, Sequence[jax.Array]]:
        """`lax.scan` would copy the arrays to cut off the last, shorter chunk."""
        count = arrays[0].shape[0]
        if self.traced or not all(isinstance(n, int) for n in (count, length)) or count <= length:
            return step(state, 0, *arrays)

        def run(first: Tensor, size: int, state: State) -> tuple[State, Sequence[jax.Array]]:
            return step(state, first, *(x if x is None else lax.dynamic_slice_in_dim(x, first, size) for x in arrays))

        def trip(number: Tensor, carry: tuple[State, list[jax.Array]]) -> tuple[State, list[jax.Array]]:
            first = number * length + head
            state, parts = run(first, length, carry[0])
            return state, [
                lax.dynamic_update_slice_in_dim(*pair, first, 0) for pair in zip(carry[1], parts, strict=True)
            ]

        head = (count - 1) % length + 1
        state, parts = run(0, head, state)
        results = [jnp.pad(x, [(0, count - head), *[(0, 0)] * (x.ndim - 1)]) for x in parts]
        return lax.fori_loop(0, (count - head) // length, trip, (state, results))

    def repeat(self, count: int | Tensor, step: Callable[[Tensor, State], State], state: State) -> State:
        return step(0, state) if isinstance(count, int) and count == 1 else lax.fori_loop(0, count, step, state)


XP = Jax()
