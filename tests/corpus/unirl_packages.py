"""Sound UniRL packages, to run as they are or to break."""

import json
import shutil
from importlib import import_module
from pathlib import Path

import pytest

from tests.forking import run_cli

EDIT, IMAGE, LANGUAGE = "QwenImageEditPlusPipeline", "QwenImagePipeline", "a language model"


def import_unirl():
    """Skip without UniRL. With it, pay for its imports in the test process, so that the children need not."""
    pytest.importorskip("unirl")
    for module in (
        "adapterkit.hosts.unirl.policy",
        "adapterkit.hosts.unirl.language",
        "adapterkit.hosts.unirl.recipes",
        "diffusers.pipelines.qwenimage.pipeline_qwenimage",
        "diffusers.pipelines.stable_diffusion_3.pipeline_stable_diffusion_3",
        "transformers.models.llama.modeling_llama",
        "unirl.algorithms.flowgrpo",
        "unirl.data.data_source",
        "unirl.train.backend.fsdp",
        "unirl.train.stack",
    ):
        import_module(module)


def shipped(name):
    return Path(import_module("unirl.models").__file__).with_name(name)


def language_checkpoint(folder, model_type="llama"):
    from adapterkit.reference_models.twins.language import write_stock_language_twin

    write_stock_language_twin(model_type, folder)
    return folder


def write_package(folder, base):
    """`base` is a family, `LANGUAGE`, or one of UniRL's own packages, which is copied."""
    if shipped(base).is_dir():
        return Path(shutil.copytree(shipped(base), folder / "my_unirl"))
    if base == LANGUAGE:
        options = ["--from", language_checkpoint(folder / "checkpoint")]
    else:
        options = ["--like", base.removesuffix("-edit")]
    name = "MyEditPipeline" if base.endswith("-edit") else "MyPipeline"
    written = run_cli("new", name, "--host", "unirl", *options, "--out", folder)
    assert written.code == 0, written
    (package,) = folder.glob("*_unirl")
    return package


def failures(package, *options):
    """The failed results by contract, after a run that could check the package."""
    finished = run_cli("verify", package, "--format", "json", *options)
    assert finished.code in (0, 1), finished
    return {each["id"]: each for each in json.loads(finished.stdout)["results"] if each["status"] == "failed"}
