"""The sigmas: find the rule that gives the pipeline's own, at small and at real sizes."""

import inspect
import re
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from adapterkit.reference_models.twins.profile import Schedule
from adapterkit.reference_models.twins.trace.lab import HEIGHT, WIDTH, Lab, Run, Unsupported, same

CASES = ((HEIGHT, WIDTH, 3), (HEIGHT, WIDTH, 28), (512, 768, 10), (1536, 1536, 50))
"""Height, width and steps."""


def trace_schedule(lab: Lab, token_pixels: int, size_is_fixed: bool) -> Schedule:
    runs = {
        (height * width // token_pixels**2, steps): lab.run(
            schedule_only=True, height=height, width=width, num_inference_steps=steps
        )
        for height, width, steps in (CASES[:2] if size_is_fixed else CASES)
    }
    scheduler = lab.pipeline.scheduler
    mu = next((rule for rule, function in _mu_rules(lab) if _explains(function, runs)), None)
    if mu is None:
        raise Unsupported("shifts its sigmas by a mu that is no known function of the token count and the steps")
    is_replaced = lab.checkpoint.components["scheduler"].class_name != type(scheduler).__name__
    shift_key = "flow_shift" if is_replaced else None
    sigma_min = next(iter(runs.values())).sigma_min
    for sigmas, lowest in (("scheduler", None), ("linear", None), ("scheduler", sigma_min)):
        schedule = Schedule.model_validate({"sigmas": sigmas, "sigma_min": lowest, "mu": mu, "shift_key": shift_key})
        if all(same(run.sigmas, _sigmas(schedule, scheduler, steps, run.mu)) for (_, steps), run in runs.items()):
            return schedule
    raise Unsupported("has a sigma schedule that is neither evenly spaced nor its scheduler's own")


def _mu_rules(lab: Lab) -> Iterator[tuple[str | float, Any]]:
    """Each candidate for `Schedule.mu`, with the function of tokens and steps that it stands for."""
    config = lab.pipeline.scheduler.config
    slope = (config.max_shift - config.base_shift) / (config.max_image_seq_len - config.base_image_seq_len)
    yield "none", lambda tokens, steps: None
    yield "line", lambda tokens, steps: config.base_shift + slope * (tokens - config.base_image_seq_len)
    for base in type(lab.pipeline).__mro__:
        for name, function in vars(sys.modules[base.__module__]).items():
            is_candidate = inspect.isfunction(function) and re.search("(^|_)(mu|shift)(_|$)", name)
            if is_candidate and len(inspect.signature(function).parameters) == 2:
                yield f"{base.__module__}:{name}", function
    if (constant := lab.run().mu) is not None:
        yield float(constant), lambda tokens, steps: constant


def _explains(function: Any, runs: dict[tuple[int, int], Run]) -> bool:
    pairs = [(function(*case), run.mu) for case, run in runs.items()]
    return all(mine is given if None in (mine, given) else abs(mine - given) < 1e-9 for mine, given in pairs)


def _sigmas(schedule: Schedule, stock: Any, steps: int, mu: float | None) -> Any:
    scheduler = type(stock).from_config(stock.config)
    if schedule.sigma_min is not None:
        scheduler.sigma_min = schedule.sigma_min
    sigmas = np.linspace(1, 1 / steps, steps) if schedule.sigmas == "linear" else None
    scheduler.set_timesteps(steps, sigmas=sigmas, mu=mu)
    return scheduler.sigmas
