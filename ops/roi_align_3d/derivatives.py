"""Derivatives and batching. Pooling is linear in the volume, and backward is its transpose."""

from collections.abc import Sequence

from ..boxes.batches import in_groups, on_own_images
from ..primitive import Call, Framework, Primitive, Tensor, folded, stacked
from . import formula, geometry, spec
from .spec import BackwardOptions, Options

FORWARD, BACKWARD = "roi_align_3d", "roi_align_3d_backward"


def _jvp(xp: Framework, call: Call[Options], _: Tensor, along: Tensor) -> Sequence[Tensor]:
    return [None] if along is None else xp.call(FORWARD, (call.inputs[0], along), call.options)


def _vjp(xp: Framework, call: Call[Options], needs: Sequence[bool], grad: Tensor) -> list[Tensor]:
    if not needs[1]:
        return [None, None]
    volume = call.arrays[1]
    channels_last = bool(volume.strides and volume.strides[1] == 1 and volume.shape[1] > 1)
    options = BackwardOptions(volume.shape, volume.dtype, channels_last, call.options)
    return [None, *xp.call(BACKWARD, (call.inputs[0], grad), options)]


def _backward_jvp(xp: Framework, call: Call[BackwardOptions], _: Tensor, along: Tensor) -> Sequence[Tensor]:
    return [None] if along is None else xp.call(BACKWARD, (call.inputs[0], along), call.options)


def _backward_vjp(xp: Framework, call: Call[BackwardOptions], needs: Sequence[bool], vector: Tensor) -> list[Tensor]:
    return [None, xp.call(FORWARD, (call.inputs[0], vector), call.options.forward)[0] if needs[1] else None]


def _batch(
    xp: Framework, size: int, options: Options, batched: Sequence[bool], boxes: Tensor, volume: Tensor
) -> list[Tensor]:
    """The batch folds into the boxes, and into the images if the volume has one."""
    (boxes,), group = stacked(xp, size, batched[:1], boxes), 0
    if batched[1]:
        boxes, group = on_own_images(xp, boxes, volume.shape[1], xp.dtype(volume)), options.group or volume.shape[1]
        volume = folded(volume)
    (pooled,) = xp.call(FORWARD, (folded(boxes), volume), options._replace(group=group))
    return [pooled.reshape((*boxes.shape[:2], *pooled.shape[1:]))]


def _backward_batch(xp: Framework, size: int, options: BackwardOptions, *rest: Tensor) -> list[Tensor]:
    (boxes, grad), (images, *others) = stacked(xp, size, *rest), options.sizes
    forward = options.forward._replace(group=options.forward.group or images)
    inputs = folded(on_own_images(xp, boxes, images, options.dtype)), folded(grad)
    (volume,) = xp.call(BACKWARD, inputs, options._replace(sizes=(size * images, *others), forward=forward))
    return [volume.reshape((size, *options.sizes))]


def _apart(xp: Framework, options: Options, boxes: Tensor, volume: Tensor) -> tuple[Options, list[Tensor] | None]:
    return options, in_groups(xp, options.group, volume.shape[0], boxes, volume)


def _backward_apart(
    xp: Framework, options: BackwardOptions, *inputs: Tensor
) -> tuple[BackwardOptions, list[Tensor] | None]:
    group, (images, *others) = options.forward.group, options.sizes
    return options._replace(sizes=(group, *others)), in_groups(xp, group, images, *inputs)


PRIMITIVES = (
    Primitive(
        FORWARD,
        __package__,
        ("boxes", "input"),
        Options,
        spec.outputs,
        formula.roi_align_3d,
        jvp=_jvp,
        vjp=_vjp,
        batch=_batch,
        apart=_apart,
        drops_last=lambda options: True,
        verify=geometry.verify,
        verified=("boxes",),
    ),
    Primitive(
        BACKWARD,
        __package__,
        ("boxes", "grad"),
        BackwardOptions,
        spec.backward_outputs,
        formula.roi_align_3d_backward,
        jvp=_backward_jvp,
        vjp=_backward_vjp,
        batch=_backward_batch,
        apart=_backward_apart,
        drops_last=lambda options: True,
    ),
)
