import json
import os
import re
import shutil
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


def saved_status(file):
    return json.loads(file.read_text())["exit_code"] if file.exists() else None


@pytest.mark.parametrize(
    ("path", "gone", "remove"),
    [
        (".", "deep/er/pkg", shutil.rmtree),
        ("deep/er/pkg", "deep/er/pkg", shutil.rmtree),
        ("deep/er/pkg", "deep", lambda folder: folder.rename(folder.with_name(".away"))),
    ],
)
def test_a_folder_that_goes_and_comes_back_is_watched_again(project, path, gone, remove):
    project.package("deep/er/pkg")
    project.contract("steps")
    report = project.root / "report.json"

    with Running(project, path, "--watch", "--format", "json", "--output", report) as run:
        until(lambda: saved_status(report) == 0)
        remove(project.root / gone)
        until(lambda: "error: " in run.printed())
        assert saved_status(report) == 2
        adapter = project.package("deep/er/pkg")
        until(lambda: saved_status(report) == 0)
        adapter.write_text("def step(:")
        until(lambda: saved_status(report) == 1)


def test_a_module_in_a_folder_that_came_back_empty_is_watched(project):
    project.package(source="from helpers.steps import step\n")
    project.contract("steps")
    (project.root / "helpers").mkdir()
    report = project.root / "report.json"

    with Running(project, "pkg", "--watch", "--format", "json", "--output", report):
        until(lambda: saved_status(report) == 1)
        project.write("helpers/steps.py", SOURCE.format("+1"))
        until(lambda: saved_status(report) == 0)


@pytest.mark.full
def test_the_current_folder_may_go_and_come_back(project, tmp_path_factory):
    project.package()
    project.contract("steps")
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    report, backup = elsewhere / "report.json", shutil.copytree(project.root, elsewhere / "backup")
    (backup / "checks.py").write_text((backup / "checks.py").read_text().replace(".step()", ".missing()"))

    with Running(project, "--watch", "--format", "json", "--output", report) as run:
        until(lambda: saved_status(report) == 0)
        shutil.rmtree(project.root)
        until(lambda: saved_status(report) == 2)
        backup.rename(project.root)
        until(lambda: saved_status(report) == 1)

    assert "has no attribute 'missing'" in run.printed()


@pytest.mark.full
def test_editing_a_module_that_stays_loaded_starts_afresh(project):
    project.package()
    project.contract("steps", "raise Violation('old rule')")
    checks = project.root / "checks.py"

    with Running(project, "--watch") as run:
        until(lambda: passes(run))
        source = checks.read_text()
        checks.write_text("def broken(:")
        until(lambda: "cannot import the contracts" in run.printed())
        checks.write_text(source.replace("old rule", "new rule"))
        until(lambda: len(passes(run)) == 2)

    assert "FAILED steps: new rule" in passes(run)[1]
