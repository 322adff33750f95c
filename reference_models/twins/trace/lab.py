"""Run a stock pipeline with one thing changed at a time, and record what its parts receive."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import PIL.Image
import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from transformers import PreTrainedTokenizerBase

from adapterkit.calls import Call, Evaluation, compare, evaluations, record_calls
from adapterkit.records import Row, Sampling
from adapterkit.reference_models.twins.areas import shrink_pixel_areas
from adapterkit.reference_models.twins.checkpoint import open_checkpoint
from adapterkit.reference_models.twins.stock import load_stock, stock_arguments

PROMPT = "promptplaceholder"
OTHER_PROMPT = "a red fox sleeps under an old oak tree, far from the town and its noise"
HEIGHT, WIDTH, STEPS, FRAMES = 64, 128, 3, 5
TOLERANCE = 1e-5


class Unsupported(Exception):
    """The pipeline does something that no profile describes. The message continues the sentence "It ..."."""


class Failed(Unsupported):
    """The pipeline raised."""


class _ScheduleSet(Exception):
    """Ends a run whose schedule is all that matters."""


@dataclass(frozen=True)
class Step:
    calls: list[Call]
    velocity: torch.Tensor
    timestep: torch.Tensor
    sample: torch.Tensor
    result: torch.Tensor

    @property
    def branches(self) -> list[Evaluation]:
        return evaluations(self.calls)


@dataclass(frozen=True)
class Tokenization:
    tokenizer: Any
    text: str
    options: dict[str, Any]


@dataclass
class Run:
    steps: list[Step] = field(default_factory=list)
    tokenizations: list[Tokenization] = field(default_factory=list)
    mu: float | None = None
    sigma_min: float = 0.0
    sigmas: torch.Tensor = field(default_factory=lambda: torch.empty(0))

    @property
    def first(self) -> dict[str, Any]:
        """The arguments of the first transformer call."""
        return self.steps[0].calls[0].arguments


def same(expected: Any, actual: Any) -> bool:
    if isinstance(expected, list) and isinstance(actual, list):
        return len(expected) == len(actual) and all(map(same, expected, actual))
    return compare("", expected, actual, TOLERANCE) is None


@functools.cache
def _image(height: int, width: int, seed: int) -> PIL.Image.Image:
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


class Lab:
    def __init__(self, twin: Path, pipeline: str, edit: bool) -> None:
        self.checkpoint = open_checkpoint(str(twin), weights=True)
        self.pipeline = load_stock(twin, pipeline)
        shrink_pixel_areas()
        models = [name for name in self.checkpoint.models if name.startswith("transformer")]
        if "transformer" not in models:
            raise Unsupported("has no component named transformer")
        if len(models) > 1:
            raise Unsupported(f"shares the denoising between several experts ({', '.join(models)})")
        if not isinstance(self.pipeline.scheduler, FlowMatchEulerDiscreteScheduler):
            raise Unsupported(f"uses {type(self.pipeline.scheduler).__name__}, not a flow-matching Euler scheduler")
        calls = [vars(base)["__call__"] for base in type(self.pipeline).__mro__[::-1] if "__call__" in vars(base)]
        parameters = [each for call in calls for each in inspect.signature(call).parameters.values()]
        self.defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
        length = self.defaults.get("max_sequence_length") or Sampling.max_sequence_length
        self.sampling = Sampling(HEIGHT, WIDTH, FRAMES, STEPS, max_sequence_length=length)
        """The settings of the plain run, against which the others vary one thing."""
        self.images: tuple[tuple[int, int], ...] = ((HEIGHT, WIDTH),)
        if not edit or "image" not in self.arguments():
            self.images = ()
        self._runs: dict[object, Run] = {}

    def arguments(
        self,
        prompt: str = PROMPT,
        negative_prompt: str | None = None,
        images: tuple[tuple[int, int], ...] | None = None,
        **settings: Any,
    ) -> dict[str, Any]:
        """`images` gives each condition image's height and width."""
        pictures = tuple(_image(*size, seed) for seed, size in enumerate(self.images if images is None else images))
        row = Row(prompt, negative_prompt, pictures)
        return stock_arguments(self.pipeline, row, replace(self.sampling, **settings))

    def run(self, schedule_only: bool = False, **changes: Any) -> Run:
        """Run with `changes` to the plain run's `arguments`."""
        key = schedule_only, self.sampling, frozenset(changes.items())
        if key not in self._runs:
            self._runs[key] = self._record(self.arguments(**changes), schedule_only)
        return self._runs[key]

    def _record(self, arguments: dict[str, Any], schedule_only: bool) -> Run:
        run, scheduler = Run(), self.pipeline.scheduler

        def on_schedule(given: dict[str, Any], _: Any) -> None:
            run.mu, run.sigma_min, run.sigmas = given.get("mu"), scheduler.sigma_min, scheduler.sigmas.clone()
            if schedule_only:
                raise _ScheduleSet

        def on_step(given: dict[str, Any], result: Any) -> None:
            tensors = given["model_output"], given["timestep"], given["sample"], result[0]
            run.steps.append(Step(list(calls), *(torch.as_tensor(tensor).clone() for tensor in tensors)))
            calls.clear()

        def on_text(given: dict[str, Any], _: Any) -> None:
            texts = [given["text"]] if isinstance(given["text"], str) else given["text"]
            run.tokenizations += [Tokenization(given["self"], text, given) for text in texts]

        with (
            record_calls(self.pipeline.transformer) as calls,
            _watch(scheduler, "set_timesteps", on_schedule),
            _watch(scheduler, "step", on_step),
            _watch(PreTrainedTokenizerBase, "__call__", on_text),
            torch.no_grad(),
        ):
            try:
                with suppress(_ScheduleSet):
                    self.pipeline(**{**arguments, "output_type": "latent"}, generator=torch.Generator())
            except Exception as error:
                raise Failed(f"fails on a tiny twin ({type(error).__name__}: {error})") from error
        if not schedule_only and not (run.steps and all(step.calls for step in run.steps)):
            raise Unsupported("does not call its transformer and its scheduler once in every step")
        return run


@contextmanager
def _watch(owner: Any, name: str, observe: Callable[[dict[str, Any], Any], None]) -> Iterator[None]:
    """Show `observe` the named arguments and the result of each call of a method."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def watched(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        observe(inspect.signature(method).bind(*args, **kwargs).arguments, result)
        return result

    with patch.object(owner, name, watched):
        yield
