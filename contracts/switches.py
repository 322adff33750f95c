"""The engine's switches, which a user can turn on beside any adapter: each works, or is refused."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

import torch

from adapterkit.calls import compare
from adapterkit.contracts.cases import SMALL
from adapterkit.contracts.definition import VERL_OMNI, NotApplicable, Violation, contract
from adapterkit.contracts.inputs import VARIED
from adapterkit.contracts.modes import declares_stepwise, require_same_rollout, roll_out_in
from adapterkit.contracts.properties import for_cases, require_same
from adapterkit.contracts.refusals import is_refusal, note_refusal
from adapterkit.contracts.trial import LOG_PROB_TOLERANCE, TOLERANCE, Trial
from adapterkit.project.package import is_generated

if TYPE_CHECKING:
    from adapterkit.hosts.verl_omni.policy import VerlOmniPolicy


def _policy_with(trial: Trial, **switches: Any) -> VerlOmniPolicy:
    policy = cast("VerlOmniPolicy", trial.subject.open_policy())
    policy.engine_switches = switches
    return policy


@contract(
    "prompt-cache",
    remedy="Pass `encode_prompt` all that decides its result, such as the ids or a text that differs with them, and do "
    "not change what it returns in place.",
    after=("request-isolation", "seed-repeats"),
    hosts=VERL_OMNI,
)
@for_cases(VARIED[0].but(vary=None), shrinks=False)
def prompt_cache(trial: Trial) -> None:
    """With the engine's prompt cache on, every request gives what it gives without.

    The cache is keyed on the arguments of `encode_prompt`. If the ids reach it by another way, every prompt gets the
    first one's embeddings. Replay repeats those, so the ratio stays at 1.
    """
    from adapterkit.hosts.vllm import switches

    parts = ["prompt", "negative", *["image"] * (trial.policy.model.recipe.max_images > 0)]
    trials = [trial, *(trial.subject.trial(trial.case.but(vary=part)) for part in parts), trial]
    uncached = [each.rollout.latents for each in trials]
    with switches.prompt_cache(trial.subject.verl.engine) as is_cached:
        if not is_cached:
            raise NotApplicable("the pipeline has no `encode_prompt` for the engine to cache")
        for each, expected in zip(trials, uncached, strict=True):
            actual = trial.policy.roll_out(each.rows, each.case.seeds, each.sampling).latents
            request = f"with another {each.case.vary}" if each.case.vary else "that comes again"
            message = f"with the engine's prompt cache on, a request {request} gets the wrong embeddings"
            require_same(compare("latents", expected, actual, TOLERANCE), message, trial.subject.rollout_code)


@contract(
    "inherited-steps",
    remedy="In `__init__`, raise ValueError if `od_config.step_execution` is set. The engine does not read "
    "`supports_step_execution`.",
    after=("rollout-output", "seed-repeats"),
    hosts=VERL_OMNI,
)
@for_cases(SMALL, shrinks=False)
def inherited_steps(trial: Trial) -> None:
    """An adapter without step-wise execution of its own refuses `step_execution=true`, or the engine does.

    Otherwise the engine runs the step methods of the port, which take no token ids and record nothing.
    """
    from adapterkit.hosts.vllm import switches

    if declares_stepwise(trial):
        raise NotApplicable("the adapter declares step-wise execution, which `step-execution` checks")
    trial.roll_out()
    if not switches.starts_stepwise(trial.subject.verl.engine):
        return
    policy = _policy_with(trial, step_execution=True)
    try:
        if not switches.starts_stepwise(policy.engine):
            return
        stepwise = roll_out_in(Trial(trial.subject, trial.case, policy), "stepwise")
    except Exception as error:
        # The port's own complaint, such as that of a missing text, does not tell the user what to turn off.
        if not is_refusal(error, trial.subject, in_port=False):
            message = "with step_execution=true the engine starts, and then runs the port's own steps"
            raise Violation(message, f"{type(error).__name__}: {error}", trial.subject.rollout_code) from error
        note_refusal(trial.subject, "step_execution=true", error)
        return
    require_same_rollout(trial, stepwise, "with step_execution=true, the port's own steps give another result")


@contract(
    "skipped-steps",
    remedy='In `__init__`, raise ValueError unless `od_config.cache_backend` is None or "none".',
    after=("replay-parity",),
    hosts=VERL_OMNI,
)
@for_cases(SMALL.but(steps=5), shrinks=False)
def skipped_steps(trial: Trial) -> None:
    """A generated package refuses TeaCache and cache-dit, or its rollout under them can be replayed.

    They reuse an earlier step's result where training computes the step. VeRL-Omni has no setting for them, and its
    guides ask no such refusal, so a hand-written package is not held to this.
    """
    from adapterkit.hosts.vllm import switches

    if not is_generated(trial.subject.setup.package.path):
        raise NotApplicable("the package is hand-written, and no recipe turns TeaCache or cache-dit on")
    trial.replay()
    for backend, config in switches.EAGER_SKIPPING.items():
        policy = _policy_with(trial, cache_backend=backend, cache_config=config)
        try:
            if not switches.enable_cache_backend(policy.engine, trial.case.steps):
                continue
            rollout = policy.roll_out(trial.rows, trial.case.seeds, trial.sampling)
        except Exception as error:
            if not is_refusal(error, trial.subject):
                raise
            note_refusal(trial.subject, f"cache_backend={backend}", error)
            continue
        with torch.no_grad():
            scores = [trial.policy.replay(rollout, column).log_prob for column in range(rollout.timesteps.shape[1])]
        difference = compare("log_prob", rollout.log_probs, torch.stack(scores, dim=1), LOG_PROB_TOLERANCE, scale=1)
        message = f"with cache_backend={backend}, the rollout takes steps that replay cannot follow"
        require_same(difference, message, trial.subject.rollout_code)
