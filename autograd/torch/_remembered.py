"""Check the same options only once."""

import functools
import marshal
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")
MOST_RESULTS = 1024  # of each function


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list, dict):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    return value is None or type(value) in (bool, int, float, str)


def remembered(function: Callable[..., Result]) -> Callable[..., Result]:
    """For a pure function, whose results nobody changes. Only calls on Python's own numbers and strings are kept.

    `marshal` makes a key that tells 1, 1.0 and True apart at any depth, which `==` does not. It refuses a tensor or a
    symbolic size, and takes a NumPy array for bytes, which no kept key holds.
    """
    known: dict[bytes, Result] = {}

    @functools.wraps(function)
    def call(*arguments: Any) -> Result:
        if torch.compiler.is_compiling():
            return function(*arguments)
        try:
            key = marshal.dumps(arguments, 2)  # later versions also write which objects are shared
        except ValueError:
            key = b""
        if (result := known.get(key)) is None:
            result = function(*arguments)
            if key and _is_plain(arguments):
                if len(known) >= MOST_RESULTS:
                    known.clear()
                known[key] = result
        return result

    return call
