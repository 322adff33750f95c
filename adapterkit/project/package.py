"""An adapter package on disk, with its settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from adapterkit.records import Host


def is_generated(folder: Path) -> bool:
    """Whether `new` wrote the package in this folder."""
    init = folder / "__init__.py"
    return init.is_file() and b"Written by adapterkit" in init.read_bytes()


@dataclass(frozen=True)
class Package:
    path: Path
    module: str
    """The dotted name under which the package imports once `import_root` is on `sys.path`."""
    import_root: Path
    host: Host = "verl-omni"
    checkout: Path | None = None
    """The root of the host's own repository, when the package lies in one."""
    model: str | None = None
    """A checkpoint folder or Hub id. Without one, the twin of the package's family runs."""
    pipeline: str | None = None
    """The diffusers pipeline as `module:Class`, when diffusers does not know the checkpoint's `_class_name`."""
    profile: Path | None = None
    recipe: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `Recipe` that differ from the profile's."""
    exempt: str | None = None
    known_failures: Mapping[str, str] = field(default_factory=dict)
    contract_modules: tuple[str, ...] = ()
    """The modules that hold the project's own contracts."""
    pyproject: Path | None = None
    """The file that these settings came from."""

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def search_path(self) -> list[Path]:
        """Where the package and the user's other modules, such as their own pipeline, are imported from."""
        folders = self.import_root, self.checkout, self.pyproject and self.pyproject.parent, Path.cwd()
        return list(dict.fromkeys(filter(None, folders)))
