import copy
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from adapterkit import hosts
from adapterkit.contracts import CONTRACTS, NotApplicable, Violation
from adapterkit.contracts.subject import Subject
from adapterkit.hosts.policy import Setup
from adapterkit.project.discovery import find_packages
from adapterkit.project.importing import make_importable
from tests.forking import in_fork, run_cli
from tests.scaffold.examples import convert, generate, json_lines

IDS = [id for id in CONTRACTS if id.startswith("data-")]
EDIT, LOOP, TEXT = "QwenImageEditPlusPipeline", "FluxKontextPipeline", "StableDiffusion3Pipeline"


def png(width, height):
    file = io.BytesIO()
    Image.new("RGB", (width, height), "red").save(file, "PNG")
    return {"bytes": file.getvalue()}


def last_row(**values):
    return lambda rows: rows[-1].update(values)


def images_of(*sizes):
    return lambda rows: [row.update(images=[png(*size)]) for row, size in zip(rows, sizes, strict=True)]


def as_paths(rows):
    for row in rows:
        row["images"] = ["a.png"]


def without(column):
    return lambda rows: [row.pop(column) for row in rows]


def text(content, column="prompt", message=-1):
    return lambda rows: rows[-1][column][message].update(content=content)


def with_system_message(rows):
    rows[-1]["prompt"].insert(0, {"role": "system", "content": "Be brief."})


def with_two_images(rows):
    rows[-1]["images"] *= 2
    for column in ("prompt", "negative_prompt"):
        rows[-1][column][-1]["content"] = "Picture 1: <image>Picture 2: <image>red"


LABEL = "Picture 1: <image>"
# By family: one change to the converter's output, the first contract that it breaks, and words of the message.
FILES = {
    EDIT: {
        "as converted": (lambda rows: None, None, None),
        "no extra_info": (without("extra_info"), None, None),
        "a smaller square": (last_row(images=[png(56, 56)]), None, None),
        "no rows": (list.clear, "data-schema", "no column"),
        "no reward column": (without("reward_model"), "data-schema", "no column reward_model"),
        "no negative prompt": (without("negative_prompt"), "data-schema", "no column negative_prompt"),
        "a null negative prompt": (last_row(negative_prompt=None), "data-schema", "row 1: `negative_prompt` is null"),
        "a null reward": (last_row(reward_model=None), "data-schema", "ground_truth"),
        "bare text": (lambda rows: [row.update(prompt="red") for row in rows], "data-schema", "2 of 2 rows"),
        "no image": (last_row(images=[]), "data-schema", "0 condition image"),
        "not an image": (last_row(images=[{"bytes": b"text"}]), "data-images", "row 1: an image does not decode"),
        "half an image": (last_row(images=[{"bytes": png(99, 99)["bytes"][:99]}]), "data-images", "truncated"),
        "two placeholders": (text(LABEL + "<image>"), "data-placeholders", "2 <image>, and needs 1"),
        "none in the negative": (text(" ", "negative_prompt"), "data-placeholders", "`negative_prompt` has 0"),
        "no label": (text("<image>red"), "data-template", "must begin with 'Picture 1: <image>'"),
        "another system message": (text("Be brief.", message=0), "data-template", "Be brief."),
        "no system message": (lambda rows: rows[-1]["prompt"].pop(0), "data-template", "expects"),
        "templated twice": (text(LABEL + "<|im_start|>user"), "data-template", "<|im_start|>"),
        "a wide image": (last_row(images=[png(128, 64)]), "data-aspect-ratios", "140x56"),
        "a ratio that rounding evens out": (last_row(images=[png(120, 104)]), None, None),
        "ratios that rounding parts": (images_of((128, 96), (256, 192)), "data-aspect-ratios", "252x196"),
        "a sliver": (last_row(images=[png(300, 1)]), "data-aspect-ratios", "the dataset class refuses"),
        "two images": (with_two_images, "data-aspect-ratios", "cannot share a batch"),
        "a long prompt": (text(LABEL + "red " * 1600), "data-prompt-length", "1 of 2 rows"),
    },
    LOOP: {
        "as converted": (lambda rows: None, None, None),
        "paths, which its loop does not read": (as_paths, "data-images", "agent loop cannot read"),
        "a placeholder": (text("<image>red"), "data-placeholders", "1 <image>, and needs 0"),
        "a smaller square": (last_row(images=[png(64, 64)]), "data-aspect-ratios", "64x64"),
    },
    TEXT: {
        "as converted": (lambda rows: None, None, None),
        "no images column": (without("images"), None, None),
        "a system message that the template drops": (with_system_message, None, None),
        "past CLIP's limit alone": (text("extraordinary " * 250), None, None),
        "past every limit": (text("extraordinary " * 260), "data-prompt-length", "row 1: `prompt`"),
        "a long negative": (text("a " * 5000, "negative_prompt"), "data-prompt-length", "row 1: `negative_prompt`"),
        "an image": (last_row(images=[png(8, 8)]), "data-schema", "takes 0"),
    },
}


def converted(folder, family):
    generate(folder, family)
    Image.new("RGB", (30, 20), "blue").save(folder / "a.png")
    image, options = ({}, []) if family == TEXT else ({"image": "a.png"}, ["--size", "112x112"])
    (folder / "raw.jsonl").write_text(json_lines({"prompt": "make it red", **image}, {"prompt": "a cat", **image}))
    assert convert(folder, folder / "raw.jsonl", *options).returncode == 0
    return folder / "out/train.parquet"


def first_violations(folder, family, sound):
    [package] = find_packages([folder], None)
    hosts.preload([package], "cpu")
    make_importable(package)
    subject = Subject(Setup(package, folder), data=folder / "changed.parquet")
    original = pq.ParquetFile(sound).read(use_threads=False).to_pylist()

    def first_violation(change):
        change(rows := copy.deepcopy(original))
        pq.write_table(pa.Table.from_pylist(rows), subject.data)
        for id in IDS:
            try:
                CONTRACTS[id].check(subject)
            except NotApplicable:
                continue
            except Violation as violation:
                return id, f"{violation.message}\n{violation.evidence}"
        return None, None

    return {name: first_violation(change) for name, (change, _, _) in FILES[family].items()}


@pytest.mark.parametrize("family", FILES)
def test_each_file_breaks_its_contract_and_sound_ones_none(engine, tmp_path, family, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = in_fork(first_violations, tmp_path, family, converted(tmp_path, family))
    for name, (_, id, words) in FILES[family].items():
        assert found[name][0] == id and (id is None or words in found[name][1]), (name, found[name])


def test_every_contract_has_a_file_that_breaks_it():
    assert {id for files in FILES.values() for _, id, _ in files.values()} == {None, *IDS}


def test_verify_checks_the_file_only_when_given_one_and_train_trains_on_it(engine, tmp_path):
    data = converted(tmp_path, EDIT)

    def statuses(*options):
        finished = run_cli("verify", "--select", ",".join(["loads", *IDS]), "--format", "json", *options, cwd=tmp_path)
        assert finished.code == 0, finished
        return {result["status"] for result in json.loads(finished.stdout)["results"] if result["id"] in IDS}

    assert (statuses("--data", data), statuses()) == ({"passed"}, {"skipped"})
    trained = run_cli("train", "--data", data, "--device", "cpu", "--out", tmp_path / "run", cwd=tmp_path)
    assert trained.code == 0, trained
