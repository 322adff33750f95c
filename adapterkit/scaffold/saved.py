"""What `verify` needs on a fresh clone, offline: weightless configs, the profile, and an entry in pyproject.toml."""

import json
from collections.abc import Mapping
from pathlib import Path

import tomlkit
from tomlkit.exceptions import TOMLKitError

from adapterkit.errors import CannotRun
from adapterkit.reference_models.twins.checkpoint import INDEX, Checkpoint, weightless_files
from adapterkit.reference_models.twins.profile import Profile
from adapterkit.scaffold.plan import File, Files
from adapterkit.scaffold.target import Target

PYPROJECT = Path("pyproject.toml")


def configs_dir(target: Target) -> Path:
    return Path("tests", "checkpoints", target.slug)


def files(target: Target, package: str, profile: Profile, checkpoint: Checkpoint | None) -> Files:
    profile_path = configs_dir(target).with_name(f"{target.slug}_profile.json")
    entry = {"pipeline": profile.pipeline, "profile": profile_path.as_posix()}
    saved = {profile_path: File(profile.to_json().encode())}
    if checkpoint:
        folder = configs_dir(target)
        entry["model"] = f"./{folder.as_posix()}"
        try:
            saved |= {folder / path: File(file.read_bytes()) for path, file in weightless_files(checkpoint).items()}
        except OSError as error:
            raise CannotRun(f"cannot read {error.filename}: {error.strerror}") from error
        index = {**checkpoint.index, "_class_name": target.architecture}
        saved[folder / INDEX] = File(f"{json.dumps(index, indent=2)}\n".encode())
    return saved | pyproject_entry(target, package, entry)


def pyproject_entry(target: Target, package: str, entry: Mapping[str, str]) -> Files:
    """The project's pyproject.toml with these keys set for the package, and all else as it was."""
    path = target.out / PYPROJECT
    try:
        document = tomlkit.parse(path.read_bytes() if path.exists() else "")
        table = document
        for key in ("tool", "adapterkit", "packages", package):
            is_inline = isinstance(table, tomlkit.items.InlineTable)
            table = table.setdefault(key, tomlkit.inline_table() if is_inline else tomlkit.table(key != package))
            if not isinstance(table, Mapping):
                raise ValueError(f"`{key}` is not a table")
        table.update(entry)
    except (OSError, ValueError, TOMLKitError) as error:
        raise CannotRun(f"cannot add {package} to {path}: {error}") from error
    return {PYPROJECT: File(tomlkit.dumps(document).encode(), is_edit=True)}
