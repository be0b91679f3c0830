"""Block sizes and warps, from the table in tuning.json. Nothing is ever tuned in a user's process."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .launch import Machine

PATH = Path(__file__).with_name("tuning.json")
TABLE: dict[str, dict[str, dict[str, int]]] = json.loads(PATH.read_text())

plan_cache: dict[Any, Any] = {}
"""Where an executor keeps what it derives from the table."""

_overrides: dict[str, dict[str, int]] = {}


def settings(machine: Machine, kernel: str, variant: object = None) -> dict[str, int]:
    """The defaults, then the architecture's entries; in each, "kernel/variant" refines "kernel"."""
    found: dict[str, int] = {}
    for section in (TABLE["default"], TABLE.get(machine.arch, {}), _overrides):
        found |= section.get(kernel, {}) | section.get(f"{kernel}/{variant}", {})
    return found


@contextmanager
def overridden(entries: dict[str, dict[str, int]]) -> Iterator[None]:
    """Try other entries, for the tuner and the tests."""
    global _overrides
    before, _overrides = _overrides, _overrides | entries
    plan_cache.clear()
    try:
        yield
    finally:
        _overrides = before
        plan_cache.clear()
