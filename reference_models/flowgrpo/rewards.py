"""Rewards that need no download, and the loading of the user's own."""

import io
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import torch

from adapterkit.errors import CannotRun
from adapterkit.records import Row
from adapterkit.reference_models.flowgrpo.failures import TrainingFailed
from adapterkit.reference_models.flowgrpo.pictures import to_image

Reward = Callable[[torch.Tensor, Sequence[Row]], Any]
"""Takes uint8 pixels, (B, C, H, W) or (B, frames, C, H, W), and the B rows. Returns B numbers; higher is better."""

RED = torch.tensor([1.0, 0.0, 0.0])


def colour(media: torch.Tensor, rows: Sequence[Row]) -> torch.Tensor:
    """1 for pure red, falling with each channel's mean distance from it."""
    distance = (media / 255 - RED.view(3, 1, 1)).abs()
    return 1 - distance.flatten(1).mean(dim=1)


def jpeg(media: torch.Tensor, rows: Sequence[Row]) -> list[float]:
    """Compressibility: minus the size in kilobytes as a JPEG of quality 95."""

    def kilobytes(sample: torch.Tensor) -> float:
        file = io.BytesIO()
        to_image(sample).save(file, "JPEG", quality=95)
        return file.tell() / 1000

    return [-kilobytes(sample) for sample in media]


BUILT_IN: dict[str, Reward] = {"colour": colour, "jpeg": jpeg}
MEANINGS = {"colour": "closeness to red", "jpeg": "compressibility"}


def load_reward(name: str) -> Reward:
    if name in BUILT_IN:
        return BUILT_IN[name]
    if ":" not in name:
        raise CannotRun(f"--reward must be {', '.join(BUILT_IN)} or module:function, not {name!r}")
    try:
        reward: Reward = pkgutil.resolve_name(name)
    except (Exception, SystemExit) as error:
        raise CannotRun(f"--reward {name} cannot be imported: {type(error).__name__}: {error}") from error
    if not callable(reward):
        raise CannotRun(f"--reward {name} is not a function")
    return reward


def score(reward: Reward, media: torch.Tensor, rows: Sequence[Row]) -> torch.Tensor:
    """The reward's answer as a (B,) tensor on the CPU."""
    answer = reward(media.to("cpu", copy=True), rows)
    try:
        scores = torch.as_tensor(answer, dtype=torch.float64, device="cpu").detach().reshape(len(rows))
    except (TypeError, ValueError, RuntimeError) as error:
        raise TrainingFailed(f"the reward must return {len(rows)} numbers, but returned {answer!r:.200}") from error
    if not scores.isfinite().all():
        raise TrainingFailed(f"the reward is not finite: it returned {scores.tolist()}")
    return scores
