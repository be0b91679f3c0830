"""Block sizes and warps, from the table in tuning.json and the user's file. No call of an op ever tunes."""

import functools
import json
import os
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from importlib import resources

from .launch import Machine
from .tuning_file import VARIABLE, Entries, entries_named_by_user, named_by_user

TABLE: dict[str, Entries] = json.loads(resources.files(__package__).joinpath("tuning.json").read_text())

_ITEM_SIZES = ("2", "4", "8")
_LAYOUTS = ("nchw16", "nchw32", "nhwc16", "nhwc32", "float64")
# The first two are 16-bit, by the number of rows. "rounding" is "small" with a float32 weight that is read in place.
_OPERANDS = ("small", "large", "rounding", "float32", "float64")
VARIANTS = {
    "power": (*_ITEM_SIZES, "general"),
    **dict.fromkeys(("one_hot", "one_hot_backward", "margin", "step"), _ITEM_SIZES),
    **dict.fromkeys(("roi_boxes", "roi_gather", "roi_scatter", "roi_tiles"), _LAYOUTS),
    **dict.fromkeys(("roi3d_gather", "roi3d_rows", "roi3d_tiles"), _LAYOUTS),
    "paste": ("float", "bool"),
    "roi_rows": (*_LAYOUTS, "looping"),
    **dict.fromkeys(("loss", "loss_statistics", "loss_logits", "loss_embeddings", "top_k"), _OPERANDS),
    "loss_centres": (*_OPERANDS, "copied"),
}
_overrides: Entries = {}
_edition = object()  # of the overrides


def _check(entries: Entries) -> None:
    for key, fields in entries.items():
        kernel, slash, variant = key.partition("/")
        if kernel not in TABLE["default"] or (slash and variant not in VARIANTS.get(kernel, ())):
            raise ValueError(f"the tuning table has no kernel or variant {key!r}")
        if unknown := fields.keys() - TABLE["default"][kernel].keys():
            raise ValueError(f"the tuning table has no {sorted(unknown)} for {key!r}")


for _section in TABLE.values():
    _check(_section)


def settings(machine: Machine, kernel: str, variant: str | int | None = None) -> dict[str, int]:
    """The defaults, then the family's, the architecture's and the user's entries. "kernel/variant" refines "kernel"."""
    return dict(_settings(machine.arch, kernel, kernel if variant is None else f"{kernel}/{variant}", in_force()))


@functools.lru_cache(256)
def _settings(arch: str, kernel: str, key: str, _: Hashable) -> dict[str, int]:
    _check({key: {}})
    family = arch[:4]  # "gfx9" is AMD's CDNA, and "gfx1" its RDNA
    found: dict[str, int] = {}
    own = entries_named_by_user(arch)
    for section in (TABLE["default"], TABLE.get(family, {}), TABLE.get(arch, {}), own, _overrides):
        found |= section.get(kernel, {}) | section.get(key, {})
    return found


def in_force() -> Hashable:
    """It changes whenever `settings` may."""
    return os.environ.get(VARIABLE), _edition


def table_in_use(arch: str) -> str:
    """For a report."""
    if (tuned := named_by_user()) is None:
        return "built in"
    source = f"{VARIABLE}={os.environ[VARIABLE]}"
    if tuned.arch != arch:
        return f"built in; {source} is for {tuned.arch}, and is not used here"
    return f"{source}, tuned on {tuned.hardware} with {tuned.versions}"


@contextmanager
def overridden(entries: Entries) -> Iterator[None]:
    """Try other entries, for the tuner and the tests."""
    global _overrides, _edition
    _check(entries)
    before = _overrides
    _overrides = before | {key: before.get(key, {}) | fields for key, fields in entries.items()}
    _edition = object()
    try:
        yield
    finally:
        _overrides, _edition = before, object()
