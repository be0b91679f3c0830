"""One launch, through jax-triton.

jax-triton takes no tuples of arrays, narrows floats, and forgets that an integer is a multiple of 16, which makes
loads scalar. So it gets an entry point that takes only arrays and `Varying` integers, and hands the kernel everything
else as constants. Shapes are static in JAX anyway.
"""

import linecache
import os
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import jax
import numpy as np

from tricaffe.ops.launch import Launch, Machine, Varying
from tricaffe.ops.primitive import Array


def _import_jax_triton() -> Any:
    cache = os.environ.get("TRITON_CACHE_DIR")
    try:
        return import_module("jax_triton")
    except ImportError as error:
        raise RuntimeError(
            f"tricaffe needs Triton, jax-triton and a GPU build of JAX here ({error}); "
            "`with tricaffe.portable():` runs without the first two"
        ) from error
    finally:  # its import overwrites this, which breaks Triton's own compiler
        os.environ.pop("TRITON_CACHE_DIR", None)
        if cache is not None:
            os.environ["TRITON_CACHE_DIR"] = cache


jax_triton = _import_jax_triton()
triton = import_module("triton")
_OLD_INTERFACE = jax_triton.__version_info__ < (0, 4)
_entry_points: dict[Any, Any] = {}


def _entry_point(launch: Launch, inputs: Sequence[str], outputs: Sequence[str]) -> tuple[Any, list[int]]:
    """A kernel that calls the launch's, and the integers that it takes between its inputs and its outputs.

    `buffer3` is the buffer in slot 3.
    """
    numbers: list[int] = []
    scope: dict[str, Any] = {"__name__": "tricaffe", "kernel": launch.kernel}

    def source(value: Any, whole: bool = False) -> str:
        if isinstance(value, Array):
            return f"buffer{value.slot}"
        if isinstance(value, Varying):
            numbers.append(int(value))
            return f"number{len(numbers) - 1}"
        if isinstance(value, tuple) and not whole:  # Triton can pass on the items of a tuple that it built itself
            items = "".join(f"{source(item)}, " for item in value)
            if type(value) is tuple:
                return f"({items})"
            scope[type(value).__name__] = type(value)
            return f"{type(value).__name__}({items})"
        scope[name := f"CONSTANT{len(scope)}"] = triton.language.constexpr(value)
        return name

    name = launch.kernel.__name__
    arguments = [source(launch.arguments[p.name], whole=p.is_constexpr) for p in launch.kernel.params]
    parameters = [*inputs, *(f"number{i}" for i in range(len(numbers))), *outputs]
    text = f"def {name}({', '.join(parameters)}):\n    kernel({', '.join(arguments)})\n"
    key = text, repr(scope)
    if key not in _entry_points:
        path = f"<tricaffe entry point {len(_entry_points)}>"
        linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path  # Triton reads the source
        exec(compile(text, path, "exec"), scope)
        _entry_points[key] = triton.jit(scope[name])
    return _entry_points[key], numbers


def triton_call(launch: Launch, machine: Machine, buffers: dict[int, Any], writes: Sequence[Array]) -> dict[int, Any]:
    """The written buffers, by slot. One that already has a value is updated in place."""
    used: dict[int, None] = {}
    launch.bound(lambda array: used.setdefault(array.slot))
    read = [slot for slot in used if slot in buffers]
    aliases = {read.index(x.slot): i for i, x in enumerate(writes) if x.slot in buffers}
    outputs = [
        f"alias{x.slot}" if x.slot in buffers else f"buffer{x.slot}"
        for x in writes
        if _OLD_INTERFACE or x.slot not in buffers
    ]
    kernel, numbers = _entry_point(launch, [f"buffer{slot}" for slot in read], outputs)
    options: dict[str, Any] = launch.options() if _OLD_INTERFACE else {"backend_options": launch.options()}
    options["out_shape" if _OLD_INTERFACE else "out_type"] = [
        jax.ShapeDtypeStruct(x.shape, np.dtype(x.dtype)) for x in writes
    ]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "input_output_aliases is deprecated", DeprecationWarning)
        results = jax_triton.triton_call(
            *[buffers[slot] for slot in read],
            *numbers,
            kernel=kernel,
            name=launch.kernel.__name__,
            grid=(launch.programs,),
            input_output_aliases=aliases,
            compute_capability=int(machine.arch[3:]) if machine.arch.startswith("sm_") else None,
            **options,
        )
    return {x.slot: result for x, result in zip(writes, results, strict=True)}
