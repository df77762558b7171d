"""The errors that end a process with a message for its user."""


class StartupError(Exception):
    """A fault that ends the process, at start or later. The message is one line that says how to fix it."""


class TemporaryError(StartupError):
    """Its cause is elsewhere and may end by itself, so a supervisor tries again."""
