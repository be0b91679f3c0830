"""The loss modules whose classes are split over the ranks of a process group."""

from __future__ import annotations  # a PyTorch built without torch.distributed lacks its types

import copy
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from tricaffe.ops import checks
from tricaffe.ops.cosines.spec import MOST_CENTRES
from tricaffe.ops.margin import spec as margin_spec
from tricaffe.ops.margin.spec import Fallback
from tricaffe.ops.margin_loss import shards
from tricaffe.ops.margin_loss.spec import LossReduction
from tricaffe.ops.registry import PRIMITIVES
from tricaffe.ops.top_k import spec as top_k_spec

from ..._dtensor import among
from ..._executor import common_device
from ..._framework import XP, describe, untraced
from ..._private import allow_in_foreach, check_wrappers
from ..._shards import state as stored
from ..._shards.collectives import Own, agree, digest, exchange, gather_rows
from ..._shards.gathered import Gathered, Link
from ..._shards.tensor import ShardedTensor, own_rows, shard_in_place
from ..._shards.wrapper import Layout
from .base import NO_RULE, VALUES, Head
from .classes import move_centres
from .gradient import watch_sharded
from .guards import adopt, check_distinct, fingerprint, register_hooks
from .losses import ArcFaceLoss, CosFaceLoss, CurricularFaceLoss
from .peers import Ranks


class Sharded(Head):
    """What a head gains when each rank holds some of its classes."""

    __jit_unused_properties__ = ["curricular", "local_classes", "_group"]  # noqa: RUF012

    if TYPE_CHECKING:  # hidden from TorchScript
        process_group: dist.ProcessGroup | None
        full_state_dict: bool
        weight: Any

    def __init__(self, **options: Any) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                f"{type(self).__name__} needs torch.distributed.init_process_group to be called first. "
                "In Lightning, build it in configure_model(), and have that called before StochasticWeightAveraging "
                "copies the model. With accelerate or the Trainer, build it after the Accelerator or TrainingArguments"
            )
        if not ((group := options["process_group"]) is None or isinstance(group, dist.ProcessGroup)):
            raise TypeError(f"process_group must be a ProcessGroup that this rank is in, got {group!r}")
        _prepare()
        Head.__init__(self, **options)
        self._options = tuple(name for name in self._options if name != "process_group")
        self._hook_state_dict()
        self._compared = True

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
        _prepare()
        super().__setstate__({name: value for name, value in state.items() if name != "_unsaved"})
        if "_hooked" not in state:
            self._hook_state_dict()
        if isinstance(self.weight, ShardedTensor):
            self._layout = self.weight.sharding
        else:  # a pickle holds a plain shard
            self._layout = Layout(self.process_group, self._split, self.full_state_dict)
            self._compared = False  # whether a call has found the ranks' shards to differ
            shard_in_place(self.weight, self.weight.data, self._layout, self.num_classes * self.sub_centers)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and isinstance(value, torch.nn.Parameter) and hasattr(self, "weight"):
            rows = self.weight.adopted(value)  # which checks it
            if rows is not value:
                shard_in_place(value, rows.local, self._layout, len(rows))
        elif name == "full_state_dict":
            value = checks.flag(name, value)
            if hasattr(self, "_layout"):
                self._layout.full = value
        super().__setattr__(name, value)

    def _hook_state_dict(self) -> None:
        self.register_state_dict_post_hook(_distribute_weight)
        self.register_load_state_dict_pre_hook(_take_own_shard)
        self._hooked = True

    def _new_weight(self, classes: int, device: torch.device | str | None, dtype: torch.dtype | None) -> Tensor:
        checks.within("num_classes", classes, 1, MOST_CENTRES // self.sub_centers * self._group.size())
        self._split = shards.Split(classes, -(-classes // self._group.size()))
        self._layout = Layout(self.process_group, self._split, self.full_state_dict)
        local = torch.empty(len(self.local_classes) * self.sub_centers, self.embedding_size, device=device, dtype=dtype)
        return ShardedTensor(local, self._layout, classes * self.sub_centers)

    @property
    def local_classes(self) -> range:
        """The classes whose centres this rank holds, in `weight.to_local()`."""
        first = self._group.rank() * self._split.size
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
        head.weight = torch.nn.Parameter(stored.gathered("unsharded", self.weight), self.weight.requires_grad)
        if self.curricular:
            head.t = _on_the_cpu(self.t)
        return head.train(self.training)

    def top_k(self, embeddings: Tensor, k: int = 1, exclude: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Find the `k` nearest of all classes to each of this rank's rows. Every rank must call it.

        Args:
            embeddings: This rank's rows, as floats of shape `[B, embedding_size]`. B may differ between ranks, and may
                be 0.
            k: How many classes to return per row, from 1 to 2,048 and at most the number of classes.
            exclude: For each of those rows, a class that it may not choose, or a negative number. If one rank gives
                it, all must.

        Returns:
            `(cosines, classes)`, each of shape `[B, k]`, with the nearest class first.
        """
        return untraced(self._top_k)(embeddings, k, exclude)

    def logits(self, embeddings: Tensor) -> Tensor:
        """Raise, since no rank holds all classes. Use `unsharded()` instead.

        Args:
            embeddings: Not used.

        Returns:
            Nothing.
        """
        raise NotImplementedError("a sharded head has no logits: use top_k, or unsharded()")

    def _runs_eagerly(self) -> bool:
        """The hosts' exchange cannot be traced."""
        return True

    def _run(self, embeddings: Tensor, labels: Tensor, values: list[Any], return_stats: bool) -> list[Tensor]:
        peers = self._agreed("forward", self._checked_loss, embeddings, labels, values, return_stats)
        options = self._checked_options(embeddings, return_stats)
        # A sample is a copy, so its backward does not need the weight to stay as it is.
        rows = own_rows(weight := self.weight, must_stay=not (self.training and self.sample_rate < 1))
        watch_sharded(weight, rows)
        return self._step(peers, options, embeddings, rows, labels, *values)

    def _top_k(self, embeddings: Tensor, k: int, exclude: Tensor | None) -> tuple[Tensor, Tensor]:
        peers = self._agreed("top_k or predict", self._checked_top_k, embeddings, k, exclude)
        embeddings = gather_rows(embeddings.detach(), self._group, peers.rows)
        if exclude is not None:
            exclude = margin_spec.signed_labels(XP, exclude.flatten(), self.num_classes)
            exclude = gather_rows(exclude, self._group, peers.rows)
        options = top_k_spec.options(k, self.sub_centers)
        return shards.nearest(XP, peers.shard, embeddings, self.weight.local, exclude, options)

    def _checked_classes(self, classes: Any) -> Tensor:
        def checked() -> dict[str, Any]:
            wanted = Head._checked_classes(self, classes)
            summary = f"{len(wanted)} classes with the digest {digest(wanted.numpy().tobytes()):x}"
            return {"num_classes": self.num_classes, "weight": self._stand_in(), "classes": summary}

        self._agreed("with_classes", checked)
        return super()._checked_classes(classes)

    def _move_centres(self, head: Self, classes: Tensor) -> None:
        group, (old, new) = self._group, (self._by_class(x.weight.local) for x in (self, head))
        move_centres(
            old, new, classes, self._split.size, group.rank(), group.size(), functools.partial(exchange, group)
        )

    def _stand_in(self, *arguments: Any) -> Tensor:
        """After the checks that every call needs: one class like the weight's, since a shard may have none."""
        if among(arguments):
            raise TypeError("a sharded head takes this rank's rows as plain tensors, got a DTensor: use to_local()")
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
        facts = {"k": options.k, "num_classes": self.num_classes, "sub_centers": self.sub_centers}
        return facts | {
            "embeddings": embeddings.detach(),
            "weight": weight,
            "exclude": None if exclude is None else "a tensor",
        }

    def _agreed(self, call: str, checked: Callable[..., dict[str, Any]], *arguments: Any) -> Ranks:
        """`checked` checks this rank's call, and gives what all ranks must have in common."""
        facts: dict[str, str] | Exception
        try:
            found = checked(*arguments)
            facts = {name: _described(x) for name, x in found.items()}
            own = Own(len(found.get("embeddings", ())), 0 if self._compared else fingerprint(self.weight.local))
        except (TypeError, ValueError) as error:
            facts, own = error, Own()
        everyone = agree(self._group, call, facts, own)
        check_distinct([x.fingerprint for x in everyone])
        self._compared = True
        return Ranks(self._group, self._split, [x.rows for x in everyone])


class ShardedArcFaceLoss(Sharded, ArcFaceLoss):
    """The ArcFace loss over the batches of all ranks, each of which owns the centres of some classes.

    It trains as [`ArcFaceLoss`][tricaffe.torch.nn.ArcFaceLoss] does on all ranks' rows together, beside
    `DistributedDataParallel` or inside it. Every rank must call it, with its own rows, and run backward. Their number
    may differ between ranks, and may be 0. Labels count over all classes.

    At most one of `inter_top_k`, `inter_filter`, `curriculum` and `curricular` may be on. The function
    [`margin_cross_entropy`][tricaffe.torch.margin_cross_entropy] describes the options in full.

    Args:
        num_classes: The number of classes on all ranks together.
        embedding_size: The length D of an embedding.
        margin: The angle added at the label, in radians.
        cos_margin: What is then subtracted from the label's cosine, as in CosFace.
        scale: The factor that turns cosines into logits.
        fallback: What replaces `cos(θ + margin)` at large angles.
        straight_through: Whether backward treats the margin as a constant offset, as insightface does.
        sub_centers: The number of centres per class, from 1 to 64.
        label_smoothing: The share of the target, from 0 to 1, that is spread evenly over the classes.
        reduction: `"mean"` or `"sum"` over the rows of all ranks, or `"none"` for a loss per row of this rank.
        inter_top_k: How many of each row's nearest other classes get `inter_margin`, from 0 to 32.
        inter_margin: The angle, in radians, by which those classes are moved nearer.
        inter_filter: Another class's cosine counts as 0 if it is above this.
        curriculum: CurricularFace's `t`, or `None` to turn that rule off.
        curricular: Whether to train as CurricularFace, with a buffer `t` that follows the label cosines of all ranks.
        sample_rate: The share of each shard that a training step uses, above 0 and at most 1 (Partial FC). The sample
            holds the batch's classes and random others. The rest get a zero gradient.
        sparse_grad: Whether a sampled step gives `weight` a sparse gradient, which `tc.optim`'s optimisers take.
        process_group: The ranks that share the classes, or `None` for all ranks.
        full_state_dict: Whether `state_dict()`, of the head and of its optimiser, gathers all classes on the CPU, for
            `torch.save`. Every rank must then call it. Otherwise it holds `DTensor`s, for a distributed checkpoint.
        device: The device of `weight`.
        dtype: The float type of `weight`.

    Attributes:
        weight: The centres, a sharded parameter of shape `[num_classes * sub_centers, embedding_size]`. Its
            `to_local()` gives this rank's rows, those of `local_classes`.

    Raises:
        RuntimeError: If `torch.distributed` has not been initialised.
        TypeError: If an option has the wrong type.
        ValueError: If an option is out of range.

    Examples:
        >>> import torch.distributed as dist
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # a group of one
        >>> head = tc.nn.ShardedArcFaceLoss(num_classes=10, embedding_size=4)
        >>> head(torch.randn(2, 4), torch.tensor([3, 7])).backward()
        >>> head.local_classes, head.weight.grad.shape
        (range(0, 10), torch.Size([10, 4]))
        >>> dist.destroy_process_group()
    """

    def __init__(
        self,
        num_classes: int,
        embedding_size: int,
        margin: float | Tensor = 0.5,
        *,
        cos_margin: float | Tensor = 0.0,
        scale: float | Tensor = 64.0,
        fallback: Fallback = "linear",
        straight_through: bool = False,
        sub_centers: int = 1,
        label_smoothing: float = 0.0,
        reduction: LossReduction = "mean",
        inter_top_k: int = 0,
        inter_margin: float | Tensor = 0.06,
        inter_filter: float = 0.0,
        curriculum: float | Tensor | None = None,
        curricular: bool = False,
        sample_rate: float = 1.0,
        sparse_grad: bool = False,
        process_group: dist.ProcessGroup | None = None,
        full_state_dict: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        Sharded.__init__(
            self,
            num_classes=num_classes,
            embedding_size=embedding_size,
            margin=margin,
            cos_margin=cos_margin,
            scale=scale,
            fallback=fallback,
            straight_through=straight_through,
            sub_centers=sub_centers,
            label_smoothing=label_smoothing,
            reduction=reduction,
            inter_top_k=inter_top_k,
            inter_margin=inter_margin,
            inter_filter=inter_filter,
            curriculum=curriculum,
            curricular=curricular,
            sample_rate=sample_rate,
            sparse_grad=sparse_grad,
            process_group=process_group,
            full_state_dict=full_state_dict,
            device=device,
            dtype=dtype,
        )


class ShardedCosFaceLoss(Sharded, CosFaceLoss):
    """The CosFace loss over the batches of all ranks, each of which owns the centres of some classes.

    It trains as [`CosFaceLoss`][tricaffe.torch.nn.CosFaceLoss] does on all ranks' rows together, beside
    `DistributedDataParallel` or inside it. Every rank must call it, with its own rows, and run backward. Their number
    may differ between ranks, and may be 0. Labels count over all classes.

    At most one of `inter_top_k`, `inter_filter` and `curriculum` may be on. The function
    [`margin_cross_entropy`][tricaffe.torch.margin_cross_entropy] describes the options in full.

    Args:
        num_classes: The number of classes on all ranks together.
        embedding_size: The length D of an embedding.
        margin: What is subtracted from the label's cosine.
        scale: The factor that turns cosines into logits.
        sub_centers: The number of centres per class, from 1 to 64.
        label_smoothing: The share of the target, from 0 to 1, that is spread evenly over the classes.
        reduction: `"mean"` or `"sum"` over the rows of all ranks, or `"none"` for a loss per row of this rank.
        inter_top_k: How many of each row's nearest other classes get `inter_margin`, from 0 to 32.
        inter_margin: The angle, in radians, by which those classes are moved nearer.
        inter_filter: Another class's cosine counts as 0 if it is above this.
        curriculum: CurricularFace's `t`, or `None` to turn that rule off.
        sample_rate: The share of each shard that a training step uses, above 0 and at most 1 (Partial FC). The sample
            holds the batch's classes and random others. The rest get a zero gradient.
        sparse_grad: Whether a sampled step gives `weight` a sparse gradient, which `tc.optim`'s optimisers take.
        process_group: The ranks that share the classes, or `None` for all ranks.
        full_state_dict: Whether `state_dict()`, of the head and of its optimiser, gathers all classes on the CPU, for
            `torch.save`. Every rank must then call it. Otherwise it holds `DTensor`s, for a distributed checkpoint.
        device: The device of `weight`.
        dtype: The float type of `weight`.

    Attributes:
        weight: The centres, a sharded parameter of shape `[num_classes * sub_centers, embedding_size]`. Its
            `to_local()` gives this rank's rows, those of `local_classes`.

    Raises:
        RuntimeError: If `torch.distributed` has not been initialised.
        TypeError: If an option has the wrong type.
        ValueError: If an option is out of range.

    Examples:
        >>> import torch.distributed as dist
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # a group of one
        >>> head = tc.nn.ShardedCosFaceLoss(num_classes=10, embedding_size=4)
        >>> head(torch.randn(2, 4), torch.tensor([3, 7])).backward()
        >>> head.local_classes, head.weight.grad.shape
        (range(0, 10), torch.Size([10, 4]))
        >>> dist.destroy_process_group()
    """

    def __init__(
        self,
        num_classes: int,
        embedding_size: int,
        margin: float | Tensor = 0.35,
        *,
        scale: float | Tensor = 64.0,
        sub_centers: int = 1,
        label_smoothing: float = 0.0,
        reduction: LossReduction = "mean",
        inter_top_k: int = 0,
        inter_margin: float | Tensor = 0.06,
        inter_filter: float = 0.0,
        curriculum: float | Tensor | None = None,
        sample_rate: float = 1.0,
        sparse_grad: bool = False,
        process_group: dist.ProcessGroup | None = None,
        full_state_dict: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        Sharded.__init__(
            self,
            num_classes=num_classes,
            embedding_size=embedding_size,
            margin=margin,
            scale=scale,
            sub_centers=sub_centers,
            label_smoothing=label_smoothing,
            reduction=reduction,
            inter_top_k=inter_top_k,
            inter_margin=inter_margin,
            inter_filter=inter_filter,
            curriculum=curriculum,
            sample_rate=sample_rate,
            sparse_grad=sparse_grad,
            process_group=process_group,
            full_state_dict=full_state_dict,
            device=device,
            dtype=dtype,
        )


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
    if not head.full_state_dict:
        state[key] = stored.distributed(weight)
        return
    whole = stored.gathered(f"state_dict, for {key}", weight)
    state[key] = whole if whole.is_meta else Gathered.of(whole, Link(whole, weight))


def _take_own_shard(head: Sharded, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    if isinstance(state.get(key := f"{prefix}weight"), Tensor):
        state[key] = stored.restored(key, state[key], head.weight)


def _described(value: Any) -> str:
    """An array's first size is left out: it is the rank's own row count."""
    if isinstance(value, np.ndarray) and value.ndim:
        return "a NumPy array"
    if not isinstance(value, Tensor):
        return f"{float(value):.15g}" if checks.is_real(value) else str(value)
    shape = ", ".join(map(str, ["rows", *value.shape[1:]][: value.ndim]))
    tracked = value.requires_grad and torch.is_grad_enabled()
    return f"{XP.dtype(value)} [{shape}] {'with' if tracked else 'without'} a gradient"
