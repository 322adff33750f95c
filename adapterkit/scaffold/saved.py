"""What `verify` needs on a fresh clone, offline: weightless configs, the profile, and an entry in pyproject.toml."""

import json
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from adapterkit.errors import CannotRun
from adapterkit.files import read_small
from adapterkit.reference_models.twins.checkpoint import INDEX, Checkpoint, weightless_files
from adapterkit.reference_models.twins.profile import Profile
from adapterkit.scaffold.plan import File, Files
from adapterkit.scaffold.target import Target

PYPROJECT = Path("pyproject.toml")


def configs_dir(target: Target) -> Path:
    return Path("tests", "checkpoints", target.slug)


def _profile_path(target: Target) -> Path:
    return configs_dir(target).with_name(f"{target.slug}_profile.json")


def _model_setting(target: Target) -> str:
    return f"./{configs_dir(target).as_posix()}"


def files(target: Target, package: str, profile: Profile, checkpoint: Checkpoint | None) -> Files:
    profile_path = _profile_path(target)
    entry = {"pipeline": profile.pipeline, "profile": profile_path.as_posix()}
    saved = {profile_path: File(profile.to_json().encode())}
    if checkpoint:
        folder = configs_dir(target)
        entry["model"] = _model_setting(target)
        try:
            saved |= {folder / path: File(file.read_bytes()) for path, file in weightless_files(checkpoint).items()}
        except OSError as error:
            raise CannotRun(f"cannot read {error.filename}: {error.strerror}") from error
        index = {**checkpoint.index, "_class_name": target.architecture}
        saved[folder / INDEX] = File(f"{json.dumps(index, indent=2)}\n".encode())
    return saved | pyproject_entry(target, package, entry)


def without_entry(target: Target, package: str) -> Files:
    """A package from a stored family must not be checked against the checkpoint that an earlier one came from."""
    if not (target.out / _profile_path(target)).exists():
        return {}
    document, table = _package_table(target, package)
    if table.get("profile") != _profile_path(target).as_posix():
        return {}
    del table["profile"]
    table.pop("pipeline", None)
    if table.get("model") == _model_setting(target):
        del table["model"]
    return _edited(document)


def pyproject_entry(target: Target, package: str, entry: Mapping[str, str]) -> Files:
    """The project's pyproject.toml with these keys set for the package, and all else as it was."""
    document, table = _package_table(target, package)
    table.update(entry)
    return _edited(document)


def _package_table(target: Target, package: str) -> tuple[tomlkit.TOMLDocument, MutableMapping[str, Any]]:
    path = target.out / PYPROJECT
    try:
        table = document = tomlkit.parse(read_small(path) if path.exists() else "")
        for key in ("tool", "adapterkit", "packages", package):
            is_inline = isinstance(table, tomlkit.items.InlineTable)
            table = table.setdefault(key, tomlkit.inline_table() if is_inline else tomlkit.table(key != package))
            if not isinstance(table, Mapping):
                raise ValueError(f"`{key}` is not a table")
    except (OSError, ValueError, TOMLKitError) as error:
        raise CannotRun(f"cannot add {package} to {path}: {error}") from error
    return document, table


def _edited(document: tomlkit.TOMLDocument) -> Files:
    return {PYPROJECT: File(tomlkit.dumps(document).encode(), is_edit=True)}
