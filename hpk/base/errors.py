"""The error that reaches a user."""


class HpkError(Exception):
    """A failure whose message names the cause and, where there is one, the cure. Shown without a traceback."""
