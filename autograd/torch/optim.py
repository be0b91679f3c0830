"""Optimisers for a head's centres: `tc.optim`.

Sparse gradients, and the dense ones of bfloat16 centres, go to the op `optimizer_step`. Others go to PyTorch's step.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tricaffe.ops import checks
from tricaffe.ops.step import spec

from ._framework import XP, untraced
from ._rounding import are_centres, first_counter, first_row, own_rows
from ._shards.scalings import summed

__all__ = ["SGD", "AdamW"]
Group = dict[str, Any]
COUNTER = "rounding"  # its name in a parameter's state


class _Taken(NamedTuple):
    parameter: Tensor
    grad: Tensor
    group: Group
    place: int  # among all the optimiser's parameters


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
        """A state dict of PyTorch's has no `lazy`, so each group keeps its own. Format 4 counted steps in SGD's."""
        for group in state["param_groups"]:
            if isinstance(group.get("step"), Tensor):
                del group["step"]
        for own, loaded in zip(getattr(self, "param_groups", ()), state["param_groups"], strict=False):
            loaded.setdefault("lazy", own["lazy"])
        super().__setstate__(state)

    def _begin(self, parameter: Tensor, group: Group) -> tuple[spec.Options, list[Tensor], dict[str, Any]]:
        """This step's options, the parameter's state that has its shape, and the numbers of this kind of step."""
        raise NotImplementedError

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient.

        Args:
            closure: A function that computes the loss and its gradients anew.

        Returns:
            What `closure` returns, or `None`.
        """
        with torch.enable_grad():
            loss = closure() if closure else None
        taken = untraced(self._take)()
        try:
            with torch.set_grad_enabled(self.defaults["differentiable"]):
                inspect.unwrap(super().step.__func__)(self)  # type: ignore[attr-defined]  # or hooks would run twice
        finally:
            untraced(self._put_back)(taken)
        untraced(self._update)(taken)
        return loss

    def _is_ours(self, x: Tensor, group: Group) -> bool:
        if x.grad is None or x.grad.is_sparse:
            return x.grad is not None
        return x.dtype == torch.bfloat16 and (are_centres(x) or COUNTER in self.state.get(x, ()))

    def _take(self) -> list[_Taken]:
        """Hide from PyTorch's step the gradients that are ours."""
        every = enumerate([(x, group) for group in self.param_groups for x in group["params"]])
        taken = [_Taken(x, x.grad, group, place) for place, (x, group) in every if self._is_ours(x, group)]
        for parameter, grad, group, _ in taken:
            first_row(parameter)  # which raises before anything has changed
            if parameter.ndim > 2 and not parameter.is_contiguous():
                raise ValueError("a parameter of more than two axes must be contiguous, if its gradient is sparse")
            if grad.is_sparse and (axes := own_rows(grad).sparse_dim()) != 1:
                raise ValueError(f"a sparse gradient must be sparse in its rows alone, got {axes} such axes")
            if group["differentiable"]:
                raise ValueError("differentiable must be False for a sparse gradient, and for bfloat16 centres")
        for x in taken:
            x.parameter.grad = None
        return taken

    def _put_back(self, taken: list[_Taken]) -> None:
        for x in taken:
            x.parameter.grad = x.grad

    @torch.no_grad()
    def _update(self, taken: list[_Taken]) -> None:
        for parameter, grad, group, place in taken:
            options, tables, numbers = self._begin(parameter, group)
            tables, state, grad, rows = [parameter, *tables], self.state[parameter], own_rows(grad), None
            if parameter.dtype == torch.bfloat16 and COUNTER not in state:
                state[COUNTER] = first_counter(parameter, place)
            if grad.is_sparse:
                grad = summed(grad)
                rows, grad = grad.indices()[0], grad.values()
            numbers |= {name: getattr(self, name, None) for name in ("grad_scale", "found_inf")}  # a scaler's
            numbers |= {name: group[name] for name in ("lr", "weight_decay")}
            inputs = [*[_as_matrix(own_rows(x)) for x in tables], *[None] * (4 - len(tables)), state.get(COUNTER), rows]
            inputs += [
                *[_as_number(numbers.get(name), grad) for name in spec.NUMBERS],
                _as_matrix(grad, Tensor.reshape),
            ]
            XP.call("optimizer_step", inputs, options._replace(first_row=first_row(parameter)))
            torch.autograd.graph.increment_version(tables)  # the op has seen only their local rows


def _as_matrix(x: Tensor, reshape: Callable[..., Tensor] = Tensor.view) -> Tensor:
    """Both optimisers treat a complex number as two real ones."""
    x = torch.view_as_real(x) if x.is_complex() else x
    return x if x.ndim == 2 else reshape(x, len(x), x.shape[1:].numel())


def _as_number(value: Any, beside: Tensor) -> Tensor | None:
    """As a 0-d tensor, so that a new value is no new call. One on the CPU reaches a kernel as an argument."""
    if not isinstance(value, Tensor):
        return None if value is None else torch.full((), value, dtype=torch.float64, device="cpu")
    value = (value if value.is_floating_point() else value.float()).reshape(())
    return value if value.is_cpu else value.to(beside.device, non_blocking=beside.is_cuda)


class SGD(_ByRows, torch.optim.SGD):
    """`torch.optim.SGD`, which also takes gradients that are sparse in their rows, and never makes one dense.

    Use it with a loss module's `sparse_grad=True`. A head's bfloat16 weight, and any bfloat16 parameter with a
    sparse gradient, is rounded stochastically, as is its state, so that small steps add up. It treats other dense
    gradients as PyTorch's does, so it serves the whole model. Its state dict loads into PyTorch's, and back.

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

    def _begin(self, parameter: Tensor, group: Group) -> tuple[spec.Options, list[Tensor], dict[str, Any]]:
        state, tables = self.state[parameter], []
        numbers = {"beta1": group["momentum"], "dampening": group["dampening"]}
        if group["momentum"]:
            if state.get("momentum_buffer") is None:  # the first momentum is the gradient itself
                state["momentum_buffer"], numbers["dampening"] = torch.zeros_like(parameter), 0.0
            if state["momentum_buffer"].is_sparse:  # as PyTorch's own may have left it
                state["momentum_buffer"] = summed(state["momentum_buffer"]).to_dense().to(parameter.dtype)
            tables = [state["momentum_buffer"]]
        stays = not tables and not isinstance(group["weight_decay"], Tensor) and not group["weight_decay"]
        return spec.Options("sgd", group["lazy"] or stays, group["maximize"], group["nesterov"]), tables, numbers


class AdamW(_ByRows, torch.optim.AdamW):
    """`torch.optim.AdamW`, which also takes gradients that are sparse in their rows, and never makes one dense.

    Use it with a loss module's `sparse_grad=True`. A head's bfloat16 weight, and any bfloat16 parameter with a
    sparse gradient, is rounded stochastically, as is its state, so that small steps add up. It treats other dense
    gradients as PyTorch's does, so it serves the whole model. Its state dict loads into PyTorch's, and back.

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

    def _begin(self, parameter: Tensor, group: Group) -> tuple[spec.Options, list[Tensor], dict[str, Any]]:
        names, state = ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]], self.state[parameter]
        if not state:
            device = parameter.device if group["fused"] or group["capturable"] else "cpu"
            state["step"] = torch.zeros((), dtype=torch.float32, device=device)
            state |= {name: torch.zeros_like(parameter) for name in names}
        step, found_inf = state["step"], getattr(self, "found_inf", None)
        step.add_(1 if found_inf is None else (found_inf == 0).reshape(()).to(step.device))
        numbers = {"step": step, "beta1": group["betas"][0], "beta2": group["betas"][1], "eps": group["eps"]}
        return spec.Options("adamw", group["lazy"], group["maximize"]), [state[name] for name in names], numbers
