"""Run a sampler only up to its first transformer call, at sizes where the rest would take too long."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import wraps
from typing import Any
from unittest.mock import patch

import torch

from adapterkit.calls import Evaluation, call_of


@dataclass(frozen=True)
class Opening:
    sigmas: torch.Tensor | None
    """None if no Euler scheduler was set up by then."""
    evaluation: Evaluation
    """The first sample's arguments. Its output is empty."""


class _Opened(BaseException):
    """Not an `Exception`, so that no pipeline catches it."""


def opening(transformer: torch.nn.Module, sample: Callable[[], object]) -> Opening | None:
    """None if `sample` never calls the transformer."""
    from diffusers import FlowMatchEulerDiscreteScheduler as Euler

    schedulers, first_calls, set_timesteps = [], [], Euler.set_timesteps

    @wraps(set_timesteps)
    def recorded(scheduler: Any, *args: Any, **kwargs: Any) -> None:
        schedulers.append(scheduler)
        set_timesteps(scheduler, *args, **kwargs)

    def stop(module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        first_calls.append(call_of(module, args, kwargs, torch.empty(64, 0)))
        raise _Opened

    with (
        patch.object(Euler, "set_timesteps", recorded),
        transformer.register_forward_pre_hook(stop, with_kwargs=True),
        suppress(_Opened),
    ):
        sample()
    if not first_calls:
        return None
    sigmas = schedulers[-1].sigmas.cpu() if schedulers else None
    return Opening(sigmas, first_calls[0].evaluations()[0])
