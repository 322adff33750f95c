"""Ctrl-C and its like: each unwinds the stack, so that processes and half-written files are cleared away."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Take each for Ctrl-C, and exit with the shell's status for it. One that is ignored, as under nohup, stays so."""
    received: list[int] = []

    def stop(number: int, frame: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    for number in STOP_SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, stop)
    try:
        yield
    finally:
        if received:
            # A library that is stopped while it loads may have made any other error of the interrupt.
            sys.exit(128 + received[0])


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
