"""Where a report goes. While one is open, nothing else reaches standard output."""

from __future__ import annotations

import os
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

from adapterkit.errors import CannotRun
from adapterkit.terminal import one_line, printable
from adapterkit.verify.options import Options
from adapterkit.verify.reports import FORMATS, text
from adapterkit.verify.results import Report

LOG_SECONDS = 10
UNFINISHED = "verify has not finished: it is still running, or it was stopped"

_ERASE_LINE = "\x1b[2K"


class Destination:
    def __init__(self, format: str, file: Path | None, options: Options) -> None:
        self.format, self.file, self.options = format, file, options
        self._status = ""
        self._next_log: float | None = None
        if file and (file.is_dir() or not _can_write(file)):
            raise CannotRun(f"--output: cannot write a file at {file}")

    def __enter__(self) -> Destination:
        self.withdraw(UNFINISHED)
        # Libraries log to descriptor 1 as they load, some from native code.
        sys.stdout.flush()
        self._stdout = open(os.dup(1), "w", encoding="utf-8")
        os.dup2(2, 1)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            self.withdraw(str(error) if isinstance(error, CannotRun) else f"verify crashed: {error!r}")
        self.show_status("")
        self._stdout.close()

    def withdraw(self, reason: str) -> None:
        """Replace the file's verdict with `reason`. Done before any work, since a process that is killed cannot."""
        if self.file and not _is_stream(self.file):
            self.save(Report((), self.options.seed, self.options.device, 0.0, stopped=reason))

    def release(self) -> None:
        """Give standard output back."""
        sys.stdout.flush()
        os.dup2(self._stdout.fileno(), 1)

    def show_status(self, status: str) -> None:
        """On a terminal, a line that the next one replaces."""
        if sys.stderr.isatty() and status != self._status:
            line = one_line(status)[: shutil.get_terminal_size().columns - 1]
            print(f"{_ERASE_LINE}{line}", end="\r", file=sys.stderr, flush=True)
        self._status = status

    def show_progress(self, status: str) -> None:
        """Call this often. A log, unlike a terminal, gets a line only now and then."""
        self.show_status(status)
        now = time.monotonic()
        if self._next_log is None:
            self._next_log = now + LOG_SECONDS
        elif now >= self._next_log and not sys.stderr.isatty():
            self._next_log = now + LOG_SECONDS
            print(one_line(status), file=sys.stderr, flush=True)

    def say(self, lines: str) -> None:
        self.show_status("")
        self._next_log = None
        print(lines, file=self._stdout, flush=True)

    def deliver(self, report: Report) -> None:
        self.show_status("")
        if self.file:
            print(text.render(report), file=sys.stderr)
            self.save(report)
        else:
            self.say(FORMATS[self.format](report))
        complain(*report.errors)

    def save(self, report: Report) -> None:
        if not self.file:
            return
        lines = [FORMATS[self.format](report)]
        if self.format == "text":  # which leaves them to standard error
            lines += map(_complaint, report.errors)
        try:
            _write_whole(self.file, "\n".join(lines) + "\n")
        except OSError as error:
            with suppress(OSError):
                os.truncate(self.file, 0)  # On a full disk, no report is better than the last one.
            raise CannotRun(f"--output: cannot write {self.file}: {error.strerror}") from error


def complain(*errors: str) -> None:
    for error in errors:
        print(_complaint(error), file=sys.stderr, flush=True)


def _complaint(error: str) -> str:
    return printable(f"error: {error}")


def _is_stream(file: Path) -> bool:
    """A pipe or a device, which must not be replaced, and takes one report only."""
    return file.exists() and not file.is_file()


def _can_write(file: Path) -> bool:
    nearest = next(path for path in (file, *file.absolute().parents) if os.path.exists(path))
    return os.access(nearest, os.W_OK) and (nearest == file or nearest.is_dir())


def _write_whole(file: Path, content: str) -> None:
    if _is_stream(file):
        file.write_text(content, encoding="utf-8")
        return
    file = file.resolve()
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{file.name}.{os.getpid()}")
    try:
        draft.write_text(content, encoding="utf-8")
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
