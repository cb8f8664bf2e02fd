"""The exceptions that commands report without a traceback."""

import contextlib
from collections.abc import Iterator
from pathlib import Path


class UsageError(ValueError):
    """A mistake that the user can put right. The message names the cause and the remedy.

    Args:
        message: Names any setting in backticks, which a command shows as its flag.

    >>> isinstance(UsageError("Lower `batch_size`."), ValueError)
    True
    """


class Stopped(Exception):
    """A run met trouble outside itself, such as a lost worker, and can be taken up again."""


def first_line(error: Exception) -> str:
    """Returns a library's error, short enough to quote within one of our messages."""
    return str(error).strip().partition("\n")[0][:200].rstrip(".") or type(error).__name__


@contextlib.contextmanager
def full_disk_explained(path: Path) -> Iterator[None]:
    """TensorFlow and HDF5 each report a full disk as an error of their own, and at length."""
    try:
        yield
    except Exception as error:
        if any(sign in str(error) for sign in ("No space left", "quota exceeded")):
            raise Stopped(f"The disk is full, so {path} cannot be written.") from error
        raise
