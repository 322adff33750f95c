"""Plain records that every layer shares. Importing them loads no heavy library."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from PIL.Image import Image

Host = Literal["verl-omni", "unirl"]
SdeType = Literal["sde", "cps", "dance_sde"]


@dataclass(frozen=True)
class Row:
    """One dataset row, in the user's words: no chat template and no image placeholders."""

    prompt: str
    negative_prompt: str | None = None
    images: tuple[Image, ...] = ()
    ground_truth: str | None = None
    columns: Mapping[str, Any] | None = None
    """The row as a parquet file holds it. A host that reads these columns uses them as they are."""


@dataclass(frozen=True)
class Sampling:
    """The settings that rollout and training must read alike. Names follow VeRL-Omni's config."""

    height: int = 96
    width: int = 96
    num_frames: int = 1
    num_inference_steps: int = 4
    true_cfg_scale: float = 1.0
    guidance_scale: float | None = None
    max_sequence_length: int = 512
    noise_level: float = 0.7
    sde_type: SdeType = "sde"
    sde_window_size: int | None = None
    """None stands for every step but the last."""
    sde_window_range: tuple[int, int] | None = None
    logprobs: bool = True


@dataclass(frozen=True)
class ExtraTokenizer:
    """One entry of VeRL-Omni's `model.extra_tokenizers`."""

    path: str
    max_length: int | None = None


@dataclass(frozen=True)
class Recipe:
    """What a model's launch script and dataset tell the host, beyond the package's code."""

    system_message: str | None = None
    image_label: str = ""
    """Stands before the user's text once for each image, with `{n}` counting from 1: `Picture {n}: <image>`."""
    min_images: int = 0
    max_images: int = 0
    negative_prompt: str = ""
    """The text that the model takes for "no negative prompt"."""
    chat_template: str | None = None
    extra_tokenizers: Mapping[str, ExtraTokenizer] = field(default_factory=dict)
    true_cfg_scale: float = 1.0
    guidance_scale: float | None = None
    resolution: int = 512
    num_frames: int = 1
    max_sequence_length: int = 512
    max_prompt_embed_length: int | None = None
    lora_targets: tuple[str, ...] = ("to_q", "to_k", "to_v", "to_out.0")
    sde_window_seed: int | None = None
    """A recipe that sets this asks for one SDE window for all the samples of a training step."""
