"""Packages that lie in a host's own repository: which code runs, and who is blamed when it does not import."""

import json
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.corpus.unirl_packages import import_unirl
from tests.forking import run_cli

TITLES = {"verl_omni": "VeRL-Omni", "unirl": "UniRL"}
FOLDERS = {"verl_omni": "verl_omni/pipelines", "unirl": "unirl/models"}
MODULES = {"verl_omni": "diffusers_training_adapter.py", "unirl": "bundle.py"}
WHERE = """
from importlib import import_module

from adapterkit.contracts import NotApplicable, contract


@contract("where", remedy="")
def where(subject):
    raise NotApplicable(import_module(subject.setup.package.host.replace("-", "_")).__file__)
"""


class Checkout:
    """A copy of the installed host."""

    def __init__(self, root, host):
        self.root, self.host, self.packages = root, host, root / FOLDERS[host]
        source = Path(find_spec(host).origin).parent
        shutil.copytree(source, root / host, ignore=shutil.ignore_patterns("__pycache__", "vendor"))

    def add(self, name, source=""):
        folder = self.packages / name
        folder.mkdir(parents=True)
        (folder / "__init__.py").write_text(f"from .{Path(MODULES[self.host]).stem} import *\n")
        (folder / MODULES[self.host]).write_text(source)
        (folder / "pipeline.py").write_text("from unirl.models import types" * (self.host == "unirl"))
        self.wire(f"from . import {name}")
        return folder

    def wire(self, line):
        with open(self.packages / "__init__.py", "a") as file:
            file.write(f"{line}\n")


@pytest.fixture(params=TITLES)
def host(request, monkeypatch):
    """The name of an installed host, which this process has not imported, as a new one would not have."""
    name = request.param
    if not find_spec(name):
        pytest.skip(f"needs real {TITLES[name]}")
    import_unirl() if name == "unirl" else request.getfixturevalue("engine")
    for module in list(sys.modules):
        if f"{module}.".startswith((f"{name}.", "adapterkit.hosts.unirl.")):
            monkeypatch.delitem(sys.modules, module)
    return name


def verify(*arguments, cwd, code):
    finished = run_cli("verify", *arguments, "--format", "json", cwd=cwd)
    assert finished.code == code and "Traceback" not in finished.stderr, finished
    return {f"{each['package']}/{each['id']}": each for each in json.loads(finished.stdout)["results"]}


def test_each_package_runs_on_the_checkout_that_it_lies_in(host, tmp_path):
    first, second = (Checkout(tmp_path / name, host) for name in ("first", "second"))
    shipped = {"verl_omni": "sd3_flow_grpo", "unirl": "sd3"}[host]
    beside = shutil.copytree(second.packages / shipped, second.root / "examples/beside")
    (tmp_path / "pyproject.toml").write_text('[tool.adapterkit]\ncontracts = ["where"]')
    (tmp_path / "where.py").write_text(WHERE)

    results = verify(first.packages / shipped, beside, "--select", "imports,where", cwd=tmp_path, code=0)

    assert results[f"{shipped}/where"]["message"] == str(first.root / host / "__init__.py")
    assert results["beside/where"]["message"] == str(second.root / host / "__init__.py")


@pytest.mark.parametrize("source", ["def step(:", pytest.param("from .gone import step", marks=pytest.mark.full)])
def test_a_wired_package_that_does_not_import_fails_and_its_neighbour_is_not_blamed(host, tmp_path, source):
    checkout = Checkout(tmp_path, host)
    broken, sound = checkout.add("broken", f"\n{source}\n"), checkout.add("sound")

    results = verify(broken, sound, "--select", "imports", cwd=tmp_path, code=2)
    trained = run_cli("train", broken, cwd=tmp_path)

    failure, neighbour = results["broken/imports"], results["sound/imports"]
    assert (failure["status"], tmp_path / failure["file"], failure["line"]) == ("failed", broken / MODULES[host], 2)
    assert (neighbour["status"], neighbour["error"]) == ("skipped", True)
    assert neighbour["message"].endswith(f"{broken / MODULES[host]}:2")
    assert trained.code == 1 and f'{broken / MODULES[host]}", line 2' in trained.stderr, trained


def test_a_name_that_the_checkout_misses_in_a_package_is_that_packages_fault(host, tmp_path):
    checkout = Checkout(tmp_path, host)
    package = checkout.add("mine")
    checkout.wire("mine.__all__")

    assert "__all__" in verify(package, "--select", "imports", cwd=tmp_path, code=1)["mine/imports"]["message"]


@pytest.mark.parametrize("host", ["verl_omni"], indirect=True)
@pytest.mark.parametrize("imported", ["first", "last", "never"])
def test_the_package_that_takes_a_shipped_key_is_the_one_that_fails(host, tmp_path, imported):
    checkout = Checkout(tmp_path, host)
    shipped = checkout.packages / "sd3_flow_grpo"
    mine = shutil.copytree(shipped, checkout.packages / "mine")
    for file in mine.glob("*.py"):
        file.write_text(file.read_text().replace("pipelines.sd3_flow_grpo", "pipelines.mine"))
    wiring = checkout.packages / "__init__.py"
    before, after = ("from . import mine\n" * (imported == place) for place in ("first", "last"))
    wiring.write_text(before + wiring.read_text() + after)
    options = "--select", "registry,exports,unique-key"

    alone = verify(mine, *options, cwd=tmp_path, code=1)
    both = verify(mine, shipped, *options, cwd=tmp_path, code=1)
    victim = verify(shipped, *options, cwd=tmp_path, code=2 if imported == "last" else 0)

    failed = [[key for key, each in results.items() if each["status"] == "failed"] for results in (alone, both, victim)]
    assert failed == [["mine/unique-key"], ["mine/unique-key"], []]
    assert (
        "sd3_flow_grpo also registers ('StableDiffusion3Pipeline', 'flow_grpo')" in both["mine/unique-key"]["message"]
    )


@pytest.mark.parametrize("command", ["verify", "train"])
@pytest.mark.parametrize("name", TITLES)
def test_a_checkout_that_is_too_old_gets_one_line(tmp_path, name, command):
    package = tmp_path / FOLDERS[name] / "mine"
    package.mkdir(parents=True)
    for folder in (package, package.parent, tmp_path / name):
        (folder / "__init__.py").touch()
    for file in (MODULES[name], "pipeline.py"):
        (package / file).touch()

    finished = run_cli(command, package, cwd=tmp_path)

    [line] = finished.stderr.splitlines()
    assert (finished.code, finished.stdout) == (2, "")
    assert line.startswith(f"error: the {TITLES[name]} in {tmp_path} is too old")
