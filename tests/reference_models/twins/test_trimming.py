import json
import random
import string

import pytest
import transformers

from adapterkit.reference_models.twins import vocabulary
from adapterkit.reference_models.twins.profile import stored_profile
from adapterkit.reference_models.twins.stored import write_family
from adapterkit.reference_models.twins.trimming import SMALL_BYTES, load_tokenizer, with_small_vocabulary
from tests.forking import run_cli
from tests.reference_models.twins.editing import contents
from tests.scaffold.examples import convert, json_lines
from tests.scaffold.outcomes import succeeded

TEMPLATE = "Thou zealous illuminator, depict:\n{}"
CHANCE = random.Random(0)
FILLER = ["".join(CHANCE.choices(string.ascii_lowercase, k=9)) for _ in range(4000)]


@pytest.fixture
def large(monkeypatch):
    """The families' tokenizers get thousands of words, and those of the templates come last, as rare words do."""
    monkeypatch.setattr(vocabulary, "WORDS", [*FILLER, *vocabulary.WORDS, "Thou", "zealous", "illuminator", "depict"])
    return monkeypatch


@pytest.mark.parametrize("kind", ["qwen2", "clip", "t5"])
def test_a_template_keeps_its_tokens_in_a_small_vocabulary(large, tmp_path, kind):
    if kind == "t5":
        large.setattr(vocabulary, "WORDS", [word + end for end in "ab" for word in FILLER] + vocabulary.WORDS)
    whole = vocabulary.build_tokenizer(kind)
    large.undo()
    whole.save_pretrained(tmp_path / "whole")

    files = with_small_vocabulary(contents(tmp_path / "whole"), [TEMPLATE])

    assert sum(map(len, files.values())) < SMALL_BYTES
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    small, text = load_tokenizer(tmp_path), TEMPLATE.format("a red cat")
    assert type(small) is type(whole)
    assert small.tokenize(text) == whole.tokenize(text)
    assert small.decode(small.encode(FILLER[-1]), skip_special_tokens=True) == FILLER[-1]
    if kind != "t5":
        assert (small.encode(text), len(small)) == (whole.encode(text), len(whole))
        assert small.get_added_vocab() == whole.get_added_vocab()


def test_a_tokenizer_that_does_not_load_is_kept_whole():
    files = {"tokenizer.model": b"x" * 2 * SMALL_BYTES, "tokenizer_config.json": b'{"tokenizer_class": "Mine"}'}
    assert with_small_vocabulary(files, []) == files


def test_a_package_verifies_on_its_trimmed_tokenizers(engine, large, tmp_path):
    family = "QwenImageEditPlusPipeline"
    write_family(family, tmp_path / "model")
    large.undo()
    (tmp_path / "profile.json").write_text(stored_profile(family).to_json())
    succeeded(run_cli("new", "My", "--from", "model", "--profile", "profile.json", cwd=tmp_path))

    stored = contents(tmp_path / "tests/checkpoints/my")
    assert max(map(len, stored.values())) < SMALL_BYTES < len(contents(tmp_path / "model")["processor/tokenizer.json"])
    done = run_cli(
        "verify", "--examples", 1, "--select", "prompt-embeddings,replay-parity", "--format", "json", cwd=tmp_path
    )
    assert {each["status"] for each in json.loads(succeeded(done).stdout)["results"]} == {"passed"}
    succeeded(run_cli("tiny", "tests/checkpoints/my", "--out", "twin", cwd=tmp_path))
    whole, small = (
        transformers.AutoTokenizer.from_pretrained(tmp_path / each / "processor") for each in ("model", "twin")
    )
    assert small.get_added_vocab() == whole.get_added_vocab()


@pytest.mark.parametrize(
    ("words", "status"),
    [
        pytest.param(5, "passed", marks=pytest.mark.full),
        (100, "skipped"),
        pytest.param(600, "failed", marks=pytest.mark.full),
    ],
)
def test_a_prompt_that_only_the_trimming_makes_too_long_is_not_blamed(engine, large, tmp_path, words, status):
    write_family("ZImagePipeline", tmp_path / "model")
    large.undo()
    (tmp_path / "profile.json").write_text(stored_profile("ZImagePipeline").to_json())
    succeeded(run_cli("new", "My", "--from", "model", "--profile", "profile.json", cwd=tmp_path))
    (tmp_path / "raw.jsonl").write_text(json_lines({"prompt": " ".join(FILLER[-words:])}))
    assert convert(tmp_path, tmp_path / "raw.jsonl").returncode == 0

    options = "--data", "out/train.parquet", "--select", "data-prompt-length", "--format", "json"
    [result] = json.loads(run_cli("verify", *options, cwd=tmp_path).stdout)["results"]

    assert result["status"] == status
