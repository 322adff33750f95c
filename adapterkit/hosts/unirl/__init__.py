"""The UniRL host: one package, and one set of weights, for both rollout and training."""

from collections.abc import Sequence
from importlib.util import find_spec

from adapterkit.errors import CannotRun
from adapterkit.hosts import loading
from adapterkit.project.package import Package

_MODULES = (f"{__name__}.policy", f"{__name__}.recipes", "unirl.train.backend.sharded_load")
_SAMPLE = "types/sample.py"


def require_unirl() -> None:
    if find_spec("unirl") is None:
        raise CannotRun("UniRL is not installed. On Python 3.12 or 3.13, run: pip install 'adapterkit[unirl]'")


def require_release(package: Package) -> None:
    """UniRL is always the real one: that of the checkout in which the package lies, or else the installed one."""
    folder = loading.source_folder("unirl", package.checkout)
    if folder is None:
        require_unirl()
    elif not (folder / _SAMPLE).is_file():
        raise CannotRun(f"the UniRL in {folder.parent} is too old: it has no unirl/{_SAMPLE}. Use 0.2.0 or later")


def preload(packages: Sequence[Package], device: str, require_real_host: bool) -> None:
    if any(package.checkout for package in packages):
        # A checkout's `unirl` holds the packages under test, so only the workers import it.
        loading.import_ahead(["adapterkit.hosts.model", "diffusers.training_utils", "hydra", "ray"])
    else:
        loading.import_host("the installed UniRL (pip install 'adapterkit[unirl]')", _MODULES)


def import_host(package: Package) -> None:
    loading.import_host(f"the UniRL in {package.checkout}", _MODULES, package)
