"""The UniRL host: one package, and one set of weights, for both rollout and training."""

from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec

from adapterkit.errors import CannotRun
from adapterkit.project.importing import add_to_path
from adapterkit.project.package import Package


def require_unirl() -> None:
    if find_spec("unirl") is None:
        raise CannotRun("UniRL is not installed. On Python 3.12 or 3.13, run: pip install 'adapterkit[unirl]'")


def preload(packages: Sequence[Package], device: str, require_real_host: bool) -> None:
    """UniRL is always the real one: that of the checkout in which a package lies, or else the installed one."""
    add_to_path([package.checkout for package in packages if package.checkout])
    require_unirl()
    try:
        for module in (f"{__name__}.policy", f"{__name__}.recipes", "unirl.train.backend.sharded_load"):
            import_module(module)
    except ImportError as error:
        raise CannotRun(f"UniRL cannot be imported ({error}). Run: pip install 'adapterkit[unirl]'") from error
