"""Add to a tuning file, which other tuners may be adding to as well."""

from pathlib import Path

from filelock import FileLock

from tricaffe.ops import tuning_file
from tricaffe.ops.tuning_file import Entries, Tuned


class RefusedError(Exception):
    """Tuning cannot start, or go on."""


def _earlier(path: Path, arch: str) -> Entries:
    """A file that we cannot add to is left alone."""
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return {}
    try:
        earlier = tuning_file.read(path)
        if earlier.arch != arch:
            raise RefusedError(f"{path} is for {earlier.arch}, and this GPU is {arch}. Choose another --output")
        return tuning_file.checked(earlier.entries)
    except (OSError, ValueError) as error:
        raise RefusedError(f"cannot add to {path}: {error}. Delete it, or choose another --output") from error


def add(path: Path, tuned: Tuned) -> Entries:
    """Lay these entries over the file's, and return them all."""
    _earlier(path, tuned.arch)  # or a refusal would leave a lock file behind
    if not path.resolve().parent.is_dir():  # which the lock would make
        raise RefusedError(f"cannot write {path}: there is no such folder")
    try:
        with FileLock(f"{path.resolve()}.lock"):
            entries = _earlier(path, tuned.arch) | tuned.entries
            tuning_file.write(path, tuned._replace(entries=entries))
    except OSError as error:
        raise RefusedError(f"cannot write {path}: {error.strerror}") from error
    return entries
