import json
import os
import shlex
from xml.etree import ElementTree

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.forking import run_cli
from tests.verify.projects import statuses

ADAPTER = "pkg/diffusers_training_adapter.py"
REGISTERS = """
from verl_omni.pipelines.model_base import DiffusionModelBase

@DiffusionModelBase.register({!r}, algorithm="flow_grpo")
class Training(DiffusionModelBase):
    pass
"""


def test_each_way_a_check_ends(project):
    project.package(source="def step():\n    return 1 / 0\n\ndef leave():\n    raise SystemExit(0)\n")
    project.contract("holds", "pass")
    project.contract("foreign", "raise NotApplicable('no images')")
    project.contract("violated", "raise Violation('it differs', 'by 3', where=adapter(subject).leave)")
    project.contract("raises")
    project.contract("leaves", "adapter(subject).leave()")

    results = project.results(code=1)

    assert list(results) == project.ids
    assert [each["status"] for each in results.values()] == ["passed", "skipped", "failed", "failed", "failed"]
    assert results["foreign"]["message"] == "no images"
    found = {id: (each["message"], each["file"], each["line"]) for id, each in results.items() if each["file"]}
    assert found == {
        "violated": ("it differs", ADAPTER, 4),
        "raises": ("ZeroDivisionError: division by zero", ADAPTER, 2),
        "leaves": ("SystemExit: 0", ADAPTER, 5),
    }
    assert "return 1 / 0" in results["raises"]["traceback"]
    assert "child.py" not in json.dumps(results)


def test_an_inherited_hook_points_at_the_packages_class(project):
    project.package(source=REGISTERS.format("A"))
    project.contract("blames", "raise Violation('wrong', where=adapter(subject).Training.prepare_processor_files)")

    result = project.results(code=1)["blames"]

    assert (result["file"], result["function"]) == (ADAPTER, "Training")


def test_the_printed_command_replays_the_failure(project):
    project.package("my pkg $(x)")
    project.contract(
        "cased",
        """
        from adapterkit.contracts.cases import Case
        violation = Violation(f"seed {subject.seed}, {subject.examples} examples")
        violation.case = subject.only_case or Case(steps=5)
        violation.evidence = "replayed" if subject.only_case else "searched"
        raise violation
        """,
    )
    [first] = project.results("--seed", 7, "--examples", 2, code=1).values()

    again = run_cli(*shlex.split(first["reproduce"])[1:], cwd=project.root)

    assert first["evidence"] == "searched"
    assert again.code == 1
    for expected in ("FAILED cased: seed 7, 2 examples", "replayed", first["case"], "The harm.", "The remedy."):
        assert expected in again.stdout


def test_packages_that_do_not_import_fail_and_the_rest_still_run(project):
    project.package("good")
    project.package("syntax", "x = 1\ndef step(:\n")
    project.package("missing", "\n\n# on line two:\nimport no_such_library\n")
    project.contract("steps")

    results = project.results(code=1)

    assert statuses(results) == {
        "good/steps": "passed",
        "missing/imports": "failed",
        "missing/steps": "skipped",
        "syntax/imports": "failed",
        "syntax/steps": "skipped",
    }
    for name in ("missing", "syntax"):
        failure = results[f"{name}/imports"]
        assert (failure["file"], failure["line"]) == (f"{name}/diffusers_training_adapter.py", 2)
        assert results[f"{name}/steps"]["blocked_by"] == "imports"


def test_a_package_that_cannot_run_exits_2_unless_exempt(project):
    project.package("good")
    project.package("odd", "from adapterkit.errors import CannotRun\n\ndef step():\n    raise CannotRun('no twin')\n")
    project.contract("steps")

    refused = project.run()
    project.settings('packages.odd.exempt = "needs a cluster"')
    results = project.results(code=0)

    assert (refused.code, refused.stderr.splitlines()[-1]) == (2, "error: odd: no twin")
    assert "1 passed, 1 skipped" in refused.stdout
    assert results["odd/steps"]["message"] == "exempt: needs a cluster (no twin)"


def test_two_packages_with_one_key_both_fail(project):
    for name, architecture in (("one", "A"), ("two", "A"), ("three", "B")):
        project.package(name, REGISTERS.format(architecture))
    project.contract("holds", "pass")

    results = project.results("--select", "unique-key", code=1)

    assert statuses(results) == {"one/unique-key": "failed", "three/unique-key": "passed", "two/unique-key": "failed"}
    assert results["one/unique-key"]["message"] == "two also registers ('A', 'flow_grpo')"
    assert results["one/unique-key"]["reproduce"].startswith("adapterkit verify one two ")


def test_an_adapter_that_another_displaces_is_still_found_and_run(project):
    project.write("rival.py", REGISTERS.format("A"))
    project.package(source=REGISTERS.format("A") + "import rival\n")
    check = """
        from adapterkit.hosts.verl_omni.adapters import import_package
        own = adapter(subject)
        assert own.DiffusionModelBase.peek_class("A", "flow_grpo") is own.Training
        [clash] = import_package(subject.setup.package).clashes
        assert (clash.adapter, clash.rival, clash.rival_wins) == (own.Training, "rival", True)
    """
    project.contract("runs-its-own", check)

    assert statuses(project.results(code=0)) == {"runs-its-own": "passed"}


def test_printing_leaves_json_valid_and_nothing_is_written(project, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    project.package(source="import os\nprint('hello')\n\ndef step():\n    os.write(1, b'\\xff' * 200_000)\n")
    project.contract("noisy", "adapter(subject).step()\nassert subject.cases")
    project.contract("reads", "input()")
    project.write("checks.py", (project.root / "checks.py").read_text() + "print('loaded')\n")
    before = set(project.root.rglob("*"))

    results = project.results(code=1)

    assert statuses(results) == {"noisy": "passed", "reads": "failed"}
    assert set(project.root.rglob("*")) == before


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_one_package_uses_two_workers_and_shared_trials_stay_in_one(project):
    project.package()
    meet = """
        import os, pathlib, time
        pathlib.Path(f"{os.getpid()}.here").touch()
        while len(list(pathlib.Path().glob("*.here"))) < 2:
            time.sleep(0.01)
        raise NotApplicable(str(os.getpid()))
    """
    for id in ("first", "second", "third"):
        project.contract(id, meet, shares_trials=True)
    project.contract("apart", meet)

    pids = {id: result["message"] for id, result in project.results(code=2).items()}

    assert pids["first"] == pids["second"] == pids["third"] != pids["apart"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nowhere"], "nowhere does not exist"),
        (["empty"], "no adapter package at or under"),
        (["--select", "stepz"], "did you mean steps?"),
        (["--select", ","], "--select names no contract"),
        (["--ignore", "steps"], "nothing to check"),
        (["--model", "./gone"], "gone does not exist"),
        (["--data", "gone.parquet"], "gone.parquet does not exist"),
        (["--data", "checks.py"], "parquet"),
        (["--select", "steps,pure-bundle"], "pure-bundle applies to none of these packages"),
        (["--select", "imports", "--case", "{}"], "--case would go unused"),
        (["--case", '{"steps": 0}'], "--case takes sizes"),
        (["--device", "tpu"], "cpu or cuda"),
        (["--timeout", "0"], "--timeout must be above 0"),
        (["--output", "empty"], "cannot write a file at empty"),
        (["--output", "checks.py/report.xml"], "cannot write a file at"),
        (["--watch", "--format", "json"], "needs --output"),
    ],
)
def test_bad_input_exits_2_with_one_message(project, arguments, cause):
    project.package()
    project.contract("steps")
    (project.root / "empty").mkdir()

    finished = project.run(*arguments)

    assert (finished.code, finished.stdout) == (2, ""), finished
    [message] = finished.stderr.splitlines()
    assert cause in message


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import nothing_here", "cannot import the contracts in checks: ModuleNotFoundError"),
        ("", "defines no contract"),
        (
            "from adapterkit.contracts import contract\ncontract('a', remedy='', after=('b',))(lambda subject: None)",
            "`after` of a: no contract is named 'b'",
        ),
    ],
)
def test_broken_own_contracts_exit_2(project, source, cause):
    project.package()
    project.write("checks.py", source)

    finished = run_cli("verify", cwd=project.root)

    assert finished.code == 2
    assert cause in finished.stderr


def test_a_known_failure_must_name_a_contract(project):
    project.package()
    project.contract("steps")
    project.settings('known-failures.gone = "once true"')

    finished = project.run()

    assert finished.code == 2
    assert "pyproject.toml: known-failures: no contract is named 'gone'" in finished.stderr


def test_output_goes_to_the_file_and_text_to_the_log(project):
    project.package("one/pkg")
    project.package("two/pkg", "def step():\n    raise ValueError('no')\n")
    project.contract("steps")

    finished = project.run("--format", "junit", "--output", "reports/verify.xml")

    suites = ElementTree.parse(project.root / "reports/verify.xml").getroot()
    assert {suite.get("name"): suite.get("failures") for suite in suites} == {"one/pkg": "0", "two/pkg": "1"}
    assert (finished.code, finished.stdout) == (1, "")
    assert "FAILED steps: ValueError: no" in finished.stderr


def test_a_huge_message_is_cut_short(project):
    project.package(source="def step():\n    raise ValueError('x' * 1_000_000)\n")
    project.contract("steps")
    assert project.results(code=1)["steps"]["message"] == f"ValueError: {'x' * 9988}... and 990,012 more characters"


def test_each_refusal_is_listed_once_in_every_format_of_a_passing_run(project, monkeypatch):
    monkeypatch.setattr("adapterkit.verify.pool.MAX_WORKERS", 1)
    project.package()
    project.contract("first", "subject.refused += ['80x48: too small', '80x48: too small']")
    project.contract("second", "subject.refused += ['80x48: too small', 'CFG: not offered']")
    project.contract("third", "pass")

    refused = [each["refused"] for each in project.results(code=0).values()]

    assert refused == [["80x48: too small"], ["80x48: too small", "CFG: not offered"], []]
    for format in ("text", "junit", "github"):
        page = project.run("--format", format).stdout
        assert page.count("refused 80x48: too small") == page.count("refused CFG: not offered") == 1


def test_a_known_import_failure_leaves_the_package_unchecked(project):
    project.package(source="def step(:\n")
    project.contract("steps")
    project.settings('known-failures.imports = "for now"')

    results = project.results(code=2)

    assert (results["imports"]["status"], results["steps"]["error"]) == ("known", True)


def test_a_missing_library_cannot_run_and_a_mistaken_import_fails(project):
    lazy = "def step():\n    import {}\n"
    sources = {
        "lazy": lazy.format("absent_library"),
        "declared": "import needed_library\n",
        "wrapped": "def step():\n    try:\n        import absent_library\n"
        "    except ImportError as error:\n        raise RuntimeError('install it') from error\n",
        "undeclared": "import absent_library\n",
        "dotless": lazy.format("diffusers_training_adapter"),
        "submodule": lazy.format("json.absent"),
        "fallback": "def step():\n    try:\n        import absent_library\n    except ImportError:\n        1 / 0\n",
    }
    for name, source in sources.items():
        project.package(name, source)
    project.contract("steps")
    project.settings('[project]\ndependencies = ["Needed-Library>=1"]')

    results = project.results(code=2)

    assert {each["package"] for each in results.values() if each["error"]} == {"lazy", "declared", "wrapped"}
    failed = {each["package"] for each in results.values() if each["status"] == "failed"}
    assert failed == {"undeclared", "dotless", "submodule", "fallback"}
    importer = project.root / "lazy/diffusers_training_adapter.py"
    assert results["lazy/steps"]["message"] == f"absent_library is not installed, and {importer}:2 imports it"


def test_data_that_no_contract_would_read_is_refused(project):
    pq.write_table(pa.table({"prompt": ["a cat"]}), project.root / "rows.parquet")
    project.package()
    project.contract("steps")
    project.write("other/bundle.py", "import unirl")
    project.write("other/pipeline.py", "")

    unselected = run_cli("verify", "pkg", "--data", "rows.parquet", "--select", "imports", cwd=project.root)
    on_unirl = run_cli("verify", "other", "--data", "checks.py", "--select", "imports", cwd=project.root)
    failed = project.results("pkg", "--data", "rows.parquet", "--select", "package-files,data-schema", code=1)

    assert unselected.code == on_unirl.code == 2
    assert "would go unused for pkg: no data-* contract is selected" in unselected.stderr
    assert "would go unused for other: it is a UniRL package" in on_unirl.stderr
    assert "--data" not in failed["package-files"]["reproduce"]


RED = {"text": "\nerror: ", "json": '"exit_code": 2', "junit": 'errors="1"', "github": "::error "}


@pytest.mark.parametrize(
    ("format", "mistake"),
    [
        *((format, ["nowhere"]) for format in RED),
        ("json", ["--no-such-option"]),
        ("junit", ["--seed", "-1"]),
        ("github", ["--device", "tpu"]),
        ("text", ["--select", ","]),
        ("junit", ["--select", "foreign"]),
    ],
)
def test_a_run_without_a_verdict_leaves_no_earlier_one_in_the_file(project, format, mistake):
    project.package()
    project.contract("foreign", "raise NotApplicable('no images')")
    report = project.write("report", "all green")

    finished = project.run(*mistake, "--format", format, f"--output={report}")

    assert finished.code == 2
    assert RED[format] in report.read_text() and "all green" not in report.read_text()
