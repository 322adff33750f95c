"""Refuse a package that would take the place of another. Sources are read, never imported."""

import ast
import os
import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from adapterkit.errors import CannotRun
from adapterkit.project.discovery import find_checkout, is_searched
from adapterkit.project.package import is_generated
from adapterkit.scaffold.target import Target

ALGORITHM = "flow_grpo"


def require_free_key(target: Target, package: Path) -> None:
    """VeRL-Omni keeps whichever adapter was registered last for an architecture and algorithm."""
    out = target.out.resolve()
    checkout = find_checkout(out)
    roots = [out, checkout / "verl_omni"] if checkout and checkout != out else [out]
    rivals = [file for root in roots for file in _registering(root, target.architecture)]
    own = (out / package).resolve()
    if not _is_shipped(own):
        rivals = [file for file in rivals if not file.resolve().is_relative_to(own)]
    if rivals:
        raise CannotRun(
            f"{rivals[0]} already registers {target.architecture} for {ALGORITHM}, and only one adapter can. "
            "Nothing was written. Use that package, or remove it first, or write yours to a separate project with "
            "--out. For another model, give the _class_name of its own checkpoint as NAME."
        )


def require_free_name(target: Target, package: Path) -> None:
    folder = target.out / package
    module = folder.with_suffix(".py")
    if os.path.exists(module):
        raise CannotRun(f"the package {folder} would hide {module}. Nothing was written. Rename that module first.")
    if _is_shipped(folder.resolve()):
        raise CannotRun(
            f"{target.architecture} would go to {folder}, which is a package of the checkout's own. "
            "Nothing was written. Write yours to a separate project with --out, or remove that package first."
        )


def installed_rival(target: Target) -> Path | None:
    """The file in which the installed VeRL-Omni registers the same key."""
    spec = find_spec("verl_omni")
    folders = spec.submodule_search_locations if spec else None
    files = (file for folder in folders or () for file in _registering(Path(folder), target.architecture))
    return next(files, None)


def _is_shipped(package: Path) -> bool:
    """Whether the folder holds a host's own code, which even `--force` leaves alone."""
    if not (find_checkout(package, "verl-omni") or find_checkout(package, "unirl")):
        return False
    return (package / "__init__.py").is_file() and not is_generated(package)


def _registering(root: Path, architecture: str) -> Iterator[Path]:
    for files in _modules_by_folder(root):
        sources = {file: file.read_bytes() for file in files}
        if not any(architecture.encode() in source for source in sources.values()):
            continue
        modules = {file: _parsed(source) for file, source in sources.items()}
        constants = dict(pair for module in modules.values() for pair in _constants(module))
        for file, module in modules.items():
            if (architecture, ALGORITHM) in _keys(module, constants | dict(_constants(module))):
                yield file


def _modules_by_folder(root: Path) -> Iterator[list[Path]]:
    """Without tests, and without the other projects under `root`."""
    for parent, names, _ in os.walk(root):
        folder = Path(parent)
        names[:] = sorted(name for name in names if is_searched(folder / name) and not _is_project(folder / name))
        links = [folder / name for name in names if os.path.islink(folder / name)]
        for each in (folder, *links):
            files = (file for file in each.glob("*.py") if not file.name.startswith(("test_", "conftest.")))
            yield sorted(file for file in files if os.path.isfile(file) and os.access(file, os.R_OK))


def _is_project(folder: Path) -> bool:
    """`examples/flowgrpo_trainer` marks a project that `new` began."""
    return any(os.path.exists(folder / mark) for mark in (".git", "pyproject.toml", "examples/flowgrpo_trainer"))


def _parsed(source: bytes) -> ast.Module:
    """Of a file that is being edited and does not parse, the decorators still tell."""
    for text in (source, b"\n".join(re.findall(rb"\w+\.register\([^()]*\)", source))):
        try:
            return ast.parse(text)
        except (SyntaxError, ValueError):
            continue
    return ast.Module([], [])


def _constants(module: ast.Module) -> Iterator[tuple[str, object]]:
    for node in module.body:
        match node:
            case ast.Assign(targets=[ast.Name(name)], value=ast.Constant(value)):
                yield name, value
            case ast.AnnAssign(target=ast.Name(name), value=ast.Constant(value)):
                yield name, value


def _keys(module: ast.Module, constants: dict[str, object]) -> Iterator[tuple[object, object]]:
    def value(node: ast.expr | None) -> object:
        match node:
            case ast.Constant(constant):
                return constant
            case ast.Name(name) | ast.Attribute(attr=name):
                return constants.get(name)
        return None

    for node in ast.walk(module):
        match node:
            case ast.Call(ast.Attribute(attr="register"), positional, keywords):
                arguments = dict(zip(("architecture", "algorithm"), positional, strict=False))
                arguments |= {keyword.arg: keyword.value for keyword in keywords if keyword.arg}
                yield value(arguments.get("architecture")), value(arguments.get("algorithm"))
