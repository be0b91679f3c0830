"""The loss modules whose classes are split over the ranks of a process group."""

from __future__ import annotations  # a PyTorch built without torch.distributed lacks its types

import copy
import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from tricaffe.ops import checks
from tricaffe.ops.cosines.spec import MOST_CENTRES
from tricaffe.ops.margin import spec as margin_spec
from tricaffe.ops.margin_loss import shards
from tricaffe.ops.registry import PRIMITIVES
from tricaffe.ops.top_k import spec as top_k_spec

from ..._dtensor import among
from ..._executor import common_device
from ..._framework import XP, describe, untraced
from ..._private import allow_in_foreach, check_wrappers
from ..._shards import state as stored
from ..._shards.collectives import SumAtOwners, agree, digest, exchange, gather_rows, refuse_transforms
from ..._shards.tensor import ShardedTensor, own_rows, shard_in_place
from ..._shards.wrapper import Layout
from .base import NO_RULE, VALUES, Head
from .classes import looked_up
from .gradient import watch_sharded
from .hooks import adopt, register_hooks
from .losses import ArcFaceLoss, CosFaceLoss, CurricularFaceLoss
from .peers import Ranks


def _ranks() -> int:
    """0 without a process group."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 0


class Sharded(Head):
    """What a head gains when each rank holds some of its classes."""

    __jit_unused_properties__ = ["curricular", "local_classes", "_group"]  # noqa: RUF012
    _unclaimed = False  # whether its shard came from a pickle before there was a process group

    if TYPE_CHECKING:  # hidden from TorchScript
        process_group: dist.ProcessGroup | None
        full_state_dict: bool
        weight: Any

    def __init__(self, *args: Any, process_group: Any = None, full_state_dict: bool = True, **options: Any) -> None:
        if not (process_group is None or isinstance(process_group, dist.ProcessGroup)):
            raise TypeError(f"process_group must be a ProcessGroup that this rank is in, got {process_group!r}")
        self._whole = not _ranks()  # then it is the one-device head, with a plain weight
        self.process_group, self.full_state_dict = process_group, full_state_dict
        super().__init__(*args, **options)
        self._options += ("full_state_dict",)
        self._hook_state_dict()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_layout"}

    def __deepcopy__(self, memo: dict[int, Any]) -> Sharded:
        """The copy is in the same process group."""
        memo[id(self)], memo[id(self.process_group)] = type(self).__new__(type(self)), self.process_group
        memo[id(self)].__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return memo[id(self)]

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_twins" not in state:  # formats 1 and 2 had a class of their own
            names = "num_classes embedding_size margin cos_margin scale fallback straight_through sub_centers "
            names += "label_smoothing reduction inter_top_k inter_margin inter_filter sample_rate"
            options = tuple(name for name in names.split() if name in state | state["_parameters"])
            twins = dict.fromkeys(name for name in VALUES if checks.is_real(state.get(name)))
            state = state | {
                "full_state_dict": False,
                "_options": (*options, "full_state_dict"),
                "_twins": twins,
                "_place": state["_parameters"]["weight"].detach()[:0],
            }
        super().__setstate__({name: value for name, value in state.items() if name not in ("_unsaved", "_compared")})
        if "_hooked" not in state:
            self._hook_state_dict()
        is_plain = not isinstance(weight := self.weight, ShardedTensor)  # as a pickle's is
        has_all = is_plain and self._split.size == self.num_classes and len(weight) > 0
        self._whole = state.get("_whole", False) or (has_all and _ranks() != 1)
        if self._whole:
            return
        _prepare()
        self._layout = Layout(self.process_group, self._split, self.full_state_dict) if is_plain else weight.sharding
        if is_plain:
            shard_in_place(weight, weight.data, self._layout, self.num_classes * self.sub_centers)
            self._unclaimed = not _ranks()
            if _ranks():
                stored.claim(weight)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and isinstance(value, torch.nn.Parameter) and hasattr(self, "weight") and not self._whole:
            if (rows := self.weight.adopted(value)) is not value:  # which checks it
                shard_in_place(value, rows.local, self._layout, len(rows))
            value.note_load()  # type: ignore[attr-defined]
        elif name == "full_state_dict":
            value = checks.flag(name, value)
            if "_layout" in vars(self):
                self._layout.full = value
        super().__setattr__(name, value)

    def _hook_state_dict(self) -> None:
        self.register_state_dict_post_hook(_distribute_weight)
        self.register_load_state_dict_pre_hook(_take_own_shard)
        self._hooked = True

    def _new_weight(self, classes: int, device: torch.device | str | None, dtype: torch.dtype | None) -> Tensor:
        if self._whole:
            self._split = shards.Split(classes, classes)
            return super()._new_weight(classes, device, dtype)
        _prepare()
        checks.within("num_classes", classes, 1, MOST_CENTRES // self.sub_centers * self._group.size())
        self._split = shards.Split(classes, -(-classes // self._group.size()))
        self._layout = Layout(self.process_group, self._split, self.full_state_dict)
        local = torch.empty(len(self.local_classes) * self.sub_centers, self.embedding_size, device=device, dtype=dtype)
        return ShardedTensor(local, self._layout, classes * self.sub_centers)

    @property
    def local_classes(self) -> range:
        """The classes whose centres this rank holds, in `weight.to_local()`."""
        first = 0 if self._whole else self._group.rank() * self._split.size
        return range(self.num_classes)[first : first + self._split.size]

    @property
    def _group(self) -> Any:
        """The default group is looked up each time, which keeps the module copyable."""
        return dist.group.WORLD if self.process_group is None else self.process_group

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, curricular={self.curricular}, local_classes={self.local_classes}"

    def shard_optimizer_state(self, optimizer: torch.optim.Optimizer) -> None:
        """Tell an optimiser now that it holds a shard, which it would otherwise learn at its first step.

        Until then, a state that it loads takes the memory of all classes.

        Args:
            optimizer: The optimiser that updates `weight`.
        """
        if not any(parameter is self.weight for group in optimizer.param_groups for parameter in group["params"]):
            raise ValueError("optimizer must hold this module's weight, got one that does not")
        adopt(optimizer)

    def unsharded(self) -> Head:
        """Gather all classes into the head for one device. Every rank must call it.

        Returns:
            A new head on the CPU, with this one's options, centres and mode.
        """
        options = {name: x for name, x in self._keywords().items() if name != "full_state_dict"}
        options = {name: _on_the_cpu(x) if isinstance(x, Tensor) else x for name, x in options.items()}
        kind: Callable[..., Head] = CosFaceLoss if isinstance(self, CosFaceLoss) else ArcFaceLoss
        if self.curricular:
            kind, options = CurricularFaceLoss, {name: x for name, x in options.items() if name not in NO_RULE}
        head = kind(**options, device="meta", dtype=self.weight.dtype)
        rows = _on_the_cpu(self.weight) if self._whole else stored.gathered("unsharded", self.weight)
        head.weight = torch.nn.Parameter(rows.detach(), self.weight.requires_grad)
        if self.curricular:
            head.t = _on_the_cpu(self.t)
        return head.train(self.training)

    def _is_split(self) -> bool:
        if self._whole and _ranks() > 1:
            raise RuntimeError(
                f"this {type(self).__name__} holds all classes, since it was made without a process group, and is now "
                "called among several ranks. Build it after init_process_group: in Lightning, in configure_model(); "
                "with accelerate or the Trainer, after the Accelerator or TrainingArguments"
            )
        return not self._whole

    def _check(self, embeddings: Tensor) -> None:
        """Only `logits` and the one-device search come here."""
        if self._is_split():
            raise NotImplementedError("a sharded head has no logits: use top_k, or unsharded()")
        super()._check(embeddings)

    def _runs_eagerly(self) -> bool:
        """The hosts' exchange cannot be traced."""
        return self._is_split() or super()._runs_eagerly()

    def _run(self, embeddings: Tensor, labels: Tensor, values: list[Any], return_stats: bool) -> list[Tensor]:
        if self._whole:
            return super()._run(embeddings, labels, values, return_stats)
        peers = self._agreed("forward", self._checked_loss, embeddings, labels, values, return_stats)
        options = self._checked_options(embeddings, return_stats)
        # A sample is a copy, so its backward does not need the weight to stay as it is.
        rows = self._own_rows(must_stay=not (self.training and self.sample_rate < 1))
        return self._step(peers, options, embeddings, rows, labels, *values)

    def _own_rows(self, must_stay: bool) -> Tensor:
        watch_sharded(self.weight, rows := own_rows(self.weight, must_stay))
        return rows

    def _top_k(self, embeddings: Tensor, k: int, exclude: Tensor | None) -> tuple[Tensor, Tensor]:
        return (untraced(self._nearest) if self._is_split() else super()._top_k)(embeddings, k, exclude)

    def _nearest(self, embeddings: Tensor, k: int, exclude: Tensor | None) -> tuple[Tensor, Tensor]:
        peers = self._agreed("top_k or predict", self._checked_top_k, embeddings, k, exclude)
        embeddings = gather_rows(embeddings.detach(), self._group, peers.rows)
        if exclude is not None:
            exclude = margin_spec.signed_labels(XP, exclude.flatten(), self.num_classes)
            exclude = gather_rows(exclude, self._group, peers.rows)
        options = top_k_spec.options(k, self.sub_centers)
        return shards.nearest(XP, peers.shard, embeddings, self.weight.local, exclude, options)

    def _centres(self, classes: Any) -> tuple[Tensor, Tensor]:
        if self._whole:
            return super()._centres(classes)

        def checked() -> dict[str, Any]:
            facts = {"rows": self._asked_for(classes), "sparse_grad": self._is_sparse(), **self._sizes()}
            return facts | {"weight": self._stand_in().requires_grad_(self.weight.requires_grad)}

        rows, own = self._agreed("centres", checked).rows, self._asked_for(classes)
        local = gather_rows(own, self._group, rows) - self._group.rank() * self._split.size
        found = looked_up(self._own_rows(must_stay=False), local, self.sub_centers, self._is_sparse())
        return own, SumAtOwners.apply(found, self._group, rows)

    def _sizes(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("num_classes", "embedding_size", "sub_centers")}

    def _checked_change(self, *arguments: Any) -> tuple[Tensor, Tensor | None, int]:
        def summary(x: Tensor | None) -> str:
            return "None" if x is None else f"{len(x)} with the digest {digest(x.cpu().double().numpy().tobytes()):x}"

        def checked() -> dict[str, Any]:
            wanted, fresh, sub_centers = Head._checked_change(self, *arguments)
            facts = {"classes": summary(wanted), "fresh": summary(fresh), "the new sub_centers": sub_centers}
            return self._sizes() | {"weight": self._stand_in()} | facts

        if self._is_split():
            self._agreed("with_classes", checked)
        return super()._checked_change(*arguments)

    def _movers(self) -> tuple[Any, ...]:
        if self._whole:
            return super()._movers()
        return self._split.size, self._group.rank(), self._group.size(), functools.partial(exchange, self._group)

    def _stand_in(self, *arguments: Any) -> Tensor:
        """After the checks that every call needs: one class like the weight's, since a shard may have none."""
        if among(arguments) or any(isinstance(x, ShardedTensor) for x in arguments):
            raise TypeError("a sharded head takes this rank's rows as plain tensors, got a sharded one: use to_local()")
        if not isinstance(weight := self.weight, ShardedTensor):
            raise TypeError("weight must be sharded, got a plain tensor: assign it to the head, or load a state dict")
        checks.shape("weight", describe(weight.local), len(self.local_classes) * self.sub_centers, self.embedding_size)
        return weight.local.new_empty(self.sub_centers, self.embedding_size)

    def _checked_loss(self, embeddings: Tensor, labels: Tensor, values: list[Any], stats: bool) -> dict[str, Any]:
        options, weight = self._checked_options(embeddings, False), self._stand_in(embeddings, labels, *values)
        margins, rule = margin_spec.Values(*values[:3]), self._rule(*values[3:])
        inputs = shards.checked(XP, embeddings, weight, labels, margins, options, rule)
        common_device(PRIMITIVES["margin_cross_entropy"], inputs)
        if checks.value_checks_on(default=labels.is_cpu):
            margin_spec.verify_labels(np.from_dlpack(inputs.labels.cpu()), self.num_classes)
        facts = {"the class": type(self).__name__, "return_stats": checks.flag("return_stats", stats)}
        facts |= self._keywords() | {"curricular": self.curricular, "training": self.training}
        facts |= {"embeddings": embeddings, "weight": weight.requires_grad_(self.weight.requires_grad)}
        return facts | {f"the call's {name}": value for name, value in zip(VALUES, values, strict=True)}

    def _checked_top_k(self, embeddings: Tensor, k: int, exclude: Tensor | None) -> dict[str, Any]:
        options, weight = top_k_spec.options(k, self.sub_centers), self._stand_in(embeddings, exclude)
        top_k_spec.check_k(XP, options.k, self.num_classes)
        embeddings, weight, exclude = shards.checked_search(XP, embeddings, weight, exclude, options)
        common_device(PRIMITIVES["cosine_top_k"], (embeddings, weight, exclude))
        if exclude is not None and checks.value_checks_on(default=exclude.is_cpu):
            margin_spec.verify_labels(np.from_dlpack(exclude.cpu()), self.num_classes, "exclude")
        facts = {
            "embeddings": embeddings.detach(),
            "weight": weight,
            "exclude": None if exclude is None else "a tensor",
        }
        return {"k": options.k} | self._sizes() | facts

    def _agreed(self, call: str, checked: Callable[..., dict[str, Any]], *arguments: Any) -> Ranks:
        """`checked` checks this rank's call, and gives what all ranks must have in common."""
        refuse_transforms()
        facts: dict[str, str] | Exception
        try:
            found = checked(*arguments)
            rows = len(found.pop("rows", found.get("embeddings", ())))
            facts = {name: _described(x) for name, x in found.items()}
            if self._unclaimed:
                stored.claim(self.weight)
                self._unclaimed = False
        except (TypeError, ValueError) as error:
            facts, rows = error, 0
        together = (
            self.weight.agree if isinstance(self.weight, ShardedTensor) else functools.partial(agree, self._group)
        )
        return Ranks(self._group, self._split, together(call, facts, rows))


def _with_options_of(kind: type[Head]) -> Callable[[Any], Any]:
    """Make a constructor's signature show those of `kind` in place of its `*args` and `**options`."""

    def decorate(init: Any) -> Any:
        own = [x for x in inspect.signature(init).parameters.values() if x.kind is x.KEYWORD_ONLY]
        init.__signature__ = inspect.Signature([*inspect.signature(kind.__init__).parameters.values(), *own])
        return init

    return decorate


class ShardedArcFaceLoss(Sharded, ArcFaceLoss):
    """The ArcFace loss over the batches of all ranks, each of which owns the centres of some classes.

    It takes the options of [`ArcFaceLoss`][tricaffe.torch.nn.ArcFaceLoss], and trains as that does on all ranks' rows
    together, beside `DistributedDataParallel` or inside it. Every rank must call it, with its own rows, and run
    backward. Their number may differ between ranks, and may be 0. Labels count over all classes.

    Built without a process group, it holds all classes, and raises if it is later called among several ranks.

    Args:
        curricular: Whether to train as CurricularFace, with a buffer `t` that follows the label cosines of all ranks.
        process_group: The ranks that share the classes, or `None` for all ranks.
        full_state_dict: Whether `state_dict()`, of the head and of its optimiser, gathers all classes on the CPU, for
            `torch.save`. Every rank must then call it. Otherwise it holds `DTensor`s, for a distributed checkpoint.

    Attributes:
        weight: The centres, a sharded parameter of shape `[num_classes * sub_centers, embedding_size]`. Its
            `to_local()` gives this rank's rows, those of `local_classes`.

    Examples:
        >>> head = tc.nn.ShardedArcFaceLoss(num_classes=10, embedding_size=4)
        >>> head(torch.randn(2, 4), torch.tensor([3, 7])).backward()
        >>> head.local_classes, head.weight.grad.shape
        (range(0, 10), torch.Size([10, 4]))
    """

    @_with_options_of(ArcFaceLoss)
    def __init__(
        self,
        *args: Any,
        curricular: bool = False,
        process_group: dist.ProcessGroup | None = None,
        full_state_dict: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(*args, process_group=process_group, full_state_dict=full_state_dict, **options)
        self._set_curricular(curricular)


class ShardedCosFaceLoss(Sharded, CosFaceLoss):
    """[`CosFaceLoss`][tricaffe.torch.nn.CosFaceLoss], sharded as `ShardedArcFaceLoss` is.

    Args:
        process_group: As for [`ShardedArcFaceLoss`][tricaffe.torch.nn.ShardedArcFaceLoss].
        full_state_dict: Likewise.

    Examples:
        >>> tc.nn.ShardedCosFaceLoss(num_classes=10, embedding_size=4).local_classes
        range(0, 10)
    """

    @_with_options_of(CosFaceLoss)
    def __init__(
        self, *args: Any, process_group: dist.ProcessGroup | None = None, full_state_dict: bool = True, **options: Any
    ) -> None:
        super().__init__(*args, process_group=process_group, full_state_dict=full_state_dict, **options)


def _prepare() -> None:
    check_wrappers()
    allow_in_foreach(ShardedTensor)
    register_hooks()


def _on_the_cpu(x: Tensor) -> Tensor:
    copied = x.detach().to("cpu", copy=True)
    return torch.nn.Parameter(copied, x.requires_grad) if isinstance(x, torch.nn.Parameter) else copied


def _distribute_weight(head: Sharded, state: dict[str, Tensor], prefix: str, _: object) -> None:
    if state.get(key := f"{prefix}weight", weight := head.weight) is weight:  # which it is under `keep_vars`
        return
    if not head._whole:
        state[key] = stored.saved(key, weight)
    elif not head.full_state_dict and head.sub_centers > 1:  # as in a distributed checkpoint of several ranks
        state[key] = head._by_class()


def _take_own_shard(head: Sharded, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    if not isinstance(saved := state.get(key := f"{prefix}weight"), Tensor):
        if head.sub_centers > 1 and not head.full_state_dict:
            raise ValueError(
                f"the state dict lacks {key}, which a choice of keys by their shapes drops: with full_state_dict=False "
                "sub-centres have an axis of their own. Keep the key, or set head.full_state_dict = True for this call"
            )
    elif not head._whole:
        state[key] = stored.restored(key, saved, head.weight)
        head.weight.note_load()
    elif saved.shape == head._by_class().shape:
        state[key] = saved.flatten(0, 1)


def _described(value: Any) -> str:
    """An array's first size is left out: it is the rank's own row count."""
    if isinstance(value, np.ndarray) and value.ndim:
        return "a NumPy array"
    if not isinstance(value, Tensor):
        return f"{float(value):.15g}" if checks.is_real(value) else str(value)
    shape = ", ".join(map(str, ["rows", *value.shape[1:]][: value.ndim]))
    tracked = value.requires_grad and torch.is_grad_enabled()
    return f"{XP.dtype(value)} [{shape}] {'with' if tracked else 'without'} a gradient"
