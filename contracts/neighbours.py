"""A package shares the engine's tables with every other adapter of a checkout."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from adapterkit.contracts.cases import Case
from adapterkit.contracts.definition import VERL_OMNI, Violation, contract

if TYPE_CHECKING:
    from adapterkit.contracts.subject import Subject
    from adapterkit.hosts.vllm.processors import Processor, Stage


class AnotherAlgorithm:
    """Stands for the rollout adapter of another algorithm in the engine's config."""


@contract(
    "other-algorithms",
    remedy="Call `register_diffusion_model` only for a name that the engine does not have. For one that it has, use "
    "your processors only when `od_config.custom_pipeline_args` names your adapter.",
    after=("loads",),
    hosts=VERL_OMNI,
)
def other_algorithms(subject: Subject) -> None:
    """Importing the package changes neither the pipeline nor the processors that the engine gives other algorithms.

    The engine finds them by architecture alone, and a checkout imports every package in every run.
    """
    from adapterkit.hosts.vllm import processors

    policy, package = subject.verl, subject.setup.package
    for architecture, module in processors.shipped_modules().items():
        registered = processors.registered_module(architecture)
        if f"{registered}.".startswith(f"{package.module}."):
            evidence = f"the engine now finds it in {registered}, and no longer in {module}"
            raise Violation(f"the package replaces {architecture} for every algorithm", evidence, subject.rollout_code)
        # The twin can drive the processors of its own family alone.
        if module == policy.port.__module__:
            for stage, given in _inputs(subject).items():
                _require_unchanged(subject, architecture, stage, given)


def _inputs(subject: Subject) -> dict[Stage, Any]:
    from vllm_omni.diffusion.request import OmniDiffusionRequest
    from vllm_omni.inputs.data import OmniDiffusionSamplingParams

    recipe = subject.policy.model.recipe
    [row] = Case(image_size=(140, 140)).rows(recipe)
    images = {"multi_modal_data": {"image": row.images[0]}} if row.images else {}
    request = OmniDiffusionRequest({"prompt": row.prompt, **images}, OmniDiffusionSamplingParams(seed=0), "request")
    shape = (1, 3, 5, 16, 32) if recipe.num_frames > 1 else (1, 3, 16, 32)
    return {"pre": request, "post": torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 2 - 1}


def _require_unchanged(subject: Subject, architecture: str, stage: Stage, given: Any) -> None:
    from adapterkit.hosts.vllm import processors
    from adapterkit.hosts.vllm.engine import engine_config

    config = engine_config(subject.verl.path, AnotherAlgorithm, model_class_name=architecture)
    with _files_that_run() as files:
        actual = _processed(processors.current_processor(stage, config), given)
    # In a checkout, a change may be another package's.
    if not any(Path(file).is_relative_to(subject.setup.package.path) for file in files):
        return
    expected = _processed(processors.shipped_processor(stage, config), given)
    if len(expected) != len(actual) or not all(map(np.array_equal, expected, actual)):
        shapes = [[each.shape for each in values] for values in (expected, actual)]
        evidence = "expected values of shapes {}, got others of shapes {}".format(*shapes)
        message = f"the package changes the {stage}-processing of {architecture} for every algorithm"
        raise Violation(message, evidence, subject.rollout_code)


def _processed(processor: Processor, given: Any) -> list[np.ndarray[Any, Any]]:
    """All the values in the result."""
    result = copy.deepcopy(given)
    result = processor(result) if processor else result
    if hasattr(result, "sampling_params"):
        result = result.prompt, result.sampling_params.height, result.sampling_params.width
    return [np.asarray(leaf) for leaf in tree_leaves(result)]


@contextmanager
def _files_that_run() -> Iterator[set[str]]:
    files: set[str] = set()

    def record(frame: FrameType, event: str, argument: Any) -> None:
        files.add(frame.f_code.co_filename)

    earlier = sys.getprofile()
    sys.setprofile(record)
    try:
        yield files
    finally:
        sys.setprofile(earlier)
