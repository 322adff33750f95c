"""Pipelines scale images to pixel areas that their source fixes. A twin has no use for a million pixels."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any

AREA = 64 * 128
"""Scaled to this area and rounded to 32 pixels, 96x96, 64x128 and 128x64 stay as they are."""

AREA_CONSTANTS = {
    f"{private}{use}_IMAGE_{word}" for private in ("", "_") for use in ("VAE", "CONDITION") for word in ("SIZE", "AREA")
}
SIZE_FUNCTION = "calculate_dimensions"

Namespace = dict[str, Any]


class _SmallArea(int):
    """Remembers the area that it stands for, also in a module that has since imported it."""

    real_area: Any


def shrink_pixel_areas() -> None:
    """Turn the areas down to `AREA` in every module imported so far, copies made by `from ... import` included."""
    for names in _namespaces():
        shrink_pixel_areas_in(names)


def shrink_pixel_areas_in(names: Namespace) -> None:
    for name in AREA_CONSTANTS & names.keys():
        if not isinstance(names[name], _SmallArea):
            small = _SmallArea(AREA)
            small.real_area = names[name]
            names[name] = small
    function = names.get(SIZE_FUNCTION)
    if isinstance(function, FunctionType) and not hasattr(function, "uncapped"):
        names[SIZE_FUNCTION] = _capped(function)


@contextmanager
def real_pixel_areas() -> Iterator[None]:
    """Give every module its own areas back for a while: turned down, a wrong area equals the right one."""
    for names in _namespaces():
        for name in AREA_CONSTANTS & names.keys():
            names[name] = getattr(names[name], "real_area", names[name])
        if isinstance(function := names.get(SIZE_FUNCTION), FunctionType):
            names[SIZE_FUNCTION] = getattr(function, "uncapped", function)
    try:
        yield
    finally:
        shrink_pixel_areas()


def _namespaces() -> Iterator[Namespace]:
    for module in list(sys.modules.values()):
        if isinstance(module, ModuleType):
            # Asking a lazy module for an attribute would make it import something.
            yield object.__getattribute__(module, "__dict__")


def _capped(calculate_dimensions: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(calculate_dimensions)
    def capped(target_area: float, *args: Any, **kwargs: Any) -> Any:
        return calculate_dimensions(min(target_area, AREA), *args, **kwargs)

    vars(capped)["uncapped"] = calculate_dimensions
    return capped
