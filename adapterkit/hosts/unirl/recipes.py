"""Find and read the recipes that select a package."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from adapterkit.hosts.policy import TransportError
from adapterkit.project.package import Package

TARGET = "_target_"
CHECKPOINT = "bundle.config.pretrained_model_ckpt_path"
HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
HYDRA_KEYS = (TARGET, "_partial_", "_recursive_", "_convert_", "_args_")


@dataclass(frozen=True)
class Entry:
    """A part of a recipe that has a `_target_`."""

    target: str
    arguments: list[str]
    nested: bool
    """It lies inside another entry, and is built from its own keys alone."""


@dataclass(frozen=True)
class RecipeFile:
    root: Path
    """The folder that Hydra is given as its config path."""
    name: Path

    @property
    def path(self) -> Path:
        return self.root / self.name

    @cached_property
    def config(self) -> Any:
        try:
            with initialize_config_dir(str(self.root), version_base=None):
                return compose(self.name.as_posix())
        except Exception as error:
            raise TransportError(f"Hydra cannot compose the recipe {self.name}: {error}") from None

    def get(self, key: str) -> Any:
        """The plain value under a dotted key, or None if it is absent or needs an environment variable."""
        value = OmegaConf.select(self.config, key, throw_on_resolution_failure=False)
        return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value

    @cached_property
    def checkpoint(self) -> str | None:
        """The checkpoint that loads when no environment variable names another."""
        with patch.dict(os.environ, clear=True):
            checkpoint: str | None = self.get(CHECKPOINT)
        return checkpoint

    @property
    def hub_default(self) -> str | None:
        return self.checkpoint if self.checkpoint and HUB_ID.fullmatch(self.checkpoint) else None

    @cached_property
    def entries(self) -> dict[str, Entry]:
        """By dotted key."""
        return dict(_entries(OmegaConf.to_container(self.config), (), nested=False))


def find_recipes(package: Package) -> list[RecipeFile]:
    """The files in the package, or under `examples/` in a folder above it, that name its module."""
    above = [folder for folder in package.path.parents if folder.is_relative_to(package.import_root)]
    names_package = re.compile(rf"(?<![\w./]){re.escape(package.module)}\.".encode())
    return [
        RecipeFile(root, file.relative_to(root))
        for root in (package.path, *(folder / "examples" for folder in above))
        for file in sorted(root.rglob("*.yaml"))
        if TARGET.encode() in (text := file.read_bytes()) and names_package.search(text)
    ]


def _entries(node: Any, key: tuple[str, ...], nested: bool) -> Iterator[tuple[str, Entry]]:
    if isinstance(node, dict) and TARGET in node:
        # UniRL drops Hydra's own keys from an outer entry, and passes those of a nested one on as arguments.
        dropped = (TARGET,) if nested else HYDRA_KEYS
        yield ".".join(key), Entry(str(node[TARGET]), [name for name in node if name not in dropped], nested)
        nested = True
    if isinstance(node, dict | list):
        for name, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _entries(child, (*key, str(name)), nested)
