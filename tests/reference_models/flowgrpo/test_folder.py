import shutil
from pathlib import Path

import pytest
import torch

from adapterkit.errors import CannotRun
from adapterkit.reference_models.flowgrpo import folder
from adapterkit.reference_models.flowgrpo.folder import RunFolder
from adapterkit.reference_models.flowgrpo.settings import Settings


@pytest.fixture
def run(tmp_path):
    run = RunFolder(tmp_path, resume=False, writes=True)
    with run.claimed():
        run.begin(Settings())
        run.log({"step": 1})
        run.save({"weight": torch.ones(100)})
        yield run


def test_runs_without_a_folder_each_get_their_own_and_the_last_is_resumed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = [RunFolder(None, resume=False, writes=True) for _ in range(2)]
    for seed, each in enumerate(runs):
        with each.claimed():
            each.begin(Settings(seed=seed))
    assert [each.path for each in runs] == [Path("runs/1"), Path("runs/2")]
    shutil.rmtree("runs/1")
    assert RunFolder(None, resume=False, writes=True).path == Path("runs/3")
    assert RunFolder(None, resume=True, writes=True).saved_settings() == Settings(seed=1)


def test_two_runs_do_not_share_a_folder(run):
    with pytest.raises(CannotRun, match="another run is writing"), RunFolder(run.path, True, writes=True).claimed():
        pass


@pytest.mark.parametrize(
    "text", ['{"format_version": 1, "settings": {"steps": "many"}}', "[" * 100_000], ids=["a word", "bottomless"]
)
def test_settings_that_make_no_sense_are_named(run, text):
    (run.path / folder.SETTINGS).write_text(text)
    with pytest.raises(CannotRun, match=folder.SETTINGS):
        RunFolder(run.path, resume=True, writes=True).saved_settings()


def test_another_format_is_refused(run, monkeypatch):
    monkeypatch.setattr(folder, "FORMAT_VERSION", 2)
    resumed = RunFolder(run.path, resume=True, writes=True)
    for read in (resumed.saved_settings, resumed.load):
        with pytest.raises(CannotRun, match="format version 1"):
            read()


@pytest.mark.parametrize("name", [folder.SETTINGS, folder.CHECKPOINT])
def test_a_truncated_file_is_named(run, name):
    (run.path / name).write_bytes((run.path / name).read_bytes()[:-20])
    resumed = RunFolder(run.path, resume=True, writes=True)
    with pytest.raises(CannotRun, match=name):
        resumed.saved_settings()
        resumed.load()
