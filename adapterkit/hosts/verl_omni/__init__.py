"""The VeRL-Omni host: real vLLM-Omni, under real VeRL-Omni where there is one and the embedded host otherwise."""

import ast
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from adapterkit.errors import CannotRun
from adapterkit.hosts import loading
from adapterkit.hosts.verl_omni import embedded, registrations
from adapterkit.hosts.vllm import plugin, versions
from adapterkit.project.package import Package
from adapterkit.reference_models.twins.profile import stored_profiles

LIBRARIES = ("diffusers", "transformers", "vllm", "vllm_omni")
_MODULES = ("verl_omni", f"{__name__}.policy")
_ENVELOPE = "pipelines/diffusion_rollout_output.py"


def require_release(package: Package) -> None:
    folder = _real_folder(package)
    if folder and not (folder / _ENVELOPE).is_file():
        raise CannotRun(
            f"the VeRL-Omni in {folder.parent} is too old: it has no verl_omni/{_ENVELOPE}, which came with "
            "vLLM-Omni 0.27. Merge or rebase onto its commit a1139baf"
        )


def preload(packages: Sequence[Package], device: str, require_real_host: bool) -> None:
    versions.require_engine()
    plugin.activate(device)
    loading.import_host("the installed vLLM-Omni", ["adapterkit.hosts.vllm.engine"])
    real = [_real_folder(package) is not None for package in packages]
    if all(real):
        registrations.record_from_the_start()
        loading.import_host("verl, which real VeRL-Omni needs,", ["verl.experimental.agent_loop.agent_loop"])
        _set_training_device(device)
    elif not any(real):
        if require_real_host:
            raise CannotRun("VeRL-Omni is not importable, and --require-real-host rules out the embedded host")
        embedded.install()
        _set_training_device(device)
    # A checkout's `verl_omni` holds the packages under test, so only the workers import it.
    if not any(package.checkout for package in packages):
        loading.import_host("the installed VeRL-Omni", _MODULES)
    modules = {module for package in packages for module in _library_imports(package)}
    for profile in stored_profiles().values():
        if profile.rollout_base.partition(":")[0] in modules:
            modules.add(profile.pipeline.partition(":")[0])
    loading.import_ahead(["adapterkit.hosts.model", *sorted(modules)])


def import_host(package: Package) -> None:
    loading.import_host(f"the VeRL-Omni in {package.checkout}", _MODULES, package)


def _real_folder(package: Package) -> Path | None:
    """None if the embedded host is to run the package."""
    return loading.source_folder("verl_omni", package.checkout)


def _set_training_device(device: str) -> None:
    """verl answers `cuda` on any machine, and adapters build their schedulers on the device that it names."""
    import_module("verl.utils.device")
    for name, module in list(sys.modules.items()):
        if name.startswith(("verl.", "verl_omni.")) and "get_device_name" in vars(module):
            vars(module)["get_device_name"] = lambda: device


def _library_imports(package: Package) -> Iterator[str]:
    for file in package.path.glob("*.py"):
        with suppress(OSError, SyntaxError, ValueError, RecursionError):  # importing the package reports these
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.ImportFrom) and node.module and node.module.split(".")[0] in LIBRARIES:
                    yield node.module
                    yield from (f"{node.module}.{alias.name}" for alias in node.names if alias.name.islower())
