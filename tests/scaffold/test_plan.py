import signal
from pathlib import Path

import pytest

from adapterkit.errors import CannotRun
from adapterkit.scaffold.plan import File, write
from tests.forking import in_fork

FILES = {Path("old"): File(b"new"), Path("folder/deep/created"): File(b"new")}


def test_a_failure_half_way_puts_everything_back(tmp_path):
    (tmp_path / "old").write_text("old")
    with pytest.raises(CannotRun, match="Nothing was written"):
        write(tmp_path, FILES | {Path("x" * 300): File(b"")})
    assert [path.name for path in tmp_path.iterdir()] == ["old"]
    assert (tmp_path / "old").read_text() == "old"


def test_a_failure_removes_even_the_output_folder(tmp_path):
    with pytest.raises(CannotRun, match="Nothing was written"):
        write(tmp_path / "new/folder", FILES | {Path("x" * 300): File(b"")})
    assert not list(tmp_path.iterdir())


def test_ctrl_c_waits_until_every_file_is_written(tmp_path):
    class Interrupted(dict):
        def items(self):
            signal.raise_signal(signal.SIGINT)
            return FILES.items()

    def interrupted():
        with pytest.raises(KeyboardInterrupt):
            write(tmp_path, Interrupted())

    in_fork(interrupted)
    assert {path.relative_to(tmp_path) for path in tmp_path.rglob("*") if path.is_file()} == set(FILES)


def test_an_edit_follows_a_link_and_an_overwrite_does_not(tmp_path):
    for name in ("edited", "replaced"):
        (tmp_path / f"{name}.real").write_text("old")
        (tmp_path / name).symlink_to(f"{name}.real")
    write(tmp_path, {Path("edited"): File(b"new", is_edit=True), Path("replaced"): File(b"new")})
    assert (tmp_path / "edited.real").read_text() == "new"
    assert (tmp_path / "replaced.real").read_text() == "old"
