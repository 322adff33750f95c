"""Import the user's code as it stands on disk, and leave nothing beside it."""

import sys
from collections.abc import Sequence
from importlib import invalidate_caches
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from adapterkit.errors import CannotRun
from adapterkit.project.package import Package


def add_to_path(folders: Sequence[Path]) -> None:
    sys.dont_write_bytecode = True
    sys.path[:] = dict.fromkeys([*map(str, folders), *sys.path])
    invalidate_caches()


def make_importable(package: Package) -> None:
    """Let this process import the package and the modules of its project."""
    _require_own_name(package)
    add_to_path(package.search_path)
    sys.meta_path.insert(0, _SourceFinder(package.module))


def _require_own_name(package: Package) -> None:
    """Under a name that is taken, an import would quietly give other code than the package's."""
    folders = package.path.relative_to(package.import_root).parts
    if any("." in name for name in folders):
        raise CannotRun(f"Python cannot import {package.path}: rename it without a dot")
    if loaded := sys.modules.get(folders[0]):
        places = [Path(place).resolve() for place in getattr(loaded, "__path__", ())]
        if (package.import_root / folders[0]).resolve() not in places:
            raise CannotRun(f"{package.path} cannot be imported, since {loaded} has taken the name")


class _SourceLoader(SourceFileLoader):
    """Cached bytecode is matched by size and whole seconds, so it can outlive a quick edit."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


class _SourceFinder:
    def __init__(self, module: str) -> None:
        self.prefix = f"{module}."

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if f"{name}.".startswith(self.prefix) else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _SourceLoader(name, spec.loader.path)
        return spec
