"""The one error that every command turns into exit status 2."""


class CannotRun(Exception):
    """The input or the environment rules the job out. The message names the cause and, if there is one, the fix."""
