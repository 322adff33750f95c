"""However the user's code ends or stalls a run, that is reported, and no process or stray file is left."""

import fcntl
import os
import shutil
import signal
import tempfile

import pytest

from tests.reference_models.flowgrpo.runs import changed, metrics, train

# A process that holds a lock for as long as it lives.
START_A_PROCESS = """
import ctypes, fcntl, os, signal, subprocess, time
held = open("held", "w")
fcntl.flock(held, fcntl.LOCK_EX)
subprocess.Popen(["sleep", "600"], stdin=held)
"""
STUBBORN = """
while True:
    try:
        time.sleep(600)
    except BaseException:
        pass
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current folder of a run, which is checked for leftovers."""
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    yield tmp_path
    assert not list(tmp_path.glob("temporary/adapterkit-*")) and not (tmp_path / "run/.partial").exists()
    with (tmp_path / "held").open("a") as held:
        fcntl.flock(held, fcntl.LOCK_EX)


def ending_with(project, folder, source):
    (package,) = shutil.copytree(project, folder / "project").glob("*_flow_grpo")
    with (package / "__init__.py").open("a") as file:
        file.write(START_A_PROCESS + source)
    return package


@pytest.mark.parametrize(
    ("source", "phrases"),
    [
        ("os._exit(0)", ["exited with status 0", "os._exit(0)"]),
        ("ctypes.CDLL(None)._exit(0)", ["exited with status 0"]),
        ("ctypes.string_at(0)", ["crashed: Segmentation fault", "ctypes.string_at(0)"]),
        ("sum(range(10**15))", ["--timeout", "sum(range(10**15))"]),
        (STUBBORN, ["--timeout", "time.sleep(600)"]),
    ],
    ids=["exit", "native exit", "crash", "native hang", "hang that catches everything"],
)
def test_a_package_that_ends_or_stalls_the_process_fails(source, phrases, projects, folder):
    timeout = 1 if "--timeout" in phrases else 0
    finished = train(ending_with(projects["sd3"], folder, source), "run", "--timeout", timeout, cwd=folder)
    assert finished.code == 1 and all(phrase in finished.stderr for phrase in phrases), finished
    assert "held" not in finished.stdout and not (folder / "run").exists()


def test_a_copy_that_the_package_forks_neither_writes_nor_answers(projects, folder):
    body = """
    def __init__(self, **arguments):
        super().__init__(**arguments)
        import os
        if os.fork():
            os.wait()
            os._exit(0)
    """
    finished = train(changed(projects["sd3"], folder / "project", rollout=body), "run", cwd=folder)
    assert finished.code == 1 and "exited with status 0" in finished.stderr, finished
    assert not (folder / "run").exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_to_the_command_ends_every_process_and_the_run_resumes(number, projects, folder):
    (folder / "mine.py").write_text(
        f"{START_A_PROCESS}\n"
        "def reward(media, rows):\n"
        "    if os.path.exists('run/checkpoint.safetensors') and os.path.exists('stop'):\n"
        f"        os.kill(os.getppid(), {int(number)})\n"
        "        time.sleep(600)\n"
        "    return media.flatten(1).float().mean(1)\n"
    )
    options = "--steps", 2, "--prompts", 1, "--reward", "mine:reward"
    (folder / "stop").touch()
    stopped = train(projects["sd3"], "run", *options, cwd=folder)
    if number == signal.SIGTERM:
        assert stopped.code == 130 and "--resume" in stopped.stderr, stopped
    else:  # Nobody is left to clear it away.
        shutil.rmtree(*folder.glob("temporary/adapterkit-*"))
    (folder / "stop").unlink()
    with (folder / "held").open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
    resumed = train(projects["sd3"], "run", *options, "--resume", cwd=folder)
    assert resumed.code == 0 and [line["step"] for line in metrics(folder / "run")] == [1, 2], resumed


def test_a_folder_in_use_is_refused_before_the_package_is_imported(projects, folder):
    (folder / "run").mkdir()
    descriptor = os.open(folder / "run", os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    finished = train(ending_with(projects["sd3"], folder, "os._exit(0)"), "run", cwd=folder)
    os.close(descriptor)
    assert finished.code == 2 and "another run is writing" in finished.stderr, finished


def test_running_out_of_memory_on_a_cpu_is_not_the_packages_fault(projects, folder):
    finished = train(ending_with(projects["sd3"], folder, "import torch\ntorch.empty(2**60)"), "run", cwd=folder)
    assert finished.code == 2 and "out of memory" in finished.stderr, finished


def test_a_library_that_is_not_installed_gets_one_line_and_is_no_failure(projects, folder):
    package = ending_with(projects["sd3"], folder, "import a_library_of_theirs")
    (package.parent / "pyproject.toml").write_text('[project]\ndependencies = ["a-library-of-theirs"]')
    finished = train(package, "run", cwd=folder)
    assert finished.code == 2, finished
    assert "a_library_of_theirs is not installed" in finished.stderr and "Traceback" not in finished.stderr
