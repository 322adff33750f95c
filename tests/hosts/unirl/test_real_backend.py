"""Generated recipes take a training step on UniRL's own data source, engine, FSDP backend and train stack."""

import dataclasses
import os
import re

import PIL.Image
import pytest
import torch

from adapterkit.reference_models.twins.areas import shrink_pixel_areas
from adapterkit.reference_models.twins.build import write_twin
from tests.corpus.unirl_packages import EDIT, LANGUAGE, write_package
from tests.forking import in_fork


def one_step(package):
    from hydra.utils import instantiate
    from omegaconf import OmegaConf

    from adapterkit.hosts.unirl.classes import import_package
    from adapterkit.hosts.unirl.recipes import find_recipes
    from adapterkit.project.discovery import find_packages

    root = package.parent
    os.environ.update(PRETRAINED_MODEL=str(root / "checkpoint"), DATA_PATH=str(root / "train.jsonl"))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    (found,) = find_packages([package])
    classes = import_package(found)
    shrink_pixel_areas()
    recipe = find_recipes(found)[0].config
    small = {"max_new_tokens": 4} if classes.autoregressive else {"height": 32, "width": 32, "num_inference_steps": 6}
    overrides = {"batch_size": 1, "sampling": {"samples_per_prompt": 2, **small}}
    recipe = OmegaConf.merge(recipe, overrides, {"bundle": {"config": {"meta_init_transformer": True}}})

    def build(key, **injected):
        return instantiate(recipe[key], _convert_="partial", _partial_=True)(**injected)

    bundle = build("bundle")
    pipeline, backend = build("pipeline", bundle=bundle), build("backend", bundle=bundle)
    stack = build("stack", fsdp_backend=backend, algorithm=build("algorithm", pipeline=pipeline))
    params = build("sampling")
    if not classes.autoregressive:
        params = dataclasses.replace(params, sde_indices=params.get_sde_indices(0), scheduler=None)
    request = instantiate(recipe.data_source).get_samples(1).fork(2, sampling_params=params)
    part = build("rollout", pipeline=pipeline).generate(request).parts[-1]
    part = dataclasses.replace(part, rewards=torch.tensor([0.0, 1.0])).compute_advantages()
    result = stack.train_track(part, training_progress=0.0)
    return result.grad_norm, result.metrics["ratio_mean"]


@pytest.mark.parametrize("base", [EDIT, LANGUAGE])
def test_the_recipe_trains_on_the_data_line_of_its_readme(base, tmp_path):
    package = write_package(tmp_path, base)
    if base == EDIT:
        write_twin(EDIT, tmp_path / "checkpoint")
        PIL.Image.new("RGB", (50, 50), "blue").save(tmp_path / "street.png")
    (tmp_path / "train.jsonl").write_text(re.search(r"```json\n(.*)", (package / "README.md").read_text())[1])
    grad_norm, ratio = in_fork(one_step, package)
    assert 0 < grad_norm < float("inf")
    assert ratio == pytest.approx(1, abs=1e-4)
