"""The four ranks of test_dtensor.py. Each makes the whole problem, and compares with a call on plain tensors."""

import copy
import random

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

import tricaffe.torch as tc
from tests.support.cases import BOXES, BY_NAME, CASES, LABELS, Case, uniform

from .nn.sharded_worker import EXACT, plain_loss, relative_error, run_ranks

RANKS = 4  # the cases have 5 rows, so shards have 2, 2, 1 and 0


def spread(x, mesh, placements):
    """`x` as a leaf with these placements, or plain for None. No term of a partial sum is `x` itself."""
    if placements is None:
        return x.detach().clone().requires_grad_(x.requires_grad)
    cut = [Replicate() if p.is_partial() else p for p in placements]
    local = distribute_tensor(x.detach(), mesh, cut, src_data_rank=None).to_local().clone()
    for axis, p in enumerate(placements):
        if p.is_partial():
            local *= (2, -1, 1, -1)[mesh.get_local_rank(axis)]
    made = DTensor.from_local(local, mesh, placements, shape=x.shape, stride=x.stride())
    return made.requires_grad_(x.requires_grad)


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def leaves_of(case):
    return [x.requires_grad_(i < case.leaves) for i, x in enumerate(case.inputs())]


class Detector(torch.nn.Module):
    def __init__(self, head):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 2, 1, dtype=torch.float64)
        self.pool, self.head = tc.nn.RoIAlign(2, 0.5, 2), head

    def forward(self, images, labels=None):
        embeddings = self.pool(self.conv(images), [BOXES[:1, 1:]] * len(images)).flatten(1)
        return embeddings if labels is None else self.head(embeddings, labels)


class Checks:
    def __init__(self, device, directory):
        self.rank = dist.get_rank()
        self.line = init_device_mesh("cpu", (RANKS,))
        self.grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards"))
        self.random = random.Random(0)
        self.rows = slice(2 * self.rank, 2 * self.rank + 2)

    def compare(self, case, mesh, layout, function=None):
        plain = leaves_of(case)
        expected = case.call(tc, *plain)
        upstream = uniform(*expected.shape)
        given = [spread(x, mesh, placements) for x, placements in zip(plain, layout, strict=True)]
        out = (function or case.call)(tc, *given)
        assert isinstance(out, DTensor) == (layout[0] is not None)
        actual = whole(out)
        grads = torch.autograd.grad(actual, given[: case.leaves], upstream)
        assert [isinstance(x, DTensor) for x in grads] == [x is not None for x in layout[: case.leaves]]
        assert_close(
            [actual, *map(whole, grads)],
            [expected, *torch.autograd.grad(expected, plain[: case.leaves], upstream)],
            **EXACT,
            msg=lambda text: f"{case} with {layout}: {text}",
        )

    def sweep(self, case):
        """The first input takes each placement, and two pairs; the others take random ones or are plain."""
        options = [[*map(Shard, range(x.ndim)), Replicate(), Partial()] for x in case.inputs()]
        for first, mesh in [*[(p, self.line) for p in options[0]], (Shard(0), self.grid), (Partial(), self.grid)]:
            layout = [self.random.choices(x, k=mesh.ndim) if self.random.random() < 0.7 else None for x in options]
            layout[0] = [first, *self.random.choices(options[0], k=mesh.ndim - 1)]
            self.compare(case, mesh, layout)
        if len(options) > 1:
            self.compare(case, self.grid, [None, *[self.random.choices(x, k=2) for x in options[1:]]])

    def placements(self):
        for case in CASES:
            if case.name not in ("power_fraction", "caffe", "roi_align"):
                self.sweep(case)
        self.sweep(Case("tile_rows", lambda: [uniform(5, 3)], lambda api, x: api.tile(x, 3, -2)))
        self.sweep(Case("transposed", lambda: [uniform(5, 3)], lambda api, x: api.power(x.t(), 2).t()))
        for layout in ([[Shard(0)] * 2, *[None] * 4], [[Shard(0)] * 2, *[[Partial(), Replicate()]] * 4]):
            self.compare(BY_NAME["angular_margin"], self.grid, layout)
        mean = Case("mean", BY_NAME["loss"].make, lambda api, *x: api.margin_cross_entropy(*x)[None], 2, 2)
        self.compare(mean, self.line, [[Shard(0)]] * 3)

    def unit_axes(self):
        """Caffe's shapes, which are reshaped on the way in and out."""
        caffe = [uniform(5, 11, 1, 1), LABELS.double().view(5, 1, 1, 1)]
        self.sweep(Case("caffe_margin", lambda: caffe, lambda api, x, y: api.cosin_add_m(x, y)))
        self.sweep(Case("axis", lambda: [uniform(5, 3, 1)], lambda api, x: api.bucket_one_hot(x, axis=2, min_axes=4)))

    def box_lists(self):
        def pool(api, x, *boxes):
            return api.roi_align(x, boxes, 2, 0.5, box_grad=True)

        self.sweep(Case("list", lambda: [uniform(2, 3, 10, 19), BOXES[:2, 1:], BOXES[2:, 1:]], pool, 3))

    def no_gather(self):
        for name in ("power", "tile", "one_hot", "cosin_add_m", "angular_margin"):
            case = BY_NAME[name]
            for mesh, split in ((self.line, (Shard(0),)), (self.grid, (Shard(0), Shard(0)))):
                inputs = [
                    spread(x, mesh, split) if i in case.rows else x.detach() for i, x in enumerate(leaves_of(case))
                ]
                with CommDebugMode() as log:
                    out = case.call(tc, *inputs)
                    out.backward(out.detach())
                assert log.get_total_counts() == 0, (name, log.get_comm_counts())
                assert out.placements == inputs[0].grad.placements == split
        with CommDebugMode() as log:
            tc.angular_margin(inputs[0], LABELS)
            assert log.get_total_counts() == 0
            tc.tile(inputs[0], 2, 0)
        assert log.get_total_counts() > 0

    def own_rows(self):
        """A sharded weight beside each rank's own plain rows."""
        torch.manual_seed(0)
        embeddings, weight, labels = uniform(8, 6), uniform(7, 6).requires_grad_(), torch.randint(7, (8,))
        expected = plain_loss(embeddings, weight, labels, reduction="none")
        expected.mean().backward()
        for mesh, placements in ((self.line, [Shard(0)]), (self.grid, [Replicate(), Shard(1)])):
            sharded = spread(weight, mesh, placements)
            loss = tc.margin_cross_entropy(embeddings[self.rows], sharded, labels[self.rows])
            loss.backward()
            assert_close([loss, sharded.grad.full_tensor()], [expected[self.rows].mean(), weight.grad], **EXACT)

    def head(self):
        head = tc.nn.ArcFaceLoss(3, 6, sub_centers=2, dtype=torch.float64)
        del head.weight

        def logits(api, embeddings, weight, scale):
            head.weight, head.scale = weight, scale
            out = head.logits(embeddings)
            assert_close(whole(head.predict(embeddings)), whole(out).argmax(1))
            return out

        self.sweep(Case("logits", lambda: [uniform(5, 6), uniform(6, 6), torch.tensor(3.0)], logits, 3))

    def top_k(self):
        torch.manual_seed(0)
        embeddings, weight = uniform(5, 6), uniform(14, 6).requires_grad_()
        expected = tc.cosine_top_k(embeddings, weight, 3, sub_centers=2, exclude=torch.arange(5))
        for first, second in (([Shard(0)], [Shard(0)]), (None, [Shard(1)]), ([Partial()], None)):
            given = spread(embeddings, self.line, first), spread(weight, self.line, second)
            found = tc.cosine_top_k(*given, 3, sub_centers=2, exclude=torch.arange(5))
            assert {isinstance(x, DTensor) for x in found} == {first is not None}
            assert_close([*map(whole, found)], expected, **EXACT)

    def sampled_curriculum(self):
        """One computation over the mesh has one sample and one t, however the ranks are seeded."""
        torch.manual_seed(0)
        head = tc.nn.CurricularFaceLoss(40, 6, scale=4.0, sample_rate=0.25, dtype=torch.float64)
        embeddings, weight, labels = uniform(5, 6), head.weight, torch.tensor([3, 39, 17, 3, 20])
        head.weight = torch.nn.Parameter(spread(weight, self.grid, [Shard(0), Shard(1)]))
        torch.manual_seed(self.rank)
        given = [spread(x, self.grid, [Shard(0), Replicate()]) for x in (embeddings, labels[:, None])]
        loss, stats = head(*given, return_stats=True)
        loss.backward()
        grad = whole(head.weight.grad)
        chosen, t = grad.any(1).nonzero()[:, 0], torch.cosine_similarity(embeddings, weight[labels]).mean().item() / 100
        local = torch.searchsorted(chosen, labels)
        expected, among = tc.margin_cross_entropy(
            embeddings, weight[chosen], local, scale=4.0, curriculum=t, return_stats=True
        )
        expected.backward()
        assert len(chosen) == 10
        actual = whole(loss), grad, whole(stats.rival), head.t.item()
        assert_close(actual, (expected, weight.grad, chosen[among.rival], t), **EXACT)

    def ddp(self):
        """DDP overwrites t with rank 0's before each call, also between a call and its backward."""
        torch.manual_seed(0)
        plain = tc.nn.CurricularFaceLoss(7, 6, scale=4.0, dtype=torch.float64)
        model = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(plain))
        (first, second), labels = uniform(2, 8, 6), torch.randint(7, (8,))
        (model(first[self.rows], labels[self.rows]) + model(second[self.rows], labels[self.rows])).backward()
        plain(first[:2], labels[:2])
        plain(second[self.rows], labels[self.rows])
        assert_close(model.module.t, plain.t, **EXACT)

    def second_derivatives(self):
        plain = uniform(5, 3).requires_grad_()
        for placement in (Shard(0), Replicate()):
            x = spread(plain, self.line, [placement])
            if torch.__version__ < "2.14":
                with pytest.raises(NotImplementedError, match="create_graph"):
                    torch.autograd.grad(tc.power(x, 3).sum(), x, create_graph=True)
                continue
            (slope,) = torch.autograd.grad(tc.power(x, 3).sum() + x.square().sum(), x, create_graph=True)
            assert_close(torch.autograd.grad(slope.sum(), x)[0].full_tensor(), 6 * plain + 2)

    def errors(self):
        cosine, maps = (spread(x, self.line, [Shard(0)]) for x in (uniform(8, 11), uniform(4, 3, 10, 19)))
        with pytest.raises(ValueError, match=r"labels must have shape \[8\], got \[2\]"):
            tc.angular_margin(cosine, LABELS[:2])
        with pytest.raises(ValueError, match="cosine and labels must be on one device mesh"):
            tc.angular_margin(cosine, spread(torch.arange(8), self.grid, [Replicate()] * 2))
        with pytest.raises(ValueError, match="boxes must be the same on every rank"):
            tc.roi_align(maps, BOXES[: 2 + (self.rank == 3)], 2)
        with pytest.raises(TypeError, match="plain tensors, got a sharded one"):
            tc.nn.ShardedArcFaceLoss(8, 11)(cosine, torch.arange(8))

    def compiled(self):
        rows = [Shard(0)]
        for name, layout in (
            ("angular_margin", [rows, rows, None, [Replicate()], None]),
            ("loss", [None, rows, None]),
        ):
            case = BY_NAME[name]
            self.compare(case, self.line, layout, torch.compile(case.call, backend="aot_eager", fullgraph=True))

    def fsdp(self):
        self._fsdp(tc.nn.ArcFaceLoss, self.line, head_too=False)
        self._fsdp(tc.nn.CosFaceLoss, self.line, head_too=True)
        self._fsdp(tc.nn.ArcFaceLoss, self.grid, head_too=True)
        self._fsdp(tc.nn.CosFaceLoss, self.line, head_too=False, dtype=torch.bfloat16)
        self._fsdp(tc.nn.ArcFaceLoss, self.line, head_too=True, dtype=torch.bfloat16)
        self._fsdp_curricular()

    def _fsdp_curricular(self):
        torch.manual_seed(0)
        plain = tc.nn.CurricularFaceLoss(40, 6, scale=4.0, sample_rate=0.25, dtype=torch.float64)
        model, embeddings, labels = fully_shard(copy.deepcopy(plain), mesh=self.line), uniform(8, 6), torch.arange(8)
        results = []
        for head in (model, plain):
            torch.manual_seed(self.rank)
            loss, stats = head(embeddings[self.rows], labels[self.rows], return_stats=True)
            loss.backward()
            results.append([loss, *stats, head.t, *head.top_k(embeddings[self.rows], 3)])
        dist.all_reduce(plain.weight.grad)
        assert_close([whole(model.weight.grad), *results[0]], [plain.weight.grad / RANKS, *results[1]], **EXACT)

    def _fsdp(self, loss, mesh, head_too, dtype=None):
        """7 classes of 3 centres: the shards are uneven, and cut through classes."""
        torch.manual_seed(0)
        plain = Detector(loss(7, 8, scale=4.0, sub_centers=3, dtype=torch.float64))
        images, labels, probe = 4 * uniform(8, 3, 10, 19), torch.randint(7, (8,)), uniform(8, 8)
        model, policy = copy.deepcopy(plain), MixedPrecisionPolicy(dtype, dtype and torch.float32)
        for module in [model.head] * head_too + [model]:
            fully_shard(module, mesh=mesh, mp_policy=policy)

        def same(actual, expected):
            assert relative_error(whole(actual), expected) < (0.05 if dtype else 1e-9)

        def score():
            logits = model.head.logits(probe[self.rows])
            same(logits, plain.head.logits(probe)[self.rows])
            assert_close(model.head.predict(probe[self.rows]), logits.argmax(1))

        for step in (
            lambda net, rows: net(images[rows], labels[rows]),
            lambda net, rows: net.head.logits(net(images[rows])).square().mean(),
            lambda net, rows: net(images[rows], labels[rows]),
        ):
            for net, rows in ((plain, slice(None)), (model, self.rows)):
                net.zero_grad()
                step(net, rows).backward()
                torch.optim.SGD(net.parameters(), lr=1e-4).step()
            for actual, expected in zip(model.parameters(), plain.parameters(), strict=True):
                same(actual.grad, expected.grad)
            assert isinstance(model.head.weight, DTensor)
            score()
        (model.head if head_too else model).unshard()
        assert not isinstance(model.head.weight, DTensor)
        score()

    def bfloat16_centres(self):
        """Under DDP and FSDP2, steps far below the spacing give the bits of one device."""
        for wrap in (
            torch.nn.parallel.DistributedDataParallel,
            lambda head: fully_shard(head, mesh=self.line),
            lambda head: fully_shard(head, mesh=self.grid),
        ):
            torch.manual_seed(0)
            plain = tc.nn.ArcFaceLoss(41, 16, dtype=torch.bfloat16)
            model, before = wrap(copy.deepcopy(plain)), plain.weight.detach().clone()
            (weight,) = model.parameters()
            optimizers = [tc.optim.AdamW([x], 2e-6) for x in (weight, plain.weight)]
            for _ in range(3):
                model.zero_grad()
                model(uniform(8, 16).bfloat16()[self.rows], torch.arange(8)[self.rows]).backward()
                plain.weight.grad = whole(weight.grad)
                for optimizer in optimizers:
                    optimizer.step()
            assert torch.equal(whole(weight), plain.weight)
            assert (plain.weight != before)[before.abs() > 0.01].any()
        by_columns = fully_shard(copy.deepcopy(plain), mesh=self.line, shard_placement_fn=lambda _: Shard(1))
        by_columns.weight.grad = torch.ones_like(by_columns.weight)
        with pytest.raises(ValueError, match="split by rows alone"):
            tc.optim.SGD(by_columns.parameters()).step()

    def fsdp_beside_sharded_head(self):
        torch.manual_seed(0)
        plain = Detector(tc.nn.ArcFaceLoss(7, 8, dtype=torch.float64))
        images, labels = uniform(8, 3, 10, 19), torch.randint(7, (8,))
        model = copy.deepcopy(plain)
        model.head = tc.nn.ShardedArcFaceLoss(7, 8, dtype=torch.float64)
        model.head.load_state_dict(plain.head.state_dict())
        with pytest.raises(RuntimeError, match="ignored_params"):
            fully_shard(copy.deepcopy(model), mesh=self.line)
        fully_shard(model, mesh=self.line, ignored_params={model.head.weight})
        plain(images, labels).backward()
        model(images[self.rows], labels[self.rows]).backward()
        assert_close(model.conv.weight.grad.full_tensor(), plain.conv.weight.grad, **EXACT)
        assert_close(model.head.weight.grad.to_local(), plain.head.weight.grad[self.rows], **EXACT)


if __name__ == "__main__":
    run_ranks(Checks)
