import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from adapterkit.reference_models.twins.profile import stored_profiles
from adapterkit.scaffold import plan, unirl
from adapterkit.scaffold.target import Target
from tests.corpus.unirl_packages import LANGUAGE, failures, import_unirl, language_checkpoint, write_package
from tests.forking import run_cli
from tests.scaffold.test_own_pipelines import configs  # noqa: F401 (a fixture)

IMAGE_PROFILES = {key: each for key, each in stored_profiles().items() if each.latents.layout != "video"}
# Between them: lists of rows, a schedule that ends at sigma 0, shared position ids, and guidance as an input.
IN_EVERY_RUN = ("ZImagePipeline", "FluxKontextPipeline")
PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"


@pytest.fixture(autouse=True)
def imported():
    import_unirl()


def succeeds(*arguments, cwd):
    finished = run_cli(*arguments, cwd=cwd)
    assert finished.code == 0, finished
    return finished.stdout


def test_new_verify_and_train_pass_with_no_edit(tmp_path):
    succeeds("new", "MyEditPipeline", "--host", "unirl", cwd=tmp_path)
    results = json.loads(succeeds("verify", "--format", "json", cwd=tmp_path))["results"]
    passed = {each["id"] for each in results if each["status"] == "passed"}
    assert {"replay-parity", "cfg-condition", "meta-init", "recipe", "support-matrix"} <= passed
    succeeds("train", "--steps", 2, "--group-size", 2, "--prompts", 1, "--out", "run", cwd=tmp_path)
    steps = [json.loads(line) for line in (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()]
    assert [step["ratio_max_error"] < 1e-5 < step["grad_norm"] for step in steps] == [True, True]


@pytest.mark.parametrize("family", IN_EVERY_RUN)
def test_other_conventions_follow_the_stock_pipeline(family, tmp_path):
    selected = "rollout-parity,decoded-output,replay-transition,slice-and-join,recipe"
    assert failures(write_package(tmp_path, family), "--examples", 1, "--select", selected) == {}


@pytest.mark.full
@pytest.mark.parametrize("family", IMAGE_PROFILES)
def test_every_image_family_verifies_and_trains(family, tmp_path):
    assert failures(write_package(tmp_path, family)) == {}
    succeeds("train", "--group-size", 2, "--prompts", 1, cwd=tmp_path)


@pytest.mark.full
def test_a_traced_checkpoint_verifies(tmp_path):
    succeeds("tiny", "StableDiffusion3Pipeline", "--out", "checkpoint", cwd=tmp_path)
    succeeds("new", "MyPipeline", "--host", "unirl", "--from", "checkpoint", cwd=tmp_path)
    assert failures(tmp_path, "--examples", 1, "--select", "rollout-parity,replay-transition,recipe") == {}


def test_a_pipeline_of_ones_own_with_contrary_conventions_trains(configs, tmp_path):  # noqa: F811
    shutil.copy(Path(__file__).with_name("toy.py"), tmp_path)
    succeeds(
        "new", "ToyPipeline", "--host", "unirl", "--from", configs, "--pipeline", "toy:ContraryPipeline", cwd=tmp_path
    )
    assert failures(tmp_path, "--examples", 1) == {}
    succeeds("train", "--group-size", 2, "--prompts", 1, cwd=tmp_path)


def test_generated_code_passes_ruff_and_needs_no_adapterkit(tmp_path):
    for key, profile in IMAGE_PROFILES.items():
        target = Target("MyRatherLongEditPipeline", tmp_path / key, "adapterkit new")
        plan.write(target.out, unirl.files(target, profile))
    write_package(tmp_path / "language", LANGUAGE)
    for command in (["check"], ["format", "--diff"]):
        subprocess.run(
            [sys.executable, "-m", "ruff", *command, "--no-cache", "--config", PYPROJECT, tmp_path], check=True
        )
    for package in tmp_path.glob("*/*_unirl"):
        code = [line.strip() for file in package.glob("*.py") for line in file.read_text().splitlines()]
        code = [line for line in code if line and not line.startswith("#")]
        assert not any("adapterkit" in line for line in code)


@pytest.mark.parametrize(("model_type", "chat_template"), [("llama", True), ("gpt2", False)])
def test_a_language_model_gets_an_autoregressive_stage(model_type, chat_template, tmp_path):
    checkpoint = language_checkpoint(tmp_path / "checkpoint", model_type)
    if not chat_template:
        (checkpoint / "chat_template.jinja").unlink()
    succeeds("new", "MyChat", "--host", "unirl", "--from", "checkpoint", cwd=tmp_path)
    assert {file.name for file in (tmp_path / "my_chat_unirl").glob("*.py")} & {"ar.py", "diffusion.py"} == {"ar.py"}
    assert failures(tmp_path) == {}
    assert run_cli("train", cwd=tmp_path).code == 2


@pytest.mark.full
def test_real_weights_pass(tmp_path):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    written = run_cli("new", "SmolPipeline", "--host", "unirl", "--from", model, cwd=tmp_path)
    if "out of reach" in written.stderr:
        pytest.skip("the Hub is out of reach")
    assert f"| LlamaForCausalLM from {model}" in succeeds("verify", "--model", model, cwd=tmp_path)


def test_a_video_pipeline_is_refused(tmp_path):
    finished = run_cli("new", "MyPipeline", "--host", "unirl", "--like", "WanPipeline", cwd=tmp_path)
    assert (finished.code, "only image pipelines" in finished.stderr, list(tmp_path.iterdir())) == (2, True, [])


def test_in_a_checkout_the_row_joins_the_matrix_once(tmp_path):
    models = tmp_path / "unirl" / "models"
    models.mkdir(parents=True)
    (models / "__init__.py").touch()
    table = f"{unirl.MATRIX_HEAD}\n| [`old/`](old/) | | | | | | | |\n"
    (models / "README.md").write_text(f"### Image diffusion\n\n{table}\n### Video diffusion\n\n{table}")
    for _ in range(2):
        succeeds("new", "MyEditPipeline", "--host", "unirl", "--force", cwd=tmp_path)
    images, videos = (models / "README.md").read_text().split("### Video")
    assert (images.count("[`my_edit/`](my_edit/)"), videos.count("my_edit"), "old/" in images) == (1, 0, True)
    recipe = tmp_path / "examples/diffusion/my_edit/my_edit_trainside.yaml"
    assert "_target_: unirl.models.my_edit.pipeline.MyEditPipeline" in recipe.read_text()


def test_in_a_checkout_neither_a_shipped_package_nor_an_edited_row_is_lost(tmp_path):
    models = tmp_path / "unirl" / "models"
    (models / "qwen_image").mkdir(parents=True)
    (models / "__init__.py").touch()
    (models / "qwen_image/__init__.py").write_text("shipped")
    finished = run_cli("new", "QwenImagePipeline", "--host", "unirl", "--force", cwd=tmp_path)
    assert (finished.code, "a package of the checkout's own" in finished.stderr) == (2, True)
    assert [file.read_text() for file in (models / "qwen_image").iterdir()] == ["shipped"]

    readme = f"### Image diffusion\n\n{unirl.MATRIX_HEAD}\n| [`my/`](my/) | mine |\n".replace("\n", "\r\n").encode()
    (models / "README.md").write_bytes(readme)
    assert "another row" in run_cli("new", "My", "--host", "unirl", cwd=tmp_path).stderr
    succeeds("new", "My", "--host", "unirl", "--force", cwd=tmp_path)
    assert (tmp_path / ".adapterkit/backups/1/unirl/models/README.md").read_bytes() == readme
    assert (models / "README.md").read_bytes().count(b"\r\n") == readme.count(b"\r\n")


@pytest.mark.parametrize("family", ["FluxKontextPipeline", "Flux2Pipeline"], ids=["an image", "a processor"])
def test_without_torchvision_the_package_is_not_blamed(family, tmp_path, monkeypatch):
    write_package(tmp_path, family)
    monkeypatch.setitem(sys.modules, "torchvision", None)
    finished = run_cli("verify", "--select", "loads", cwd=tmp_path)
    assert (finished.code, "needs torchvision" in finished.stdout + finished.stderr) == (2, True)


@pytest.mark.parametrize("command", [["new", "OtherPipeline", "--host", "unirl"], ["verify"], ["train"]])
def test_without_unirl_the_install_command_is_given(command, tmp_path, monkeypatch):
    succeeds("new", "MyPipeline", "--host", "unirl", cwd=tmp_path)
    monkeypatch.setitem(sys.modules, "unirl", None)
    finished = run_cli(*command, cwd=tmp_path)
    assert finished.code == 2
    assert "pip install 'adapterkit[unirl]'" in finished.stdout + finished.stderr
