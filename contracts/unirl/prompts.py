"""The very strings that are encoded. A small tokenizer may give one embedding to two that a real one tells apart."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from functools import partial
from unittest.mock import patch

from adapterkit.calls import evaluations
from adapterkit.contracts.cases import GUIDED, Case
from adapterkit.contracts.definition import NotApplicable, Violation, contract
from adapterkit.contracts.mismatches import rollout_against_stock
from adapterkit.contracts.properties import for_cases
from adapterkit.contracts.trial import Trial
from adapterkit.contracts.unirl import UNIRL


def _strings_encoded(action: Callable[[], object]) -> set[str]:
    from transformers import PreTrainedTokenizerBase as Tokenizer

    with patch.object(Tokenizer, "__call__", autospec=True, side_effect=Tokenizer.__call__) as tokenize:
        action()
    texts = [call.args[1] if call.args[1:] else call.kwargs.get("text") for call in tokenize.call_args_list]
    batches = (text if isinstance(text, list | tuple) else [text] for text in texts)
    return {text for batch in batches for text in batch if isinstance(text, str)}


def _strings_for(trial: Trial, prompt: str) -> set[str]:
    rows = [dataclasses.replace(trial.rows[0], prompt=prompt)]
    return _strings_encoded(lambda: trial.policy.roll_out(rows, trial.case.seeds, trial.sampling))


@contract(
    "prompt-template",
    remedy="Copy the template byte for byte from the diffusers pipeline, indentation included, or call that pipeline.",
    after=("window-alignment", "template-constants"),
    hosts=UNIRL,
)
@for_cases(Case())
def prompt_template(trial: Trial) -> None:
    """The prompt template has diffusers' whitespace.

    The template is cut off by a fixed count of tokens, so a shorter one loses the start of the user's prompt. Other
    wording and another count show in `prompt-embeddings`.
    """
    follow = partial(trial.subject.stock.follow, trial, 0)
    follow()  # The first run also rolls the package out, whose strings would pass for the stock pipeline's.
    ours = _strings_for(trial, trial.rows[0].prompt)
    stock = _strings_encoded(follow)
    by_wording = {"".join(text.split()): text for text in stock - ours if text.strip()}
    for text in sorted(ours - stock):
        if expected := by_wording.get("".join(text.split())):
            raise Violation("the template's whitespace is not diffusers'", f"expected {expected!r}\ngot      {text!r}")


@contract(
    "empty-negative",
    remedy="With CFG on, encode the string that the model takes for no negative prompt, whitespace included.",
    after=("window-alignment",),
    hosts=UNIRL,
)
@for_cases(GUIDED)
def empty_negative(trial: Trial) -> None:
    """CFG's negative branch encodes the model's own empty prompt.

    Replay reuses the stored embeddings, so the ratio stays at 1 with any other string.
    """
    if len(trial.evaluations_at(0, 0)) < 2:
        raise NotApplicable("the rollout has no negative branch")
    empty = trial.policy.model.recipe.negative_prompt
    unguided = trial.subject.acceptance.trial(trial.case.but(true_cfg_scale=0.0, guidance_scale=0.0))
    encoded, expected = _strings_for(trial, trial.rows[0].prompt), _strings_for(unguided, empty)
    if not encoded:
        raise NotApplicable("the package calls no tokenizer of transformers")
    if not expected <= encoded and (rollout_against_stock(trial) or _stock_has_own_negative(trial)):
        negative = sorted(encoded - _strings_for(unguided, trial.rows[0].prompt))
        evidence = f"expected {sorted(expected - encoded)!r}\ngot      {negative!r}"
        raise Violation(f"the negative prompt is not the model's own {empty!r}", evidence)


def _stock_has_own_negative(trial: Trial) -> bool:
    """Where diffusers has no string for "no negative prompt", any with the usual one's embedding is as good."""
    without = copy.copy(trial)
    without.rows = [dataclasses.replace(trial.rows[0], negative_prompt=None)]
    return len(evaluations(trial.subject.stock.follow(without, 0).steps[0].calls)) > 1
