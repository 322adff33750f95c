"""`--from`: find the checkpoint's two pipelines, and trace them on its twin."""

import logging
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from adapterkit.errors import CannotRun
from adapterkit.hosts.vllm import plugin, versions
from adapterkit.project.importing import add_to_path
from adapterkit.records import Host
from adapterkit.reference_models.twins.build import write_twin
from adapterkit.reference_models.twins.checkpoint import Checkpoint
from adapterkit.reference_models.twins.profile import Profile, stored_profiles
from adapterkit.reference_models.twins.trace import trace_profile


def trace(
    checkpoint: Checkpoint, host: Host, pipeline: str | None, rollout_base: str | None, edit: bool | None
) -> Profile:
    # The children run torch and this process forks again later, which no thread pool survives.
    torch.set_num_threads(1)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    plugin.activate("cpu")
    add_to_path([Path.cwd()])
    # Pipelines warn about the very settings that the experiments try.
    logging.disable(logging.WARNING)
    diffusers.utils.logging.disable_progress_bar()
    transformers.utils.logging.disable_progress_bar()
    if pipeline is None and checkpoint.class_name not in dir(diffusers):
        raise CannotRun(
            f"diffusers has no {checkpoint.class_name}: name the pipeline with --pipeline module:Class, "
            "and its vLLM-Omni port with --rollout-base module:Class"
        )
    pipeline = pipeline or f"diffusers:{checkpoint.class_name}"
    rollout_base = rollout_base or _sampler(pipeline, host)
    with tempfile.TemporaryDirectory() as scratch:
        twin = Path(scratch, "twin")
        profile = _in_child(_trace_twin, checkpoint.path, twin, pipeline, rollout_base, edit)
        if host == "unirl" or profile in stored_profiles().values():
            return profile
        versions.require_engine()
        from adapterkit.scaffold.port import with_port_fixups

        return _in_child(with_port_fixups, profile, twin)


def _sampler(pipeline: str, host: Host) -> str:
    """The class that draws the rollouts."""
    module, _, name = pipeline.partition(":")
    is_stock = module.partition(".")[0] == "diffusers"
    if is_stock and name in stored_profiles():
        return stored_profiles()[name].rollout_base
    if host == "unirl":
        return pipeline
    if is_stock:
        versions.require_engine()
        from vllm_omni.diffusion.registry import DiffusionModelRegistry

        if port := DiffusionModelRegistry._try_load_model_cls(name):
            return f"{port.__module__}:{port.__name__}"
    raise CannotRun(
        f"vLLM-Omni has no port of {pipeline}, and VeRL-Omni's guide requires one first. "
        "Name yours with --rollout-base module:Class"
    )


def _trace_twin(source: Path, twin: Path, pipeline: str, rollout_base: str, edit: bool | None) -> Profile:
    write_twin(str(source), twin)
    return trace_profile(twin, pipeline, rollout_base, edit)


def _in_child(function: Callable[..., Profile], *arguments: Any) -> Profile:
    """Keep the user's modules, and the engine's process groups, out of this process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        try:
            return pool.submit(function, *arguments).result()
        except (BrokenProcessPool, SystemExit) as error:
            raise CannotRun("the pipeline ended the process in which it was being traced") from error
