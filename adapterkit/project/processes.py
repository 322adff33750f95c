"""A forked process that runs the user's code, which may hang, crash or start processes of its own."""

import faulthandler
import multiprocessing
import os
import signal
import threading
from contextlib import suppress
from multiprocessing.process import BaseProcess
from typing import NoReturn

DUMP_SIGNAL = signal.SIGUSR2
"""Makes the process write its stack to its dump file, even while native code holds the interpreter."""


def lead_own_group() -> None:
    """Leave the terminal and the parent's process group, and never outlive the parent."""
    os.setsid()

    def follow_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os.killpg(0, signal.SIGKILL)

    threading.Thread(target=follow_parent, daemon=True).start()


def dump_stack_on_death(dump: int) -> None:
    process, exit_at_once = os.getpid(), os._exit

    def exit_with_stack(status: int) -> NoReturn:
        if os.getpid() == process:
            faulthandler.dump_traceback(dump)
        exit_at_once(status)

    os._exit = exit_with_stack
    # If it was on already, a library has since taken its signals, and `enable` alone would not take them back.
    faulthandler.disable()
    faulthandler.enable(dump)
    faulthandler.register(DUMP_SIGNAL, dump)
    for number in (signal.SIGINT, signal.SIGTERM):
        faulthandler.register(number, dump, chain=True)


def kill_group(process: BaseProcess) -> None:
    process.kill()
    if process.pid:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.join()


def how_it_ended(exitcode: int) -> str:
    return f"exited with status {exitcode}" if exitcode >= 0 else f"crashed: {signal.strsignal(-exitcode)}"
