"""A package's entry under `[tool.adapterkit.packages]`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from adapterkit.errors import CannotRun
from adapterkit.files import read_small
from adapterkit.project.settings import settings_above
from adapterkit.scaffold import toml_edits
from adapterkit.scaffold.plan import File, Files

PYPROJECT = Path("pyproject.toml")
PACKAGES = ("tool", "adapterkit", "packages")


def entry(root: Path, package: str) -> dict[str, Any]:
    """The package's settings as they stand, without its tables."""
    with _reading(root, package) as text:
        return {key[-1]: value for key, value in toml_edits.values(text).items() if key[:-1] == (*PACKAGES, package)}


def with_entry(root: Path, package: str, changes: Mapping[str, str | None]) -> Files:
    """The project's pyproject.toml with these settings made, or removed where they are None, and all else as it was."""
    before = entry(root, package)
    with _reading(root, package) as text:
        for name, value in changes.items():
            if value is not None:
                text = toml_edits.with_value(text, (*PACKAGES, package, name), value)
            elif name in before:
                text = toml_edits.without_value(text, (*PACKAGES, package, name))
    lost = ", ".join(f"{name} = {value!r}" for name, value in before.items() if changes.get(name, value) != value)
    return {PYPROJECT: File(text.encode(), is_edit=True, replaces=lost and f"{lost} for {package}")}


def require_nothing_hidden(root: Path) -> None:
    """Only the nearest `[tool.adapterkit]` counts, so a new one must not switch off the settings of a folder above."""
    root = root.resolve()
    match settings_above(root):
        case (settings, file) if file.parent != root:
            has_packages = any((root / name).exists() for name in settings.packages)
            if settings.contracts or settings.known_failures or has_packages:
                raise CannotRun(
                    f"an entry in {root / PYPROJECT} would hide the settings in {file}. Nothing was written. "
                    f"Run with --out {file.parent}, or give this project a [tool.adapterkit] table of its own first."
                )


@contextmanager
def _reading(root: Path, package: str) -> Iterator[str]:
    path = root / PYPROJECT
    try:
        yield read_small(path).decode() if path.exists() else ""
    except (OSError, ValueError, RecursionError) as error:
        raise CannotRun(f"cannot add {package} to {path}: {error}") from error
