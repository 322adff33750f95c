"""Generated recipes take a training step on UniRL's own worker, data source, engine, FSDP backend and train stack."""

import dataclasses
import json
import os
import re
from types import SimpleNamespace

import PIL.Image
import pytest
import torch

from adapterkit.reference_models.twins.areas import shrink_pixel_areas
from adapterkit.reference_models.twins.build import write_twin
from tests.corpus.unirl_packages import EDIT, LANGUAGE, language_checkpoint, write_package
from tests.forking import in_fork, run_cli

SHORT = {"max_new_tokens": 4}


def start(package, sampling):
    """The recipe and its roles, built on the meta device, in the trainer's order and by its worker."""
    from omegaconf import OmegaConf
    from unirl.distributed.group.remote import RankInfo
    from unirl.distributed.group.worker import Worker
    from unirl.trainer.hydra import parse_hydra_cfg

    from adapterkit.hosts.unirl.classes import import_package
    from adapterkit.hosts.unirl.recipes import find_recipes
    from adapterkit.project.discovery import find_packages

    root = package.parent
    os.environ.update(PRETRAINED_MODEL=str(root / "checkpoint"), DATA_PATH=str(root / "train.jsonl"))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    (found,) = find_packages([package])
    import_package(found)
    shrink_pixel_areas()
    overrides = {"batch_size": 1, "sampling": {"samples_per_prompt": 2, **sampling}}
    recipe = OmegaConf.merge(
        find_recipes(found)[0].config, overrides, {"bundle": {"config": {"meta_init_transformer": True}}}
    )
    worker = Worker(device_id=0)

    def build(key, **injected):
        settings = parse_hydra_cfg(recipe[key])
        worker.add_remote(key, settings.pop("role_cls"), RankInfo(), settings | injected)
        return worker._roles[key]

    bundle = build("bundle")
    pipeline, backend = build("pipeline", bundle=bundle), build("backend", bundle=bundle)
    stack = build("stack", fsdp_backend=backend, algorithm=build("algorithm", pipeline=pipeline))
    return SimpleNamespace(recipe=recipe, bundle=bundle, stack=stack, rollout=build("rollout", pipeline=pipeline))


def one_step(package, sampling):
    from hydra.utils import instantiate

    job = start(package, sampling)
    params = instantiate(job.recipe.sampling)
    if hasattr(params, "scheduler"):
        params = dataclasses.replace(params, sde_indices=params.get_sde_indices(0), scheduler=None)
    request = instantiate(job.recipe.data_source).get_samples(1).fork(2, sampling_params=params)
    part = job.rollout.generate(request).parts[-1]
    part = dataclasses.replace(part, rewards=torch.tensor([0.0, 1.0])).compute_advantages()
    result = job.stack.train_track(part, training_progress=0.0)
    assert 0 < result.grad_norm < float("inf")
    assert result.metrics["ratio_mean"] == pytest.approx(1, abs=1e-4)
    assert job.recipe.save_interval > 0
    return job


def write_data(package):
    (package.parent / "train.jsonl").write_text(re.search(r"```json\n(.*)", (package / "README.md").read_text())[1])


def test_an_edit_recipe_trains_on_the_data_line_of_its_readme(tmp_path):
    package = write_package(tmp_path, EDIT)
    write_data(package)
    write_twin(EDIT, tmp_path / "checkpoint")
    PIL.Image.new("RGB", (50, 50), "blue").save(tmp_path / "street.png")

    def check():
        recipe = one_step(package, {"height": 32, "width": 32, "num_inference_steps": 6}).recipe
        # Two prompts in one call may take two forward passes on one rank, and one on the others.
        assert recipe.eval_samples_per_prompt == recipe.rollout.forward_batch_size == recipe.sampling.samples_per_prompt

    in_fork(check)


def test_a_language_recipe_trains_and_keeps_the_checkpoints_stop_tokens(tmp_path):
    package = write_package(tmp_path, LANGUAGE)
    write_data(package)
    (tmp_path / "checkpoint" / "generation_config.json").write_text(json.dumps({"eos_token_id": [5, 7]}))

    def check():
        assert one_step(package, SHORT).bundle.transformer.generation_config.eos_token_id == [5, 7]

    in_fork(check)


def test_dropout_does_not_move_the_ratio(tmp_path):
    config = language_checkpoint(tmp_path / "checkpoint") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"attention_dropout": 0.5}))
    assert run_cli("new", "MyChat", "--host", "unirl", "--from", "checkpoint", cwd=tmp_path).code == 0
    write_data(tmp_path / "my_chat_unirl")

    def check():
        assert one_step(tmp_path / "my_chat_unirl", SHORT).bundle.transformer.config.attention_dropout == 0.5

    in_fork(check)
