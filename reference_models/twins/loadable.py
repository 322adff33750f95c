"""Faults of a checkpoint that the libraries would load without a word, or only after allocating too much."""

import copy

import diffusers
import transformers

from adapterkit.errors import CannotRun
from adapterkit.reference_models.twins.checkpoint import TINY_BYTES, Checkpoint, Component, check_weights
from adapterkit.reference_models.twins.classes import import_class
from adapterkit.reference_models.twins.models import outline

LIBRARIES = {"diffusers": diffusers, "transformers": transformers}


def check_loadable(checkpoint: Checkpoint) -> None:
    """For a checkpoint whose own weights are about to be loaded."""
    check_tokenizers(checkpoint)
    for model in checkpoint.models.values():
        _check_fit(model)


def check_tokenizers(checkpoint: Checkpoint) -> None:
    """transformers would load a tokenizer that has lost its vocabulary, and turn every prompt into the same ids."""
    for component in checkpoint.components.values():
        if "Tokenizer" in component.class_name:
            names = getattr(import_class(component.library, component.class_name), "vocab_files_names", {}).values()
            if names and not any((component.folder / name).is_file() for name in (*names, "tokenizer.json")):
                raise CannotRun(f"{component.folder} has no vocabulary: it holds none of {', '.join(names)}")


def _check_fit(model: Component) -> None:
    """transformers fills what the weights lack with random numbers, and vLLM-Omni allocates before it reads them."""
    config = copy.deepcopy(model.config or {})
    model_class = getattr(LIBRARIES.get(model.library), model.class_name, None)
    # The user's own class may load in its own way, and quantised weights are packed.
    if model_class is None or "quantization_config" in config:
        return
    try:
        empty = outline(model_class, config)
    except RuntimeError:  # The constructor computes with values, which an outline lacks.
        return
    except Exception as error:
        raise CannotRun(f"{model.folder}/config.json describes no {model.class_name}: {error}") from error
    buffers = dict(empty.named_buffers())
    stored = sum(size for name, size in check_weights(model).items() if name not in buffers)
    # A language model's head may be left out: pipelines read the hidden states.
    needed = sum(weight.numel() for weight in getattr(empty, "base_model", empty).parameters())
    if needed > stored:
        raise CannotRun(f"{model.folder}/config.json asks for {needed:,} weights, but the files hold {stored:,}")
    if (size := sum(table.nbytes for table in buffers.values())) > TINY_BYTES + 4 * stored:
        raise CannotRun(f"{model.folder}/config.json asks for an absurd size: {size >> 20:,} MiB beside its weights")
