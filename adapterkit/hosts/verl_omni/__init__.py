"""The VeRL-Omni host: real vLLM-Omni, under real VeRL-Omni where there is one and the embedded host otherwise."""

import ast
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec

from adapterkit.errors import CannotRun
from adapterkit.hosts.verl_omni import embedded
from adapterkit.hosts.vllm import plugin, versions
from adapterkit.project.package import Package
from adapterkit.reference_models.twins.profile import stored_profiles

LIBRARIES = ("diffusers", "transformers", "vllm", "vllm_omni")


def preload(packages: Sequence[Package], device: str, require_real_host: bool) -> None:
    versions.require_engine()
    plugin.activate(device)
    try:
        import_module("adapterkit.hosts.vllm.engine")
    except ImportError as error:
        raise CannotRun(f"the installed vLLM-Omni does not import on this Python: {error}") from error
    in_checkout = any(package.checkout for package in packages)
    if in_checkout or (find_spec("verl_omni") and not embedded.is_installed()):
        _load_real_host(device, in_checkout)
    elif require_real_host:
        raise CannotRun("VeRL-Omni is not importable, and --require-real-host rules out the embedded host")
    else:
        embedded.install()
        _set_training_device(device)
    import_module(f"{__name__}.policy")
    modules = {module for package in packages for module in _library_imports(package)}
    for profile in stored_profiles().values():
        if profile.rollout_base.partition(":")[0] in modules:
            modules.add(profile.pipeline.partition(":")[0])
    for module in sorted(modules):
        # A name that does not import is the package's fault, and is reported when the package is imported.
        with suppress(Exception):
            import_module(module)


def _load_real_host(device: str, in_checkout: bool) -> None:
    try:
        _set_training_device(device)
        # A checkout's `verl_omni` holds the packages under test, so only the workers import it.
        import_module("verl.experimental.agent_loop.agent_loop" if in_checkout else "verl_omni")
    except ImportError as error:
        raise CannotRun(f"real VeRL-Omni has to run here, but it cannot be imported: {error}") from error


def _set_training_device(device: str) -> None:
    """verl answers `cuda` on any machine, and adapters build their schedulers on the device that it names."""
    import_module("verl.utils.device")
    for name, module in list(sys.modules.items()):
        if name.startswith(("verl.", "verl_omni.")) and "get_device_name" in vars(module):
            vars(module)["get_device_name"] = lambda: device


def _library_imports(package: Package) -> Iterator[str]:
    for file in package.path.glob("*.py"):
        with suppress(SyntaxError, ValueError):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.ImportFrom) and node.module and node.module.split(".")[0] in LIBRARIES:
                    yield node.module
                    yield from (f"{node.module}.{alias.name}" for alias in node.names if alias.name.islower())
