"""The engine owns the schedule."""

from __future__ import annotations

from types import SimpleNamespace
from typing import TYPE_CHECKING
from unittest.mock import patch

import torch

from adapterkit.calls import compare
from adapterkit.contracts import rollout
from adapterkit.contracts.cases import WIDE, Case
from adapterkit.contracts.definition import NotApplicable, Violation, contract
from adapterkit.contracts.properties import for_cases, require_same
from adapterkit.contracts.trial import SIGMA_TOLERANCE, Trial
from adapterkit.contracts.unirl import UNIRL
from adapterkit.contracts.unirl.probes import diffusion_probe, require_error

if TYPE_CHECKING:
    from adapterkit.contracts.subject import Subject

IRREGULAR = (0.97, 0.81, 0.74, 0.22, 0.0)
"""No shift of an even schedule gives these."""


@contract(
    "sigmas-required",
    remedy="Raise ValueError in `generate` when `sigmas` is None, and in `diffuse` when there are not T + 1 of them.",
    after=("sigmas-verbatim",),
    hosts=UNIRL,
)
def sigmas_required(subject: Subject) -> None:
    """`generate` raises without sigmas, and on a table of the wrong length.

    A schedule that the pipeline makes for itself is not the one that an external engine samples on.
    """
    probe = diffusion_probe(subject)
    generate = torch.no_grad()(probe.runtime.pipeline.generate)
    missing, long = probe.request(sigmas=None), probe.request(sigmas=torch.linspace(1, 0, len(IRREGULAR) + 1))
    where = probe.runtime.pipeline.generate
    require_error(lambda: generate(missing), "`generate` runs although `sigmas` is None", where)
    require_error(lambda: generate(long), "`generate` accepts more sigmas than it has steps for", where)


@contract(
    "sigmas-verbatim",
    remedy="Step along `params.sigmas` as they are: the engine has already shifted them.",
    after=("rollout-output",),
    hosts=UNIRL,
)
def sigmas_verbatim(subject: Subject) -> None:
    """The sigmas that the engine pins are stored unchanged, and are those that each step uses.

    Shifting them again trains a sampler that nobody runs, with the ratio at 1.
    """
    probe, sigmas = diffusion_probe(subject), torch.tensor(IRREGULAR)
    usual, where = subject.trial(probe.case), probe.runtime.stage.diffuse
    pinned, policy = Trial(subject, probe.case, probe.policy), SimpleNamespace(compute_sigma=lambda **_: sigmas.clone())
    with patch.object(probe.runtime.pipeline, "build_schedule_policy", lambda: policy, create=True):
        stored = pinned.rollout.payload.segment.sigmas
        require_same(compare("sigmas", sigmas, stored, 0), "the segment holds other sigmas than were pinned", where)
        departure = _departure_from_stock(pinned)
    if departure and not _departure_from_stock(usual):
        raise Violation("the rollout follows a schedule of its own, not the pinned one", departure.evidence, where)


def _departure_from_stock(trial: Trial) -> Violation | None:
    try:
        rollout.rollout_parity.check(trial)
        rollout.sde_step.check(trial)
    except Violation as violation:
        return violation
    return None


@contract(
    "schedule-policy",
    remedy="Give the pipeline a `build_schedule_policy` that shifts as diffusers does, from values that it has loaded.",
    after=("schedule", "sigmas-verbatim"),
    hosts=UNIRL,
)
@for_cases(Case(size=WIDE, image_size=WIDE, steps=4))
def schedule_policy(trial: Trial) -> None:
    """A model with a dynamic shift gets diffusers' shift, and keeps one when its path is a Hub id.

    UniRL's default policy reads the scheduler's config from a local folder, and is static when there is none.
    """
    scheduler, runtime = trial.subject.stock.pipeline.scheduler, diffusion_probe(trial.subject).runtime
    if not scheduler.config.get("use_dynamic_shifting"):
        raise NotApplicable("the model's shift is static, and so is the recipe's to choose")
    where = getattr(runtime.pipeline, "build_schedule_policy", runtime.classes.pipeline)
    with patch.object(scheduler, "set_timesteps", autospec=True, side_effect=scheduler.set_timesteps) as asked:
        stock = trial.subject.stock.follow(trial, 0).own_sigmas
    # Where diffusers starts from other sigmas, UniRL's even ones under the same shift are right too.
    even = torch.linspace(1, 1 / trial.case.steps, trial.case.steps).tolist()
    scheduler.set_timesteps(sigmas=even, mu=asked.call_args.kwargs["mu"])
    if compare("sigmas", scheduler.sigmas, trial.sigmas, SIGMA_TOLERANCE):
        difference = compare("sigmas", stock, trial.sigmas, SIGMA_TOLERANCE)
        require_same(difference, "the schedule is not shifted as in diffusers", where)
    with patch.object(runtime.bundle, "pretrained_path", "organisation/model", create=True):
        policy = runtime.engine().schedule_policy
    # A package may fall back on the real model's constants, which need not be this checkpoint's.
    small, large = (policy.compute_sigma(num_inference_steps=trial.case.steps, height=n, width=n) for n in (256, 1024))
    if torch.equal(small, large):
        difference = compare("sigmas", trial.sigmas, small, SIGMA_TOLERANCE)
        require_same(difference, "with a Hub id for a path, the schedule falls back to a static shift", where)
