"""A run that no longer learns says so and fails. Rewards that tie by chance do not fail it."""

import pytest

from adapterkit.reference_models.flowgrpo.learning import why_stopped
from adapterkit.reference_models.flowgrpo.settings import Settings
from tests.reference_models.flowgrpo.runs import changed, checkpoint, metrics, train

FLAT_FROM_STEP_2 = """
calls = []
def score(media, rows):
    calls.append(1)
    return media.flatten(1).float().mean(1) * (len(calls) <= 2)
"""
NO_GRADIENT_FROM_STEP_2 = """
@classmethod
def forward(cls, module, *args):
    prediction = super().forward(module, *args)
    is_trained = any(weight.any() for name, weight in module.named_parameters() if "lora_B" in name)
    return prediction.detach() + 0 * prediction if is_trained else prediction
"""


@pytest.mark.parametrize(
    ("course", "steps", "prompts", "verdict"),
    [
        ("-", 100, 2, "no gradient flows"),
        ("-", 1, 1, "no gradient flows"),
        ("-", 100, 1, None),
        ("--", 100, 1, "no gradient flows"),
        ("-++", 3, 1, None),
        ("+-", 2, 1, None),
        ("+-", 2, 2, "from step 2 to step 2"),
        ("+--", 3, 1, "from step 2 to step 3"),
        ("+---+", 5, 2, None),
        ("++++-", 5, 2, None),
        ("++++--", 6, 2, "from step 5 to step 6"),
        ("+--++--", 7, 2, None),
        ("+" + "-" * 9, 100, 2, None),
        ("+" + "-" * 10, 100, 2, "from step 2 to step 11"),
        ("+------+" + "-" * 10, 100, 2, None),
    ],
)
def test_which_ties_end_a_run(course, steps, prompts, verdict):
    """In `course`, a minus is a step in which every group tied."""
    history = [{"reward_std": float(step == "+")} for step in course]
    reason = why_stopped(history, Settings(steps=steps, prompts=prompts))
    assert verdict in reason if verdict else reason is None


def test_a_reward_that_turns_constant_fails_the_run_and_keeps_its_work(projects, tmp_path):
    (tmp_path / "mine.py").write_text(FLAT_FROM_STEP_2)
    finished = train(projects["sd3"], "run", "--reward", "mine:score", "--steps", 50, "--save-every", 50, cwd=tmp_path)
    assert finished.code == 1 and "learning has stopped: from step 2 to step 11" in finished.stderr, finished
    assert "reward mine:score" in finished.stdout and "Every check held" not in finished.stdout
    assert finished.stdout.count("the rewards tie in every group") == 10
    assert len(metrics(tmp_path / "run")) == 11 and checkpoint(tmp_path / "run")


def test_a_gradient_that_vanishes_later_fails_the_run(projects, tmp_path):
    project = changed(projects["sd3"], tmp_path / "project", training=NO_GRADIENT_FROM_STEP_2)
    finished = train(project, tmp_path / "run", "--steps", 2)
    assert finished.code == 1 and "no gradient flows from the log-probabilities" in finished.stderr, finished
    assert len(metrics(tmp_path / "run")) == 1
