import json
import shutil
from pathlib import Path

import pytest

from adapterkit.reference_models.twins.profile import load_profile
from tests.forking import run_cli
from tests.scaffold import matrix
from tests.scaffold.outcomes import succeeded


@pytest.mark.parametrize("key", matrix.ROWS)
def test_a_pipeline_goes_from_its_checkpoint_to_a_training_step(engine, tmp_path, request, key):
    profile, checkpoint, project = matrix.ROWS[key], tmp_path / "checkpoint", tmp_path / "project"
    mode = ["--mode", "edit"] if key != profile.family else []
    succeeded(run_cli("tiny", profile.family, "--out", checkpoint))
    succeeded(run_cli("new", profile.family, "--from", checkpoint, *mode, "--out", project))
    [saved] = project.glob("tests/checkpoints/*_profile.json")
    assert load_profile(saved) == profile
    assert len(list(project.glob("examples/flowgrpo_trainer/*/run_*_lora.sh"))) == 1
    assert not list(project.rglob("*.safetensors"))
    shutil.rmtree(checkpoint)

    shorter = [] if request.config.getoption("--full") else ["--examples", 1, "--select", ",".join(matrix.CONTRACTS)]
    succeeded(run_cli("verify", *shorter, cwd=project))
    done = run_cli("train", "--device", "cpu", "--prompts", 1, "--group-size", 2, "--out", "run", cwd=project)
    assert done.code == 0, done
    assert json.loads((project / "run/metrics.jsonl").read_text())["ratio_max_error"] < 1e-5


def test_the_page_lists_what_these_tests_run():
    assert (Path(__file__).parents[2] / "docs/support-matrix.md").read_text() == matrix.page()
