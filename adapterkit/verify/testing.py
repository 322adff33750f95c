"""Contracts as pytest tests.

A test process may have used torch, chosen a vLLM platform or imported the package, and then cannot be forked. So the
first such test runs `adapterkit verify` in a new process, for all the tests that were collected with it.
"""

import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pytest

from adapterkit.terminal import printable
from adapterkit.verify.options import Options
from adapterkit.verify.plan import narrowed, plan
from adapterkit.verify.reports import text
from adapterkit.verify.results import PackageReport, Report


@dataclass(frozen=True)
class Check:
    """One contract on one package."""

    package: Path
    id: str
    options: Options
    folder: Path
    """The current folder when it was collected."""


_VERDICTS = pytest.StashKey[dict[Check, PackageReport | str]]()
_SHOWN = pytest.StashKey[set[Check]]()
"""The checks whose own tests have failed the session."""


def contract_tests(
    package: str | os.PathLike[str], *, select: Sequence[str] = (), ignore: Sequence[str] = (), **options: Any
) -> Callable[..., None]:
    """A test function with a case for each contract: `test_contract = contract_tests(PACKAGE)`.

    `package` is the package's folder. The keywords are the options of `adapterkit verify`, such as `seed=3` or
    `ignore=["unique-key"]`.
    """
    checks = collect([Path(package)], Options(select=tuple(select), ignore=tuple(ignore), **options))

    def test_contract(request: pytest.FixtureRequest, contract: str) -> None:
        run(request.node)

    several = len({check.package for check in checks}) > 1
    cases = [
        pytest.param(f"{check.package.name}-{check.id}" if several else check.id, marks=mark(check)) for check in checks
    ]
    return pytest.mark.parametrize("contract", cases)(test_contract)


def collect(paths: Sequence[Path], options: Options) -> list[Check]:
    shared = replace(options, select=(), ignore=())
    return [Check(job.package.path, id, shared, Path.cwd()) for job in plan(paths, options) for id in job.contracts]


def mark(check: Check) -> pytest.MarkDecorator:
    return pytest.mark.adapterkit.with_args(check)


def run(item: pytest.Item) -> None:
    """Pass, fail, skip or xfail the test as its contract did."""
    [check] = _checks_of(item)
    verdicts = item.session.stash.setdefault(_VERDICTS, {})
    if check not in verdicts:
        collected = (other for each in item.session.items for other in _checks_of(each))
        verdicts.update(
            _verify([each for each in collected if (each.options, each.folder) == (check.options, check.folder)])
        )
    package = verdicts[check]
    if isinstance(package, str):
        pytest.fail(package, pytrace=False)
    result = next(each for each in package.results if each.id == check.id)
    item.user_properties.append(("adapterkit", package.description))
    shown = item.session.stash.setdefault(_SHOWN, set())
    if result.status == "failed" and not item.get_closest_marker("xfail"):
        shown.add(check)
    for failure in (each for each in package.results if each.status == "failed"):
        its_check = replace(check, id=failure.id)
        # The test of the headline may be deselected, skipped or expected to fail, and `imports` may have no test.
        unseen_headline = failure.id == result.blocked_by and its_check not in shown
        if failure is result or unseen_headline or its_check not in verdicts:
            header = text.header(package, check.options.device, check.options.seed)
            pytest.fail(f"{text.failure(failure, package)}\n\n{header}", pytrace=False)
    if result.error:
        pytest.fail(f"could not run: {printable(result.message)}", pytrace=False)
    if result.status == "known":
        pytest.xfail(printable(str(result.reason)))
    if result.status == "skipped":
        pytest.skip(printable(result.message))


def _checks_of(item: pytest.Item) -> list[Check]:
    return [marker.args[0] for marker in item.iter_markers("adapterkit")]


def _verify(checks: Sequence[Check]) -> dict[Check, PackageReport | str]:
    """The report on each check's package, or why there is none."""
    folder = checks[0].folder
    options = narrowed(checks[0].options, list(dict.fromkeys(check.id for check in checks)))
    paths = dict.fromkeys(str(check.package) for check in checks)
    command = [sys.executable, "-m", "adapterkit", "verify", *paths, *options.arguments(), "--format", "json"]
    finished = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if not finished.stdout:
        return dict.fromkeys(checks, f"adapterkit verify exited with {finished.returncode}: {finished.stderr.strip()}")
    report = Report.from_json(finished.stdout)
    if report.no_verdict:
        return dict.fromkeys(checks, report.no_verdict)
    packages = {folder / package.path: package for package in report.packages}
    return {check: packages[check.package] for check in checks}
