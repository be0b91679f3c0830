"""What each of PyTorch's operators does with a sharded tensor. One that has no handler here raises.

A plain operand counts as the same on every rank. It must broadcast along the first axis, or have all the rows.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._dtensor import is_dtensor
from .._private import NAMES, parameters_of
from . import reductions, scalings
from .wrapper import ShardedError, Wrapper, tensors_in

Arguments = dict[str, Any]
Handler = Callable[[Any, Arguments], Any]
ALSO_ENTRYWISE = (
    NAMES.cast,
    "copy",
    "fill",
    "masked_fill",
    "zero",
    "floor_divide",
    "empty_like",
    "zeros_like",
    "ones_like",
    "full_like",
)
DRAWS = ("normal_", "uniform_", "bernoulli", "bernoulli_", "exponential_", "log_normal_", "cauchy_", "random_")
HINTS = {
    "split": ". If fully_shard did this, give it the weight in ignored_params",
    "c10d": ". The weight needs no broadcast, and its gradient no all-reduce",
}


def _name(op: Any) -> str:
    return op.overloadpacket.__name__


def _single(op: Any) -> str:
    """The name without the marks of a foreach or in-place form."""
    return _name(op).removeprefix(NAMES.foreach).removesuffix("_")


@functools.cache
def _parameters(op: Any) -> dict[str, bool]:
    return parameters_of(op)


def _written(op: Any, given: Arguments) -> list[Tensor]:
    return [*tensors_in([value for name, value in given.items() if _parameters(op)[name]])]


def _converted(value: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, list | tuple):
        return [_converted(x, convert) for x in value]
    return convert(value) if isinstance(value, Tensor) else value


def _call(op: Any, given: Arguments, convert: Callable[[Tensor], Tensor]) -> Any:
    converted = {name: _converted(value, convert) for name, value in given.items()}
    if _name(op) == NAMES.unscale and given["self"][0].dtype == torch.bfloat16:
        return scalings.unscale(*converted.values())
    return op(**converted)


def _entrywise(op: Any, given: Arguments) -> Any:
    """A foreach or fused operator comes with lists of one."""
    name, operands, targets = _name(op), [*tensors_in([*given.values()])], _written(op, given)
    model, ndim = next(x for x in operands if isinstance(x, Wrapper)), max(x.ndim for x in operands)
    is_step = name in NAMES.fused or name == NAMES.unscale  # these also write to counters and flags
    if not all(isinstance(x, Wrapper) or (is_step and x.numel() == 1) for x in targets):
        raise ShardedError(f"{name} cannot write a sharded tensor's entries into a plain one")
    rows, written = len(model), [x for x in targets if isinstance(x, Wrapper)]

    def own(x: Tensor) -> Tensor:
        if isinstance(x, Wrapper):
            if x.ndim == ndim and len(x) == rows and x.sharding.matches(model.sharding):
                return x.local
        elif not is_dtensor(x):
            if x.ndim < ndim or len(x) == 1:
                return x
            if len(x) == rows:
                return model.own_part(x)
        raise ShardedError(f"{name} cannot pair a sharded tensor of shape {[*model.shape]} with one of {[*x.shape]}")

    if "out" in given and any(x.shape != torch.broadcast_shapes(*(y.shape for y in operands[:-1])) for x in written):
        raise ShardedError(f"{name} cannot resize a sharded tensor")
    norms = [x.memory.norm_of(x.local) for x in written]
    if written and written[0].local.is_sparse:
        result = _into_sparse(op, given, written[0], own)
    else:
        result = _call(op, given, own)
    for x, norm in zip(written, norms, strict=True):
        _follow_norm(op, given, x, norm)
    if written or result is None:
        return written[0] if isinstance(result, Tensor) else None
    return model.like(result) if isinstance(result, Tensor) else [*map(model.like, result)]


def _meta(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="meta")


def _others(given: Arguments) -> list[Any]:
    return [value for name, value in given.items() if name != "self"]


def _into_sparse(op: Any, given: Arguments, x: Wrapper, own: Callable[[Tensor], Tensor]) -> Any:
    if _name(op) == NAMES.unscale or scalings.keeps_zeros(_single(op), _others(given)):
        return _call(op, given, lambda y: y.local.values() if y is x else own(y))
    if _name(op) == "add_" and isinstance(other := given["other"], Wrapper):
        if scalings.cannot_add(x.local, other.local):
            return x.local.copy_(x.local.float().add(other.local.float(), alpha=given.get("alpha", 1)).coalesce())
        if not other.local.is_sparse:
            x.local = x.local.to_dense()  # as autograd does when a dense gradient joins a sparse one
    result = _call(op, given, own)
    if x.local.is_sparse and not x.local.is_coalesced():
        x.local.copy_(scalings.coalesced(x.local))
    return result


def _follow_norm(op: Any, given: Arguments, x: Wrapper, before: Tensor | None) -> None:
    """Unscaling and clipping leave the norm known. Any other write drops it."""
    name, single = _name(op), _single(op)
    x.memory.drop()
    if name == NAMES.unscale:
        reductions.remember_norm(x, given["found_inf"])
    elif name in NAMES.fused and x is given["grads"][0] and given.get("grad_scale") is None:
        if before is not None:
            x.memory.keep(x.local, before)
    elif x.memory.wanted and (name in NAMES.fused or single in scalings.CLAMPS):
        reductions.remember_norm(x)
    elif before is not None and (factor := scalings.factor_of(single, _others(given))) is not None:
        x.memory.keep(x.local, abs(before * factor if single == "mul" else before / factor).reshape(()))


def _each(op: Any, given: Arguments) -> Any:
    """A foreach or fused operator takes its lists apart."""
    count, results = len(given["self"]), []
    if isinstance(given.get("scalars"), Tensor):
        raise ShardedError(f"{_name(op)} must have a list of scalars")
    for index in range(count):
        own = {name: [x[index]] if isinstance(x, list) and len(x) == count else x for name, x in given.items()}
        if not any(isinstance(x, Wrapper) for x in tensors_in([*own.values()])):
            results.append(op(**own))
        elif _single(op) in (*reductions.NORMS, "max"):
            results.append([reductions.reduced(_single(op), own | {"self": own["self"][0]})])
        else:
            results.append(_entrywise(op, own))
    return None if results[0] is None else [x for (x,) in results]


def _generator(x: Wrapper, source: torch.Generator | None) -> torch.Generator | None:
    """Ranks are often seeded alike, so each adds its rank to one draw, which moves all their generators alike."""
    seed = int(torch.randint(2**62, (), generator=source, device=source.device if source else "cpu"))
    return None if x.is_meta else torch.Generator(x.device).manual_seed(seed + x.sharding.group.rank())


def _drawn(op: Any, given: Arguments) -> Tensor:
    x = given["self"]
    if not isinstance(x, Wrapper):
        raise ShardedError(f"{_name(op)} cannot write a sharded tensor's entries into a plain one")
    return _entrywise(op, given | {"generator": _generator(x, given.get("generator"))})


def _drawn_like(op: Any, given: Arguments) -> Tensor:
    options = {name: value for name, value in given.items() if name not in ("self", "generator")}
    x = torch.empty_like(given["self"], **options)
    return (x.normal_ if _name(op) == "randn_like" else x.uniform_)(generator=given.get("generator"))


def _reshaped(op: Any, given: Arguments) -> Tensor:
    """Each class must keep whole rows."""
    x = given["self"]
    shape = op(**given | {"self": _meta(x)}).shape
    if shape == x.shape and "dtype" not in given:
        return x.viewing(x.local, len(x))
    classes, expands = x.sharding.split.classes, _name(op) == "expand"
    fits = (len(shape), shape[:1]) == (x.ndim, x.shape[:1]) if expands else shape and not shape[0] % classes
    if not fits or "dtype" in given or x.local.is_sparse or _name(op) == "slice":
        raise ShardedError(f"{_name(op)} cannot give a sharded tensor of shape {[*x.shape]} the shape {[*shape]}")
    own = len(x.local) * shape[0] // len(x), *shape[1:]
    return x.viewing(x.local.expand(own) if expands else x.local.reshape(own), shape[0])


def _new(op: Any, given: Arguments) -> Tensor:
    """Of its own shape it is sharded, and of any other plain."""
    x = given["self"]
    if [*x.shape] != given["size"]:
        return op(**given | {"self": x.local})
    if "stride" in given:
        return torch.empty_like(x, dtype=given.get("dtype"), device=given.get("device"))
    return x.like(op(**given | {"self": x.local, "size": x.local.shape}))


def _filled_where(op: Any, given: Arguments) -> Tensor:
    """`x[mask] = number`."""
    x, (mask, *others), value = given["self"], given["indices"], given["values"]
    if others or value.ndim or given.get("accumulate") or mask.dtype != torch.bool or mask.shape != x.shape:
        raise ShardedError("indexing is not supported")
    return x.masked_fill_(mask, value)


def _renormed(op: Any, given: Arguments) -> Tensor:
    if given["dim"] % given["self"].ndim:
        raise ShardedError("renorm across the classes is not supported")
    return _entrywise(op, given)


HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(
        ("detach", "alias"), lambda op, given: given["self"].viewing(given["self"].local, len(given["self"]))
    ),
    **dict.fromkeys(("view", NAMES.reshape, "unsqueeze", "squeeze", "expand", "slice"), _reshaped),
    **dict.fromkeys(("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"), _new),
    **dict.fromkeys((*reductions.NORMS, *reductions.OTHERS), lambda op, given: reductions.reduced(_name(op), given)),
    **dict.fromkeys((*NAMES.fused, NAMES.unscale), _each),
    **dict.fromkeys(DRAWS, _drawn),
    **dict.fromkeys(("rand_like", "randn_like"), _drawn_like),
    **dict.fromkeys(("renorm", "renorm_"), _renormed),
    "index_put_": _filled_where,
    "is_same_size": lambda op, given: given["self"].shape == given["other"].shape,
    "equal": lambda op, given: given["self"].shape == given["other"].shape and bool(torch.eq(*given.values()).all()),
}


@functools.cache
def _handler(op: Any) -> Handler | None:
    name, overload = op.__name__.split(".")
    if op.namespace != "aten" or (name in ("max", "min") and overload != "default"):
        return None
    if name in HANDLERS or torch.Tag.nondeterministic_seeded in op.tags:
        return HANDLERS.get(name)
    single, is_foreach = getattr(torch.ops.aten, _single(op), None), name.startswith(NAMES.foreach)
    forms = [getattr(single, x) for x in single.overloads() if is_foreach or x == overload] if single else []
    known = ALSO_ENTRYWISE + ("norm", "max") * is_foreach
    if _single(op) in known or any(torch.Tag.pointwise in form.tags for form in (op, *forms)):
        return _each if is_foreach else _entrywise
    return None


def apply(op: Any, args: Sequence[Any], kwargs: Arguments) -> Any:
    given = dict(zip(_parameters(op), args, strict=False)) | kwargs
    try:
        if handler := _handler(op):
            return handler(op, given)
        # Under inference_mode, operators come before PyTorch has taken them apart.
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        hint = HINTS.get(op.namespace) or HINTS.get(_name(op), "")
        raise ShardedError(f"{op.namespace}.{_name(op)} is not supported{hint}")
    except ShardedError:
        reshapes = torch.Tag.inplace_view in op.tags  # which would change the rows, and not their wrapper
        if reshapes or not all(x.sharding.alone for x in tensors_in([*given.values()]) if isinstance(x, Wrapper)):
            raise
    result = _call(op, given, lambda x: x.local if isinstance(x, Wrapper) else x)
    return written[0] if isinstance(result, Tensor) and (written := _written(op, given)) else result
