"""Notice when a file that could change a verdict is saved."""

import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import watchfiles

from adapterkit.errors import CannotRun
from adapterkit.project.discovery import is_searched
from adapterkit.project.package import Package

_SOURCE_SUFFIXES = {".py", ".toml", ".yaml", ".yml", ".sh"}
_IDLE_SECONDS = 0.05


class Saves:
    """Watches folders one by one: a recursive watch would spend the system's limit on virtual environments."""

    def __init__(self, paths: Sequence[Path], data: Path | None) -> None:
        self._paths = {path.resolve() for path in paths}
        self._data = {data.resolve()} if data else set()
        self._inputs = self._data
        self._packages: set[Path] = set()
        self._imported = {Path.cwd()}
        self._roots: dict[Path, int | None] = {}
        """What the run starts from, with the inode of each. No watch sees one come back, or its parent move."""
        self._folders: set[Path] = set()
        self._events: Iterator[set[tuple[watchfiles.Change, str]]] = iter(())
        self._saved: set[Path] = set()
        self._outdated = True
        """Whether a folder has come or gone. One that is made again has the old name, but needs a new watch."""

    def follow(self, packages: Sequence[Package]) -> None:
        """Watch all that these packages are made from, and the folders where new ones may appear."""
        sources = (source for each in packages for source in (each.profile, each.model))
        self._inputs = self._data | {Path(source) for source in sources if source and os.path.isabs(source)}
        self._packages = {package.path for package in packages}
        self._imported = {folder for package in packages for folder in package.search_path}
        self.renew()

    def renew(self) -> None:
        """Watch the folders as they are now."""
        self._roots = {root: _inode(root) for root in (*self._paths, *self._inputs, *self._packages, *self._imported)}
        # A folder that is made while the watch starts is found by the next round.
        while (folders := self._find_folders()) != self._folders or self._outdated:
            self._folders, self._outdated, earlier = folders, False, self._events
            self._events = _watch(folders) if folders else iter(())
            self._read(self._events)  # starts the new watch before the old one ends
            self._read(earlier)

    def _find_folders(self) -> set[Path]:
        searched = {*self._paths, *self._inputs, *self._packages}
        folders = {path.parent for path in searched if path.is_file()}
        folders.update(folder for root in searched for folder in _under(root, only_modules=False))
        for root in filter(is_searched, self._imported):
            folders.update(_under(root, only_modules=True))
        return folders

    def pending(self) -> bool:
        self._read(self._events)
        for root, inode in self._roots.items():
            if (now := _inode(root)) != inode:
                self._roots[root], self._outdated = now, True
                self._saved.add(root)
        return bool(self._saved)

    def wait(self) -> set[Path]:
        """The files saved since the last call, once there is one."""
        while not self.pending():
            time.sleep(_IDLE_SECONDS)
        saved, self._saved = self._saved, set()
        return saved

    def _read(self, events: Iterator[set[tuple[watchfiles.Change, str]]]) -> None:
        try:
            changed = {Path(name) for _, name in next(events, ())}
        except FileNotFoundError:  # A folder went while the watch started.
            self._outdated = True
            return
        except OSError as error:
            raise CannotRun(f"cannot watch for changes: {error}") from error
        self._outdated |= not changed.isdisjoint(self._folders)
        self._saved.update(filter(self._matters, changed))

    def _matters(self, path: Path) -> bool:
        if path.name.startswith("."):
            return False
        if path in self._folders or path.is_dir():
            return is_searched(path)
        return path.suffix in _SOURCE_SUFFIXES or any(map(path.is_relative_to, self._inputs))


def _watch(folders: set[Path]) -> Iterator[set[tuple[watchfiles.Change, str]]]:
    return watchfiles.watch(
        *folders,
        watch_filter=None,
        debounce=200,
        step=10,
        rust_timeout=1,
        yield_on_timeout=True,
        recursive=False,
        ignore_permission_denied=True,
    )


def _inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except OSError:
        return None


def _under(root: Path, only_modules: bool) -> Iterator[Path]:
    for parent, names, _ in os.walk(root):
        yield Path(parent)
        folders = filter(is_searched, (Path(parent, name) for name in names))
        names[:] = [each.name for each in folders if not only_modules or _may_hold_modules(each)]


def _may_hold_modules(folder: Path) -> bool:
    """An empty folder may be one that is being filled."""
    return any(folder.glob("*.py")) or not any(folder.glob("*"))
