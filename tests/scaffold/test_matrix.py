import json
import shutil
from pathlib import Path

import pytest

from adapterkit.hosts.vllm import versions
from adapterkit.reference_models.twins.profile import Schedule, load_profile
from tests.forking import run_cli
from tests.scaffold import matrix
from tests.scaffold.outcomes import succeeded


def as_traced(profile):
    """diffusers 0.40 gave Z-Image evenly spaced sigmas, and vLLM-Omni kept the earlier ones."""
    if profile.family != "ZImagePipeline" or versions.installed().diffusers == "0.38":
        return profile
    fixups = profile.fixups.model_copy(update={"uneven_sigmas": True})
    return profile.model_copy(update={"schedule": Schedule(), "fixups": fixups})


@pytest.mark.parametrize("key", matrix.ROWS)
def test_a_pipeline_goes_from_its_checkpoint_to_a_training_step(engine, tmp_path, request, key):
    profile, checkpoint, project = matrix.ROWS[key], tmp_path / "checkpoint", tmp_path / "project"
    mode = ["--mode", "edit"] if key != profile.family else []
    succeeded(run_cli("tiny", profile.family, "--out", checkpoint))
    succeeded(run_cli("new", profile.family, "--from", checkpoint, *mode, "--out", project))
    [saved] = project.glob("tests/checkpoints/*_profile.json")
    assert load_profile(saved) == as_traced(profile)
    assert len(list(project.glob("examples/flowgrpo_trainer/*/run_*_lora.sh"))) == 1
    assert not list(project.rglob("*.safetensors"))
    shutil.rmtree(checkpoint)

    shorter = [] if request.config.getoption("--full") else ["--examples", 1, "--select", ",".join(matrix.CONTRACTS)]
    succeeded(run_cli("verify", *shorter, cwd=project))
    done = run_cli("train", "--device", "cpu", "--prompts", 1, "--group-size", 2, "--out", "run", cwd=project)
    assert done.code == 0, done
    assert json.loads((project / "run/metrics.jsonl").read_text())["ratio_max_error"] < 1e-5


@pytest.mark.full
def test_a_schedule_that_is_the_engines_is_not_blamed_on_the_package(engine, tmp_path):
    succeeded(run_cli("new", "ZImagePipeline", cwd=tmp_path))
    done = succeeded(run_cli("verify", "--select", "schedule,engine-parity", "--examples", 1, cwd=tmp_path))
    departs = as_traced(matrix.ROWS["ZImagePipeline"]) != matrix.ROWS["ZImagePipeline"]
    assert ("differs from diffusers, and is the reference here; sigmas" in done.stdout) == departs


def test_the_page_lists_what_these_tests_run():
    assert (Path(__file__).parents[2] / "docs/support-matrix.md").read_text() == matrix.page()
