"""What VeRL-Omni's rollout server does on the way to the engine and back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from verl.utils.tokenizer import normalize_token_ids
from vllm_omni.diffusion.request import OmniDiffusionRequest
from vllm_omni.inputs.data import OmniDiffusionSamplingParams
from vllm_omni.outputs import OmniRequestOutput

from adapterkit.hosts.policy import TransportError

FORWARDED = ("prompt_mask", "negative_prompt_ids", "extra_prompt_ids", "negative_extra_prompt_ids")
MEDIA = {"image_data": "image", "video_data": "video", "audio_data": "audio"}
ARGUMENTS = {"prompt_ids", "sampling_params", "request_id", "mm_processor_kwargs", "priority", *FORWARDED, *MEDIA}
METADATA_GROUPS = ("prompt_embeddings", "rl")


@dataclass
class Response:
    """One sample, under the names that agent loops read."""

    diffusion_output: torch.Tensor
    log_probs: torch.Tensor | None
    extra_fields: dict[str, Any]
    stop_reason: str = "completed"
    num_preempted: int | None = None


def engine_request(arguments: Mapping[str, Any]) -> OmniDiffusionRequest:
    if unknown := sorted(arguments.keys() - ARGUMENTS):
        raise TransportError(f"the agent loop passes {', '.join(unknown)}, which the server's generate() does not take")
    prompt: dict[str, Any] = {"prompt_token_ids": normalize_token_ids(arguments["prompt_ids"])}
    prompt.update({key: arguments[key] for key in FORWARDED if arguments.get(key) is not None})
    if media := {kind: arguments[key] for key, kind in MEDIA.items() if arguments.get(key) is not None}:
        prompt.update(multi_modal_data=media, extra_args={"multi_modal_data": media})
    settings = arguments["sampling_params"]
    known = {key: value for key, value in settings.items() if hasattr(OmniDiffusionSamplingParams, key)}
    extra = {key: value for key, value in settings.items() if key not in known}
    return OmniDiffusionRequest(prompt, OmniDiffusionSamplingParams(**known, extra_args=extra), arguments["request_id"])


def returned_fields(output: OmniRequestOutput) -> dict[str, Any]:
    """The fields that the server reads, before it cuts them to their first element."""
    fields = {"all_latents": output.trajectory_latents, "all_timesteps": output.trajectory_timesteps}
    fields = {key: value for key, value in fields.items() if value is not None}
    metadata = (output.multimodal_output or {}).get("metadata") or {}
    for group in METADATA_GROUPS:
        for key, value in (metadata.get(group) or {}).items():
            if key in fields or key == "global_steps":
                raise TransportError(f"the rollout returns `{key}`, which the server already has and refuses twice")
            fields[key] = value
    return fields


def response(output: OmniRequestOutput, logprobs: bool, index: int = 0) -> Response:
    """The server keeps element 0 of everything. A request for several outputs has one response for each `index`."""
    if not output.images:
        raise TransportError("the rollout returned no image or video, which the server takes for an aborted request")
    fields = {key: _element(value, index) for key, value in returned_fields(output).items()}
    log_probs = _element(output.trajectory_log_probs, index) if logprobs else None
    return Response(pixels(output.images[index]), log_probs, fields)


def pixels(media: Any) -> torch.Tensor:
    """uint8 pixels from a PIL image, or from an array or tensor in [0, 1]."""
    if isinstance(media, dict):
        media = next((media[key] for key in ("video", "image", "output") if media.get(key) is not None), media)
    if isinstance(media, list | tuple):
        media = media[0]
    if not isinstance(media, torch.Tensor | np.ndarray):
        return torch.from_numpy(np.array(media)).permute(2, 0, 1)
    tensor = torch.as_tensor(media)
    if tensor.dtype == torch.uint8:
        return tensor
    if not tensor.isfinite().all():
        raise TransportError("the decoded pixels hold NaN or infinity, which the server refuses")
    return (tensor.float().clamp(0, 1) * 255).round().to(torch.uint8)


def _element(value: Any, index: int) -> Any:
    if isinstance(value, torch.Tensor | np.ndarray):
        return value[index] if value.ndim else value
    if isinstance(value, list | tuple):
        return value[index] if value else None
    return value
