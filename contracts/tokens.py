"""The rollout encodes the very token ids that it was sent."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch

from adapterkit.contracts.cases import Case
from adapterkit.contracts.definition import VERL_OMNI, NotApplicable, Violation, contract
from adapterkit.contracts.properties import for_cases
from adapterkit.contracts.refusals import is_refusal, note_refusal
from adapterkit.contracts.trial import Trial
from adapterkit.contracts.wire import arguments_of

if TYPE_CHECKING:
    from adapterkit.contracts.subject import Subject


@contract(
    "token-ids",
    remedy="Run the text encoder on the ids of the request; never decode them. Give each entry of `extra_tokenizers` "
    "its encoder's `max_length`, or keep the end token when you cut.",
    after=("rollout-output",),
    hosts=VERL_OMNI,
)
@for_cases(Case(prompt_words=(6,)))
def token_ids(trial: Trial) -> None:
    """The text encoders receive the token ids that were sent.

    Decoding ids and tokenising the text again gives other ids for some prompts, so the policy sees another prompt.
    So it does when a long prompt is cut together with its end token.
    """
    trial.roll_out()
    _require_end_tokens(trial)
    policy, sent = trial.subject.verl, arguments_of(trial)
    other_row = dataclasses.replace(trial.rows[0], prompt="Zebra " + trial.rows[0].prompt)
    other = policy.agent.request(other_row, sent["sampling_params"])
    altered, marks = copy.deepcopy(sent), []
    for (tokenizer, ids), (_, other_ids) in zip(_id_lists(policy, altered), _id_lists(policy, other), strict=True):
        at = 1 + next((i for i, (a, b) in enumerate(zip(ids, other_ids, strict=False)) if a != b), len(ids))
        before = ids[at - 1 : at + 2]
        if len(before) == 3 and (stray := _stray_token(tokenizer, before)) is not None:
            ids[at] = stray
            marks.append((before, ids[at - 1 : at + 2]))
    if not marks:
        raise NotApplicable("every token of this checkpoint survives decoding and tokenising again")
    plain, strayed = _encoder_inputs(trial.subject, sent), _encoder_inputs(trial.subject, altered)
    for before, after in marks:
        if _occurs(before, plain) and not _occurs(after, strayed):
            evidence = f"the request holds {after}, which no encoder received"
            message = "the rollout decodes the ids and tokenises them again, or reuses an earlier request's"
            raise Violation(message, evidence, trial.subject.rollout_code)


def _require_end_tokens(trial: Trial) -> None:
    """Where the recipe lets a tokenizer send more ids than the pipeline takes, the rollout has to cut them."""
    policy, limit = trial.subject.verl, trial.sampling.max_sequence_length
    for name, entry in policy.agent.model_config.extra_tokenizer_map.items():
        if (entry["max_length"] or math.inf) <= limit:
            continue
        row = dataclasses.replace(trial.rows[0], prompt=trial.rows[0].prompt + " 7" * limit)
        sent = policy.agent.request(row, policy.sampling_params(trial.sampling, 0))
        *text, end = sent["extra_prompt_ids"][name]
        try:
            received = _encoder_inputs(trial.subject, sent)
        except Exception as error:
            if not is_refusal(error, trial.subject):
                raise
            note_refusal(trial.subject, f"a prompt of more than {limit} tokens", error)
            continue
        # What was cut with its end token is a mere beginning of what was sent.
        if end == entry["tokenizer"].eos_token_id and any(len(ids) > 1 and ids == text[: len(ids)] for ids in received):
            evidence = f"extra_tokenizers.{name} has max_length {entry['max_length']}; max_sequence_length is {limit}"
            raise Violation("a long prompt loses its end token", evidence, trial.subject.rollout_code)


def _id_lists(policy: Any, arguments: dict[str, Any]) -> Iterator[tuple[Any, list[int]]]:
    config = policy.agent.model_config
    yield config.tokenizer, arguments["prompt_ids"]
    for name, ids in (arguments.get("extra_prompt_ids") or {}).items():
        yield config.extra_tokenizer_map.get(name, {"tokenizer": config.tokenizer})["tokenizer"], ids


def _stray_token(tokenizer: Any, context: list[int]) -> int | None:
    """A token that, between its neighbours, does not come back from decoding and tokenising again."""
    for token in sorted(set(range(min(len(tokenizer), 2000))) - set(tokenizer.all_special_ids)):
        ids = [context[0], token, context[2]]
        again = tokenizer(tokenizer.decode(ids), add_special_tokens=False)["input_ids"]
        if token not in again:
            return token
    return None


def _encoder_inputs(subject: Subject, arguments: dict[str, Any]) -> list[list[int]]:
    from adapterkit.hosts.verl_omni import server

    engine = subject.verl.engine
    with recorded_token_ids([engine.pipeline]) as seen:
        engine.execute([engine.prepare(server.engine_request(arguments))])
    return seen


@contextmanager
def recorded_token_ids(models: Iterable[torch.nn.Module]) -> Iterator[list[list[int]]]:
    """Yield a list that gains the ids of each call to an embedding table in `models`."""
    seen: list[list[int]] = []

    def record(_: torch.nn.Module, args: tuple[torch.Tensor, ...]) -> None:
        seen.extend(ids.flatten().tolist() for ids in args[:1])

    with ExitStack() as hooks:
        for module in (module for model in models for module in model.modules()):
            if "Embedding" in type(module).__name__ and hasattr(module, "num_embeddings"):
                hooks.enter_context(module.register_forward_pre_hook(record))
        yield seen


def _occurs(part: list[int], sequences: list[list[int]]) -> bool:
    return any(ids[i : i + len(part)] == part for ids in sequences for i in range(len(ids)))
