"""Saving, loading, reading and changing a sharded head's classes, and the order of its collectives."""

import copy
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import tricaffe.torch as tc
from tests.support.pages import ROOT, python_blocks
from tricaffe.torch._shards import collectives, gathered

from .habit_worker import Branching, refused
from .loop_worker import LoopChecks, Model, adam
from .sharded_worker import DEPTH, EXACT, local, run_ranks, say


class ClassChecks(LoopChecks):
    def the_usual_save(self):
        model, path = Model(tc.nn.ShardedArcFaceLoss(7, DEPTH, sub_centers=2)), self.directory / f"last{self.rank}.pt"
        torch.save(model.state_dict(), path)
        saved, own = torch.load(path), model.state_dict()
        assert {name for name, x in saved.items() if x.shape == own[name].shape} == own.keys()
        assert torch.equal(saved["head.weight"], self.whole(model.head, model.head.weight))
        with pytest.raises(ValueError, match=r"the call must be the same.*state_dict"):
            model.head.predict(torch.ones(1, DEPTH)) if self.rank else torch.save(model.state_dict(), path)
        assert_close(torch.load(path), saved)
        model.head.full_state_dict = False
        own = model.state_dict()
        with pytest.raises(ValueError, match=r"lacks head\.weight, which a choice of keys by their shapes drops"):
            model.load_state_dict({name: x for name, x in saved.items() if x.shape == own[name].shape}, strict=False)

    def distributed_checkpoints(self):
        """With sub-centres, the two modes store different shapes, and a load in the other one raises."""
        for number, (subs, writer, reader) in enumerate([(1, False, True), (1, True, False), (2, True, True)]):
            first, second = (
                tc.nn.ShardedArcFaceLoss(7, DEPTH, sub_centers=subs, full_state_dict=x) for x in (writer, reader)
            )
            dcp.save(first.state_dict(), checkpoint_id=(folder := self.directory / f"modes{number}"))
            dcp.load(second.state_dict(), checkpoint_id=folder)
            assert torch.equal(second.unsharded().weight, first.unsharded().weight)
        second.full_state_dict = False
        with pytest.raises(dcp.CheckpointException, match="Size mismatch"):
            dcp.load(second.state_dict(), checkpoint_id=folder)

    def one_rank_loads(self):
        whole = torch.randn(7, DEPTH, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
        for change in (
            lambda head: head.load_state_dict({"weight": whole}),
            lambda head: head.load_state_dict({"weight": whole}, assign=True),
            lambda head: head.weight.data.copy_(whole),
            lambda head: setattr(head.weight, "data", whole),
            lambda head: setattr(head, "weight", torch.nn.Parameter(whole.clone())),
        ):
            head = tc.nn.ShardedArcFaceLoss(7, DEPTH, dtype=torch.float64)
            if self.rank == 0:
                change(head)
            model = DistributedDataParallel(Model(head.float().double()))
            for call in (lambda model=model: model(whole, torch.arange(7)), head.state_dict):
                with pytest.raises(ValueError, match="Every rank must load a sharded head"):
                    call()
            head.load_state_dict({"weight": whole})
            assert head.predict(whole).tolist() == [*range(7)]

    def writes_into_state_dicts(self):
        _, ours = self.runs(classes=6, optimizer=adam)
        ours.train([0])
        weight, moment = ours.head.state_dict()["weight"], ours.optimizer.state_dict()["state"][2]["exp_avg"]
        for x in (weight, weight.detach(), weight.data, weight[:, 1:], moment):
            for write in (
                lambda x: x[1].zero_(),
                lambda x: x[1:3].zero_(),
                lambda x: x.__setitem__(1, 0),
                lambda x: x.narrow(0, 1, 1).zero_(),
                lambda x: x.unbind()[1].zero_(),
            ):
                with pytest.raises(RuntimeError, match=r"(?s)sharded.*to_local\(\)|unbind"):
                    write(x)
        weight[:, 1] = weight[:, 2].fill_(3)
        weight[:, 2].zero_()
        assert ours.head.unsharded().weight[:, 1:3].tolist() == [[3, 0]] * 6
        ours.head.full_state_dict = True
        ours.optimizer.state_dict()["state"][2]["exp_avg"][1].fill_(5)
        assert self.whole(ours.head, ours.optimizer.state[ours.head.weight]["exp_avg"])[1].tolist() == [5] * DEPTH
        gathered.linked((plain := torch.ones(2)).clone(), plain)[0] = 2  # as for the rest of a GPU's state
        assert plain.tolist() == [2, 1]

    def centres(self):
        """Ranks ask for different numbers of classes. With 4 classes, the last of three ranks has none."""
        asked = [[3, 0, -1, 3], [], [2, -7], [1]][: self.ranks]
        for classes, sparse in ((7, False), (4, False), (7, True), (4, True)):
            plain, ours = self.runs(classes, sub_centers=2, sample_rate=0.5, sparse_grad=sparse, whole=False)
            whole = plain.head.weight.detach().view(classes, 2, DEPTH).requires_grad_()
            wanted = [torch.cat([whole, torch.zeros_like(whole[:1])])[[max(x, -1) for x in own]] for own in asked]
            sum((x * (rank + 1)).sin().sum() / self.ranks for rank, x in enumerate(wanted)).backward()
            self.same(found := ours.head.centres(asked[self.rank]), wanted[self.rank])
            (found * (self.rank + 1)).sin().sum().backward()
            grad = ours.head.weight.grad
            self.same(grad.to_dense(), self.shard(ours.head, whole.grad.flatten(0, 1)))
            assert grad.is_sparse == sparse and (not sparse or local(grad).values().any(1).all())
        with pytest.raises(ValueError, match="classes must be whole and below 4"):
            ours.head.centres([4 * (self.rank == 0)])
        with mock.patch.dict(os.environ, TRICAFFE_CHECK="0"):
            assert ours.head.centres([4, 0]).isnan().flatten(1).all(1).tolist() == [True, False]

    def a_centre_loss(self):
        both = self.runs(sub_centers=2)
        for run in both:

            def call(inputs, labels, run=run, plain=run.call):
                return plain(inputs, labels) + (run.head.centres(labels) - inputs[:, None]).square().mean()

            run.call = call
            run.train(range(3))
        self.agree(*both)

    def fresh_centres(self):
        plain, ours = self.runs(sub_centers=2)
        wanted = [-1, 3, -1, 0, 6, -1, -1]
        for fresh in (torch.arange(4.0 * DEPTH).view(4, DEPTH), torch.arange(8.0 * DEPTH).view(4, 2, DEPTH)):
            heads = [run.head.with_classes(wanted, fresh) for run in (plain, ours)]
            assert torch.equal(heads[1].unsharded().weight, heads[0].weight)
        with pytest.raises(ValueError, match="fresh must be the same on every rank"):
            ours.head.with_classes(wanted, fresh + self.rank)

    def the_recipes_for_classes(self):
        first, *blocks = python_blocks(ROOT / "docs/recipes.md")
        names = {}
        for block in (first, *(x for x in blocks if "def for_people" in x or "def cleaned" in x)):
            exec(block, names)
        plain, ours = self.runs(kind="CosFaceLoss", sub_centers=3, label_smoothing=0.1)
        embeddings, labels = torch.randn(90, DEPTH, dtype=torch.float64), torch.arange(90) % 7
        single, kept = names["cleaned"](plain.head, embeddings, labels)
        sharded, own = names["cleaned"](ours.head, embeddings[ours.rows], labels[ours.rows])
        assert repr(sharded.unsharded()) == repr(single) and torch.equal(sharded.unsharded().weight, single.weight)
        assert torch.equal(own, kept[ours.rows]) and 0 < kept.sum() < 90
        tuned = names["for_people"](ours.head, "abcdefg", "gxa", {"x": embeddings[:1]})
        assert tuned.predict(embeddings[:1]).tolist() == [1]

    def reductions_with_each_ranks_own_data(self):
        head = tc.nn.ShardedArcFaceLoss(4, 1, dtype=torch.float64)
        torch.nn.init.ones_(head.weight)
        ((1 + 2 * self.rank) * head.weight.square().sum()).backward()
        assert self.whole(head, head.weight.grad).flatten().tolist() == [2 * self.ranks] * 4
        plain, ours = both = self.runs(whole=False)
        for run in both:
            run.head.weight.mean().backward()
            run.loss(0).backward()
        self.same(ours.head.weight.grad, self.shard(ours.head, plain.head.weight.grad))

    def errors_name_their_cause(self):
        _, ours = self.runs(sharded={"full_state_dict": True}, whole=False)
        with pytest.raises(TypeError, match="as plain tensors, got a sharded one"):
            ours.head.top_k(ours.head.weight, 1)
        with pytest.raises(NotImplementedError, match=r"does not work under torch\.func"):
            torch.func.grad(lambda x: ours.head(x, torch.arange(2)))(torch.ones(2, DEPTH, dtype=torch.float64))
        optimizer = torch.optim.Adagrad(ours.parameters)
        with pytest.raises(RuntimeError, match=r"not stepped yet.*shard_optimizer_state"):
            self.through_file(optimizer.state_dict(), 0)
        ours.head.shard_optimizer_state(optimizer)
        assert self.through_file(optimizer.state_dict(), 0)["state"][2]["sum"].shape == (7, DEPTH)
        head = tc.nn.ShardedArcFaceLoss(7, DEPTH, process_group=dist.new_group())
        with (
            mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="nothing0"),
            pytest.raises(RuntimeError, match=r"(?s)cannot reach the other ranks.*nothing0.*GLOO_SOCKET_IFNAME"),
        ):
            head.state_dict()
        with refused():
            ours.head.weight.data.renorm_(2, 1, 0.1)

    def made_without_a_group(self):
        with mock.patch.object(dist, "is_initialized", lambda: False):
            head = tc.nn.ShardedArcFaceLoss(7, DEPTH)
        for same in (head, copy.deepcopy(head)):
            for call in (lambda x, y, head=same: head(x, y), lambda x, y, head=same: head.predict(x)):
                with pytest.raises(RuntimeError, match=r"holds all classes.*several ranks"):
                    call(torch.ones(1, DEPTH), torch.arange(1))

    def the_order_on_gpus(self):
        """CPU tensors take a GPU's way. Every collective is noted as it starts, DDP's among them."""

        def noted(name, function):
            return lambda *given, **options: started.append(name) or function(*given, **options)

        def run(share, branch_first=False):
            plain, ours = self.runs(sharded={"process_group": (group := dist.new_group())}, whole=False)
            model = Branching(ours.head, branch_first)
            model.backbone.load_state_dict(plain.model.backbone.state_dict())
            ours.call = DistributedDataParallel(
                model, process_group=group, find_unused_parameters=True, bucket_cap_mb=1e-6
            )
            ours.call.register_comm_hook(group, lambda group, bucket: noted("DDP", allreduce_hook)(group, bucket))
            ours.call.module.share, made = share, len(dist.distributed_c10d._world.pg_map)
            for _ in range(3):  # DDP sorts its buckets after the first
                ours.head.zero_grad()
                ours.loss(0).backward()
            assert len(dist.distributed_c10d._world.pg_map) == made, "no group may be made beside pending work"
            plain.loss(0).backward()
            assert_close(local(ours.head.weight.grad), self.shard(ours.head, plain.head.weight.grad), **EXACT)

        started, collective = [], collectives._collective
        with (
            mock.patch.object(collectives, "_on_hosts", lambda x: False),
            mock.patch.object(collectives, "_collective", lambda *names: noted(names[0], collective(*names))),
        ):
            for share, branch_first in ((1.0, False), (float(self.rank == 0), True)):
                run(share, branch_first)
                assert {"DDP", "reduce_scatter_single"} < set(started)
                assert collectives.agree(dist.group.WORLD, "a test", {"the order": str(started)})
            started.clear()
            with pytest.raises(ValueError, match=r"the order of the collectives must be the same.*GPUs would hang"):
                run(float(self.rank == 0))
            assert "reduce_scatter_single" not in started and ("DDP" in started) == (self.rank == 0)
        dist.barrier()
        say(f"rank {self.rank} passed the_order_on_gpus and leaves")
        os._exit(0)  # rank 0 has a collective that the others will never join


if __name__ == "__main__":
    run_ranks(ClassChecks)
