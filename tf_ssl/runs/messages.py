"""Talks to the person watching a command."""

import sys
from collections.abc import Mapping, Sequence

from tqdm import tqdm

_SKIPPED_SHOWN = 100


def say(message: str) -> None:
    """Prints to standard error, above the progress bar."""
    tqdm.write(message, file=sys.stderr)


def report_skipped(skipped: Sequence[Mapping[str, str]]) -> None:
    for entry in skipped[:_SKIPPED_SHOWN]:
        say(f"Skipped {entry['path']!r}: {entry['reason']}")
    if len(skipped) > _SKIPPED_SHOWN:
        say(f"Skipped {len(skipped) - _SKIPPED_SHOWN:,} more files.")


def report_left_out(copies: int, related: int = 0) -> None:
    if copies:
        say(f"Not scored, being the same as training images: {copies:,}")
    if related:
        say(f"Not scored, being in the group of a training image: {related:,}")


def report_unknown(classes: Sequence[str]) -> None:
    if classes:
        say(f"Not scored, since no training image has the class: {', '.join(map(repr, classes))}")


def duration_text(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"
