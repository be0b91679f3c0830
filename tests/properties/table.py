"""A row for each public function. Every property runs on every row that it applies to."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from . import margins, pasting, pooling, rounding, streaming
from .values import FLOATS, among


def _largest(call, wanted):
    """Drawn values are about 1, and so are the terms of a sum that cancels."""
    return max([1.0, *wanted[wanted.isfinite()].abs().flatten().sort().values[-1:].tolist()])


@dataclass(frozen=True)
class Op:
    strategy: Callable  # dtype -> a strategy of calls; it has the function's name
    rows: tuple = ()  # the arguments that may have an entry for each row of the result
    by_row: Callable = lambda call: call  # the call, changed so that its result has such rows; or None
    faults: Callable | None = None  # call -> the ways to make a row bad, as (argument, index in the row, value)
    linear_in: str = ""  # the argument, if any; a maximum counts, since it is linear once its winners are known
    forward_mode: bool = True  # and second derivatives
    differentiable: bool = True
    true_slope: Callable = lambda call: True  # False where the gradient is a surrogate, or straight-through
    portable: Callable = lambda call: True  # False where `portable()` does not promise the op's results
    size: Callable = _largest  # (call, an expected result) -> what an error is relative to
    # (call, the expected results) -> by name, the further error of those that round to 16 bits on the way
    rounding: Callable = lambda call, wanted: {}
    accesses: Callable = lambda call, small_blocks: 0  # where some calls would take the interpreter too long

    def calls(self, dtypes=FLOATS):
        return among(*dtypes).flatmap(self.strategy)

    def __str__(self):
        return self.strategy.__name__


def _inside_the_clamp(call):
    cosine, labels = call.arguments["cosine"], call.arguments["labels"]
    own = cosine.gather(1, labels.long().clamp(min=0)[:, None])
    return not call.arguments["straight_through"] and bool((own.abs() < 1).all())


def _size_of_the_logits(call, wanted):
    return max(_largest(call, wanted), torch.as_tensor(call.arguments["scale"]).abs().item())


def _static_shapes(call):
    options = call.arguments
    return options.get("sampling_ratio", 1) > 0 or not (options.get("reduction") == "max" or "rotated" in call.name)


def _pooling(strategy, maps):
    shared = {"faults": pooling.faults, "portable": _static_shapes, "accesses": pooling.accesses}
    return Op(strategy, ("boxes", "rois", "levels"), linear_in=maps, **shared)


OPS = [
    Op(streaming.power, ("x",), size=lambda call, wanted: wanted.abs()),
    Op(
        streaming.tile,
        ("x",),
        lambda call: call.replaced(axis=-1) if call.arguments["x"].ndim > 1 else None,
        linear_in="x",
    ),
    Op(
        streaming.bucket_one_hot,
        ("x",),
        lambda call: call.replaced(axis=None),
        true_slope=lambda call: False,
        portable=lambda call: call.arguments["x"].isfinite().all(),  # nothing can carry a slope past such a value
    ),
    Op(margins.cosin_add_m, ("cosine", "labels"), faults=margins.faults),
    Op(
        margins.angular_margin,
        ("cosine", "labels", "margin", "cos_margin"),
        faults=margins.faults,
        true_slope=_inside_the_clamp,
    ),
    Op(
        margins.margin_cross_entropy,
        ("embeddings", "labels", "margin", "cos_margin"),
        lambda call: call.replaced(reduction="none"),
        faults=margins.faults,
        forward_mode=False,
        # With one dimension, every cosine is ±1, at the clamp.
        true_slope=lambda call: not call.arguments["straight_through"] and call.tensors["weight"].shape[1] > 1,
        size=_size_of_the_logits,
        rounding=rounding.allowed,
        accesses=margins.accesses,
    ),
    Op(margins.cosine_top_k, ("embeddings", "exclude"), differentiable=False),
    Op(pasting.paste_masks, ("masks", "boxes"), pasting.in_floats, pasting.faults, differentiable=False),
    Op(pasting.locate_keypoints, ("heatmaps", "boxes"), faults=pasting.faults, differentiable=False),
    _pooling(pooling.caffe_roi_align, "input"),
    _pooling(pooling.roi_align, "input"),
    _pooling(pooling.multiscale_roi_align, "features"),
    _pooling(pooling.roi_align_rotated, "input"),
    _pooling(pooling.multiscale_roi_align_rotated, "features"),
    Op(pooling.roi_align_3d, ("boxes",), faults=pooling.faults, linear_in="input", accesses=pooling.accesses),
]
BY_NAME = {str(op): op for op in OPS}
