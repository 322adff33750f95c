import pytest

from tests.verify.projects import Project


@pytest.fixture
def project(engine, tmp_path):
    return Project(tmp_path)
