"""Derivatives and batching.

With its winners fixed, pooling is linear in the maps, and backward is its transpose. A derivative by a box coordinate
is the same pooling with differentiated weights. So these two primitives hold the derivatives of every order.
"""

from collections.abc import Sequence

from ..boxes.batches import in_groups, on_own_images
from ..primitive import Call, Framework, Primitive, Tensor, folded, stacked, total
from . import formula, spec
from .verify import verify

BOXES, LEVELS, WINNERS, DATA = range(4)


def _moved(options: spec.Options) -> list[spec.Options]:
    """The options for one more derivative by each of x1, y1, x2 and y2."""
    return [
        options._replace(derivative=tuple(n + (i == j) for i, n in enumerate(options.derivative))) for j in range(4)
    ]


def _where(call: Call[spec.Options]) -> tuple[Tensor, Tensor, Tensor]:
    """The boxes, levels and winners."""
    boxes, levels, winners = call.inputs[:DATA]
    return boxes, levels, call.outputs.get("winners", winners)


def _filled(xp: Framework, maps: Sequence[Tensor], shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    some = next(x for x in maps if x is not None)
    return [xp.zeros(shape, xp.dtype(some), some) if x is None else x for x, shape in zip(maps, shapes, strict=True)]


def _pool(xp: Framework, where: Sequence[Tensor], maps: Sequence[Tensor], options: spec.Options) -> Tensor:
    return xp.call("roi_align", (*where, *maps), options)[0]


def _box_gradient(
    xp: Framework, where: Sequence[Tensor], maps: Sequence[Tensor], grad: Tensor, options: spec.Options
) -> Tensor:
    columns = [(_pool(xp, where, maps, moved) * grad).sum((1, 2, 3)) for moved in _moved(options)]
    return xp.np.stack([xp.np.zeros_like(columns[0]), *columns], 1)


def _jvp(
    xp: Framework, call: Call[spec.Options], along_boxes: Tensor, _: Tensor, __: Tensor, *along_maps: Tensor
) -> list[Tensor]:
    where, terms = _where(call), []
    if any(tangent is not None for tangent in along_maps):
        terms.append(_pool(xp, where, _filled(xp, along_maps, [x.shape for x in call.arrays[DATA:]]), call.options))
    if along_boxes is not None and call.options.box_grad:
        for column, moved in enumerate(_moved(call.options), 1):
            terms.append(_pool(xp, where, call.inputs[DATA:], moved) * along_boxes[:, column][:, None, None, None])
    return [total(*terms)]


def _vjp(xp: Framework, call: Call[spec.Options], needs: Sequence[bool], grad: Tensor, *_: Tensor) -> list[Tensor]:
    where, options, maps = _where(call), call.options, call.arrays[DATA:]
    grads = [None] * len(needs)
    if any(needs[DATA:]):
        sizes: tuple[int, ...] = ()
        channels_last: tuple[bool, ...] = ()
        for x in maps:
            sizes += x.shape
            channels_last += (bool(x.strides and x.strides[1] == 1 and x.shape[1] > 1),)
        backward = spec.BackwardOptions(sizes, maps[0].dtype, channels_last, options)
        grads[DATA:] = xp.call("roi_align_backward", (*where, grad), backward)
    if needs[BOXES] and options.box_grad:
        grads[BOXES] = _box_gradient(xp, where, call.inputs[DATA:], grad, options)
    return grads


def _backward_jvp(
    xp: Framework, call: Call[spec.BackwardOptions], along_boxes: Tensor, _: Tensor, __: Tensor, along_grad: Tensor
) -> list[Tensor]:
    where, options, terms = call.inputs[:DATA], call.options, []
    if along_grad is not None:
        terms.append(xp.call("roi_align_backward", (*where, along_grad), options))
    if along_boxes is not None and options.forward.box_grad:
        for column, moved in enumerate(_moved(options.forward), 1):
            weighted = call.inputs[DATA] * along_boxes[:, column][:, None, None, None]
            terms.append(xp.call("roi_align_backward", (*where, weighted), options._replace(forward=moved)))
    return [total(*per_map) for per_map in zip(*terms, strict=True)]


def _backward_vjp(
    xp: Framework, call: Call[spec.BackwardOptions], needs: Sequence[bool], *vectors: Tensor
) -> list[Tensor]:
    where, options, sizes = call.inputs[:DATA], call.options.forward, call.options.sizes
    maps = _filled(xp, vectors, [sizes[i : i + 4] for i in range(0, len(sizes), 4)])
    return [
        _box_gradient(xp, where, maps, call.inputs[DATA], options) if needs[BOXES] and options.box_grad else None,
        None,
        None,
        _pool(xp, where, maps, options) if needs[DATA] else None,
    ]


def _batch(xp: Framework, size: int, options: spec.Options, batched: Sequence[bool], *inputs: Tensor) -> list[Tensor]:
    """The batch folds into the boxes, and into the images if the maps have one."""
    boxes, levels, winners = stacked(xp, size, batched[:DATA], *inputs[:DATA])
    maps = list(inputs[DATA:])
    if any(batched[DATA:]):
        maps = stacked(xp, size, batched[DATA:], *maps)
        boxes = on_own_images(xp, boxes, maps[0].shape[1], xp.dtype(maps[0]))
        options = options._replace(group=options.group or maps[0].shape[1])
        maps = [folded(x) for x in maps]
    else:
        options = options._replace(group=0)
    outputs = xp.call("roi_align", (folded(boxes), folded(levels), folded(winners), *maps), options)
    return [x.reshape((*boxes.shape[:2], *x.shape[1:])) for x in outputs]


def _backward_batch(xp: Framework, size: int, options: spec.BackwardOptions, *rest: Tensor) -> list[Tensor]:
    boxes, *others = stacked(xp, size, *rest)
    images = options.sizes[0]
    sizes = tuple(n * size if axis % 4 == 0 else n for axis, n in enumerate(options.sizes))
    inputs = [folded(x) for x in (on_own_images(xp, boxes, images, options.dtype), *others)]
    forward = options.forward._replace(group=options.forward.group or images)
    grads = xp.call("roi_align_backward", inputs, options._replace(sizes=sizes, forward=forward))
    return [x.reshape((size, images, *x.shape[1:])) for x in grads]


def _apart(xp: Framework, options: spec.Options, *inputs: Tensor) -> tuple[spec.Options, list[Tensor] | None]:
    return options, in_groups(xp, options.group, inputs[DATA].shape[0], *inputs)


def _backward_apart(
    xp: Framework, options: spec.BackwardOptions, *inputs: Tensor
) -> tuple[spec.BackwardOptions, list[Tensor] | None]:
    group = options.forward.group
    sizes = tuple(group if axis % 4 == 0 else n for axis, n in enumerate(options.sizes))
    return options._replace(sizes=sizes), in_groups(xp, group, options.sizes[0], *inputs)


PRIMITIVES = (
    Primitive(
        "roi_align",
        __package__,
        ("boxes", "levels?", "winners?", "features[]"),
        spec.Options,
        spec.outputs,
        formula.roi_align,
        jvp=_jvp,
        vjp=_vjp,
        batch=_batch,
        apart=_apart,
        returns=("pooled", "winners"),
        kept_outputs=("winners",),
        drops_last=lambda options: not options.box_grad,
        added=(("group", 0),),
        verify=verify,
        verified=("boxes", "levels"),
    ),
    Primitive(
        "roi_align_backward",
        __package__,
        ("boxes", "levels?", "winners?", "grad"),
        spec.BackwardOptions,
        spec.backward_outputs,
        formula.roi_align_backward,
        jvp=_backward_jvp,
        vjp=_backward_vjp,
        batch=_backward_batch,
        apart=_backward_apart,
        returns=("maps[]",),
        drops_last=lambda options: not options.forward.box_grad,
        added=(("group", 0),),
    ),
)
