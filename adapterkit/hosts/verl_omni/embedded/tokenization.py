"""Load tokenizers and processors, and render chats with them, by verl's rules."""

import warnings
from typing import Any

from transformers import AutoConfig, AutoProcessor, AutoTokenizer

_SUPPORTED_PROCESSORS = {
    "Gemma4Processor",
    "Glm4vImageProcessor",
    "MllamaProcessor",
    "Qwen2VLProcessor",
    "Qwen2_5_VLProcessor",
    "Qwen3VLProcessor",
}


def load_tokenizer(path: str, trust_remote_code: bool) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=trust_remote_code, use_fast=True)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def load_processor(path: str, trust_remote_code: bool) -> Any:
    """None unless verl knows the processor's class and a model's `config.json` lies beside it."""
    try:
        processor = AutoProcessor.from_pretrained(path, trust_remote_code=trust_remote_code)
        if type(processor).__name__ not in _SUPPORTED_PROCESSORS:
            return None
        processor.config = AutoConfig.from_pretrained(path, trust_remote_code=trust_remote_code)
    except Exception as error:
        warnings.warn(f"Going on without the processor in {path}: {error}", stacklevel=1)
        return None
    return processor


def normalize_token_ids(tokenized_output: Any) -> list[int]:
    """One flat list of ids, from whatever a tokenizer returned for one text."""
    if isinstance(tokenized_output, dict):
        ids = tokenized_output.get("input_ids", tokenized_output)
    else:
        ids = getattr(tokenized_output, "input_ids", tokenized_output)
    if hasattr(ids, "tolist"):
        ids = ids.tolist()
    if not isinstance(ids, list | tuple):
        raise TypeError(f"Expected a list of token ids, got {ids!r}.")
    if len(ids) == 1 and isinstance(ids[0], list | tuple):
        ids = ids[0]
    try:
        return [int(token) for token in ids]
    except (TypeError, ValueError) as error:
        raise TypeError(f"Token ids must be integers: {error}") from error


def apply_chat_template(
    processor: Any,
    messages: list[dict[str, Any]],
    *,
    tokenize: bool = True,
    add_generation_prompt: bool = True,
    tools: Any = None,
    return_dict: bool = False,
    **kwargs: Any,
) -> Any:
    def render(chat: list[dict[str, Any]], prompt: bool) -> Any:
        return processor.apply_chat_template(
            chat, tokenize=tokenize, add_generation_prompt=prompt, tools=tools, return_dict=return_dict, **kwargs
        )

    try:
        return render(messages, add_generation_prompt)
    except Exception:
        # Some templates refuse a chat with no user turn: lead with an empty one, then cut it off.
        opening = [{"role": "user", "content": [{"type": "text", "text": ""}]}]
        prefix, whole = render(opening, False), render(opening + messages, add_generation_prompt)
    if not tokenize:
        return whole[len(prefix) :]
    start = len(normalize_token_ids(prefix))
    if not return_dict:
        return normalize_token_ids(whole)[start:]
    per_token = whole.keys() & {"input_ids", "attention_mask", "mm_token_type_ids"}
    return {**whole, **{key: whole[key][:, start:] for key in per_token}}
