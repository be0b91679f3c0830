"""Swap the kernels of torchvision's RoIAlign operator, which every call of its `roi_align` ends in.

Autograd and every tracer still see torchvision's operator. So no compiled, scripted or exported graph comes to depend
on the swap, and each runs our kernels while it lasts. Autocast stays torchvision's too: that kernel is written in
Python, and PyTorch cannot put such a one back once it has been overridden.
"""

import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tricaffe.ops.boxes.options import Options
from tricaffe.ops.primitive import Array
from tricaffe.ops.roi_align import spec

from ..._framework import XP, is_portable
from ..._functions import roi_align
from ..._private import TORCHVISION
from ..._remembered import remembered
from .handles import Attribute, Swap

_DEVICES = ("CPU", "CUDA")


def _options(shape: Sequence[int], like: Tensor, rois: Tensor, *settings: Any) -> Options | None:
    """None for a call that is left to torchvision. `like` has the map's type and device."""
    if is_portable() or not like.is_floating_point() or like.device != rois.device:
        return None
    return _served(tuple(shape), XP.dtype(like), tuple(rois.shape), XP.dtype(rois), *settings)


@remembered
def _served(
    shape: tuple[int, ...], dtype: str, box_shape: tuple[int, ...], box_type: str, *settings: Any
) -> Options | None:
    scale, height, width, ratio, aligned = settings
    try:
        options = spec.box_options(XP, (height, width), scale, ratio, aligned)
        spec.outputs(options, Array(box_shape, box_type), None, None, Array(shape, dtype))
    except (TypeError, ValueError):
        return None
    return options


def _forward(x: Tensor, rois: Tensor, *settings: Any) -> Tensor | None:
    options = _options(x.shape, x, rois, *settings)
    return options and XP.call("roi_align", (rois, None, None, x), options)[0]


def _backward(grad: Tensor, rois: Tensor, scale: float, height: int, width: int, *rest: Any) -> Tensor | None:
    *shape, ratio, aligned = rest
    if (options := _options(shape, grad, rois, scale, height, width, ratio, aligned)) is None:
        return None
    backward = spec.BackwardOptions(tuple(shape), XP.dtype(grad), (False,), options)
    return XP.call("roi_align_backward", (rois, None, None, grad), backward)[0]


def _deterministic(x: Tensor, rois: Tensor, scale: float, height: int, width: int, *rest: Any) -> Tensor | None:
    """On a GPU in deterministic mode, torchvision calls a formula of its own, and not its operator."""
    served = _options(x.shape, x, rois, scale, height, width, *rest) is not None
    return roi_align(x, rois, (height, width), scale, *rest) if served else None


class _Kernels(Swap):
    """Ours are registered once, and then only switched: to take one out would free it under other threads' calls."""

    registered: torch.library.Library | None = None
    is_on = False

    def _kernel(self, ours: Callable[..., Tensor | None], theirs: Any) -> Callable[..., Tensor]:
        def kernel(keys: Any, *arguments: Any) -> Tensor:
            result = ours(*arguments) if self.is_on else None
            return theirs.call_boxed(keys, *arguments) if result is None else result

        return kernel

    def _register(self) -> torch.library.Library:
        library = torch.library.Library("torchvision", "IMPL")
        for (name, ours), key in itertools.product(
            (("roi_align", _forward), (TORCHVISION.backward, _backward)), _DEVICES
        ):
            try:
                theirs = torch.library.get_kernel(f"torchvision::{name}", key)
            except RuntimeError:  # this build has no such kernel
                continue
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                library.impl(name, self._kernel(ours, theirs), key, with_keyset=True, allow_override=True)
        return library

    def apply(self, owner: Any) -> None:
        self.registered, self.is_on = self.registered or self._register(), True

    def undo(self, owner: Any) -> None:
        self.is_on = False


ROI_ALIGN = (
    _Kernels("torchvision.ops", "roi_align"),
    Attribute("torchvision.ops.roi_align:", TORCHVISION.formula, _deterministic, lazy=True),
)
