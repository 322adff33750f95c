"""An autoregressive stage scores the tokens that it sampled, as the stock model would."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch

from adapterkit.calls import compare
from adapterkit.contracts.definition import NotApplicable, Violation, contract
from adapterkit.contracts.properties import require_same
from adapterkit.contracts.trial import TOLERANCE
from adapterkit.contracts.unirl import UNIRL
from adapterkit.contracts.unirl.probes import LanguageProbe, language_probe

if TYPE_CHECKING:
    from adapterkit.contracts.subject import Subject

SAMPLINGS: tuple[dict[str, Any], ...] = (
    {"temperature": 1.0},
    {"temperature": 1.3},
    {"temperature": 0.7, "top_p": 0.8, "top_k": 3},
    {"temperature": 0.0},
)


def _responses(part: Any) -> list[list[int]]:
    return [tokens.tolist() for tokens in part.segment.tokens.split(part.segment.lengths.tolist())]


def _cut_short(probe: LanguageProbe) -> int:
    """A token that, as a stop token, ends the first row early."""
    return _responses(probe.part())[0][:3][-1]


@contract(
    "ar-replay-parity",
    remedy="On both sides: pad prompts on the left, count positions from the mask, and take log-probabilities after "
    "the temperature and before top-k and top-p.",
    after=("shared-module", "conditions-round-trip"),
    hosts=UNIRL,
)
def ar_replay_parity(subject: Subject) -> None:
    """Replay returns the log-probabilities of `autoregress`, at any temperature and under padding.

    Any gap is taken for a change of policy, and is clipped or trained on.
    """
    probe = language_probe(subject)
    stopping: dict[str, Any] = {"stop_token_id": _cut_short(probe)}
    for params in (*SAMPLINGS, stopping):
        if difference := probe.replay_gap(probe.part(**params)):
            evidence = f"prompts of unequal length, {params}\n{difference}"
            raise Violation("replay's log-probabilities are not the rollout's", evidence, probe.runtime.stage.replay)


@contract(
    "ar-reference",
    remedy="Pass the attention mask and positions that skip the padding, and apply the request's temperature.",
    after=("ar-replay-parity",),
    hosts=UNIRL,
)
@torch.no_grad()
def ar_reference(subject: Subject) -> None:
    """The stored log-probabilities are those that the stock transformers model gives each row on its own.

    Rollout and replay can agree with each other and both attend to padding, or both ignore the temperature.
    """
    from transformers import AutoModelForCausalLM

    probe, device = language_probe(subject), subject.setup.device
    part = probe.part()
    prompt = next((each for each in part.conditions.values() if hasattr(each, "input_ids")), None)
    if prompt is None:
        raise NotApplicable("no condition holds `input_ids`")
    stock = AutoModelForCausalLM.from_pretrained(probe.runtime.checkpoint, dtype=torch.float32).to(device)
    expected = []
    for ids, mask, response in zip(prompt.input_ids, prompt.attention_mask, _responses(part), strict=True):
        row = torch.tensor([*ids[mask.bool()].tolist(), *response], device=device)
        logits = stock(row[None]).logits[0, -len(response) - 1 : -1] / part.sampling_params.temperature
        expected.append(logits.log_softmax(-1)[range(len(response)), response])
    difference = compare("log_prob", torch.cat(expected), part.segment.log_probs, TOLERANCE)
    require_same(difference, "the log-probabilities are not the stock model's", probe.runtime.stage.autoregress)


@contract(
    "stop-tokens",
    remedy="End each row with its first stop token: the tokenizer's end token or `sampling_params.stop_token_id`.",
    after=("ar-replay-parity",),
    hosts=UNIRL,
)
def stop_tokens(subject: Subject) -> None:
    """A response ends with its first stop token, which is scored, while the other rows go on.

    Tokens after it are trained on although no reward reads them, and a model whose stop is not scored unlearns it.
    """
    probe = language_probe(subject)
    free, stop = _responses(probe.part()), _cut_short(probe)
    expected = [tokens[: tokens.index(stop) + 1] if stop in tokens else tokens for tokens in free]

    def require_stop(kind: str, part: Any) -> None:
        where = probe.runtime.stage.autoregress
        # The rows that go on may draw other tokens, once a finished row takes no more random numbers.
        first, *others = _responses(part)
        if first != expected[0] or any(stop in tokens[:-1] for tokens in others):
            evidence = f"with stop token {stop}: expected {expected}, got {[first, *others]}"
            raise Violation(f"a response does not end with {kind}", evidence, where)
        if any(len(tokens) <= len(first) < len(wanted) for tokens, wanted in zip(others, expected[1:], strict=True)):
            raise Violation("one row's stop token ends the other rows too", where=where)
        require_same(probe.replay_gap(part), "with rows of unequal length, replay is not the rollout", where)

    if tokenizer := getattr(probe.runtime.bundle, "tokenizer", None):
        own, tokenizer.eos_token_id = tokenizer.eos_token_id, stop
        try:
            with patch.object(probe.runtime.module.generation_config, "eos_token_id", stop):
                require_stop("the tokenizer's end token", probe.on(probe.runtime.with_pipeline_settings()).part())
        finally:
            tokenizer.eos_token_id = own
    require_stop("the request's `stop_token_id`", probe.part(stop_token_id=stop))
