"""Read a checkpoint's JSON files, within limits that no real model comes near."""

import json
from pathlib import Path
from typing import Any

from adapterkit.errors import CannotRun
from adapterkit.reference_models.twins.sizes import Config, role_of

MAX_BYTES = 128 * 2**20
MAX_NESTING = 32
MAX_LIST_LENGTH = 4096
MAX_SIZE = 2**24
MAX_SIZE_BY_ROLE = {"layers": 1024, "blocks_per_stage": 1024, "heads": 4096, "head_size": 2**16, "width": 2**18}
# Whole numbers under these keys are not sizes.
UNLIMITED_SUFFIXES = ("theta", "base", "seed")


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise CannotRun(f"{path} is larger than {MAX_BYTES >> 20} MiB")
        content = json.loads(path.read_text(encoding="utf-8"))
    except OSError as error:
        raise CannotRun(f"cannot read {path}: {error.strerror}") from error
    except RecursionError as error:
        raise CannotRun(f"{path} is nested more than {MAX_NESTING} levels deep") from error
    except ValueError as error:
        raise CannotRun(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise CannotRun(f"{path} must hold a JSON object")
    return content


def read_config(path: Path) -> Config:
    config = read_json(path)
    _check(path, "", config, nesting=0)
    return config


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _check(path: Path, key: str, value: Any, nesting: int) -> None:
    if nesting > MAX_NESTING:
        raise CannotRun(f"{path} is nested more than {MAX_NESTING} levels deep")
    if isinstance(value, dict):
        for name, item in value.items():
            _check(path, name, item, nesting + 1)
    elif isinstance(value, list):
        if len(value) > MAX_LIST_LENGTH:
            raise CannotRun(f"{path} asks for an absurd size: {key!r} has over {MAX_LIST_LENGTH} items")
        for item in value:
            _check(path, key, item, nesting + 1)
    elif type(value) is int and not key.endswith(UNLIMITED_SUFFIXES):
        limit = MAX_SIZE_BY_ROLE.get(role_of(key), MAX_SIZE)
        if value > limit:
            raise CannotRun(f"{path} asks for an absurd size: {key!r} is {value}, and the limit is {limit}")
