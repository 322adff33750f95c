import importlib

import pytest

from tests.forking import run_cli


@pytest.fixture(scope="session")
def projects(engine, tmp_path_factory):
    """Generated packages, each in a folder of its own. The SD3 twin is the cheapest to train."""
    for module in ("matplotlib.figure", "matplotlib.backends.backend_agg", "torch.distributed.fsdp"):
        importlib.import_module(module)
    importlib.import_module("vllm_omni.diffusion.models.sd3.pipeline_sd3")
    root = tmp_path_factory.mktemp("projects")
    made = {"edit": ["MyEditPipeline"], "image": ["MyImagePipeline"]}
    made["sd3"] = ["MySdPipeline", "--like", "StableDiffusion3Pipeline"]
    for name, arguments in made.items():
        assert run_cli("new", *arguments, "--out", root / name).code == 0
    return {name: root / name for name in made}
