"""UniRL's own packages, given by their folders. docs/unirl.md traces each failure to its cause."""

from importlib.util import find_spec

import pytest

from tests.corpus.unirl_packages import failures, shipped
from tests.forking import run_cli

VERDICTS = {
    "sd3": {"sizes"},
    "qwen_image": set(),
    "qwen_image_edit_plus": set(),
    "flux2_klein": {"condition-latents", "condition-slots"},
    "qwen3": {"stop-tokens"},
}


@pytest.mark.parametrize(
    "name", [name if name in ("sd3", "qwen3") else pytest.param(name, marks=pytest.mark.full) for name in VERDICTS]
)
def test_only_the_real_faults_are_reported(name):
    assert set(failures(shipped(name), "--examples", 1)) == VERDICTS[name]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("hunyuan_video15", "--model"),
        ("qwen_vl", "--model"),
        ("wan21", "videos"),
        ("pe", "a model of its own"),
        ("qwen3_moe", "a model of its own"),
    ],
)
def test_a_package_that_cannot_be_run_is_told_why(name, reason):
    finished = run_cli("verify", shipped(name))
    assert finished.code == 2
    assert reason in finished.stdout + finished.stderr


@pytest.mark.skipif(find_spec("timm") is not None, reason="needs timm to be missing")
def test_a_library_that_a_package_lacks_gets_one_line():
    finished = run_cli("verify", shipped("janus_pro"))

    assert finished.code == 2 and "FAILED" not in finished.stdout, finished
    assert finished.stderr.count("error: ") == 1
    assert "error: janus_pro: timm is not installed" in finished.stderr
