"""The central comparison: training scores the very policy that drew the samples."""

from __future__ import annotations

import torch

from adapterkit.calls import compare
from adapterkit.contracts.definition import Violation, contract
from adapterkit.contracts.mismatches import forbid, replay_against_rollout
from adapterkit.contracts.properties import for_cases, require_same
from adapterkit.contracts.reference import in_layout
from adapterkit.contracts.trial import LOG_PROB_TOLERANCE, TOLERANCE, Trial


@contract(
    "replay-parity",
    remedy="Rebuild each call from the stored values with the rollout's timestep rule, guidance and masks, then "
    "combine the branches with its CFG rule and sign.",
    after=("replay-runs", "cfg-condition", "sde-step"),
)
@for_cases()
def replay_parity(trial: Trial) -> None:
    """Rollout and replay agree call by call: in every argument, in the output and in the log-probability.

    Any difference makes training score another policy than the one that drew the samples. Nothing crashes, and by
    default VeRL-Omni recomputes the old log-probabilities, so the ratio starts at 1 regardless.
    """
    found, code = replay_against_rollout(trial), trial.subject.training_code
    scoring = code("forward_and_sample_previous_step")
    forbid(found, "branch", "replay leaves out a CFG branch that the rollout runs", scoring)
    forbid(found, "text", "replay's `{name}`, once masked, is not the rollout's", code("prepare_model_inputs"))
    for kind in ("other", "latents", "positions"):
        forbid(found, kind, "replay's `{name}` is not the rollout's", code("prepare_model_inputs"))
    forbid(found, "output", "on equal inputs, the two sides' transformers give other outputs", code("build_module"))
    if trial.rollout.log_probs is not None:
        replayed = torch.stack([each.transition.log_prob for each in trial.replays], dim=1)
        require_same_scores(trial, replayed, "the calls agree, but replay's log-probability is not the rollout's")


def require_same_scores(trial: Trial, replayed: torch.Tensor, message: str) -> None:
    stored = trial.rollout.log_probs
    if stored is None:
        raise Violation("the rollout returns no log-probabilities although they were asked for")
    difference = compare("log_prob", stored, replayed, LOG_PROB_TOLERANCE, scale=1)
    require_same(difference, message, trial.subject.training_code("forward_and_sample_previous_step"))


@contract(
    "replay-transition",
    remedy="Use the stock CFG rule and sign, and pass the config's `noise_level` and `sde_type` to the scheduler.",
    after=("replay-parity",),
)
@for_cases()
def replay_transition(trial: Trial) -> None:
    """Replay's mean and standard deviation are those that the stock pipeline's prediction leads to.

    A log-probability averages over the whole latent and hides small faults. The KL term uses these two directly.
    """
    where = trial.subject.training_code("forward_and_sample_previous_step")
    for sample, column in trial.stored_steps():
        expected, actual = trial.expected(sample, column), trial.replays[column].transition
        place = f"sample {sample}, column {column}"
        difference = compare(f"{place}, mean", expected.mean, in_layout(actual.mean[sample], expected.mean), TOLERANCE)
        require_same(difference, "replay's mean is not where the stock prediction leads", where)
        difference = compare(f"{place}, std", torch.tensor(expected.std), actual.std[sample], TOLERANCE)
        require_same(difference, "replay's standard deviation is not that of the sampled noise", where)
