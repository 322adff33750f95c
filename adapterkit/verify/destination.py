"""Where a report goes. While one is open, nothing else reaches standard output."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from adapterkit.errors import CannotRun
from adapterkit.terminal import printable
from adapterkit.verify.reports import FORMATS, text
from adapterkit.verify.results import Report

_ERASE_LINE = "\x1b[2K"


class Destination:
    def __init__(self, format: str, file: Path | None) -> None:
        self.format, self.file = format, file
        if file and (file.is_dir() or not _can_write(file)):
            raise CannotRun(f"--output: cannot write a file at {file}")

    def __enter__(self) -> Destination:
        # Libraries log to descriptor 1 as they load, some from native code.
        sys.stdout.flush()
        self._stdout = open(os.dup(1), "w", encoding="utf-8")
        os.dup2(2, 1)
        return self

    def __exit__(self, *_: object) -> None:
        self.show_status("")
        self._stdout.close()

    def release(self) -> None:
        """Give standard output back."""
        sys.stdout.flush()
        os.dup2(self._stdout.fileno(), 1)

    def show_status(self, status: str) -> None:
        """On a terminal, a line that the next one replaces."""
        if sys.stderr.isatty():
            print(f"{_ERASE_LINE}{status}", end="\r", file=sys.stderr, flush=True)

    def say(self, lines: str) -> None:
        self.show_status("")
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
        if self.file:
            try:
                _write_whole(self.file, FORMATS[self.format](report) + "\n")
            except OSError as error:
                raise CannotRun(f"--output: cannot write {self.file}: {error.strerror}") from error


def complain(*errors: str) -> None:
    for error in errors:
        print(printable(f"error: {error}"), file=sys.stderr, flush=True)


def _can_write(file: Path) -> bool:
    nearest = next(path for path in (file, *file.absolute().parents) if os.path.exists(path))
    return os.access(nearest, os.W_OK) and (nearest == file or nearest.is_dir())


def _write_whole(file: Path, content: str) -> None:
    if file.exists() and not file.is_file():  # a pipe or a device must not be replaced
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
