"""What `new` is about to write. A plan is carried out whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Literal

from adapterkit.errors import CannotRun
from adapterkit.interrupts import uninterrupted

Outcome = Literal["create", "update", "overwrite", "remove", "identical"]
BACKUPS = Path(".adapterkit/backups")
"""Hidden, so that neither `verify` nor pytest takes a copy for a package or a test."""


@dataclass(frozen=True)
class File:
    content: bytes
    executable: bool = False
    is_link: bool = False
    """A symbolic link, whose target is `content`."""
    is_edit: bool = False
    """The user's own file with our lines added, which needs no `--force`."""
    replaces: str = ""
    """What an edit changes or takes out, in words. Such an edit does need `--force`."""


REMOVED = File(b"", replaces="the whole file")
"""Stands for a file that is to go."""

Files = dict[Path, File]
"""By path, relative to the output folder."""


def outcomes(root: Path, files: Mapping[Path, File], force: bool) -> dict[Path, Outcome]:
    """What writing would do to each file. Raises `CannotRun` if something is in the way."""
    try:
        found = {path: _outcome(root / path, file) for path, file in files.items()}
    except OSError as error:
        raise CannotRun(f"cannot write {error.filename}: {error.strerror}") from error
    taken = [path for path, outcome in found.items() if outcome != "create" and not _only_adds(files[path])]
    if taken and not force:
        first = files[taken[0]]
        problem = f"already has {first.replaces}" if first.is_edit else "already exists"
        others = f", and {len(taken) - 1} more are in the way" if len(taken) > 1 else ""
        raise CannotRun(
            f"{root / taken[0]} {problem}{others}. Nothing was written; --force overwrites, and keeps copies."
        )
    return found


def _only_adds(file: File) -> bool:
    return file.is_edit and not file.replaces


def _outcome(path: Path, file: File) -> Outcome:
    if file is REMOVED:
        return "remove"
    try:
        if _holds(path, file):
            return "identical"
    except FileNotFoundError:
        if not path.is_symlink():
            return "create"
    return "update" if _only_adds(file) else "overwrite"


def _holds(path: Path, file: File) -> bool:
    if file.is_link and path.is_symlink():
        return os.fsencode(os.readlink(path)) == file.content
    with path.open("rb") as existing:
        return existing.read(len(file.content) + 1) == file.content


def backup_folder(root: Path) -> Path:
    """A folder that no earlier run has used."""
    folders = (BACKUPS / str(number) for number in count(1))
    return next(folder for folder in folders if not os.path.lexists(root / folder))


def backups(root: Path, found: Mapping[Path, Outcome], folder: Path) -> Files:
    """A copy in `folder` of each file whose content would be lost."""
    lost = [path for path, outcome in found.items() if outcome in ("overwrite", "remove")]
    try:
        copies = {folder / path: _copy_of(root / path) for path in lost}
    except OSError as error:
        raise CannotRun(f"cannot keep a copy of {error.filename}: {error.strerror}") from error
    # The copies stay out of `git add --all`.
    return copies | {folder / ".gitignore": File(b"*\n")} if copies else {}


def _copy_of(path: Path) -> File:
    if path.exists():
        return File(path.read_bytes(), executable=os.access(path, os.X_OK))
    return File(os.fsencode(os.readlink(path)), is_link=True)


def write(root: Path, files: Mapping[Path, File]) -> None:
    """Write every file, or after an error put everything back as it was. Ctrl-C waits for either."""
    try:
        with uninterrupted(), ExitStack() as undo_folders:
            with ExitStack() as scratch, ExitStack() as undo_files:
                for path, file in files.items():
                    destination = (root / path).resolve() if file.is_edit else root / path
                    _make_folder(destination.parent, undo_folders)
                    # Renaming works only within one file system, and any folder may be a link to another.
                    beside = tempfile.TemporaryDirectory(prefix=".adapterkit-", dir=destination.parent)
                    _replace(destination, file, Path(scratch.enter_context(beside)), undo_files)
                undo_files.pop_all()
            undo_folders.pop_all()
    except OSError as error:
        raise CannotRun(f"cannot write to {root}: {error}. Nothing was written.") from error


def _make_folder(folder: Path, undo: ExitStack) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent, undo)
        folder.mkdir()
        undo.callback(folder.rmdir)


def _replace(path: Path, file: File, scratch: Path, undo: ExitStack) -> None:
    staged = scratch / "new"
    if file.is_link:
        staged.symlink_to(os.fsdecode(file.content))
    else:
        staged.write_bytes(file.content)
    if file.is_edit and path.exists():
        shutil.copymode(path, staged)
    elif file.executable:
        staged.chmod(staged.stat().st_mode | 0o111)
    if os.path.lexists(path):
        old = shutil.copy2(path, scratch / "old", follow_symlinks=False)
        undo.callback(os.replace, old, path)
    else:
        undo.callback(path.unlink, missing_ok=True)
    if file is REMOVED:
        path.unlink()
    else:
        staged.replace(path)
