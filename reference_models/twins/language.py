"""Checkpoints of causal language models, and their tiny twins."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

from adapterkit.errors import CannotRun
from adapterkit.reference_models.twins.checkpoint import (
    INDEX,
    WEIGHTLESS_SUFFIXES,
    Component,
    check_weights,
    is_weightless,
)
from adapterkit.reference_models.twins.configs import read_config
from adapterkit.reference_models.twins.hub import download_files
from adapterkit.reference_models.twins.models import build_model
from adapterkit.reference_models.twins.sizes import shrink_configs, without_stale_keys
from adapterkit.reference_models.twins.stock import no_progress_bars
from adapterkit.reference_models.twins.trimming import load_tokenizer
from adapterkit.reference_models.twins.vocabulary import build_tokenizer, with_token_ids

CONFIG = "config.json"


@dataclass(frozen=True)
class LanguageCheckpoint:
    source: str
    path: Path
    config: Any
    tokenizer: Any

    @property
    def model_class(self) -> Any:
        return MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)]

    def outline(self) -> Any:
        """The model, with no storage behind its weights."""
        with torch.device("meta"):
            return self.model_class(self.config)

    def require_plain_decoder(self) -> None:
        if "past_key_values" not in inspect.signature(self.model_class.forward).parameters:
            raise CannotRun(f"{self.model_class.__name__} keeps no key-value cache, which the generated stage needs")

    def weightless_files(self) -> list[Path]:
        return sorted(file for file in self.path.iterdir() if file.is_file() and is_weightless(file))

    def with_weights(self) -> Path:
        """A folder that holds the weights too."""
        path = _folder(self.source, (*WEIGHTLESS_SUFFIXES, ".safetensors"))
        check_weights(Component(path, "transformers", self.model_class.__name__, None))
        return path


def is_language_checkpoint(source: str) -> bool:
    """Whether the folder or Hub id holds one transformers model, and not a diffusers pipeline."""
    path = _folder(source, (CONFIG, INDEX))
    return (path / CONFIG).is_file() and not (path / INDEX).exists()


def open_language_checkpoint(source: str) -> LanguageCheckpoint:
    """Open a folder or a Hub id without its weights."""
    path = _folder(source, WEIGHTLESS_SUFFIXES)
    read_config(path / CONFIG)
    try:
        config = AutoConfig.from_pretrained(path, trust_remote_code=False)
        tokenizer = load_tokenizer(path)
    except Exception as error:
        raise CannotRun(f"cannot load the config and tokenizer of {source}: {error}") from error
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise CannotRun(f"{source} is a {config.model_type} model, which is not a causal language model")
    if not set(tokenizer.get_vocab()) - set(tokenizer.all_special_tokens):
        raise CannotRun(f"{source} has no tokenizer files")
    return LanguageCheckpoint(source, path, config, tokenizer)


def write_language_twin(checkpoint: LanguageCheckpoint, out: Path) -> None:
    _write(checkpoint.model_class, checkpoint.config.to_dict(), checkpoint.tokenizer, out)


def write_stock_language_twin(model_type: str, out: Path) -> None:
    """A twin of one of transformers' architectures, with a small chat tokenizer."""
    config, tokenizer = AutoConfig.for_model(model_type), build_tokenizer("qwen3")
    _write(MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], with_token_ids(config.to_dict(), tokenizer), tokenizer, out)


def _write(model_class: Any, config: dict[str, Any], tokenizer: Any, out: Path) -> None:
    try:
        small = shrink_configs({"model": without_stale_keys(config)}, {})["model"]
        model = build_model(model_class, small, seed=0)
    except Exception as error:
        raise CannotRun(
            f"cannot shrink {model_class.__name__}: {error}. Name a small checkpoint of it with --model."
        ) from error
    with no_progress_bars():
        model.save_pretrained(out)
    tokenizer.save_pretrained(out)


def _folder(source: str, suffixes: tuple[str, ...]) -> Path:
    path = Path(source).expanduser()
    return path.resolve() if path.exists() else download_files(source, [f"*{suffix}" for suffix in suffixes])
