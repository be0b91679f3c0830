"""The ways in which one call can run. None of them may change its results."""

import contextlib
import itertools
from typing import NamedTuple

import torch
from hypothesis import assume, settings
from hypothesis import strategies as st
from torch.utils import _pytree as pytree

import tricaffe.torch as tc
from tests.support import guards, switches
from tests.support.frontends import Jax, differentiate, upstream

from .table import BY_NAME
from .values import among, one_in


def _transposed(x):
    order = tuple(reversed(range(x.ndim)))
    return x.permute(order).contiguous().permute(order)


def _gapped(x):
    """Every other element of a larger buffer that starts off alignment, with NaN between."""
    room = torch.full([2 * n + 1 for n in x.shape], torch.nan if x.is_floating_point() else 9999, device=x.device)
    return room.to(x.dtype)[(slice(1, None, 2),) * x.ndim].copy_(x)


LAYOUTS = {
    "dense": lambda x: x,
    "channels_last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1) if x.ndim > 2 else x,
    "transposed": _transposed,
    "gapped": _gapped,
}
ON_THE_CPU = ("torch-cpu", "torch-formula", "torch-portable")
BLOCKS = {"usual": contextlib.nullcontext, "small": switches.small_blocks, "gpu": switches.gpu_blocks}


class Path(NamedTuple):
    front: str  # as the `front` fixture names them
    layouts: tuple = ("dense",)  # PyTorch's tensors take these in turn
    grad_layout: str = "dense"
    channels_last: bool = False  # a RoI result's order: in memory for PyTorch, and of all axes for JAX
    blocks: str = "usual"
    wide_offsets: bool = False
    roi_forward: str = "boxes"
    roi_backward: str = "scatter"

    def _admit(self, call):
        """Rejects a call that this path cannot take. The interpreter gets larger calls in a longer run."""
        op = BY_NAME[call.name]
        if self.front.endswith("portable"):
            assume(op.portable(call))
        if self.front.endswith("kernels") and not switches.HAS_GPU:
            assume(op.accesses(call, self.blocks == "small") <= 40 * settings.get_profile("tricaffe").max_examples)

    @contextlib.contextmanager
    def taken(self, call):
        """Yields the device."""
        self._admit(call)
        offsets = switches.wide_offsets if self.wide_offsets else contextlib.nullcontext
        with (
            switches.route(self.front.split("-")[1]) as device,
            BLOCKS[self.blocks](),
            offsets(),
            switches.roi_forward(self.roi_forward),
            switches.roi_backward(self.roi_backward),
            guards.poisoned(),
            guards.in_bounds(),
        ):
            yield device

    def placed(self, tensors, device):
        return [
            LAYOUTS[name](x.detach().to(device, copy=True)) for x, name in zip(tensors, itertools.cycle(self.layouts))
        ]

    def function(self, call):
        """(api, *tensors) -> the results."""

        def channels_last(api, *tensors):
            function, arguments = getattr(api, call.name), call.given(*tensors)
            if api is tc:
                return function(**arguments, memory_format=torch.channels_last)
            moved = pytree.tree_map(
                lambda x: x.transpose(0, *range(2, x.ndim), 1) if getattr(x, "ndim", 0) >= 4 else x, arguments
            )
            out = function(**moved, layout="NDHWC" if "3d" in call.name else "NHWC")
            return out.transpose(0, -1, *range(1, out.ndim - 1))

        return channels_last if self.channels_last and "roi_align" in call.name else call

    def run(self, call, grad=None, backward=True):
        """The outputs and the gradients, by name."""
        call = call if backward else call.without_gradients()
        with self.taken(call) as device:
            if self.front.startswith("jax"):
                return call.named(Jax(device).run(self.function(call), call.tensors.values(), len(call.leaves), grad))

            def laid_out(out):
                vector = upstream(out.shape, out.dtype) if grad is None else grad
                return LAYOUTS[self.grad_layout](vector.to(device, out.dtype))

            inputs = self.placed(call.tensors.values(), device)
            results = differentiate(tc, self.function(call), inputs, len(call.leaves), laid_out)
        after = [x.cpu() for x in inputs]
        torch.testing.assert_close(
            after, [*call.tensors.values()], rtol=0, atol=0, equal_nan=True, msg="inputs changed"
        )
        return call.named([x.cpu() for x in results])


@st.composite
def paths(draw, *fronts):
    front, layouts = draw(among(*fronts)), among(*LAYOUTS)
    path = Path(front, channels_last=draw(st.booleans()), blocks=draw(among("usual", "small")))
    if front.startswith("torch"):
        path = path._replace(layouts=tuple(draw(st.lists(layouts, min_size=1, max_size=3))), grad_layout=draw(layouts))
    if front.endswith("kernels"):
        blocks = "gpu" if draw(one_in(3)) else path.blocks
        path = path._replace(blocks=blocks, wide_offsets=draw(one_in(4)), roi_backward=draw(among("scatter", "tiles")))
        path = path._replace(roi_forward=draw(among("ordered", "boxes", "rows")))
    return path


def on_a_gpu_or(*fronts):
    """For a test with few examples: with a GPU, all of them go to the kernels."""
    return paths("torch-kernels") if switches.HAS_GPU else paths(*fronts)
