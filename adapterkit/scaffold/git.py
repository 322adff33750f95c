"""See that git takes every file that `new` writes."""

import os
import re
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from adapterkit.scaffold.plan import REMOVED, File, Files

IGNORE_FILE = ".gitignore"


def ignored(root: Path, paths: Collection[Path]) -> set[Path]:
    """Those of the paths under `root` that git ignores. They need not exist; nor need git or a repository."""
    if not shutil.which("git"):
        return set()
    root = root.resolve()
    start = next(folder for folder in (root, *root.parents) if folder.is_dir())
    # git refuses to look behind a link.
    asked = {os.fsencode(root / path): path for path in paths if (root / path.parent).resolve() == root / path.parent}
    folders = {parent for path in paths for parent in path.parents}
    # Only a final slash tells git that what does not exist yet will be a folder.
    asked = {name + b"/" * (path in folders and not os.path.exists(name)): path for name, path in asked.items()}
    command = ["git", "check-ignore", "--no-index", "-z", "--stdin"]
    answer = subprocess.run(command, cwd=start, input=b"\0".join(asked), capture_output=True, check=False)
    return {asked[name] for name in answer.stdout.split(b"\0") if name}


def exceptions(root: Path, files: Files) -> Files:
    """The `.gitignore` files, with lines that let these files through and nothing else."""
    paths = [path for path, file in files.items() if file is not REMOVED]
    folders = {parent for path in paths for parent in path.parents}
    hidden = ignored(root, {*paths, *folders} - {Path()})
    if hidden.issuperset(paths):  # The whole project is kept out of git.
        return {}
    rules: dict[Path, list[str]] = defaultdict(list)
    for path in sorted(hidden):
        # The nearest file has the last word.
        base = next((parent for parent in path.parents if (root / parent / IGNORE_FILE).is_file()), Path())
        pattern = "/" + re.sub(r"[*?\[\\ ]", r"\\\g<0>", path.relative_to(base).as_posix())
        rules[base / IGNORE_FILE].append(f"!{pattern}")
        if (root / path).is_dir():  # What else it holds stays ignored.
            rules[base / IGNORE_FILE].append(f"{pattern}/*")
    return {file: _with_lines(root / file, lines) for file, lines in rules.items()}


def _with_lines(file: Path, lines: list[str]) -> File:
    before = file.read_bytes() if file.exists() else b""
    added = ["", "# Written by adapterkit, and needed in every clone.", *lines, ""]
    return File(before + os.fsencode("\n".join(added)), is_edit=True)
