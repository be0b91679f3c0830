"""What a step of a head needs of the devices that hold its other classes. On one device, there are none."""

from __future__ import annotations  # a PyTorch built without torch.distributed lacks its types

import functools
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from tricaffe.ops import checks
from tricaffe.ops.cosines.spec import check_operands
from tricaffe.ops.margin import spec as margin_spec
from tricaffe.ops.margin_loss import shards, whole
from tricaffe.ops.margin_loss.spec import Inputs, Options

from ..._framework import XP, describe, is_portable
from ..._shards.collectives import gather, gather_rows, to_owners
from .sampling import Sample


class Alone:
    """One device holds all classes. The ranks of a DTensor's `mesh` each repeat its work."""

    index = 0

    def __init__(self, mesh: Any) -> None:
        self.mesh = mesh

    def gathered(self, inputs: Inputs, options: Options) -> tuple[Inputs, Options]:
        """All devices' rows, with labels that count from this device's first class."""
        return inputs, options

    def before_sampling(self, inputs: Inputs, sub_centers: int) -> tuple[Tensor, list[int]]:
        """Signed labels, and each device's class count. The op's own checks will see only the sample."""
        labels, device = inputs.labels, inputs.weight.device
        check_operands(describe(inputs.embeddings), describe(inputs.weight), sub_centers)
        checks.dtype("labels", describe(labels), checks.INTEGERS)
        checks.shape("labels", describe(labels), inputs.embeddings.shape[0])
        if labels.device != device:
            raise ValueError(f"labels must be on weight's device, {device}, got {labels.device}")
        classes = inputs.weight.shape[0] // sub_centers
        readable = not (torch.compiler.is_compiling() or is_portable() or labels.is_meta) and type(labels) is Tensor
        if readable and checks.value_checks_on(default=labels.is_cpu):
            margin_spec.verify_labels(np.from_dlpack(labels.cpu()), classes)
        return margin_spec.signed_labels(XP, labels, classes), [classes]

    def label_cosines(self, inputs: Inputs, sub_centers: int) -> tuple[Tensor, Tensor]:
        return whole.label_cosines(XP, inputs, sub_centers)

    def loss(self, inputs: Inputs, options: Options, rule: whole.Rule, reduction: str, sample: Sample) -> list[Tensor]:
        """The loss, then any stats."""
        result: Any = whole.loss(XP, inputs, options, rule, reduction)
        if not options.stats:
            return [result]
        loss, (*cosines, rival) = result
        return [loss, *cosines, rival if sample.chosen is None else torch.where(rival < 0, -1, sample.chosen[rival])]


class Ranks:
    """`Alone`'s methods, for one call in a process group whose ranks have these counts of `rows`."""

    mesh = None

    def __init__(self, group: dist.ProcessGroup, split: shards.Split, rows: list[int]) -> None:
        self.group, self.split, self.rows, self.index = group, split, rows, group.rank()
        owners = functools.partial(to_owners, group=group, rows=rows)
        self.shard = shards.Shard(split, self.index, lambda x: gather(x[None], group), owners)

    def gathered(self, inputs: Inputs, options: Options) -> tuple[Inputs, Options]:
        embeddings, options = shards.widened(XP, inputs.embeddings, options)
        # Backward divides by the number of ranks on the way to the weight, and undoes that where DDP will average.
        embeddings = gather_rows(embeddings, self.group, self.rows, len(self.rows))
        values = [self._for_all_rows(x, inputs.weight.device) for x in inputs.values]
        labels = margin_spec.signed_labels(XP, inputs.labels, self.split.classes)
        self.labels = gather_rows(labels, self.group, self.rows)
        local = shards.local_labels(XP, self.labels, self.split, self.index)
        return Inputs(embeddings, inputs.weight, local, *values), options

    def _for_all_rows(self, value: Tensor, device: torch.device) -> Tensor:
        """A learnt 0-d value gets its whole gradient on every rank, which is right with or without DDP's averaging."""
        if not (value.ndim or value.requires_grad):
            return value
        wide = value.to(device, torch.promote_types(value.dtype, torch.float32))
        if value.ndim:
            return gather_rows(wide, self.group, self.rows, len(self.rows))
        return gather(wide[None], self.group, len(self.rows)).mean()

    def before_sampling(self, inputs: Inputs, sub_centers: int) -> tuple[Tensor, list[int]]:
        return inputs.labels, [self.split.count(rank) for rank in range(len(self.rows))]

    def label_cosines(self, inputs: Inputs, sub_centers: int) -> tuple[Tensor, Tensor]:
        return shards.label_cosines(XP, self.shard, inputs, sub_centers)

    def loss(self, inputs: Inputs, options: Options, rule: whole.Rule, reduction: str, sample: Sample) -> list[Tensor]:
        shard, split, labels = self.shard._replace(chosen=sample.chosen), self.split, self.labels
        own = slice(sum(self.rows[: self.index]), sum(self.rows[: self.index + 1]))
        partial, *stats = shards.partial(XP, shard, whole.with_rule(XP, inputs, rule), options, rule, sample.classes)
        losses = shards.combined(XP, gather(partial[None], self.group, 1 / len(self.rows)), labels, split, options)
        loss = losses[own] if reduction == "none" else losses.sum()
        if options.mean:
            loss = loss / shards.counted(XP, labels, split.classes).clamp(min=1)
        return [loss, *(shards.combined_stats(XP, shard, whole.Stats(*stats), labels[own]) if stats else ())]
