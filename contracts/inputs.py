"""Each input of a request counts, and nothing of the request before it does."""

from __future__ import annotations

import torch

from adapterkit.contracts.cases import GUIDED
from adapterkit.contracts.definition import NotApplicable, Violation, contract
from adapterkit.contracts.mismatches import rollout_against_stock
from adapterkit.contracts.properties import for_cases
from adapterkit.contracts.trial import Trial

VARIED = [GUIDED.but(size=(32, 32), negative_words=2, vary=part) for part in ("prompt", "image", "negative")]


def _unvaried(trial: Trial) -> Trial:
    """The trial of the same case without its one varied input, rolled out first."""
    if trial.case.vary is None:
        raise NotApplicable("the case varies nothing")
    if trial.case.vary == "image":
        trial.subject.needs_images()
    usual = trial.subject.trial(trial.case.but(vary=None))
    usual.roll_out()
    return usual


@contract(
    "request-isolation",
    remedy="Keep nothing from one request for the next, or put every input, pixels too, in the cache's key.",
    after=("rollout-parity",),
)
@for_cases(*VARIED)
def request_isolation(trial: Trial) -> None:
    """A request that differs from the last in just its prompt, negative prompt or image gets nothing of the last's.

    A cache that is keyed on too little is right in every test whose requests differ in everything.
    """
    usual = _unvaried(trial)
    if (found := rollout_against_stock(trial)) and not rollout_against_stock(usual):
        message = f"after a request with another {trial.case.vary}, the rollout is not the stock pipeline's"
        raise Violation(message, str(found[0]), trial.subject.rollout_code)


@contract(
    "inputs-matter",
    remedy="Find where the input is dropped or cached. If the stock pipeline ignores it too, use livelier weights.",
    after=("request-isolation",),
)
@for_cases(*VARIED[:2])
def inputs_matter(trial: Trial) -> None:
    """The prompt's first word and the condition image each move the result.

    If they do not, the comparisons with the stock pipeline say nothing about them.
    """
    if torch.equal(_unvaried(trial).rollout.latents, trial.rollout.latents):
        name = "the condition image" if trial.case.vary == "image" else "the prompt's first word"
        raise Violation(f"{name} makes no difference to the rollout", where=trial.subject.rollout_code)
