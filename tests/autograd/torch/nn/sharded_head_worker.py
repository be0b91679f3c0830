"""sharded_worker.py's checks, and those of what a recipe needs around the loss. These compare with reference.py."""

import copy
import functools
import math
import os
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from bench.gpu import cuda
from tests.support import reference
from tricaffe.torch import optim
from tricaffe.torch.nn import ArcFaceLoss, ShardedArcFaceLoss
from tricaffe.torch.nn._heads import classes as moving

from .sharded_worker import DEPTH, EXACT, ROWS, Checks, run_ranks


class HeadChecks(Checks):
    def uneven(self, *counts):
        """The first ranks get these row counts, and the last rank all other rows."""
        counts = [*counts, *[ROWS] * self.ranks][: self.ranks - 1]
        counts.append(self.ranks * ROWS - sum(counts))
        first = sum(counts[: self.rank])
        return mock.patch.object(self, "rows", slice(first, first + counts[self.rank]))

    def same_rows(self, actual, expected):
        assert_close([x.cpu() for x in actual], [x[self.rows] for x in expected], equal_nan=True, **EXACT)

    def everyones(self, value):
        values = [None] * self.ranks
        dist.all_gather_object(values, value)
        return values

    def step(self, head, embeddings, weight, labels, **options):
        """Losses, stats and gradients with per-row margins, over the classes that got a gradient if it samples."""
        margin, upstream = (torch.rand(len(labels), dtype=torch.float64) for _ in range(2))
        leaves = embeddings, margin.requires_grad_(), weight
        own = self.own(embeddings), self.own(margin), head.weight
        loss, stats = head(own[0], self.own(labels)[:, None], margin=own[1], return_stats=True)
        grads = torch.autograd.grad((loss * self.own(upstream)).sum() * self.ranks, own)

        used = self.whole(head, grads[2]).reshape(head.num_classes, -1).any(1) | (head.sample_rate == 1)
        assert used.all() == (head.sample_rate == 1)
        centres, subs = weight[used.repeat_interleave(head.sub_centers)], head.sub_centers
        among_used = torch.where(labels >= 0, used.cumsum(0)[labels.clamp(min=0)] - 1, -1)
        expected = reference.margin_cross_entropy(embeddings, centres, among_used, margin, **options)
        wanted = torch.autograd.grad((expected * upstream).sum(), leaves)
        *cosines, rivals = reference.stats(embeddings, centres, among_used, subs)
        rivals = torch.where(rivals < 0, -1, used.nonzero()[rivals, 0])
        assert not any(x.requires_grad for x in stats)
        self.same_rows((loss, *stats), (expected, *cosines, rivals))
        self.same_rows(grads[:2], [self.ranks * x for x in wanted[:2]])
        self.same(grads[2], self.shard(head, wanted[2]))

    def rules(self):
        for classes, rate, rule in (
            (23, 1, {"inter_top_k": 5, "inter_margin": 0.3, "sub_centers": 2, "label_smoothing": 0.1}),
            (4, 1, {"inter_top_k": 5, "inter_margin": 0.3}),  # on three ranks, the last has no class
            (1, 1, {"inter_top_k": 1}),
            (23, 1, {"inter_filter": 0.2}),
            (20 * self.ranks * self.ranks, 0.3, {"inter_top_k": 3, "inter_margin": 0.3}),
        ):
            problem = self.problem(classes, rule.get("sub_centers", 1))
            options = {"scale": 8.0, "reduction": "none", **rule}
            with self.uneven(5, 0), torch.random.fork_rng([]):
                head = self.head(problem[1], sample_rate=rate, **options)
                self.step(head, *problem, **options)

    def curriculum(self):
        for classes in (4, 23):
            embeddings, weight, labels = problem = self.problem(classes, 2)
            options = {"scale": 8.0, "reduction": "none", "sub_centers": 2}
            head = ShardedArcFaceLoss(
                classes, DEPTH, curricular=True, device=self.device, dtype=weight.dtype, **options
            )
            assert head.state_dict()["t"] == 0
            head.load_state_dict({"weight": weight.detach(), "t": torch.tensor(0.5)})
            t = 0.99 * 0.5 + 0.01 * reference.stats(*problem, 2)[0].nanmean().item()
            with self.uneven(0, 7):
                self.step(head, *problem, curriculum=t, **options)
                self.step(head.eval(), *problem, curriculum=t, **options)
            own = self.own(embeddings)
            first = head(own, self.own(labels))
            head.train()(own, self.own(labels * 0 - 1))
            head(own.detach() * (math.nan if self.rank == 0 else 1), self.own(labels))
            assert head.t.item() == pytest.approx(t, rel=1e-12)
            (first + head(own, self.own(labels))).sum().backward()  # t has moved since the first
        head.bfloat16().t.fill_(0.5)
        head(own, self.own(labels))
        assert head.t.item() == pytest.approx(t, abs=1e-4)
        head.reset_parameters()
        assert head.t == 0
        with pytest.raises(ValueError, match="at most one rule"):
            ShardedArcFaceLoss(5, DEPTH, curricular=True, inter_top_k=2)

    def row_counts(self):
        for counts in ((0, 0), (ROWS * self.ranks, 0), (1, 6)):
            embeddings, weight, labels = self.problem(23)
            head, expected = self.head(weight), reference.margin_cross_entropy(embeddings, weight, labels)
            expected.backward()
            with self.uneven(*counts):
                own = self.own(embeddings)
                loss = head(own, self.own(labels), margin=torch.full((len(own),), 0.5).numpy())
                loss.backward()
                self.same(loss, expected)
                self.same(own.grad, self.ranks * embeddings.grad[self.rows])
                self.same(head.weight.grad, self.shard(head, weight.grad))
        loss, stats = head(own[:0], self.own(labels)[:0], return_stats=True)
        assert [x.shape for x in (*stats, head.predict(own[:0]))] == [(0,)] * 4

    def nearest(self):
        """With a tie across shards, a NaN centre, a NaN embedding and a bad label."""
        for classes, subs, k in ((23, 2, 13), (4, 1, 4)):
            embeddings, weight, labels = (x.detach() for x in self.problem(classes, subs))
            tied, spoilt = (4, 5) if self.ranks > 1 else (0, 1)  # on the second rank, if there is one
            weight[0] = weight[-1] = embeddings[2] = embeddings[tied] = torch.eye(DEPTH)[0]
            weight[subs], embeddings[spoilt], labels[tied], labels[-1] = math.nan, math.nan, 2, classes
            labels[labels == 1] = 2
            head = self.head(weight, sub_centers=subs)
            expected = reference.cosine_top_k(embeddings, weight, k, subs)
            assert expected[1][2, :2].tolist() == [0, classes - 1]
            stats = reference.stats(embeddings, weight, labels % classes - classes * (labels < 0), subs)
            for x, value in zip(stats, (math.nan, math.nan, -1), strict=True):
                x[-1] = value
            with self.uneven(3, 0):
                own = self.own(embeddings)
                self.same_rows(head.top_k(own.requires_grad_(), k), expected)
                self.same_rows([torch.compile(head.predict, backend="eager")(own)], [expected[1][:, 0]])
                with mock.patch.dict(os.environ, {"TRICAFFE_CHECK": "0"}):
                    self.same_rows(head(own, self.own(labels), return_stats=True)[1], stats)
                    exclude = torch.cat([labels[:1] - 9, expected[1][1:-1, 0], labels[-1:]])
                    others = reference.cosine_top_k(embeddings, weight, k, subs, exclude)
                    others[0][-1], others[1][-1] = math.nan, -1
                    self.same_rows(head.top_k(own, k, self.own(exclude)), others)

    def other_classes(self):
        """In rounds of two classes for each rank. Some old and some new shards are empty."""
        entries = dict.fromkeys(("CPU_ENTRIES", "DEVICE_ENTRIES"), 4 * DEPTH * self.ranks)
        for classes, dtype, wanted in (
            (23, torch.float64, [*range(22, 2, -1), -1, 5, 5, -1, 0, -1, -1, -1]),
            (23, torch.bfloat16, [22]),
            (1, torch.float64, [0] * 6),
        ):
            embeddings, weight, labels = self.problem(classes, 2)
            head = self.head(weight, dtype, sub_centers=2, margin=0.3, full_state_dict=True)
            with mock.patch.multiple(moving, **entries):
                new = head.with_classes(wanted)
            old, centres = (self.whole(x, x.weight).unflatten(0, (-1, 2)) for x in (head, new))
            kept = torch.tensor(wanted) >= 0
            assert torch.equal(old.flatten(0, 1), weight.to(dtype)) and torch.equal(centres[kept], old[wanted][kept])
            fresh = centres[~kept].flatten(0, 1)
            assert len(fresh.unique(dim=0)) == len(fresh) and (kept.all() or 0.007 < fresh.std() < 0.013)
            assert torch.equal(new.state_dict()["weight"], centres.flatten(0, 1))
            labels = labels % len(wanted)
            expected = reference.margin_cross_entropy(
                embeddings, centres.flatten(0, 1).double(), labels, 0.3, sub_centers=2
            )
            self.same(new(self.own(embeddings), self.own(labels)), expected)

    def bfloat16_steps(self):
        """The same gradients give the one-device head's bits, under a scaler too."""
        for kind, lazy, fused in ((optim.SGD, True, True), (optim.SGD, False, False), (optim.AdamW, True, False)):
            embeddings, weight, labels = self.problem(40 * self.ranks + 1, 2)
            head = self.head(weight, torch.bfloat16, sub_centers=2, sample_rate=0.5, sparse_grad=True)
            whole = weight.detach().to(self.device, torch.bfloat16).requires_grad_()
            options = {"lr": 1e-3, "lazy": lazy, "fused": fused} | ({"momentum": 0.9} if kind is optim.SGD else {})
            ours, alone = kind(head.parameters(), **options), kind([whole], **options)
            scaler = torch.amp.GradScaler(self.device.type, init_scale=4.0)
            for _ in range(3):
                ours.zero_grad()
                scaler.scale(head(self.own(embeddings, torch.bfloat16), self.own(labels))).backward()
                grad = head.weight.grad.to_local()
                first = 2 * head.local_classes.start
                rows, values = self.whole(head, grad.indices()[0] + first), self.whole(head, grad.values() / 4)
                whole.grad = torch.sparse_coo_tensor(rows[None], values, whole.shape, check_invariants=True).to(
                    self.device
                )
                alone.step()
                scaler.step(ours)
                scaler.update()
            assert torch.equal(self.whole(head, head.weight), whole.cpu())
            assert not torch.equal(whole.cpu(), weight.bfloat16())
        head, grad = self.head(weight, torch.bfloat16, sub_centers=2), torch.ones_like(whole)
        alone = ArcFaceLoss(len(weight) // 2, weight.shape[1], sub_centers=2, device=self.device, dtype=torch.bfloat16)
        alone.load_state_dict({"weight": weight})
        for each in (head, alone):  # a dense gradient
            each.weight.grad = grad
            optim.AdamW(each.parameters(), 1e-5).step()
        assert torch.equal(self.whole(head, head.weight), alone.weight.cpu())
        assert not torch.equal(alone.weight.cpu(), weight.bfloat16())

    def odd_calls(self):
        embeddings, weight, labels = self.problem(23)
        head, own, own_labels = self.head(weight), self.own(embeddings), self.own(labels)
        loss, search = (lambda: head(own, own_labels)), (lambda: head.top_k(own, 2))
        change = functools.partial(head.with_classes, [0, 1])
        for call, odd_call, message in (
            (loss, search, "the call must be the same.*forward.*top_k"),
            (loss, lambda: head(own, own_labels, return_stats=True), "return_stats must be the same"),
            (loss, lambda: self.head(weight, inter_top_k=2)(own, own_labels), "inter_top_k must be the same"),
            (search, lambda: head.top_k(own, 3), "k must be the same"),
            (search, lambda: head.top_k(own, 2, own_labels), "exclude must be the same"),
            (search, lambda: head.top_k(own, 2, own_labels * 0 + 23), "exclude must be whole and below 23"),
            (change, lambda: head.with_classes([1, 0]), "classes must be the same on every rank"),
            (change, lambda: head.with_classes([0, 23]), "classes must be from -1 to 22, got 23 at index 1"),
            (search, lambda: head.top_k(own, 24), "k must be at most the number of classes, 23"),
            (search, lambda: head.top_k(own[:, :5], 2), "embeddings must have as many columns"),
        ):
            with pytest.raises(ValueError, match=message):
                odd_call() if self.rank == self.ranks - 1 else call()
        head.inter_top_k, head.inter_margin = 1, own[:, 0]
        with pytest.raises(ValueError, match=r"inter_margin must have shape \[\]"):
            loss()

    def lost_shards(self):
        """Formats 1 and 2 pickled a plain shard. Each rank must load its own."""
        embeddings, weight, labels = self.problem(6 * self.ranks)
        head, batch = self.head(weight), (self.own(embeddings), self.own(labels))

        def loaded(rows):
            state = copy.deepcopy(head).__getstate__()
            state["_parameters"]["weight"] = torch.nn.Parameter(rows.detach().to(self.device))
            (old := ShardedArcFaceLoss.__new__(ShardedArcFaceLoss)).__setstate__(state)
            return old

        self.same(loaded(self.shard(head, weight))(*batch), head(*batch).cpu())
        dist.barrier()
        with pytest.raises(ValueError, match="the same centres on ranks 0 and") if self.rank else nullcontext():
            loaded(weight[:6])
        with mock.patch.object(dist, "is_initialized", lambda: False):
            early = loaded(weight[:6])
        with pytest.raises(ValueError, match="the same centres on ranks 0 and"):
            early(*batch)

    def no_waiting_with_options(self):
        embeddings, weight, labels = self.problem(200 * self.ranks)
        for rule in ({"inter_top_k": 3}, {"inter_filter": 0.3}, {"curricular": True}):
            head = ShardedArcFaceLoss(len(weight), DEPTH, sample_rate=0.5, device=self.device, **rule)
            with self.uneven(1):
                own, own_labels = self.own(embeddings, torch.bfloat16), self.own(labels)
            for mode in ("default", "error"):
                cuda.set_sync_debug_mode(mode)
                head(own, own_labels, return_stats=True)[0].backward()
                head.top_k(own, 5)
            cuda.set_sync_debug_mode("default")


if __name__ == "__main__":
    run_ranks(HeadChecks)
