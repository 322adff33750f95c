"""A chat stage encodes the conversation that UniRL's shared rules compose, and no other."""

from __future__ import annotations

from itertools import groupby
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from adapterkit.contracts.definition import NotApplicable, Violation, contract
from adapterkit.contracts.unirl import UNIRL
from adapterkit.contracts.unirl.probes import LanguageProbe, language_probe

if TYPE_CHECKING:
    from adapterkit.contracts.subject import Subject

Message = tuple[str, str]
"""(role, text)"""

DEFAULT, GIVEN, QUESTION = ("system", "Be brief."), ("system", "Answer in French."), ("user", "Why?")
DIALOGUE = [("user", "Look."), ("user", "What is it?"), ("assistant", "A cat."), ("user", "Sure?"), ("user", "Say so.")]


def _composed(probe: LanguageProbe, turns: list[Message]) -> list[dict[str, Any]]:
    """The messages that the package gives to the chat template."""
    from transformers import PreTrainedTokenizerBase as Tokenizer

    with patch.object(
        Tokenizer, "apply_chat_template", autospec=True, side_effect=Tokenizer.apply_chat_template
    ) as chat:
        probe.part(turns=[(role, [text]) for role, text in turns], max_new_tokens=1)
    if not chat.called:
        raise NotApplicable("the package uses no chat template")
    messages = chat.call_args.args[1] if chat.call_args.args[1:] else chat.call_args.kwargs["conversation"]
    return list(messages[0] if isinstance(messages[0], list) else messages)


def _text(message: dict[str, Any]) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(block["text"] for block in content)


def _by_role(messages: list[Message]) -> list[Message]:
    """Neighbours of one role joined, and without whitespace, since a join may add some."""
    groups = groupby(messages, key=lambda message: message[0])
    return [(role, "".join(word for _, text in group for word in text.split())) for role, group in groups]


@contract(
    "system-rule",
    remedy="Compose the messages with `build_text_messages(turns, system_instruction)`, or with `system_prefix`.",
    after=("shared-module",),
    hosts=UNIRL,
)
def system_rule(subject: Subject) -> None:
    """The configured system instruction is a default: a system turn in the data replaces it.

    With both, the trainside engine samples from another prompt than UniRL's other engines do.
    """
    probe = language_probe(subject)
    for default in (None, DEFAULT) if probe.runtime.pipeline_takes("system_instruction") else (None,):
        configured = probe.on(probe.runtime.with_pipeline_settings(system_instruction=default and default[1]))
        for given in ([], [GIVEN]):
            expected = given or ([default] if default else [])
            messages = _composed(configured, [*given, QUESTION])
            found = [(message["role"], _text(message)) for message in messages if message["role"] == "system"]
            if found != expected:
                evidence = f"configured {default}, in the data {given}: expected {expected}, got {found}"
                raise Violation(
                    "the conversation has the wrong system message", evidence, probe.runtime.classes.pipeline
                )


@contract(
    "conversation-order",
    remedy="Compose with `build_text_messages` or `build_vision_messages`, and let the chat stage only encode.",
    after=("system-rule",),
    hosts=UNIRL,
)
def conversation_order(subject: Subject) -> None:
    """Every turn reaches the chat template, in order and in its role. Turns made of blocks are grouped by role.

    UniRL's text rule keeps neighbouring turns of one role apart, and its vision rule makes them one message.
    """
    probe = language_probe(subject)
    messages = [message for message in _composed(probe, DIALOGUE) if message["role"] != "system"]
    found, where = [(message["role"], _text(message)) for message in messages], probe.runtime.classes.pipeline
    if _by_role(found) != _by_role(DIALOGUE):
        raise Violation("a turn is added, dropped or moved", f"expected {DIALOGUE}\ngot      {found}", where)
    if not isinstance(messages[0]["content"], str) and len(found) != len(_by_role(found)):
        raise Violation("consecutive turns of one role are not grouped", str(found), where)
