"""In bf16 as in fp32, any gap between rollout and replay ends the run, and rounding does not."""

import pytest
import torch

from adapterkit.calls import Evaluation
from adapterkit.reference_models.flowgrpo.rounding import differing_inputs
from adapterkit.reference_models.twins.profile import stored_profiles
from tests.corpus.unirl_packages import import_unirl
from tests.forking import run_cli
from tests.reference_models.flowgrpo.runs import changed, metrics, train

BF16 = ["--precision", "bf16", "--prompts", 1]
OTHER_STEP = "replay takes another step"


def in_step(statement):
    """`statement` may change `given`, the arguments of replay's SDE step."""
    return f"""
    @classmethod
    def build_scheduler(cls, config):
        scheduler = super().build_scheduler(config)
        sde_step = scheduler.sample_previous_step
        def changed_step(**given):
            {statement}
            return sde_step(**given)
        scheduler.sample_previous_step = changed_step
        return scheduler
    """


def in_inputs(name, expression):
    """`expression` replaces the transformer's argument `name`, whose sound value is `x`."""
    return f"""
    @classmethod
    def forward(cls, module, config, inputs):
        x = inputs[{name!r}]
        return super().forward(module, config, inputs | {{{name!r}: {expression}}})
    """


def with_guidance(statement):
    """`statement` may change `pipeline`, the settings that replay's CFG rule reads."""
    return f"""
    @classmethod
    def forward_and_sample_previous_step(cls, module, scheduler, config, *args):
        import copy
        config = copy.deepcopy(config)
        pipeline = vars(config.pipeline)
        {statement}
        return super().forward_and_sample_previous_step(module, scheduler, config, *args)
    """


NO_RESCALE = """
@classmethod
def forward_and_sample_previous_step(cls, module, scheduler, config, inputs, negative_inputs, stored, step):
    positive, negative = (cls.forward(module, config, each) for each in (inputs, negative_inputs))
    velocity = negative + config.pipeline.true_cfg_scale * (positive - negative)
    latents, timestep = stored["all_latents"].float(), stored["all_timesteps"][:, step]
    return scheduler.sample_previous_step(
        latents[:, step], velocity.float(), timestep, prev_sample=latents[:, step + 1], return_sqrt_dt=True
    )[1:]
"""
OTHER_WEIGHTS = """
@classmethod
def forward(cls, module, *args):
    if not hasattr(module, "is_changed"):
        module.is_changed = True
        module.proj_out.weight.data *= 1.08
    return super().forward(module, *args)
"""
OTHER_SCORE = """
@classmethod
def forward_and_sample_previous_step(cls, *args):
    log_prob, *rest = super().forward_and_sample_previous_step(*args)
    return log_prob + 0.001, *rest
"""
ROUNDED = "given['model_output'] = given['model_output'].bfloat16().float()"
FAULTS = {
    "no norm rescale": ("image", NO_RESCALE, OTHER_STEP),
    "scale under a rescale": ("image", with_guidance("pipeline['true_cfg_scale'] *= 1.01"), OTHER_STEP),
    "noise level": ("sd3", in_step("given['noise_level'] += 0.005"), OTHER_STEP),
    "weights": ("sd3", OTHER_WEIGHTS, "training's transformer is not the rollout's"),
    "log-probability": ("sd3", OTHER_SCORE, "score a step differently"),
}
MORE_FAULTS = {
    "anchor": ("sd3", with_guidance("pipeline['guidance_scale'] += 1"), OTHER_STEP),
    "no cfg": ("edit", with_guidance("pipeline['true_cfg_scale'] = 1.0001"), OTHER_STEP),
    "sign": ("sd3", in_step("given['model_output'] = -given['model_output']"), OTHER_STEP),
    "last sigma": ("sd3", in_step("scheduler.sigmas[-2] += 0.001"), OTHER_STEP),
    "with gradients": ("sd3", in_step("given['noise_level'] += 0.01 * torch.is_grad_enabled()"), OTHER_STEP),
    "beside rounding": ("sd3", in_step(f"{ROUNDED} * 1.02"), OTHER_STEP),
    "coarse rounding": ("sd3", in_step("given['model_output'] = given['model_output'].round()"), OTHER_STEP),
    "timestep": ("sd3", in_inputs("timestep", "x * 0.983"), "other inputs"),
}


@pytest.mark.parametrize(
    ("family", "body", "phrase"),
    [
        *(pytest.param(*fault, id=name) for name, fault in FAULTS.items()),
        *(pytest.param(*fault, id=name, marks=pytest.mark.full) for name, fault in MORE_FAULTS.items()),
    ],
)
def test_a_fault_that_the_ratio_hides_in_bf16(family, body, phrase, projects, tmp_path):
    finished = train(changed(projects[family], tmp_path / "project", training=body), tmp_path / "run", *BF16)
    assert finished.code == 1 and phrase in finished.stderr, finished
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("path", ["--fast", pytest.param("--no-fast", marks=pytest.mark.full)])
def test_a_fault_that_begins_at_a_later_step(path, projects, tmp_path):
    log = tmp_path / "run/metrics.jsonl"
    is_late = f"Path({str(log)!r}).exists() and Path({str(log)!r}).read_text().count('step') >= 3"
    body = in_step(
        f"from pathlib import Path; given['model_output'] = given['model_output'] * (1 + 0.01 * ({is_late}))"
    )
    project = changed(projects["sd3"], tmp_path / "project", training=body)
    finished = train(project, tmp_path / "run", *BF16, "--steps", 4, "--save-every", 10, path)
    assert finished.code == 1 and OTHER_STEP in finished.stderr, finished
    assert len(metrics(tmp_path / "run")) == 3


LATENTS_IN_THE_PREDICTIONS_DTYPE = """
def __init__(self, **arguments):
    super().__init__(**arguments)
    step = self.scheduler.step
    self.scheduler.step = lambda prediction, *args, **kw: (step(prediction, *args, **kw)[0].to(prediction.dtype),)
"""
IN_FP32 = """
@classmethod
def forward(cls, *args):
    return super().forward(*args).float()
"""
SOUND = {
    "prediction cast to bf16": {"training": in_step(ROUNDED)},
    "cfg in fp32": {"training": IN_FP32, "rollout": LATENTS_IN_THE_PREDICTIONS_DTYPE},
}


@pytest.mark.parametrize("variation", SOUND)
def test_rounding_is_no_fault(variation, projects, tmp_path):
    finished = train(changed(projects["sd3"], tmp_path / "project", **SOUND[variation]), tmp_path / "run", *BF16)
    assert finished.code == 0, finished


@pytest.mark.full
def test_a_timestep_rounded_another_way_is_judged_by_the_ratio_alone(projects, tmp_path):
    body = in_inputs("timestep", "x.where(x == 1000, x * 1.004)")
    project = changed(projects["sd3"], tmp_path / "project", training=body)
    finished = train(project, tmp_path / "run", *BF16)
    assert finished.code == 1 and "before the update (limit 0.05)" in finished.stderr, finished


@pytest.mark.full
def test_a_faster_way_that_changes_the_samples_a_little_is_left_out_in_bf16(projects, tmp_path):
    body = """
    def forward(self, req):
        params = req.requests[0].sampling_params
        params.guidance_scale += 0.1 * (params.num_outputs_per_prompt > 1)
        return super().forward(req)
    """
    finished = train(
        changed(projects["sd3"], tmp_path / "project", rollout=body), tmp_path / "run", *BF16, "--steps", 3
    )
    assert finished.code == 0 and "Each sample stays a request of its own" in finished.stdout, finished


@pytest.mark.parametrize(
    ("expected", "actual", "differs"),
    [
        (torch.tensor([3000.0, 0.5]).bfloat16(), torch.tensor([3000.0, 0.0]).bfloat16(), True),
        (torch.tensor([0, 257]), torch.tensor([0, 257]).bfloat16(), True),
        (torch.tensor([0.0, 0.751]), torch.tensor([0.0, 0.75]), True),
        (torch.tensor([0.0, 0.751]), torch.tensor([0.0, 0.751]).bfloat16(), False),
    ],
    ids=["beside an outlier", "a position", "in fp32", "rounded"],
)
def test_inputs_may_differ_only_by_their_own_rounding(expected, actual, differs):
    first, second = (Evaluation({"x": each}, torch.zeros(1)) for each in (expected, actual))
    assert differing_inputs(first, second) == (["x"] if differs else [])


UNIRL_FAULT = """
from .diffusion import MyDiffusionStage as Stage
sound = Stage.predict_noise_at_step
Stage.predict_noise_at_step = lambda *args, **kwargs: sound(*args, **kwargs) * (1.002 if torch.is_grad_enabled() else 1)
"""


@pytest.mark.full
@pytest.mark.parametrize("host", ["verl-omni", "unirl"])
@pytest.mark.parametrize("key", stored_profiles())
def test_every_family_passes_in_bf16_and_fails_with_a_prediction_that_is_a_little_off(key, host, engine, tmp_path):
    profile = stored_profiles()[key]
    if host == "unirl":
        import_unirl()
        if profile.latents.layout == "video":
            pytest.skip("UniRL's packages make images")
    mode = ["--mode", "edit"] if key != profile.family else []
    sound, broken = tmp_path / "sound", tmp_path / "broken"
    assert run_cli("new", "MyPipeline", "--like", profile.family, *mode, "--host", host, "--out", sound).code == 0
    options = ["--device", "cpu", *BF16, "--group-size", 2, "--num-inference-steps", 3]
    finished = run_cli("train", sound, *options, "--steps", 3, cwd=tmp_path)
    assert finished.code == 0, finished

    if host == "unirl":
        sound.rename(broken)
        with (broken / "my_unirl/__init__.py").open("a") as file:
            file.write(f"import torch\n{UNIRL_FAULT}")
    else:
        changed(sound, broken, training=in_step("given['model_output'] = given['model_output'] * 1.002"))
    finished = run_cli("train", broken, *options, cwd=tmp_path)
    assert finished.code == 1 and OTHER_STEP in finished.stderr, finished
