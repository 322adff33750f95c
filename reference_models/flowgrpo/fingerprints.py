"""Digests of what a run reads from outside its folder, so that a resumed run can tell whether that has changed."""

import ast
import hashlib
import json
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

import adapterkit
from adapterkit.errors import CannotRun
from adapterkit.project.dataset import Table
from adapterkit.records import Row
from adapterkit.reference_models.flowgrpo.rewards import BUILT_IN
from adapterkit.reference_models.flowgrpo.settings import Settings
from adapterkit.reference_models.twins.checkpoint import read_checkpoint

Fingerprints = dict[str, str]
"""By `data`, `model` and `reward MODULE`."""

_BLOCKS, _BLOCK_BYTES = 256, 4096


def fingerprints(settings: Settings, checkpoint: Path | None) -> Fingerprints:
    """`checkpoint` is the folder of the user's own weights, if the run has any. The reward must have been imported."""
    found = {}
    if settings.data:
        found["data"] = _data_digest(Path(settings.data))
    if checkpoint:
        files = read_checkpoint(str(checkpoint)).weight_files
        found["model"] = _digest(block for file in files for block in _blocks(file))
    if settings.reward not in BUILT_IN:
        sources = _sources(settings.reward.partition(":")[0])
        found |= {f"reward {module}": _digest([file.read_bytes()]) for module, file in sources.items()}
    return found


def changes(before: Fingerprints, now: Fingerprints, settings: Settings) -> list[str]:
    """In words, what differs."""
    names = sorted(name for name in before.keys() | now.keys() if before.get(name) != now.get(name))
    words = {"data": f"the rows of {settings.data}", "model": f"the weights of {settings.model}"}
    return [words.get(name, f"the reward's code in {name.removeprefix('reward ')}") for name in names]


class WatchedRows(Sequence[Row]):
    """Rows are read from their file as the run goes, so a file that is written anew would change it unseen."""

    def __init__(self, rows: Sequence[Row], path: Path, digest: str) -> None:
        self._rows, self._path, self._digest = rows, path, digest
        self._written = path.stat().st_ctime_ns

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        written = self._path.stat().st_ctime_ns if self._path.exists() else 0
        if written != self._written and _data_digest(self._path) != self._digest:
            raise CannotRun(
                f"the rows of {self._path} changed while the run was reading them: restore them and pass --resume, "
                "or pass --resume --accept-changes"
            )
        self._written = written
        return self._rows[index]


def _data_digest(path: Path) -> str:
    return _digest(map(_row_bytes, Table(path)))


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def _row_bytes(record: Mapping[str, Any]) -> bytes:
    """A row's values, with the images that it only names. How the file packs or compresses them does not count."""

    def as_text(value: object) -> str:
        return _digest([value]) if isinstance(value, bytes) else str(value)

    pictures = [file.read_bytes() for file in _named_images(record) if file.is_file()]
    return json.dumps([record, pictures], sort_keys=True, default=as_text).encode()


def _named_images(record: Mapping[str, Any]) -> list[Path]:
    entries = record.get("images")
    if not isinstance(entries, list):
        return []
    sources = (entry.get("image") if isinstance(entry, dict) else entry for entry in entries)
    return [Path(source.removeprefix("file://")) for source in sources if isinstance(source, str)]


def _blocks(file: Path) -> Iterator[bytes]:
    """Pieces from all over a weights file. Reading tens of gigabytes whole would hold up every start."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        for start in range(0, size, max(size // _BLOCKS, _BLOCK_BYTES)):
            stream.seek(start)
            yield stream.read(_BLOCK_BYTES)


def _sources(module: str) -> dict[str, Path]:
    """The file of `module`, and of all that it imports from its own package or from the user's other code."""
    top = module.partition(".")[0]
    libraries = {sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()}
    users_roots = [Path(root) for root in sys.path if not any(map(Path(root).is_relative_to, libraries))]
    loaded = vars(sys.modules[top])
    own_places = loaded.get("__path__") or [loaded.get("__file__", "")]
    own_roots = [Path(place).parent for place in own_places]

    found: dict[str, Path] = {}
    waiting = [module]
    while waiting:
        name = waiting.pop()
        parts = name.split(".")
        if name in found or parts[0] == adapterkit.__name__:
            continue
        if len(parts) > 1:
            waiting.append(".".join(parts[:-1]))
        places = [root.joinpath(*parts) for root in (own_roots if parts[0] == top else users_roots)]
        files = (file for place in places for file in (place / "__init__.py", place.with_suffix(".py")))
        if file := next(filter(Path.is_file, files), None):
            found[name] = file
            waiting += _imported(file, package=name if file.stem == "__init__" else ".".join(parts[:-1]))
    return found


def _imported(file: Path, package: str) -> list[str]:
    """Every name that `file` imports, inside functions too. Some of them are not modules."""
    names = []
    # A module that does not parse, or reaches out of its package, may well be one that is never imported.
    with suppress(SyntaxError, ImportError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), package)
                names += [f"{base}.{alias.name}" for alias in node.names]
    return names
