"""The one exception that commands report without a traceback."""


class UsageError(ValueError):
    """A mistake that the user can put right. The message names the cause and the remedy."""
