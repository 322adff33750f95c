import sys
from types import ModuleType

from adapterkit.reference_models.twins.areas import AREA, shrink_pixel_areas
from tests.forking import in_fork

ADAPTER = """
VAE_IMAGE_SIZE = _VAE_IMAGE_AREA = CONDITION_IMAGE_AREA = 1024 * 1024

def calculate_dimensions(target_area, ratio):
    return target_area

def __getattr__(name):
    raise AssertionError(f"a lazy module was asked for {name}")
"""


def shrink_twice():
    adapter = sys.modules["adapter"] = ModuleType("adapter")
    exec(ADAPTER, vars(adapter))
    shrink_pixel_areas()
    wrapped = adapter.calculate_dimensions
    shrink_pixel_areas()
    assert adapter.calculate_dimensions is wrapped
    constants = {adapter.VAE_IMAGE_SIZE, adapter._VAE_IMAGE_AREA, adapter.CONDITION_IMAGE_AREA}
    return constants, wrapped(1024 * 1024, 1), wrapped(target_area=100, ratio=1)


def test_an_adapters_own_copies_are_turned_down_once():
    assert in_fork(shrink_twice) == ({AREA}, AREA, 100)
