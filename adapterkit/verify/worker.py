"""The parent's hold on one forked worker."""

import multiprocessing
import os
import shutil
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from adapterkit.project import frames, processes
from adapterkit.project.frames import Frame
from adapterkit.project.package import Package
from adapterkit.verify import child, outcome
from adapterkit.verify.options import Options
from adapterkit.verify.outcome import Outcome
from adapterkit.verify.progress import Task

_FORK = multiprocessing.get_context("fork")
_KEPT_OUTPUT_BYTES = 2000
_DUMP_SECONDS = 0.2


class Worker:
    """Runs one package's contracts, one at a time, in a process group of its own."""

    def __init__(self, package: Package, options: Options) -> None:
        self.package = package
        self.task = Task("")
        self.note = ""
        """What the current contract last said of its progress."""
        self._started = self._heard = time.monotonic()
        self._printed = b""
        self._scratch = Path(tempfile.mkdtemp(prefix="adapterkit-"))
        self._dump = os.open(self._scratch / "stack", os.O_RDWR | os.O_CREAT | os.O_APPEND)
        self.connection, theirs = _FORK.Pipe()
        self.output, their_output = os.pipe()
        os.set_blocking(self.output, False)
        arguments = (package, options, self._scratch, theirs, their_output, self._dump)
        self._process = _FORK.Process(target=child.serve, args=arguments)
        self._process.start()
        theirs.close()
        os.close(their_output)

    @property
    def alive(self) -> bool:
        return self._process.is_alive()

    @property
    def seconds(self) -> float:
        """How long the current contract has run."""
        return time.monotonic() - self._started

    @property
    def quiet_seconds(self) -> float:
        """How long it has run since it last made progress."""
        return time.monotonic() - self._heard

    def begin(self, task: Task) -> None:
        self.task, self.note, self._printed = task, "", b""
        self._started = self._heard = time.monotonic()
        with suppress(OSError):  # `poll` reports a worker that has died
            self.connection.send(task)

    def poll(self) -> Outcome | None:
        """The current contract's outcome, if it has ended."""
        alive = self.alive
        self._read_output()
        with suppress(EOFError, OSError):  # the worker has died, which is reported below
            while self.connection.poll():
                message = self.connection.recv()
                if isinstance(message, Outcome):
                    return self._complete(message)
                self.note, self._heard = message, time.monotonic()
        if alive:
            return None
        how = processes.how_it_ended(self._process.exitcode or 0)
        return self._complete(outcome.of_incident(f"the process {how}", self._read_dump(), self.package))

    def stack(self) -> list[Frame]:
        """Where the worker is now."""
        os.ftruncate(self._dump, 0)
        if self._process.pid and self.alive:
            os.kill(self._process.pid, processes.DUMP_SIGNAL)
            time.sleep(_DUMP_SECONDS)
        return self._read_dump()

    def abandon(self, message: str) -> Outcome:
        """Fail the current contract at the line where it stands, and end the process."""
        result = self._complete(outcome.of_incident(message, self.stack(), self.package))
        self.kill()
        return result

    def close(self) -> None:
        self.kill()
        self._process.close()
        self.connection.close()
        os.close(self.output)
        os.close(self._dump)
        shutil.rmtree(self._scratch, ignore_errors=True)

    def kill(self) -> None:
        processes.kill_group(self._process)

    def _complete(self, result: Outcome) -> Outcome:
        self._read_output()
        return replace(result, output=self._printed.decode(errors="replace"), seconds=self.seconds)

    def _read_output(self) -> None:
        with suppress(BlockingIOError):
            self._printed = (self._printed + os.read(self.output, 1 << 16))[-_KEPT_OUTPUT_BYTES:]

    def _read_dump(self) -> list[Frame]:
        return frames.of_dump(os.pread(self._dump, 1 << 20, 0).decode(errors="replace"))
