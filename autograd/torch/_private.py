"""Every private PyTorch name that tricaffe uses. One that a release has dropped is None here, and its users go on."""

import datetime
import pkgutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

import torch

Subclass = TypeVar("Subclass", bound=torch.Tensor)


def _find(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None


class ForwardMode(NamedTuple):
    """What it takes to build an Autograd kernel as PyTorch builds its own."""

    Function: Any = _find("torch.autograd.function:_SingleLevelFunction")
    allow_function: Any = _find("torch._functorch.utils:enable_single_level_autograd_function")
    is_enabled: Any = _find("torch._C:_is_fwd_grad_enabled")
    set_enabled: Any = _find("torch.autograd.forward_ad:_set_fwd_grad_enabled")
    below_autograd: Any = _find("torch._C:_AutoDispatchBelowAutograd")
    keys_below_autograd: Any = _find("torch._C:_after_autograd_keyset")


def _plain_key_sets() -> dict[int, Any]:
    """By its number, each key set in which only a device's own key follows Autograd's; and that key."""
    try:
        key, keys = torch.DispatchKey, torch.DispatchKeySet
        cpu, cuda = keys(key.CPU).add(key.AutogradCPU), keys(key.CUDA).add(key.AutogradCUDA)
        return {cpu.raw_repr(): key.CPU, cuda.raw_repr(): key.CUDA, (cpu | cuda).raw_repr(): key.CUDA}
    except AttributeError:
        return {}


_has_kernel = _find("torch._C:_dispatch_has_kernel_for_dispatch_key")
_PLAIN_KEY_SETS = _plain_key_sets() if _has_kernel else {}


def leads_to_default_kernel(name: str, keys: Any) -> bool:
    """Whether an Autograd kernel's redispatch could only end in the op's kernel for all devices. False if unknown."""
    device = _PLAIN_KEY_SETS.get(keys.raw_repr()) if _PLAIN_KEY_SETS else None
    return device is not None and not _has_kernel(name, device)


class TunerNames(NamedTuple):
    """The tuner refuses to start without these."""

    Mode: Any = _find("torch.utils._python_dispatch:TorchDispatchMode")
    sleep: Any = _find("torch.cuda:_sleep")  # keeps the GPU busy for some cycles


def dispatched_to(function: Callable[..., Any]) -> AbstractContextManager[object]:
    """Within this block, `function(op, *arguments)` takes the place of every operator, below autograd."""

    def dispatch(_: object, op: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return function(op, *args, **kwargs or {})

    return type("Mode", (TunerNames().Mode,), {"__torch_dispatch__": dispatch})()


def timeout_of(group: Any) -> datetime.timedelta:
    try:
        return group._get_backend(group._device_types[0]).options._timeout
    except AttributeError:
        return torch.distributed.constants.default_pg_timeout


class Movable(torch.nn.Module):
    """A module that hears when `to`, `load_state_dict` or the like is called on it or on a model around it."""

    def _moving(self, convert: Any) -> None:
        """`convert` is what each parameter goes through."""

    def _moved(self, buffers: dict[str, torch.Tensor]) -> None:
        """`buffers` are the module's own, as they were before."""

    def _apply(self, fn: Any, *args: Any, **kwargs: Any) -> Any:
        self._moving(fn)
        buffers = dict(self.named_buffers(recurse=False))
        result = super()._apply(fn, *args, **kwargs)
        self._moved(buffers)
        return result

    def _loaded(self) -> None:
        """It has loaded a state dict."""

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._loaded()


def hooks_of_calls(module: torch.nn.Module) -> list[Any]:
    names = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
    return [hook for name in names for hook in getattr(module, name, {}).values()]


def as_kind(kind: type[Subclass], x: torch.Tensor) -> Subclass:
    """`as_subclass`, which takes no sparse tensor."""
    return torch.Tensor._make_subclass(kind, x) if x.is_sparse else x.as_subclass(kind)


def flagged_coalesced(x: torch.Tensor, indices: torch.Tensor | None) -> torch.Tensor:
    """`x`, marked as coalesced if its indices are these very ones, which are known to rise. That saves a wait."""
    try:
        own = x._indices()
        known = indices is not None and (own.data_ptr(), own.shape) == (indices.data_ptr(), indices.shape)
        return x._coalesced_(True) if known else x
    except AttributeError:
        return x


def version_of(x: torch.Tensor) -> object:
    """It changes whenever `x` is written to. Without PyTorch's counter, it changes at every call."""
    return None if x.is_inference() else getattr(x, "_version", object())


def allow_in_foreach(kind: type) -> None:
    """Otherwise one tensor of this type makes clipping and the optimisers take all tensors one at a time."""
    for module in ("torch.utils._foreach_utils", "torch.optim.optimizer"):
        types = _find(f"{module}:_foreach_supported_types")
        if types is not None and kind not in types:
            types.append(kind)


def keep_from_python_reducer(ddp: Any, ignored: Sequence[torch.Tensor]) -> None:
    """DistributedDataParallel lists these before it takes in its model."""
    ddp._module_parameters = [x for x in ddp._module_parameters if not any(x is y for y in ignored)]


class Names(NamedTuple):
    """Those of PyTorch's own operators that a sharded or sparse tensor must know."""

    foreach: str = "_foreach_"  # what their names start with
    fused: tuple[str, ...] = ("_fused_sgd_", "_fused_adam_", "_fused_adamw_", "_fused_adagrad_")
    unscale: str = "_amp_foreach_non_finite_check_and_unscale_"
    values: str = "_values"  # what a gradient scaler asks a sparse gradient for
    cast: str = "_to_copy"
    reshape: str = "_unsafe_view"
    any: str = "_is_any_true"  # which anomaly detection calls
    unsynced: str = "_ddp_params_and_buffers_to_ignore"  # no operator, but a model's attribute


class TorchvisionNames(NamedTuple):
    backward: str = "_roi_align_backward"  # an operator
    formula: str = "_roi_align"  # a function beside `roi_align`


NAMES, TORCHVISION = Names(), TorchvisionNames()
_make_wrapper = _find("torch:Tensor._make_wrapper_subclass")
_GROUPS = "torch.distributed.distributed_c10d:_world.pg_group_ranks"
_guard_storage = _find("torch._C:_set_storage_data_ptr_access_error_msg")


def make_wrapper(kind: type[Subclass], shape: Sequence[int], like: torch.Tensor, message: str) -> Subclass:
    """A tensor without data. Code that reads it without an operator raises `message`, and would otherwise crash."""
    x = _make_wrapper(kind, shape, dtype=like.dtype, device=like.device)
    storage = torch.Tensor.__torch_function__(torch.Tensor.untyped_storage, (torch.Tensor,), (x,))
    _guard_storage(storage._cdata, message)
    return x


def check_wrappers() -> None:
    """A sharded head is right only with all of these."""
    needs = {"Tensor._make_wrapper_subclass": _make_wrapper, "_set_storage_data_ptr_access_error_msg": _guard_storage}
    needs |= {name: _find(f"torch:{name}") for name in ("Tensor._version", "UntypedStorage._cdata")}
    needs |= {name: _find(f"torch:ops.aten.{name}") for name in (NAMES.unscale, NAMES.cast)}
    needs["OpOverload._schema"] = _find("torch:ops.aten.add.Tensor._schema")
    counting = _GROUPS, "torch._C._distributed_c10d:Backend._get_sequence_number_for_group", "torch:Tensor._base"
    needs |= {name.partition(":")[2]: _find(name) for name in counting}
    if missing := [name for name, found in needs.items() if found is None]:
        raise RuntimeError(f"a sharded head needs {', '.join(missing)}, which PyTorch {torch.__version__} lacks")


def collectives_so_far(group: Any, device: torch.device) -> int:
    """Those that this rank has started on the device, in the group and in all others of its ranks and backend."""
    ranks, backend = _find(_GROUPS), torch.distributed.get_backend
    alike = [other for other in [*ranks] if ranks[other] == ranks[group] and backend(other) == backend(group)]
    return sum(other._get_backend(device)._get_sequence_number_for_group() for other in alike)


def is_view(x: torch.Tensor) -> bool:
    return x._base is not None


def parameters_of(op: Any) -> dict[str, bool]:
    """An operator's parameters in order, and whether it writes to each."""
    return {x.name: bool(x.alias_info and x.alias_info.is_write) for x in op._schema.arguments}


class Unscalable(torch.Tensor):
    """A gradient scaler asks a sparse gradient for its values. This one takes the unscaling itself."""

    def _values(self) -> torch.Tensor:
        return self


def backward_keeps_graph() -> bool:
    """Whether the running backward has `retain_graph`. Without PyTorch's answer, it is taken to have."""
    keeps = _find("torch._C._autograd:_get_current_graph_task_keep_graph")
    return keeps is None or keeps()


def is_exporting() -> bool:
    """Traced by PyTorch 2.11's torch.compile, PyTorch's own would always be True."""
    return torch.compiler.is_exporting()


# As `assume_constant_result` does, which would import the compiler for every user.
is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]
