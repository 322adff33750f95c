"""Which checkpoint runs for a package, with which recipe, against which stock pipeline."""

import dataclasses
import json
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import diffusers
import torch

from adapterkit.errors import CannotRun
from adapterkit.hosts.policy import Model, Setup
from adapterkit.records import Recipe
from adapterkit.reference_models.twins.build import write_twin
from adapterkit.reference_models.twins.checkpoint import open_checkpoint, read_checkpoint
from adapterkit.reference_models.twins.classes import import_class
from adapterkit.reference_models.twins.configs import read_config, write_json
from adapterkit.reference_models.twins.loadable import check_loadable
from adapterkit.reference_models.twins.profile import Profile, load_profile, stored_profiles

PART_CONFIGS = ("text_config", "vision_config")


def choose_model(
    setup: Setup, family: str | None, architecture: str | None = None, rollout_base: str | None = None
) -> Model:
    """The package's own checkpoint or its twin; without one, the twin of the stored profile `family`."""
    package = setup.package
    if package.model:
        path, architecture, tiny, description = _own_checkpoint(setup, package.model)
    elif family:
        name = stored_profiles()[family].family
        architecture = architecture or name
        path, tiny, description = _twin(name, architecture, setup.workdir), True, f"tiny {name}"
    else:
        raise CannotRun("it belongs to no family that has a stored twin: name its checkpoint with --model")
    profile = load_profile(package.profile) if package.profile else stored_profiles().get(family or architecture)
    known = f"diffusers:{architecture}" if hasattr(diffusers, architecture) else None
    pipeline = package.pipeline or (profile.pipeline if profile else known)
    if pipeline is None:
        raise CannotRun(
            f'diffusers has no {architecture} to compare with: set `pipeline = "module:Class"` under '
            f"[tool.adapterkit.packages.{package.name}] in pyproject.toml"
        )
    if profile is None and rollout_base:
        profile = _traced(path if tiny else _twin(str(path), architecture, setup.workdir), pipeline, rollout_base)
    recipe = dataclasses.replace(profile.recipe if profile else Recipe(), **package.recipe)
    return Model(path, architecture, pipeline, recipe, tiny, description)


def _own_checkpoint(setup: Setup, source: str) -> tuple[Path, str, bool, str]:
    checkpoint = open_checkpoint(source, weights=False)
    if not setup.shrink and (checkpoint.weight_files or not os.path.isdir(source)):
        checkpoint = open_checkpoint(source, weights=True)
    name = checkpoint.class_name
    if checkpoint.is_tiny or (checkpoint.has_weights and not setup.shrink):
        check_loadable(checkpoint)
        return checkpoint.path, name, checkpoint.is_tiny, f"{name} from {source}"
    return _twin(source, name, setup.workdir), name, True, f"tiny twin of {name} from {source}"


@cache
def _twin(source: str, class_name: str, workdir: Path) -> Path:
    path = Path(tempfile.mkdtemp(dir=workdir), "twin")
    write_twin(source, path, class_name=class_name)
    return path


def _traced(twin: Path, pipeline: str, rollout_base: str) -> Profile:
    from adapterkit.reference_models.twins.trace import trace_profile

    return trace_profile(twin, pipeline, rollout_base)


def load_transformer(model: Path, dtype: torch.dtype) -> torch.nn.Module:
    library, name = json.loads((model / "model_index.json").read_bytes())["transformer"]
    transformer: torch.nn.Module = import_class(library, name).from_pretrained(
        model / "transformer", torch_dtype=dtype, use_safetensors=True
    )
    return transformer


def scratch_copy(model: Path, workdir: Path) -> Path:
    """A checkpoint that a package's hooks may write into. Weights are linked, not copied."""
    copy = Path(tempfile.mkdtemp(dir=workdir), model.name)
    for folder, subfolders, files in os.walk(model, followlinks=True):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        target = copy / os.path.relpath(folder, model)
        target.mkdir(exist_ok=True)
        for file in (Path(folder, name) for name in files):
            if file.suffix in (".safetensors", ".bin", ".pt", ".ckpt"):
                (target / file.name).symlink_to(file.resolve())
            else:
                shutil.copyfile(file, target / file.name)
    return copy


def declare_encoder_dtype(copy: Path, dtype: torch.dtype) -> None:
    """Make the encoders of a scratch copy load as if they had been saved in `dtype`.

    Some ports load them as they were saved. A cast afterwards would round their rotary frequencies too.
    """
    for component in read_checkpoint(str(copy)).models.values():
        if component.library == "transformers":
            file = component.folder / "config.json"
            write_json(file, _with_dtype(read_config(file), str(dtype).removeprefix("torch.")))


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """A vision-language model has a config for each of its parts."""
    parts = {key: _with_dtype(part, dtype) for key, part in config.items() if key in PART_CONFIGS and part}
    return {key: value for key, value in config.items() if key != "torch_dtype"} | parts | {"dtype": dtype}
