"""Run code in a child of the test process: the imports are paid once, and no registry or platform leaks back."""

import multiprocessing
import os
import sys
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path

from adapterkit.cli import main

FORK = multiprocessing.get_context("fork")


@dataclass
class Finished:
    code: int
    stdout: str
    stderr: str

    def __repr__(self):
        return f"exit {self.code}\n--- stdout\n{self.stdout}\n--- stderr\n{self.stderr[-6000:]}"


def run_cli(*args, cwd="."):
    """`adapterkit ARGS...`, as a user would run it in `cwd`."""
    with tempfile.TemporaryDirectory() as folder:
        stdout, stderr = Path(folder, "stdout"), Path(folder, "stderr")

        def command():
            os.chdir(cwd)
            sys.stdout, sys.stderr = _redirect(1, stdout), _redirect(2, stderr)
            sys.argv = ["adapterkit", *map(str, args)]
            main()

        child = FORK.Process(target=command)
        child.start()
        child.join()
        return Finished(child.exitcode, stdout.read_text(), stderr.read_text())


def _redirect(descriptor, path):
    os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    return open(descriptor, "w", closefd=False)


def in_fork(function, *args, **kwargs):
    """Return `function(*args, **kwargs)`, computed in a child. The result must be plain data, not tensors."""
    receiver, sender = FORK.Pipe(duplex=False)

    def call():
        try:
            sender.send((True, function(*args, **kwargs)))
        except BaseException:
            sender.send((False, traceback.format_exc()))

    child = FORK.Process(target=call)
    child.start()
    sender.close()
    succeeded, value = receiver.recv()
    child.join()
    assert succeeded, value
    return value
