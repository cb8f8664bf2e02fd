"""The one exception that commands report without a traceback."""


class UsageError(ValueError):
    """A mistake that the user can put right. The message names the cause and the remedy."""


class Stopped(Exception):
    """A run met trouble outside itself, such as a lost worker, and can be taken up again."""
