"""Find a diffusers checkpoint and check its files, without loading a model."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from adapterkit.errors import CannotRun
from adapterkit.reference_models.twins.configs import read_config, read_json
from adapterkit.reference_models.twins.sizes import Config, width_of

INDEX = "model_index.json"
WEIGHTLESS_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken")
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
# A class with one of these words in its name has no weights.
WEIGHTLESS_KINDS = ("Tokenizer", "Processor", "FeatureExtractor", "Scheduler", "Guidance")
# Such as model.fp16.safetensors, or model.fp16-00001-of-00002.safetensors.
VARIANT = re.compile(r".+\..+\.safetensors")
SHARD = re.compile(r".+-\d+-of-\d+\.safetensors")
TINY_BYTES = 256 * 2**20
TINY_WIDTH = 1024


@dataclass(frozen=True)
class Component:
    folder: Path
    library: str
    class_name: str
    config: Config | None
    """None for what has no weights: a tokenizer, a processor, a scheduler."""

    def files(self, *suffixes: str) -> list[Path]:
        """A link whose target is gone counts, so that it is reported and not overlooked."""
        files = (file for file in self.folder.iterdir() if file.is_file() or file.is_symlink())
        return sorted(file for file in files if file.suffix in suffixes)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    index: dict[str, Any]
    components: dict[str, Component]

    @property
    def class_name(self) -> str:
        return str(self.index["_class_name"])

    @property
    def models(self) -> dict[str, Component]:
        return {name: component for name, component in self.components.items() if component.config is not None}

    @property
    def weight_files(self) -> list[Path]:
        """Weights in any format, sound or not. Empty where only the configs were kept."""
        return [file for model in self.models.values() for file in model.files(".safetensors", *PICKLE_SUFFIXES)]

    @property
    def has_weights(self) -> bool:
        return all(model.files(".safetensors") for model in self.models.values())

    @property
    def is_tiny(self) -> bool:
        """Whether it has weights, and few enough of them to be used as it is."""
        return self.has_weights and _is_small(self)


def open_checkpoint(source: str, *, weights: bool) -> Checkpoint:
    """Open a folder or a Hub id. Unless `weights` is set, none are downloaded or needed."""
    checkpoint = read_checkpoint(source, download_weights=weights)
    # A tiny checkpoint is used as it is, so a twin must not quietly stand in for a broken one.
    if weights or (checkpoint.weight_files and _is_small(checkpoint)):
        for model in checkpoint.models.values():
            check_weights(model)
    return checkpoint


def read_checkpoint(source: str, *, download_weights: bool = False) -> Checkpoint:
    """Check everything but the weights, which are never opened."""
    try:
        path = Path(source).resolve() if Path(source).exists() else _download(source, download_weights)
        index = _read_index(path, source)
        checkpoint = Checkpoint(path, index, {name: _component(path / name, *entry) for name, entry in _listed(index)})
    except OSError as error:
        raise CannotRun(f"cannot read the checkpoint {source}: {error}") from error
    if not checkpoint.models:
        raise CannotRun(f"{path / INDEX} lists no model")
    return checkpoint


def weightless_files(checkpoint: Checkpoint) -> dict[Path, Path]:
    """The files from which a twin can be built, each under its path within the checkpoint."""
    files = [checkpoint.path / INDEX]
    for component in checkpoint.components.values():
        files += filter(is_weightless, component.files(*WEIGHTLESS_SUFFIXES))
    return {file.relative_to(checkpoint.path): file for file in files}


def is_weightless(file: Path) -> bool:
    return file.suffix in WEIGHTLESS_SUFFIXES and ".index." not in file.name


def check_weights(model: Component) -> dict[str, int]:
    """Read the header of each file that would be loaded, and return how many numbers each tensor holds."""
    sizes: dict[str, int] = {}
    for file in _loaded_files(model):
        try:
            with safe_open(file, "numpy") as weights:
                sizes |= {name: math.prod(weights.get_slice(name).get_shape()) for name in weights.keys()}  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            raise CannotRun(f"{file} is missing, truncated or not a safetensors file: {error}") from error
    return sizes


def _loaded_files(model: Component) -> list[Path]:
    """Neither the hosts nor their engines ask for a variant, and shards are found only through their index."""
    if shards := {shard for index in model.folder.glob("*.safetensors.index.json") for shard in _shards(index)}:
        return sorted(shards)
    files = model.files(".safetensors")
    plain = [file for file in files if not VARIANT.fullmatch(file.name)]
    if whole := [file for file in plain if not SHARD.fullmatch(file.name)]:
        return whole
    if plain:
        raise CannotRun(f"{model.folder} has shards such as {plain[0].name}, but no .safetensors.index.json")
    if files:
        raise CannotRun(f"{model.folder} has only a variant, {files[0].name}: load it, and save it without `variant`")
    if model.files(*PICKLE_SUFFIXES):
        raise CannotRun(f"{model.folder} has only pickled weights, which can run code: convert them to safetensors")
    raise CannotRun(f"{model.folder} has no weights. From the Hub, neither pickles nor variants (fp16) are fetched")


def _shards(index: Path) -> list[Path]:
    names = read_json(index).get("weight_map")
    if not names or not isinstance(names, dict):
        raise CannotRun(f"{index} has no weight_map")
    return [index.parent / str(name) for name in names.values()]


def _is_small(checkpoint: Checkpoint) -> bool:
    widest = max(width_of(model.config or {}) for model in checkpoint.models.values())
    size = sum(file.stat().st_size for file in checkpoint.weight_files if file.exists())
    return widest <= TINY_WIDTH and size <= TINY_BYTES


def _download(repo_id: str, weights: bool) -> Path:
    from adapterkit.reference_models.twins.hub import download_files

    index = _read_index(download_files(repo_id, [INDEX]), repo_id)
    suffixes = (*WEIGHTLESS_SUFFIXES, ".safetensors") if weights else WEIGHTLESS_SUFFIXES
    return download_files(repo_id, [INDEX, *(f"{name}/*{suffix}" for name, _ in _listed(index) for suffix in suffixes)])


def _read_index(path: Path, source: str) -> dict[str, Any]:
    if not (path / INDEX).is_file():
        raise CannotRun(f"{source} is not a diffusers checkpoint: it has no {INDEX}")
    index = read_config(path / INDEX)
    if isinstance(index.get("_class_name"), list):
        raise CannotRun(f"the _class_name in {path / INDEX} asks for remote code, which adapterkit does not run")
    if not isinstance(index.get("_class_name"), str):
        raise CannotRun(f"{path / INDEX} has no _class_name")
    return index


def _listed(index: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    """The components that are present. Other entries are options of the pipeline, or `[null, null]`."""
    for name, entry in index.items():
        if name.startswith("_") or not isinstance(entry, list) or not any(isinstance(item, str) for item in entry):
            continue
        is_pair = len(entry) == 2 and all(isinstance(item, str) for item in entry)
        if not is_pair or not all(word.isidentifier() for word in (name, *entry[0].split("."), entry[1])):
            raise CannotRun(f"{name!r}: {entry!r:.200} in {INDEX} does not name a folder, a module and a class")
        yield name, entry


def _component(folder: Path, library: str, class_name: str) -> Component:
    if not any(folder.glob("*.json")):
        raise CannotRun(f"{INDEX} lists the component {folder.name}, but {folder} is missing or has no config")
    if (folder / f"{library}.py").exists():
        raise CannotRun(
            f"{folder / library}.py is remote code, which adapterkit does not run. "
            "If you trust it, move it to the current folder."
        )
    if not any(kind in class_name for kind in WEIGHTLESS_KINDS):
        return Component(folder, library, class_name, read_config(folder / "config.json"))
    for file in folder.glob("*.json"):
        read = read_config if file.name.endswith(("scheduler_config.json", "processor_config.json")) else read_json
        read(file)
    return Component(folder, library, class_name, None)
