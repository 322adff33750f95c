"""Packages that hang, crash or fork, and runs that are cut short."""

import json
import os
import signal
import tempfile
from pathlib import Path

import pytest

from tests.verify.projects import Running, statuses, until

INCIDENTS = {
    "exits": ("os._exit(0)", "the process exited with status 0"),
    "segfaults": ("ctypes.string_at(0)", "the process crashed: Segmentation fault"),
    "aborts": ("os.abort()", "the process crashed: Abort"),
    "terminates": ("signal.raise_signal(signal.SIGTERM)", "the process crashed: Terminated"),
    "forks": ("os.fork()", "the package forked the process"),
    "слёг": ("os.fork() and os._exit(3); time.sleep(600)", "the process exited with status 3"),
}
WAITS = """
import os, pathlib, subprocess, time

def step():
    child = subprocess.Popen(["sleep", "600"])
    pathlib.Path("draft").write_text(f"{os.getpid()} {child.pid}")
    os.rename("draft", "pids")
    time.sleep(600)
"""


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def test_a_crash_is_a_failure_at_the_users_line_and_later_contracts_run(project):
    for name, (statement, _) in INCIDENTS.items():
        project.package(name, f"import ctypes, os, signal, time\n\ndef step():\n    {statement}\n")
    project.contract("steps")
    project.contract("steps-again")
    project.contract("later", "pass")

    results = project.results(code=1)

    for name, (_, message) in INCIDENTS.items():
        failure = results[f"{name}/steps"]
        assert failure["message"].startswith(message)
        assert (failure["file"], failure["line"]) == (f"{name}/diffusers_training_adapter.py", 4)
        assert results[f"{name}/steps-again"]["blocked_by"] == "steps"
        assert results[f"{name}/later"]["status"] == "passed"


def test_a_process_pool_is_no_fault(project):
    project.package(
        source="""
        import multiprocessing

        def step():
            with multiprocessing.get_context("fork").Pool(1) as pool:
                assert pool.map(abs, [-1]) == [1]
        """
    )
    project.contract("steps")

    assert statuses(project.results(code=0)) == {"steps": "passed"}


def test_a_hang_is_waited_out_once(project):
    project.package(source="import time\n\ndef step():\n    time.sleep(600)\n")
    for id in ("hangs", "again", "thrice", "fourth", "fifth"):
        project.contract(id)
    project.contract("follows", "open('ran', 'w')", after=("hangs",))
    project.contract("later", "pass")

    results = project.results("--timeout", 4, code=1)

    hang = results.pop("hangs")
    assert (hang["message"], hang["line"]) == ("hung: no result within 4 s (--timeout)", 4)
    assert results.pop("later")["status"] == "passed"
    assert {each["blocked_by"] for each in results.values()} == {"hangs"}
    assert not (project.root / "ran").exists()


def test_a_known_crash_keeps_no_contract_from_running(project, monkeypatch):
    monkeypatch.setattr("adapterkit.verify.pool.MAX_WORKERS", 1)
    project.package(source="import os\n\ndef step():\n    os._exit(3)\n")
    project.contract("crashes")
    project.contract("follows", "raise Violation('a second fault')", after=("crashes",))
    project.settings('known-failures.crashes = "for now"')

    assert statuses(project.results(code=1)) == {"crashes": "known", "follows": "failed"}


def test_work_that_moves_on_is_logged_and_is_hung_only_once_it_stops(project, monkeypatch):
    monkeypatch.setattr("adapterkit.verify.destination.LOG_SECONDS", 0.5)
    project.package()
    rows = "import time\nfor row in range(50):\n    subject.report_progress(f'row {row}')\n    time.sleep(0.1)\n"
    project.contract("slow", rows)
    project.contract("stalls", "import time\nsubject.report_progress('row 0')\ntime.sleep(600)")

    finished = project.run("--timeout", 3, "--format", "json")

    slow, stalls = json.loads(finished.stdout)["results"]
    assert (slow["status"], stalls["message"]) == ("passed", "hung: no result within 3 s (--timeout)")
    assert "--timeout" in stalls["remedy"]
    assert "slow: row " in finished.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_no_process_or_file(project, number, tmp_path_factory, monkeypatch):
    scratch = tmp_path_factory.mktemp("scratch")
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    project.package(source=WAITS)
    project.contract("waits")
    report = project.write("report.json", '{"exit_code": 0}')

    with Running(project, "--format", "json", "--output", report) as run:
        until((project.root / "pids").exists)
        os.kill(run.process.pid, number)
        run.process.join()

    until(lambda: not any(map(is_running, (project.root / "pids").read_text().split())))
    assert json.loads(report.read_text())["exit_code"] == 2
    assert "Traceback" not in run.printed()
    if number != signal.SIGKILL:
        assert run.process.exitcode == 128 + number
        assert not list(scratch.glob("adapterkit-*"))


def test_two_runs_at_once_keep_apart(project):
    project.package()
    project.contract(
        "meets",
        """
        import pathlib, time
        (subject.setup.workdir / "seed").write_text(str(subject.seed))
        pathlib.Path(f"{subject.seed}.here").touch()
        while len(list(pathlib.Path().glob("*.here"))) < 2:
            time.sleep(0.01)
        assert (subject.setup.workdir / "seed").read_text() == str(subject.seed)
        """,
    )
    with Running(project, "--seed", 1) as one, Running(project, "--seed", 2) as two:
        one.process.join()
        two.process.join()

    assert (one.process.exitcode, two.process.exitcode) == (0, 0), one.printed() + two.printed()
