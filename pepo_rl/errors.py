"""The endings that `pepo` reports as one message, with no traceback."""

UNFINISHED = 75  # the exit status after which the same command goes on
INTERRUPTED = 130


class UserError(ValueError):
    """A mistake in a setting or an input. The message names the cause; the exit status is 2."""


class RunError(RuntimeError):
    """A run that stopped itself sooner than train on something wrong. The exit status is 1."""


class Stopped(BaseException):
    """A signal ended the run early. The exit status is 75. It is no Exception, so no handler hides it."""


class Interrupted(Stopped):
    """The signal was Ctrl-C. The exit status is 130."""
