"""Notice when a file that could change a verdict is saved."""

import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import watchfiles

from adapterkit.errors import CannotRun
from adapterkit.project.discovery import is_searched
from adapterkit.project.package import Package

_SOURCE_SUFFIXES = {".py", ".toml", ".yaml", ".sh"}
_IDLE_SECONDS = 0.05


class Saves:
    """Watches folders one by one: a recursive watch would spend the system's limit on virtual environments."""

    def __init__(self, paths: Sequence[Path], data: Path | None) -> None:
        self._paths = [path.resolve() for path in paths]
        self._data = data and data.resolve()
        self._inputs: set[Path] = set()
        self._folders: set[Path] = set()
        self._events: Iterator[set[tuple[watchfiles.Change, str]]] = iter(())
        self._saved: set[Path] = set()

    def follow(self, packages: Sequence[Package]) -> None:
        """Watch all that these packages are made from, and the folders where new ones may appear."""
        inputs = (self._data, *(source for each in packages for source in (each.profile, each.model)))
        self._inputs = {Path(source) for source in inputs if source and os.path.exists(source)}
        searched = {*self._paths, *self._inputs, *(package.path for package in packages)}
        imported = {folder for package in packages for folder in package.search_path if is_searched(folder)}
        folders = {path.parent for path in searched if path.is_file()}
        folders.update(folder for root in searched for folder in _under(root, only_modules=False))
        folders.update(folder for root in imported for folder in _under(root, only_modules=True))
        if folders != self._folders:
            self._folders, earlier = folders, self._events
            self._events = watchfiles.watch(
                *folders,
                watch_filter=None,
                debounce=200,
                step=10,
                rust_timeout=1,
                yield_on_timeout=True,
                recursive=False,
                ignore_permission_denied=True,
            )
            self.pending()  # starts the new watch before the old one ends
            self._read(earlier)

    def pending(self) -> bool:
        self._read(self._events)
        return bool(self._saved)

    def wait(self) -> set[Path]:
        """The files saved since the last call, once there is one."""
        while not self.pending():
            time.sleep(_IDLE_SECONDS)
        saved, self._saved = self._saved, set()
        return saved

    def _read(self, events: Iterator[set[tuple[watchfiles.Change, str]]]) -> None:
        try:
            self._saved.update(filter(self._matters, (Path(name) for _, name in next(events, ()))))
        except OSError as error:
            raise CannotRun(f"cannot watch for changes: {error}") from error

    def _matters(self, path: Path) -> bool:
        if path.name.startswith("."):
            return False
        if path in self._folders or path.is_dir():
            return is_searched(path)
        return path.suffix in _SOURCE_SUFFIXES or any(map(path.is_relative_to, self._inputs))


def _under(root: Path, only_modules: bool) -> Iterator[Path]:
    for parent, names, _ in os.walk(root):
        yield Path(parent)
        folders = filter(is_searched, (Path(parent, name) for name in names))
        names[:] = [each.name for each in folders if not only_modules or any(each.glob("*.py"))]
