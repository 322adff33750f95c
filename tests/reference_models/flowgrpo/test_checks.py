"""Each fault ends the smoke test with status 1 and its own cause."""

import pytest

from tests.reference_models.flowgrpo.runs import changed, train


def in_replay(statement):
    """`statement` may change `result`, the list of what the training adapter returns."""
    return f"""
    @classmethod
    def forward_and_sample_previous_step(cls, *args, **kwargs):
        result = list(super().forward_and_sample_previous_step(*args, **kwargs))
        {statement}
        return result
    """


def in_sync(expression):
    """`expression` is the tensor that the engine gets for `name` and `tensor`."""
    return f"""
    def map_lora_update_to_engine(self, tensors, config):
        return {{name: {expression} for name, tensor in tensors.items()}}, config
    """


DROPPED_CONDITION = """
@classmethod
def prepare_condition(cls, *args):
    condition = super().prepare_condition(*args)
    return condition | {"image_latents": condition["image_latents"] * 0}
"""
UNRENAMED_LAYER = "map_lora_update_to_engine = None"
WRONG_GUIDANCE = """
@classmethod
def forward(cls, *args):
    return super().forward(*args) * 1.5
"""
BOTH = ("fp32", "bf16")
FAULTS = {
    "dropped condition": ("edit", {"training": DROPPED_CONDITION}, BOTH, ["other inputs", "hidden_states", "zeros"]),
    "unrenamed layer": (
        "image",
        {"rollout": UNRENAMED_LAYER},
        BOTH,
        ["did not take the update", "on to_out.0 changes"],
    ),
    "halved update": ("sd3", {"rollout": in_sync("tensor * 0.7")}, BOTH, ["did not take the update as training"]),
    "weaker update": ("sd3", {"rollout": in_sync("tensor * 0.97")}, ["bf16"], ["did not take the update as training"]),
    "scaled prediction": ("sd3", {"training": WRONG_GUIDANCE}, BOTH, ["importance ratio is off"]),
    "nan": ("sd3", {"training": in_replay("result[0] = result[0] * torch.nan")}, ["fp32"], ["not finite"]),
    "detached": ("sd3", {"training": in_replay("result[0] = result[0].detach()")}, ["fp32"], ["no gradient flows"]),
    "raises": (
        "sd3",
        {"training": in_replay("{}['gone']")},
        ["fp32"],
        ["KeyError: 'gone'", "__init__.py", "{}['gone']"],
    ),
    "exits": ("sd3", {"training": in_replay("sys.exit(0)")}, ["fp32"], ["SystemExit", "sys.exit(0)"]),
}


@pytest.mark.parametrize(("fault", "precision"), [(name, each) for name, fault in FAULTS.items() for each in fault[2]])
def test_fault(fault, precision, projects, tmp_path):
    family, bodies, _, phrases = FAULTS[fault]
    project = changed(projects[family], tmp_path / "project", **bodies)
    finished = train(project, tmp_path / "run", "--precision", precision, "--prompts", 1)
    assert finished.code == 1, finished
    assert all(phrase in finished.stderr for phrase in phrases), finished
    assert "flowgrpo" not in finished.stderr
    assert not (tmp_path / "run/checkpoint.safetensors").exists()


def test_a_constant_reward_is_named(projects, tmp_path):
    (tmp_path / "mine.py").write_text("def flat(media, rows):\n    return [0.3] * len(rows)\n")
    finished = train(projects["sd3"], "run", "--reward", "mine:flat", cwd=tmp_path)
    assert finished.code == 1 and "the reward is the same" in finished.stderr, finished
