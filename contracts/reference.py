"""A stock pipeline, walked along a rollout's own latents, so that each of its calls has a counterpart there."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any
from unittest.mock import patch

import torch

from adapterkit.calls import Call, record_calls


@dataclass(frozen=True)
class ReferenceStep:
    calls: list[Call]
    latent: torch.Tensor
    velocity: torch.Tensor
    """What the scheduler received: guided, cropped and with the scheduler's sign."""


@dataclass(frozen=True)
class Reference:
    own_sigmas: torch.Tensor
    """The schedule that the pipeline chose, before it was given training's."""
    steps: list[ReferenceStep]
    media: torch.Tensor
    """uint8"""


def follow(
    pipeline: Any, run: Callable[[], torch.Tensor], sigmas: torch.Tensor, first: int, latents: torch.Tensor
) -> Reference:
    """Run the pipeline on `sigmas`, with `latents` from step `first` on and plain Euler steps after them."""
    scheduler, steps, own_sigmas = pipeline.scheduler, list[ReferenceStep](), []
    set_own_timesteps, prepare_own_latents = scheduler.set_timesteps, getattr(pipeline, "prepare_latents", None)
    # A pipeline that draws its noise inline gets ours as the result of one more step at the start.
    spare = int(first == 0 and prepare_own_latents is None)

    def stored(index: int, own: torch.Tensor) -> torch.Tensor:
        return in_layout(latents[index - first], own[0])[None].to(own) if 0 <= index - first < len(latents) else own

    @wraps(set_own_timesteps)
    def set_timesteps(*args: Any, **kwargs: Any) -> None:
        set_own_timesteps(*args, **kwargs)
        own_sigmas.append(scheduler.sigmas.cpu())
        scheduler.sigmas = torch.cat([sigmas[:spare], sigmas]).to(scheduler.sigmas)
        scheduler.timesteps = (
            scheduler.sigmas[:-1].to(scheduler.timesteps.device) * scheduler.config.num_train_timesteps
        )

    def prepare_latents(*args: Any, **kwargs: Any) -> Any:
        own: Any = prepare_own_latents and prepare_own_latents(*args, **kwargs)
        return (stored(0, own[0]), *own[1:]) if isinstance(own, tuple) else stored(0, own)

    def step(model_output: torch.Tensor, timestep: Any, sample: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        size = scheduler.sigmas[len(steps) + 1] - scheduler.sigmas[len(steps)]
        steps.append(ReferenceStep(calls.copy(), sample[0].cpu(), model_output[0].cpu()))
        calls.clear()
        return _StepResult((stored(len(steps) - spare, sample + size * model_output),))

    with (
        record_calls(pipeline.transformer) as calls,
        patch.object(pipeline, "prepare_latents", prepare_latents, create=True),
        patch.multiple(scheduler, set_timesteps=set_timesteps, step=step),
    ):
        media = run()
    return Reference(own_sigmas[-1], steps[spare:], media.cpu())


class _StepResult(tuple[torch.Tensor]):
    @property
    def prev_sample(self) -> torch.Tensor:
        return self[0]


class LayoutError(Exception):
    """A stored latent cannot be the stock pipeline's latent in another arrangement."""


def in_layout(latent: torch.Tensor, stock: torch.Tensor) -> torch.Tensor:
    """One sample's latent, arranged like `stock`. A host may store an image where the pipeline packs tokens."""
    if latent.squeeze().shape == stock.squeeze().shape:
        return latent.reshape(stock.shape)
    if latent.numel() != stock.numel() or latent.ndim != 3 or stock.ndim != 2:
        raise LayoutError(f"the stock pipeline's latent has shape {tuple(stock.shape)}, ours {tuple(latent.shape)}")
    patch_size = math.isqrt(stock.shape[1] // len(latent))
    return torch.nn.functional.pixel_unshuffle(latent, patch_size).flatten(1).T
