"""RL frameworks, each behind the `Policy` seam. Importing this loads no heavy library."""

import logging
import os
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from adapterkit.errors import CannotRun
from adapterkit.hosts.imports import fast_imports
from adapterkit.hosts.policy import Policy, Setup
from adapterkit.project.importing import make_importable
from adapterkit.project.package import Package
from adapterkit.records import Host


def _host_module(host: Host) -> ModuleType:
    return import_module(f"{__name__}.{host.replace('-', '_')}")


def require_device(device: str) -> None:
    # Asking the driver's management library, unlike asking CUDA, leaves this process able to fork.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        raise CannotRun("--device cuda was asked for, but torch finds no GPU on this machine")


def require_release(package: Package) -> None:
    """Refuse a host that is too old. This imports nothing of it."""
    _host_module(package.host).require_release(package)


def preload(packages: Sequence[Package], device: str, require_real_host: bool = False) -> None:
    """Import the libraries that the packages need, and none of the user's code, so that forked workers share them.

    Packages that run on different copies of a host share less, so each worker calls this again for its own package.
    Raises `CannotRun` when a host is too old or, with the install command, when its engine is missing.
    """
    for package in packages:
        require_release(package)
    if device == "cpu":
        # With a GPU in sight, autograd starts threads for it, after which a process cannot fork ranks.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")
    with fast_imports():
        require_device(device)
        logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
        for host in dict.fromkeys(package.host for package in packages):
            _host_module(host).preload([each for each in packages if each.host == host], device, require_real_host)
    for library in ("diffusers", "transformers"):
        settings = import_module(f"{library}.utils.logging")
        settings.set_verbosity_error()
        settings.disable_progress_bar()


def import_host(package: Package) -> None:
    """Make the package importable, and import the checkout that it lies in, if any. Call `preload` first."""
    make_importable(package)
    if package.checkout:
        _host_module(package.host).import_host(package)


def open_policy(setup: Setup) -> Policy:
    """Import the package and load both of its sides. Call `preload` first."""
    import_host(setup.package)
    policy: Policy = import_module(f"{_host_module(setup.package.host).__name__}.policy").open_policy(setup)
    return policy
