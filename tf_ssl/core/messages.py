"""The library's logger and progress bars.

A message names a setting in backticks, as in `batch_size`, which a command shows as its flag.
"""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

log = logging.getLogger("tf_ssl")

_SKIPPED_SHOWN = 100


@contextlib.contextmanager
def showing(reword: Callable[[str], str] = str) -> Iterator[None]:
    """Shows progress on standard error for a while, unless the program has set the log's level."""
    from tqdm import tqdm

    class AboveTheBar(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            tqdm.write(reword(record.getMessage()), file=sys.stderr)

    if log.level:
        yield
        return
    log.addHandler(handler := AboveTheBar())
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)
        log.propagate = True


def progress_bar(items: Iterable[Any] | None = None, in_logs: bool = False, **options: Any) -> Any:
    """Returns a bar for a terminal or a notebook. In a log file it shows only if `in_logs`."""
    from tqdm.auto import tqdm

    is_live = sys.stderr.isatty() or "ipykernel" in sys.modules
    is_shown = log.isEnabledFor(logging.INFO) and (is_live or in_logs)
    pace = {"mininterval": 0.2 if is_live else 30, "maxinterval": 60, "miniters": 1}
    return tqdm(items, leave=False, disable=not is_shown, **pace, **options)


def report_skipped(skipped: Sequence[Mapping[str, str]]) -> None:
    for entry in skipped[:_SKIPPED_SHOWN]:
        log.warning(f"Skipped {entry['path']!r}: {entry['reason']}")
    if len(skipped) > _SKIPPED_SHOWN:
        log.warning(f"Skipped {len(skipped) - _SKIPPED_SHOWN:,} more files.")


def report_left_out(copies: int, related: int = 0, unknown_classes: Sequence[str] = ()) -> None:
    if unknown_classes:
        log.warning(
            f"Not scored, as no training image has the class: {names_text(unknown_classes)}"
        )
    if copies:
        log.warning(f"Not scored, as they are copies of training images: {copies:,}")
    if related:
        log.warning(f"Not scored, as they are in the group of a training image: {related:,}")


def names_text(names: Sequence[str], most: int = 30) -> str:
    more = f", and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def duration_text(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"
