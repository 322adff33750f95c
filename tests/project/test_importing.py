import importlib
import os
import py_compile

import pytest

from adapterkit.errors import CannotRun
from adapterkit.project.importing import make_importable
from adapterkit.project.package import Package
from tests.forking import in_fork


def test_bytecode_never_hides_an_edit_of_the_same_size_and_second(tmp_path):
    (tmp_path / "edited").mkdir()
    files = [tmp_path / "edited/__init__.py", tmp_path / "edited/inner.py"]
    for file in files:
        file.write_text("SIGN = +1")
        py_compile.compile(file)
        before = file.stat()
        file.write_text("SIGN = -1")
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

    def signs():
        make_importable(Package(tmp_path / "edited", "edited", tmp_path))
        return [importlib.import_module(name).SIGN for name in ("edited", "edited.inner")]

    assert in_fork(signs) == [-1, -1]


@pytest.mark.parametrize(("name", "cause"), [("os", "has taken the name"), ("pkg.bak", "without a dot")])
def test_a_folder_that_an_import_would_not_reach_is_refused(tmp_path, name, cause):
    with pytest.raises(CannotRun, match=cause):
        make_importable(Package(tmp_path / name, name, tmp_path))
