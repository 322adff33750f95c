"""Pipelines scale images to pixel areas that their source fixes. A twin has no use for a million pixels."""

import functools
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

AREA = 64 * 128
"""Scaled to this area and rounded to 32 pixels, 96x96, 64x128 and 128x64 stay as they are."""

AREA_CONSTANTS = {
    f"{private}{use}_IMAGE_{word}" for private in ("", "_") for use in ("VAE", "CONDITION") for word in ("SIZE", "AREA")
}
SIZE_FUNCTION = "calculate_dimensions"


def shrink_pixel_areas() -> None:
    """Turn the areas down to `AREA` in every module imported so far, copies made by `from ... import` included."""
    for module in list(sys.modules.values()):
        if not isinstance(module, ModuleType):
            continue
        # Asking a lazy module for an attribute would make it import something.
        names = object.__getattribute__(module, "__dict__")
        for name in AREA_CONSTANTS & names.keys():
            names[name] = AREA
        function = names.get(SIZE_FUNCTION)
        if isinstance(function, FunctionType) and not hasattr(function, "is_capped"):
            names[SIZE_FUNCTION] = _capped(function)


def _capped(calculate_dimensions: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(calculate_dimensions)
    def capped(target_area: float, *args: Any, **kwargs: Any) -> Any:
        return calculate_dimensions(min(target_area, AREA), *args, **kwargs)

    vars(capped)["is_capped"] = True
    return capped
