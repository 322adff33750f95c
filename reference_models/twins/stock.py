"""Run a checkpoint in its stock diffusers pipeline: the reference that rollout and replay are held to."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from diffusers import DiffusionPipeline, FlowMatchEulerDiscreteScheduler

from adapterkit.errors import CannotRun
from adapterkit.records import Row, Sampling
from adapterkit.reference_models.twins.checkpoint import open_checkpoint
from adapterkit.reference_models.twins.classes import import_class


def load_stock(
    path: Path | str, pipeline: str, device: str | torch.device = "cpu", dtype: torch.dtype = torch.float32
) -> DiffusionPipeline:
    """Load the checkpoint as `pipeline` ("module:Class"), whatever its own `_class_name` is."""
    module, _, name = pipeline.partition(":")
    pipeline_class = import_class(module, name)
    if DiffusionPipeline not in getattr(pipeline_class, "__mro__", ()):
        raise CannotRun(f"{pipeline} is not a diffusers pipeline")
    checkpoint = open_checkpoint(str(path), weights=True)
    try:
        with no_progress_bars():
            stock = pipeline_class.from_pretrained(checkpoint.path, torch_dtype=dtype, use_safetensors=True)
        stock.to(device)
    except Exception as error:
        raise CannotRun(f"{name} cannot load {path}: {error}") from error
    if not isinstance(stock.scheduler, FlowMatchEulerDiscreteScheduler) and "flow_shift" in stock.scheduler.config:
        config = stock.scheduler.config
        stock.scheduler = FlowMatchEulerDiscreteScheduler(config.num_train_timesteps, shift=config.flow_shift)
    stock.set_progress_bar_config(disable=True)
    return stock


def stock_arguments(pipeline: DiffusionPipeline, row: Row, sampling: Sampling) -> dict[str, Any]:
    """The keyword arguments with which `pipeline(...)` does what the row and the sampling settings ask."""
    wanted = {
        "prompt": row.prompt,
        "negative_prompt": row.negative_prompt,
        "image": row.images[0] if len(row.images) == 1 else list(row.images) or None,
        "height": sampling.height,
        "width": sampling.width,
        "num_frames": sampling.num_frames,
        "num_inference_steps": sampling.num_inference_steps,
        "true_cfg_scale": sampling.true_cfg_scale,
        # vLLM-Omni reads an unset scale as 1.0, while each diffusers pipeline has a default of its own.
        "guidance_scale": 1.0 if sampling.guidance_scale is None else sampling.guidance_scale,
        "max_sequence_length": sampling.max_sequence_length,
        # These keep a pipeline from choosing other sizes, or another prompt.
        "max_area": sampling.height * sampling.width,
        "_auto_resize": False,
        "enable_prompt_rewrite": False,
        "output_type": "pt",
    }
    accepted = call_parameters(type(pipeline))
    return {name: value for name, value in wanted.items() if name in accepted and value is not None}


def call_parameters(pipeline_class: type, method: str = "__call__") -> set[str]:
    """A method that takes `**kwargs` is taken to hand them to its parent's."""
    names: set[str] = set()
    for ancestor in pipeline_class.__mro__:
        if method in vars(ancestor):
            parameters = inspect.signature(getattr(ancestor, method)).parameters
            names.update(parameters)
            if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
                break
    return names


@contextmanager
def no_progress_bars() -> Iterator[None]:
    shown = [each for each in (diffusers.utils.logging, transformers.utils.logging) if each.is_progress_bar_enabled()]
    for library in shown:
        library.disable_progress_bar()
    try:
        yield
    finally:
        for library in shown:
            library.enable_progress_bar()
