"""The table of fixed calls in `autograd/_check/cases.py`, as the suites of both frameworks use it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from tricaffe._check import cases
from tricaffe.ops.registry import PRIMITIVES

BOXES, ROTATED, CUBOIDS, LABELS = map(
    torch.tensor, (cases.FIVE_BOXES, cases.FIVE_ROTATED, cases.FIVE_CUBOIDS, cases.FIVE_LABELS)
)


@dataclass(frozen=True)
class Case:
    name: str
    make: Callable  # () -> float64 tensors: first those with gradients, then the fixed ones
    call: Callable  # (api, *tensors), where api is tricaffe.torch, a JAX adapter or tests.support.reference
    leaves: int = 1
    data: int = 1  # how many leading tensors take the type under test; other floats stay float32 or float64
    rows: tuple = (0,)  # the inputs that have one entry per row of the result
    forward_mode: bool = True

    def inputs(self, dtype=torch.float64, device="cpu"):
        torch.manual_seed(1)
        wide = torch.float64 if dtype == torch.float64 else torch.float32
        return [
            x.to(device, (dtype if i < self.data else wide) if x.is_floating_point() else x.dtype, copy=True)
            for i, x in enumerate(self.make())
        ]

    def __str__(self):
        return self.name


def uniform(*shape, low=-0.95, high=0.95):
    return torch.empty(shape, dtype=torch.float64).uniform_(low, high)


def from_row(row):
    arrays = row.arrays()
    order = sorted(range(len(arrays)), key=lambda i: arrays[i].dtype.kind != "f")
    places = [order.index(i) for i in range(len(arrays))]

    def make():
        return [
            torch.tensor(arrays[i]).double() if arrays[i].dtype.kind == "f" else torch.tensor(arrays[i]) for i in order
        ]

    # As plain Python, which torch.compile can trace.
    op, shapes = row.op, [len(x) if isinstance(x, list) else 0 for x in row.inputs]
    keywords = [name for name, x in row.options.items() if hasattr(x, "dtype")]
    options = {name: x for name, x in row.options.items() if name not in keywords}

    def call(api, *tensors):
        rest = [tensors[i] for i in places]
        inputs = [[rest.pop(0) for _ in range(count)] if count else rest.pop(0) for count in shapes]
        return getattr(api, op)(*inputs, **options, **{name: rest.pop(0) for name in keywords})

    data, forward_mode = sum(x.dtype == "float64" for x in arrays), op not in PRIMITIVES or bool(PRIMITIVES[op].jvp)
    return Case(row.name, make, call, row.leaves, data, row.rows, forward_mode)


CASES = [from_row(row) for row in cases.TABLE if row.rows]
BY_NAME = {case.name: case for case in CASES}
# These have several results, or no gradient, so only the tests that ask for them get them.
OTHER_CASES = [from_row(row) for row in cases.TABLE if row.name and not row.rows]
