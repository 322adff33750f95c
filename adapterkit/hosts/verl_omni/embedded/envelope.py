"""How a rollout returns its trajectory: `trajectory_*` fields, and an output of `payload` and `metadata`."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from vllm_omni.diffusion.data import DiffusionOutput

Fields = Mapping[str, Any] | None


def _is_envelope(output: Any) -> bool:
    return isinstance(output, Mapping) and isinstance(output.get("payload"), Mapping)


def _metadata(envelope: Mapping[str, Any]) -> dict[str, Any]:
    return dict(envelope.get("metadata") or {})


def _media(envelope: Mapping[str, Any]) -> tuple[str, Any]:
    for key in ("image", "video", "output", "audio"):
        if key in envelope["payload"]:
            return key, envelope["payload"][key]
    raise ValueError(f"The output's payload holds no media, only {list(envelope['payload'])}.")


def _seal(key: str, media: Any, metadata: Fields, **groups: Fields) -> dict[str, Any]:
    given = {name: dict(group) for name, group in groups.items() if group is not None}
    return {"payload": {key: media}, "metadata": {**(metadata or {}), **given}}


def rollout_output(
    *,
    media: Any,
    media_key: str = "image",
    trajectory_latents: Any = None,
    trajectory_log_probs: Any = None,
    trajectory_timesteps: Any = None,
    trajectory_decoded: Any = None,
    prompt_embeddings: Fields = None,
    rl: Fields = None,
    metadata: Fields = None,
    to_cpu: bool = True,
) -> DiffusionOutput:
    return DiffusionOutput(
        output=_seal(media_key, media, metadata, prompt_embeddings=prompt_embeddings, rl=rl),
        trajectory_latents=trajectory_latents,
        trajectory_log_probs=trajectory_log_probs,
        trajectory_timesteps=trajectory_timesteps,
        trajectory_decoded=trajectory_decoded,
        to_cpu=to_cpu,
    )


def with_rollout_data(
    base: DiffusionOutput,
    *,
    trajectory_latents: Any = None,
    trajectory_log_probs: Any = None,
    trajectory_timesteps: Any = None,
    trajectory_decoded: Any = None,
    prompt_embeddings: Fields = None,
    rl: Fields = None,
    metadata: Fields = None,
    media_key: str = "image",
    to_cpu: bool = True,
) -> DiffusionOutput:
    """A copy of `base` with the given fields added. Those left at None keep their value."""
    media = base.output
    if _is_envelope(base.output):
        media_key, media = _media(base.output)
        metadata = {**_metadata(base.output), **(metadata or {})}
    trajectory = {
        "trajectory_latents": trajectory_latents,
        "trajectory_log_probs": trajectory_log_probs,
        "trajectory_timesteps": trajectory_timesteps,
        "trajectory_decoded": trajectory_decoded,
    }
    output = _seal(media_key, media, metadata, prompt_embeddings=prompt_embeddings, rl=rl)
    given = {name: value for name, value in trajectory.items() if value is not None}
    return replace(base, output=output, to_cpu=to_cpu, **given)


def wrap_rollout_postprocessor(postprocess: Callable[..., Any]) -> Callable[..., Any]:
    """Let a post-processor that expects bare media take an envelope, and keep the metadata."""

    @functools.wraps(postprocess)
    def keep_metadata(data: Any, **kwargs: Any) -> Any:
        if not _is_envelope(data):
            return postprocess(data, **kwargs)
        key, media = _media(data)
        result = postprocess(media, **kwargs)
        if not _is_envelope(result):
            result = {"payload": result if isinstance(result, Mapping) else {key: result}}
        return {"payload": dict(result["payload"]), "metadata": _metadata(result) | _metadata(data)}

    return keep_metadata
