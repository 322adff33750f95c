import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from adapterkit.hosts.verl_omni import embedded
from tests.corpus.edits import rollout, training, write_package
from tests.forking import run_cli

pytestmark = pytest.mark.usefixtures("engine")


def results(*arguments, cwd="."):
    finished = run_cli("verify", *arguments, "--format", "json", cwd=cwd)
    return finished.code, {result["id"]: result for result in json.loads(finished.stdout)["results"]}


def test_a_checkpoint_of_another_name_is_not_this_packages(tmp_path):
    assert run_cli("tiny", "QwenImageEditPlusPipeline", "--out", tmp_path / "model").code == 0
    code, found = results(write_package(tmp_path, []), "--model", tmp_path / "model", "--select", "registry")
    assert code == 1
    assert "the checkpoint is a QwenImageEditPlusPipeline" in found["registry"]["message"]


def test_the_users_checkpoint_is_left_as_it_was(tmp_path):
    model = tmp_path / "model"
    assert run_cli("tiny", "QwenImageEditPlusPipeline", "--out", model).code == 0
    index = model / "model_index.json"
    index.write_text(index.read_text().replace("QwenImageEditPlusPipeline", "MyEditPipeline"))
    files = sorted(model.rglob("*"))
    code, _ = results(write_package(tmp_path, []), "--model", model, "--select", "processor-files,replay-parity")
    assert (code, sorted(model.rglob("*"))) == (0, files)


def test_a_package_for_another_kind_of_algorithm_cannot_be_run(tmp_path):
    package = write_package(tmp_path, [edit('"flow_grpo"', '"dpo"') for edit in (rollout, training)])
    code, found = results(package)
    assert code == 2
    assert "registers dpo" in found["imports"]["message"]


def test_a_package_that_follows_a_departing_engine_is_not_blamed(tmp_path):
    """vLLM-Omni's own Mistral gives FLUX.2 other embeddings than transformers' does."""
    code, found = results(write_package(tmp_path, [], "Flux2Pipeline"), "--select", "engine-parity,prompt-embeddings")
    assert (code, found["prompt-embeddings"]["status"]) == (0, "passed")
    assert "differs from diffusers" in found["engine-parity"]["message"]


@pytest.mark.skipif(embedded.is_installed() or not find_spec("verl_omni"), reason="needs real VeRL-Omni")
def test_a_package_that_the_checkout_does_not_import_is_not_wired(tmp_path):
    import subprocess
    import sys

    source = Path(find_spec("verl_omni").origin).parent
    shutil.copytree(source, tmp_path / "verl_omni")
    shutil.copy(source.parent / "pyproject.toml", tmp_path)
    packages = [write_package(tmp_path / "verl_omni" / "pipelines", []), "verl_omni/pipelines/sd3_flow_grpo"]
    command = [sys.executable, "-m", "adapterkit", "verify", *packages, "--select", "wired", "--format", "json"]
    report = json.loads(subprocess.run(command, cwd=tmp_path, capture_output=True, check=False).stdout)
    verdicts = {result["package"]: result["status"] for result in report["results"]}
    assert verdicts == {"my_flow_grpo": "failed", "sd3_flow_grpo": "passed"}
