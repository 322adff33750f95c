import pytest

from tests.corpus.unirl_packages import import_unirl


@pytest.fixture(autouse=True)
def unirl():
    import_unirl()
