"""Which rows and seeds a step uses. Both follow from the run's seed and the step's number, and from nothing else."""

import dataclasses
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from PIL import Image

from adapterkit.records import Recipe, Row
from adapterkit.reference_models.flowgrpo.settings import Settings

SYNTHETIC_PROMPTS = (
    "a red kite",
    "a lighthouse at dusk, seen from the sea",
    "three apples on a wooden table",
    "a fox asleep in the snow",
    "an old tram",
    "a field of poppies under a clear sky",
    "a brick wall with one small window",
    "a bowl of soup",
)


@dataclass(frozen=True)
class Group:
    row: Row
    seeds: list[int]


def synthetic_rows(recipe: Recipe, size: tuple[int, int]) -> list[Row]:
    """Prompts of unequal length. A model that edits gets smooth random pictures of `size` with them."""
    draw = random.Random(0)
    count = max(recipe.min_images, min(recipe.max_images, 1))

    def picture() -> Image.Image:
        return Image.frombytes("RGB", (4, 4), draw.randbytes(4 * 4 * 3)).resize(size)

    return [Row(prompt, images=tuple(picture() for _ in range(count))) for prompt in SYNTHETIC_PROMPTS]


def step_groups(rows: Sequence[Row], recipe: Recipe, settings: Settings, step: int, share: slice) -> list[Group]:
    """The `share` of the groups of `step`, counted from 1. Every row comes once before any comes again."""
    groups = []
    for position in range((step - 1) * settings.prompts, step * settings.prompts)[share]:
        lap, place = divmod(position, len(rows))
        row = rows[_shuffled(len(rows), settings.seed, lap)[place]]
        if row.negative_prompt is None:
            row = dataclasses.replace(row, negative_prompt=recipe.negative_prompt)
        draw = random.Random(f"seeds {settings.seed} {position}")
        groups.append(Group(row, draw.sample(range(2**31), settings.group_size)))
    return groups


@lru_cache(maxsize=1)
def _shuffled(count: int, seed: int, lap: int) -> list[int]:
    return random.Random(f"order {seed} {lap}").sample(range(count), count)
