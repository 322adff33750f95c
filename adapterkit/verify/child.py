"""What runs inside a worker: check the contracts that the parent names, and send back each outcome."""

import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

from adapterkit import hosts
from adapterkit.contracts import CONTRACTS
from adapterkit.hosts.policy import Setup
from adapterkit.interrupts import STOP_SIGNALS
from adapterkit.project import frames, processes
from adapterkit.project.frames import Frame
from adapterkit.project.package import Package
from adapterkit.verify import outcome
from adapterkit.verify.options import Options
from adapterkit.verify.outcome import Outcome
from adapterkit.verify.progress import Task

_NOTE_SECONDS = 0.1


def serve(package: Package, options: Options, scratch: Path, parent: Connection, output: int, dump: int) -> None:
    import torch
    from hypothesis.configuration import set_hypothesis_home_dir

    from adapterkit.contracts.cases import DEFAULT_EXAMPLES
    from adapterkit.contracts.subject import Subject

    _detach(output)
    processes.dump_stack_on_death(dump)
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
                hosts.preload([package], options.device, options.require_real_host)
                hosts.import_host(package)
                subject = Subject(setup, options.seed, options.examples or DEFAULT_EXAMPLES, options.case, options.data)
            subject.glancing, subject.report_progress = task.glance, _progress_sender(parent)
            CONTRACTS[task.contract].check(subject)
            result = Outcome("passed")
        except BaseException as error:
            result = outcome.of_exception(error, package, options.full_trace)
        if os.getpid() != worker:
            os._exit(0)  # a copy that the package forked must not answer too
        if forks:
            result = outcome.of_incident("the package forked the process", forks[0], package)
            forks.clear()
        if subject:
            result = replace(result, description=subject.description, keys=frozenset(subject.keys))
            result = replace(result, refused=tuple(dict.fromkeys(subject.refused)))
            subject.refused.clear()
        parent.send(result)


def _progress_sender(parent: Connection) -> Callable[[str], None]:
    worker, next_time = os.getpid(), 0.0

    def send(note: str) -> None:
        nonlocal next_time
        if time.monotonic() >= next_time and os.getpid() == worker:
            next_time = time.monotonic() + _NOTE_SECONDS
            parent.send(str(note))

    return send


def _detach(output: int) -> None:
    """Take no input, and send all output to the parent."""
    processes.lead_own_group()
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.stdout = sys.stderr = open(1, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115


def _record_forks(package: Package) -> list[list[Frame]]:
    """Collect the stack of each bare `os.fork()` in the user's code. A library's process pool is no fault."""
    forks = []

    def record() -> None:
        stack = frames.of_stack(traceback.extract_stack())[:-1]
        if stack and frames.is_users(stack[-1], package):
            forks.append(stack)

    os.register_at_fork(before=record)
    return forks
