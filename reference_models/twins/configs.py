"""Read a checkpoint's JSON files, within limits that no real model comes near."""

import json
import math
import re
from pathlib import Path
from typing import Any

from adapterkit.errors import CannotRun
from adapterkit.reference_models.twins.sizes import Config, role_of

MAX_BYTES = 128 * 2**20
MAX_NESTING = 32
MAX_LIST_LENGTH = 4096
MAX_STAGES = 16
MAX_SIZE = 2**24
MAX_SIZE_BY_ROLE = {"layers": 1024, "blocks_per_stage": 1024, "heads": 4096, "head_size": 2**16, "width": 2**18}
# No weight has these sizes, and a twin keeps them: tables that are computed on loading, and pictures' sides.
MAX_SIZE_BY_KEY = {r".*timesteps|axes_lens|rope_.*_len": 2**16, r"height|(image|crop)_size": 2**14}
# Nothing of these sizes is ever allocated: they are no sizes, or only upper bounds.
UNLIMITED_KEYS = r".*(theta|base|seed)|longest_edge|(max|total)_pixels"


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
        most = MAX_STAGES if role_of(key) in ("channels", "channel_factors") else MAX_LIST_LENGTH
        if len(value) > most:
            raise CannotRun(f"{path} asks for an absurd size: {key!r} has over {most} items")
        for item in value:
            _check(path, key, item, nesting + 1)
    elif isinstance(value, int | float) and value > (limit := _limit(key, value)):
        raise CannotRun(f"{path} asks for an absurd size: {key!r} is {value}, and the limit is {limit}")


def _limit(key: str, value: float) -> float:
    """Under a key that is not known to hold a size, only a whole number is taken for one."""
    if re.fullmatch(UNLIMITED_KEYS, key):
        return math.inf
    by_key = (limit for pattern, limit in MAX_SIZE_BY_KEY.items() if re.fullmatch(pattern, key))
    return next(by_key, MAX_SIZE_BY_ROLE.get(role_of(key), MAX_SIZE if isinstance(value, int) else math.inf))
