"""What a twin's few small requests would hide: real image sizes, and a run of many requests."""

from __future__ import annotations

import gc
import itertools
import math
from functools import partial

import torch

from adapterkit.calls import compare
from adapterkit.contracts.cases import SMALL, Case
from adapterkit.contracts.definition import VERL_OMNI, NotApplicable, Violation, contract
from adapterkit.contracts.opening import opening
from adapterkit.contracts.properties import for_cases, require_same
from adapterkit.contracts.refusals import is_refusal, note_refusal
from adapterkit.contracts.trial import SIGMA_TOLERANCE, Trial

REAL_SETTINGS = (((512, 512), 10), ((1536, 1536), 50))
"""Sizes and steps. Schedulers draw their shift through 256 and 4,096 tokens, and these lie between and beyond."""
LARGEST_CACHE = 128
"""A history or a cache that is full after so many requests is no leak."""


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
    values_for_each_pixel = trial.rollout.latents[0, 0].numel() / math.prod(trial.case.size)
    is_compared = False
    for size, steps in REAL_SETTINGS:
        large = trial.subject.trial(trial.case.but(size=size, steps=steps))
        name = "{}x{} in {} steps".format(*size, steps)
        try:
            rollout = opening(trial.policy.rollout_module, large.roll_out)
            large.policy.sigmas(large.sampling)
        except Exception as error:
            if not is_refusal(error, trial.subject):
                raise
            note_refusal(trial.subject, name, error)
            continue
        if rollout is None or rollout.sigmas is None:
            raise NotApplicable("the rollout sets up no Euler scheduler before its first step")
        # With fewer values, the condition image has set the size.
        if rollout.evaluation.latent_input.numel() >= values_for_each_pixel * math.prod(size):
            _require_one_schedule(large, rollout.sigmas, f"sigmas at {name}")
            is_compared = True
    if not is_compared:
        raise NotApplicable("the rollout does not sample at the real sizes that were asked for")


def _require_one_schedule(trial: Trial, rollouts: torch.Tensor, name: str) -> None:
    subject, where = trial.subject, trial.subject.training_code("set_timesteps")
    difference = compare(name, rollouts, trial.sigmas, SIGMA_TOLERANCE)
    require_same(difference, "at a real size, training's sigmas are not the rollout's", where)
    departures = []
    for pipeline, run in subject.stock.samplers():
        stock = opening(pipeline.transformer, partial(run, trial.rows[0], trial.sampling))
        departures.append(compare(name, stock and stock.sigmas, trial.sigmas, SIGMA_TOLERANCE))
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
