"""The margin loss with its classes split over the ranks of a process group."""

from __future__ import annotations  # a PyTorch built without torch.distributed lacks its types

import math
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from tricaffe.ops import checks
from tricaffe.ops.margin import spec as margin_spec
from tricaffe.ops.margin_loss import shards, spec
from tricaffe.ops.registry import PRIMITIVES

from .._dtensor import among, is_dtensor
from .._executor import common_device
from .._framework import XP, describe
from .._functions import autocast_type
from .._private import parameters_under_ddp
from ._sharded_collectives import agree, gather
from ._sharded_state import Layout, hook_optimizer

_OPTIONS = ("fallback", "straight_through", "sub_centers", "label_smoothing", "reduction")
_SETTINGS = ("num_classes", "embedding_size", *margin_spec.PARAMETERS, *_OPTIONS, "sample_rate")


class ShardedArcFaceLoss(torch.nn.Module):
    """`margin_cross_entropy` over the batches of all ranks, each of which owns the centres of some classes.

    Keep it beside the DistributedDataParallel backbone, not inside. Every rank must call it and run backward.
    Gradients are those of the mean over ranks of what each rank differentiates: the weight's as it stands, and the
    embeddings' once DistributedDataParallel has averaged them.

    With `sample_rate` below 1, a training step uses the batch's classes and random others, that share of each shard in
    all (Partial FC). The rest get a zero gradient, so the optimiser's momentum and weight decay still move them.
    """

    __jit_unused_properties__ = ["local_classes", "_group", "_layout"]  # noqa: RUF012

    def __init__(
        self,
        num_classes: int,
        embedding_size: int,
        margin: float | Tensor = 0.5,
        *,
        cos_margin: float | Tensor = 0.0,
        scale: float | Tensor = 64.0,
        fallback: str = "linear",
        straight_through: bool = False,
        sub_centers: int = 1,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        sample_rate: float = 1.0,
        process_group: dist.ProcessGroup | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError("ShardedArcFaceLoss needs torch.distributed.init_process_group to be called first")
        if not (process_group is None or isinstance(process_group, dist.ProcessGroup)):
            raise TypeError(f"process_group must be a ProcessGroup that this rank is in, got {process_group!r}")
        self.num_classes = checks.integer("num_classes", num_classes)
        self.embedding_size = checks.integer("embedding_size", embedding_size)
        self.margin, self.cos_margin, self.scale = margin, cos_margin, scale
        self.fallback, self.straight_through, self.sub_centers = fallback, straight_through, sub_centers
        self.label_smoothing, self.reduction, self.sample_rate = label_smoothing, reduction, sample_rate
        self.process_group = process_group

        self._options()
        checks.within("num_classes", num_classes, 1, spec.MOST_CENTRES // sub_centers * self._group.size())
        checks.within("embedding_size", embedding_size, 1, spec.MOST_DEPTH)
        margin_spec.parameters(XP, torch.empty(0), margin_spec.Values(margin, cos_margin, scale))
        self._split = shards.Split(self.num_classes, -(-self.num_classes // self._group.size()))
        rows = len(self.local_classes) * sub_centers
        self.weight = torch.nn.Parameter(torch.empty(rows, embedding_size, device=device, dtype=dtype))
        checks.dtype("weight", describe(self.weight))
        self.reset_parameters()
        self._hook_state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_hooked" not in state:
            self._hook_state_dict()

    @property
    def local_classes(self) -> range:
        """The classes whose centres are this rank's `weight`."""
        first = self._group.rank() * self._split.size
        return range(self.num_classes)[first : first + self._split.size]

    def reset_parameters(self) -> None:
        """Ranks are often seeded alike, and their classes must not start at the same centres."""
        if not self.weight.is_meta:
            seed = int(torch.randint(2**62, (), device="cpu")) + self._group.rank()
            torch.nn.init.normal_(
                self.weight, std=0.01, generator=torch.Generator(self.weight.device).manual_seed(seed)
            )

    def shard_optimizer_state(self, optimizer: torch.optim.Optimizer) -> None:
        """Mark the weight's state as sharded in `optimizer`'s state dicts. Call it once, before any checkpoint."""
        hook_optimizer(optimizer, self.weight, self._layout)

    @torch.jit.unused
    def forward(
        self,
        embeddings: Tensor,
        labels: Tensor,
        *,
        margin: float | Tensor | None = None,
        cos_margin: float | Tensor | None = None,
    ) -> Tensor:
        """The mean or sum over all ranks' rows, or this rank's rows for "none". Labels count over all classes.

        A margin given here, one value or one per row of this rank, replaces the module's for this call.
        """
        given = zip(margin_spec.PARAMETERS, (margin, cos_margin, None), strict=True)
        values = [getattr(self, name) if x is None else x for name, x in given]
        # The hosts' exchange cannot be traced.
        loss = torch.compiler.disable(self._loss) if torch.compiler.is_compiling() else self._loss
        return loss(embeddings, labels, values)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and is_dtensor(value):  # FSDP would mix up the ranks' shards
            raise TypeError("weight must be a plain tensor, got a DTensor; give it to fully_shard in ignored_params")
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={_described(getattr(self, name))}" for name in (*_SETTINGS, "local_classes"))

    @property
    def _group(self) -> Any:
        """The default group is looked up each time, which keeps the module copyable."""
        return dist.group.WORLD if self.process_group is None else self.process_group

    @property
    def _layout(self) -> Layout:
        return Layout(self._group, self._split, self.sub_centers, self.embedding_size)

    def _options(self, operands: str = "") -> spec.Options:
        if not 0 < checks.real("sample_rate", self.sample_rate) <= 1:
            raise ValueError(f"sample_rate must be above 0 and at most 1, got {self.sample_rate}")
        return spec.options(**{name: getattr(self, name) for name in _OPTIONS}, operands=operands)

    def _checked(self, embeddings: Tensor, labels: Tensor, values: list[Any]) -> dict[str, str]:
        """Check this rank's call, and return what all ranks must have in common."""
        if any(parameter is self.weight for parameter in parameters_under_ddp()):
            raise ValueError("ShardedArcFaceLoss must stay outside DistributedDataParallel, which mixes up its shards")
        if among([embeddings, labels, *values]):
            raise TypeError("ShardedArcFaceLoss takes this rank's rows as plain tensors, got a DTensor: use to_local()")
        options = self._options()
        checks.shape("weight", describe(self.weight), len(self.local_classes) * self.sub_centers, self.embedding_size)
        one_class = self.weight.new_empty(self.sub_centers, self.embedding_size)  # a shard may have none
        inputs = shards.checked(XP, embeddings, one_class, labels, margin_spec.Values(*values), options)
        common_device(PRIMITIVES["margin_cross_entropy"], inputs)
        if checks.value_checks_on(default=labels.is_cpu):
            margin_spec.verify_labels(np.from_dlpack(labels.cpu()), self.num_classes)
        facts = {name: getattr(self, name) for name in (*_SETTINGS, "training")}
        facts |= {"embeddings": embeddings, "weight": one_class.requires_grad_(self.weight.requires_grad)}
        facts |= dict(zip(margin_spec.PARAMETERS, values, strict=True))
        return {name: _described(x) for name, x in facts.items()}

    def _loss(self, embeddings: Tensor, labels: Tensor, values: list[Any]) -> Tensor:
        group, split = self._group, self._split
        facts: dict[str, str] | Exception
        try:
            facts = self._checked(embeddings, labels, values)
        except (TypeError, ValueError) as error:
            facts = error
        agree(group, facts)

        rank, ranks, rows = group.rank(), group.size(), len(embeddings)
        embeddings, options = shards.widened(XP, embeddings, self._options(autocast_type(embeddings)))
        # Backward divides by `ranks` on the way to the weight, and undoes that where DDP will average.
        embeddings = gather(embeddings, group, ranks)
        values = [self._for_all_rows(x) for x in values]
        labels = gather(margin_spec.signed_labels(XP, labels, split.classes), group)
        weight, local, classes = self._sampled(shards.local_labels(XP, labels, split, rank))
        statistics = shards.statistics(XP, embeddings, weight, local, values, options, classes)
        losses = shards.combined(XP, gather(statistics[None], group, 1 / ranks), labels, split, options)
        if self.reduction == "none":
            return losses[rank * rows : (rank + 1) * rows]
        return losses.sum() / shards.counted(XP, labels, split.classes).clamp(min=1) if options.mean else losses.sum()

    def _for_all_rows(self, value: float | Tensor) -> float | Tensor:
        """A learnt 0-d value gets its whole gradient on every rank, which is right with or without DDP's averaging."""
        if not isinstance(value, Tensor) or not (value.ndim or value.requires_grad):
            return value
        wide = value.to(self.weight.device, torch.promote_types(value.dtype, torch.float32))
        everyone = gather(wide.reshape(-1), self._group, self._group.size())
        return everyone if value.ndim else everyone.mean()

    def _sampled(self, labels: Tensor) -> tuple[Tensor, Tensor, int]:
        """The centres in use, the local labels among them, and the number of classes in use on all ranks.

        A sample has room for a class per row, so its size does not depend on the labels and the host need not wait.
        """
        if self.sample_rate == 1 or not self.training:
            return self.weight, labels, self.num_classes
        counts = [self._split.count(rank) for rank in range(self._group.size())]
        sizes = [min(count, max(math.ceil(self.sample_rate * count), len(labels))) for count in counts]
        count, size = counts[self._group.rank()], sizes[self._group.rank()]
        if size == count:
            return self.weight, labels, sum(sizes)
        here = (labels >= 0) & (labels < count)
        priority = torch.rand(count + 1, dtype=torch.float32, device=labels.device)
        priority.scatter_(0, torch.where(here, labels, count), 2.0)
        chosen = priority[:count].topk(size, sorted=False).indices.sort().values
        centres = self.weight.unflatten(0, (count, self.sub_centers)).index_select(0, chosen).flatten(0, 1)
        return centres, torch.where(here, torch.searchsorted(chosen, labels), labels), sum(sizes)

    def _hook_state_dict(self) -> None:
        self.register_state_dict_post_hook(_distribute_weight)
        self.register_load_state_dict_pre_hook(_take_own_shard)
        self._hooked = True


def _distribute_weight(head: ShardedArcFaceLoss, state: dict[str, Tensor], prefix: str, _: object) -> None:
    if state[f"{prefix}weight"] is not head.weight:  # which it is under `keep_vars`
        state[f"{prefix}weight"] = head._layout.distributed(head.weight.detach())


def _take_own_shard(head: ShardedArcFaceLoss, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    if isinstance(state.get(key := f"{prefix}weight"), Tensor):
        state[key] = head._layout.local(key, state[key])


def _described(value: Any) -> str:
    if not isinstance(value, Tensor):
        return f"{float(value):.15g}" if checks.is_real(value) else str(value)
    tracked = value.requires_grad and torch.is_grad_enabled()
    return f"{XP.dtype(value)} {list(value.shape)} {'with' if tracked else 'without'} a gradient"
