"""Wire a new package into a VeRL-Omni checkout. Each edit maps text to text, and changes nothing a second time."""

import ast
import re
from collections.abc import Callable
from pathlib import Path

from adapterkit.errors import CannotRun
from adapterkit.files import read_lines

PIPELINES = Path("verl_omni/pipelines/__init__.py")
GPU_SMOKE = Path("tests/gpu_smoke/run_gpu_smoke_diffusion_e2e.sh")
DOCS_INDEX = Path("docs/index.md")


class _UnknownForm(Exception):
    """The file lacks the landmark that the message names."""


def edited_files(checkout: Path, package: str, slug: str) -> dict[Path, str]:
    """The new text of each file that has to change, by its path in the checkout. Nothing is written."""
    edits: dict[Path, Callable[[str], str]] = {
        PIPELINES: lambda text: _with_import(text, package),
        GPU_SMOKE: lambda text: _with_smoke_test(text, slug),
        DOCS_INDEX: lambda text: _with_example_page(text, slug),
    }
    changed = {}
    for path, edit in edits.items():
        # A trimmed checkout may have no smoke tests or docs to add to.
        if path != PIPELINES and not (checkout / path).exists():
            continue
        try:
            before, newline = read_lines(checkout / path)
            after = edit(before)
        except (OSError, UnicodeError, SyntaxError, _UnknownForm) as error:
            raise CannotRun(f"cannot add {package} to {checkout / path}: {error}") from error
        if after != before:
            changed[path] = after.replace("\n", newline)
    return changed


def links(checkout: Path, slug: str) -> dict[Path, Path]:
    """The symbolic links to make, and their targets: upstream shows each example's README in its docs."""
    if not (checkout / DOCS_INDEX).exists():
        return {}
    return {DOCS_INDEX.parent / _example_page(slug): Path(f"../../../examples/flowgrpo_trainer/{slug}/README.md")}


def _with_import(text: str, package: str) -> str:
    """Name the package in each of the file's three lists: modules, star imports and `__all__`."""
    imports = [node for node in ast.parse(text.encode()).body if isinstance(node, ast.ImportFrom) and node.level == 1]
    stars = {node.module: node for node in imports if node.module}
    if package in stars:
        return text
    lines = text.splitlines()
    modules = next((node for node in imports if node.module is None), None)
    later = [node for name, node in stars.items() if _import_order(name) > _import_order(package)]
    end = (imports[-1].end_lineno or 0) if imports else len(lines)
    lines.insert(later[0].lineno - 1 if later else end, f"from .{package} import *  # noqa: F401, F403")
    if modules and package not in (alias.name for alias in modules.names):
        _add_module(lines, modules, package)
    if exports := [number for number, line in enumerate(lines) if re.fullmatch(r"__all__ \+?= list\(.*\)", line)]:
        lines.insert(exports[-1] + 1, f"__all__ += list({package}.__all__)")
    return "\n".join(lines) + "\n"


def _add_module(lines: list[str], statement: ast.ImportFrom, package: str) -> None:
    """Add one line, so that the comments in and around the statement stay."""
    numbers = [alias.lineno for alias in statement.names]
    is_one_a_line = len({statement.lineno, *numbers, statement.end_lineno}) == len(numbers) + 2
    if not is_one_a_line or not lines[numbers[-1] - 1].partition("#")[0].rstrip().endswith(","):
        lines.insert(statement.lineno - 1, f"from . import {package}")
        return
    later = [alias.lineno - 1 for alias in statement.names if _import_order(alias.name) > _import_order(package)]
    lines.insert(later[0] if later else numbers[-1], f"    {package},")


def _import_order(name: str) -> list[str]:
    """As ruff sorts imports: numbers by their value."""
    return [part.zfill(20) if part.isdigit() else part for part in re.findall(r"\d+|\D", name)]


def _with_smoke_test(text: str, slug: str) -> str:
    script = f"tests/special_e2e/run_flowgrpo_{slug}.sh"
    if script in text:
        return text
    summary = re.search(r"^gpu_smoke_summary\b", text, re.MULTILINE)
    if summary is None:
        raise _UnknownForm("it has no `gpu_smoke_summary` line")
    test_id = max(map(int, re.findall(r"^\s*run_test (\d+)", text, re.MULTILINE)), default=-1) + 1
    arguments = ' "${diffusion_trainer_args[@]}"' if "diffusion_trainer_args" in text else ""
    entry = (
        f'run_test {test_id} "FlowGRPO {slug} e2e" \\\n'
        '    env CUDA_VISIBLE_DEVICES="${CUDA_DEVICE_LIST}" NUM_GPUS="${NUM_GPUS}" \\\n'
        f"    bash {script}{arguments}\n\n"
    )
    return text[: summary.start()] + entry + text[summary.start() :]


def _with_example_page(text: str, slug: str) -> str:
    page = _example_page(slug)
    if page in text.split():
        return text
    contents = re.search(r"^:caption: Examples\n.*?(?=^```)", text, re.MULTILINE | re.DOTALL)
    if contents is None:
        raise _UnknownForm("it has no table of contents named Examples")
    return f"{text[: contents.end()]}{page}\n{text[contents.end() :]}"


def _example_page(slug: str) -> str:
    return f"examples/{slug}/flowgrpo_trainer_{slug}.md"
