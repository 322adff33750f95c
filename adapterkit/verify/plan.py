"""Decide which contracts run on which package."""

import os
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cache
from importlib import import_module
from pathlib import Path

from adapterkit.contracts import CONTRACTS, Contract
from adapterkit.contracts.cases import Case
from adapterkit.contracts.properties import Property
from adapterkit.errors import CannotRun
from adapterkit.project.dataset import Table
from adapterkit.project.discovery import find_packages
from adapterkit.project.importing import add_to_path
from adapterkit.project.package import Package
from adapterkit.reference_models.twins.checkpoint import INDEX, open_checkpoint
from adapterkit.verify import unique_key  # noqa: F401 (registers its contract)
from adapterkit.verify.options import Options

IMPORTS = "imports"
"""Runs first in every worker, selected or not."""


@dataclass(frozen=True)
class Job:
    name: str
    """The package's folder name, or its path when two folders share a name."""
    package: Package
    contracts: tuple[str, ...]


def plan(paths: Sequence[Path], options: Options) -> list[Job]:
    packages = find_packages(paths, options.model)
    _refuse_bad_input(packages, options)
    catalogues = [catalogue(package.contract_modules, package.search_path) for package in packages]
    require_ids(options.select, "--select")
    require_ids(options.ignore, "--ignore")
    names = Counter(package.name for package in packages)
    jobs = []
    for package, contracts in zip(packages, catalogues, strict=True):
        require_ids(package.known_failures, f"{package.pyproject}: known-failures")
        selected = tuple(each.id for each in contracts if package.host in each.hosts and _is_selected(each, options))
        if selected:
            jobs.append(Job(package.name if names[package.name] == 1 else shorten(package.path), package, selected))
    if not jobs:
        raise CannotRun("nothing to check: --select and --ignore leave no contract for these packages")
    _refuse_unused(jobs, options)
    return jobs


def narrowed(options: Options, ids: Sequence[str]) -> Options:
    """The options that run only these contracts, without those that none of them reads."""
    own = not _defined_in("adapterkit").issuperset(ids)  # A project's own contracts may read either.
    reads_data = own or not _defined_in("adapterkit.contracts.data").isdisjoint(ids)
    reads_case = own or any(isinstance(CONTRACTS[id].check, Property) for id in ids)
    data, case = options.data if reads_data else None, options.case if reads_case else None
    return replace(options, select=tuple(ids), ignore=(), data=data, case=case)


def _refuse_unused(jobs: Sequence[Job], options: Options) -> None:
    """A run that passes must not seem to vouch for something that it never looked at."""
    selected = [id for job in jobs for id in job.contracts]
    for id in options.select:
        if id not in selected and id not in options.ignore:
            raise CannotRun(f"--select: {id} applies to none of these packages")
    if narrowed(options, selected).case != options.case:
        raise CannotRun("--case would go unused: none of the selected contracts runs on cases")
    for job in jobs:
        if narrowed(options, job.contracts).data != options.data:
            why = "no data-* contract is selected" if job.package.host == "verl-omni" else "it is a UniRL package"
            raise CannotRun(f"--data checks VeRL-Omni's parquet files, and would go unused for {job.name}: {why}")


def _refuse_bad_input(packages: Sequence[Package], options: Options) -> None:
    """The workers would find the same, but only once the engines have loaded."""
    if options.case is not None:
        Case.parse(options.case)
    if options.data and not os.path.exists(options.data):
        raise CannotRun(f"--data: {options.data} does not exist")
    if options.data and any(package.host == "verl-omni" for package in packages):
        Table(options.data)
    if options.model and os.path.isabs(model := str(packages[0].model)):
        if not os.path.exists(model):
            raise CannotRun(f"--model: the checkpoint {model} does not exist")
        if os.path.exists(Path(model, INDEX)):
            open_checkpoint(model, weights=False)


def catalogue(modules: Sequence[str] = (), search_path: Sequence[Path] = ()) -> list[Contract]:
    """The built-in contracts, and those that a project defines in `modules`."""
    ids = _defined_in("adapterkit").union(*(_import_contracts(module, tuple(search_path)) for module in modules))
    return [contract for contract in CONTRACTS.values() if contract.id in ids]


def require_ids(ids: Iterable[str], source: str) -> None:
    for id in ids:
        if id not in CONTRACTS:
            close = get_close_matches(id, CONTRACTS, n=1)
            hint = f"did you mean {close[0]}?" if close else "`adapterkit explain` lists them"
            raise CannotRun(f"{source}: no contract is named {id!r}; {hint}")


def causes(id: str) -> set[str]:
    """Every contract whose failure explains a failure of this one."""
    found, queue = {IMPORTS}, [id]
    while queue:
        new = {cause for cause in CONTRACTS[queue.pop()].after if cause in CONTRACTS} - found
        found |= new
        queue += new
    return found - {id}


def shorten(path: Path) -> str:
    """The path from the current folder, if it lies under it."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _is_selected(contract: Contract, options: Options) -> bool:
    wanted = contract.id in options.select if options.select else contract.default
    return wanted and contract.id not in options.ignore


@cache
def _import_contracts(module: str, search_path: tuple[Path, ...]) -> frozenset[str]:
    before, path = set(CONTRACTS), list(sys.path)
    add_to_path(search_path)
    try:
        import_module(module)
    except (Exception, SystemExit) as error:
        raise CannotRun(f"cannot import the contracts in {module}: {type(error).__name__}: {error}") from error
    finally:
        sys.path[:] = path
    ids = _defined_in(module) | (CONTRACTS.keys() - before)
    if not ids:
        raise CannotRun(f"{module} is listed under `contracts` in pyproject.toml, but defines no contract")
    for id in ids:
        require_ids(CONTRACTS[id].after, f"`after` of {id}")
    return frozenset(ids)


def _defined_in(module: str) -> set[str]:
    return {id for id, contract in CONTRACTS.items() if f"{contract.check.__module__}.".startswith(f"{module}.")}
