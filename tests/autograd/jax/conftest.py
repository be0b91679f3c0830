import pytest


@pytest.fixture(autouse=True)
def _quick_compiles():
    """These tests are about transforms, and spend their time in XLA. Those of values keep its optimisations."""
    jax = pytest.importorskip("jax")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
