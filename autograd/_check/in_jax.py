"""The check's runner for JAX."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import tricaffe.jax as tj
from tricaffe.jax import _executor
from tricaffe.ops.portable import portable
from tricaffe.ops.primitive import Primitive

from .cases import Case, upstream
from .runner import Results


def _is_float(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _both_ways(case: Case, *arrays: jax.Array) -> Results:
    def moved(x: jax.Array, source: int, target: int) -> jax.Array:
        return jnp.moveaxis(x, source, target) if case.layout == "NHWC" and x.ndim == 4 else x

    def weighted_sum(*arrays: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        inputs = [moved(x, 1, 3) for x in arrays]
        result = case.call(getattr(tj, case.op), inputs, **({"layout": case.layout} if case.layout else {}))
        outputs = [moved(y, 3, 1) for y in jax.tree.leaves(result)]
        return sum(((y * upstream(y.shape)).sum() for y in outputs), jnp.float32(0)), outputs

    grads, outputs = jax.grad(weighted_sum, [i for i, x in enumerate(arrays) if _is_float(x)], has_aux=True)(*arrays)
    return Results(outputs, [*grads])


class Runner:
    def __init__(self, device: str | None) -> None:
        platform, _, number = (device or "").partition(":")
        self.device = jax.local_devices(backend="gpu" if platform == "cuda" else platform or None)[int(number or 0)]
        self.arch = _executor.gpu_machine(False).arch if self.device.platform == "gpu" else ""
        self.title = f"JAX {jax.__version__} on {self.device}"
        if self.device.platform != "cpu":
            self.title += f" ({', '.join(filter(None, [self.device.device_kind, self.arch]))})"
        self._jitted: dict[int, Callable[..., Results]] = {}

    def path(self, primitive: Primitive) -> str:
        return _executor.path_of(primitive, self.device.platform)

    def _results(self, case: Case, arrays: Sequence[np.ndarray], device: Any) -> Results:
        function = self._jitted.setdefault(id(case), jax.jit(functools.partial(_both_ways, case)))
        with jax.default_device(device), jax.default_matmul_precision("highest"):
            return jax.device_get(function(*jax.device_put(arrays, device)))

    def run(self, case: Case, arrays: Sequence[np.ndarray]) -> Results:
        with jax.enable_x64(False):
            return self._results(case, arrays, self.device)

    def reference(self, case: Case, arrays: Sequence[np.ndarray]) -> Results:
        with jax.enable_x64(True), portable():
            return self._results(case, arrays, jax.local_devices(backend="cpu")[0])
