"""Writes files so that no crash leaves half of one, and no two processes share a folder."""

import contextlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import filelock

from tf_ssl.core.errors import UsageError, first_line

LOCK = ".lock"
SCRATCH_PREFIX = ".tf_ssl-partial-"

_in_use: set[Path] = set()  # this process's scratch folders


@contextlib.contextmanager
def scratch(parent: Path | None = None) -> Iterator[Path]:
    """Yields a private, temporary folder in `parent`, and removes any that dead processes left.

    The system lifts a lock when its process dies, which tells those from folders in use.
    """
    parent = Path(parent or tempfile.gettempdir()).absolute()
    for other in set(parent.glob(f"{SCRATCH_PREFIX}*/")) - _in_use:
        with contextlib.suppress(OSError), _lock_of(other).acquire(blocking=False):
            _remove(other)
    folder = parent / (SCRATCH_PREFIX + secrets.token_hex(8))
    with _lock_of(folder):
        try:
            _in_use.add(folder)
            folder.mkdir(mode=0o700)
            yield folder
        finally:
            _remove(folder)
            _in_use.discard(folder)


def remove_scratch() -> None:
    """Cleans up for a process that is about to exit without unwinding."""
    for folder in list(_in_use):
        _remove(folder)


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Yields a file name. That file takes the place of `path` once it is whole and on the disk."""
    with scratch(path.parent) as folder:
        yield (draft := folder / path.name)
        sync(draft)
        draft.replace(path)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """As `drafting`, but yields the open file."""
    with drafting(path) as draft, draft.open("wb") as file:
        yield file


@contextlib.contextmanager
def reading(path: Path, remedy: str = "Put a whole copy back.") -> Iterator[None]:
    """Turns any failure to read a stored file into one message."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or first_line(error)
        raise UsageError(f"Cannot read {path}: {cause}. {remedy}") from error
    except Exception as error:  # each reader fails in its own ways
        raise UsageError(
            f"{path} is damaged or cut short ({first_line(error)}). {remedy}"
        ) from error


def sync(path: Path) -> None:
    with path.open("ab") as file:
        os.fsync(file.fileno())


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Keeps other processes out of `folder`. The system lifts the lock when this one dies.

    The folder is made if need be, and removed again if nothing was written to it.
    """
    made = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / LOCK)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise UsageError(
            f"Another process is training in {folder}. Let it finish, or choose another folder."
        ) from None
    try:
        yield
    finally:
        if [each.name for each in folder.iterdir()] == [LOCK]:
            with contextlib.suppress(OSError):
                (folder / LOCK).unlink()
                for each in made:
                    each.rmdir()
        lock.release()


def _lock_of(folder: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(f"{folder}{LOCK}")


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        Path(f"{folder}{LOCK}").unlink()
