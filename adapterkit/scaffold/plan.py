"""What `new` is about to write. A plan is carried out whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from adapterkit.errors import CannotRun
from adapterkit.interrupts import uninterrupted

Outcome = Literal["create", "update", "overwrite", "identical"]


@dataclass(frozen=True)
class File:
    content: bytes
    executable: bool = False
    is_link: bool = False
    """A symbolic link, whose target is `content`."""
    is_edit: bool = False
    """The user's own file with our lines added, which needs no `--force`."""


Files = dict[Path, File]
"""By path, relative to the output folder."""


def outcomes(root: Path, files: Mapping[Path, File], force: bool) -> dict[Path, Outcome]:
    """What writing would do to each file. Raises `CannotRun` if something is in the way."""
    try:
        found = {path: _outcome(root / path, file) for path, file in files.items()}
    except OSError as error:
        raise CannotRun(f"cannot write {error.filename}: {error.strerror}") from error
    taken = [path for path, outcome in found.items() if outcome != "create" and not files[path].is_edit]
    if taken and not force:
        others = f" and {len(taken) - 1} more" if len(taken) > 1 else ""
        raise CannotRun(f"{root / taken[0]} already exists{others}. Nothing was written; --force overwrites.")
    return found


def _outcome(path: Path, file: File) -> Outcome:
    try:
        if _holds(path, file):
            return "identical"
    except FileNotFoundError:
        if not path.is_symlink():
            return "create"
    return "update" if file.is_edit else "overwrite"


def _holds(path: Path, file: File) -> bool:
    if file.is_link and path.is_symlink():
        return os.fsencode(os.readlink(path)) == file.content
    with path.open("rb") as existing:
        return existing.read(len(file.content) + 1) == file.content


def write(root: Path, files: Mapping[Path, File]) -> None:
    """Write every file, or after an error put everything back as it was. Ctrl-C waits for either."""
    try:
        with uninterrupted(), ExitStack() as undo:
            _make_folder(root, undo)
            with tempfile.TemporaryDirectory(prefix=".adapterkit-", dir=root) as scratch, ExitStack() as undo_files:
                for number, (path, file) in enumerate(files.items()):
                    _make_folder((root / path).parent, undo_files)
                    _replace(root / path, file, Path(scratch, str(number)), undo_files)
                undo_files.pop_all()
            undo.pop_all()
    except OSError as error:
        raise CannotRun(f"cannot write to {root}: {error}. Nothing was written.") from error


def _make_folder(folder: Path, undo: ExitStack) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent, undo)
        folder.mkdir()
        undo.callback(folder.rmdir)


def _replace(path: Path, file: File, staged: Path, undo: ExitStack) -> None:
    if file.is_link:
        staged.symlink_to(os.fsdecode(file.content))
    else:
        staged.write_bytes(file.content)
    if file.is_edit and path.exists():
        path = path.resolve()
        shutil.copymode(path, staged)
    elif file.executable:
        staged.chmod(staged.stat().st_mode | 0o111)
    if os.path.lexists(path):
        backup = shutil.copy2(path, staged.with_suffix(".old"), follow_symlinks=False)
        undo.callback(os.replace, backup, path)
    else:
        undo.callback(path.unlink, missing_ok=True)
    staged.replace(path)
