"""Optimisers that take a sampled head's sparse gradient: `tc.optim`.

Dense gradients go to PyTorch's own step. A sparse one goes to PyTorch's functional optimiser, a chunk of rows at a
time, so the arithmetic is PyTorch's too. bfloat16 rows go there as float32, and are rounded stochastically.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from tricaffe.ops import checks
from tricaffe.ops.arrays import CPU_ENTRIES, DEVICE_ENTRIES

from ._framework import untraced
from ._rounding import Rounding
from ._shards.wrapper import Wrapper

__all__ = ["SGD", "AdamW"]
Group = dict[str, Any]
Update = Callable[..., None]  # (rows of the parameter, their gradient, *their state), all in place
RowUpdate = Callable[[Tensor, Tensor, list[Tensor]], None]  # (row numbers, their gradient, each table's rows)


class _ByRows(torch.optim.Optimizer):
    def __init__(self, *args: Any, lazy: bool = False, **kwargs: Any) -> None:
        self._lazy = checks.flag("lazy", lazy)
        super().__init__(*args, **kwargs)

    def add_param_group(self, param_group: Group) -> None:
        """Add a group of parameters, as in PyTorch.

        Args:
            param_group: A dict with the `"params"`, and any options of the group's own, such as `"lazy"`.
        """
        if "lazy" not in self.defaults:  # PyTorch's constructor has just made them
            self.defaults["lazy"] = self._lazy
        checks.flag("lazy", param_group.get("lazy", False))
        super().add_param_group(param_group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A state dict of PyTorch's has no `lazy`, so each group keeps its own."""
        for own, loaded in zip(getattr(self, "param_groups", ()), state["param_groups"], strict=False):
            loaded.setdefault("lazy", own["lazy"])
        super().__setstate__(state)

    def _begin(self, parameter: Tensor, group: Group) -> tuple[list[Tensor], Update]:
        """The parameter's state that has its shape, and what makes this step for some rows."""
        raise NotImplementedError

    def _step_number(self, parameter: Tensor, group: Group) -> Tensor:
        """How many steps came before this one."""
        raise NotImplementedError

    def _settings(self, group: Group, *names: str) -> dict[str, Any]:
        """With what a gradient scaler leaves for a fused step."""
        scaling = {name: getattr(self, name, None) for name in ("grad_scale", "found_inf")}
        return scaling | {name: group[name] for name in ("lr", "weight_decay", "maximize", "foreach", "fused", *names)}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient.

        Args:
            closure: A function that computes the loss and its gradients anew.

        Returns:
            What `closure` returns, or `None`.
        """
        with torch.enable_grad():
            loss = closure() if closure else None
        sparse = untraced(self._take_sparse)()
        try:
            with torch.set_grad_enabled(self.defaults["differentiable"]):
                inspect.unwrap(super().step.__func__)(self)  # type: ignore[attr-defined]  # or hooks would run twice
        finally:
            untraced(self._put_back)(sparse)
        untraced(self._update)(sparse)
        return loss

    def _take_sparse(self) -> list[tuple[Tensor, Tensor, Group]]:
        groups = self.param_groups
        found = [
            (x, x.grad, group) for group in groups for x in group["params"] if x.grad is not None and x.grad.is_sparse
        ]
        for parameter, grad, group in found:
            if not parameter.is_contiguous():
                raise ValueError("a parameter with a sparse gradient must be contiguous")
            if (grad := _own(grad)).sparse_dim() != 1:
                raise ValueError(
                    f"a sparse gradient must be sparse in its rows alone, got {grad.sparse_dim()} such axes"
                )
            if group["differentiable"]:
                raise ValueError("differentiable must be False for a sparse gradient")
        for parameter, _, _ in found:
            parameter.grad = None
        return found

    def _put_back(self, sparse: list[tuple[Tensor, Tensor, Group]]) -> None:
        for parameter, grad, _ in sparse:
            parameter.grad = grad

    @torch.no_grad()
    def _update(self, sparse: list[tuple[Tensor, Tensor, Group]]) -> None:
        for parameter, grad, group in sparse:
            state, update = self._begin(parameter, group)
            entries, grad = CPU_ENTRIES if parameter.is_cpu else DEVICE_ENTRIES, _own(grad).coalesce()
            length = max(entries // max(parameter.shape[1:].numel(), 1), 1)
            method = _update_some if group["lazy"] else _update_all
            if parameter.dtype == torch.bfloat16:
                first = parameter.sharding.own_rows(len(parameter)).start if isinstance(parameter, Wrapper) else 0
                by_rows = _in_float32(update, Rounding(self._step_number(parameter, group), first, parameter))
            else:
                by_rows = _in_place(update)
            tables = [parameter, *state]
            method([*map(_own, tables)], grad.indices()[0], grad.values().contiguous(), length, by_rows)
            torch.autograd.graph.increment_version(tables)


def _own(x: Tensor) -> Tensor:
    return x.local if isinstance(x, Wrapper) else x


def _in_place(update: Update) -> RowUpdate:
    return lambda _, grad, parts: update(parts[0], grad, *parts[1:])


def _in_float32(update: Update, rounding: Rounding) -> RowUpdate:
    def by_rows(rows: Tensor, grad: Tensor, parts: list[Tensor]) -> None:
        wide = [part.to(torch.float32, memory_format=torch.contiguous_format, copy=True) for part in parts]
        update(wide[0], grad.float(), *wide[1:])
        for part, rounded in zip(parts, rounding(wide, rows), strict=True):
            part.copy_(rounded)

    return by_rows


def _update_some(tables: list[Tensor], rows: Tensor, grads: Tensor, length: int, update: RowUpdate) -> None:
    for index, grad in zip(rows.split(length), grads.split(length), strict=True):
        parts = [table.index_select(0, index) for table in tables]
        update(index, grad, parts)
        for table, part in zip(tables, parts, strict=True):
            table.index_copy_(0, index, part)


def _update_all(tables: list[Tensor], rows: Tensor, grads: Tensor, length: int, update: RowUpdate) -> None:
    """Rows without a gradient read one of zeros. So no size depends on which they are, and the host need not wait."""
    grads, every = (
        torch.cat([grads, grads.new_zeros((1, *grads.shape[1:]))]),
        torch.arange(len(tables[0]), device=rows.device),
    )
    places = torch.full_like(every, len(rows)).index_copy_(0, rows, every[: len(rows)])
    for index, place, *parts in zip(*(x.split(length) for x in (every, places, *tables)), strict=True):
        update(index, grads.index_select(0, place), parts)


class SGD(_ByRows, torch.optim.SGD):
    """`torch.optim.SGD`, which also takes gradients that are sparse in their rows, and never makes one dense.

    Use it with a loss module's `sparse_grad=True`. It treats dense gradients as PyTorch's does, so it serves the whole
    model. Its state dict loads into PyTorch's, and back. A bfloat16 parameter with a sparse gradient is rounded
    stochastically, as is its state, so that small steps add up.

    Args:
        *args: Those of `torch.optim.SGD`.
        lazy: Whether a row without a gradient keeps its value and its momentum. Otherwise momentum and weight decay
            move it, as they would for the dense gradient. A group may set its own.
        **kwargs: Those of `torch.optim.SGD`.

    Examples:
        >>> head = tc.nn.ArcFaceLoss(1000, 4, sample_rate=0.1, sparse_grad=True)
        >>> optimizer = tc.optim.SGD(head.parameters(), lr=0.1, momentum=0.9, lazy=True)
        >>> head(torch.randn(2, 4), torch.tensor([3, 7])).backward()
        >>> optimizer.step()
        >>> head.weight.grad.values().shape
        torch.Size([100, 4])
    """

    def _update(self, sparse: list[tuple[Tensor, Tensor, Group]]) -> None:
        """PyTorch's SGD does not count its steps, so each group with a bfloat16 parameter does.

        It gets its count at any step: a distributed checkpoint loads only the keys that a dense step has made.
        """
        for group in self.param_groups:
            if "step" not in group and (halves := [x for x in group["params"] if x.dtype == torch.bfloat16]):
                group["step"] = torch.zeros((), dtype=torch.int64, device=halves[0].device)
        super()._update(sparse)
        rounded = {id(group): (x, group) for x, _, group in sparse if x.dtype == torch.bfloat16}
        for parameter, group in rounded.values():
            step = group["step"] = group["step"].to(parameter.device, non_blocking=parameter.is_cuda)  # if loaded
            found_inf = getattr(self, "found_inf", None)
            step.add_(1 if found_inf is None else (found_inf == 0).all().to(step.device))

    def _step_number(self, parameter: Tensor, group: Group) -> Tensor:
        return group["step"]

    def _begin(self, parameter: Tensor, group: Group) -> tuple[list[Tensor], Update]:
        settings, state = self._settings(group, "momentum", "dampening", "nesterov"), self.state[parameter]
        if not group["momentum"]:
            return [], lambda rows, grad: sgd([rows], [grad], [None], **settings)
        if state.get("momentum_buffer") is None:  # the first momentum is the gradient itself
            state["momentum_buffer"], settings["dampening"] = torch.zeros_like(parameter), 0.0
        state["momentum_buffer"] = state["momentum_buffer"].to_dense()  # PyTorch's own may have left it sparse
        return [state["momentum_buffer"]], lambda rows, grad, momentum: sgd([rows], [grad], [momentum], **settings)


class AdamW(_ByRows, torch.optim.AdamW):
    """`torch.optim.AdamW`, which also takes gradients that are sparse in their rows, and never makes one dense.

    Use it with a loss module's `sparse_grad=True`. It treats dense gradients as PyTorch's does, so it serves the whole
    model. Its state dict loads into PyTorch's, and back. A bfloat16 parameter with a sparse gradient is rounded
    stochastically, as is its state, so that small steps add up.

    Args:
        *args: Those of `torch.optim.AdamW`.
        lazy: Whether a row without a gradient keeps its value and its moments. The bias correction still counts all
            steps. Otherwise the row moves, as it would for the dense gradient. A group may set its own.
        **kwargs: Those of `torch.optim.AdamW`.

    Examples:
        >>> head = tc.nn.ArcFaceLoss(1000, 4, sample_rate=0.1, sparse_grad=True)
        >>> optimizer = tc.optim.AdamW(head.parameters(), lazy=True)
        >>> head(torch.randn(2, 4), torch.tensor([3, 7])).backward()
        >>> optimizer.step()
        >>> optimizer.state[head.weight]["step"]
        tensor(1.)
    """

    def _step_number(self, parameter: Tensor, group: Group) -> Tensor:
        return self.state[parameter]["step"]

    def _begin(self, parameter: Tensor, group: Group) -> tuple[list[Tensor], Update]:
        names, state = ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]], self.state[parameter]
        if not state:
            device = parameter.device if group["fused"] or group["capturable"] else "cpu"
            state["step"] = torch.zeros((), dtype=torch.float32, device=device)
            state |= {name: torch.zeros_like(parameter) for name in names}
        settings = self._settings(group, "amsgrad", "eps", "capturable")
        before, (beta1, beta2) = state["step"].clone(), group["betas"]

        def update(rows: Tensor, grad: Tensor, mean: Tensor, squares: Tensor, *largest: Tensor) -> None:
            step = state["step"].copy_(before)  # each chunk counts this step again
            adamw([rows], [grad], [mean], [squares], list(largest), [step], beta1=beta1, beta2=beta2, **settings)

        return [state[name] for name in names], update
