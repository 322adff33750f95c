"""What `verify` needs on a fresh clone, offline: weightless configs, the profile, and an entry in pyproject.toml."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from adapterkit.errors import CannotRun
from adapterkit.reference_models.twins.checkpoint import INDEX, Checkpoint, is_weightless, weightless_files
from adapterkit.reference_models.twins.profile import Profile
from adapterkit.reference_models.twins.trimming import with_small_vocabulary
from adapterkit.scaffold import checkout, git, pyproject
from adapterkit.scaffold.plan import REMOVED, File, Files
from adapterkit.scaffold.target import Target

CHECKPOINTS = Path("tests/checkpoints")
MODEL_CONFIGS = Path("tests/model_configs")
"""For the many projects, VeRL-Omni among them, in which git ignores every folder named `checkpoints`."""
# The libraries note in these where they once loaded a model from, and never read them back.
_ORIGIN_KEYS = re.compile(r"_?name_or_path|(tokenizer|vocab|merges|special_tokens_map)_file|cache_dir")


def configs_dir(target: Target) -> Path:
    usual = CHECKPOINTS / target.slug
    in_checkout = (target.out / checkout.PIPELINES).is_file()
    return MODEL_CONFIGS / target.slug if in_checkout or git.ignored(target.out, [usual / INDEX]) else usual


def _profile_path(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}_profile.json")


def model_setting(folder: Path) -> str:
    return f"./{folder.as_posix()}"


def files(target: Target, package: str, profile: Profile, checkpoint: Checkpoint | None) -> Files:
    folder = configs_dir(target)
    entry = {"pipeline": profile.pipeline, "profile": _profile_path(folder).as_posix()}
    saved = {_profile_path(folder): File(profile.to_json().encode())}
    if checkpoint:
        entry["model"] = model_setting(folder)
        recipe = profile.recipe
        texts = [recipe.chat_template, recipe.system_message, recipe.image_label, recipe.negative_prompt]
        saved |= configs(target, folder, weightless_files(checkpoint), [text for text in texts if text])
        index = _without_origins(checkpoint.index) | {"_class_name": target.architecture}
        saved[folder / INDEX] = File(_as_json(index))
    return saved | pyproject.with_entry(target.out, package, entry)


def configs(target: Target, folder: Path, sources: Mapping[Path, Path], texts: list[str]) -> Files:
    """A checkpoint's weightless files as a repository should hold them. `texts` must keep their tokens."""
    if all(file == (target.out / folder).resolve() / path for path, file in sources.items()):
        return {}  # The checkpoint itself lies there.
    stored = _earlier_configs(target.out, folder)
    for component in dict.fromkeys(path.parent for path in sources):
        try:
            contents = {path.name: file.read_bytes() for path, file in sources.items() if path.parent == component}
        except OSError as error:
            raise CannotRun(f"cannot read {error.filename}: {error.strerror}") from error
        for name, content in with_small_vocabulary(contents, texts).items():
            stored[folder / component / name] = File(_portable(content) if name.endswith("config.json") else content)
    return stored


def _earlier_configs(root: Path, folder: Path) -> Files:
    """The libraries would mix what an earlier checkpoint left there with the new files."""
    found = (file for file in sorted((root / folder).rglob("*")) if file.is_file() and is_weightless(file))
    return {file.relative_to(root): REMOVED for file in found}


def _portable(content: bytes) -> bytes:
    try:
        config = json.loads(content)
    except ValueError:  # No library reads it, or opening the checkpoint would have failed.
        return content
    cleaned = _without_origins(config)
    return content if cleaned == config else _as_json(cleaned)


def _without_origins(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: _without_origins(value) for key, value in config.items() if not _ORIGIN_KEYS.fullmatch(key)}


def _as_json(config: Any) -> bytes:
    return f"{json.dumps(config, indent=2)}\n".encode()


def without_entry(target: Target, package: str) -> Files:
    """A package from a stored family must not be checked against the checkpoint that an earlier one came from."""
    for folder in (CHECKPOINTS / target.slug, MODEL_CONFIGS / target.slug):
        if not (target.out / _profile_path(folder)).exists():
            continue
        entry = pyproject.entry(target.out, package)
        if entry.get("profile") == _profile_path(folder).as_posix():
            names = ["profile", "pipeline", *(["model"] if entry.get("model") == model_setting(folder) else [])]
            return pyproject.with_entry(target.out, package, dict.fromkeys(names))
    return {}
