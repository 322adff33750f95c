"""The cases that contracts are checked on: a few chosen to cover the known traps, and more drawn by Hypothesis."""

from __future__ import annotations

import dataclasses
import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import PIL.Image
from pydantic import TypeAdapter, ValidationError

from adapterkit.errors import CannotRun
from adapterkit.records import Recipe, Row, Sampling, SdeType

DEFAULT_EXAMPLES = 3
LARGEST_NUMBER = 1024
WORDS = "make the sky red paint a small boat beside two green trees under soft morning light with café"
Size = tuple[int, int]
"""(height, width)"""

SQUARE, WIDE, TALL = (96, 96), (64, 128), (128, 64)
"""Sizes that every pipeline's resizing leaves alone on a twin."""


@dataclass(frozen=True)
class Case:
    """The defaults are the simplest case, which is what a failing one shrinks towards."""

    __pydantic_config__: ClassVar = {"extra": "forbid"}

    size: Size = SQUARE
    image_size: Size = SQUARE
    images: int = 1
    """Condition images for each sample. A model that takes none ignores this."""
    mixed_images: bool = False
    """Whether a sample's later images are wide, whatever its first is."""
    prompt_words: tuple[int, ...] = (3,)
    """One prompt, of that many words, for each sample."""
    negative_words: int | None = 0
    """0 is the model's own empty negative prompt. With None, the dataset has no such column."""
    true_cfg_scale: float = 1.0
    guidance_scale: float | None = None
    window: tuple[int, int | None, int | None] | None = None
    """(size, first step allowed, end of the range)"""
    steps: int = 2
    sde_type: SdeType = "sde"
    noise_level: float = 0.7
    logprobs: bool = True
    long_prompt: bool = False
    doubled_text: bool = False
    """Whether `max_sequence_length` is twice the recipe's."""
    shorter_text: int = 0
    """How far `max_sequence_length` lies below the recipe's."""
    seed: int = 0
    vary: Literal["prompt", "negative", "image"] | None = None
    """One input that differs from the case's usual one, while all else stays."""

    def but(self, **changes: Any) -> Case:
        return dataclasses.replace(self, **changes)

    def sampling(self, recipe: Recipe) -> Sampling:
        size, first, end = self.window or (None, None, None)
        return Sampling(
            *self.size,
            num_frames=min(recipe.num_frames, 5),
            num_inference_steps=self.steps,
            true_cfg_scale=self.true_cfg_scale,
            guidance_scale=self.guidance_scale,
            max_sequence_length=self.text_limit(recipe),
            noise_level=self.noise_level,
            sde_type=self.sde_type,
            sde_window_size=size,
            sde_window_range=None if first is None or end is None else (first, end),
            logprobs=self.logprobs,
        )

    def rows(self, recipe: Recipe) -> list[Row]:
        def row(index: int, words: int) -> Row:
            def draw(part: str) -> random.Random:
                return random.Random(f"{self.seed} {index} {part}")

            pixels = draw("other image" if self.vary == "image" else "image")
            sizes = [self.image_size, *[WIDE if self.mixed_images else self.image_size] * (self.images - 1)]
            images = tuple(_image(pixels, size) for size in sizes) if recipe.max_images else ()
            negative = None if self.negative_words is None else recipe.negative_prompt
            if self.negative_words:
                negative = _text(draw("negative"), self.negative_words + index, self.vary == "negative")
            prompt = _text(draw("prompt"), words, self.vary == "prompt")
            # A spaced digit is one or two tokens in any vocabulary, so this comes near the limit and stays under it.
            digits = draw("digits").choices("123456789", k=int(0.4 * self.text_limit(recipe)) * self.long_prompt)
            return Row(" ".join([prompt, *digits]), negative, images)

        return [row(index, words) for index, words in enumerate(self.prompt_words)]

    def text_limit(self, recipe: Recipe) -> int:
        return recipe.max_sequence_length * (2 if self.doubled_text else 1) - self.shorter_text

    @property
    def seeds(self) -> list[int]:
        return [self.seed + index for index in range(len(self.prompt_words))]

    def simpler(self) -> Iterator[dict[str, Any]]:
        """Changes that each take one step towards the simplest case."""
        yield {"prompt_words": self.prompt_words[:1]}
        yield {"size": SQUARE, "image_size": SQUARE}
        yield from ({each.name: each.default} for each in dataclasses.fields(self))

    @property
    def argument(self) -> str:
        """The value of `--case` that runs exactly this case."""
        return json.dumps(self._changes())

    def _changes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value != getattr(Case, name)}

    @staticmethod
    def parse(argument: str) -> Case:
        try:
            case = TypeAdapter(Case).validate_json(argument)
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"])) or "it"
            raise CannotRun(f"--case takes a case as a failure prints it, but {where}: {problem['msg']}") from error
        numbers = (*case.size, *case.image_size, case.steps, case.images, *case.prompt_words, len(case.prompt_words))
        optional = (case.negative_words, case.shorter_text, *(case.window or ()))
        if min(numbers) < 1 or not all(0 <= (number or 0) <= LARGEST_NUMBER for number in (*numbers, *optional)):
            raise CannotRun(f"--case takes sizes and counts from 1 to {LARGEST_NUMBER}")
        return case

    def __str__(self) -> str:
        words = " and ".join(map(str, self.prompt_words))
        basics = {"size": "{}x{}".format(*self.size), "steps": f"{self.steps} steps", "prompt_words": f"{words} words"}
        changes = {name: f"{name} {value}" for name, value in self._changes().items() if name not in basics}
        return ", ".join((basics | changes).values())


def _text(draw: random.Random, words: int, varied: bool) -> str:
    """The variation differs in its first letter alone, so that it has as many tokens."""
    return " ".join(["I" if varied else "A", *draw.choices(WORDS.split(), k=words - 1)]) + "."


def _image(draw: random.Random, size: Size) -> PIL.Image.Image:
    """Coarse blobs of colour: unlike pixel noise, they survive a VAE and differ under a flip."""
    return PIL.Image.frombytes("RGB", (6, 6), draw.randbytes(6 * 6 * 3)).resize(size[::-1])


SMALL = Case(size=(32, 32))
GUIDED = Case(true_cfg_scale=3.0, guidance_scale=2.5)
BATCH = GUIDED.but(
    size=(48, 96), image_size=WIDE, prompt_words=(2, 9), negative_words=4, steps=4, window=(2, 1, 3), noise_level=0.8
)
COVERING = (
    Case(),
    BATCH,
    Case(
        TALL, TALL, true_cfg_scale=1.5, guidance_scale=6.0, steps=3, window=(1, 0, 2), sde_type="cps", noise_level=0.5
    ),
    Case(size=(32, 32), guidance_scale=1.0, steps=3, sde_type="dance_sde", noise_level=1.2, prompt_words=(24,)),
)
GLANCED = 2
"""How many of those `--watch` takes through every contract before it starts on the rest."""


def drawn(seed: int, examples: int) -> list[Case]:
    """Drawn once and read by many contracts, so that each case is rolled out once."""
    from unittest.mock import patch

    import hypothesis
    from hypothesis import strategies as st
    from hypothesis.internal.conjecture import providers

    @st.composite
    def cases(draw: st.DrawFn) -> Case:
        image_size = draw(st.sampled_from([SQUARE, WIDE, TALL]))
        short_side = 16 * draw(st.integers(2, 5))
        steps = draw(st.integers(2, 5))
        window_size = draw(st.integers(1, steps - 1))
        first = draw(st.integers(0, steps - 1 - window_size))
        window = (window_size, first, draw(st.integers(first + window_size, steps - 1)))
        scales = st.sampled_from([1.0, 1.25, 2.0, 4.0, 7.5])
        return Case(
            size=(short_side * image_size[0] // min(image_size), short_side * image_size[1] // min(image_size)),
            image_size=image_size,
            prompt_words=tuple(draw(st.lists(st.integers(1, 14), min_size=1, max_size=3))),
            negative_words=draw(st.integers(0, 6)),
            true_cfg_scale=draw(scales),
            guidance_scale=draw(scales | st.none()),
            window=draw(st.just(window) | st.none()),
            steps=steps,
            sde_type=draw(st.sampled_from(["sde", "cps", "dance_sde"])),
            noise_level=draw(st.sampled_from([0.7, 0.2, 0.9])),
            seed=draw(st.integers(0, 2**31 - 4)),
        )

    found: list[Case] = []
    settings = hypothesis.settings(
        max_examples=examples + 1,
        database=None,
        deadline=None,
        derandomize=False,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )

    def collect(case: Case) -> None:
        found.append(case)

    # Hypothesis mixes in constants from whatever source is imported, so a seed would mean other cases elsewhere.
    with patch.object(providers, "_get_local_constants", getattr(providers, "Constants", None), create=True):
        hypothesis.seed(seed)(settings(hypothesis.given(cases())(collect)))()
    return found[1:]  # the first is always the simplest
