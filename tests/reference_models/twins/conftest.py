import functools
import shutil

import pytest

from adapterkit.reference_models.twins.build import write_twin


@pytest.fixture(scope="session")
def twin(tmp_path_factory):
    """`twin(family)` is a folder that tests share and must not change."""

    @functools.cache
    def build(family):
        out = tmp_path_factory.mktemp("twins") / family
        write_twin(family, out)
        return out

    return build


@pytest.fixture
def checkpoint(twin, tmp_path):
    """A tiny checkpoint to edit."""
    return shutil.copytree(twin("QwenImageEditPlusPipeline"), tmp_path / "checkpoint")
