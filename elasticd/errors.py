"""Errors that are the user's to mend. They are shown as one line, without a traceback."""


class UsageError(Exception):
    """Its message names the cause and the mend."""
