"""The peak memory and the time of a head's whole training step: weight, gradient, optimiser and scratch."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tricaffe.torch as tc
from tricaffe._tune.processes import workers

from . import formulas, partial_fc, store, timing


class Size(NamedTuple):
    batch: int
    classes: int
    depth: int = 512


FULL, QUICK, WARM_UP = Size(128, 600_000), Size(32, 20_000), Size(8, 100)
SAMPLE_RATES = (0.1, 0.01)
STEPS = 5  # the first makes the optimiser's state, and is not timed
Step = Callable[[Tensor, Tensor], None]  # trains on embeddings and labels
# Unfused, weight decay copies the gradient, and that would hide the difference between the heads.
OPTIONS: dict[str, dict[str, Any]] = {
    "SGD": {"lr": 0.1, "momentum": 0.9, "weight_decay": 5e-4, "fused": True},
    "AdamW": {"fused": True},
}


class Setup(NamedTuple):
    head: str
    sample_rate: float = 1.0
    optimiser: str = "SGD"
    dtype: torch.dtype = torch.float32  # of the centres and the embeddings


def _weight(size: Size) -> Tensor:
    return torch.empty(size.classes, size.depth).normal_(0, 0.01)


def _stepping(loss: Callable[[Tensor, Tensor], Tensor], optimizer: torch.optim.Optimizer) -> Step:
    def step(embeddings: Tensor, labels: Tensor) -> None:
        loss(embeddings, labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def trainer(setup: Setup, size: Size) -> Step:
    name, rate, kind, dtype = setup
    if name.startswith("tricaffe"):
        head = tc.nn.ArcFaceLoss(
            size.classes, size.depth, sample_rate=rate, sparse_grad=name != "tricaffe", dtype=dtype
        )
        return _stepping(head, getattr(tc.optim, kind)(head.parameters(), lazy="lazy" in name, **OPTIONS[kind]))
    if name == "first Partial FC":
        weight = _weight(size)
        return functools.partial(partial_fc.first_step, weight, torch.zeros_like(weight), rate, OPTIONS["SGD"])
    losses: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
        "Partial FC": functools.partial(partial_fc.loss, sample_rate=rate),
        "eager": functools.partial(formulas.margin_cross_entropy, torch),
        "linear_cross_entropy": functools.partial(formulas.linear_cross_entropy, chunk=64),
    }
    weight = _weight(size).requires_grad_()
    return _stepping(lambda x, labels: losses[name](x, weight, labels), torch.optim.SGD([weight], **OPTIONS["SGD"]))


def setups() -> list[Setup]:
    ours = "tricaffe", "tricaffe, sparse", "tricaffe, sparse and lazy"
    whole = ["tricaffe", "Partial FC", "eager", *["linear_cross_entropy"] * formulas.HAS_LINEAR_CROSS_ENTROPY]
    return [
        *map(Setup, whole),
        *(Setup(name, rate) for rate in SAMPLE_RATES for name in (*ours, "Partial FC", "first Partial FC")),
        *(Setup(name, SAMPLE_RATES[0], "AdamW") for name in ours),
        *(Setup(f"{name}, bf16", SAMPLE_RATES[0], kind, torch.bfloat16) for kind in OPTIONS for name in ours[1:]),
    ]


def _train(setup: Setup, size: Size, device: str, seconds: list[float]) -> None:
    with torch.device(device):
        step = trainer(setup, size)
    for _ in range(STEPS if setup.sample_rate < 1 else 2):
        embeddings = torch.randn(size.batch, size.depth, device=device, dtype=setup.dtype, requires_grad=True)
        labels = torch.randint(size.classes, (size.batch,), device=device)
        timing.wait(device)
        start = time.perf_counter()
        step(embeddings, labels)
        timing.wait(device)
        seconds.append(time.perf_counter() - start)


def measure(setup: Setup, size: Size, device: str) -> dict[str, object]:
    seconds: list[float] = []
    _train(setup, WARM_UP, device, [])  # so that lazy imports are not counted
    peak = timing.peak_bytes(lambda: _train(setup, size, device, seconds), device)
    if peak is None:
        raise RuntimeError("a CPU's peak memory can be read on Linux only")
    weight = size.classes * size.depth * torch.float32.itemsize
    figures = {"peak MB": round(peak / 1e6), "weights": round(peak / weight, 2)}
    row = {"head": setup.head, "sample rate": setup.sample_rate, "optimiser": setup.optimiser}
    return row | figures | {"ms": round(1e3 * statistics.median(seconds[1:]))}


def rows(size: Size, device: str) -> Iterator[dict[str, object]]:
    """Each head runs in a process of its own, so that none reuses what another left with the allocator."""
    environment = store.environment(device)
    setting = size._asdict() | {"hardware": environment["hardware"], "torch": environment["versions"]["torch"]}
    for setup in setups():
        with workers(1) as pool:
            yield pool.submit(measure, setup, size, device).result() | setting
