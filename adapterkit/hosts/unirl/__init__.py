"""The UniRL host: one package, and one set of weights, for both rollout and training."""

from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec

from adapterkit.errors import CannotRun
from adapterkit.project.package import Package


def require_unirl() -> None:
    if find_spec("unirl") is None:
        raise CannotRun("UniRL is not installed. On Python 3.12 or 3.13, run: pip install 'adapterkit[unirl]'")


def preload(packages: Sequence[Package], device: str, require_real_host: bool) -> None:
    """UniRL is always the real one, and needs the same imports for any package and device."""
    require_unirl()
    try:
        import_module(f"{__name__}.policy")
    except ImportError as error:
        raise CannotRun(f"UniRL cannot be imported ({error}). Run: pip install 'adapterkit[unirl]'") from error
