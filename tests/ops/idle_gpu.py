"""Triton's own binder and compiler over a driver that notes each launch, and runs nothing."""

import contextlib
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tricaffe.torch import _executor


def _outline(x):
    if isinstance(x, tuple):
        return [_outline(item) for item in x]
    return (x.shape, x.stride(), x.dtype, x.data_ptr() % 16) if isinstance(x, torch.Tensor) else x


@contextlib.contextmanager
def idle_gpu():
    """Sends CPU tensors down the GPU's path. Yields the `launches`, a count of those `bound`, and the `stream`."""
    seen, run, machine_of = SimpleNamespace(launches=[], bound=0, stream=0), JITFunction.run, _executor.machine_of

    def launcher(source, metadata):
        def launch(x, y, z, stream, *rest):
            seen.launches.append((metadata.hash, x, y, z, stream, _outline(rest[-len(source.fn.arg_names) :])))

        return launch

    def counted(*arguments, **options):
        seen.bound += 1
        return run(*arguments, **options)

    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: seen.stream,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        launcher_cls=launcher,
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 227 * 1024},
            load_binary=lambda *_: (None, 1, 0, 0, 1024),  # with no module, Triton asks for a launcher again each time
        ),
    )
    with (
        patch.object(triton.runtime.driver, "_active", driver),
        patch.object(JITFunction, "run", counted),
        patch.object(torch.cuda, "device", contextlib.nullcontext),
        patch.object(_executor, "_launches_kernels", lambda device: True),
        patch.object(_executor, "machine_of", lambda device: machine_of(device)._replace(arch="sm_90")),
    ):
        yield seen
