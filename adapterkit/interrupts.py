"""Ctrl-C and its like: each unwinds the stack, so that processes and half-written files are cleared away."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def unwind_on_signals() -> None:
    """Exit with the shell's status for the signal. One that is ignored, as under nohup, stays ignored."""
    for number in STOP_SIGNALS:
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, lambda number, frame: sys.exit(128 + number))


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put these signals off until the block ends. A mask would not do: any library's thread would take them."""
    received: list[int] = []
    handlers = {number: signal.signal(number, lambda number, frame: received.append(number)) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for stop in received:
            signal.raise_signal(stop)
