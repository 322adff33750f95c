"""The support matrix claims only what a package and its recipes can do."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from adapterkit.contracts.definition import NotApplicable, Violation, contract
from adapterkit.contracts.unirl import UNIRL

if TYPE_CHECKING:
    from adapterkit.contracts.subject import Subject
    from adapterkit.hosts.unirl.recipes import RecipeFile

Row = dict[str, str]
"""Cells by the first word of their column's heading."""

LINK = re.compile(r"\]\(([^)#]+)\)")
DEVICES_PER_NODE = 8
ENTRYPOINT_TARGETS = {"diffusion": "DiffusionSamplingParams", "ar": "ARSamplingParams", "sft": ".sft"}
SCORERS = re.compile(
    r"unirl\.reward\.(remote|managed_process|local\.(hpsv3|hpsv3pp|ocr|videoalign|imagebind|llm_judge))\."
)
TAGS: dict[str, Callable[[RecipeFile], bool]] = {
    "LoRA-only": lambda each: bool(each.get("backend.lora_cfg") or each.get("backend.ema_lora_cfg")),
    "checkpoint-path-required": lambda each: each.hub_default is None,
    "multi-node": lambda each: (each.get("num_devices") or 1) > (each.get("devices_per_node") or DEVICES_PER_NODE),
    "scorer-dependent": lambda each: any(SCORERS.match(entry.target) for entry in each.entries.values()),
}


@contract(
    "support-matrix",
    remedy="Add the recipe, or take the claim out of the row.",
    after=("imports",),
    hosts=UNIRL,
)
def support_matrix(subject: Subject) -> None:
    """A row of the support matrix has a package, and a recipe for each entrypoint and engine that it lists.

    A package alone is no evidence that anything runs. The row's model and tags must follow from the recipes too.
    """
    from adapterkit.hosts.unirl.recipes import find_recipes

    package = subject.setup.package
    readmes = [folder / "README.md" for folder in (package.path, package.path.parent)]
    rows = [(readme, row) for readme in readmes if readme.is_file() for row in _rows(readme)]
    own = []
    for readme, row in rows:
        for folder in _linked(readme, row["Package"]):
            if not folder.is_dir():
                raise Violation(f"a row of {readme.name} has no package", f"{folder} does not exist")
            if folder == package.path:
                own.append((readme, row))
    if not own:
        raise NotApplicable("no README.md in the package, or beside it, has a support-matrix row for it")
    recipes = find_recipes(package)
    for readme, row in own:
        if problems := list(_problems(readme, row, recipes)):
            raise Violation(f"the row in {readme.name} claims what no recipe does", "\n".join(problems))


def _rows(readme: Path) -> Iterator[Row]:
    for table in re.findall(r"(?:^\|.*\n?)+", readme.read_text(encoding="utf-8"), re.MULTILINE):
        header, *lines = ([cell.strip() for cell in line.strip().strip("|").split("|")] for line in table.splitlines())
        columns = [heading.partition(" ")[0] for heading in header]
        if {"Package", "Recipes"} <= set(columns):
            yield from (dict(zip(columns, cells, strict=True)) for cells in lines[1:] if len(cells) == len(columns))


def _linked(readme: Path, cell: str) -> list[Path]:
    return [(readme.parent / link).resolve() for link in LINK.findall(cell)]


def _problems(readme: Path, row: Row, recipes: list[RecipeFile]) -> Iterator[str]:
    links = _linked(readme, row["Recipes"])
    listed = [each for each in recipes if each.path in links]
    for path in sorted(set(links) - {each.path for each in listed}):
        yield f"{path} {'does not select the package' if path.exists() else 'does not exist'}"
    if not links:
        yield "it lists no recipe"
    if not listed:
        return
    targets = " ".join(entry.target for each in recipes for entry in each.entries.values())
    for name in re.findall(r"`(train_\w+)`", row.get("Entrypoints", "")):
        if not find_spec(f"unirl.{name}") or ENTRYPOINT_TARGETS.get(name.rpartition("_")[2], "") not in targets:
            yield f"no recipe is for the entrypoint {name}"
    for name in re.findall(r"\w+", re.sub(r"\(.*?\)", "", row.get("Engines", ""))):
        if f".engine.{name}." not in targets:
            yield f"no recipe uses the engine {name}"
    defaults = [each.hub_default for each in listed if each.hub_default]
    if defaults and "Model" in row and not any(default in row["Model"] for default in defaults):
        yield f"it names another model than the recipes' default, {defaults[0]}"
    for tag, applies in TAGS.items():
        tagged, found = tag in row.get("Restrictions", ""), [applies(each) for each in recipes]
        if all(found) and not tagged:
            yield f"it lacks the tag {tag}"
        elif tagged and not (all(found) if tag.endswith("-only") else any(found)):
            yield f"the tag {tag} is not true of the recipes"
