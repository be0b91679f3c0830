"""DTensor inputs: redistribute them, compute on each rank's local tensors, and wrap the results.

A call's *data* decides what it means. If the data is a DTensor, the call is one computation over its mesh: plain
tensors count as replicated, and the results are DTensors. If the data is plain, as beside a weight under FSDP, each
rank makes a call of its own: the results are plain, and a DTensor's gradient is the mean of the ranks'.

torch.distributed.tensor is slow to import and missing from some builds, so it is imported only once a DTensor has come.
"""

import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tricaffe.ops.checks import value_checks_on
from tricaffe.ops.primitive import AnyOptions, Framework, outline
from tricaffe.ops.registry import PRIMITIVES

Inputs = Sequence[Any]  # tensors, DTensors and None
HAS_SECOND_DERIVATIVES = torch.__version__ >= "2.14"  # in 2.11, `to_local` silently drops them


class Splitting(NamedTuple):
    """By default the data is the first input, and every input is gathered."""

    # (options, the data's rank, axis) -> whether the data may stay split along that axis. All results must have the
    # axis, in the same place, and so must the other inputs that are not 0-d.
    splits: Callable[[AnyOptions, int, int], bool] = lambda options, rank, axis: False
    data: int = 0


SPLITTINGS = {
    "power": Splitting(lambda options, rank, axis: True),
    "bucket_one_hot": Splitting(lambda options, rank, axis: True),
    "tile": Splitting(lambda options, rank, axis: axis != options.axis % rank),
    "angular_margin": Splitting(lambda options, rank, axis: axis == 0),
    "roi_align": Splitting(data=3),  # the first map
    "roi_align_3d": Splitting(data=1),
}


def is_dtensor(x: object) -> bool:
    return isinstance(x, Tensor) and hasattr(x, "device_mesh")


def among(inputs: Inputs) -> bool:
    for x in inputs:  # noqa: SIM110  (every call pays for this, and a generator takes four times as long)
        if x is not None and hasattr(x, "device_mesh") and isinstance(x, Tensor):
            return True
    return False


def call(xp: Framework, name: str, inputs: Inputs, options: AnyOptions) -> Sequence[Tensor]:
    primitive, splitting = PRIMITIVES[name], SPLITTINGS.get(name, Splitting())
    # The whole shapes are checked, so that every rank raises, and before any of them communicates.
    arrays = [None if x is None else outline(xp, x) for x in inputs]
    shapes = [x.shape for x in primitive.outputs(options, *arrays)]
    names = [primitive.input_name(i) for i in range(len(inputs))]
    rank = inputs[splitting.data].ndim
    axes = [axis for axis in range(rank) if splitting.splits(options, rank, axis)]
    return locally(lambda *parts: xp.call(name, parts, options), names, inputs, splitting.data, axes, shapes)


def reshapable(x: Any) -> Tensor:
    """The functions drop axes of size 1, which a DTensor refuses if it is split along one."""
    from torch.distributed.tensor import Replicate

    placements = tuple([Replicate() if p.is_shard() and x.shape[p.dim] == 1 else p for p in x.placements])
    return x if placements == x.placements else x.redistribute(placements=placements)


def joined(join: Callable[[Inputs], Tensor], boxes: Inputs) -> Tensor:
    """`join` of a list of boxes. DTensor's own padding is not right for every placement."""
    first = [is_dtensor(x) for x in boxes].index(True)
    return locally(lambda *parts: [join(parts)], ["each item of boxes"] * len(boxes), boxes, first)[0]


def locally(
    function: Callable[..., Sequence[Tensor]],
    names: Sequence[str],
    inputs: Inputs,
    data: int = 0,
    axes: Sequence[int] = (),
    shapes: Sequence[Sequence[int]] = (),
) -> Sequence[Tensor]:
    """`function` of the inputs' local tensors. To keep the data split along `axes`, give the results' `shapes`."""
    if not among(inputs):
        return function(*inputs)
    if not HAS_SECOND_DERIVATIVES and not torch.compiler.is_compiling():
        function = functools.partial(_once_differentiable, function)
    if not is_dtensor(inputs[data]):
        return function(*[_for_own_call(x) if is_dtensor(x) else x for x in inputs])
    from torch.distributed.tensor import DTensor, Replicate, Shard

    mesh = inputs[data].device_mesh
    for name, x in zip(names, inputs, strict=True):
        if is_dtensor(x) and x.device_mesh != mesh:
            raise ValueError(f"{names[data]} and {name} must be on one device mesh, got {mesh} and {x.device_mesh}")
    split = [p if type(p) is Shard and p.dim in axes else Replicate() for p in inputs[data].placements]
    if any(p.is_shard() for p in split):
        results = function(*[_part(x, mesh, split) for x in inputs])
        return [
            DTensor.from_local(x.contiguous(), mesh, split, shape=torch.Size(shape), stride=_strides(shape))
            for x, shape in zip(results, shapes, strict=True)
        ]
    if not torch.compiler.is_compiling() and value_checks_on(default=mesh.device_type == "cpu"):
        for name, x in zip(names, inputs, strict=True):
            if isinstance(x, Tensor) and not is_dtensor(x) and x.ndim:
                _verify_replicated(name, x, mesh)
    results = function(*[x.full_tensor() if is_dtensor(x) else x for x in inputs])
    return [DTensor.from_local(x, mesh, split) for x in results]


def _once_differentiable(function: Callable[..., Sequence[Tensor]], *inputs: Any) -> Sequence[Tensor]:
    def refuse(_: Tensor) -> None:
        if torch.is_grad_enabled():
            raise NotImplementedError(f"create_graph=True with a DTensor needs PyTorch 2.14, got {torch.__version__}")

    results = function(*inputs)
    for x in results:
        if x.requires_grad:
            x.register_hook(refuse)
    return results


def _for_own_call(x: Any) -> Tensor:
    """The mean is FSDP's and DDP's convention, and it is also right if all ranks make the same call."""
    from torch.distributed.tensor import Partial

    return _gathered(x, [Partial("avg")] * x.device_mesh.ndim)


def _gathered(x: Any, grad_placements: Sequence[Any]) -> Tensor:
    """As `full_tensor`, which PyTorch 2.11 cannot compile with this argument."""
    from torch.distributed.tensor import Replicate

    whole = [Replicate()] * x.device_mesh.ndim
    if any(p.is_partial() for p in x.placements):  # backward cannot turn one kind of Partial into another
        x = x.redistribute(placements=whole)
    return x.redistribute(placements=whole).to_local(grad_placements=grad_placements)


def _part(x: Any, mesh: Any, split: Sequence[Any]) -> Any:
    """What this rank's part of the data needs of `x`. Every part adds to the gradient of a 0-d `x`."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    if not is_dtensor(x):
        if x is None or not (x.device.type == mesh.device_type if x.ndim else x.requires_grad):
            return x  # a constant, or on a device that the op will refuse
        x = DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)
    if x.ndim:
        return x.redistribute(mesh, split).to_local()
    return _gathered(x, [Partial() if p.is_shard() else p for p in split])


def _strides(shape: Sequence[int]) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


def _verify_replicated(name: str, x: Tensor, mesh: Any) -> None:
    """Compares a checksum, since the ranks' shapes may differ too."""
    copy = torch.empty(x.shape, dtype=x.dtype, device="cpu").copy_(x.detach())
    checksum = zlib.crc32(copy.flatten().view(torch.uint8).numpy().data)
    bounds = torch.tensor([checksum, -checksum], device=mesh.device_type)
    for group in mesh.get_all_groups():
        torch.distributed.all_reduce(bounds, torch.distributed.ReduceOp.MAX, group)
    if bounds.sum() != 0:
        raise ValueError(
            f"{name} must be the same on every rank, as a plain tensor beside a DTensor, got different values; "
            "make it a DTensor too, or call to_local() on the DTensor"
        )
