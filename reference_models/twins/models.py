"""Build and save the shrunk models of a checkpoint."""

import inspect
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from diffusers import ModelMixin
from safetensors import SafetensorError

from adapterkit.errors import CannotRun
from adapterkit.reference_models.twins.checkpoint import TINY_BYTES, Component
from adapterkit.reference_models.twins.classes import import_class
from adapterkit.reference_models.twins.sizes import Config, shrink_configs, without_stale_keys
from adapterkit.reference_models.twins.stock import no_progress_bars
from adapterkit.reference_models.twins.weights import enliven


def write_models(models: dict[str, Component], twin: Path) -> None:
    classes = {name: _saved_class(model) for name, model in models.items()}
    encoders: dict[str, Config] = {}
    others: dict[str, Config] = {}
    for name, model in models.items():
        with _shrinking(model):
            group = encoders if issubclass(classes[name], transformers.PreTrainedModel) else others
            group[name] = _complete_config(classes[name], without_stale_keys(model.config or {}))
    for name, config in shrink_configs(encoders, others).items():
        with _shrinking(models[name]):
            module = build_model(classes[name], without_stale_keys(config), seed=zlib.crc32(name.encode()))
        try:
            with no_progress_bars():
                module.save_pretrained(twin / name)
        except SafetensorError as error:
            raise OSError(error) from error


def build_model(model_class: Any, config: Config, seed: int) -> Any:
    with torch.random.fork_rng(devices=[]):
        empty = outline(model_class, config)
        size = sum(tensor.nbytes for tensor in (*empty.parameters(), *empty.buffers()))
        if size > TINY_BYTES:
            raise ValueError(f"it would still take {size >> 20} MiB")
        # Seeded for the random buffers that a constructor may make.
        torch.default_generator.manual_seed(seed)
        model = _construct(model_class, config)
    enliven(model, torch.Generator().manual_seed(seed))
    return model


def outline(model_class: Any, config: Config) -> Any:
    """The model, with no storage behind its weights."""
    with torch.device("meta"):
        return _construct(model_class, config)


def _construct(model_class: Any, config: Config) -> Any:
    if issubclass(model_class, transformers.PreTrainedModel):
        return model_class(model_class.config_class.from_dict(config))
    return model_class.from_config(config)


@contextmanager
def _shrinking(model: Component) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise CannotRun(
            f"cannot shrink {model.folder} ({model.class_name}): {error}. "
            "Save a tiny checkpoint of this pipeline yourself: one that is already tiny is used as it is."
        ) from error


def _saved_class(model: Component) -> Any:
    """The index may name a base model where the weights are those of a model with a head. vLLM-Omni counts on that."""
    listed = import_class(model.library, model.class_name)
    match (model.config or {}).get("architectures"):
        case [str(name)] if model.library == "transformers" and name.endswith("ForCausalLM"):
            return getattr(transformers, name, listed)
    return listed


def _complete_config(model_class: Any, config: Config) -> Config:
    """Every setting of the model: a default can be as large as any value in the file."""
    if issubclass(model_class, transformers.PreTrainedModel):
        return dict(model_class.config_class.from_dict(config).to_dict())
    if not issubclass(model_class, ModelMixin):
        raise TypeError("it is neither a diffusers nor a transformers model")
    parameters = inspect.signature(model_class.__init__).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    return defaults | {key: value for key, value in config.items() if not key.startswith("_")}
