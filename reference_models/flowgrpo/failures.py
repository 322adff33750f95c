"""How a run that cannot go on is put into words."""

import signal
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from adapterkit.project import frames
from adapterkit.project.package import Package


class TrainingFailed(Exception):
    """A training check failed, or the user's code did: exit status 1. The message names the cause."""


class Hung(BaseException):
    """Not an `Exception`, so that the code that hangs does not catch it."""


@contextmanager
def time_limit(seconds: int) -> Iterator[Callable[[], object]]:
    """Raise `Hung` wherever the body has got to after `seconds`; 0 sets no limit. Yields what restarts the clock."""

    def interrupt(*_: object) -> None:
        raise Hung(f"no result after {seconds} s; if it is only slow, raise --timeout")

    previous = signal.signal(signal.SIGALRM, interrupt)
    signal.alarm(seconds)
    try:
        yield lambda: signal.alarm(seconds)
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)


def describe(error: BaseException, package: Package) -> str:
    """The error with the user's own frames or, if it passed through none, the frame that raised it."""
    stack = traceback.extract_tb(error.__traceback__)
    own = [each for each, frame in zip(stack, frames.of_stack(stack), strict=True) if frames.is_users(frame, package)]
    return f"{type(error).__name__}: {error}\n{''.join(traceback.format_list(own or stack[-1:]))}".rstrip()
