"""The error for a mistake in a command line, a config file or the environment."""


class UsageError(Exception):
    """Shown to the user without a traceback. The message names the cause and the fix."""
