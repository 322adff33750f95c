"""Import a model package and find its classes. UniRL has no registry, so they are known by what they are."""

import dataclasses
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from unirl.distributed.tensor.batch import Batch
from unirl.models.types.bundle import Bundle
from unirl.models.types.pipeline import Pipeline

from adapterkit.errors import CannotRun
from adapterkit.project.importing import make_importable
from adapterkit.project.package import Package

MODULES = ("config", "bundle", "conditions", "diffusion", "ar", "pipeline")


@dataclass(frozen=True)
class Classes:
    visible: tuple[type, ...]
    """Every class that the package defines or imports, UniRL's protocols aside."""
    config: Any
    bundle: Any
    conditions: Any
    pipeline: Any
    autoregressive: bool


def import_package(package: Package) -> Classes:
    names = [package.module, *(f"{package.module}.{n}" for n in MODULES if (package.path / f"{n}.py").exists())]
    make_importable(package)
    modules = [import_module(name) for name in names]
    visible = dict.fromkeys(value for module in modules for value in vars(module).values() if inspect.isclass(value))
    classes = tuple(each for each in visible if not each.__module__.startswith("unirl.models.types."))

    def find(what: str, fits: Callable[[type], bool]) -> type:
        found = [each for each in classes if fits(each)]
        own = [each for each in found if f"{each.__module__}.".startswith(f"{package.module}.")]
        if not found:
            raise CannotRun(f"it has no {what}, and so cannot be run as a model of its own")
        # Of a base class and its subclass, the subclass is the one to run.
        return max(own or found, key=lambda each: len(each.__mro__))

    def has(method: str) -> bool:
        return any(hasattr(each, method) for each in classes)

    return Classes(
        classes,
        config=find("dataclass with a `pretrained_model_ckpt_path` field", _is_config),
        bundle=find("subclass of Bundle", lambda each: issubclass(each, Bundle)),
        conditions=find("Batch subclass with `from_dict`", lambda c: issubclass(c, Batch) and hasattr(c, "from_dict")),
        pipeline=find("subclass of Pipeline", lambda each: issubclass(each, Pipeline)),
        autoregressive=not has("diffuse") and (has("autoregress") or (package.path / "ar.py").exists()),
    )


def _is_config(candidate: type) -> bool:
    return dataclasses.is_dataclass(candidate) and "pretrained_model_ckpt_path" in candidate.__dataclass_fields__
