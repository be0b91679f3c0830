"""Options and checks."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

from .. import checks
from ..primitive import Array, Output, Tensor

Kind = Literal["sgd", "adamw"]
MOST_DEPTH = 2**31 - 2**20  # the kernel numbers columns in int32
DIGITS = 8
"""The rounding's counter is a 64-bit number, in digits of base 256 with the lowest first.

Loading a state dict casts every tensor to its parameter's type, and bfloat16 holds such digits exactly.
"""


class Options(NamedTuple):
    kind: Kind
    lazy: bool = False  # whether rows without a gradient stay as they are
    maximize: bool = False
    nesterov: bool = False
    first_row: int = 0  # of a shard, among the whole parameter's rows


class Inputs(NamedTuple):
    """The first five are written to. The tables are [rows, depth]."""

    parameter: Tensor
    mean: Tensor  # SGD's momentum, or AdamW's first moment
    squares: Tensor  # AdamW's second moment
    largest: Tensor  # that one's running maximum
    counter: Tensor  # which this step's random bits come from. With it, bfloat16 tables are rounded stochastically
    rows: Tensor  # those of `grad` in the parameter, all different; or None if it has them all
    grad_scale: Tensor  # what `grad` is divided by
    found_inf: Tensor  # unless it is 0, nothing changes
    step: Tensor  # AdamW's count, with this step
    beta2: Tensor
    eps: Tensor
    dampening: Tensor
    beta1: Tensor  # or SGD's momentum
    weight_decay: Tensor
    lr: Tensor
    grad: Tensor

    @property
    def tables(self) -> list[Tensor]:
        return [x for x in self[:4] if x is not None]


WRITTEN = Inputs._fields[:5]
NUMBERS = Inputs._fields[6:-1]
REQUIRED = ("parameter", "beta1", "weight_decay", "lr", "grad")
_NEEDED: dict[Kind, Sequence[str]] = {"sgd": ("dampening",), "adamw": ("mean", "squares", "step", "beta2", "eps")}


def outputs(options: Options, *arrays: Array | None) -> list[Output]:
    given = Inputs(*arrays)
    for name in _NEEDED[checks.choice("kind", options.kind, get_args(Kind))]:
        if getattr(given, name) is None:
            raise ValueError(f"{name} must be given for {options.kind}, got None")
    if options.kind == "sgd" and (given.squares or given.largest):
        raise ValueError("squares and largest must be None for sgd")
    checks.within("first_row", options.first_row, 0, 2**61)
    checks.shape("parameter", given.parameter, "rows", "depth")
    count, depth = given.parameter.shape
    checks.extent(given.parameter.holds, "the entries in a row of the parameter", depth, 0, MOST_DEPTH)
    shapes = dict.fromkeys(WRITTEN, (count, depth)) | dict.fromkeys(NUMBERS, ()) | {"counter": (DIGITS,)}
    if given.rows:
        checks.dtype("rows", given.rows, ("int64",))
        checks.shape("rows", given.rows, "n")
    for name, shape in (shapes | {"grad": (given.rows.shape[0] if given.rows else count, depth)}).items():
        if x := getattr(given, name):
            checks.dtype(name, x)
            checks.shape(name, x, *shape)
            if name in WRITTEN and any(
                x.holds((n > 1) & (step == 0)) for n, step in zip(shape, x.strides, strict=False)
            ):
                raise ValueError(f"{name} must have memory for each entry, got strides {list(x.strides)}")
    return []
