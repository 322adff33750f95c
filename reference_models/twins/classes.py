"""Import the classes that a checkpoint or a user names."""

import importlib
import sys
from pathlib import Path
from typing import Any

import diffusers

from adapterkit.errors import CannotRun


def import_class(module: str, name: str) -> Any:
    """Look where diffusers looks, and in the current folder."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return getattr(getattr(diffusers.pipelines, module, None) or importlib.import_module(module), name)
    except Exception as error:
        raise CannotRun(
            f"cannot import {name} from {module} ({type(error).__name__}: {error}). "
            "Your own module must be installed or lie in the current folder."
        ) from error
