"""Template filters that keep values as text, and lay Python out as ruff would."""

import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

# Ruff's default. Shorter lines, and brackets that end in a comma, also stay as they are at any greater width.
WIDTH = 88
LIBRARIES = frozenset(
    {
        "PIL",
        "adapterkit",
        "diffusers",
        "numpy",
        "packaging",
        "pytest",
        "torch",
        "transformers",
        "verl",
        "vllm",
        "vllm_omni",
    }
)


def python_literal(value: Any) -> str:
    if isinstance(value, str):
        quote = "'" if value.count('"') > value.count("'") else '"'
        return quote + "".join("\\" + char if char == quote else repr(char)[1:-1] for char in value) + quote
    if isinstance(value, Mapping):
        return "{" + ", ".join(python_items(value)) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(python_literal, value)) + "]"
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value).replace("e+", "e")


def python_items(mapping: Mapping[Any, Any]) -> list[str]:
    return [f"{python_literal(key)}: {python_literal(value)}" for key, value in mapping.items()]


def bracketed(items: Iterable[str], opening: str, closing: str, indent: int = 0) -> str:
    """Comma-separated code on one line if it fits, else one item on each. The template indents the first line."""
    items = list(items)
    line = opening + ", ".join(items) + closing
    if indent + len(line) <= WIDTH:
        return line
    return f"\n{' ' * indent}".join([opening, *(f"    {item}," for item in items), closing])


def comment(text: str) -> str:
    printable = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    return textwrap.fill(printable, WIDTH, initial_indent="# ", subsequent_indent="# ", break_on_hyphens=False)


def imports(block: str) -> str:
    """Sort and merge lines of the forms `import module` and `from module import name`."""
    plain, names = set(), defaultdict(set)
    for line in filter(None, block.splitlines()):
        if line.startswith("import "):
            plain.add(line.removeprefix("import "))
        else:
            _, module, _, name = line.split(maxsplit=3)
            names[module].add(name)
    statements = [(module, f"import {module}") for module in sorted(plain, key=str.lower)]
    for module in sorted(names, key=str.lower):
        members = sorted(names[module], key=lambda name: (not name.isupper(), name[0].islower(), name.lower()))
        line = f"from {module} import {', '.join(members)}"
        exploded = "\n".join([f"from {module} import (", *(f"    {member}," for member in members), ")"])
        statements.append((module, line if len(line) <= WIDTH else exploded))
    statements.sort(key=lambda statement: _section(statement[0]))
    sections: list[str] = []
    for (rank, _), section in groupby(statements, key=lambda statement: _section(statement[0])):
        # Projects disagree on whether the host and the user's modules are first party: a split suits them all.
        sections.append(("# isort: split\n" if rank == 2 and sections else "") + "\n".join(line for _, line in section))
    return "\n\n".join(sections) + "\n"


def _section(module: str) -> tuple[int, str]:
    top = module.split()[0].partition(".")[0]
    if top in sys.stdlib_module_names:
        return 0, ""
    if top in LIBRARIES:
        return 1, ""
    return (2, top) if top else (3, "")
