"""Writes files so that no crash leaves half of one, and no two processes share a folder."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import filelock

from tf_ssl.errors import UsageError

LOCK = ".lock"
PARTIAL = ".partial"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a file that takes the place of `path` once it is whole and on the disk."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open("wb") as file:
            yield file
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def check_output(path: Path, is_ours: Callable[[BinaryIO], bool]) -> None:
    """Refuses a path that cannot be written, or that holds anything but an earlier such output."""
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)) or (
        path.exists() and not path.is_file()
    ):
        raise UsageError(f"Cannot write {path}. Give --output a file in a folder that exists.")
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file:
            if not is_ours(file):
                raise UsageError(
                    f"{path} holds something else, so it stays. Choose another --output."
                )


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
