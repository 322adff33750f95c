import errno
import itertools
import json
import math
import os
import shutil
import signal
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from PIL import Image

from adapterkit.reference_models.twins.build import write_twin
from adapterkit.reference_models.twins.checkpoint import Checkpoint
from tests.forking import FORK, in_fork, run_cli
from tests.reference_models.flowgrpo.runs import changed, checkpoint, metrics, train

STEPS = ["--steps", 4, "--group-size", 4, "--kl-weight", 0.1]


@pytest.fixture(scope="module")
def reference(projects, tmp_path_factory):
    """An unbroken run that takes both the plain and the fast path."""
    out = tmp_path_factory.mktemp("reference")
    finished = train(projects["sd3"], out, *STEPS)
    assert finished.code == 0 and "faster way" not in finished.stdout, finished
    assert "reward colour (closeness to red)" in finished.stdout
    return out


def assert_same_training(out, reference):
    """Adam's first moments are sums of the gradients. Its weights would magnify the rounding of those near zero."""
    actual, expected = (
        torch.cat([value.flatten() for name, value in sorted(checkpoint(each).items()) if name.endswith("/exp_avg")])
        for each in (out, reference)
    )
    assert (actual - expected).norm() < 0.02 * expected.norm()
    for name in ("reward_mean", "grad_norm"):
        assert metrics(out)[0][name] == pytest.approx(metrics(reference)[0][name], rel=1e-3)


@pytest.mark.parametrize(("family", "precision"), [("edit", "fp32"), ("image", "fp32"), ("edit", "bf16")])
def test_generated_packages_pass_on_both_paths(family, precision, projects, tmp_path):
    finished = train(projects[family], tmp_path, "--steps", 3, "--prompts", 1, "--precision", precision)
    assert finished.code == 0 and "faster way" not in finished.stdout, finished
    lines = metrics(tmp_path)
    assert [line["step"] for line in lines] == [1, 2, 3]
    for line in lines:
        assert line["ratio_max_error"] < (1e-5 if precision == "fp32" else 1e-2)
        assert line["grad_norm"] > 0 and line["seconds"] > 0 and 0 < line["reward_mean"] < 1
        assert abs(line["loss"]) < 1e-5  # The advantages cancel.


def test_shared_weights_keep_the_ratio_at_one_in_bf16_with_positions_past_256(projects, tmp_path):
    assert run_cli("new", "MyPipeline", "--like", "LongCatImagePipeline", "--out", tmp_path).code == 0
    cheap = "--prompts", 1, "--num-inference-steps", 2, "--guidance-scale", 1, "--max-sequence-length", 512
    finished = train(tmp_path, tmp_path / "run", "--steps", 3, "--precision", "bf16", *cheap)
    assert finished.code == 0 and "faster way" not in finished.stdout, finished
    assert metrics(tmp_path / "run")[2]["ratio_max_error"] < 1e-5


def test_a_run_shows_its_samples_and_its_course(reference):
    before, after = (Image.open(reference / f"samples_{when}.png") for when in ("before", "after"))
    assert before.size == after.size == (4 * 32, 32) and before.tobytes() != after.tobytes()
    assert Image.open(reference / "plot.png").format == "PNG"
    first, *later = (line["kl"] for line in metrics(reference))
    assert first == 0 and min(later) > 0


def test_diffusers_loads_the_lora_at_its_trained_strength(reference, tmp_path):
    def largest_error():
        from diffusers import StableDiffusion3Pipeline

        assert run_cli("tiny", "StableDiffusion3Pipeline", "--out", tmp_path).code == 0
        pipeline = StableDiffusion3Pipeline.from_pretrained(tmp_path)
        pipeline.load_lora_weights(reference, weight_name="pytorch_lora_weights.safetensors", adapter_name="mine")
        trained, errors = checkpoint(reference), []
        for name in trained:
            layer, found, _ = name.partition(".lora_B.default.weight")
            if found and "/" not in name:
                update = 16 / 8 * trained[name] @ trained[name.replace("lora_B", "lora_A")]
                loaded = pipeline.transformer.get_submodule(layer).get_delta_weight("mine")
                errors.append(((loaded - update).norm() / update.norm()).item())
        return max(errors)

    assert in_fork(largest_error) < 1e-5


@pytest.mark.parametrize("options", [["--no-fast"], ["--batch-size", 3, "--gradient-checkpointing"]], ids=str)
def test_how_the_work_is_done_does_not_change_the_update(options, projects, reference, tmp_path):
    finished = train(projects["sd3"], tmp_path, *STEPS, *options)
    assert finished.code == 0, finished
    assert_same_training(tmp_path, reference)


def train_on_two_ranks(project, tmp_path, *options):
    def rank(index):
        os.environ.update(RANK=str(index), WORLD_SIZE="2")
        meet = partial(torch.distributed.init_process_group, init_method=f"file://{tmp_path}/store")
        with patch.object(torch.distributed, "init_process_group", partial(meet, rank=index, world_size=2)):
            finished = train(project, tmp_path / "run", *options)
        assert finished.code == 0 and bool(finished.stdout.strip().endswith("run")) == (index == 0), finished

    ranks = [FORK.Process(target=rank, args=[index]) for index in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0, 0]


def test_two_ranks_make_the_update_of_one_process(projects, reference, tmp_path):
    train_on_two_ranks(projects["sd3"], tmp_path, *STEPS)
    assert_same_training(tmp_path / "run", reference)


@pytest.mark.full
def test_two_ranks_show_together_that_their_ratio_error_is_rounding(projects, tmp_path):
    train_on_two_ranks(projects["sd3"], tmp_path, *STEPS, "--batch-size", 3, "--precision", "bf16")
    assert [line["ratio_max_error"] > 1e-4 for line in metrics(tmp_path / "run")[:2]] == [True, True]


def test_later_epochs_are_clipped(projects, tmp_path):
    assert train(projects["sd3"], tmp_path, "--epochs", 2).code == 0
    (line,) = metrics(tmp_path)
    assert line["clip_fraction"] > 0 and line["ratio_max_error"] < 1e-5


def test_a_rollout_that_cannot_draw_a_group_at_once_still_trains(projects, tmp_path):
    body = """
    def forward(self, req):
        assert req.requests[0].sampling_params.num_outputs_per_prompt == 1
        return super().forward(req)
    """
    finished = train(changed(projects["sd3"], tmp_path / "project", rollout=body), tmp_path / "run", "--steps", 3)
    assert finished.code == 0 and "Each sample stays a request of its own" in finished.stdout, finished


def test_it_trains_on_a_parquet_file_and_the_reward_sees_its_rows(projects, tmp_path):
    Image.new("RGB", (96, 96), "blue").save(tmp_path / "blue.png")
    (tmp_path / "raw.jsonl").write_text(json.dumps({"prompt": "[red] $(x)", "image": "blue.png", "ground_truth": "7"}))
    (converter,) = projects["edit"].glob("examples/*/*/prepare_data.py")
    subprocess.run([sys.executable, converter, "raw.jsonl", "--out", "data"], cwd=tmp_path, check=True)
    (tmp_path / "mine.py").write_text(
        "def reward(media, rows):\n"
        "    assert rows[0].prompt == '[red] $(x)' and rows[0].images[0].getpixel((0, 0)) == (0, 0, 255)\n"
        "    return media.flatten(1).float().mean(1) / 255 + int(rows[0].ground_truth)\n"
    )
    finished = train(projects["edit"], "run", "--data", "data/train.parquet", "--reward", "mine:reward", cwd=tmp_path)
    assert finished.code == 0, finished
    assert 7 < metrics(tmp_path / "run")[0]["reward_mean"] < 8


def standard_errors_gained(out):
    rewards = [line["reward_mean"] for line in metrics(out)]
    first, last = rewards[:10], rewards[-10:]
    error = math.sqrt((statistics.variance(first) + statistics.variance(last)) / 10)
    return (statistics.mean(last) - statistics.mean(first)) / error


@pytest.mark.parametrize("sign", [1, -1])
def test_the_reward_follows_the_advantages(sign, projects, tmp_path):
    from adapterkit.reference_models.flowgrpo import loop, objective

    with patch.object(loop, "group_advantages", lambda rewards: sign * objective.group_advantages(rewards)):
        finished = train(projects["sd3"], tmp_path, "--steps", 30, "--group-size", 8, "--save-every", 30)
    assert finished.code == 0, finished
    assert sign * standard_errors_gained(tmp_path) > 3


@pytest.mark.full
@pytest.mark.parametrize("seed", range(3))
def test_the_defaults_learn_on_the_edit_twin(seed, projects, tmp_path):
    finished = run_cli("train", projects["edit"], "--steps", 60, "--device", "cpu", "--seed", seed, "--out", tmp_path)
    assert finished.code == 0, finished
    assert standard_errors_gained(tmp_path) > 3


def fail(error):
    raise error


@pytest.mark.parametrize(
    ("step", "stop", "code", "message"),
    [
        (1, lambda: os.kill(os.getpid(), signal.SIGKILL), 1, "crashed: Killed"),
        (2, lambda: signal.raise_signal(signal.SIGINT), 130, "Interrupted"),
        (3, lambda: fail(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))), 2, "No space left"),
        (4, lambda: fail(torch.OutOfMemoryError()), 2, "--gradient-checkpointing"),
    ],
    ids=["kill", "ctrl-c", "full disk", "out of memory"],
)
def test_a_run_stopped_while_it_saves_resumes_to_the_same_weights(
    step, stop, code, message, projects, reference, tmp_path
):
    replace, saves = Path.replace, itertools.count(1)

    def stop_in_time(source, target):
        if Path(target).name == "checkpoint.safetensors" and next(saves) == step:
            stop()
        return replace(source, target)

    with patch.object(Path, "replace", stop_in_time):
        stopped = train(projects["sd3"], tmp_path, *STEPS)
    assert stopped.code == code and message in stopped.stderr and "Traceback" not in stopped.stderr, stopped
    assert step == 1 or "--resume" in stopped.stderr

    resumed = run_cli("train", projects["sd3"], "--device", "cpu", "--out", tmp_path, "--resume")
    assert resumed.code == 0, resumed
    assert [line["grad_norm"] for line in metrics(tmp_path)] == [line["grad_norm"] for line in metrics(reference)]
    torch.testing.assert_close(checkpoint(tmp_path), checkpoint(reference), rtol=0, atol=0)
    assert sorted(os.listdir(tmp_path)) == sorted(os.listdir(reference))


def test_a_run_in_format_version_1_resumes_with_its_weights_moments_and_history(projects, tmp_path):
    """Two steps that adapterkit 0.1.0 wrote. Never write these files anew."""
    stored = Path(__file__).with_name("run_in_format_1")
    run = shutil.copytree(stored, tmp_path / "run")
    finished = run_cli("train", projects["sd3"], "--device", "cpu", "--out", run, "--resume", "--steps", 3)
    assert finished.code == 0, finished
    assert metrics(run)[:2] == metrics(stored) and len(metrics(run)) == 3
    settings = json.loads((stored / "settings.json").read_text())["settings"]
    assert json.loads((run / "settings.json").read_text())["settings"] == settings | {"steps": 3}
    before, after = checkpoint(stored), checkpoint(run)
    assert before.keys() == after.keys()
    for name in before:
        if name.endswith("/step"):
            assert after[name] == 3
        elif name.endswith("/exp_avg_sq"):
            assert (after[name] >= 0.998 * before[name]).all()
        elif "/" not in name:
            assert (after[name] - before[name]).abs().max() < 1.1 * settings["learning_rate"]


@pytest.mark.parametrize(
    ("options", "message"),
    [([], "is not empty"), (["--resume", "--seed", 1], "began with seed 0")],
    ids=["no --resume", "another seed"],
)
def test_a_used_folder_is_left_alone(options, message, projects, reference):
    before = {file: file.read_bytes() for file in reference.iterdir()}
    finished = train(projects["sd3"], reference, *STEPS, *options)
    assert finished.code == 2 and message in finished.stderr, finished
    assert {file: file.read_bytes() for file in reference.iterdir()} == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "./missing"], "missing"),
        (["--data", "missing.parquet"], "missing.parquet"),
        (["--reward", "best"], "colour, jpeg or module:function"),
        (["--reward", "missing:reward"], "No module named 'missing'"),
        (["--learning-rate", "inf"], "--learning-rate must be a finite number"),
        (["--noise-level", 0], "--noise-level"),
        (["--prompts", 60_000, "--group-size", 60_000], "the limit is 65,536"),
        (["--height", 8192, "--width", 8192, "--num-frames", 4096], "lower --height"),
        (["--resume"], "no run"),
        (["--resume", "--out", "mistyped/run"], "no run in mistyped/run"),
        (["--resume", "--out", "."], "no run in ."),
        (["--accept-changes"], "goes with --resume"),
        pytest.param(
            ["--device", "cuda"], "no GPU", marks=pytest.mark.skipif(torch.cuda.device_count() > 0, reason="has a GPU")
        ),
    ],
    ids=str,
)
def test_bad_input_changes_nothing(arguments, message, projects, tmp_path):
    finished = run_cli("train", projects["sd3"], "--device", "cpu", *arguments, cwd=tmp_path)
    assert finished.code == 2 and message in finished.stderr and "Traceback" not in finished.stderr, finished
    assert not os.listdir(tmp_path)


def test_it_takes_exactly_one_package(projects, tmp_path):
    for path, message in ((tmp_path, "no adapter package"), (projects["sd3"].parent, "there are 3")):
        finished = run_cli("train", path, cwd=tmp_path)
        assert finished.code == 2 and message in finished.stderr, finished


@pytest.mark.parametrize("size", ["wide", "heavy"])
def test_a_real_checkpoint_needs_a_reward(size, projects, tmp_path):
    model = tmp_path / "model"
    in_fork(write_twin, "StableDiffusion3Pipeline", model, class_name="MySdPipeline")
    config = model / "transformer/config.json"
    if size == "wide":
        config.write_text(json.dumps(json.loads(config.read_text()) | {"num_attention_heads": 1024}))
    with patch.object(Checkpoint, "is_tiny", False):
        finished = train(projects["sd3"], tmp_path / "run", "--model", model)
        assert finished.code == 2 and "needs --reward" in finished.stderr, finished
        assert not (tmp_path / "run").exists()
        if size == "heavy":
            finished = train(projects["sd3"], tmp_path / "run", "--model", model, "--reward", "jpeg")
            assert finished.code == 0 and "reward jpeg" in finished.stdout, finished


def test_weights_that_do_not_fit_their_config_are_the_checkpoints_fault(projects, tmp_path):
    in_fork(write_twin, "StableDiffusion3Pipeline", tmp_path / "model", class_name="MySdPipeline")
    config = tmp_path / "model/transformer/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_layers": 1}))
    finished = train(projects["sd3"], tmp_path / "run", "--model", tmp_path / "model")
    assert finished.code == 2 and "does not load" in finished.stderr, finished
