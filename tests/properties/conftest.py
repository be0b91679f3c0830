import os

import pytest
from hypothesis import given, seed, settings

SEED = os.environ.get("TRICAFFE_SEED", "0")
# After ten examples, Hypothesis mostly tries close variants of earlier ones. With the few that the interpreter
# affords, unrelated ones find more, so a test is several short runs. Each run begins with the simplest example.
RUN = 8


@pytest.fixture
def for_all(request):
    """Checks a property on `effort` times the usual number of examples. Each test draws its own from the seed."""

    def check(holds, effort, **strategies):
        count = max(round(effort * settings().max_examples), 1)
        for done in range(0, count, RUN):
            examples = settings(max_examples=1 + min(RUN, count - done), report_multiple_bugs=False)
            seed(f"{SEED} {request.node.name} {done}")(examples(given(**strategies)(holds)))()

    return check
