"""Whether a run still learns. A group whose rewards tie has no advantages, and so teaches nothing."""

import itertools
from collections.abc import Mapping, Sequence

from adapterkit.reference_models.flowgrpo.settings import Settings

PATIENCE = 10
"""Tied steps in a row that end a run before its last step."""


def is_tied(metrics: Mapping[str, float]) -> bool:
    """Whether the rewards tied in every group of the step."""
    return not metrics["reward_std"]


def why_stopped(history: Sequence[Mapping[str, float]], settings: Settings) -> str | None:
    """Rewards may tie by chance, so the tied steps at the end are weighed against those that the run got over."""
    if not history or not is_tied(history[-1]):
        return None
    *earlier, tied = (len(list(steps)) for is_pause, steps in itertools.groupby(history, is_tied) if is_pause)
    learned, is_over = len(history) - tied, len(history) >= settings.steps
    several_groups = tied * settings.prompts > 1
    cause = f"the reward is the same for every sample of a group (--reward {settings.reward})"
    if not learned:
        return f"no gradient flows: {cause}" if several_groups or is_over else None

    is_unusual = tied > 2 * max(earlier, default=0)
    is_long = (tied > 1 or tied >= learned) if is_over else tied >= PATIENCE
    if several_groups and is_unusual and is_long:
        return f"learning has stopped: from step {learned + 1} to step {len(history)}, {cause}"
    return None
