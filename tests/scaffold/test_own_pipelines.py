import json
import shutil
from pathlib import Path

import pytest

from adapterkit.reference_models.twins.profile import Cfg, Concat, Fixups, Timestep, load_profile, stored_profile
from tests.forking import in_fork, run_cli
from tests.scaffold.outcomes import passes_ruff, refused, succeeded

SAVED_PROFILE = "tests/checkpoints/toy_profile.json"


@pytest.fixture(scope="module")
def configs(engine, tmp_path_factory):
    """A weightless checkpoint of the toy model, with a Flux twin's T5, VAE and scheduler."""
    flux, folder = tmp_path_factory.mktemp("flux") / "twin", tmp_path_factory.mktemp("configs")
    assert run_cli("tiny", "FluxPipeline", "--out", flux).code == 0
    stock = json.loads((flux / "model_index.json").read_text())
    index = {"_class_name": "ToyPipeline", "transformer": ["toy", "ToyTransformer"]}
    for name in ("scheduler", "vae", "tokenizer_2", "text_encoder_2"):
        index[name.removesuffix("_2")] = stock[name]
        shutil.copytree(flux / name, folder / name.removesuffix("_2"), ignore=shutil.ignore_patterns("*.safetensors"))
    width = json.loads((folder / "text_encoder/config.json").read_text())["d_model"]
    config = {"_class_name": "ToyTransformer", "hidden_size": 32, "joint_attention_dim": width, "num_layers": 2}
    (folder / "transformer").mkdir()
    (folder / "transformer/config.json").write_text(json.dumps(config))
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder


@pytest.fixture
def new(configs, tmp_path):
    shutil.copy(Path(__file__).with_name("toy.py"), tmp_path)
    return lambda *options: run_cli("new", "ToyPipeline", "--from", configs, *options, cwd=tmp_path)


def own(pipeline, port="ToyPort"):
    return "--pipeline", f"toy:{pipeline}", "--rollout-base", f"toy:{port}"


def written(folder):
    return {path.name for path in folder.iterdir()} - {"toy.py"}


def test_a_model_with_its_own_transformer_and_contrary_conventions_trains(new, tmp_path):
    done = succeeded(new(*own("ContraryPipeline", "ContraryPort")))
    assert "the prediction is negated" in done.stdout
    profile = load_profile(tmp_path / SAVED_PROFILE)
    assert profile.negated
    assert profile.timestep == Timestep(argument="time", divisor=250, counts_up=True)
    assert profile.cfg == Cfg(knob="guidance_scale", anchor="positive", has_default_negative=True)
    assert profile.concat == Concat(first=True)
    assert profile.schedule.mu == 0.8
    assert profile.recipe.lora_targets == profile.fixups.plain_linears == ("mix", "project")
    assert profile.fixups.batched_cfg and profile.fixups.negative_first
    passes_ruff(tmp_path, "toy_flow_grpo")
    succeeded(run_cli("verify", "--examples", 1, cwd=tmp_path))
    done = run_cli("train", "--device", "cpu", "--prompts", 1, "--group-size", 2, "--steps", 2, cwd=tmp_path)
    assert done.code == 0, done


@pytest.mark.parametrize(
    ("pipeline", "feature"),
    [
        ("ProjectedCfgPipeline", "has a CFG rule other than"),
        ("LateCfgPipeline", "has a CFG rule other than"),
        ("SquaredTimePipeline", "passes a time that is no multiple of t"),
        ("ScaledVelocityPipeline", "transforms the prediction"),
        ("WrongEndPipeline", "transforms the prediction"),
        ("BlendedConditionPipeline", "blends or reorders the latents"),
        ("CurvedSigmasPipeline", "sigma schedule"),
        ("ClampingPipeline", "changes the latents between steps"),
        ("RewritingPipeline", "rewrites the prompt"),
    ],
)
def test_what_no_profile_describes_is_refused_by_name(new, tmp_path, pipeline, feature):
    refused(new(*own(pipeline)), feature)
    assert not written(tmp_path)


def test_a_port_that_departs_from_its_pipeline_is_refused_and_the_profile_can_be_passed_back(new, tmp_path):
    done = new(*own("ToyPipeline", "MismatchedPort"))
    assert done.code == 2 and "does not agree" in done.stderr and "noise-free" in done.stderr, done
    assert not written(tmp_path)
    (tmp_path / "corrected.json").write_text(done.stdout.replace("MismatchedPort", "ToyPort"))
    succeeded(new("--profile", "corrected.json"))
    succeeded(run_cli("verify", "--select", "replay-parity", "--examples", 1, cwd=tmp_path))


@pytest.mark.parametrize("family", ["FluxKontextPipeline", "ZImagePipeline", "WanImageToVideoPipeline"])
def test_experiments_on_a_port_find_the_fixups_that_are_stored_for_it(engine, tmp_path, family):
    stored = stored_profile(family)
    declared = {"attributes", "fused_layers", "ignores_padding", "image_encoder_method"}
    bare = stored.model_copy(update={"fixups": Fixups(**stored.fixups.model_dump(include=declared))})

    def probed():
        from adapterkit.scaffold.port import with_port_fixups

        return with_port_fixups(bare, tmp_path / "twin")

    succeeded(run_cli("tiny", family, "--out", tmp_path / "twin"))
    assert in_fork(probed).fixups == stored.fixups


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ((), "diffusers has no ToyPipeline"),
        (("--pipeline", "toy:ToyPipeline"), "guide requires one first"),
        (own("Missing"), "cannot import Missing from toy"),
        (own("ToyBlock"), "is not a diffusers pipeline"),
        (own("ToyPipeline", "Conventions"), "is not a vLLM-Omni pipeline"),
    ],
)
def test_a_missing_pipeline_or_port_is_named(new, tmp_path, options, cause):
    refused(new(*options), cause)
    assert not written(tmp_path)
