"""Catch what a kernel does wrong in memory: an output left unwritten, an access out of bounds."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch
from triton.runtime.interpreter import InterpreterBuilder

from tricaffe.ops import interpreter
from tricaffe.ops.launch import Launch
from tricaffe.ops.launcher import Launcher


@contextmanager
def poisoned():
    """Every output and all scratch start as NaN, or as an absurd integer. JAX's buffers on a GPU are out of reach."""

    def spoiled(make):
        def empty(*arguments, **options):
            x = make(*arguments, **options)
            return x.fill_(float("nan") if x.is_floating_point() else 99) if x.dtype != torch.bool else x

        return empty

    def spoil_then_run(primitive, machine, options, outputs, inputs):
        for x in outputs:
            x[...] = np.nan if "float" in x.dtype.name else 99
        run(primitive, machine, options, outputs, inputs)

    run = interpreter.run_on_numpy
    makers = {name: spoiled(getattr(torch, name)) for name in ("empty", "empty_like", "empty_strided")}
    with patch.multiple(torch, **makers), patch.object(interpreter, "run_on_numpy", spoil_then_run):
        yield


@contextmanager
def in_bounds():
    """In the interpreter, fail on an access outside the launch's arrays, and on a write outside `Launch.writes`.

    Yields the names of the kernels that were launched, or that JAX compiled in. It does so on a GPU too.
    """
    ran, readable, writable, run, bound = [], [], [], Launcher.__call__, Launch.bound

    def span(x):
        reach = 1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True)) if x.numel() else 0
        return x.data_ptr(), x.data_ptr() + reach * x.element_size()

    def noting(launcher, buffers):
        launch, slots = launcher.launch, set()
        naming(launch, lambda array: array.on_host or slots.add(array.slot))
        readable[:] = [span(buffers[slot]) for slot in slots]
        writable[:] = [span(buffers[x.slot]) for x in launch.writes if x.slot in slots]
        run(launcher, buffers)

    def naming(launch, buffer):
        ran.append(launch.kernel.__name__)
        return bound(launch, buffer)

    def check(kind, addresses, mask, width):
        used, spans = addresses[mask], readable if kind == "load" else writable
        if not used.size:
            return
        first, last = used.min(), used.max()
        if any(low <= first and last < high for low, high in spans):
            return
        if not np.any([(low <= used) & (used < high) for low, high in spans], 0).all():  # a pyramid's maps, at once
            raise IndexError(f"{ran[-1]}: {kind} out of bounds")

    with patch.object(Launcher, "__call__", noting), patch.object(Launch, "bound", naming), watching(check):
        yield ran


@contextmanager
def watching(on_access):
    """Before each access, call `on_access` with "load", "store" or "atomic", the addresses, mask and item size."""

    def watched(kind, method, pointers_at, mask_at):
        original = getattr(InterpreterBuilder, method)

        def access(*args, **kwargs):
            pointers = args[pointers_at]
            mask = np.broadcast_to(args[mask_at].data, pointers.data.shape).astype(bool)
            on_access(kind, pointers.data, mask, max(pointers.get_element_ty().primitive_bitwidth // 8, 1))
            return original(*args, **kwargs)

        return patch.object(InterpreterBuilder, method, access)

    with (
        watched("load", "create_masked_load", 1, 2),
        watched("store", "create_masked_store", 1, 3),
        watched("atomic", "create_atomic_rmw", 2, 4),
    ):
        yield
