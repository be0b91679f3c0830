"""Every public name has a docstring that lists its arguments, and whose example runs."""

import doctest
import inspect
import re

import jax
import jax.numpy as jnp
import pytest
import torch

import tricaffe
import tricaffe.jax as tj
import tricaffe.torch as tc

PUBLIC = {
    f"{package.__name__}.{name}": getattr(package, name)
    for package in (tricaffe, tc, tc.nn, tc.optim, tj)
    for name in package.__all__
    if name not in ("nn", "optim")
}
METHODS = {
    f"{name}.{method}": function
    for name, public in PUBLIC.items()
    if inspect.isclass(public)
    for method, function in inspect.getmembers(public, inspect.isfunction)
    if not method.startswith("_") and method != "extra_repr" and function.__module__.startswith("tricaffe")
}
IMPORTS = {"tricaffe": tricaffe, "torch": torch, "tc": tc, "jax": jax, "jnp": jnp, "tj": tj}


def docstring(public):
    """Its own: `inspect.getdoc` would give a base class's."""
    return inspect.cleandoc(public.__doc__ or "")


def listed_arguments(public):
    section = re.search(r"^Args:\n((?:    .*\n?)+)", docstring(public), re.MULTILINE)
    return set(re.findall(r"^    \**(\w+): \S", section[1], re.MULTILINE)) if section else set()


@pytest.mark.parametrize("name", PUBLIC | METHODS)
def test_docstring_is_complete(name):
    public = (PUBLIC | METHODS)[name]
    signature = inspect.signature(public)
    arguments, listed = set(signature.parameters) - {"self"}, listed_arguments(public)
    assert docstring(public), "it has no docstring"
    inherited = set().union(*map(listed_arguments, getattr(public, "__mro__", ())))
    assert not arguments - listed - inherited, "these arguments are not described"
    assert not listed - arguments, "these are described, but are no arguments"
    if not inspect.isclass(public) and public is not tricaffe.portable:
        assert signature.return_annotation in (None, "None") or "\nReturns:\n" in docstring(public)


@pytest.mark.xdist_group("docstrings")
@pytest.mark.parametrize("name", PUBLIC)
def test_example_runs(name):
    example = doctest.DocTestParser().get_doctest(docstring(PUBLIC[name]), dict(IMPORTS), name, None, None)
    report = []
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert attempted, "it has no example"
    assert not failed, "".join(report)
