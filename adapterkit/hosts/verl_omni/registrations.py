"""Remember every adapter that is registered. VeRL-Omni's registries keep only the last one under each key."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

Key = tuple[str, str]
"""(architecture, algorithm)"""

_MODULE = "verl_omni.pipelines.model_base"


class Registry(dict[Key, Any]):
    def __init__(self, entries: dict[Key, Any]) -> None:
        super().__init__(entries)
        self.history = list(entries.items())

    def __setitem__(self, key: Key, adapter: Any) -> None:
        super().__setitem__(key, adapter)
        self.history.append((key, adapter))


def registries(module: ModuleType) -> list[Registry]:
    """Those of training and of rollout, which keep their history from now on."""
    bases = module.DiffusionModelBase, module.VllmOmniPipelineBase
    for base in bases:
        if not isinstance(base._registry, Registry):
            base._registry = Registry(base._registry)
    return [base._registry for base in bases]


def record_from_the_start() -> None:
    """Call this before `verl_omni` is imported, since that import registers every package that is wired in."""
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        registries(module)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _MODULE else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


_FINDER = _Finder()
