import subprocess
import sys

import pytest

from tests.forking import in_fork
from tests.verify.projects import Project

TEST_FILE = """
from pathlib import Path

import torch

import pkg
from adapterkit.verify.testing import contract_tests

torch.ones(64, 64, requires_grad=True).exp().sum().backward()
pkg.TOUCHED = True
test_contract = contract_tests(Path(__file__).parent / "pkg", select=["holds", "breaks"])
"""


def outcomes(pytester, *args):
    """Each test's outcome and text, from a session in a fork, since it registers the project's contracts."""

    def session():
        recorder = pytester.inline_run("-p", "no:cacheprovider", *args)
        reports = [each for each in recorder.getreports("pytest_runtest_logreport") if each.when == "call"]
        return {
            each.nodeid: ("xfailed" if hasattr(each, "wasxfail") else each.outcome, each.longreprtext)
            for each in reports
        }

    return in_fork(session)


def test_one_test_for_each_package_and_contract_from_one_run(pytester):
    project = Project(pytester.path)
    project.package(source="def step():\n    raise ValueError('no')\n")
    project.package("unimportable", "import no_such_library\n")
    project.package("unrunnable", "from adapterkit.errors import CannotRun\nraise CannotRun('no twin')\n")
    project.contract(
        "holds", "import os, pkg\nassert not hasattr(pkg, 'TOUCHED')\nprint(os.getppid(), file=open('runs', 'a'))"
    )
    project.contract("breaks")
    project.contract("accepted", "raise Violation('it differs')")
    project.contract("foreign", "raise NotApplicable('no images')")
    project.settings('packages.pkg.known-failures.accepted = "for now"')
    project.write("test_pkg_on_cpu.py", TEST_FILE)

    found = outcomes(pytester, "--adapterkit", "-k", "holds or breaks or accepted or foreign")

    assert {id: outcome for id, (outcome, _) in found.items() if not id.startswith("un")} == {
        "test_pkg_on_cpu.py::test_contract[holds]": "passed",
        "test_pkg_on_cpu.py::test_contract[breaks]": "failed",
        "pkg::holds": "passed",
        "pkg::breaks": "failed",
        "pkg::accepted": "xfailed",
        "pkg::foreign": "skipped",
    }
    assert "pkg/diffusers_training_adapter.py:2, in step" in found["pkg::breaks"][1]
    assert found["unrunnable::holds"] == ("failed", "could not run: no twin")
    assert found["unimportable::holds"][0] == "failed"
    assert "no_such_library" in found["unimportable::holds"][1]
    assert len((project.root / "runs").read_text().split()) == 1


@pytest.mark.full
def test_no_test_passes_over_a_failure_whose_own_test_does_not_show_it(pytester):
    project = Project(pytester.path)
    for name in ("folded", "known", "marked", "stale"):
        project.package(name)
    project.contract("cause", "raise Violation('the cause')")
    project.contract("effect", "raise Violation('the effect')", after=("cause",))
    project.contract("holds", "pass")
    project.settings('packages.known.known-failures.cause = "old"\npackages.stale.known-failures.imports = "old"')
    pytester.makeconftest(
        """
        def pytest_collection_modifyitems(items):
            next(item for item in items if item.nodeid == "marked::cause").add_marker("xfail")
        """
    )

    found = outcomes(pytester, "--adapterkit", "-k", "cause or effect or holds")

    effects = {name: found[f"{name}::effect"][0] for name in ("folded", "known", "marked")}
    assert effects == {"folded": "skipped", "known": "failed", "marked": "failed"}
    assert "still listed as a known failure" in found["stale::holds"][1]


@pytest.mark.full
def test_a_session_in_which_nothing_was_checked_fails(pytester):
    project = Project(pytester.path)
    project.package()
    project.contract("foreign", "raise NotApplicable('no images')")

    [(outcome, text)] = outcomes(pytester, "--adapterkit", "-k", "foreign").values()

    assert outcome == "failed" and "nothing was checked" in text


def test_an_option_without_the_flag_is_an_error(pytester):
    assert pytester.runpytest_inprocess("--adapterkit-seed", "3").ret == pytest.ExitCode.USAGE_ERROR


def test_asking_for_contracts_where_there_is_no_package_is_an_error(pytester):
    result = pytester.runpytest_inprocess("--adapterkit")

    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*no adapter package*"])


def test_an_unrelated_run_imports_nothing_more(pytester):
    Project(pytester.path).package()
    pytester.makepyfile(
        """
        import sys

        def test_modules():
            ours = {name for name in sys.modules if name.startswith("adapterkit")}
            assert ours == {"adapterkit", "adapterkit.verify", "adapterkit.verify.pytest_plugin"}
            assert not {"torch", "typer", "tomlkit"} & set(sys.modules)
        """
    )
    finished = subprocess.run([sys.executable, "-m", "pytest"], capture_output=True, text=True)

    assert finished.returncode == 0, finished.stdout
    assert "1 passed" in finished.stdout
