"""Find the chat template and tokenizers with which the host sends the very ids that the pipeline would make."""

import json
import re
from dataclasses import replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from adapterkit.records import ExtraTokenizer, Recipe
from adapterkit.reference_models.twins.profile import Prompt
from adapterkit.reference_models.twins.trace.arguments import Text
from adapterkit.reference_models.twins.trace.lab import PROMPT, Lab, Tokenization, Unsupported

PROBE = "  A Cat,\n on  MARS: it's \"OPEN 24\" or 'shut' "
SYSTEM = "systemplaceholder"
CONTENT = 'messages[-1]["content"]'
CLEANINGS = [spaces + case for case in ("", " | lower") for spaces in ("", " | trim", '.split() | join(" ")')]
# Puts SEPARATOR around each character of a quotation. An apostrophe between two letters is no quotation mark.
SPELL_QUOTATIONS = (
    "{% set text = " + CONTENT + " %}{% set quote = namespace(end=-1) %}"
    """{% set closers = {"'": "'", '"': '"', "\\u2018": "\\u2019", "\\u201c": "\\u201d"} %}"""
    """{% set latin = "abcdefghijklmnopqrstuvwxyz" | list %}"""
    """{% set marks %}{% for c in text %}{{ "_" if c == "'" and (loop.previtem or "") | lower in latin """
    """and (loop.nextitem or "") | lower in latin else c }}{% endfor %}{% endset %}"""
    "{% for c in marks %}{% set end = marks.find(closers[c], loop.index) if c in closers else -1 %}"
    "{% if loop.index0 > quote.end and end >= 0 and c not in marks[loop.index:end] %}{% set quote.end = end %}SEPARATOR"
    "{% endif %}{{ text[loop.index0] }}{% if loop.index0 <= quote.end %}SEPARATOR{% endif %}{% endfor %}"
)


def trace_route(lab: Lab, text: Text) -> tuple[Prompt, Recipe]:
    seen = _first_sight(lab)
    processor = getattr(lab.pipeline, "processor", None) if "processor.tokenizer" in seen and lab.images else None
    image_token = getattr(processor, "image_token", None)
    texts = {_collapse(each.text, image_token) for each in seen.values()}
    if len(texts) != 1:
        raise Unsupported("does not give one and the same text, holding the whole prompt, to each of its tokenizers")
    [framed] = texts
    first = next(iter(seen.values()))
    head, tail = _added_tokens(first)
    is_main = list(seen) in (["tokenizer"], ["tokenizer.tokenizer"], ["processor.tokenizer"])
    sources, extra = (dict.fromkeys(seen), {}) if is_main else _extra_tokenizers(seen)
    content, separator = _user_text_rule(lab, seen, framed, image_token)
    before, after = (head + framed + tail if is_main else framed).split(PROMPT)
    recipe = _own_template(processor or first.tokenizer, before, after, image_token) if content == CONTENT else None
    if recipe is None and image_token:
        raise Unsupported("places its images in a prompt that its processor's chat template does not produce")
    template = _literal(before) + (content if separator else "{{ " + content + " }}") + _literal(after)
    prompt = Prompt(
        argument=text.argument,
        mask_argument=text.mask_argument,
        as_list=text.as_list,
        tokenizers=sources,
        image_token=image_token,
        separator_token=separator,
    )
    return prompt, replace(recipe or Recipe(chat_template=template), extra_tokenizers=extra)


def _first_sight(lab: Lab) -> dict[str, Tokenization]:
    """The first call in which each tokenizer meets the prompt, by the tokenizer's place in the pipeline."""
    paths = {}
    for name, component in lab.pipeline.components.items():
        is_tokenizer = isinstance(component, PreTrainedTokenizerBase)
        paths[id(component if is_tokenizer else getattr(component, "tokenizer", None))] = (
            name if is_tokenizer else f"{name}.tokenizer"
        )
    seen: dict[str, Tokenization] = {}
    for each in lab.run().tokenizations:
        if each.text.count(PROMPT) == 1 and id(each.tokenizer) in paths:
            seen.setdefault(paths[id(each.tokenizer)], each)
    return dict(sorted(seen.items()))


def _collapse(text: str, image_token: str | None) -> str:
    return re.sub(f"({re.escape(image_token)})+", r"\1", text) if image_token else text


def _added_tokens(seen: Tokenization) -> tuple[str, str]:
    """The special tokens that the tokenizer puts before and after the text. A chat template has to spell them out."""
    adds = seen.options.get("add_special_tokens", True)
    encoded = seen.tokenizer(PROMPT, add_special_tokens=adds, return_special_tokens_mask=True)
    tokens, special = seen.tokenizer.convert_ids_to_tokens(encoded["input_ids"]), encoded["special_tokens_mask"]
    return "".join(tokens[: special.index(0)]), "".join(tokens[len(tokens) - special[::-1].index(0) :])


def _extra_tokenizers(seen: dict[str, Tokenization]) -> tuple[dict[str, str | None], dict[str, ExtraTokenizer]]:
    """One for each vocabulary, named after its class as VeRL-Omni's own recipes do."""
    sources: dict[str, str | None] = {}
    extra: dict[str, ExtraTokenizer] = {}
    vocabularies: dict[str, object] = {}
    for path, each in seen.items():
        if not each.options.get("add_special_tokens", True) and any(_added_tokens(replace(each, options={}))):
            raise Unsupported(f"runs {path} without the special tokens that the host's extra tokenizers always add")
        folder, vocabulary = path.partition(".")[0], (each.tokenizer.get_vocab(), each.options.get("max_length"))
        name = re.sub("Tokenizer(Fast)?$", "", type(each.tokenizer).__name__).lower()
        name = name if vocabularies.setdefault(name, vocabulary) == vocabulary else folder
        extra.setdefault(name, ExtraTokenizer(folder, each.options.get("max_length")))
        sources[path] = name
    return sources, extra


def _user_text_rule(
    lab: Lab, seen: dict[str, Tokenization], framed: str, image_token: str | None
) -> tuple[str, str | None]:
    """What the pipeline does to the user's text, as Jinja, and the separator token if it tokenizes in pieces."""
    tokenizer = next(iter(seen.values())).tokenizer
    tokenized = [_collapse(each.text, image_token) for each in lab.run(prompt=PROBE).tokenizations]

    def render(template: str) -> str:
        messages = [{"role": "user", "content": PROBE}]
        return str(tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False))

    for cleaning in CLEANINGS:
        if tokenized.count(framed.replace(PROMPT, render("{{ " + CONTENT + cleaning + " }}"))) >= len(seen):
            return CONTENT + cleaning, None
    if separator := tokenizer.pad_token:
        template = SPELL_QUOTATIONS.replace("SEPARATOR", _literal(separator))
        pieces = list(filter(None, render(template).split(separator)))
        if framed == PROMPT and tokenized[: len(pieces)] == pieces:
            return template, separator
    raise Unsupported("rewrites the prompt before it tokenizes it, by more than tidying its spaces or its case")


def _own_template(encoder: Any, before: str, after: str, image_token: str | None) -> Recipe | None:
    """A recipe under which the checkpoint's own chat template gives the text, if there is one."""
    if not getattr(encoder, "chat_template", None):
        return None

    def render(system: str | None, content: Any) -> str:
        messages = [{"role": "system", "content": system}] * (system is not None)
        messages.append({"role": "user", "content": content})
        return str(encoder.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))

    for system in (None, SYSTEM):
        opening, _, closing = render(system, PROMPT).partition(PROMPT)
        pattern = re.escape(opening).replace(SYSTEM, "(?P<system>.*)") + ("(?P<label>.*)" if image_token else "")
        if closing == after and (match := re.fullmatch(pattern, before, re.DOTALL)):
            found = match.groupdict()
            if image_token:
                image = render(system, [{"type": "image"}]).removeprefix(opening).removesuffix(closing)
                found["label"] = found["label"].replace(image, "<image>").replace("1", "{n}")
            return Recipe(system_message=found.get("system"), image_label=found.get("label", ""))
    return None


def _literal(text: str) -> str:
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}" if text else ""
