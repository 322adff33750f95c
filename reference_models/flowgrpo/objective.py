"""FlowGRPO's arithmetic (Liu et al., 2025), apart from any model."""

import torch


def group_advantages(rewards: torch.Tensor) -> torch.Tensor:
    """How many standard deviations each reward lies above its group's mean. Both are (groups, group size)."""
    # In single precision a group of equal rewards differs from its own mean, and the division would magnify that.
    exact = rewards.double()
    centred = exact - exact.mean(dim=1, keepdim=True)
    return (centred / (exact.std(dim=1, correction=0, keepdim=True) + 1e-8)).float()


def clipped_objective(
    log_prob: torch.Tensor, old_log_prob: torch.Tensor, advantages: torch.Tensor, clip_range: float
) -> torch.Tensor:
    """PPO's pessimistic loss for each sample. All are (B,)."""
    ratio = (log_prob - old_log_prob).exp()
    return torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - clip_range, 1 + clip_range))


def kl_penalty(mean: torch.Tensor, reference_mean: torch.Tensor, std: torch.Tensor) -> torch.Tensor:
    """The KL divergence of two Gaussian steps of equal width, per latent element. `std` and the result are (B,)."""
    return (mean - reference_mean).square().flatten(1).mean(dim=1) / (2 * std.square())
