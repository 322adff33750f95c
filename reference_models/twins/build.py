"""Write the tiny twin of a checkpoint: its classes, flags and tokenizers, with little depth and width."""

import inspect
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from diffusers import ModelMixin
from transformers import PreTrainedModel

from adapterkit.errors import CannotRun
from adapterkit.reference_models.twins.checkpoint import (
    INDEX,
    TINY_BYTES,
    Checkpoint,
    Component,
    open_checkpoint,
    weightless_files,
    write_json,
)
from adapterkit.reference_models.twins.classes import import_class
from adapterkit.reference_models.twins.families import FAMILIES
from adapterkit.reference_models.twins.sizes import Config, shrink_configs
from adapterkit.reference_models.twins.stock import no_progress_bars
from adapterkit.reference_models.twins.stored import write_family
from adapterkit.reference_models.twins.weights import enliven

# These describe the original's weights or follow from its depth.
STALE_KEYS = frozenset({"_name_or_path", "quantization_config", "dtype", "torch_dtype", "layer_types", "auto_map"})


def write_twin(source: str, out: Path, *, class_name: str | None = None) -> None:
    """`source` is a family, a checkpoint folder or a Hub id. `class_name` replaces its `_class_name`."""
    try:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise CannotRun(f"{out} already exists and is not an empty folder")
        out = out.resolve()
        # A scratch folder on the same file system, so that one rename puts the whole twin in place.
        nearest = next(folder for folder in out.parents if folder.exists())
        with tempfile.TemporaryDirectory(prefix=".adapterkit-", dir=nearest) as scratch:
            original, twin = Path(scratch, "original"), Path(scratch, "twin")
            if source in FAMILIES:
                write_family(source, original)
            checkpoint = open_checkpoint(str(original) if source in FAMILIES else source, weights=False)
            _copy_all_but_models(checkpoint, twin, class_name)
            _write_models(checkpoint.models, twin)
            out.parent.mkdir(parents=True, exist_ok=True)
            twin.replace(out)
    except OSError as error:
        raise CannotRun(f"cannot write the twin to {out}: {error}") from error


def _copy_all_but_models(checkpoint: Checkpoint, twin: Path, class_name: str | None) -> None:
    for relative, file in weightless_files(checkpoint).items():
        if relative.parts[0] not in checkpoint.models:
            (twin / relative).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, twin / relative)
    write_json(
        twin / INDEX, _without_stale_keys(checkpoint.index) | {"_class_name": class_name or checkpoint.class_name}
    )


def _write_models(models: dict[str, Component], twin: Path) -> None:
    classes = {name: import_class(model.library, model.class_name) for name, model in models.items()}
    encoders: dict[str, Config] = {}
    others: dict[str, Config] = {}
    for name, model in models.items():
        with _shrinking(name, model):
            group = encoders if issubclass(classes[name], PreTrainedModel) else others
            group[name] = _complete_config(classes[name], _without_stale_keys(model.config or {}))
    for name, config in shrink_configs(encoders, others).items():
        with _shrinking(name, models[name]):
            module = _build(classes[name], _without_stale_keys(config), seed=zlib.crc32(name.encode()))
        with no_progress_bars():
            module.save_pretrained(twin / name)


@contextmanager
def _shrinking(name: str, model: Component) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise CannotRun(
            f"cannot shrink {name} ({model.class_name}): {error}. "
            "Save a tiny checkpoint of this pipeline yourself: one that is already tiny is used as it is."
        ) from error


def _without_stale_keys(config: Config) -> Config:
    return {
        key: _without_stale_keys(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in STALE_KEYS
    }


def _complete_config(model_class: Any, config: Config) -> Config:
    """Every setting of the model: a default can be as large as any value in the file."""
    if issubclass(model_class, PreTrainedModel):
        return dict(model_class.config_class.from_dict(config).to_dict())
    if not issubclass(model_class, ModelMixin):
        raise TypeError("it is neither a diffusers nor a transformers model")
    parameters = inspect.signature(model_class.__init__).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    return defaults | {key: value for key, value in config.items() if not key.startswith("_")}


def _build(model_class: Any, config: Config, seed: int) -> Any:
    def construct() -> Any:
        if issubclass(model_class, PreTrainedModel):
            return model_class(model_class.config_class.from_dict(config))
        return model_class.from_config(config)

    with torch.device("meta"):
        outline = construct()
    size = sum(tensor.nbytes for tensor in (*outline.parameters(), *outline.buffers()))
    if size > TINY_BYTES:
        raise ValueError(f"it would still take {size >> 20} MiB")
    with torch.random.fork_rng(devices=[]):
        generator = torch.default_generator.manual_seed(seed)
        model = construct()
        enliven(model, generator.manual_seed(seed))
    return model
