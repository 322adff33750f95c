"""Small tokenizers of the families' own classes, built offline."""

import string
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any

import transformers
from tokenizers.pre_tokenizers import ByteLevel

from adapterkit.reference_models.twins.families import Vocabulary

# Pipelines cut their prompt template off by a fixed count of tokens. Each of its words is one token in the real
# vocabularies, so it must be one here. The last line holds words that prompts often use.
WORDS = """
system user assistant Picture You are a helpful Describe the image by detailing color shape size texture quantity text
spatial relationships of objects and background key features input then explain how 's instruction should alter or
modify Generate new that meets requirements while maintaining consistency with original where appropriate As an caption
ing expert generate descriptive prompt based on content suitable for to model editing first analyze attributes Then
instructions clearly precisely determine given ensuring only specified parts altered all other aspects remain consistent
AI reasons about descriptions give structured responses focusing object attribution actions without speculation
make turn add in at it is red green blue black white sky cat dog house tree photo
""".split()  # noqa: SIM905
PUNCTUATION = [" (", "),", ").", "-to", "-image", "(s", "\n\n"]

QWEN_TOKENS = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
MISTRAL_TOKENS = ["[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[IMG]", "[IMG_BREAK]", "[IMG_END]"]
# Config keys that hold the id of a token, where the tokenizer has that token.
TOKEN_KEYS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_index": "[IMG]",
}
CHAT_TEMPLATES = Path(__file__).with_name("chat_templates")


def build_tokenizer(vocabulary: Vocabulary) -> Any:
    if vocabulary == "t5":
        return _t5()
    if vocabulary in ("clip", "clip-g"):
        return _clip(pad_token="!" if vocabulary == "clip-g" else "<|endoftext|>")
    tokenizer = _mistral() if vocabulary == "mistral" else _qwen()
    if vocabulary == "qwen3":
        tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = (CHAT_TEMPLATES / f"{vocabulary}.jinja").read_text(encoding="utf-8")
    return tokenizer


def with_token_ids(config: dict[str, Any], tokenizer: Any) -> dict[str, Any]:
    """An encoder's config, made to agree with `tokenizer`."""
    ids = tokenizer.get_vocab()
    # vLLM pads an embedding to a multiple of 64 rows.
    text = {"vocab_size": -(-len(ids) // 64) * 64}
    text |= {key: getattr(tokenizer, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    images = {key: ids[token] for key, token in TOKEN_KEYS.items() if token in ids}
    if "text_config" in config:
        return config | images | {"text_config": config["text_config"] | text}
    return config | text


def _qwen() -> Any:
    vocab, merges = _byte_pairs()
    return transformers.Qwen2Tokenizer(
        vocab, merges, unk_token=None, eos_token="<|im_end|>", extra_special_tokens=QWEN_TOKENS, model_max_length=131072
    )


def _mistral() -> Any:
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=transformers.Qwen2Tokenizer(
            *_byte_pairs(), unk_token="<unk>", eos_token="</s>", pad_token="<pad>"
        ).backend_tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        extra_special_tokens=MISTRAL_TOKENS,
        padding_side="left",
    )


def _clip(pad_token: str) -> Any:
    alphabet = sorted(ByteLevel.alphabet())
    words = ([*word[:-1], word[-1] + "</w>"] for word in map(str.lower, WORDS))
    merges = _merges(words)
    tokens = [*alphabet, *(letter + "</w>" for letter in alphabet), *map("".join, merges)]
    vocab = _numbered([*tokens, "<|startoftext|>", "<|endoftext|>"])
    return transformers.CLIPTokenizer(vocab, merges, pad_token=pad_token, model_max_length=77)


def _t5() -> Any:
    letters = string.ascii_letters + string.digits + string.punctuation
    pieces = dict.fromkeys(["<pad>", "</s>", "<unk>", "▁", *letters, *(f"▁{word}" for word in WORDS)], -1.0)
    return transformers.T5Tokenizer(list(pieces.items()), extra_ids=0, model_max_length=512)


def _byte_pairs() -> tuple[dict[str, int], list[tuple[str, str]]]:
    as_bytes = ByteLevel(add_prefix_space=False, use_regex=False)
    words = [*WORDS, *(f" {word}" for word in WORDS if word != "'s"), *PUNCTUATION]
    merges = _merges(list(as_bytes.pre_tokenize_str(word)[0][0]) for word in words)
    return _numbered([*sorted(ByteLevel.alphabet()), *map("".join, merges)]), merges


def _merges(words: Iterable[list[str]]) -> list[tuple[str, str]]:
    """Byte-pair merges that make one token of each word. A new merge ranks last, so earlier words stay whole."""
    ranks: dict[tuple[str, str], int] = {}
    for pieces in words:
        while len(pieces) > 1:
            pairs = list(pairwise(pieces))
            pair = min(pairs, key=lambda pair: ranks.get(pair, len(ranks)))
            ranks.setdefault(pair, len(ranks))
            start = pairs.index(pair)
            pieces[start : start + 2] = ["".join(pair)]
    return list(ranks)


def _numbered(tokens: list[str]) -> dict[str, int]:
    return {token: number for number, token in enumerate(dict.fromkeys(tokens))}
