import os

import pytest
from hypothesis import given, seed, settings

SEED = os.environ.get("TRICAFFE_SEED", "0")


@pytest.fixture
def for_all(request):
    """Checks a property on `effort` times the usual number of examples. Each test draws its own from the seed."""

    def check(holds, effort, **strategies):
        examples = settings(max_examples=max(round(effort * settings().max_examples), 2), report_multiple_bugs=False)
        seed(f"{SEED} {request.node.name}")(examples(given(**strategies)(holds)))()

    return check
