"""Take over the calls of our ops that some work makes, forward and backward."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from tricaffe.ops.launch import Launch, Machine
from tricaffe.torch._buffers import unfilled
from tricaffe.torch._executor import Prepared, prepared
from tricaffe.torch._framework import Inputs
from tricaffe.torch._library import SCHEMAS
from tricaffe.torch._private import dispatched_to

from .gpu import Work


def intercepted(run: Callable[[Prepared, Inputs], Sequence[Tensor]]) -> AbstractContextManager[object]:
    """Within this block, `run` gives the outputs of each call."""

    def dispatch(op: Any, *arguments: Any, **keywords: Any) -> Any:
        if (schema := SCHEMAS.get(op)) is None:
            return op(*arguments, **keywords)
        inputs = schema.inputs(arguments)
        return schema.result(run(prepared(schema.primitive, inputs, schema.options(arguments)), inputs))

    return dispatched_to(dispatch)


def planned(work: Work, machine: Machine) -> list[Launch]:
    """The launches that `work`, which uses meta tensors, would make on `machine`."""
    found: list[Launch] = []

    def record(call: Prepared, _: Inputs) -> list[Tensor]:
        found.extend(call.plan(machine).launches)
        return unfilled(call.results, call.device)

    with intercepted(record):
        work()
    return found
