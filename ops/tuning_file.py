"""The file that `python -m tricaffe tune` writes, and that `TRICAFFE_TUNING` names."""

import functools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from .searches import SEARCHES

Entries = dict[str, dict[str, int]]
VARIABLE = "TRICAFFE_TUNING"


class Tuned(NamedTuple):
    arch: str
    hardware: str  # for the reader alone, as are the versions
    versions: str
    entries: Entries  # an empty one says that the built-in entry won


def read(path: Path) -> Tuned:
    """The entries are not yet looked at: another architecture's may be of another release. `checked` does that."""
    content = json.loads(path.read_bytes())  # which takes UTF-8, UTF-16 and UTF-32, with or without a BOM
    if not isinstance(content, dict) or content.keys() != set(Tuned._fields):
        raise ValueError(f"expected a JSON object with the keys {', '.join(Tuned._fields)}")
    tuned = Tuned(**content)
    if not (all(isinstance(text, str) for text in tuned[:3]) and isinstance(tuned.entries, dict)):
        raise ValueError("expected strings for arch, hardware and versions, and an object for entries")
    return tuned


def checked(entries: Entries) -> Entries:
    """Only the tuner's own candidates are known to keep every promise, so any other entry raises `ValueError`."""
    for key, entry in entries.items():
        known = key in SEARCHES and entry in ({}, *SEARCHES[key].candidates)
        if not known or any(type(value) is not int for value in entry.values()):
            raise ValueError(f'"{key}": {json.dumps(entry)} is not among this release\'s candidates')
    return entries


def formatted(content: dict[str, str | Entries]) -> str:
    """JSON with a line for each entry."""

    def text(value: str | Entries) -> str:
        if isinstance(value, str):
            return json.dumps(value)
        return "{\n" + ",\n".join(f'  "{key}": {json.dumps(entry)}' for key, entry in value.items()) + "\n }"

    return "{\n" + ",\n".join(f' "{name}": {text(value)}' for name, value in content.items()) + "\n}\n"


def write(path: Path, tuned: Tuned) -> None:
    """An interruption leaves the earlier file whole."""
    path = path.resolve()
    draft = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    draft.write_text(formatted(tuned._asdict()))
    draft.replace(path)


def named_by_user() -> Tuned | None:
    """This makes the variable an absolute path, so that it names the same file after a `chdir`, and in a worker."""
    if not (name := os.environ.get(VARIABLE)):
        return None
    with _blamed(name):
        tuned = _read_once(path := os.path.abspath(os.path.expanduser(name)))
    if path != name:
        os.environ[VARIABLE] = path
    return tuned


def entries_named_by_user(arch: str) -> Entries:
    if (tuned := named_by_user()) is None or tuned.arch != arch:
        return {}
    with _blamed(os.environ[VARIABLE]):
        return checked(tuned.entries)


@functools.cache
def _read_once(path: str) -> Tuned:
    return read(Path(path))


@contextmanager
def _blamed(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise ValueError(
            f"{VARIABLE}={name} cannot be used: {error}. Unset it, or write a new file with `python -m tricaffe tune`"
        ) from error
