import json
import shutil
import textwrap

from safetensors.torch import load_file

from tests.forking import run_cli

SMALL = ["--height", 32, "--width", 32, "--group-size", 2, "--num-inference-steps", 3, "--max-sequence-length", 64]


def train(project, out, *options, cwd="."):
    """A run of the smallest useful size. Later options replace earlier ones."""
    return run_cli("train", project, "--device", "cpu", "--out", out, *SMALL, *options, cwd=cwd)


def metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def checkpoint(out):
    return load_file(out / "checkpoint.safetensors")


def changed(project, folder, **bodies):
    """A copy of `project` in which `training` and `rollout`, if given, are the bodies of subclasses of its adapters."""
    shutil.copytree(project, folder)
    (package,) = folder.glob("*_flow_grpo")
    source = """
import sys, time, torch
from verl_omni.pipelines.model_base import DiffusionModelBase, VllmOmniPipelineBase
"""
    for side, body in bodies.items():
        registry = {"training": "DiffusionModelBase", "rollout": "VllmOmniPipelineBase"}[side]
        source += f"""
((key, parent),) = {registry}._registry.items()
@{registry}.register(key[0], algorithm=key[1])
class Changed{side.title()}(parent):
{textwrap.indent(textwrap.dedent(body), "    ")}
"""
    with (package / "__init__.py").open("a") as file:
        file.write(source)
    return folder
