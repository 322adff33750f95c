"""`[tool.adapterkit]` in the user's pyproject.toml."""

import os
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import tomlkit
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, create_model
from tomlkit.exceptions import TOMLKitError

from adapterkit.errors import CannotRun
from adapterkit.files import read_small
from adapterkit.project.package import Package
from adapterkit.records import Recipe


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("it must not be empty")
    return text


_Text = Annotated[str, AfterValidator(_not_blank)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


_RECIPE_FIELDS: dict[str, Any] = {name: (hint, None) for name, hint in get_type_hints(Recipe).items()}
_RecipeTable = create_model("recipe", __base__=_Table, **_RECIPE_FIELDS)


def _recipe_changes(table: dict[str, Any]) -> dict[str, Any]:
    recipe = _RecipeTable.model_validate(table)
    return {name: getattr(recipe, name) for name in table}


class PackageSettings(_Table):
    model: _Text | None = None
    pipeline: _Text | None = None
    profile: _Text | None = None
    recipe: Annotated[dict[str, Any], AfterValidator(_recipe_changes)] = {}
    exempt: _Text | None = None
    known_failures: dict[str, _Text] = Field({}, alias="known-failures")


class Settings(_Table):
    contracts: list[_Text] = []
    known_failures: dict[str, _Text] = Field({}, alias="known-failures")
    packages: dict[str, PackageSettings] = {}

    def apply(self, package: Package, file: Path) -> Package:
        """The package with these settings, which were read from `file`."""
        for entry in get_close_matches(package.name, self.packages, 1, cutoff=0.9):
            if entry != package.name and not any(entry in folders for _, folders, _ in os.walk(file.parent)):
                raise CannotRun(f"{file}: tool.adapterkit.packages.{entry}: no such folder; is it {package.name}?")
        own = self.packages.get(package.name) or PackageSettings.model_validate({})
        return replace(
            package,
            model=own.model and locate_model(own.model, file.parent),
            pipeline=own.pipeline,
            profile=file.parent / own.profile if own.profile else None,
            recipe=own.recipe,
            exempt=own.exempt,
            known_failures=self.known_failures | own.known_failures,
            contract_modules=tuple(self.contracts),
            pyproject=file,
        )


def find_settings(folder: Path) -> tuple[Settings, Path] | None:
    """The nearest pyproject.toml that has our table: above `folder`, or else above the current folder."""
    return settings_above(folder) or settings_above(Path.cwd())


def settings_above(folder: Path) -> tuple[Settings, Path] | None:
    for parent in (folder, *folder.parents):
        file = parent / "pyproject.toml"
        if os.path.isfile(file) and (settings := _read(file)):
            return settings, file
    return None


def locate_model(model: str, base: Path) -> str:
    """A checkpoint folder as an absolute path, or a Hub id as it is."""
    folder = base / os.path.expanduser(model)
    return os.path.abspath(folder) if model.startswith((".", "~", "/")) or os.path.exists(folder) else model


def _read(file: Path) -> Settings | None:
    try:
        tools = tomlkit.parse(read_small(file).decode("utf-8-sig")).unwrap().get("tool")
        if not isinstance(tools, dict) or "adapterkit" not in tools:
            return None
        return Settings.model_validate(tools["adapterkit"])
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, ("tool.adapterkit", *first["loc"])))
        problem = (
            "no such setting" if first["type"] == "extra_forbidden" else first["msg"].removeprefix("Value error, ")
        )
        raise CannotRun(f"{file}: {key}: {problem}") from error
    except (OSError, ValueError, TOMLKitError, RecursionError) as error:
        raise CannotRun(f"{file}: {error}") from error
