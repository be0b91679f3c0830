"""Our Python time per call, measured with the launches left out, so that it needs no GPU."""

import timeit
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch

from tricaffe.ops import tuning
from tricaffe.torch import _executor, _library

from .cases import suite
from .runner import Trial


def rows() -> Iterator[dict[str, Any]]:
    """Microseconds on tiny CPU tensors, sent down the GPU's path with cached plans. Allocation is included."""
    with ExitStack() as stack:
        stack.enter_context(tuning.overridden({}))
        stack.enter_context(patch.object(_library, "run_on_host", _executor.run_on_gpu))
        stack.enter_context(patch.object(_executor._Step, "first_run", lambda *_: lambda *_, stream: None))
        for name in ("_exchange_device", "_maybe_exchange_device", "_current_stream"):
            stack.enter_context(patch.object(_executor, name, bool))
        for case in suite("quick"):
            trial = Trial(case, "cpu")
            with torch.no_grad():
                plain = _microseconds(trial.work(trial.ours, "forward"))
            tracked, both = (_microseconds(trial.work(trial.ours, direction)) for direction in ("forward", "both"))
            yield {"op": case.op, "forward, no_grad": plain, "forward": tracked, "forward and backward": both}


def _microseconds(work: Any) -> int:
    return round(min(timeit.repeat(work, number=200, repeat=7)) / 200 * 1e6)
