"""The ranks of test_sharded.py. A worker takes `BACKEND DIRECTORY CHECK...`, under torchrun or forking.

Every rank makes the whole problem from one seed, and compares its part with a plain float64 formula.
"""

import copy
import datetime
import importlib
import math
import os
import runpy
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from bench.gpu import cuda
from tests.support.pages import ROOT
from tricaffe.torch._shards.tensor import ShardedTensor
from tricaffe.torch.nn import ShardedArcFaceLoss

EXAMPLE = ROOT / "docs" / "examples" / "sharded_training.py"
DEPTH, ROWS = 12, 4  # ROWS on each rank
EXACT = {"rtol": 1e-9, "atol": 1e-11}


def plain_loss(
    embeddings,
    weight,
    labels,
    margin=0.5,
    cos_margin=0.0,
    scale=64.0,
    fallback="linear",
    straight_through=False,
    sub_centers=1,
    label_smoothing=0.0,
    reduction="mean",
):
    """The loss in one process, with the whole logits matrix."""
    cosines = F.normalize(embeddings.double()) @ F.normalize(weight.double()).T
    cosines = cosines.unflatten(1, (-1, sub_centers)).amax(2)
    margin = torch.as_tensor(margin, dtype=torch.float64)
    own = cosines.gather(1, labels.clamp(min=0)[:, None])[:, 0]
    angle = own.acos() + margin
    moved = {
        "linear": torch.where(angle < math.pi, angle.cos(), own - margin * margin.sin()),
        "easy": torch.where(own > 0, angle.cos(), own),
    }[fallback]
    if straight_through:
        moved = own + (moved - own).detach()
    logits = scale * cosines.scatter(1, labels.clamp(min=0)[:, None], (moved - cos_margin)[:, None])
    return F.cross_entropy(
        logits, labels.clamp(min=-1), ignore_index=-1, label_smoothing=label_smoothing, reduction=reduction
    )


def local(x):
    return x.to_local() if isinstance(x, ShardedTensor) else x


def relative_error(actual, expected):
    return float((local(actual).detach().cpu().double() - expected.detach()).norm() / expected.detach().norm())


class Checks:
    def __init__(self, device, directory):
        self.device, self.directory = device, directory
        self.use(None)

    def use(self, group):
        self.group, self.rank, self.ranks = group, dist.get_rank(group), dist.get_world_size(group)
        self.rows = slice(self.rank * ROWS, (self.rank + 1) * ROWS)

    def problem(self, classes, sub_centers=1):
        """The first and last classes occur, one of them twice; only rank 0 has an ignored row."""
        torch.manual_seed(classes)
        labels = torch.randint(classes, (self.ranks * ROWS,))
        labels[:4] = torch.tensor([0, classes - 1, -100, classes - 1])
        sizes = len(labels), classes * sub_centers
        return *(torch.randn(n, DEPTH, dtype=torch.float64).requires_grad_() for n in sizes), labels

    def head(self, weight, dtype=torch.float64, **options):
        classes = len(weight) // options.get("sub_centers", 1)
        options = {"full_state_dict": False} | options
        head = ShardedArcFaceLoss(classes, DEPTH, process_group=self.group, device=self.device, dtype=dtype, **options)
        head.load_state_dict({"weight": weight.detach()})
        return head

    def own(self, x, dtype=None):
        """This rank's rows, as a leaf."""
        return x.detach()[self.rows].to(self.device, dtype, copy=True).requires_grad_(x.requires_grad)

    def shard(self, head, whole):
        return whole[head.local_classes.start * head.sub_centers : head.local_classes.stop * head.sub_centers]

    def same(self, actual, expected):
        assert_close(local(actual).cpu(), expected, **EXACT)

    def whole(self, head, rows):
        parts = [None] * self.ranks
        dist.all_gather_object(parts, local(rows).detach().cpu(), self.group)
        return torch.cat(parts)

    def compare(self, classes, **options):
        """A DDP backbone that also gives per-row margins, with a learnt scale outside DDP."""
        inputs, weight, labels = self.problem(classes, options.get("sub_centers", 1))
        upstream = torch.rand(len(labels), dtype=torch.float64)
        plain = torch.nn.Linear(DEPTH, DEPTH + 2, dtype=torch.float64)
        backbone = DistributedDataParallel(copy.deepcopy(plain).to(self.device), process_group=self.group)
        head = self.head(weight, **options)
        scales = [torch.tensor(20.0, dtype=torch.float64, device=d, requires_grad=True) for d in ("cpu", self.device)]
        head.scale = scales[1]

        def margins(out):
            return {"margin": out[:, -1].sigmoid(), "cos_margin": 0.1 * out[:, -2]}

        out = plain(inputs)
        expected = plain_loss(out[:, :DEPTH], weight, labels, scale=scales[0], **margins(out), **options)
        out = backbone(self.own(inputs))
        loss = head(out[:, :DEPTH], self.own(labels), **margins(out))
        if options.get("reduction") == "none":
            self.same(loss, expected[self.rows])
            loss, expected = (loss * self.own(upstream)).mean(), (expected * upstream).mean()
        else:
            self.same(loss, expected)
        loss.backward()
        expected.backward()
        self.same(head.weight.grad, self.shard(head, weight.grad))
        self.same(backbone.module.weight.grad, plain.weight.grad)
        self.same(scales[1].grad, scales[0].grad)

    def parity(self):
        self.compare(23, sub_centers=3, label_smoothing=0.1, reduction="none")
        self.compare(4, fallback="easy", reduction="sum")  # on three ranks, the last has no class
        self.compare(1, label_smoothing=0.2)

    def options(self):
        embeddings, weight, labels = self.problem(23)
        for options in ({}, {"margin": 0.2, "cos_margin": 0.3, "scale": 30, "straight_through": True}):
            head, own = self.head(weight, **options), self.own(embeddings)
            expected = plain_loss(embeddings, weight, labels, **options)
            loss = head(own, self.own(labels, torch.int8))
            self.same(loss, expected)
            self.same(
                torch.autograd.grad(loss, own)[0], self.ranks * torch.autograd.grad(expected, embeddings)[0][self.rows]
            )
        head.requires_grad_(False)
        head.margin = 0.4
        expected = plain_loss(embeddings, weight, labels, **{**options, "margin": 0.4})
        loss = torch.compile(copy.deepcopy(head), backend="eager")(own, self.own(labels))
        loss.backward(retain_graph=True)
        loss.backward()
        self.same(own.grad, 2 * self.ranks * torch.autograd.grad(expected, embeddings)[0][self.rows])
        with torch.inference_mode():
            self.same(head(own, self.own(labels)), expected)

    def initial_state(self):
        torch.manual_seed(0)
        head = ShardedArcFaceLoss(23, DEPTH, sub_centers=2, full_state_dict=False, device=self.device)
        assert list(head.state_dict()) == ["weight"]
        assert len(self.whole(head, head.weight).unique(dim=0)) == 46
        assert_close(head.state_dict()["weight"].full_tensor().flatten(0, 1).cpu(), self.whole(head, head.weight))
        assert ShardedArcFaceLoss(23, DEPTH, device="meta").state_dict()["weight"].shape == (23, DEPTH)
        with pytest.raises(ValueError, match=r"weight must hold all classes, with shape \[46, 12\], got \[45, 12\]"):
            head.load_state_dict({"weight": torch.zeros(45, DEPTH)})
        with pytest.raises(ValueError, match="optimizer must hold"):
            head.shard_optimizer_state(torch.optim.SGD([torch.zeros(1)]))
        for name, value in (("sample_rate", 0), ("sample_rate", 1.5), ("margin", 28.6), ("num_classes", 0)):
            with pytest.raises(ValueError, match=name):
                ShardedArcFaceLoss(**{"num_classes": 5, "embedding_size": DEPTH, name: value})

    def low_precision(self):
        """At a small scale, the error stays below the spacing of the type that the products read."""
        embeddings, weight, labels = self.problem(23)
        for dtype, autocast in ((torch.bfloat16, None), (torch.float16, None), (torch.float32, torch.bfloat16)):
            head, own = self.head(weight, torch.float32, scale=4.0), self.own(embeddings, dtype)
            rounded = embeddings.detach().to(dtype).double().requires_grad_()
            expected = plain_loss(rounded, weight, labels, scale=4.0)
            by_embeddings, by_weight = torch.autograd.grad(expected, (rounded, weight))
            with torch.autocast(self.device.type, autocast, enabled=bool(autocast)):
                loss = head(own, self.own(labels))
            loss.backward()
            assert (loss.dtype, own.grad.dtype, head.weight.grad.dtype) == (torch.float32, dtype, torch.float32)
            budget = torch.finfo(autocast or dtype).eps
            errors = [
                relative_error(loss, expected),
                relative_error(own.grad, self.ranks * by_embeddings[self.rows]),
                relative_error(head.weight.grad, self.shard(head, by_weight)),
            ]
            assert max(errors) < budget, (dtype, errors)
            if self.device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1":
                assert errors[2] > 1e-5, "the kernels' products read 16 bits"

    def small_losses(self):
        """Logits near 30 leave float32 no room for a loss near 1e-8, unless nothing large cancels."""
        _, weight, labels = self.problem(DEPTH)
        weight = (torch.eye(DEPTH) + 0.01 * weight.detach().float()).requires_grad_()
        labels = labels.abs() % DEPTH
        embeddings = weight.detach()[labels] + 0.05 * torch.randn(len(labels), DEPTH)
        options = {"scale": 28.0, "reduction": "none"}
        expected = plain_loss(embeddings, weight, labels, **options)
        assert expected.max() < 1e-6
        head = self.head(weight, torch.float32, **options)
        loss = head(self.own(embeddings), self.own(labels))
        assert_close(loss.cpu().double(), expected[self.rows], rtol=1e-4, atol=0)
        loss.mean().backward()
        expected.mean().backward()
        assert relative_error(head.weight.grad, self.shard(head, weight.grad).double()) < 1e-4

    def labels(self):
        embeddings, weight, labels = self.problem(23)
        head, own = self.head(weight), self.own(embeddings)
        for rows in (ROWS, 0):  # all ignored, and none at all
            loss = head(own[:rows], torch.full((rows,), -1, device=self.device))
            assert not any(x.any() for x in (loss, *torch.autograd.grad(loss, (own, head.weight))))

        bad, ignored = labels.clone(), labels.clone()
        bad[-1], ignored[-1] = 23, -1
        with (
            mock.patch.dict(os.environ, {"TRICAFFE_CHECK": "1"} if own.is_cuda else {}),
            pytest.raises(ValueError, match="labels must be whole and below 23, got 23 in row 3"),
        ):
            head(own, self.own(bad))
        with mock.patch.dict(os.environ, {} if own.is_cuda else {"TRICAFFE_CHECK": "0"}):
            loss = head(own, self.own(bad))
            assert loss.isnan()
            loss.backward()
            plain_loss(embeddings, weight, ignored).backward()
            self.same(own.grad, self.ranks * embeddings.grad[self.rows])
            self.same(head.weight.grad, self.shard(head, weight.grad))
            head.reduction = "none"
            expected = plain_loss(embeddings, weight, ignored, reduction="none").detach()
            expected[-1] = math.nan
            assert_close(head(own, self.own(bad)).cpu(), expected[self.rows], equal_nan=True, **EXACT)

    def disagreements(self):
        """The last rank is the odd one. Every rank gets an error, and the group still works afterwards."""
        embeddings, weight, labels = self.problem(23)
        head, own, own_labels = self.head(weight), self.own(embeddings), self.own(labels)
        last = self.ranks - 1
        for odd_call, message in (
            (lambda: head(own.float(), own_labels), f"embeddings must be the same.*float64.*float32.*rank {last}"),
            (lambda: head(own.detach(), own_labels), "embeddings must be the same.*without a gradient"),
            (lambda: head(own[:, :5], own_labels), "embeddings must have as many columns as weight, 12, got 5"),
            (lambda: head(own, own_labels[:3]), r"labels must have shape \[4\], got \[3\]"),
            (lambda: head(own, own_labels, margin=own[:, 0]), "margin must be the same"),
            (lambda: head(own, own_labels, margin=0.4), "margin must be the same.*0.5 on rank 0 and 0.4"),
            (lambda: self.head(weight[:22])(own, own_labels), "num_classes must be the same.*23.*22"),
            (lambda: self.head(weight).eval()(own, own_labels), "training must be the same"),
        ):
            with pytest.raises(ValueError, match=message):
                odd_call() if self.rank == last else head(own, own_labels)
        with pytest.raises(TypeError if self.rank == last else ValueError, match=r"labels must be a torch\.Tensor"):
            head(own, None if self.rank == last else own_labels)
        self.same(head(own, own_labels), plain_loss(embeddings, weight, labels))

    def sampling(self):
        """Each step equals the plain loss over the classes that got a gradient, under the same optimiser."""
        subs, classes = 2, 50 * self.ranks - 1
        embeddings, weight, labels = self.problem(classes, subs)
        options = {"sub_centers": subs, "label_smoothing": 0.1, "scale": 8.0}
        head, samples = self.head(weight, **options), []
        optimizers = [torch.optim.SGD([w], lr=0.1, momentum=0.9, weight_decay=0.01) for w in (weight, head.weight)]
        for head.sample_rate in (0.7, 0.7, 0.01):
            own = self.own(embeddings)
            loss = head(own, self.own(labels))
            loss.backward()
            used = self.whole(head, head.weight.grad).reshape(classes, -1).any(1)
            room = 35 if head.sample_rate == 0.7 else min(len(labels), len(head.local_classes))
            assert used[head.local_classes].sum() == room
            assert used[labels[labels >= 0]].all()
            among_used = torch.where(labels >= 0, used.cumsum(0)[labels.clamp(min=0)] - 1, -1)
            expected = plain_loss(embeddings, weight[used.repeat_interleave(subs)], among_used, **options)
            expected.backward()
            self.same(loss, expected)
            self.same(own.grad, self.ranks * embeddings.grad[self.rows])
            embeddings.grad = None
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            self.same(head.weight, self.shard(head, weight))
            samples.append(used)
        assert not torch.equal(samples[0], samples[1])
        self.same(head.eval()(own, self.own(labels)), plain_loss(embeddings, weight, labels, **options))

    def subgroup(self):
        group = dist.new_group([1, 2])
        if dist.get_rank() > 0:
            self.use(group)
            self.compare(3)  # the last rank has one class
            self.use(None)
        dist.barrier(dist.new_group())  # hangs if the module changed the count of groups on some ranks

    def _training(self, steps, resume):
        """Two more steps of two heads under Adam, which must end where `steps` steps in one process do."""
        torch.manual_seed(5)
        rows = math.lcm(6, self.ranks)  # the same batch on two ranks as on three
        inputs, labels = torch.randn(rows, DEPTH, dtype=torch.float64), torch.randint(4, (rows,))
        weights = [torch.randn(n, DEPTH, dtype=torch.float64).requires_grad_() for n in (4, 7 * 3)]
        plain = torch.nn.Linear(DEPTH, DEPTH, dtype=torch.float64)
        heads = [self.head(w * (not resume), sub_centers=k, scale=8.0) for w, k in zip(weights, (1, 3), strict=True)]
        backbone = DistributedDataParallel(copy.deepcopy(plain).to(self.device))
        model = torch.nn.ModuleList([backbone, *heads])
        optimizer = torch.optim.Adam(model.parameters(), lr=0.05, foreach=True)
        for head in heads:
            head.shard_optimizer_state(optimizer)
        if resume:
            state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
            dcp.load(state, checkpoint_id=self.directory)
            set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        own_inputs, own_labels = (x.tensor_split(self.ranks)[self.rank].to(self.device) for x in (inputs, labels))
        for _ in range(2):
            optimizer.zero_grad()
            out = backbone(own_inputs)
            sum(head(out, own_labels) for head in heads).backward()
            optimizer.step()
        if not resume:
            state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
            dcp.save(state, checkpoint_id=self.directory)

        reference = torch.optim.Adam([*plain.parameters(), *weights], lr=0.05)
        for _ in range(steps):
            reference.zero_grad()
            out = plain(inputs)
            sum(
                plain_loss(out, w, labels, scale=8.0, sub_centers=k) for w, k in zip(weights, (1, 3), strict=True)
            ).backward()
            reference.step()
        self.same(backbone.module.weight, plain.weight)
        for head, weight in zip(heads, weights, strict=True):
            self.same(head.weight, self.shard(head, weight))
            self.same(optimizer.state[head.weight]["exp_avg"], self.shard(head, reference.state[weight]["exp_avg"]))

    def save(self):
        self._training(2, resume=False)

    def resume(self):
        self._training(4, resume=True)

    def example(self):
        """The script as a user runs it, but in this process and its group, which saves a slow start."""
        with (
            mock.patch.object(sys, "argv", ["", "--checkpoint", str(self.directory / "example"), "--steps", "31"]),
            mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT),
            mock.patch.dict(os.environ, {"TRITON_INTERPRET": "0"}),
        ):
            runpy.run_path(str(EXAMPLE), run_name="__main__")

    def no_waiting(self):
        embeddings, weight, labels = self.problem(200 * self.ranks)
        head = self.head(weight, torch.float32, sample_rate=0.5)
        batch, margin = (self.own(embeddings, torch.bfloat16), self.own(labels)), torch.rand(ROWS, device=self.device)
        for mode in ("default", "error"):  # the first call compiles
            cuda.set_sync_debug_mode(mode)
            head(*batch, margin=margin).backward()
        cuda.set_sync_debug_mode("default")


def say(text):
    os.write(1, f"{text}\n".encode())


def main(rank, make_checks, backend, directory, names, store=None):
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if backend == "nccl" else torch.device("cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    os.environ["RANK"], ranks = str(rank), int(os.environ["WORLD_SIZE"])
    dist.init_process_group(backend, store, datetime.timedelta(seconds=120), ranks, rank)
    checks = make_checks(device, Path(directory))
    for name in names:
        start = time.monotonic()
        getattr(checks, name)()
        sys.stdout.flush()
        say(f"rank {rank} passed {name} in {time.monotonic() - start:.1f} s")
    dist.barrier()
    dist.destroy_process_group()


def run_ranks(make_checks):
    backend, directory, *names = sys.argv[1:]
    if "RANK" in os.environ:
        main(int(os.environ["RANK"]), make_checks, backend, directory, names)
        return
    for module in ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint.state_dict"):
        importlib.import_module(module)  # imports take longer than the checks, and forked ranks share them
    for name in names:
        say(f"<{name}>")
        with tempfile.TemporaryDirectory() as folder:
            arguments = make_checks, backend, directory, [name], f"file://{folder}/store"
            try:
                torch.multiprocessing.start_processes(
                    main, arguments, int(os.environ["WORLD_SIZE"]), start_method="fork"
                )
            except (
                torch.multiprocessing.ProcessRaisedException,
                torch.multiprocessing.ProcessExitedException,
            ) as error:
                say(error)
        say(f"</{name}>")
