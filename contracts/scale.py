"""What a twin's few small requests would hide: real image sizes, and a run of many requests."""

from __future__ import annotations

import gc
import itertools
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any
from unittest.mock import patch

import torch

from adapterkit.calls import call_of, compare
from adapterkit.contracts.cases import SMALL, Case
from adapterkit.contracts.definition import VERL_OMNI, NotApplicable, Violation, contract
from adapterkit.contracts.properties import for_cases, is_refusal, require_same
from adapterkit.contracts.trial import SIGMA_TOLERANCE, Trial

REAL_SETTINGS = (((512, 512), 10), ((1536, 1536), 50))
"""Sizes and steps. Schedulers draw their shift through 256 and 4,096 tokens, and these lie between and beyond."""
LARGEST_CACHE = 128
"""A history or a cache that is full after so many requests is no leak."""


@dataclass(frozen=True)
class Opening:
    """A sampler at its first transformer call."""

    sigmas: torch.Tensor
    latent_values: int


class _Opened(BaseException):
    """Not an `Exception`, so that no pipeline catches it."""


def _opening(transformer: torch.nn.Module, sample: Callable[[], object]) -> Opening | None:
    """Stop before anything is computed at that size. None if no Euler scheduler was set up by then."""
    from diffusers import FlowMatchEulerDiscreteScheduler as Euler

    schedulers, sizes, set_timesteps = [], [], Euler.set_timesteps

    @wraps(set_timesteps)
    def recorded(scheduler: Any, *args: Any, **kwargs: Any) -> None:
        schedulers.append(scheduler)
        set_timesteps(scheduler, *args, **kwargs)

    def stop(module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        sizes.append(call_of(module, args, kwargs, torch.empty(64)).evaluations()[0].latent_input.numel())
        raise _Opened

    with (
        patch.object(Euler, "set_timesteps", recorded),
        transformer.register_forward_pre_hook(stop, with_kwargs=True),
        suppress(_Opened),
    ):
        sample()
    return Opening(schedulers[-1].sigmas.cpu(), sizes[0]) if schedulers and sizes else None


@contract(
    "real-size-schedule",
    remedy="Work the shift out as the stock pipeline does on both sides, with no clamp and no assumed size.",
    after=("schedule", "sizes"),
    hosts=VERL_OMNI,
)
@for_cases(Case())
def real_size_schedule(trial: Trial) -> None:
    """At real sizes and step counts too, both sides have the stock pipeline's sigmas.

    The shift grows with the number of tokens, of which the other cases have a few dozen.
    """
    if not getattr(trial.subject.stock.pipeline.scheduler.config, "use_dynamic_shifting", False):
        raise NotApplicable("the schedule does not depend on the size")
    for size, steps in REAL_SETTINGS:
        large = trial.subject.trial(trial.case.but(size=size, steps=steps))
        try:
            rollout = _opening(trial.policy.rollout_module, large.roll_out)
        except Exception as error:
            if is_refusal(error, trial.subject):
                continue
            raise
        asked_for = trial.rollout.latents[0, 0].numel() * math.prod(size) / math.prod(trial.case.size)
        if rollout and rollout.latent_values >= asked_for:  # otherwise the condition image sets the size
            _require_one_schedule(large, rollout.sigmas, "sigmas at {}x{} in {} steps".format(*size, steps))


def _require_one_schedule(trial: Trial, rollouts: torch.Tensor, name: str) -> None:
    subject, where = trial.subject, trial.subject.training_code("set_timesteps")
    difference = compare(name, rollouts, trial.sigmas, SIGMA_TOLERANCE)
    require_same(difference, "at a real size, training's sigmas are not the rollout's", where)
    departures = []
    for pipeline, run in subject.stock.samplers():
        stock = _opening(pipeline.transformer, partial(run, trial.rows[0], trial.sampling))
        departures.append(compare(name, stock.sigmas, trial.sigmas, SIGMA_TOLERANCE) if stock else None)
        if not departures[-1]:
            return
    require_same(departures[0], "at a real size, the sigmas are not the stock pipeline's", where)


@contract(
    "memory-growth",
    remedy="Drop what a request or a step recorded when the next begins, or bound the list that holds it.",
    after=("replay-runs",),
)
@for_cases(SMALL, shrinks=False)
def memory_growth(trial: Trial) -> None:
    """Neither side keeps more tensors with every request.

    A few megabytes for each sample fill the GPU only after hours of training.
    """
    seeds = itertools.count()

    def tensors_after(requests: int) -> int:
        for seed in itertools.islice(seeds, requests):
            with torch.no_grad():
                trial.policy.replay(trial.policy.roll_out(trial.rows, [seed], trial.sampling), 0)
        gc.collect()
        return sum(issubclass(type(each), torch.Tensor) for each in gc.get_objects())

    for requests in (1, LARGEST_CACHE):
        before = tensors_after(requests)
        if (growth := tensors_after(1) - before) <= 0:
            return
    raise Violation("every request leaves tensors behind", f"after {LARGEST_CACHE} requests, still {growth} for each")
