"""Random short programs on a sharded weight and its gradient. Each step equals the one-device result, or is refused.

Every rank draws the same program from TRICAFFE_SEED. Hypothesis would shrink a failure apart on each, so this is plain.
"""

import contextlib
import math
import os
import random

import torch
from torch.nn import functional
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.testing import assert_close

from tricaffe.torch._shards.tensor import ShardedTensor

from .loop_worker import LoopChecks
from .sharded_worker import run_ranks

PROGRAMS, STEPS = 6 * int(os.environ.get("TRICAFFE_EXAMPLES", 20)), 14
# `x` and `y` are earlier results, `w` is the weight, and `like(*shape)` a plain tensor. These have a rule for a weight.
SERVED = """x + y; x * y; x - 2 * y; x / (y.abs() + 1); 2 - x; x**2; x.neg(); x.sign(); x.tanh(); x.clamp(-0.5, 0.5)
torch.where(x > y, x, y); torch.maximum(x, y); torch.lerp(x, y, 0.3); torch.addcmul(x, x, y, value=0.5); x // 0.3
x.log().nan_to_num(1, 2, 3); x.masked_fill(y > 0, 1); x.isfinite(); (x > 0) & (y > 0); x.float().double(); x.clone()
x + like(*x.shape); x * like(x.shape[-1]); x * like(len(x), 1); x - like(1, 1); x * like(); like(*x.shape) * x
x.mul_(0.5); x.div_(-4); x.mul_(like()); x.add_(y, alpha=0.1); x.copy_(y); x.copy_(like(*x.shape)); x.zero_()
x.fill_(0.25); x.clamp_(-0.1, 0.2); x.clamp_(min=0.1); x.masked_fill_(y > 0, 2); x.lerp_(y, 0.5); x.abs_().sqrt_()
x.div_(0.3, rounding_mode="floor"); x.mul_(y); x.data.mul_(3); x.detach().add_(1); torch.add(x, 1, out=y)
x.__setitem__(y > 0, 0); x.__setitem__(..., 1); x.__setitem__(slice(None), y); x.view(-1).mul_(2); x.data; x.detach()
x.flatten(); x.reshape(len(x), -1); x.view(len(x), 3, -1); x.unsqueeze(-1); x[:]; x[:, None]; x.contiguous()
x.sum(); x.mean(); x.max(); x.min(); x.amax(); (x > 0).any(); (x > -1).all(); (x > 0).sum(); x.abs().max()
x.norm(); x.norm(1); x.norm(math.inf); x.norm(-math.inf); x.norm(0); x.norm(3); torch.linalg.norm(x); x.square().sum()
torch.linalg.vector_norm(x, keepdim=True); x.sum(0); x.mean(0, True); x.amin(0); x.norm(dim=0); x.mean((0, 1))
x.sum(1); x.norm(dim=1, keepdim=True); x.amax(-1, True); (x > 0).all(1); functional.normalize(x); torch.equal(x, y)
torch.zeros_like(x); torch.full_like(x, 2); x.new_ones(x.shape); x.new_zeros(3); x.type_as(like()); like(2).to(x)
torch._foreach_norm([like(2), x, y]); torch._foreach_mul_([x, like(2)], [2.0, 3.0]); torch._foreach_add([x, y], [y, x])
torch._foreach_max([x, like(3)]); torch._foreach_copy_([like(2), x], [like(2), y]); torch._foreach_div_([x], like())
clip_grad_norm_([w], 0.1); clip_grad_norm_([w], 0.1, 1); clip_grad_value_([w], 0.05); w.grad.norm(); w.grad.norm()
setattr(w, "grad", x / 4); setattr(w.grad, "data", x.data / 4); setattr(w, "data", x.clone()); x.numel(); x.shape
x.renorm_(2, 0, 0.1); x.renorm(1, 0, 0.5)"""
OTHERS = """x[0]; x[1:]; x[:, :2]; x[::2]; x[[0]]; x[x > 0]; x.T; x.view(1, -1); x.view(-1, 2); x[None]; x.squeeze()
x.flip(0); x.roll(1, 0); x.cumsum(0); x.softmax(0); x.sort(0); x.topk(1, 0); x.argmax(); x.max(0); x.median(); x.std()
x.var(0); x.prod(); x.logsumexp(0); x.count_nonzero(); x.nonzero(); x.tril(); x.diagonal(); x.repeat(2, 1); x.unique()
x @ like(x.shape[-1], 2); torch.dot(x.flatten(), y.flatten()); torch.cat([x, y]); torch.stack([x, y]); x.chunk(2)
x.renorm_(2, 1, 0.1); x.index_fill_(0, torch.tensor([0]), 1); x.__setitem__(0, 1); x.fill_diagonal_(1); x.tolist()
x + like(2, *x.shape); x + like(2, 1); x[:, :1].expand(x.shape); x.expand(2, *x.shape); x.sum(1) + x; list(x)
like(*x.shape).add_(x); like().add_(x.sum()); torch.add(x, y, out=like(*x.shape)); x.view(torch.int64); x.item()
torch.allclose(x, y); torch.dist(x, y); functional.mse_loss(x, y); torch.cosine_similarity(x, y); x.norm("nuc")
functional.layer_norm(x, x.shape); x.as_strided((2,), (1,)); x.narrow(0, 1, 1); x.aminmax(); x.any(()); x.set_(y)
torch.linalg.matrix_norm(x); torch.linalg.norm(x, 2); x.transpose_(0, 1); x.unsqueeze_(0)
x.view(-1, 1); x.to_sparse()"""
# Plain results of `x`, which is computed from the weight. Each rank goes on from one with its own data.
ENTRYWISE = "w; 2 * w; w.square(); functional.normalize(w); w.tanh() * w.sum(); w - w.mean(0); w.flatten(); w.sum(1)"
REDUCED = """x.sum(); x.mean(); x.norm(); x.norm(3); x.max(); x.amin(); x.sum(0); x.mean(0, True); x.norm(dim=0)
torch.linalg.norm(x); functional.l1_loss(x, like(*x.shape)); torch._foreach_norm([like(2), x])[1]"""
SERVED, OTHERS, ENTRYWISE, REDUCED = (
    [step.strip() for step in text.replace("\n", ";").split(";")] for text in (SERVED, OTHERS, ENTRYWISE, REDUCED)
)
NAMES = {"torch": torch, "math": math, "functional": functional}
NAMES |= {"clip_grad_norm_": clip_grad_norm_, "clip_grad_value_": clip_grad_value_}


def _run(step, values, picks):
    generator = torch.Generator().manual_seed(0)
    names = {"x": values[picks[0]], "y": values[picks[1]], "w": values[0]}
    return eval(step, NAMES | names | {"like": lambda *x: torch.randn(x, generator=generator, dtype=torch.float64)})


class ProgramChecks(LoopChecks):
    def equal(self, ours, theirs):
        if isinstance(theirs, list | tuple):
            for pair in zip(ours, theirs, strict=True):
                self.equal(*pair)
        elif isinstance(ours, ShardedTensor):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            each = len(theirs) // ours.sharding.split.classes
            own = theirs[self.classes.start * each : self.classes.stop * each]
            assert_close(ours.to_local(), own, equal_nan=True)
        elif isinstance(theirs, torch.Tensor):
            assert_close(ours, theirs, equal_nan=True)
        else:
            assert ours == theirs

    def pools(self, classes, subs):
        both = self.runs(classes, sub_centers=subs)
        self.classes = both[1].head.local_classes
        for run in both:
            run.loss(0).backward()
        return [[run.head.weight, run.head.weight.grad] for run in both]

    def step(self, step, pools, picks):
        """Returns whether it was served, or None if one device raises too."""
        (theirs, ours), before = pools, [x.detach().clone() for x in pools[0]]
        try:
            result = _run(step, ours, picks)
        except Exception as error:
            self.equal(ours, before)
            if "sharded" in str(error) and "to_local()" in str(error):
                return False
            with contextlib.suppress(Exception):
                _run(step, theirs, picks)
                return error
            return None
        wanted = _run(step, theirs, picks)
        self.equal([result, ours], [wanted, theirs])
        for pool, x in zip(pools, (wanted, result), strict=True):
            pool += [x] if isinstance(result, ShardedTensor) and x.dtype == torch.float64 else []
            pool[1] = pool[0].grad
        return True

    def each_step(self):
        for step in SERVED + OTHERS:
            for mode in (torch.no_grad, torch.inference_mode):
                pools = self.pools(4, 2)
                with mode():
                    outcome = self.step(step, pools, (1, 0))
                assert outcome is True or (step in OTHERS and outcome in (False, None)), (step, mode, outcome)

    def backward_passes(self):
        """The gradient is that of the mean of the ranks' values."""
        for number in range(PROGRAMS // 2):
            draw = random.Random(f"{os.environ.get('TRICAFFE_SEED', 0)} {number}")
            terms = [(draw.choice(ENTRYWISE), draw.choice(REDUCED)) for _ in range(draw.choice([1, 2]))]
            (theirs, _), (ours, _) = self.pools(draw.choice([1, 2, 4, 7]), draw.choice([1, 2]))
            if draw.random() < 0.5:
                theirs.grad = ours.grad = None
            for w, ranks in ((theirs, range(self.ranks)), (ours, [self.rank])):
                results = [_run(last, [w, _run(first, [w], (0, 0))], (1, 1)) for first, last in terms]
                (sum((x * (1 + rank)).sin().sum() for x in results for rank in ranks) / len(ranks)).backward()
            assert isinstance(ours.grad, ShardedTensor), terms
            self.equal(ours.grad, theirs.grad)

    def programs(self):
        for number in range(PROGRAMS):
            draw, program = random.Random(f"{os.environ.get('TRICAFFE_SEED', 0)} {number}"), []
            pools = self.pools(draw.choice([1, 2, 4, 7]), draw.choice([1, 2]))
            for _ in range(STEPS):
                picks = [draw.choice([0, 1, 1, len(pools[0]) - 1, draw.randrange(len(pools[0]))]) for _ in range(2)]
                program.append((draw.choice(SERVED if draw.random() < 0.8 else OTHERS), picks))
                try:
                    with torch.no_grad():
                        outcome = self.step(program[-1][0], pools, picks)
                    assert not isinstance(outcome, Exception), outcome
                except Exception as error:
                    error.add_note(f"program {number}, on {pools[0][0].shape}: {program}")
                    raise
                if outcome is None:  # a failed call may leave its operands in any state
                    break


if __name__ == "__main__":
    run_ranks(ProgramChecks)
