import os
import re
import signal

import pytest

from tests.verify.projects import Running, until

SOURCE = "def step():\n    assert {} > 0\n"


def passes(run):
    """What each finished pass printed."""
    return run.printed().split("Watching for changes.")[:-1]


def test_each_save_is_judged_with_last_failures_first(project, monkeypatch):
    monkeypatch.setattr("adapterkit.verify.pool.MAX_WORKERS", 1)
    adapter = project.package(source=SOURCE.format("+1"))
    for id in ("early", "late"):
        project.contract(
            id, f"print({id!r}, file=open('order.log', 'a'), flush=True)\n" + "adapter(subject).step()" * (id == "late")
        )

    with Running(project, "--watch", "--format", "json", "--output", "report.json") as run:
        for number, value in enumerate(["-1", "+(", "+1"], start=1):
            until(lambda: len(passes(run)) == number)  # noqa: B023
            before = adapter.stat()
            adapter.write_text(SOURCE.format(value))
            os.utime(adapter, ns=(before.st_atime_ns, before.st_mtime_ns))
        until(lambda: len(passes(run)) == 4)

    assert [re.findall(r"FAILED (\S+):", each) for each in passes(run)] == [[], ["late"], ["imports"], []]
    assert (project.root / "order.log").read_text().split() == ["early", "late", "early", "late", "late", "early"]
    assert '"exit_code": 0' in (project.root / "report.json").read_text()
    assert run.process.exitcode == 128 + signal.SIGTERM


def test_the_saved_package_is_checked_before_the_others(project):
    project.package("a")
    adapter = project.package("b")
    project.contract("steps", "print(subject.setup.package.name, file=open('order.log', 'a'), flush=True)")

    with Running(project, "--watch") as run:
        until(lambda: passes(run))
        (project.root / "order.log").unlink()
        adapter.write_text(SOURCE.format("+1"))
        until(lambda: len(passes(run)) == 2)

    assert (project.root / "order.log").read_text().split() == ["b", "a"]


def test_a_glance_at_the_first_cases_can_fail_a_contract_but_not_pass_it(project):
    adapter = project.package()
    log = "print({!r}, len(subject.cases), file=open('order.log', 'a'), flush=True)\n"
    project.contract("rare", log.format("rare") + "assert len(subject.cases) == 2", shares_trials=True)
    project.contract("usual", log.format("usual") + "adapter(subject).step()", shares_trials=True)
    project.settings('known-failures = { rare = "only later cases show it" }')

    with Running(project, "--watch") as run:
        until(lambda: passes(run))
        (project.root / "order.log").unlink()
        adapter.write_text(SOURCE.format("-1"))
        until(lambda: len(passes(run)) == 2)

    assert (project.root / "order.log").read_text().splitlines() == ["rare 2", "usual 2", "rare 7"]
    assert "1 failed, 1 known" in passes(run)[1]


def test_a_save_ends_the_pass_and_bad_settings_are_survived(project):
    project.package(source="import pathlib, time\n\ndef step():\n    pathlib.Path('in').touch()\n    time.sleep(600)\n")
    project.contract("steps")

    with Running(project, "--watch", "--timeout", 600) as run:
        until((project.root / "in").exists)
        project.settings("typo = 1")
        until(lambda: "typo: no such setting" in run.printed())
        project.package()
        project.package("second")
        project.settings("")
        until(lambda: "2 passed" in run.printed())

    assert "FAILED" not in run.printed()


@pytest.mark.full
def test_editing_a_module_that_stays_loaded_starts_afresh(project):
    project.package()
    project.contract("steps", "raise Violation('old rule')")
    checks = project.root / "checks.py"

    with Running(project, "--watch") as run:
        until(lambda: passes(run))
        checks.write_text(checks.read_text().replace("old rule", "new rule"))
        until(lambda: len(passes(run)) == 2)

    assert "FAILED steps: new rule" in passes(run)[1]
