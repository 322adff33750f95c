"""Small projects whose own contracts need no model, for testing the runner."""

import json
import os
import sys
import tempfile
import textwrap
import time

from adapterkit.cli import main
from tests.forking import FORK, run_cli

PREAMBLE = """\
from importlib import import_module

from adapterkit.contracts import NotApplicable, Violation, contract
from adapterkit.errors import CannotRun


def adapter(subject):
    return import_module(subject.setup.package.module + ".diffusers_training_adapter")
"""


class Project:
    def __init__(self, root):
        self.root = root
        self.ids = []
        self.write("checks.py", PREAMBLE)
        self.settings("")

    def write(self, name, text):
        file = self.root / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(text).lstrip("\n"))
        return file

    def settings(self, toml):
        self.write("pyproject.toml", f'[tool.adapterkit]\ncontracts = ["checks"]\n{textwrap.dedent(toml)}')

    def package(self, name="pkg", source="def step():\n    pass\n"):
        self.write(f"{name}/__init__.py", "from . import diffusers_training_adapter\n")
        return self.write(f"{name}/diffusers_training_adapter.py", source)

    def contract(self, id, body="adapter(subject).step()", shares_trials=False, **options):
        self.ids.append(id)
        definition = (
            f'\n\ndef check(subject):\n    """The rule of {id}.\n\n    The harm.\n    """\n'
            f"{textwrap.indent(textwrap.dedent(body), '    ')}\n"
            f"check.shares_trials = {shares_trials}\n"
            f"contract({id!r}, remedy='The remedy.', **{options!r})(check)\n"
        )
        with open(self.root / "checks.py", "a") as file:
            file.write(definition)

    def arguments(self, *args):
        """Those of a `verify` that runs the project's own contracts alone, unless `args` choose."""
        return ["verify", *([] if "--select" in args else ["--select", ",".join(self.ids)]), *map(str, args)]

    def run(self, *args):
        return run_cli(*self.arguments(*args), cwd=self.root)

    def results(self, *args, code):
        """The JSON results, by id, or by `package/id` for any package but `pkg`."""
        finished = self.run(*args, "--format", "json")
        assert finished.code == code and finished.stdout, finished
        results = json.loads(finished.stdout)["results"]
        return {f"{each['package']}/{each['id']}".removeprefix("pkg/"): each for each in results}


def statuses(results):
    return {key: result["status"] for key, result in results.items()}


class Running:
    """A `verify` that runs while the test goes on."""

    def __init__(self, project, *args):
        self._log = tempfile.TemporaryFile("a")  # noqa: SIM115
        self.process = FORK.Process(target=self._main, args=(project, args))

    def _main(self, project, args):
        os.chdir(project.root)
        os.dup2(self._log.fileno(), 1)
        os.dup2(self._log.fileno(), 2)
        sys.stdout = sys.stderr = self._log
        sys.argv = ["adapterkit", *project.arguments(*args)]
        main()

    def __enter__(self):
        self.process.start()
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.join()

    def printed(self):
        return os.pread(self._log.fileno(), 1 << 20, 0).decode()


def until(condition, patience=120):
    deadline = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
