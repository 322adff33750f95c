"""What `new --from` stores can be committed: git takes it, it is small, and it names no folder of this machine."""

import json
import shutil

import pytest

from adapterkit.project.discovery import find_packages
from adapterkit.reference_models.twins.profile import stored_profile
from adapterkit.reference_models.twins.stored import write_family
from tests.forking import run_cli
from tests.reference_models.twins.editing import contents, edit
from tests.scaffold.outcomes import git, succeeded
from tests.scaffold.test_recipes import launch, settings


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private") / "model"
    write_family("FluxPipeline", folder)
    for config in ("model_index.json", "vae/config.json"):
        edit(folder / config, _name_or_path=str(folder))
    edit(folder / "tokenizer/tokenizer_config.json", name_or_path=str(folder), vocab_file=f"{folder}/vocab.json")
    (folder / "profile.json").write_text(stored_profile("FluxPipeline").to_json())
    return folder


def new(project, source, *options, name="My"):
    return succeeded(
        run_cli("new", name, "--from", source, "--profile", source / "profile.json", *options, cwd=project)
    )


def ignored(project):
    return git(project, "ls-files", "--others", "--ignored", "--exclude-standard").split()


@pytest.mark.parametrize("in_checkout", [False, True])
def test_no_file_names_a_folder_of_this_machine(source, tmp_path, in_checkout):
    if in_checkout:
        (tmp_path / "verl_omni/pipelines").mkdir(parents=True)
        (tmp_path / "verl_omni/pipelines/__init__.py").touch()
    new(tmp_path, source)
    assert [path for path, content in contents(tmp_path).items() if b"private" in content] == []
    [package] = find_packages([tmp_path])
    assert package.model == str(tmp_path / "tests" / ("model_configs" if in_checkout else "checkpoints") / "my")


def test_a_checkpoint_in_ones_own_project_is_the_recipes_default_wherever_that_moves(source, tmp_path):
    new(tmp_path / "before", shutil.copytree(source, tmp_path / "before/my $model"))
    project = (tmp_path / "before").rename(tmp_path / "after")
    assert settings(launch(project, "examples/*/*/*.sh", tmp_path))["model.path"] == f"{project}/my $model"


def test_a_checkpoint_that_git_ignores_is_no_default(source, tmp_path):
    git(tmp_path, "init", "--quiet")
    (tmp_path / ".gitignore").write_text("outputs/\n")
    new(tmp_path, shutil.copytree(source, tmp_path / "outputs/model"))
    assert "${MODEL_PATH:?" in (tmp_path / "examples/flowgrpo_trainer/my/run_my_lora.sh").read_text()


@pytest.mark.parametrize(
    ("file", "rules"),
    [
        (".gitignore", "**/checkpoints\n*.secret"),
        (".gitignore", "*.json\n*.secret"),
        (".gitignore", "examples/\ntokenizer*/\n*.secret"),
        ("tests/.gitignore", "*.secret\n*.json\nmy\n"),
        (".git/info/exclude", "tests\n*.secret\n"),
    ],
)
def test_git_takes_every_file_and_nothing_that_it_ignored_before(source, tmp_path, file, rules):
    git(tmp_path, "init", "--quiet")
    for path in ("tests/checkpoints/weights.json", "tests/a.secret", "examples/old.json", file):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(rules)
    before = ignored(tmp_path)
    new(tmp_path, source)
    new(tmp_path, source, name="Second")
    assert ignored(tmp_path) == before
    once = contents(tmp_path)
    new(tmp_path, source, "--force")
    assert contents(tmp_path) == once


def test_a_project_that_git_ignores_whole_gets_no_exceptions(source, tmp_path):
    git(tmp_path, "init", "--quiet")
    (tmp_path / ".gitignore").write_text("build/\n")
    new(tmp_path, source, "--out", "build/demo")
    assert list(tmp_path.rglob(".gitignore")) == [tmp_path / ".gitignore"]


def test_files_of_an_earlier_checkpoint_move_to_the_backup(source, tmp_path):
    new(tmp_path, source)
    stale = "tests/checkpoints/my/tokenizer/chat_template.jinja"
    (tmp_path / stale).write_text("earlier")
    assert f"remove  {stale}" in new(tmp_path, source, "--force").stdout
    assert not (tmp_path / stale).exists()
    assert (tmp_path / ".adapterkit/backups/1" / stale).read_text() == "earlier"


def test_a_checkpoint_that_lies_where_the_configs_go_only_gets_its_name(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "tests/checkpoints/my")
    new(tmp_path, folder, "--force")
    after = contents(folder)
    assert json.loads(after["model_index.json"])["_class_name"] == "My"
    assert [path for path, content in contents(source).items() if after[path] != content] == ["model_index.json"]
