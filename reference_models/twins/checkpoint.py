"""Find a diffusers checkpoint and check its files, without loading a model."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from adapterkit.errors import CannotRun
from adapterkit.reference_models.twins.sizes import Config, role_of, width_of

INDEX = "model_index.json"
WEIGHTLESS_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken")
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
MAX_CONFIG_BYTES = 16 * 2**20
MAX_NESTING = 32
MAX_SIZES = {"layers": 1024, "blocks_per_stage": 1024, "heads": 4096, "head_size": 2**16, "width": 2**20}
TINY_BYTES = 256 * 2**20
TINY_WIDTH = 1024


@dataclass(frozen=True)
class Component:
    folder: Path
    library: str
    class_name: str
    config: Config | None
    """None for what has no weights: a tokenizer, a processor, a scheduler."""

    @property
    def weights(self) -> list[Path]:
        return sorted(self.folder.glob("*.safetensors"))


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
    def has_weights(self) -> bool:
        return all(model.weights and all(map(Path.is_file, model.weights)) for model in self.models.values())

    @property
    def is_tiny(self) -> bool:
        """Whether it has weights, and few enough of them to be used as it is."""
        models = self.models.values()
        return (
            self.has_weights
            and sum(file.stat().st_size for model in models for file in model.weights) <= TINY_BYTES
            and all(width_of(model.config or {}) <= TINY_WIDTH for model in models)
        )


def open_checkpoint(source: str, *, weights: bool) -> Checkpoint:
    """Open a folder or a Hub id. Unless `weights` is set, none are downloaded or needed."""
    path = Path(source).expanduser()
    if not path.exists():
        from adapterkit.reference_models.twins.hub import download

        path = download(source, weights=weights)
    if not (path / INDEX).is_file():
        raise CannotRun(f"{source} is not a diffusers checkpoint: it has no {INDEX}")
    index = read_json(path / INDEX)
    if isinstance(index.get("_class_name"), list):
        raise CannotRun(f"{path / INDEX} asks for remote code, which adapterkit does not run")
    if not isinstance(index.get("_class_name"), str):
        raise CannotRun(f"{path / INDEX} has no _class_name")
    checkpoint = Checkpoint(path.resolve(), index, dict(_components(path.resolve(), index)))
    if not checkpoint.models:
        raise CannotRun(f"{path / INDEX} lists no model")
    if weights or checkpoint.is_tiny:
        for model in checkpoint.models.values():
            _check_weights(model)
    return checkpoint


def weightless_files(checkpoint: Checkpoint) -> dict[Path, Path]:
    """The files from which a twin can be built, each under its path within the checkpoint."""
    files = [checkpoint.path / INDEX]
    for component in checkpoint.components.values():
        files += sorted(file for file in component.folder.iterdir() if _is_weightless(file))
    return {file.relative_to(checkpoint.path): file for file in files}


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise CannotRun(f"{path} is larger than the {MAX_CONFIG_BYTES >> 20} MiB that a config may take")
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise CannotRun(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise CannotRun(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise CannotRun(f"{path} must hold a JSON object")
    _check_values(path, "", content, 0)
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _components(path: Path, index: dict[str, Any]) -> Iterator[tuple[str, Component]]:
    for name, entry in index.items():
        if name.startswith("_") or not isinstance(entry, list) or len(entry) != 2:
            continue
        if not any(isinstance(item, str) for item in entry):
            continue
        library, class_name = entry
        if not all(isinstance(item, str) for item in entry) or not all(
            part.isidentifier() for part in (name, class_name, *library.split("."))
        ):
            raise CannotRun(f"{path / INDEX}: {name!r}: {entry!r} does not name a folder, a module and a class")
        folder = path / name
        if not folder.is_dir() or not any(map(_is_weightless, folder.iterdir())):
            raise CannotRun(f"{INDEX} lists the component {name}, but {folder} is missing or has no config")
        if (folder / f"{library}.py").exists():
            raise CannotRun(
                f"{folder / library}.py is remote code, which adapterkit does not run. "
                "If you trust it, move it to the current folder."
            )
        for file in folder.glob("*config.json"):
            read_json(file)
        is_model = not any(kind in class_name for kind in ("Tokenizer", "Processor", "Extractor", "Scheduler"))
        is_model = is_model and not (folder / "guider_config.json").exists()
        yield name, Component(folder, library, class_name, read_json(folder / "config.json") if is_model else None)


def _is_weightless(file: Path) -> bool:
    return file.is_file() and file.suffix in WEIGHTLESS_SUFFIXES and ".index." not in file.name


def _check_values(path: Path, key: str, value: Any, nesting: int) -> None:
    if nesting > MAX_NESTING:
        raise CannotRun(f"{path} is nested more than {MAX_NESTING} levels deep")
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else ((key, item) for item in value):
            _check_values(path, name, item, nesting + 1)
    elif type(value) is int and value > min(MAX_SIZES.values()) and value > MAX_SIZES.get(role_of(key) or "", value):
        raise CannotRun(f"{path} asks for an absurd size: {key} is {value}")


def _check_weights(model: Component) -> None:
    from safetensors import SafetensorError, safe_open

    if not model.weights:
        if any(file.suffix in PICKLE_SUFFIXES for file in model.folder.iterdir()):
            raise CannotRun(f"{model.folder} has only pickled weights, which can run code: convert them to safetensors")
        raise CannotRun(f"{model.folder} has no weights")
    shards = {
        model.folder / str(shard)
        for index in model.folder.glob("*.safetensors.index.json")
        for shard in read_json(index).get("weight_map", {}).values()
    }
    for file in sorted(shards.union(model.weights)):
        try:
            with safe_open(file, "numpy"):
                pass
        except (OSError, SafetensorError) as error:
            raise CannotRun(f"{file} is missing, truncated or not a safetensors file: {error}") from error
