import sys
from types import ModuleType

from adapterkit.reference_models.twins.areas import AREA, real_pixel_areas, shrink_pixel_areas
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


def areas_inside_and_after():
    adapter = sys.modules["adapter"] = ModuleType("adapter")
    exec(ADAPTER, vars(adapter))
    del adapter.__getattr__
    shrink_pixel_areas()
    importer = sys.modules["importer"] = ModuleType("importer")
    exec("from adapter import VAE_IMAGE_SIZE, calculate_dimensions", vars(importer))

    def areas():
        return [(int(each.VAE_IMAGE_SIZE), each.calculate_dimensions(384 * 384, 1)) for each in (adapter, importer)]

    with real_pixel_areas():
        inside = areas()
    return inside, areas()


def test_the_real_areas_come_back_for_a_while_also_where_they_were_imported_turned_down():
    assert in_fork(areas_inside_and_after) == ([(1024 * 1024, 384 * 384)] * 2, [(AREA, AREA)] * 2)
