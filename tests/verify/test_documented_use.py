"""What docs/ci.md shows, on a generated package and its model."""

import json
import re
import shlex
from pathlib import Path

from tests.forking import run_cli
from tests.verify.projects import statuses

PAGE = (Path(__file__).parents[2] / "docs/ci.md").read_text()


def example(language):
    return re.search(f"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def test_settings_an_own_contract_and_the_command_that_a_real_failure_prints(engine, tmp_path):
    assert run_cli("new", "MyEditPipeline", cwd=tmp_path).code == 0
    (tmp_path / "pyproject.toml").write_text(example("toml"))
    (tmp_path / "our_contracts.py").write_text(example("python"))
    package = tmp_path / "my_edit_flow_grpo"
    edit(package / "__init__.py", "__all__", "exported")
    edit(package / "diffusers_training_adapter.py", "/ 1000", "/ 999")
    selected = "exports,replay-parity,replay-transition,bounded-latents"

    finished = run_cli("verify", "--select", selected, "--format", "json", cwd=tmp_path)

    assert finished.code == 1, finished
    report = json.loads(finished.stdout)
    results = {result["id"]: result for result in report["results"]}
    assert statuses(results) == {
        "exports": "known",
        "replay-parity": "failed",
        "replay-transition": "skipped",
        "bounded-latents": "passed",
    }
    assert "QwenImageEditPlusPipeline" in report["packages"][0]["description"]
    failure = results["replay-parity"]
    again = run_cli(*shlex.split(failure["reproduce"])[1:], "--format", "json", cwd=tmp_path)
    [replayed] = json.loads(again.stdout)["results"]
    for field in ("message", "evidence", "case", "file", "line"):
        assert replayed[field] == failure[field]
    assert failure["file"] == "my_edit_flow_grpo/diffusers_training_adapter.py"
