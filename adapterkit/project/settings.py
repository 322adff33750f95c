"""`[tool.adapterkit]` in the user's pyproject.toml."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

import tomlkit
from tomlkit.exceptions import TOMLKitError

from adapterkit.errors import CannotRun
from adapterkit.project.package import Package
from adapterkit.records import ExtraTokenizer, Recipe

MAX_BYTES = 1 << 20

_PROJECT_KEYS = {"contracts": tuple[str, ...], "known-failures": Mapping[str, str], "packages": dict}
_PACKAGE_KEYS = {
    "model": str,
    "pipeline": str,
    "profile": str,
    "recipe": dict,
    "exempt": str,
    "known-failures": Mapping[str, str],
}
_TOML_NAMES = {str: "a string", int: "an integer", float: "a number", bool: "true or false", dict: "a table"}


@dataclass(frozen=True)
class Settings:
    file: Path | None = None
    contracts: tuple[str, ...] = ()
    known_failures: Mapping[str, str] = field(default_factory=dict)
    packages: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Fields of `Package`, by the package's folder name."""

    def apply(self, package: Package) -> Package:
        package = replace(package, **self.packages.get(package.name, {}))
        known_failures = {**self.known_failures, **package.known_failures}
        return replace(package, known_failures=known_failures, contract_modules=self.contracts, pyproject=self.file)


def find_settings(folder: Path) -> Settings:
    """Read the nearest pyproject.toml that has our table: above `folder`, or else above the current folder."""
    for parent in (folder, *folder.parents, Path.cwd(), *Path.cwd().parents):
        file = parent / "pyproject.toml"
        try:
            table = _read_table(file) if file.is_file() else None
            if table is not None:
                return _parse(table, file)
        except (OSError, ValueError, TOMLKitError, RecursionError) as error:
            raise CannotRun(f"{file}: {error}") from error
    return Settings()


def locate_model(model: str, base: Path) -> str:
    """A checkpoint folder as an absolute path, or a Hub id as it is."""
    if not model:
        raise CannotRun("an empty `model` names no checkpoint")
    folder = base / os.path.expanduser(model)
    return os.path.abspath(folder) if model.startswith((".", "~", "/")) or os.path.exists(folder) else model


def _read_table(file: Path) -> object:
    if file.stat().st_size > MAX_BYTES:
        raise ValueError(f"the file is larger than the limit of {MAX_BYTES >> 20} MiB")
    document = tomlkit.parse(file.read_text(encoding="utf-8-sig")).unwrap()
    return _typed(document.get("tool", {}), dict, "tool").get("adapterkit")


def _parse(table: object, file: Path) -> Settings:
    name = "tool.adapterkit"
    project = _fields(table, _PROJECT_KEYS, name)
    _require_reasons(project.get("known_failures", {}), f"{name}.known-failures")
    packages = project.pop("packages", {}).items()
    return Settings(
        file,
        packages={
            folder: _parse_package(entry, file.parent, f"{name}.packages.{folder}") for folder, entry in packages
        },
        **project,
    )


def _parse_package(table: object, base: Path, name: str) -> dict[str, Any]:
    package = _fields(table, _PACKAGE_KEYS, name)
    _require_reasons(package.get("known_failures", {}), f"{name}.known-failures")
    if "exempt" in package:
        _require_reasons({"exempt": package["exempt"]}, name)
    if "model" in package:
        package["model"] = locate_model(package["model"], base)
    if "profile" in package:
        package["profile"] = base / package["profile"]
    if "recipe" in package:
        package["recipe"] = _fields(package["recipe"], get_type_hints(Recipe), f"{name}.recipe")
    return package


def _require_reasons(reasons: Mapping[str, str], name: str) -> None:
    for key, reason in reasons.items():
        if not reason.strip():
            raise ValueError(f"{name}.{key} needs a reason")


def _fields(table: object, types: Mapping[str, Any], name: str, required: Collection[str] = ()) -> dict[str, Any]:
    """The table's values, checked against `types`, under the names that Python gives them."""
    entries = _typed(table, dict, name)
    if unknown := [key for key in entries if key not in types]:
        raise ValueError(f"{name} has no key {unknown[0]!r}; its keys are {', '.join(types)}")
    if missing := [key for key in required if key not in entries]:
        raise ValueError(f"{name} needs {missing[0]!r}")
    return {key.replace("-", "_"): _typed(value, types[key], f"{name}.{key}") for key, value in entries.items()}


def _typed(value: Any, hint: Any, name: str) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is UnionType:  # `X | None`, and TOML has no null
        return _typed(value, arguments[0], name)
    if origin is Mapping:
        return {key: _typed(item, arguments[1], f"{name}.{key}") for key, item in _typed(value, dict, name).items()}
    if origin is tuple and isinstance(value, list):
        return tuple(_typed(item, arguments[0], f"each item of {name}") for item in value)
    if hint is ExtraTokenizer:
        return ExtraTokenizer(**_fields(value, get_type_hints(ExtraTokenizer), name, required=["path"]))
    if type(value) is hint or (hint is float and type(value) is int):
        return hint(value)
    raise ValueError(f"{name} must be {_TOML_NAMES.get(hint, 'a list')}, not {value!r}")
