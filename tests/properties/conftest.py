import os

import pytest
from hypothesis import assume, given, seed, settings
from hypothesis import strategies as st

SEED = os.environ.get("TRICAFFE_SEED", "0")
# After ten examples, Hypothesis mostly tries close variants of earlier ones. With the few that the interpreter
# affords, unrelated ones find more, so a test is several short runs.
RUN = 9


@st.composite
def _not_the_simplest(draw, strategy):
    """Each run would begin with the same example, and most runs can afford only one or two."""
    assume(draw(st.integers(0, 255)))
    return draw(strategy)


@pytest.fixture
def for_all(request):
    """Checks a property on `effort` times the usual number of examples. Each test draws its own from the seed."""

    def check(holds, effort, call, **others):
        count = max(round(effort * settings().max_examples), 1)
        for done in range(0, count, RUN):
            examples = settings(max_examples=min(RUN, count - done), report_multiple_bugs=False)
            test = given(call=_not_the_simplest(call), **others)(holds)
            seed(f"{SEED} {request.node.name} {done}")(examples(test))()

    return check
