"""The request's seed, and nothing else, decides a rollout's randomness."""

from __future__ import annotations

import os
import random
from collections.abc import Iterator
from unittest.mock import patch

import numpy as np
import torch

from adapterkit.calls import compare
from adapterkit.contracts.cases import SMALL, Case
from adapterkit.contracts.definition import VERL_OMNI, NotApplicable, Violation, contract
from adapterkit.contracts.properties import for_cases, require_same
from adapterkit.contracts.trial import Trial
from adapterkit.contracts.wire import arguments_of
from adapterkit.hosts.policy import Rollout
from adapterkit.project.package import is_generated

ROOMY_WINDOW = SMALL.but(steps=7, window=(1, 0, 6))
WINDOW_DRAWS = 20
"""A fair draw takes the same of two places that often once in half a million packages."""
GPUS = 8
GROUP_SIZE = 4
RELATED = 0.3
"""A correlation that independent draws of a few hundred values do not reach."""


def _disturb_global_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@contract(
    "seed-repeats",
    remedy="Draw the starting latent, the window and every step's noise from the request's generator, and keep nothing "
    "from one request for the next.",
    after=("trajectory-shape",),
)
@for_cases(ROOMY_WINDOW)
def seed_repeats(trial: Trial) -> None:
    """One seed gives one trajectory, whatever ran before.

    Without that no run can be repeated, and validation scores move with the noise instead of with the model.
    """
    first = trial.rollout
    for disturbance in range(3):
        _disturb_global_generators(disturbance)
        again = trial.policy.roll_out(trial.rows, trial.case.seeds, trial.sampling)
        for name in ("timesteps", "latents"):
            difference = compare(name, getattr(first, name), getattr(again, name), 0)
            require_same(difference, "the same seed gives another trajectory", trial.subject.rollout_code)


@contract(
    "seed-list",
    remedy="Pass the request's generator on as it is: diffusers' randn_tensor takes one or a list.",
    after=("seed-repeats",),
    hosts=VERL_OMNI,
)
@for_cases(SMALL)
def seed_list(trial: Trial) -> None:
    """A list of generators, which the engine uses for several outputs, decides the noise as a single one does.

    A fallback for the other form tends to seed itself.
    """
    from adapterkit.hosts.verl_omni import server

    trial.roll_out()  # a refused size is tried again as another
    engine, runs = trial.subject.verl.engine, []
    for disturbance in range(2):
        _disturb_global_generators(disturbance)
        request = server.engine_request(arguments_of(trial))
        request.sampling_params.generator = [torch.Generator(engine.device).manual_seed(trial.case.seed)]
        try:
            runs.append(engine.generate([request])[0].trajectory_latents)
        except Exception as error:
            raise NotApplicable(
                f"VeRL-Omni sends no list of generators, and the rollout takes none: {error}"
            ) from error
    difference = compare("latents", runs[0], runs[1], 0)
    require_same(difference, "with a list of generators, the same seed gives other noise", trial.subject.rollout_code)


@contract(
    "seed-diversity",
    remedy="Use the request's generator, and never reseed it.",
    after=("sde-step", "replay-transition"),
)
@for_cases(Case(steps=3))
def seed_diversity(trial: Trial) -> None:
    """Each sample of a group, and each step of a sample, gets noise of its own.

    Advantages compare the samples of a group. With shared noise they explore nothing, and reward decays slowly.
    """
    group = trial.policy.roll_out(trial.rows * 2, [trial.case.seed, trial.case.seed + 1], trial.sampling)
    draws = {"the starting latent of sample 0": group.latents[0, 0].cpu()} if not trial.first_step(0) else {}
    for column in range(group.timesteps.shape[1]):
        with torch.no_grad():
            noise = group.latents[:, column + 1].cpu() - trial.policy.replay(group, column).mean.cpu()
        draws.update({f"the noise of sample {sample} at column {column}": noise[sample] for sample in range(2)})
    correlation = torch.corrcoef(torch.stack([draw.flatten() for draw in draws.values()])).triu(1).abs()
    for first, second in (correlation > RELATED).nonzero().tolist():
        evidence = f"{list(draws)[first]} and {list(draws)[second]} correlate at {correlation[first, second]:.2f}"
        raise Violation("the rollout uses the same noise twice", evidence, trial.subject.rollout_code)


@contract(
    "window-coverage",
    remedy="Draw the window's start over the whole range: both ends are allowed.",
    after=("window-alignment",),
    hosts=VERL_OMNI,
)
@for_cases(SMALL.but(steps=3, window=(1, 0, 2)), shrinks=False)
def window_coverage(trial: Trial) -> None:
    """Over seeds, training steps and GPUs, the window reaches both ends of its range.

    A step that no window ever covers is never trained.
    """
    starts = set()
    for rollout in _independent_rollouts(trial):
        starts.add(rollout.timesteps[0, 0].item())
        if len(starts) > 1:
            return
    evidence = f"all of {WINDOW_DRAWS + GPUS} windows start at timestep {starts.pop():g}"
    raise Violation(
        "of two places in its range, the window always takes the same", evidence, trial.subject.rollout_code
    )


def _independent_rollouts(trial: Trial) -> Iterator[Rollout]:
    """VeRL-Omni's adapters draw a window for each request, for each training step, or once for each GPU."""
    for draw in range(WINDOW_DRAWS):
        with patch.object(trial.policy, "global_steps", draw + 1):
            rollout = trial.policy.roll_out(trial.rows[:1], [draw], trial.sampling)
        yield rollout
    for rank in map(str, range(1, GPUS + 1)):
        with patch.dict(os.environ, LOCAL_RANK=rank, RANK=rank):
            rollout = trial.subject.open_policy().roll_out(trial.rows[:1], [0], trial.sampling)
        yield rollout


@contract(
    "group-window",
    remedy="Place the window from `sde_window_seed` and `global_steps`, not from the request's generator.",
    after=("window-alignment",),
    hosts=VERL_OMNI,
)
@for_cases(ROOMY_WINDOW)
def group_window(trial: Trial) -> None:
    """All samples of a training step share one window, in a generated package and wherever the recipe asks for it.

    With a window each, rewards spread with the window's place, and the advantages mostly measure that. A recipe asks
    for one window by using MixGRPO, or by setting `sde_window_seed`.
    """
    subject = trial.subject
    is_asked = subject.verl.algorithm == "mix_grpo" or subject.policy.model.recipe.sde_window_seed is not None
    if not is_asked and not is_generated(subject.setup.package.path):
        raise NotApplicable("the recipe does not ask for a shared window")
    starts = trial.policy.roll_out(trial.rows * GROUP_SIZE, range(GROUP_SIZE), trial.sampling).timesteps[:, 0]
    if len(starts.unique()) > 1:
        raise Violation("the samples of a group have different windows", f"they start at timesteps {starts.tolist()}")
