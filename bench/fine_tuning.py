"""How near centres get to the true ones when they are fine-tuned with small steps, in float32 and in bfloat16."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.nn.functional import cosine_similarity, normalize

import tricaffe.torch as tc


class Size(NamedTuple):
    steps: int
    batch: int = 256
    classes: int = 2000
    depth: int = 128


FULL, QUICK = Size(800), Size(20, 32, 200)
RATE = 1e-4
START_NOISE, EXAMPLE_NOISE = 1.5, 1.0  # lengths, beside a true centre of length 1
OPTIMISERS = ("torch.optim", "tc.optim", "tc.optim, lazy")


def measure(size: Size, optimiser: str, dtype: torch.dtype, device: str) -> dict[str, object]:
    """Every run sees the same examples and the same samples of the classes."""
    torch.manual_seed(0)

    def around(centres: torch.Tensor, noise: float) -> torch.Tensor:
        return normalize(centres + noise * normalize(torch.randn_like(centres)))

    truth, ours = normalize(torch.randn(size.classes, size.depth, device=device)), optimiser != "torch.optim"
    start = around(truth, START_NOISE).bfloat16()
    head = tc.nn.ArcFaceLoss(size.classes, size.depth, sample_rate=0.5, sparse_grad=ours, device=device, dtype=dtype)
    head.load_state_dict({"weight": start})
    optimizer = (
        tc.optim.AdamW(head.parameters(), RATE, lazy="lazy" in optimiser)
        if ours
        else torch.optim.AdamW(head.parameters(), RATE)
    )
    torch.manual_seed(1)
    for _ in range(size.steps):
        labels = torch.randint(size.classes, (size.batch,), device=device)
        head(around(truth[labels], EXAMPLE_NOISE).to(dtype), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    before, after = (round(cosine_similarity(x.float(), truth).mean().item(), 4) for x in (start, head.weight))
    return {"optimiser": optimiser, "centres": str(dtype).removeprefix("torch."), "before": before, "after": after}


def rows(size: Size, device: str) -> Iterator[dict[str, object]]:
    for optimiser in OPTIMISERS:
        for dtype in (torch.float32, torch.bfloat16):
            yield measure(size, optimiser, dtype, device)
