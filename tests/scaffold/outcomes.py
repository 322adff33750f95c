"""What the tests of `new` expect of a finished command, and of the code that it wrote."""

import subprocess
import sys
from itertools import product

UPSTREAM_RUFF = [
    "--config=line-length=120",
    "--config=lint.select=['E', 'F', 'UP', 'B', 'I', 'G']",
    "--config=lint.isort.known-first-party=['verl_omni']",
]


def succeeded(done):
    assert done.code == 0, done
    return done


def refused(done, cause):
    assert done.code == 2 and cause in done.stderr and "Traceback" not in done.stderr, done
    return done


def git(folder, *arguments):
    return subprocess.check_output(["git", *arguments], cwd=folder, text=True)


def passes_ruff(project, *paths):
    for command, config in product((["check"], ["format", "--diff"]), ([], UPSTREAM_RUFF)):
        ruff = [sys.executable, "-m", "ruff", *command, "--isolated", "--no-cache", *config, *paths]
        done = subprocess.run(ruff, cwd=project, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def code_lines(package):
    lines = [line.strip() for file in package.glob("*.py") for line in file.read_text().splitlines()]
    return [line for line in lines if line and not line.startswith("#")]
