"""A run goes on only with the rows, the reward and the weights that it began with."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from adapterkit.errors import CannotRun
from adapterkit.reference_models.flowgrpo.fingerprints import WatchedRows, changes, fingerprints
from adapterkit.reference_models.flowgrpo.rewards import load_reward
from adapterkit.reference_models.flowgrpo.settings import Settings
from tests.forking import in_fork, run_cli
from tests.reference_models.flowgrpo.runs import metrics, train

REWARD = "def score(media, rows):\n    return media.flatten(1).float().mean(1)\n"


def write_rows(path, *prompts, images=None, **options):
    rows = [{"prompt": [{"role": "user", "content": prompt}], "images": images} for prompt in prompts]
    pq.write_table(pa.Table.from_pylist(rows), path, **options)


def test_resume_refuses_changed_rows_and_reward_code_until_it_is_told(projects, tmp_path):
    def resume(*options):
        return run_cli("train", projects["sd3"], "--device", "cpu", "--out", run, "--resume", *options, cwd=tmp_path)

    run, data = tmp_path / "run", tmp_path / "train.parquet"
    write_rows(data, "a kite", "a tram")
    (tmp_path / "mine.py").write_text(REWARD)
    assert train(projects["sd3"], run, "--data", data, "--reward", "mine:score", cwd=tmp_path).code == 0
    stored = {file: file.read_bytes() for file in run.iterdir()}

    write_rows(data, "a kite", "a boat")
    (tmp_path / "mine.py").write_text(REWARD.replace("return ", "return -"))
    refused = resume("--steps", 2)
    assert refused.code == 2, refused
    assert all(part in refused.stderr for part in (f"rows of {data}", "reward's code in mine", "--accept-changes"))
    assert {file: file.read_bytes() for file in run.iterdir()} == stored

    assert resume("--steps", 2, "--accept-changes").code == 0
    assert resume("--steps", 3).code == 0
    assert [line["reward_mean"] > 0 for line in metrics(run)] == [True, False, False]


def test_a_run_with_no_record_of_its_inputs_resumes_and_is_tracked_from_then_on(projects, tmp_path):
    (tmp_path / "mine.py").write_text(REWARD)
    assert train(projects["sd3"], "run", "--reward", "mine:score", cwd=tmp_path).code == 0
    saved = json.loads((tmp_path / "run/settings.json").read_text())
    del saved["fingerprints"]
    (tmp_path / "run/settings.json").write_text(json.dumps(saved))
    for steps, code in ((2, 0), (3, 2)):
        (tmp_path / "mine.py").write_text(REWARD.replace("return ", f"return {steps} * "))
        finished = train(projects["sd3"], "run", "--resume", "--steps", steps, cwd=tmp_path)
        assert finished.code == code, finished


def test_data_is_judged_by_its_rows_and_the_images_that_they_name(tmp_path):
    data, image = tmp_path / "train.parquet", tmp_path / "sky.png"
    settings, images = Settings(data=str(data)), [{"image": str(image)}]
    image.write_bytes(b"blue")
    write_rows(data, "a", "b", images=images)
    before = fingerprints(settings, None)
    write_rows(data, "a", "b", images=images, compression="gzip", row_group_size=1)
    assert fingerprints(settings, None) == before
    image.write_bytes(b"grey")
    assert fingerprints(settings, None) != before
    image.write_bytes(b"blue")
    write_rows(data, "b", "a", images=images)
    assert fingerprints(settings, None) != before


def test_rows_that_change_during_a_run_stop_it(tmp_path):
    data = tmp_path / "train.parquet"
    write_rows(data, "a")
    rows = WatchedRows(["a"], data, fingerprints(Settings(data=str(data)), None)["data"])
    write_rows(data, "a", compression="gzip")
    assert rows[0] == "a"
    write_rows(data, "other words")
    with pytest.raises(CannotRun, match="changed while the run"):
        rows[0]


@pytest.mark.parametrize(
    ("file", "counts"),
    [("scoring/main.py", True), ("scoring/parts.py", True), ("late_helper.py", True), ("unrelated.py", False)],
)
def test_the_rewards_code_includes_what_it_imports(file, counts, tmp_path, monkeypatch):
    (tmp_path / "scoring").mkdir()
    (tmp_path / "scoring/main.py").write_text("import json, torch\nfrom .parts import score\n")
    (tmp_path / "scoring/parts.py").write_text("def score(media, rows):\n    import late_helper\n")
    for name in ("late_helper.py", "unrelated.py"):
        (tmp_path / name).touch()
    monkeypatch.syspath_prepend(tmp_path)
    settings = Settings(reward="scoring.main:score")

    def found():
        load_reward(settings.reward)
        return fingerprints(settings, None)

    before = in_fork(found)
    assert set(before) == {"reward scoring.main", "reward scoring.parts", "reward late_helper"}
    with (tmp_path / file).open("a") as source:
        source.write("WEIGHT = 2\n")
    module = file.removesuffix(".py").replace("/", ".")
    assert changes(before, in_fork(found), settings) == [f"the reward's code in {module}"] * counts


def test_other_weights_in_the_same_folder_are_a_change(tmp_path):
    (tmp_path / "transformer").mkdir()
    index = {"_class_name": "MyPipeline", "transformer": ["diffusers", "SD3Transformer2DModel"]}
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    (tmp_path / "transformer/config.json").write_text("{}")
    settings, weights = Settings(model="mine"), tmp_path / "transformer/model.safetensors"
    weights.write_bytes(bytes(4_000_000))
    before = fingerprints(settings, tmp_path)
    weights.write_bytes(bytes(3_000_000) + b"1" * 50_000 + bytes(950_000))
    assert changes(before, fingerprints(settings, tmp_path), settings) == ["the weights of mine"]
