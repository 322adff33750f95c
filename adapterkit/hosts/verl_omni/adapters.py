"""Import a package, and find what it registers."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any

from adapterkit.errors import CannotRun
from adapterkit.hosts.policy import TransportError
from adapterkit.hosts.verl_omni import embedded
from adapterkit.hosts.verl_omni.registrations import Key, Registry, registries
from adapterkit.project.importing import make_importable
from adapterkit.project.package import Package
from adapterkit.reference_models.twins.checkpoint import open_checkpoint

SDE_ALGORITHMS = ("flow_grpo", "dance_grpo", "mix_grpo")


@dataclass(frozen=True)
class Clash:
    """One of the package's adapters, under a key that another package registers too."""

    key: Key
    adapter: type
    rival: str
    """The other package's dotted name."""
    rival_wins: bool


@dataclass(frozen=True)
class Adapters:
    module: ModuleType
    training: dict[Key, Any]
    rollout: dict[Key, Any]
    agent_loop: str | None
    """The dotted name of the agent loop that the package registers."""
    wired: bool
    """Whether importing `verl_omni.pipelines` had already imported the package."""
    clashes: list[Clash]

    @property
    def keys(self) -> set[Key]:
        return {*self.training, *self.rollout}

    def sde_key(self, checkpoint: str | None = None) -> Key:
        """The key to run: an algorithm that replays a reverse SDE step. A checkpoint picks among architectures."""
        if not self.keys:
            raise TransportError("importing the package registers no adapter")
        keys = [key for key in (*self.training, *self.rollout) if key[1] in SDE_ALGORITHMS]
        if not keys:
            found = ", ".join(sorted({algorithm for _, algorithm in self.keys}))
            raise CannotRun(f"it registers {found}, and only {', '.join(SDE_ALGORITHMS)} replay a reverse SDE step")
        has_choice = len({architecture for architecture, _ in keys}) > 1
        named = open_checkpoint(checkpoint, weights=False).class_name if checkpoint and has_choice else None
        return min(keys, key=lambda key: (key[0] != named, key not in self.rollout))


_imported: dict[str, Adapters] = {}


def import_package(package: Package) -> Adapters:
    if package.module not in _imported:
        _imported[package.module] = _import(package)
    return _imported[package.module]


def _import(package: Package) -> Adapters:
    make_importable(package)
    both = registries(import_module("verl_omni.pipelines.model_base"))
    loops = import_module("verl.experimental.agent_loop.agent_loop")._agent_loop_registry
    before = [len(registry.history) for registry in both]
    wired = package.module in sys.modules
    with real_host_needs_explained():
        module = import_module(package.module)

    def is_own(dotted_name: str) -> bool:
        return f"{dotted_name}.".startswith(f"{package.module}.")

    def own(registry: Registry, earlier: int) -> dict[Key, Any]:
        defined_here = {key: cls for key, cls in registry.history if is_own(cls.__module__)}
        return defined_here or dict(registry.history[earlier:])

    training, rollout = map(own, both, before)
    clashes = []
    for registry, adapters in zip(both, (training, rollout), strict=True):
        for key, cls in registry.history:
            if key in adapters and cls is not adapters[key] and not is_own(cls.__module__):
                rival = ".".join(cls.__module__.split(".")[:3])
                clashes.append(Clash(key, adapters[key], rival, rival_wins=registry[key] is cls))
        # The dispatcher looks adapters up by key, and a package is to be judged by its own code.
        registry.update(adapters)
    agent_loop = next((entry["_target_"] for entry in loops.values() if is_own(entry["_target_"])), None)
    return Adapters(module, training, rollout, agent_loop, wired, clashes)


@contextmanager
def real_host_needs_explained() -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError) as error:
        if embedded.is_installed() and (name := embedded.missing_name(error)):
            raise CannotRun(f"it uses {name}, which the embedded host lacks: install VeRL-Omni") from error
        raise
