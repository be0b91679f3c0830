"""ONNX export: the formulas, but ONNX's own RoiAlign where it is exact, since runtimes have fast kernels for it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tricaffe.ops.arrays import Arrays
from tricaffe.ops.boxes.options import Options, pooled_type
from tricaffe.ops.primitive import AnyOptions, Primitive, accumulator
from tricaffe.ops.registry import PRIMITIVES
from tricaffe.ops.roi_align.array_geometry import choose_levels

from ._arrays import Traced
from ._framework import Inputs
from ._schema import Schema

FORMULA_OPSET = 13  # before it, the tracing exporter lacks some operators, and compares wrongly with NaN
POOLING_OPSET = 11  # for RoiAlign, and the CumSum of a pyramid
ALIGNED_OPSET = 16  # before it, RoiAlign has no half-pixel mode


def refuse_op(name: str) -> None:
    """For fake kernels. An op gets there from an ExportedProgram, or from the dynamo exporter's second, strict attempt.

    That attempt cannot see `is_in_onnx_export()`. If it fails too, the exporter reports why the first one did.
    """
    if torch.onnx.is_in_onnx_export():
        raise ValueError(
            f"ONNX has no tricaffe.{name}: give torch.onnx.export the module, "
            "or a program that was exported under tricaffe.portable()"
        )


def run(primitive: Primitive, inputs: Inputs, options: AnyOptions) -> Sequence[Tensor]:
    if primitive.name == "margin_cross_entropy":  # the exporters lack logaddexp, or write it in a form that overflows
        raise ValueError("margin_cross_entropy has no ONNX form; export the embeddings, or a loss module's logits")
    if primitive.name == "locate_keypoints":
        raise ValueError("locate_keypoints has no ONNX form, since its loops depend on the boxes; export the heatmaps")
    xp = Traced(differentiated=False)
    if _is_roi_align(options):
        return [_roi_align(xp, options, *inputs)]
    first, *others = primitive.formula(xp, options, *inputs)
    return [_CheckedOpset.apply(first, primitive.name) if torch.jit.is_tracing() else first, *others]


def _check_opset(graph: Any, least: int, subject: str) -> None:
    if graph.opset < least:
        raise ValueError(f"opset_version must be at least {least} for {subject}, got {graph.opset}")


class _CheckedOpset(torch.autograd.Function):
    """The identity. The tracing exporter tells its opset only to a `symbolic`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, name: str) -> Tensor:
        return x.clone()

    @staticmethod
    def symbolic(graph: Any, x: Any, name: str) -> Any:
        _check_opset(graph, FORMULA_OPSET, f"this call of {name}")
        return graph.op("Identity", x)


def _is_roi_align(options: AnyOptions) -> bool:
    if not isinstance(options, Options) or any(options.derivative):
        return False
    return (options.geometry, options.interpolation, options.reduction) == ("box", "bilinear", "mean")


def _attributes(options: Options) -> dict[str, Any]:
    return {
        "coordinate_transformation_mode": "half_pixel" if options.aligned else "output_half_pixel",
        "mode": "avg",
        "output_height": options.height,
        "output_width": options.width,
        "sampling_ratio": options.sampling_ratio,
    }


class _TracedNode(torch.autograd.Function):
    """For the tracing exporter, which runs the model: what follows the node must see real values."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, corners: Tensor, images: Tensor, options: Options) -> Tensor:
        boxes = torch.cat([images[:, None].to(corners.dtype), corners], 1)
        return torch.ops.tricaffe.roi_align(
            *Schema(PRIMITIVES["roi_align"]).arguments((boxes, None, None, x), options)
        )[0]

    @staticmethod
    def symbolic(graph: Any, x: Any, corners: Any, images: Any, options: Options) -> Any:
        attributes = _attributes(options)
        _check_opset(graph, ALIGNED_OPSET if options.aligned else POOLING_OPSET, f"aligned={options.aligned}")
        if graph.opset < ALIGNED_OPSET:
            del attributes["coordinate_transformation_mode"]
        typed = {f"{name}_{'s' if isinstance(value, str) else 'i'}": value for name, value in attributes.items()}
        return graph.op("RoiAlign", x, corners, images, **typed)


def _node(options: Options, x: Tensor, corners: Tensor, images: Tensor) -> Tensor:
    """`corners` are in the map's pixels, and have its type."""
    if options.aligned and not options.sampling_ratio:
        # An empty or inverted side has no samples, and gives 0. A runtime may divide by that count, or take it as it
        # is. So such a box becomes one that lies off the map.
        sampled = (corners[:, 2:3] - 0.5 > corners[:, 0:1] - 0.5) & (corners[:, 3:4] - 0.5 > corners[:, 1:2] - 0.5)
        corners = torch.where(sampled, corners, corners.new_tensor([-4, -4, -3, -3]))
    if torch.jit.is_tracing():
        return _TracedNode.apply(x, corners, images, options._replace(scales=(1.0,), pad_ratio=0.0))
    shape = corners.shape[0], x.shape[1], options.height, options.width
    return torch.onnx.ops.symbolic("RoiAlign", (x, corners, images), _attributes(options), dtype=x.dtype, shape=shape)


def _roi_align(xp: Arrays, options: Options, *inputs: Any) -> Tensor:
    boxes, levels, _, *maps = inputs
    dtype = pooled_type(xp.dtype(maps[0]))
    real = accumulator(dtype, xp.dtype(boxes))  # the node takes one type for map and boxes, and boxes are not cast down
    boxes, maps = xp.cast(boxes, real), [xp.cast(x, real) for x in maps]
    images, corners = boxes[:, 0].long(), boxes[:, 1:]
    # As tensors, since the dynamo exporter rounds a Python number to float32.
    pad_ratio, *scales = (corners.new_tensor(value) for value in (options.pad_ratio, *options.scales))
    if options.pad_ratio:
        pad = (corners[:, 2:] - corners[:, :2]) * pad_ratio
        corners = corners + torch.cat([-pad, pad], 1)
    if len(maps) == 1 and levels is None:
        return xp.cast(_node(options, maps[0], corners * scales[0], images), dtype)

    # Each level's crops go end to end, after one for the boxes that have no level and one for those with a bad level.
    level, good, live = choose_levels(xp, options, boxes, levels)
    zero = maps[0].new_zeros((1, maps[0].shape[1], options.height, options.width))
    crops, place, passed = [zero, zero + math.nan], (~good).long(), 1
    for number, (x, scale) in enumerate(zip(maps, scales, strict=True)):
        here = (level == number) & good & live
        rows = here.nonzero()[:, 0]
        crops.append(_node(options, x, corners.index_select(0, rows) * scale, images.index_select(0, rows)))
        place, passed = torch.where(here, here.long().cumsum(0) + passed, place), passed + rows.shape[0]
    return xp.cast(torch.cat(crops).index_select(0, place), dtype)
