"""What runs inside a worker: check the contracts that the parent names, and send back each outcome."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import traceback
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from adapterkit import hosts
from adapterkit.contracts import CONTRACTS
from adapterkit.hosts.policy import Setup
from adapterkit.interrupts import STOP_SIGNALS
from adapterkit.project import frames
from adapterkit.project.frames import Frame
from adapterkit.project.importing import make_importable
from adapterkit.project.package import Package
from adapterkit.verify import outcome
from adapterkit.verify.options import Options
from adapterkit.verify.outcome import Outcome
from adapterkit.verify.progress import Task

DUMP_SIGNAL = signal.SIGUSR2
"""Makes a worker write its stack to its dump file, even while native code holds the interpreter."""

_exit = os._exit


def serve(package: Package, options: Options, scratch: Path, parent: Connection, output: int, dump: int) -> None:
    import torch
    from hypothesis.configuration import set_hypothesis_home_dir

    from adapterkit.contracts.cases import DEFAULT_EXAMPLES
    from adapterkit.contracts.subject import Subject

    _detach(output)
    _dump_stack_on_death(dump)
    forks = _record_forks(package)
    torch.set_num_threads(1)
    # The parent removes the scratch folder, however this process ends.
    tempfile.tempdir = os.environ["TMPDIR"] = str(scratch)
    set_hypothesis_home_dir(scratch / "hypothesis")
    setup = Setup(package, scratch, options.device, require_real_host=options.require_real_host)

    worker, subject = os.getpid(), None
    while True:
        task: Task = parent.recv()
        try:
            if subject is None:
                if options.device != "cpu":
                    hosts.preload([package], options.device, options.require_real_host)
                make_importable(package)
                subject = Subject(setup, options.seed, options.examples or DEFAULT_EXAMPLES, options.case, options.data)
            subject.glancing = task.glance
            CONTRACTS[task.contract].check(subject)
            result = Outcome("passed")
        except BaseException as error:
            result = outcome.of_exception(error, package, options.full_trace)
        if os.getpid() != worker:
            _exit(0)  # a copy that the package forked must not answer too
        if forks:
            result = outcome.of_incident("the package forked the process", forks[0], package)
            forks.clear()
        if subject:
            result = replace(result, description=subject.description, keys=frozenset(subject.keys))
        parent.send(result)


def _detach(output: int) -> None:
    """Leave the terminal and the parent's process group, and never outlive the parent."""
    os.setsid()
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.stdout = sys.stderr = open(1, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115

    def follow_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os.killpg(0, signal.SIGKILL)

    threading.Thread(target=follow_parent, daemon=True).start()


def _dump_stack_on_death(dump: int) -> None:
    worker = os.getpid()

    def exit_with_stack(status: int) -> NoReturn:
        if os.getpid() == worker:
            faulthandler.dump_traceback(dump)
        _exit(status)

    os._exit = exit_with_stack
    # If it was on already, a library has since taken its signals, and `enable` alone would not take them back.
    faulthandler.disable()
    faulthandler.enable(dump)
    faulthandler.register(DUMP_SIGNAL, dump)
    for number in (signal.SIGINT, signal.SIGTERM):
        faulthandler.register(number, dump, chain=True)


def _record_forks(package: Package) -> list[list[Frame]]:
    """Collect the stack of each bare `os.fork()` in the user's code. A library's process pool is no fault."""
    forks = []

    def record() -> None:
        stack = frames.of_stack(traceback.extract_stack())[:-1]
        if stack and frames.is_users(stack[-1], package):
            forks.append(stack)

    os.register_at_fork(before=record)
    return forks
