"""Tell a library that is not installed from a mistake in the package."""

import re
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, requires

import tomlkit
from packaging.utils import canonicalize_name
from tomlkit.exceptions import TOMLKitError

from adapterkit.project import frames
from adapterkit.project.package import Package


def missing_dependency(error: BaseException, package: Package) -> str | None:
    """One line on what to install, if that is why `error` was raised.

    A bad name among the package's own top-level imports is its fault, unless its project or host requires that name.
    """
    for each in frames.chain(error):
        stack = frames.of_exception(each)
        if isinstance(each, ModuleNotFoundError) and each.name and stack:
            return _of_module(each.name, stack, package)
        if isinstance(each, ImportError) and stack and stack[-1].function == "requires_backends":
            return " ".join(str(each).split())  # transformers and diffusers say what to install
        if each.__cause__ is None:
            break  # A fallback that fails is a fault, whatever made the package fall back.
    return None


def _of_module(name: str, stack: list[frames.Frame], package: Package) -> str | None:
    if "." in name or _is_own_module(name, package):
        return None
    importer = next(frame for frame in reversed(stack) if not re.search(r"\bimportlib\b", frame.file))
    own = [frame for frame in stack if frames.is_users(frame, package)]
    if importer in own and own[0].function == "<module>" and canonicalize_name(name) not in _required(package):
        return None
    return f"{name} is not installed, and {importer.file}:{importer.line} imports it"


def _is_own_module(name: str, package: Package) -> bool:
    """Then the import lacks its leading dot."""
    return (package.path / name).is_dir() or (package.path / f"{name}.py").is_file()


def _required(package: Package) -> set[str]:
    """The names of what the host and the package's project require, extras included."""
    requirements: list[str] = []
    with suppress(PackageNotFoundError):
        requirements += requires(package.host) or []
    for folder in package.search_path:
        with suppress(OSError, ValueError, TOMLKitError):
            project = tomlkit.parse((folder / "pyproject.toml").read_text("utf-8-sig")).get("project", {})
            for group in (project.get("dependencies", []), *project.get("optional-dependencies", {}).values()):
                requirements += group
    return {canonicalize_name(re.split(r"[^\w.-]", requirement)[0]) for requirement in requirements}
