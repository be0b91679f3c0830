"""Swap other libraries' poolers for ours, and back. `_ADAPTERS` has an entry for each kind."""

import itertools
import math
import pkgutil
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch.nn import Module

from ._base import Layer
from ._layers import RoIAlign
from ._poolers import MultiScaleRoIAlign

Model = TypeVar("Model", bound=Module)


class _Adapter(NamedTuple):
    path: str  # of their class, as "module:name"
    ours: type[Layer]
    read: Callable[[Any], dict[str, Any]]  # our options, from their pooler
    build: Callable[[Any, Any], Module]  # their pooler, from their class and our pooler, with the options that it has

    def is_theirs(self, module: Module) -> bool:
        """Imports nothing: a model cannot hold a pooler of a library that is not loaded."""
        library, name = self.path.split(":")
        return type(module) is getattr(sys.modules.get(library), name, None)


def _attributes(pooler: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(pooler, name) for name in names}


_SINGLE = ("output_size", "spatial_scale", "sampling_ratio", "aligned")
_MULTISCALE = ("featmap_names", "output_size", "sampling_ratio", "canonical_scale", "canonical_level")


def _torchvision_multiscale(kind: Any, ours: MultiScaleRoIAlign) -> Module:
    """It takes no scales, but keeps those that it infers, which are powers of two, beside a mapper of their levels."""
    from torchvision.ops.poolers import LevelMapper

    theirs = kind(**_attributes(ours, *_MULTISCALE))
    if ours.scales and all(math.log2(scale).is_integer() for scale in ours.scales):
        finest, coarsest = (-int(math.log2(ours.scales[i])) for i in (0, -1))
        theirs.scales = list(ours.scales)
        theirs.map_levels = LevelMapper(finest, coarsest, ours.canonical_scale, ours.canonical_level)
    return theirs


_ADAPTERS = (
    _Adapter(
        "torchvision.ops:RoIAlign",
        RoIAlign,
        read=lambda theirs: _attributes(theirs, *_SINGLE),
        build=lambda kind, ours: kind(**_attributes(ours, *_SINGLE)),
    ),
    _Adapter(
        "torchvision.ops:MultiScaleRoIAlign",
        MultiScaleRoIAlign,
        read=lambda theirs: _attributes(theirs, *_MULTISCALE, "scales"),
        build=_torchvision_multiscale,
    ),
)
_Found = dict[str, tuple[_Adapter, Any]]


def replace_poolers(model: Model, **options: Any) -> Model:
    """Swap every torchvision `RoIAlign` and `MultiScaleRoIAlign` inside `model` for ours, in place, and return it.

    `options`, such as `memory_format`, go to each new pooler. Subclasses are left alone: they may compute otherwise.
    """
    found = _find(model, _Adapter.is_theirs)
    swapped_before = any(isinstance(module, adapter.ours) for module in model.modules() for adapter in _ADAPTERS)
    if not found and (options or not swapped_before):
        raise _none_in(model, "torchvision")
    return _exchange(model, found, lambda _, adapter, theirs: adapter.ours(**adapter.read(theirs) | options))


def restore_poolers(model: Model) -> Model:
    """Swap every `RoIAlign` and `MultiScaleRoIAlign` of ours inside `model` for torchvision's, in place, and return it.

    If one has an option that torchvision's lacks, this raises and changes nothing. Subclasses are left alone.
    """
    found = _find(model, lambda adapter, module: type(module) is adapter.ours)
    if not found and not _find(model, _Adapter.is_theirs):
        raise _none_in(model, "tricaffe")
    return _exchange(model, found, _original)


def _original(path: str, adapter: _Adapter, ours: Layer) -> Module:
    """An option that does not survive the way there and back is one that the original lacks."""
    theirs = adapter.build(pkgutil.resolve_name(adapter.path), ours)
    kept, wanted = adapter.ours(**adapter.read(theirs))._keywords(), adapter.ours(**ours._keywords())._keywords()
    if lost := [f"{name}={value!r}" for name, value in wanted.items() if value != kept[name]]:
        original = adapter.path.replace(":", ".")
        raise ValueError(f"model.{path} must have only options that {original} has, got {', '.join(lost)}")
    return theirs


def _find(model: Module, matches: Callable[[_Adapter, Module], bool]) -> _Found:
    """By path, so a shared pooler comes once for each place that holds it."""
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    pairs = itertools.product(model.named_modules(remove_duplicate=False), _ADAPTERS)
    return {path: (adapter, module) for (path, module), adapter in pairs if path and matches(adapter, module)}


def _exchange(model: Model, found: _Found, convert: Callable[[str, _Adapter, Any], Module]) -> Model:
    # All are built first, so that a bad option changes nothing and a shared pooler stays shared.
    new = {old: convert(path, adapter, old).train(old.training) for path, (adapter, old) in found.items()}
    for path, (_, old) in found.items():
        model.set_submodule(path, new[old])
    return model


def _none_in(model: Module, library: str) -> ValueError:
    return ValueError(
        f"model must contain a {library} RoIAlign or MultiScaleRoIAlign as a submodule, "
        f"got a {type(model).__name__} with none"
    )
