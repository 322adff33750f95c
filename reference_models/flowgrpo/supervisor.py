"""Run the training in a forked process, so that an exit, a crash or a hang in the user's code can be reported."""

import math
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from rich.console import Console

from adapterkit.errors import CannotRun
from adapterkit.interrupts import STOP_SIGNALS, uninterrupted
from adapterkit.project import frames, processes
from adapterkit.project.package import Package
from adapterkit.reference_models.flowgrpo.failures import TrainingFailed, with_frames

Allow = Callable[[int], None]
"""Restarts the clock with so many seconds; 0 stops it."""

_FORK = multiprocessing.get_context("fork")
_TICK_SECONDS = 0.1
_DUMP_SECONDS = 0.2
_UNWIND_SECONDS = 2
_EXIT_SECONDS = 10
"""After a finished run, for the threads and exit handlers of the user's code."""


def supervise(package: Package, preload: Callable[[], None], work: Callable[[Allow], None]) -> None:
    """Return only if `work` did. Both functions may raise `CannotRun`, `TrainingFailed` or `KeyboardInterrupt`."""
    inbox, outbox = _FORK.Pipe(duplex=False)
    with ExitStack() as stack:
        dump = stack.enter_context(tempfile.TemporaryFile("ab+")).fileno()
        worker = _FORK.Process(target=_serve, args=(preload, work, outbox, dump))
        with uninterrupted():
            worker.start()
            stack.callback(_stop, worker)
        if incident := _follow(worker, inbox):
            dumped = frames.of_dump(os.pread(dump, 1 << 20, 0).decode(errors="replace"))
            raise TrainingFailed(with_frames(incident, [each for each in dumped if frames.is_users(each, package)]))
        worker.join(_EXIT_SECONDS)


def _serve(preload: Callable[[], None], work: Callable[[Allow], None], outbox: Connection, dump: int) -> None:
    processes.lead_own_group()
    sys.stdin = open(0, closefd=False)  # noqa: SIM115  # multiprocessing closed it, and a debugger reads it.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    worker = os.getpid()

    def send(message: int | BaseException | None) -> None:
        if os.getpid() != worker:
            os._exit(0)  # A copy that the package forked must not answer too.
        outbox.send(message)

    outcome: BaseException | None = None
    try:
        preload()
        processes.dump_stack_on_death(dump)  # Not sooner: the libraries take the signals as they load.
        work(send)
    except (CannotRun, TrainingFailed, KeyboardInterrupt) as error:
        outcome = error
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Nothing is left to unwind.
    send(outcome)


def _follow(worker: BaseProcess, inbox: Connection) -> str | None:
    """Wait for the worker's answer. If none comes, say what happened instead."""
    seconds, deadline = 0, math.inf
    while True:
        # Asked first, so that what the worker sent before it ended is still read.
        status = worker.exitcode
        if inbox.poll(_TICK_SECONDS):
            match inbox.recv():
                case int(seconds):
                    deadline = time.monotonic() + (seconds or math.inf)
                case BaseException() as error:
                    raise error
                case None:
                    return None
        elif status is not None:
            guess = " (perhaps for lack of memory)" if status == -signal.SIGKILL else ""
            return f"before the run was over, the process {processes.how_it_ended(status)}{guess}"
        elif time.monotonic() > deadline:
            _signal(worker, processes.DUMP_SIGNAL)
            time.sleep(_DUMP_SECONDS)
            return f"hung: no result after {seconds} s; if it is only slow, raise --timeout"


def _stop(worker: BaseProcess) -> None:
    """Let the worker unwind if it will, then end it and whatever it started."""
    with uninterrupted():
        _signal(worker, signal.SIGINT)
        worker.join(_UNWIND_SECONDS)
        processes.kill_group(worker)
        Console().show_cursor()  # A progress bar that was cut short leaves it hidden.


def _signal(worker: BaseProcess, number: int) -> None:
    if worker.pid and worker.is_alive():
        os.kill(worker.pid, number)
