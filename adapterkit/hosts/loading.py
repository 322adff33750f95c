"""Import a host's own code, and say whose fault it is when that fails."""

import re
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from adapterkit.errors import CannotRun
from adapterkit.project import frames
from adapterkit.project.package import Package


def source_folder(name: str, checkout: Path | None) -> Path | None:
    """Where the host's top-level module lies: in the checkout, or else wherever it is installed."""
    if checkout:
        return checkout / name
    spec = find_spec(name)
    return Path(spec.origin).parent if spec and spec.has_location and spec.origin else None


def import_host(title: str, modules: Iterable[str], package: Package | None = None) -> None:
    """A host imports the packages that are wired into it. An error of `package` itself is raised as it is."""
    try:
        for module in modules:
            import_module(module)
    except (Exception, SystemExit) as error:
        if package and _is_fault_of(package, error):
            raise
        raise CannotRun(f"{title} does not import: {_in_one_line(error)}") from error


def import_ahead(modules: Iterable[str]) -> None:
    """Only to save the workers time: one that needs a module which fails here imports it again, and reports that."""
    for module in modules:
        with suppress(Exception, SystemExit):
            import_module(module)


def _is_fault_of(package: Package, error: BaseException) -> bool:
    passed_through = any(Path(frame.file).is_relative_to(package.path) for frame in frames.of_exception(error))
    # A name that the package fails to export is missed in the host's own `__init__.py`.
    return passed_through or bool(re.search(f"'{re.escape(package.module)}['.]", str(error)))


def _in_one_line(error: BaseException) -> str:
    in_files = [frame for frame in frames.of_exception(error) if not frame.file.startswith("<")]
    title = f"{type(error).__name__}: {error}".partition("\n")[0]
    return f"{title}, at {in_files[-1].file}:{in_files[-1].line}"
