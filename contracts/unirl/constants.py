"""Prompt templates that a package copies from diffusers. This reads source, so it needs no model that can be run."""

from __future__ import annotations

import ast
import re
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from adapterkit.contracts.definition import NotApplicable, Violation, contract
from adapterkit.contracts.unirl import UNIRL

if TYPE_CHECKING:
    from adapterkit.contracts.subject import Subject

TEMPLATE_WORDS = 15
"""A string of fewer words could equal one of diffusers' by chance."""
CROP = re.compile(r"(?:crop_start|template\w*start_idx)\"?(?:: int)? ?[=:] ?(\d+)", re.IGNORECASE)


@contract(
    "template-constants",
    remedy="Copy the template and its crop index from the diffusers file that the evidence names, and format neither.",
    after=("imports",),
    hosts=UNIRL,
)
def template_constants(subject: Subject) -> None:
    """A prompt template copied from diffusers keeps its bytes and its crop index.

    The index counts the template's tokens, whitespace included, so collapsed indentation cuts off the user's words.
    """
    sources = [file.read_text(encoding="utf-8") for file in sorted(subject.setup.package.path.glob("*.py"))]
    templates = {text for source in sources for text in _templates(source)}
    upstream = _diffusers_sources() if templates else {}
    crops: set[str] = set()
    copied = False
    for text in sorted(templates):
        words = set(re.findall("[A-Za-z]+", text))
        likely = {name: source for name, source in upstream.items() if all(word in source for word in words)}
        originals = [
            (name, each) for name in likely for each in _templates(likely[name]) if each.split() == text.split()
        ]
        if originals and text not in {each for _, each in originals}:
            name, expected = originals[0]
            raise Violation("a template's whitespace is not diffusers'", f"{name} has {expected!r}\ngot {text!r}")
        copied |= bool(originals)
        crops.update(crop for name, _ in originals for crop in CROP.findall(likely[name]))
    if not copied:
        raise NotApplicable("the package holds no copy of a template of diffusers")
    if crops and (wrong := {crop for source in sources for crop in CROP.findall(source)} - crops):
        raise Violation("the crop index is not diffusers'", f"expected {' or '.join(sorted(crops))}, got {min(wrong)}")


def _templates(source: str) -> set[str]:
    """Long strings, docstrings and the pieces of error messages aside."""
    nodes = list(ast.walk(ast.parse(source)))
    prose = {inner for node in nodes if isinstance(node, ast.Expr | ast.Raise) for inner in ast.walk(node)}
    values = (node.value for node in nodes if isinstance(node, ast.Constant) and node not in prose)
    return {value for value in values if isinstance(value, str) and len(value.split()) >= TEMPLATE_WORDS}


def _diffusers_sources() -> dict[str, str]:
    spec = find_spec("diffusers")
    files = Path(str(spec and spec.origin)).with_name("pipelines").glob("*/pipeline_*.py")
    return {file.name: file.read_text(encoding="utf-8") for file in sorted(files)}
