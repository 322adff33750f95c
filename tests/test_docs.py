"""The commands that the docs show."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from PIL import Image

from adapterkit.cli import app
from adapterkit.reference_models.twins.build import write_twin
from tests.corpus.edits import apply_edits, training
from tests.corpus.unirl_packages import import_unirl
from tests.forking import in_fork, run_cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
STAND_INS = {"/models/flux": "flux", "CHECKPOINT": "model", "60": "3", "500": "2"}


def blocks(page, language="console|sh|bash"):
    return re.findall(f"```(?:{language})\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(block):
    return [shlex.split(line, comments=True) for line in block.splitlines()]


def write_raw_data(folder):
    (folder / "raw.jsonl").write_text(blocks("docs/tutorial.md", "json")[0])
    for name in ("sky.png", "lake.png"):
        Image.radial_gradient("L").save(folder / name)


def follow(block, folder):
    for program, *arguments in commands(block):
        arguments = [STAND_INS.get(word, word) for word in arguments]
        if program == "adapterkit":
            finished = run_cli(*arguments, cwd=folder)
            assert finished.code == 0, (arguments, finished)
        elif program != "pip":
            subprocess.run([Path(sys.executable).with_name(program), *arguments], cwd=folder, check=True)


def test_every_command_of_the_tutorial_works_in_order(engine, tmp_path):
    write_raw_data(tmp_path)
    follow("".join(blocks("docs/tutorial.md")), tmp_path)
    assert (tmp_path / "run/metrics.jsonl").exists()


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
    assert run_cli("verify", cwd=tmp_path).stdout.startswith(shown)


def test_links_between_pages_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
