"""Find adapter packages without importing them, so that a broken one is found too."""

import ast
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from adapterkit.errors import CannotRun
from adapterkit.project.package import Package
from adapterkit.project.settings import find_settings, locate_model
from adapterkit.records import Host

_ADAPTER_FILES = {"diffusers_training_adapter.py", "vllm_omni_rollout_adapter.py"}
_REGISTRATION = r"\b(DiffusionModelBase|DiffusionI2IModelBase|VllmOmniPipelineBase)\.register\b"
_UNIRL_CORE_FILES = {"bundle.py", "pipeline.py"}
_UNIRL_FILES = _UNIRL_CORE_FILES | {"config.py", "conditions.py", "diffusion.py", "ar.py"}
_UNIRL_CLASS = r"\bunirl\.models\.types\.(bundle|pipeline)\b"
_CHECKOUT_MARKS = {"verl-omni": "verl_omni/pipelines/__init__.py", "unirl": "unirl/models/__init__.py"}
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}
_SEARCHED_CHARACTERS = 1 << 22
_SKIPPED_FOLDERS = _INSTALL_FOLDERS | {"__pycache__", "node_modules", "build", "dist"}


def find_packages(paths: Sequence[Path], model: str | None = None) -> list[Package]:
    """Every package at or under `paths`, with its settings. `model` replaces the checkpoint that they name."""
    if model == "":
        raise CannotRun("--model names no checkpoint")
    try:
        found = {folder: host for path in paths for folder, host in _search(path)}
    except OSError as error:
        raise CannotRun(f"cannot read {error.filename}: {error.strerror}") from error
    packages = []
    for folder, host in found.items():
        package = _at(folder, host)
        if project := find_settings(folder):
            settings, file = project
            package = settings.apply(package, file)
        packages.append(replace(package, model=locate_model(model, Path.cwd())) if model else package)
    return packages


def holds_package(path: Path) -> bool:
    return any(_walk(path.resolve()))


def find_checkout(path: Path, host: Host = "verl-omni") -> Path | None:
    """The root of the host's own repository, if the absolute `path` lies in one."""
    roots = (folder for folder in (path, *path.parents) if folder.name not in _INSTALL_FOLDERS)
    return next((root for root in roots if (root / _CHECKOUT_MARKS[host]).is_file()), None)


def is_searched(folder: Path) -> bool:
    """Whether a search enters the folder: not if it is hidden, built or an environment."""
    if folder.name.startswith(".") or folder.name in _SKIPPED_FOLDERS:
        return False
    return not any(os.path.exists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta"))


def _search(path: Path) -> list[tuple[Path, Host]]:
    if not path.exists():
        raise CannotRun(f"{path} does not exist")
    root = path.resolve()
    found = list(_walk(root if root.is_dir() else root.parent))
    if not found:
        raise CannotRun(f"no adapter package at or under {root}; `adapterkit new NAME` writes one")
    return found


def _walk(root: Path) -> Iterator[tuple[Path, Host]]:
    packages: set[Path] = set()
    for parent, folders, files in os.walk(root):
        folder = Path(parent)
        folders[:] = sorted(name for name in folders if is_searched(folder / name))
        if host := _host_of(folder, set(files), nested=not packages.isdisjoint(folder.parents)):
            packages.add(folder)
            yield folder, host
        # A link may be a package. It is not searched further, since it may lead anywhere, or in a circle.
        for link in (folder / name for name in folders if (folder / name).is_symlink()):
            if os.access(link, os.R_OK) and (host := _host_of(link, set(os.listdir(link)), nested=False)):
                yield link.resolve(), host


def _host_of(folder: Path, files: set[str], nested: bool) -> Host | None:
    if files & _ADAPTER_FILES:
        return "verl-omni"
    if nested:
        return None
    if _is_unirl_package(folder, files):
        return "unirl"
    modules = (name for name in files if name.endswith(".py") and not name.startswith(("test_", "conftest.")))
    if "__init__.py" in files and any(_registers_adapter(_source(folder / name)) for name in modules):
        return "verl-omni"
    return None


def _is_unirl_package(folder: Path, files: set[str]) -> bool:
    layout = files & _UNIRL_FILES
    if not layout & _UNIRL_CORE_FILES:
        return False
    module = _at(folder, "unirl").module
    if module.startswith("unirl."):
        # UniRL's protocols and engines use the same file names.
        return module == f"unirl.models.{folder.name}" and folder.name != "types"
    if len(layout) == 1:
        # Such as a bundle for another package's pipeline. A script that only uses a model is no package.
        return "__init__.py" in files and any(re.search(_UNIRL_CLASS, _source(folder / name)) for name in layout)
    return layout >= _UNIRL_CORE_FILES | {"conditions.py"} or any("unirl" in _source(folder / name) for name in layout)


def _source(file: Path) -> str:
    if not file.is_file():
        return ""
    with file.open(encoding="utf-8-sig", errors="replace") as source:
        return source.read(_SEARCHED_CHARACTERS)


def _registers_adapter(source: str) -> bool:
    if not re.search(_REGISTRATION, source):
        return False
    try:
        return _registers_on_import(ast.parse(source))
    except (SyntaxError, ValueError, RecursionError):
        return True


def _registers_on_import(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute) and re.search(f"{_REGISTRATION}$", ast.unparse(node)):
        return True
    return not isinstance(node, ast.FunctionDef) and any(map(_registers_on_import, ast.iter_child_nodes(node)))


def _at(folder: Path, host: Host) -> Package:
    root = next((parent for parent in folder.parents if not (parent / "__init__.py").exists()), folder.parent)
    module = ".".join(folder.relative_to(root).parts)
    return Package(folder, module, root, host, find_checkout(folder, host))
