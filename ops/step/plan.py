"""The launch plan."""

from collections.abc import Sequence

from ..launch import INT32_REACH, Launch, Machine, Plan, cdiv, opaque, power_of_two
from ..margin.plan import parameter
from ..primitive import ITEM_SIZE, Array, accumulator
from ..tuning import settings
from . import kernels
from .rounding import SEEDS
from .spec import NUMBERS, Inputs, Options

PLACED_ROWS = 512  # by one program


def _strides(x: Array | None) -> tuple[int, int]:
    """They are compiled in, so those that play no part must not differ."""
    return (x.strides[0] if x.shape[0] > 1 else x.shape[1], x.strides[1] if 0 not in x.shape else 1) if x else (0, 0)


def optimizer_step(machine: Machine, options: Options, _: Sequence[Array], *arrays: Array | None) -> Plan:
    given = Inputs(*arrays)
    plan, tables, rows, counter = Plan([given.grad]), given.tables, given.rows, given.counter
    (total, depth), count, real = given.parameter.shape, given.grad.shape[0], accumulator(*[x.dtype for x in tables])
    factors = plan.allocate((kernels.FACTORS.value,), real)
    seeds = plan.allocate((SEEDS,), "int32") if counter else None
    places = plan.allocate((total,), "int32" if count < INT32_REACH else "int64") if rows and not options.lazy else None
    plan.zeroed += [places] if places else []
    sizes = [count, total, rows.strides[0] if rows else 0]
    shared = {"places": places, "seeds": seeds, "factors": factors}
    first = shared | {
        "rows": rows if places else None,
        "counter": counter,
        "numbers": tuple([x and parameter(x) for name in NUMBERS for x in [getattr(given, name)]]),
        "sizes": tuple(map(opaque, (*sizes, counter.strides[0] if counter else 0))),
        "ADAMW": options.kind == "adamw",
        "MAXIMIZE": options.maximize,
        "BLOCK": PLACED_ROWS,
    }
    programs = max(cdiv(count, PLACED_ROWS), 1) if places else 1
    plan.add(Launch(kernels.step_prepare_kernel, programs, first, [x for x in (*shared.values(), counter) if x]))

    item = ITEM_SIZE[given.parameter.dtype]
    tuned = settings(machine, "step", item)
    columns = power_of_two(depth, most=tuned["bytes"] // item)
    height = tuned["bytes"] // item // columns
    second = shared | {
        **dict(zip(Inputs._fields[:4], given, strict=False)),
        "grad": given.grad,
        "rows": None if places else rows,
        "sizes": tuple(map(opaque, (*sizes, options.first_row))),
        "STRIDES": tuple(map(_strides, (*given[:4], given.grad))),
        "DEPTH": depth,
        "NESTEROV": options.nesterov,
        "ROUNDED": bool(counter) and real == "float32",
        "ROWS": height,
        "COLUMNS": columns,
    }
    programs = cdiv(total if places else count, height) * cdiv(depth, columns)
    return plan.add(Launch(kernels.step_kernel, programs, second, tables, tuned["warps"]))
