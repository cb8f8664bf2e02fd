"""The exceptions that commands report without a traceback."""


class UsageError(ValueError):
    """A mistake that the user can put right. The message names the cause and the remedy."""


class Stopped(Exception):
    """A run met trouble outside itself, such as a lost worker, and can be taken up again."""


def first_line(error: Exception) -> str:
    """Returns a library's error, short enough to quote within one of our messages."""
    return str(error).strip().partition("\n")[0][:200].rstrip(".") or type(error).__name__
