import dataclasses
import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from adapterkit.reference_models.twins.profile import stored_profile, stored_profiles
from adapterkit.scaffold import plan, verl_omni
from adapterkit.scaffold.target import Target
from tests.forking import in_fork
from tests.scaffold.examples import generate

needs_real_host = pytest.mark.skipif(not find_spec("verl_omni"), reason="real VeRL-Omni is not installed")
AWKWARD = """it's "a" $(touch x) `b` [c, d] {{ e }} \\' \\n é\\"""


@pytest.fixture(scope="module")
def projects(tmp_path_factory):
    return {family: generate(tmp_path_factory.mktemp("project"), family) for family in stored_profiles()}


def launch(project, script, folder, *arguments, **variables):
    """Run a script for real up to the trainer, which needs GPUs, and return the overrides that it would get."""
    shim = folder / "bin/python3"
    shim.parent.mkdir(exist_ok=True)
    shim.write_text(
        f"""#!/bin/bash
        [[ $1 == -m ]] || exec {sys.executable} "$@"
        printf '%s\\0' "${{@:3}}" > {folder}/overrides
        [[ -z ${{DATA_DIR:-}} ]] || cp -r "$DATA_DIR" {folder}/kept"""
    )
    shim.chmod(0o755)
    path = os.pathsep.join([str(shim.parent), str(Path(sys.executable).parent), os.environ["PATH"]])
    [file] = project.glob(script)
    subprocess.run([file, *arguments], env={**os.environ, "PATH": path, **variables}, cwd=folder, check=True)
    return (folder / "overrides").read_text().split("\0")[:-1]


def recipe_overrides(project, folder, *arguments, **variables):
    return launch(project, "examples/*/*/*.sh", folder, *arguments, **{"MODEL_PATH": "/model", **variables})


def e2e_overrides(project, folder, **variables):
    return launch(project, "tests/special_e2e/*.sh", folder, **variables)


def settings(overrides):
    parsed = OverridesParser.create().parse_overrides(overrides)
    values = {each.key_or_group.removeprefix("actor_rollout_ref."): each.value() for each in parsed}
    return OmegaConf.to_container(OmegaConf.create(values), resolve=True)


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="shellcheck is not installed")
def test_every_script_passes_shellcheck(projects):
    scripts = {path.read_text(): path for project in projects.values() for path in project.rglob("*.sh")}
    finished = subprocess.run(["shellcheck", *scripts.values()], capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stdout


@pytest.mark.parametrize("family", stored_profiles())
def test_the_recipe_gives_the_host_what_verify_gives_it(projects, family, tmp_path):
    profile, given = stored_profiles()[family], settings(recipe_overrides(projects[family], tmp_path))
    recipe = dataclasses.asdict(profile.recipe)
    assert given.get("model.custom_chat_template") == recipe["chat_template"]
    assert given.get("model.extra_tokenizers", {}) == recipe["extra_tokenizers"]
    assert given["model.target_modules"] == list(recipe["lora_targets"])
    assert given.get("rollout.max_prompt_embed_length") == recipe["max_prompt_embed_length"]
    assert given.get("rollout.pipeline.num_frames", 1) == recipe["num_frames"]
    for knob in ("true_cfg_scale", "guidance_scale", "max_sequence_length"):
        assert given.get(f"rollout.pipeline.{knob}") == recipe[knob]
    assert (projects[family] / given["model.external_lib"] / "__init__.py").is_file()
    assert ("rollout.agent.default_agent_loop" in given) == ("data.image_key" in given) == profile.needs_agent_loop


def test_text_stays_text_through_the_shell_and_hydra(tmp_path):
    profile, template = stored_profile("FluxPipeline"), AWKWARD + "\n${oc.env:HOME}"
    profile = profile.model_copy(update={"recipe": dataclasses.replace(profile.recipe, chat_template=template)})
    project = tmp_path / "a project, 'quoted'"
    plan.write(project, verl_omni.files(Target("MyPipeline", project, "adapterkit new"), profile))

    given = settings(recipe_overrides(project, tmp_path, "data.seed=1", MODEL_PATH="it's [a], $(b)", NUM_GPUS="2"))

    assert (given["model.custom_chat_template"], given["model.path"]) == (template, "it's [a], $(b)")
    assert given["data.train_files"] == given["data.val_files"] == f"{project}/data/my/train.parquet"
    assert (given["data.seed"], given["trainer.n_gpus_per_node"], given.get("trainer.test_freq")) == (1, 2, None)


def test_a_validation_file_turns_validation_on(projects, tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "test.parquet").touch()
    given = settings(recipe_overrides(projects["FluxPipeline"], tmp_path, DATA_DIR=str(data)))
    assert (given["data.val_files"], given["trainer.test_freq"]) == (str(data / "test.parquet"), 20)


@pytest.mark.parametrize("family", ["FluxPipeline", "QwenImageEditPlusPipeline"])
def test_the_e2e_script_converts_one_batch_and_asks_for_one_step(projects, family, tmp_path):
    import pyarrow.parquet as pq

    given = settings(e2e_overrides(projects[family], tmp_path, MODEL_PATH="/model", NUM_GPUS="2"))
    assert (given["trainer.total_training_steps"], given["reward.custom_reward_function.path"]) == (1, None)
    assert pq.read_metadata(tmp_path / "kept/train.parquet").num_rows == given["data.train_batch_size"] == 4
    assert not Path(given["data.train_files"]).exists()


@pytest.mark.full
def test_the_e2e_script_builds_a_checkpoint_under_the_packages_name(projects, tmp_path):
    e2e_overrides(projects["QwenImageEditPlusPipeline"], tmp_path)
    assert json.loads((tmp_path / "kept/model/model_index.json").read_text())["_class_name"] == "MyPipeline"


def first_request(project, overrides, data):
    """Follow the real trainer from its config to the first request that reaches the rollout server."""
    import asyncio

    import hydra
    from verl.utils.config import omega_conf_to_dataclass
    from verl_omni.agent_loop import DiffusionAgentLoopWorker
    from verl_omni.pipelines.model_base import DiffusionModelBase
    from verl_omni.utils.dataset.rl_dataset import create_rl_dataset
    from verl_omni.utils.diffusion_attention import validate_attention_consistency

    sys.path.insert(0, str(project))
    with hydra.initialize_config_module("verl_omni.trainer.config", version_base=None):
        config = hydra.compose("diffusion_trainer", overrides)
    OmegaConf.resolve(config)
    validate_attention_consistency(config)
    omega_conf_to_dataclass(config.actor_rollout_ref.actor)
    model = config.actor_rollout_ref.model
    architecture = json.loads(Path(model.path, "model_index.json").read_text())["_class_name"]
    DiffusionModelBase.get_class_by_name(architecture, "flow_grpo", model.external_lib).prepare_processor_files(
        model.path
    )
    sent = {}

    async def generate(**arguments):
        sent.update(arguments)
        raise InterruptedError

    worker = DiffusionAgentLoopWorker(config, SimpleNamespace(generate=generate))
    row = create_rl_dataset(str(data), config.data, worker.tokenizer, worker.processor)[0]
    with pytest.raises(InterruptedError):
        asyncio.run(worker._run_agent_loop({}, agent_name=worker.rollout_config.agent.default_agent_loop, **row))
    return worker.tokenizer.decode(sent["prompt_ids"]), len(sent["image_data"] or ())


def frames_seen_by_hpsv3(path, name):
    import torch
    from verl.utils.import_utils import load_extern_object
    from verl_omni.utils.reward_score import hpsv3_reward

    seen = []

    def reward(frames, prompts):
        seen.extend((frame.mode, frame.size) for frame in frames)
        return torch.zeros(len(frames), 2)

    hpsv3_reward._inferencer = SimpleNamespace(reward=reward)  # in place of a 7B model
    video = torch.zeros(9, 3, 16, 32, dtype=torch.uint8)
    load_extern_object(path, name)(data_source="my", solution_image=video, ground_truth="a cat", extra_info={})
    return seen


@needs_real_host
def test_the_default_video_reward_sees_whole_frames(engine, projects, tmp_path, monkeypatch):
    monkeypatch.setenv("custom_reward_model_path", "weights")
    given = settings(recipe_overrides(projects["WanPipeline"], tmp_path))
    function = (given[f"reward.custom_reward_function.{part}"] for part in ("path", "name"))
    assert in_fork(frames_seen_by_hpsv3, *function) == [("RGB", (32, 16))] * 3


@needs_real_host
@pytest.mark.parametrize("family", stored_profiles())
def test_real_verl_omni_composes_the_config_and_delivers_the_data(engine, projects, family, tmp_path, monkeypatch):
    import datasets
    import hydra

    from adapterkit.reference_models.twins.build import write_twin

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    project, profile = projects[family], stored_profiles()[family]
    with hydra.initialize_config_module("verl_omni.trainer.config", version_base=None):
        hydra.compose("diffusion_trainer", recipe_overrides(project, tmp_path))
    name = "MyEditPipeline" if family.endswith("-edit") else "MyPipeline"
    write_twin(profile.family, model := tmp_path / "model", class_name=name)
    overrides = e2e_overrides(project, tmp_path, MODEL_PATH=str(model))

    text, images = in_fork(first_request, project, overrides, tmp_path / "kept/train.parquet")

    assert "red trees" in text
    assert images == profile.recipe.min_images
