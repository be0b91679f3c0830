"""What training loops do with a weight and its gradient. Each gives the one-device head's model, or our error."""

import copy
import datetime
import functools
import gc
import importlib
import math
import time
import weakref

import pytest
import timm.optim
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from timm.utils import ModelEmaV2, ModelEmaV3
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

import tricaffe.torch as tc
from tests.support.pages import ROOT, python_blocks

from .loop_worker import LoopChecks, Model, Run, adam, sgd
from .sharded_worker import DEPTH, EXACT, local, run_ranks

refused = functools.partial(pytest.raises, RuntimeError, match=r"(?s)sharded.*to_local\(\)")
WAYS = ({"foreach": False}, {"foreach": True}, {"fused": True})


class Branching(Model):
    """If the branch comes after the head, its gradient is ready before the head's backward starts."""

    def __init__(self, head, first=False):
        super().__init__(head)
        self.branch, self.first, self.share = torch.nn.Linear(DEPTH, 1, dtype=torch.float64), first, 0.0

    def forward(self, inputs, labels):
        terms = [
            lambda: Model.forward(self, inputs, labels),
            lambda: self.share and self.share * self.branch(inputs.new_ones(DEPTH)).sum(),
        ]
        return sum(term() for term in terms[:: -1 if self.first else 1])


class HabitChecks(LoopChecks):
    def alike(self, habit=lambda run: None, steps=3, **options):
        both = self.runs(**options)
        theirs, ours = (run.train(range(steps), habit) for run in both)
        assert_close(ours, theirs, check_device=False, **EXACT)
        self.agree(*both)
        return both

    def optimisers(self):
        makers = [functools.partial(make, **way) for make in (sgd, adam) for way in WAYS]
        for name in ("Adagrad", "Adadelta", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop"):
            makers += [functools.partial(getattr(torch.optim, name), weight_decay=0.1, **way) for way in WAYS[:2]]
        for name in ("lamb", "lars", "novograd", "lion", "adan", "lookahead_adamw", "cadamw"):
            makers.append(functools.partial(timm.optim.create_optimizer_v2, opt=name, lr=0.02, weight_decay=0.1))
        for number, make in enumerate(makers):
            _, ours = self.alike(steps=7, optimizer=make, classes=(7, 4)[number % 2], sub_centers=2)
            state = copy.deepcopy(ours.optimizer.state_dict())
            assert all(
                x.ndim == 0 or hasattr(x, "device_mesh") for x in state["state"][2].values() if torch.is_tensor(x)
            )
            ours.optimizer.load_state_dict(state)
            ours.train([7])

    def optimisers_that_need_more(self):
        for make in (torch.optim.Adafactor, torch.optim.LBFGS, lambda x: torch.optim.Muon([x[-1]])):
            _, ours = self.runs(optimizer=make)
            with refused():
                ours.optimizer.step(lambda run=ours: (loss := run.loss(0)).backward() or loss)

    def reassigned_gradients(self):
        def divided(x):
            x.grad = x.grad / 4

        def through_data(x):
            x.grad.data = x.grad.data / 4

        def masked(x):
            x.grad[x.grad.abs() > 0.1] = 0

        def dropped(x):
            x.grad = x.grad if (x.grad.abs() < 0.5).all() else None

        def through_a_view(x):
            x.grad.view(-1).add_(0.25)

        def cleaned(x):
            x.grad = torch.nan_to_num(x.grad.log(), 1.0, neginf=0.0)

        def whole(x):
            x.grad = torch.arange(x.numel(), dtype=x.dtype, device=x.device).view(x.shape)

        for change in (divided, through_data, masked, dropped, through_a_view, cleaned, whole):

            def habit(run, change=change):
                change(run.head.weight)
                return clip_grad_norm_(run.parameters, 0.1)

            self.alike(habit, classes=4)

    def master_copies(self):
        """Under a scaler, with one overflow in the last class."""
        for way in WAYS:
            both = self.runs()
            for run in both:
                masters = [x.detach().clone().requires_grad_() for x in run.parameters]
                optimizer, scaler = adam(masters, **way), torch.amp.GradScaler(masters[0].device.type, 8.0)
                run.norms = []
                for step in range(3):
                    run.optimizer.zero_grad()
                    scaler.scale(run.loss(step)).backward()
                    for master, x in zip(masters, run.parameters, strict=True):
                        master.grad = x.grad.clone()
                    if step == 1 and 6 in getattr(run.head, "local_classes", [6]):
                        local(masters[-1].grad)[-1, 0] = math.inf
                    scaler.step(optimizer)
                    scaler.update()
                    run.norms += [masters[-1].grad.norm()] if step != 1 and self.rank == 0 else []
                    for master, x in zip(masters, run.parameters, strict=True):
                        x.data.copy_(master.data)
                assert scaler.get_scale() == 4
            assert_close(*(run.norms for run in both), check_device=False)
            self.agree(*both)

    def a_lone_log_at_any_point(self):
        both = self.runs(optimizer=functools.partial(adam, fused=True))
        for run in both:
            run.loss(0).backward()
            run.norms = []
            for stage in (functools.partial(clip_grad_value_, run.parameters, 0.05), run.optimizer.step):
                stage()
                run.norms += [run.head.weight.grad.norm()] if self.rank == 0 else []
        assert_close(*(run.norms for run in both), check_device=False)

    def changing_the_weight(self):
        def renormalised(run):
            run.head.weight.data = torch.nn.functional.normalize(run.head.weight.data)

        def regularised(run):
            (run.head.weight.square().sum() + run.head.weight.norm() + run.head.weight.mean()).backward()

        for habit in (renormalised, regularised):
            self.alike(habit, sub_centers=2, classes=4)
        for run in self.runs():
            loss = run.loss(0)
            with torch.no_grad():
                run.head.weight.mul_(2)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()
            loss = run.loss(0)
            run.head.weight.data.mul_(1)
            with torch.autograd.detect_anomaly():
                loss.backward()

    def initialisers(self):
        head, init = tc.nn.ShardedArcFaceLoss(301, DEPTH, device=self.device), torch.nn.init
        bound = math.sqrt(6 / (301 + DEPTH))
        for draw, spread in (
            (lambda x: init.normal_(x, std=0.5), 0.5),
            (init.xavier_uniform_, bound / math.sqrt(3)),
            (lambda x: init.trunc_normal_(x, std=0.1), 0.1),
            (lambda x: x.data.copy_(torch.randn_like(x)), 1),
            (lambda x: x.data.uniform_(-3, 3, generator=torch.Generator(self.device)), math.sqrt(3)),
        ):
            torch.manual_seed(0)
            draw(head.weight)
            whole = head.unsharded().weight
            assert len(whole.unique(dim=0)) == 301 and whole.std().item() == pytest.approx(spread, rel=0.05)
            assert len(set(self.everyones(torch.rand(()).item()))) == 1  # ranks that were seeded alike stay so

    def refusals(self):
        _, ours = self.runs()
        ours.train([0])
        weight, shard = ours.head.weight, ours.head.weight.to_local().detach()
        for habit in (
            lambda: weight[0],
            lambda: weight.T,
            lambda: weight.tolist(),
            lambda: weight.detach().cpu().numpy(),
            lambda: weight.data_ptr(),
            lambda: weight + shard.new_zeros(5, DEPTH),
            lambda: weight @ weight.new_ones(DEPTH),
            lambda: torch.cat([x.grad.flatten() for x in ours.parameters]),
            lambda: torch.zeros(weight.shape, device=self.device).copy_(weight),
            lambda: setattr(weight, "data", shard),
            lambda: setattr(weight, "grad", shard),
            lambda: (setattr(plain := shard.clone(), "data", weight.data), plain.sum()),
            lambda: setattr(ours.head, "weight", torch.nn.Parameter(shard)),
            lambda: dist.broadcast(weight.detach(), 0),
            lambda: dist.all_reduce(weight.grad),
            lambda: torch.nn.init.orthogonal_(weight),
            lambda: tc.cosine_top_k(shard.new_ones(1, DEPTH), weight),
            lambda: tc.margin_cross_entropy(shard.new_ones(1, DEPTH), weight, shard.new_zeros(1).long()),
        ):
            with refused():
                habit()

    def moving_averages(self):
        def by_hand(model):
            def update(model):
                for average, x in zip(copied.state_dict().values(), model.state_dict().values(), strict=True):
                    average *= 0.5
                    average.data += 0.5 * x.detach()

            return (copied := copy.deepcopy(model)), update

        def timms(kind):
            return lambda model: ((average := kind(model, decay=0.5)).module, average.update)

        def pytorchs(model):
            return (x := AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))).module, x.update_parameters

        by_lists = timms(ModelEmaV3)  # PyTorch refuses a list with both plain tensors and DTensors
        for make in (by_hand, timms(ModelEmaV2), by_lists, pytorchs):
            for full in (True,) if make is by_lists else (False, True):
                both, averages = self.runs(sharded={"full_state_dict": full}, sub_centers=2), []
                for run in both:
                    average, update = make(run.model)
                    run.train(range(4), lambda run, update=update: update(run.model))
                    averages.append(average.head)
                assert not torch.allclose(averages[0].weight, both[0].head.weight)
                self.same(averages[1].weight, self.shard(averages[1], averages[0].weight))

    def writes_into_a_gathered_weight(self):
        _, ours = self.runs(sharded={"full_state_dict": True})
        with torch.inference_mode():
            gathered = ours.head.state_dict()["weight"]
            gathered[1:, 2:4].zero_()
        self.same(ours.head.weight, self.shard(ours.head, gathered.clone()))
        assert type(gathered * 1) is type(copy.deepcopy(gathered)) is torch.Tensor
        with pytest.raises(ValueError, match="read-only"):
            gathered.numpy()[0] = 1
        ours.train([0])
        with refused():
            gathered.mul_(2)

    def the_python_reducer(self):
        with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
            self.alike(classes=6)

    def fsdp(self):
        """PyTorch's DTensors have no fused SGD."""
        for number, (make, way) in enumerate([*((adam, way) for way in WAYS), (sgd, WAYS[1])]):
            plain, ours = self.runs(whole=False, optimizer=(optimizer := functools.partial(make, **way)))
            model = Model(ours.head).to(self.device)
            model.backbone.load_state_dict(plain.model.backbone.state_dict())
            fully_shard(
                model, mesh=init_device_mesh(self.device.type, (self.ranks,)), ignored_params={ours.head.weight}
            )
            ours = Run(model, model, None, optimizer, ours.rows, self.device)
            clip = functools.partial(clip_grad_norm_, max_norm=0.1, foreach=(None, True, False)[number % 3])
            theirs, norms = (run.train(range(3), lambda run, clip=clip: clip(run.parameters)) for run in (plain, ours))
            assert_close([x.full_tensor().cpu() for x in norms], theirs)
            self.same(model.backbone.weight.full_tensor(), plain.model.backbone.weight)
            self.same(ours.head.weight, self.shard(ours.head, plain.head.weight))

    def a_branch_on_one_rank(self):
        plain, ours = self.runs()
        models = [Branching(run.head, first=self.device.type != "cpu").to(run.device) for run in (plain, ours)]
        models[1].load_state_dict(models[0].state_dict())
        ddp = DistributedDataParallel(models[1], find_unused_parameters=True, bucket_cap_mb=1e-6)
        calls, models[0].share, models[1].share = (models[0], ddp), 1.0, self.ranks * (self.rank == 0)
        both = [Run(*x, None, sgd, run.rows, run.device) for *x, run in zip(models, calls, (plain, ours), strict=True)]
        for run in both:
            run.train(range(3))
        self.agree(*both)
        self.same(models[1].branch.weight, models[0].branch.weight)

    def copies(self):
        plain, ours = self.runs(sharded={"process_group": dist.new_group()}, kind="CurricularFaceLoss", sub_centers=2)
        clone = copy.deepcopy(ours.head)
        assert clone.process_group is ours.head.process_group
        clone.full_state_dict = True
        clone.weight.data.zero_()
        assert not clone.state_dict()["weight"].any() and hasattr(ours.head.state_dict()["weight"], "device_mesh")
        for run in (plain, ours):
            run.train(range(2))
        for theirs, head in (
            (plain.head, ours.head),
            *((x.head.eval() for x in self.runs(kind=name, inter_top_k=2)) for name in ("ArcFaceLoss", "CosFaceLoss")),
        ):
            whole = head.unsharded()
            assert (repr(whole), whole.training) == (repr(theirs), theirs.training)
            assert_close(whole.state_dict(), theirs.state_dict(), **EXACT)

    def conversions(self):
        """Each leaves a head that trains, and whose gradient's norm one rank may ask for."""

        def assigned(head, whole):
            head.weight = parameter = torch.nn.Parameter(whole.to(self.device, copy=True))
            assert head.weight is parameter

        def loaded(head, whole, **options):
            head.load_state_dict({"weight": whole.to(self.device)}, **options)

        def from_meta(head, whole):
            loaded(head.to("meta").to_empty(device=self.device), whole)

        for swap in (False, True):
            torch.__future__.set_swap_module_params_on_conversion(swap)
            for change in (assigned, loaded, functools.partial(loaded, assign=True), from_meta):
                plain, ours = self.runs(whole=False)
                ours.loss(0).backward()
                change(ours.head.float().double(), plain.head.weight.detach())
                ours.model.zero_grad()
                for run in (plain, ours):
                    run.loss(1).backward()
                self.same(ours.head.weight.grad, self.shard(ours.head, plain.head.weight.grad))
                assert self.rank or torch.isclose(ours.head.weight.grad.norm().cpu(), plain.head.weight.grad.norm())
        torch.__future__.set_swap_module_params_on_conversion(False)

    def a_step_inside_backward(self):
        both = self.runs(whole=False)
        for run in both:
            optimizer = sgd([run.head.weight])
            run.head.weight.register_post_accumulate_grad_hook(lambda _, x=optimizer: x.step() or x.zero_grad())
            run.train(range(3))
        self.agree(*both)

    def sparse_sums(self):
        """Several backward passes, in float16 too; then one on all classes, and a zeroed gradient's norm."""
        for dtype in (torch.float64, torch.float16):
            grads = []
            for sparse in (False, True):
                _, run = self.runs(61, sample_rate=0.3, sparse_grad=sparse, whole=False)
                run.head.to(dtype)
                for step in range(3):
                    run.loss(step).backward()
                grad = run.head.weight.grad
                assert grad.is_sparse == sparse
                grads.append([local(grad.to_dense()).clone(), grad.norm(), grad.norm(math.inf)])
                grad.zero_()
                grads[-1].append(clip_grad_norm_([run.head.weight], 1.0, math.inf))
                run.loss(3).backward()
                run.head.eval()
                run.loss(4).backward()
                grads[-1].append(local(run.head.weight.grad))
            assert_close(*grads, **{"rtol": 4e-3, "atol": 1e-3} if dtype == torch.float16 else EXACT)

    def a_step_copies_no_shard(self):
        """Autograd takes the loss's gradient as it is, and nothing waits for the garbage collector."""
        _, ours = self.runs()
        made = []
        ours.head.weight.register_hook(lambda grad: made.append(grad.to_local().data_ptr()))
        ours.loss(0).backward()
        assert made == [ours.head.weight.grad.to_local().data_ptr()]
        gc.disable()
        clip_grad_norm_(ours.parameters, 0.1)
        ours.optimizer.step()
        rows = weakref.ref(ours.head.weight.grad.local)
        ours.optimizer.zero_grad()
        assert rows() is None
        gc.enable()

    def full_checkpoints_through_pytorchs_helpers(self):
        options = {"optimizer": adam, "sharded": {"full_state_dict": True}}
        unbroken, ours = self.alike(steps=2, **options)
        whole = StateDictOptions(full_state_dict=True)
        weights, moments = self.through_file(get_state_dict(ours.model, ours.optimizer, options=whole), 0)
        assert {x.device.type for state in ours.optimizer.state_dict()["state"].values() for x in state.values()} == {
            "cpu"
        }
        _, later = self.runs(seed=1, **options)
        set_state_dict(later.model, later.optimizer, model_state_dict=weights, optim_state_dict=moments, options=whole)
        for run in (unbroken, later):
            run.train([2])
        self.agree(unbroken, later)

    def saving_in_another_process(self):
        plain, ours = self.alike(steps=1)
        options = {"checkpoint_id": self.directory / "process", "process_group": dist.new_group(backend="gloo")}
        dcp.async_save(
            ours.head.state_dict(), async_checkpointer_type=AsyncCheckpointerType.PROCESS, **options
        ).result()
        ours.head.reset_parameters()
        dcp.load(ours.head.state_dict(), **options)
        self.agree(plain, ours)
        saver = importlib.import_module("torch.distributed.checkpoint._async_process_executor")
        saver._CHECKPOINT_PROCESS = None  # which ends it

    def a_lone_rank(self):
        for call, name in (
            (lambda head: head.predict(torch.ones(1, DEPTH, device=self.device)), "predict"),
            (lambda head: head.state_dict(), "state_dict"),
            (lambda head: head.weight.sum(), "sum of a sharded tensor"),
        ):
            group = dist.new_group(timeout=datetime.timedelta(seconds=2))
            head = tc.nn.ShardedArcFaceLoss(7, DEPTH, process_group=group, full_state_dict=True, device=self.device)
            if name != "predict":  # which also finds that the others never connect
                call(head)
            if self.rank == 0:
                start = time.monotonic()
                with pytest.raises(RuntimeError, match=f"waited in vain .*{name}.*every rank must"):
                    call(head)
                assert time.monotonic() - start < 60
            dist.barrier()

    def the_recipe_for_class_weights(self):
        names = {"torch": torch}
        (block,) = (x for x in python_blocks(ROOT / "docs/recipes.md") if "def weighted_mean" in x)
        exec(block.partition("by_row =")[0], names)
        head = tc.nn.ShardedArcFaceLoss(7, DEPTH, reduction="none", device=self.device, dtype=torch.float64)
        plain, seeded, ranks = head.unsharded(), torch.Generator().manual_seed(0), dist.get_world_size()
        rows = torch.randn(3 * ranks, DEPTH, generator=seeded, dtype=torch.float64)
        labels, weights = torch.arange(3 * ranks) % 7, torch.arange(1.0, 3 * ranks + 1).double() ** 2
        ((plain(rows, labels) * weights).sum() / weights.sum()).backward()
        rows, labels, weights = (x.chunk(ranks)[self.rank].to(self.device) for x in (rows, labels, weights))
        names["weighted_mean"](head(rows, labels), weights).backward()
        assert_close(head.weight.grad.to_local().cpu(), plain.weight.grad[list(head.local_classes)], **EXACT)

    def the_recipe_for_a_moving_average(self):
        names = {"torch": torch}
        exec(next(x for x in python_blocks(ROOT / "docs/recipes.md") if "def update_average" in x), names)
        model = Model(tc.nn.ShardedArcFaceLoss(7, DEPTH, dtype=torch.bfloat16)).to(self.device)
        average, start = names["start_average"](model), model.head.unsharded().weight.detach().float()
        torch.nn.init.ones_(model.head.weight)
        for _ in range(10):
            names["update_average"](average, model)
        centres = average.head.unsharded().weight
        assert_close(centres, 1 + (start - 1) * 0.999**10)
        average.backbone = torch.nn.Identity()
        batches = [(centres.to(self.device), torch.tensor([0, 1, 2, 3, 4, 5, 0], device=self.device))]
        assert names["accuracy_on_rank_0"](average, batches) == (None if self.rank else 6 / 7)

    def a_frozen_backbone(self):
        model = Model(tc.nn.ShardedArcFaceLoss(7, DEPTH)).to(self.device)
        model.backbone.requires_grad_(False)
        with pytest.raises(ValueError, match=r"frozen.*call this model as it is"):
            DistributedDataParallel(model)


if __name__ == "__main__":
    run_ranks(HabitChecks)
