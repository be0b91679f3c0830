"""Ordinary training loops, in float64. Each runs twice: on all rows with a one-device head, and on the ranks."""

import contextlib
import copy
import functools
import io
import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tricaffe.torch as tc

from .sharded_head_worker import HeadChecks
from .sharded_worker import DEPTH, local, run_ranks

BATCH = 6  # in all, on two ranks as on three


class Model(torch.nn.Module):
    def __init__(self, head):
        super().__init__()
        self.backbone, self.head = torch.nn.Linear(DEPTH, DEPTH, dtype=torch.float64), head

    def forward(self, inputs, labels):
        return self.head(self.backbone(inputs), labels)


def sgd(parameters, **options):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01, **options)


def adam(parameters, **options):
    return torch.optim.AdamW(parameters, lr=0.02, **options)


class Run:
    """A model and its optimiser. `call` is the model as the loop calls it, and `ddp` the wrapper, if any."""

    def __init__(self, model, call, ddp, optimizer, rows, device):
        self.model, self.call, self.ddp, self.rows, self.device = model, call, ddp, rows, device
        self.parameters, self.head = list(model.parameters()), model.head
        self.optimizer = optimizer(self.parameters)

    def loss(self, step):
        generator = torch.Generator().manual_seed(step)
        inputs = torch.randn(BATCH, DEPTH, dtype=torch.float64, generator=generator)
        labels = torch.randint(self.head.num_classes, (BATCH,), generator=generator)
        return self.call(*(x[self.rows].to(self.device) for x in (inputs, labels)))

    def train(self, steps, between=lambda run: None):
        """Returns what `between` does, which comes after each backward."""
        results = []
        for step in steps:
            self.optimizer.zero_grad(set_to_none=step % 2)
            self.loss(step).backward()
            results.append(between(self))
            self.optimizer.step()
        return results


class LoopChecks(HeadChecks):
    def runs(self, classes=7, optimizer=sgd, whole=True, kind="ArcFaceLoss", sharded=(), seed=0, **options):
        """The one-device run, and the sharded one. With 4 classes, the last of three ranks has none."""
        torch.manual_seed(seed)
        options |= {"scale": 8.0, "dtype": torch.float64}
        plain = Model(getattr(tc.nn, kind)(classes, DEPTH, **options))
        torch.nn.init.normal_(plain.head.weight)
        options |= {"curricular": True} if kind == "CurricularFaceLoss" else {}
        options |= {"full_state_dict": False, **dict(sharded)}
        head = getattr(tc.nn, "Sharded" + kind.replace("Curricular", "Arc"))(classes, DEPTH, **options)
        model = Model(head).to(self.device)
        model.load_state_dict(plain.state_dict())
        ddp = DistributedDataParallel(model if whole else model.backbone)
        call = ddp if whole else lambda inputs, labels: head(ddp(inputs), labels)
        rows = slice(self.rank, None, self.ranks)
        return Run(plain, plain, None, optimizer, slice(None), "cpu"), Run(
            model, call, ddp, optimizer, rows, self.device
        )

    def agree(self, plain, ours):
        self.same(ours.model.backbone.weight, plain.model.backbone.weight)
        self.same(ours.head.weight, self.shard(ours.head, plain.head.weight))
        assert len(set(self.everyones(ours.model.backbone.weight.detach().cpu().numpy().tobytes()))) == 1

    def wrapping(self):
        for whole, kind, options in (
            (True, "ArcFaceLoss", {"sub_centers": 2, "curriculum": 0.3}),
            (False, "CosFaceLoss", {"inter_top_k": 2}),
            (True, "CosFaceLoss", {"classes": 4, "margin": 0.2}),
            (True, "CurricularFaceLoss", {}),
        ):
            both = self.runs(whole=whole, kind=kind, **options)
            for run in both:
                run.train(range(3), lambda run: setattr(run.head, "margin", run.head.margin + 0.05))
            self.agree(*both)
        head = both[1].head
        with pytest.raises(ValueError, match="must have a parameter to average"):
            DistributedDataParallel(head)
        with pytest.raises(ValueError, match="cannot average the sparse gradient of head"):
            DistributedDataParallel(
                Model(tc.nn.ArcFaceLoss(9, DEPTH, sample_rate=0.5, sparse_grad=True)).to(self.device)
            )
        with pytest.raises(TypeError, match="would copy one rank's shard"):
            ZeroRedundancyOptimizer(both[1].parameters, torch.optim.SGD, lr=0.1).step()
        with pytest.raises(ValueError, match="degrees"):
            head.margin = 28.6
        if self.ranks > 1:
            alone = [dist.new_group([rank]) for rank in range(self.ranks)][self.rank]
            with pytest.raises(ValueError, match=r"head\.weight must be sharded over DistributedDataParallel's ranks"):
                self.runs(sharded={"process_group": alone})

    def clipping(self):
        def by_hand(run):
            total = torch.stack([x.grad.data.norm(2) for x in run.parameters]).norm()
            for x in run.parameters:
                x.grad.data.mul_(0.1 / total)
            return total

        def in_two_steps(run):
            clip_grads_with_norm_(run.parameters, 0.1, total := get_total_norm([x.grad for x in run.parameters]))
            return total

        def after_a_change(run):
            clip_grad_value_(run.parameters, 0.05)
            return clip_grad_norm_(run.parameters, 0.1)

        def after_a_division(run):
            for x in run.parameters:
                x.grad /= -2
            return clip_grad_norm_(run.parameters, 0.1) + clip_grad_norm_(run.parameters, 0.05)

        habits = [by_hand, in_two_steps, after_a_change, after_a_division]
        for order, foreach in ((2, None), (2, True), (2, False), (1, True), (math.inf, True), (math.inf, False)):
            habits.append(lambda run, x=(order, False, foreach): clip_grad_norm_(run.parameters, 0.1, *x))
        for number, habit in enumerate(habits):
            both = self.runs(classes=(7, 4)[number % 2], whole=number % 3)
            theirs, ours = (torch.stack(run.train(range(3), habit)) for run in both)
            assert theirs.min() > 0.1
            self.same(ours, theirs)
            self.agree(*both)

    def logging(self):
        """One rank alone asks, before and after clipping."""

        def norms(grad):
            found = grad.norm(), grad.detach().norm(2), torch.linalg.norm(grad), torch.linalg.vector_norm(grad)
            assert len(grad.norm(dim=1)) == len(grad) and repr(grad)
            assert type(copy.deepcopy(grad)) is type(grad + 1) is type(grad)
            return [*found, get_total_norm([grad])]

        def log(run):
            before = norms(run.head.weight.grad) if self.rank == 0 else [torch.zeros(())]
            clip_grad_norm_(run.parameters, 0.1)
            return torch.stack(before + (norms(run.head.weight.grad) if self.rank == 0 else []))

        both = self.runs()
        theirs, ours = (torch.stack(run.train(range(2), log)) for run in both)
        self.same(ours, theirs)
        self.agree(*both)
        if self.ranks > 1:
            with pytest.raises(ValueError, match=r"the call must be the same.*a 1-norm of a sharded tensor"):
                get_total_norm([both[1].head.weight.grad], 1) if self.rank == 0 else both[1].loss(0)

    def loss_scaling(self):
        """In the second step, the last class alone overflows."""
        for kind, optimizer, fused, clip in (
            (torch.amp.GradScaler, sgd, False, False),
            (torch.amp.GradScaler, sgd, True, False),
            (torch.amp.GradScaler, adam, True, True),
            (torch.amp.GradScaler, adam, False, True),
            (ShardedGradScaler, sgd, False, True),
        ):
            both = self.runs(4 + 3 * clip, lambda x, make=optimizer, fused=fused: make(x, fused=fused))
            for run in both:
                scaler = (kind if run.ddp else torch.amp.GradScaler)(torch.device(run.device).type, init_scale=8.0)
                for step in range(4):
                    run.optimizer.zero_grad()
                    scaler.scale(run.loss(step)).backward()
                    if step == 1 and run.head.num_classes - 1 in getattr(run.head, "local_classes", range(99)):
                        local(run.head.weight.grad)[-1, 0] = math.inf
                    if clip:
                        scaler.unscale_(run.optimizer)
                        clip_grad_norm_(run.parameters, 0.1)
                    scaler.step(run.optimizer)
                    scaler.update()
                assert scaler.get_scale() == 4
            self.agree(*both)

    def accumulation(self):
        for whole in (False, True):
            both = self.runs(whole=whole)
            for run in both:
                for step in range(6):
                    with run.ddp.no_sync() if run.ddp and step % 3 < 2 else contextlib.nullcontext():
                        run.loss(step).backward()
                    if step % 3 == 2:
                        clip_grad_norm_(run.parameters, 0.1)
                        run.optimizer.step()
                        run.optimizer.zero_grad()
            self.agree(*both)

    def sparse_steps(self):
        """Both runs are sharded and draw the same samples. With 4 classes, the last of three ranks has none."""
        for classes, kind, fused in ((61, "SGD", False), (61, "AdamW", True), (4, "AdamW", False)):
            both = []
            for library in (torch.optim, tc.optim):
                make = functools.partial(getattr(library, kind), lr=0.05, weight_decay=0.1, fused=fused)
                options = {"sample_rate": 0.3, "sub_centers": 2, "sparse_grad": library is tc.optim}
                both.append(run := self.runs(classes, make, **options)[1])
                scaler = torch.amp.GradScaler(self.device.type, init_scale=8.0)
                for step in range(4):
                    run.optimizer.zero_grad()
                    for part in range(1 + step % 2):
                        scaler.scale(run.loss(step + part)).backward()
                    grad = run.head.weight.grad
                    assert grad.is_sparse == options["sparse_grad"]
                    if step == 1 and self.rank == 0:
                        (local(grad).values() if grad.is_sparse else local(grad))[0, 0] = math.inf
                    scaler.unscale_(run.optimizer)
                    clip_grad_norm_(run.parameters, 0.1, (2, 2, 1, 2)[step])
                    assert step != 3 or self.rank != 0 or 0 < grad.norm() <= 0.1
                    scaler.step(run.optimizer)
                    scaler.update()
                assert scaler.get_scale() == 4
            moments = [
                {
                    name: x.cpu() if not x.ndim else x.to_local().cpu()
                    for name, x in run.optimizer.state_dict()["state"].get(2, {}).items()
                }
                for run in both
            ]
            assert_close(*[[local(run.head.weight).cpu(), run.model.backbone.weight.cpu()] for run in both])
            assert_close(*moments)

    def checkpointed_activations(self):
        for reentrant in (False, True):
            plain, ours = both = self.runs(whole=False, kind="CurricularFaceLoss")
            ours.call = lambda x, y, run=ours, mode=reentrant: checkpoint(run.head, run.ddp(x), y, use_reentrant=mode)
            for run in both:
                run.head.t.fill_(0.5)
                for step in range(2):
                    run.optimizer.zero_grad()
                    (run.loss(step) + 2 * run.loss(9 + step)).backward()
                    run.optimizer.step()
            self.agree(plain, ours)
            self.same(ours.head.t, plain.head.t)

    def _stopped_and_resumed(self, resume):
        for number, (optimizer, classes, subs, full) in enumerate(
            ((sgd, 7, 2, False), (adam, 4, 1, False), (adam, 7, 2, True))
        ):
            options = {"classes": classes, "optimizer": optimizer, "sub_centers": subs}
            plain, _ = self.runs(**options)
            _, ours = self.runs(seed=int(resume), sharded={"full_state_dict": full}, **options)
            plain.train(range(4 if resume else 2))
            ours.train(range(0 if resume else 2))
            state = dict(zip(("model", "optimizer"), get_state_dict(ours.ddp, ours.optimizer), strict=True))
            if resume:
                dcp.load(state, checkpoint_id=self.directory / f"loop{number}")
                set_state_dict(
                    ours.ddp, ours.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
                )
                ours.train(range(2, 4))
            elif number:
                dcp.save(state, checkpoint_id=self.directory / f"loop{number}")
            else:
                options = {"checkpoint_id": self.directory / "loop0", "process_group": dist.new_group(backend="gloo")}
                dcp.async_save(state, **options).result()
            self.agree(plain, ours)

    def stop(self):
        self._stopped_and_resumed(resume=False)

    def go_on(self):
        """From `stop`'s files, at any world size."""
        self._stopped_and_resumed(resume=True)

    def through_file(self, state, writer):
        torch.save(state, file := io.BytesIO())
        return torch.load(io.BytesIO(self.everyones(file.getvalue())[writer]), self.device)

    def one_file(self):
        for classes, subs, optimizer in ((7, 2, sgd), (4, 1, adam)):
            options = {"classes": classes, "sub_centers": subs, "optimizer": optimizer, "kind": "CurricularFaceLoss"}
            unbroken, ours = self.runs(sharded={"full_state_dict": True}, **options)
            unbroken.train(range(4))
            ours.train(range(2))
            weights, moments = self.through_file([ours.model.state_dict(), ours.optimizer.state_dict()], -1)
            assert type(weights["head.weight"]) is torch.Tensor and weights["head.weight"].shape == (
                classes * subs,
                DEPTH,
            )
            both = self.runs(seed=1, **options)
            for run in both:
                run.model.load_state_dict(weights)
                run.optimizer.load_state_dict(copy.deepcopy(moments))
                run.train(range(2, 4))
            self.agree(*both)
            self.agree(unbroken, both[1])

        whole = get_state_dict(both[1].model, both[1].optimizer, options=StateDictOptions(full_state_dict=True))
        (weights, moments), (_, ours) = self.through_file(whole, 0), self.runs(seed=1, **options)
        set_state_dict(ours.model, ours.optimizer, model_state_dict=weights, optim_state_dict=moments)
        for run in (unbroken, ours):
            run.train([4])
        self.agree(unbroken, ours)

    def one_shard(self):
        plain, ours = self.runs(classes=6)
        plain.train(range(3))
        ours.train(range(2))
        weights, moments = ours.model.state_dict(), ours.optimizer.state_dict()
        for shard in (
            ours.head,
            ours.model,
            ours.optimizer,
            ours.head.weight.grad,
            weights,
            moments,
            {name: x.cpu().clone() for name, x in weights.items()},
        ):
            with pytest.raises(RuntimeError, match=r"torch\.distributed\.checkpoint.*full_state_dict=True.*incomplete"):
                torch.save(copy.deepcopy(shard), io.BytesIO())

        # Earlier releases let each rank save its own file, whose momentum was a DTensor or else plain.
        momentum = moments["state"][2]["momentum_buffer"]
        weights["head.weight"].device_mesh.unsaved = momentum.device_mesh.unsaved = None
        weights["head.weight"].__class__ = momentum.__class__ = torch.distributed.tensor.DTensor
        for saved in (momentum, momentum.to_local()):
            moments["state"][2]["momentum_buffer"], (_, later) = saved, self.runs(classes=6, seed=1)
            with pytest.raises(ValueError, match=r"must hold shard \d of \d, got shard 0.*full_state_dict=True"):
                later.model.load_state_dict(self.through_file(weights, 0))
            later.model.load_state_dict(self.through_file(weights, self.rank))
            later.optimizer.load_state_dict(self.through_file(moments, self.rank))
            later.train([2])
            self.agree(plain, later)


if __name__ == "__main__":
    run_ranks(LoopChecks)
