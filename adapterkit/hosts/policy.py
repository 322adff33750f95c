"""The seam between a host and everything else: contracts and the trainer know hosts through this file alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

from adapterkit.errors import CannotRun
from adapterkit.project.package import Package
from adapterkit.records import Recipe, Row, Sampling

if TYPE_CHECKING:
    import torch


class TransportError(Exception):
    """The host would fail on, or silently lose, what the package gave it."""


class Unsupported(ValueError):
    """The host has no way to express these settings."""


class NotDiffusion(CannotRun):
    """The package holds another kind of model, so it has no `Policy`."""


@dataclass(frozen=True)
class Setup:
    """What to load, and how."""

    package: Package
    workdir: Path
    """A scratch folder that outlives the policy. Twins are built here."""
    device: str = "cpu"
    precision: Literal["fp32", "bf16"] = "fp32"
    shrink: bool = True
    """Whether a full-size checkpoint is replaced by its twin."""
    require_real_host: bool = False
    place_module: bool = True
    """False leaves the training transformer on the CPU, for a caller that shards or swaps it."""


@dataclass(frozen=True)
class Model:
    """The checkpoint that really runs."""

    path: Path
    architecture: str
    """Its `_class_name`."""
    pipeline: str
    """The stock diffusers pipeline that defines what is right, as `module:Class`."""
    recipe: Recipe
    tiny: bool
    description: str
    """For reports: `tiny QwenImagePipeline`, `twin of /models/mine`."""


@dataclass(frozen=True)
class Rollout:
    """B samples, as training receives them. W is the number of steps in the SDE window."""

    sampling: Sampling
    media: torch.Tensor
    """uint8, (B, C, H, W) or (B, frames, C, H, W)."""
    latents: torch.Tensor
    """(B, W + 1, ...)"""
    timesteps: torch.Tensor
    """(B, W), on the scheduler's scale of 0 to 1000."""
    log_probs: torch.Tensor | None
    """(B, W), as the rollout scored them."""
    payload: Any
    """Whatever else the host carries to `replay`."""


@dataclass(frozen=True)
class Transition:
    """One stored step, scored by the training side."""

    log_prob: torch.Tensor
    """(B,)"""
    mean: torch.Tensor
    """Shaped like one step of `Rollout.latents`."""
    std: torch.Tensor
    """(B,): the standard deviation of the noise that the step adds."""


class Policy(Protocol):
    """A diffusion model that a host can sample from and score with."""

    setup: Setup
    model: Model
    host: str
    """For reports: `verl-omni (embedded)`."""
    pins_schedule: bool
    """Whether the host chooses the sigmas, so that the package need not follow the stock schedule."""

    takes_negative_prompts: bool
    """Whether a row's negative prompt reaches the rollout. If not, CFG always uses the model's own empty one."""
    groups_requests: bool
    """Set by a caller that allows neighbouring copies of one row to be sampled as one request."""

    @property
    def module(self) -> torch.nn.Module:
        """The transformer that training updates."""

    @property
    def rollout_module(self) -> torch.nn.Module:
        """The transformer that samples: `module` itself where the host shares weights."""

    @property
    def rollout_parts(self) -> dict[str, torch.nn.Module]:
        """Every model that the rollout runs, such as its text encoder, by name."""

    def roll_out(self, rows: Sequence[Row], seeds: Sequence[int], sampling: Sampling) -> Rollout:
        """Draw one sample for each row and carry it to training as the host would."""

    def replay(self, rollout: Rollout, step: int, samples: Sequence[int] | None = None) -> Transition:
        """Score column `step` of the window for `samples` (all, by default) as one micro-batch."""

    def sigmas(self, sampling: Sampling) -> torch.Tensor:
        """The training side's schedule: one sigma for each step, then the last one."""

    def add_lora(self, rank: int, alpha: float, targets: Sequence[str]) -> None:
        """Freeze `module` and give it a trainable PEFT LoRA named `default`."""

    def sync(self) -> None:
        """Send the LoRA to the rollout by the host's own route."""
