"""Cut a real tokenizer's megabytes of vocabulary down to what a twin needs, so that a repository can hold it.

What stays is the real tokenizer with fewer words: its class, settings, special tokens and most common tokens, and every
token of the model's own templates, which pipelines cut off by a count. Other words take more tokens than they should.
"""

import json
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from adapterkit.reference_models.twins.configs import read_json

TOKENIZER = "tokenizer.json"
NOTICE = "trimmed.json"
"""Lies beside a trimmed tokenizer."""
VOCABULARY_FILES = (TOKENIZER, "vocab.json", "merges.txt", "spiece.model", "tokenizer.model", "tekken.json")
SMALL_BYTES = 256 * 2**10
COMMON_TOKENS = 4000
LAST_LATIN_LETTER = "\u024f"


def with_small_vocabulary(files: Mapping[str, bytes], texts: Sequence[str]) -> Mapping[str, bytes]:
    """The files of one folder, by name. They stay as they are unless the trimmed ones provably split `texts` alike."""
    if sum(len(files.get(name, b"")) for name in VOCABULARY_FILES) <= SMALL_BYTES:
        return files
    from adapterkit.reference_models.twins.vocabulary import WORDS

    whole = _load(files)
    if not hasattr(whole, "backend_tokenizer"):
        return files
    texts = [*texts, " ".join(WORDS), "\n".join(WORDS), str(whole.chat_template or "")]
    definition = json.loads(whole.backend_tokenizer.to_str())
    trim = {"BPE": _trim_byte_pairs, "Unigram": _trim_pieces}.get(definition["model"]["type"])
    if trim is None:
        return files
    trim(definition, _needed_tokens(whole, texts))
    notice = {"note": "A vocabulary that adapterkit cut down for tests. Do not train with it.", "tokens": len(whole)}
    trimmed = {name: content for name, content in files.items() if name not in VOCABULARY_FILES}
    trimmed |= {TOKENIZER: _compact(definition), NOTICE: _compact(notice)}
    return trimmed if _behaviour(_load(trimmed), texts) == _behaviour(whole, texts) else files


def is_trimmed(checkpoint: Path) -> bool:
    return any(checkpoint.glob(f"*/{NOTICE}"))


def fill_gaps(folder: Path) -> None:
    """Byte pairs keep their real ids, and the library wants a token at every id. No text yields these."""
    if not (folder / NOTICE).exists():
        return
    definition = read_json(folder / TOKENIZER)
    if definition["model"]["type"] == "BPE":
        vocabulary = definition["model"]["vocab"]
        gaps = set(range(read_json(folder / NOTICE)["tokens"])) - set(vocabulary.values())
        vocabulary |= {f"<unused_{number}>": number for number in sorted(gaps)}
        (folder / TOKENIZER).write_bytes(_compact(definition))


def load_tokenizer(folder: Path) -> Any:
    """The tokenizer in a folder, trimmed or not."""
    from transformers import AutoTokenizer

    if not (folder / NOTICE).exists():
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    with tempfile.TemporaryDirectory() as scratch:
        filled = shutil.copytree(folder, Path(scratch, "filled"))
        fill_gaps(filled)
        return AutoTokenizer.from_pretrained(filled, trust_remote_code=False)


def _load(files: Mapping[str, bytes]) -> Any:
    """None for what transformers cannot load by itself, such as a tokenizer class of the user's own."""
    with tempfile.TemporaryDirectory() as scratch:
        for name, content in files.items():
            Path(scratch, name).write_bytes(content)
        try:
            return load_tokenizer(Path(scratch))
        except Exception:
            return None


def _behaviour(tokenizer: Any, texts: Sequence[str]) -> Any:
    if tokenizer is None:
        return None
    special_ids = [getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad", "unk")]
    return special_ids, [tokenizer.convert_ids_to_tokens(tokenizer.encode(text, verbose=False)) for text in texts]


def _needed_tokens(tokenizer: Any, texts: Sequence[str]) -> set[str]:
    """A template is split anew around each prompt, so every token that could be a part of it counts."""
    backend, corpus = tokenizer.backend_tokenizer, "\n".join(texts).replace("\\n", "\n").lower()
    ids = tokenizer.get_vocab()
    words = backend.decode_batch([[number] for number in ids.values()], skip_special_tokens=False)
    parts = {token for token, word in zip(ids, words, strict=True) if word.removeprefix(" ").lower() in corpus}
    common = {token for token, number in ids.items() if number < COMMON_TOKENS}
    used = {token for text in texts for token in tokenizer.tokenize(text, verbose=False)}
    return parts | common | used | set(tokenizer.get_added_vocab())


def _trim_byte_pairs(definition: dict[str, Any], needed: set[str]) -> None:
    model = definition["model"]
    sources: dict[str, list[str]] = {}
    for pair in model["merges"]:
        sources.setdefault("".join(pair), []).extend(pair)
    word_end = model["end_of_word_suffix"] or ""
    alphabet = [token for token in model["vocab"] if len(token.removesuffix(word_end)) == 1 or token.startswith("<0x")]
    kept: set[str] = set()
    pending = [*needed, *alphabet]
    while pending:
        if (token := pending.pop()) not in kept:
            kept.add(token)
            pending += sources.get(token, ())
    model["merges"] = [pair for pair in model["merges"] if "".join(pair) in kept]
    model["vocab"] = {token: number for token, number in model["vocab"].items() if token in kept}
    # An added token that the model does not list would get the next free id in place of its own.
    model["vocab"] |= {token["content"]: token["id"] for token in definition["added_tokens"]}


def _trim_pieces(definition: dict[str, Any], needed: set[str]) -> None:
    """A piece's id is its place in the list, so those after the common ones get new ids."""
    model = definition["model"]
    letters = {piece for piece, _ in model["vocab"] if len(piece) == 1 and piece <= LAST_LATIN_LETTER}
    model["vocab"] = [[piece, score] for piece, score in model["vocab"] if piece in needed or piece in letters]


def _compact(content: Mapping[str, Any]) -> bytes:
    return (json.dumps(content, ensure_ascii=False, separators=(",", ":")) + "\n").encode()
