"""The commands that the docs show."""

import os
import re
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import typer

from adapterkit.cli import app
from adapterkit.reference_models.twins.build import write_twin
from tests.corpus.edits import apply_edits, training
from tests.corpus.unirl_packages import import_unirl
from tests.forking import in_fork, run_cli
from tests.scaffold.outcomes import git

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
TUTORIAL = "docs/tutorial.md"
STAND_INS = {"/models/flux": "flux", "CHECKPOINT": "model", "60": "3", "500": "2"}


def blocks(page, language="console|sh|bash"):
    return re.findall(f"```(?:{language})\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(block):
    return [shlex.split(line, comments=True) for line in block.splitlines()]


def write_raw_data(folder):
    [block] = [block for block in blocks(TUTORIAL) if "> outputs/raw.jsonl" in block]
    follow(block.replace("outputs/", ""), folder)


def follow(block, folder):
    """adapterkit runs in a fork, which has the engines loaded already, and all else in a shell."""
    for line, (program, *arguments) in zip(block.splitlines(), commands(block), strict=True):
        if program == "adapterkit":
            finished = run_cli(*(STAND_INS.get(word, word) for word in arguments), cwd=folder)
            assert finished.code == 0, (arguments, finished)
        elif program == "cd":
            folder = folder.joinpath(*arguments)
        elif program != "pip":
            in_shell(line, folder)


def in_shell(script, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    author = {f"GIT_{role}_{part}": "test" for role in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL")}
    environment = os.environ | author | {"PATH": path, "GIT_CONFIG_GLOBAL": os.devnull}
    subprocess.run(["bash", "-euc", script], cwd=folder, env=environment, check=True)


def assert_the_tutorial_left_nothing_behind(page, project):
    assert (project / "outputs/run/metrics.jsonl").exists()
    assert git(project, "status", "--porcelain") == ""
    ignored = git(project, "ls-files", "--others", "--ignored", "--exclude-standard").split()
    assert [path for path in ignored if not path.startswith("outputs/") and "__pycache__" not in path] == []
    commit = git(project, "show")
    assert str(project.parent) not in commit and "outputs/model" not in commit
    named = re.findall(r"`(\w+/[\w./]*)`", page)
    assert len(named) > 5 and [path for path in named if not (project / path).exists()] == []


def test_the_tutorial_ends_in_a_commit_from_which_a_clone_verifies(engine, tmp_path):
    """Without VeRL-Omni, a project that ignores the same folders stands in for its clone."""
    (project := tmp_path / "project").mkdir()
    (project / ".gitignore").write_text("**/checkpoints\n**/outputs\n__pycache__/\n")
    git(project, "init", "--quiet")
    page = (ROOT / TUTORIAL).read_text().replace("verl_omni/pipelines/", "")
    follow("".join(blocks(TUTORIAL)).replace("verl_omni/pipelines/", ""), project)
    assert_the_tutorial_left_nothing_behind(page, project)


@pytest.mark.full
def test_the_tutorial_works_word_for_word_in_a_clone_of_verl_omni(tmp_path):
    installed = find_spec("verl_omni")
    checkout = Path(installed.origin).parents[1] if installed else None
    if not checkout or not (checkout / ".git").exists():
        pytest.skip("VeRL-Omni is not installed from a clone")
    git(tmp_path, "clone", "--quiet", checkout, "verl-omni")
    in_shell("".join(blocks(TUTORIAL)), tmp_path / "verl-omni")
    assert_the_tutorial_left_nothing_behind((ROOT / TUTORIAL).read_text(), tmp_path / "verl-omni")


def test_every_option_that_a_page_shows_exists():
    shown = [words for page in PAGES for block in blocks(page) for words in commands(block) if words[0] == "adapterkit"]
    assert len(shown) > 20
    for _, name, *arguments in shown:
        typer.main.get_command(app).commands[name].make_context(name, arguments)


@pytest.mark.full
@pytest.mark.parametrize(("page", "number"), [("new", 0), ("new", 2), ("twins", 0), ("unirl", 0), ("unirl", 1)])
def test_the_commands_for_an_empty_folder_work(engine, tmp_path, page, number):
    if page == "unirl":
        import_unirl()
    in_fork(write_twin, "FluxPipeline", tmp_path / "flux")
    before = set(os.listdir(tmp_path))
    follow(blocks(f"docs/{page}.md")[number], tmp_path)
    assert set(os.listdir(tmp_path)) > before


@pytest.mark.full
def test_the_commands_for_data_and_training_work(engine, tmp_path):
    write_raw_data(tmp_path)
    (tmp_path / "my_rewards.py").write_text("def score(media, rows):\n    return media.float().flatten(1).mean(1)\n")
    in_fork(write_twin, "QwenImageEditPlusPipeline", tmp_path / "model", class_name="MyEditPipeline")
    follow("adapterkit new MyEditPipeline\n" + blocks("docs/data.md")[0], tmp_path)
    (tmp_path / "data/train.parquet").symlink_to("my_edit/train.parquet")
    follow("".join(blocks("docs/training.md")), tmp_path)
    assert len((tmp_path / "run/metrics.jsonl").read_text().splitlines()) == 2


@pytest.mark.full
def test_the_readmes_failure_report_is_a_real_one(engine, tmp_path):
    follow("adapterkit new MyEditPipeline", tmp_path)
    injected = '        tokens = model_inputs["hidden_states"].shape[1]\n'
    lost = '        both[1] and both[1]["hidden_states"][:, both[1]["_target_seq_len"] :].zero_()\n'
    apply_edits(tmp_path / "my_edit_flow_grpo", [training(injected, lost + injected)])
    [shown] = blocks("README.md", "text")
    report = run_cli("verify", cwd=tmp_path).stdout
    assert report.replace("verl-omni (real)", "verl-omni (embedded)").startswith(shown)


def test_links_between_pages_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
