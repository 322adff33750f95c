"""The reverse SDE steps in double precision, written from the papers, so that no host's scheduler judges itself."""

import math
from dataclasses import dataclass

import torch

from adapterkit.records import SdeType


@dataclass(frozen=True)
class Step:
    mean: torch.Tensor
    std: float
    log_probs: tuple[float, ...]
    """The score of the stored next latent, in each convention that the hosts allow."""


def expected_step(
    kind: SdeType,
    noise_level: float,
    sigmas: list[float],
    index: int,
    latent: torch.Tensor,
    velocity: torch.Tensor,
    next_latent: torch.Tensor,
) -> Step:
    now, then = sigmas[index], sigmas[index + 1]
    latent, velocity = latent.double(), velocity.double()
    noise_estimate = latent + (1 - now) * velocity
    if kind == "cps":
        angle = noise_level * math.pi / 2
        mean = (1 - then) * (latent - now * velocity) + then * abs(math.cos(angle)) * noise_estimate
        std = then * math.sin(angle)
    else:
        # FlowGRPO's rate is infinite at sigma 1, where the next sigma stands in.
        rate = noise_level * (math.sqrt(now / (1 - (then if now == 1 else now))) if kind == "sde" else 1)
        drift = velocity + (rate**2 / (2 * now) * noise_estimate if rate else 0)
        mean, std = latent + (then - now) * drift, rate * math.sqrt(now - then)
    squared_error = (next_latent.double() - mean).square().mean().item()
    if kind == "cps" or std == 0:
        return Step(mean, std, (-squared_error,))
    unnormalised = -squared_error / (2 * std**2)
    return Step(mean, std, (unnormalised - math.log(std * math.sqrt(2 * math.pi)), unnormalised))
