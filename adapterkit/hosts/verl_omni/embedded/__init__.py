"""The embedded host: the part of VeRL-Omni that adapter packages build on, for machines that lack the real one.

`install` makes it answer to VeRL-Omni's import names in this process. Nothing is written to disk under those names.
"""

import re
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from adapterkit.hosts.verl_omni.embedded.offers import OFFERS

__all__ = ["install", "is_installed", "missing_name"]

_PACKAGES = {name.rsplit(".", depth)[0] for name in OFFERS for depth in range(1, name.count(".") + 1)}


class _Importer(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in OFFERS and name not in _PACKAGES:
            return None
        return ModuleSpec(name, self, origin="adapterkit's embedded host", is_package=name in _PACKAGES)

    def exec_module(self, module: ModuleType) -> None:
        if offer := OFFERS.get(module.__name__):
            source = import_module(f"{__name__}.{offer.source}")
            vars(module).update({name: getattr(source, name) for name in offer.names})


_IMPORTER = _Importer()


def install() -> None:
    """Answer imports of `verl` and `verl_omni` from now on. Each module loads when it is first imported."""
    if not is_installed():
        sys.meta_path.insert(0, _IMPORTER)


def is_installed() -> bool:
    return _IMPORTER in sys.meta_path


def missing_name(error: BaseException) -> str | None:
    """The name that only real VeRL-Omni offers, if asking for it raised `error` or one of its causes."""
    seen: set[int] = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in seen:
        seen.add(id(cause))
        name = _name_asked_for(cause)
        if name and _upstream_may_have(name):
            return name
        cause = cause.__cause__ or cause.__context__
    return None


def _name_asked_for(error: BaseException) -> str | None:
    if isinstance(error, ModuleNotFoundError):
        return error.name
    if isinstance(error, ImportError) and (match := re.match(r"cannot import name '(\w+)'", str(error))):
        return f"{error.name}.{match[1]}"
    if isinstance(error, AttributeError) and isinstance(error.obj, ModuleType):
        return f"{error.obj.__name__}.{error.name}"
    return None


def _upstream_may_have(name: str) -> bool:
    module, _, member = name.rpartition(".")
    if not is_installed() or module not in {*OFFERS, *_PACKAGES}:
        return False
    lacking = OFFERS[module].lacking if module in OFFERS else None
    return lacking is None or member in lacking or member.startswith("_")
