"""How each engine reaches an adapter: the rollout's request, and the trainer's calls to the registered class."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from adapterkit.hosts.verl_omni.embedded.model_base import DiffusionI2IModelBase, DiffusionModelBase, Inputs

if TYPE_CHECKING:
    import torch
    from tensordict import TensorDict

    from adapterkit.hosts.verl_omni.embedded.configs import DiffusionModelConfig

_IMAGE_PATHS = (
    "images",
    "image",
    "multi_modal_data.image",
    "extra_args.multi_modal_data.image",
    "additional_information.condition_images",
)


def _first(payload: Mapping[str, Any], *paths: str) -> Any:
    """The value at the first of the dotted paths that has one."""
    for path in paths:
        outer, *inner = path.split(".")
        value = payload.get(outer)
        for key in inner:
            value = value.get(key) if isinstance(value, Mapping) else None
        if value is not None:
            return value
    return None


@dataclass
class ImageGenerationRequest:
    prompt: Any
    images: list[Any] = field(default_factory=list)
    negative_prompt: Any = None
    metadata: Mapping[str, Any] | None = None

    @classmethod
    def from_request_payload(cls, request_payload: Mapping[str, Any]) -> ImageGenerationRequest:
        prompt = _first(request_payload, "prompt", "prompt_token_ids")
        if prompt is None:
            raise ValueError("The request has neither 'prompt' nor 'prompt_token_ids'.")
        images = _first(request_payload, *_IMAGE_PATHS)
        if not isinstance(images, list | tuple):
            images = [] if images is None else [images]
        metadata = _first(request_payload, "metadata", "extra_info", "additional_information")
        return cls(
            prompt=prompt,
            images=list(images),
            negative_prompt=request_payload.get("negative_prompt"),
            metadata=metadata if isinstance(metadata, Mapping) else None,
        )


def build_scheduler(model_config: DiffusionModelConfig) -> Any:
    return DiffusionModelBase.get_class(model_config).build_scheduler(model_config)


def set_timesteps(scheduler: Any, model_config: DiffusionModelConfig) -> None:
    # By its public name, so that this sees the same device as the adapters do.
    from verl.utils.device import get_device_name

    DiffusionModelBase.get_class(model_config).set_timesteps(scheduler, model_config, get_device_name())


def prepare_model_inputs(
    module: torch.nn.Module,
    model_config: DiffusionModelConfig,
    latents: torch.Tensor,
    timesteps: torch.Tensor,
    prompt_embeds: torch.Tensor,
    prompt_embeds_mask: torch.Tensor | None,
    negative_prompt_embeds: torch.Tensor | None,
    negative_prompt_embeds_mask: torch.Tensor | None,
    micro_batch: TensorDict,
    step: int,
) -> tuple[Inputs, Inputs | None]:
    adapter = DiffusionModelBase.get_class(model_config)
    prompts = prompt_embeds, prompt_embeds_mask, negative_prompt_embeds, negative_prompt_embeds_mask
    positive, negative = adapter.prepare_model_inputs(
        module, model_config, latents, timesteps, *prompts, micro_batch, step
    )
    if not issubclass(adapter, DiffusionI2IModelBase):
        return positive, negative
    condition = adapter.prepare_condition(micro_batch, latents, step)
    hook = f"{adapter.__name__}.prepare_condition"
    if condition is None:
        raise ValueError(f"{hook} returned None. The micro-batch has the keys {list(micro_batch.keys())}.")
    if not (isinstance(condition, dict) and condition):
        raise TypeError(f"{hook} must return a non-empty dict, and returned a {type(condition).__name__}.")
    return adapter.inject_condition(positive, negative, condition)


def forward(
    module: torch.nn.Module,
    model_config: DiffusionModelConfig,
    model_inputs: Inputs,
    negative_model_inputs: Inputs | None,
) -> Any:
    return DiffusionModelBase.get_class(model_config).forward(module, model_config, model_inputs, negative_model_inputs)


def forward_and_sample_previous_step(
    module: torch.nn.Module,
    scheduler: Any,
    model_config: DiffusionModelConfig,
    model_inputs: Inputs,
    negative_model_inputs: Inputs | None,
    scheduler_inputs: TensorDict,
    step: int,
) -> Any:
    return DiffusionModelBase.get_class(model_config).forward_and_sample_previous_step(
        module, scheduler, model_config, model_inputs, negative_model_inputs, scheduler_inputs, step
    )
