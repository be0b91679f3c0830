"""Swap other libraries' poolers for ours, and back. adapters.py has an entry for each kind."""

import re
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from torch.nn import Module, ModuleList

from .._base import Layer
from .._pooling.extractors import Extractor
from .._pooling.planes import RoIAlignRotated
from .adapters import ADAPTERS, Adapter, attributes

Model = TypeVar("Model", bound=Module)
_Found = dict[str, tuple[Adapter, Any]]
_POOLER = re.compile(r"R[Oo][Ii]_?(Align|Pool|Extractor)")  # in the name of its class, or of a base


def replace_poolers(model: Model, **options: Any) -> Model:
    """Swap the RoIAlign poolers inside a model for tricaffe's, in place.

    It knows the poolers of torchvision, detectron2, mmcv, mmdetection and mmrotate. Checkpoints load as before.
    Hooks are not carried over. One warning names each pooler that is left alone, such as a subclass, and says why.
    After an error the model is unchanged.

    Args:
        model: A module that holds the poolers, at any depth.
        **options: Keyword options for each new pooler, such as `memory_format`.

    Returns:
        `model` itself.

    Raises:
        TypeError: If `model` is not a module, or a pooler has no such option.
        ValueError: If the model has no pooler to swap. Calling it again on a swapped model, without options, is
            harmless.

    Examples:
        >>> import torchvision
        >>> model = torch.nn.ModuleDict({"pooler": torchvision.ops.RoIAlign(7, 1 / 16, 2)})
        >>> isinstance(tc.nn.replace_poolers(model).pooler, tc.nn.RoIAlign)
        True
    """
    found = _find(model, _replacer)
    swapped_before = any(isinstance(module, adapter.ours) for module in model.modules() for adapter in ADAPTERS)
    if not found and (options or not swapped_before):
        advice = ". For a model that calls roi_align as a function, use tc.nn.replace_functions()"
        others = _left_alone(model, found)
        raise _none_in(model, "torchvision, detectron2 or mmcv", advice + (others and f". {others}"))
    return replace_any(model, options) if found else model


def replace_any(model: Model, options: dict[str, Any]) -> Model:
    """`replace_poolers`, for a model that may have none."""
    if others := _left_alone(model, found := _find(model, _replacer)):
        warnings.warn(others, stacklevel=3)
    return _exchange(model, found, lambda _, adapter, theirs: _stand_in(adapter, theirs, options))


def restore_poolers(model: Model) -> Model:
    """Swap tricaffe's poolers inside a model back to the classes that they came from, in place.

    A pooler that you built yourself becomes torchvision's. If it is rotated, it becomes mmcv's when `mmcv.ops` is
    loaded, and otherwise stays. Subclasses are left alone. After an error the model is unchanged.

    Args:
        model: A module that holds the poolers, at any depth.

    Returns:
        `model` itself.

    Raises:
        TypeError: If `model` is not a module.
        ValueError: If the model has no pooler, or one has an option that the other class lacks.
        ImportError: If the library that a pooler came from has not been imported.

    Examples:
        >>> import torchvision
        >>> model = torch.nn.ModuleDict({"pooler": tc.nn.RoIAlign(7, 1 / 16, 2)})
        >>> isinstance(tc.nn.restore_poolers(model).pooler, torchvision.ops.RoIAlign)
        True
    """
    found = _find(model, _restorer)
    if isinstance(model, Extractor) or not (found or _find(model, _replacer)):
        raise _none_in(model, "tricaffe")
    return _exchange(model, found, _original)


def _replacer(module: Module) -> Adapter | None:
    return next((adapter for adapter in ADAPTERS if adapter.takes(module)), None)


def _left_alone(model: Module, found: _Found) -> str:
    """A message with a line for each other pooler. An extractor's line stands for its layers too."""
    lines, named = [], set()
    for path, module in model.named_modules():
        is_pooler = any(_POOLER.search(kind.__name__) for kind in type(module).__mro__)
        if is_pooler and not (path in found or module in named or isinstance(module, Layer)):
            named |= set(module.modules())
            swapped = any(x in set(module.modules()) for _, x in found.values())
            reason = _reason(module, path) + (", so only the layers inside it are swapped" if swapped else "")
            lines.append(f"{'.'.join(filter(None, ['model', path]))} ({type(module).__name__}): {reason}")
    return "\n  ".join(["replace_poolers leaves these alone:", *lines]) if lines else ""


def _reason(pooler: Module, path: str) -> str:
    for adapter in ADAPTERS:
        if isinstance(pooler, adapter.their_class() or ()):
            if type(pooler) is not adapter.their_class():
                return f"a subclass of {adapter.path} may compute something else"
            return adapter.objection(pooler) if path else "the model itself cannot be replaced in place"
    return "tricaffe has no counterpart of it"


def _restorer(module: Module) -> Adapter | None:
    origin = getattr(module, "_origin", None)
    adapter = next((x for x in ADAPTERS if type(module) is x.ours and origin in (None, x.path)), None)
    if adapter and not origin and adapter.ours is RoIAlignRotated and not adapter.their_class():
        return None
    return adapter


def _stand_in(adapter: Adapter, theirs: Module, options: dict[str, Any]) -> Module:
    """An extractor's layers take the options."""
    ours: Any = adapter.ours(**adapter.read(theirs) | ({} if adapter.layers else options))
    ours._origin, ours._extras = adapter.path, attributes(theirs, *adapter.extras)
    return ours


def _original(path: str, adapter: Adapter, ours: Any) -> Module:
    """An option that does not survive the way there and back is one that the original lacks."""
    if not (kind := adapter.their_class()):
        raise ImportError(f"model.{path} goes back to {adapter.path}: import {adapter.path.rpartition('.')[0]} first")
    theirs = adapter.build(kind, ours, **getattr(ours, "_extras", {}))
    kept, wanted = adapter.ours(**adapter.read(theirs))._keywords(), adapter.ours(**ours._keywords())._keywords()
    # Scales that we would infer, torchvision infers in its own way.
    wanted = {name: value for name, value in wanted.items() if name != "keep_scales" and value is not None}
    if lost := [f"{name}={value!r}" for name, value in wanted.items() if value != kept[name]]:
        raise ValueError(f"model.{path} must have only options that {adapter.path} has, got {', '.join(lost)}")
    return theirs


def _find(model: Module, adapter_for: Callable[[Module], Adapter | None]) -> _Found:
    """By path, so a shared pooler comes once for each place that holds it. An extractor comes before its layers."""
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    modules = model.named_modules(remove_duplicate=False)
    return {path: (adapter, module) for path, module in modules if path and (adapter := adapter_for(module))}


def _exchange(model: Model, found: _Found, convert: Callable[[str, Adapter, Any], Module]) -> Model:
    # All are built first, so that a bad option changes nothing and a shared pooler stays shared.
    new = {old: convert(path, adapter, old).train(old.training) for path, (adapter, old) in found.items()}
    for path, (adapter, old) in found.items():
        if adapter.layers:  # a list of its own, so that the old extractor keeps its layers
            setattr(new[old], adapter.layers, ModuleList().train(old.training).extend(getattr(old, adapter.layers)))
        model.set_submodule(path, new[old])
    return model


def _none_in(model: Module, library: str, more: str = "") -> ValueError:
    return ValueError(
        f"model must contain a {library} RoIAlign pooler as a submodule, got a {type(model).__name__} with none{more}"
    )
