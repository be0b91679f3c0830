"""What the check needs of a framework."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from tricaffe.ops.primitive import Primitive

from .cases import Case


class Results(NamedTuple):
    forward: list[np.ndarray]
    backward: list[np.ndarray]


class Runner(Protocol):
    """A framework on one device."""

    title: str
    arch: str  # as in `Machine`, where kernels run

    def path(self, primitive: Primitive) -> str: ...

    def run(self, case: Case, arrays: Sequence[np.ndarray]) -> Results:
        """On the device, in the arrays' own types."""

    def reference(self, case: Case, arrays: Sequence[np.ndarray]) -> Results:
        """The formula, on the CPU."""
