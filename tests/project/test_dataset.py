import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from adapterkit.errors import CannotRun
from adapterkit.project.dataset import read_rows
from adapterkit.records import Recipe

EDIT = Recipe(image_label="Picture {n}: <image>", min_images=1, max_images=2)


def chat(text):
    return [{"role": "system", "content": "Describe."}, {"role": "user", "content": text}]


def png(mode, colour):
    file = io.BytesIO()
    Image.new(mode, (4, 2), colour).save(file, "PNG")
    return {"bytes": file.getvalue()}


def write(folder, records, **options):
    pq.write_table(pa.Table.from_pylist(records), folder / "data.parquet", **options)
    return folder / "data.parquet"


def test_a_row_holds_the_users_words_and_the_raw_record(tmp_path):
    labels = "Picture 1: <image>Picture 2: <image>"
    record = {
        "prompt": chat(labels + "make it red"),
        "negative_prompt": chat(labels + " "),
        "images": [png("L", 7), png("RGBA", (0, 0, 0, 0))],
        "reward_model": {"ground_truth": "red"},
    }
    [row] = read_rows(write(tmp_path, [record]), EDIT)
    assert (row.prompt, row.negative_prompt, row.ground_truth, row.columns) == ("make it red", " ", "red", record)
    assert [image.getpixel((0, 0)) for image in row.images] == [(7, 7, 7), (255, 255, 255)]


def test_rows_are_found_across_row_groups_and_batches(tmp_path):
    rows = read_rows(write(tmp_path, [{"prompt": chat(str(n))} for n in range(150)], row_group_size=70), Recipe())
    expected = [str(n) for n in range(150)]
    assert [row.prompt for row in rows] == [rows[n].prompt for n in range(len(rows))] == expected
    assert (rows[-1].prompt, [row.prompt for row in rows[69:71]]) == ("149", ["69", "70"])
    with pytest.raises(IndexError):
        rows[150]


def test_one_large_row_group_is_not_read_whole(tmp_path):
    records = [{"prompt": chat(f"{n:010000}")} for n in range(4000)]
    rows = read_rows(write(tmp_path, records, compression="none", write_batch_size=32), Recipe())
    before = pa.total_allocated_bytes()
    assert max(pa.total_allocated_bytes() - before for _ in rows) < 10e6


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"images": [{"bytes": b"text"}]}, "does not decode"),
        ({"images": [{"bytes": png("L", 1)["bytes"][:45]}]}, "does not decode"),
        ({"images": [{"bytes": None}]}, "must be"),
        ({"images": []}, "0 condition image"),
        ({"prompt": None}, "list of messages"),
        ({"prompt": chat("a" * 1_000_000)}, "the limit is 1,000,000"),
    ],
)
def test_a_broken_row_is_named_when_it_is_read(tmp_path, change, cause):
    good = {"prompt": chat("x"), "images": [png("L", 1)]}
    rows = read_rows(write(tmp_path, [good, good | change]), EDIT)
    with pytest.raises(CannotRun, match=f"row 1: .*{cause}"):
        rows[1]


@pytest.mark.parametrize("entry", [str, lambda path: f"file://{path}", lambda path: {"image": str(path)}])
def test_an_image_may_be_a_local_file(tmp_path, entry):
    Image.new("RGB", (4, 2)).save(path := tmp_path / "a.png")
    [row] = read_rows(write(tmp_path, [{"prompt": chat("x"), "images": [entry(path)]}]), EDIT)
    assert row.images[0].size == (4, 2)


def test_huge_rows_are_refused_before_they_are_unpacked(tmp_path):
    with pytest.raises(CannotRun, match="more than 64 MiB"):
        read_rows(write(tmp_path, [{"prompt": chat("a" * (65 << 20))}], write_statistics=False), Recipe())


def test_a_file_of_the_wrong_kind_is_refused_at_once(tmp_path):
    (tmp_path / "text").write_text("prompt\n")
    for path in (tmp_path / "text", tmp_path / "absent", tmp_path):
        with pytest.raises(CannotRun, match="as a parquet file"):
            read_rows(path, Recipe())
    for records, cause in [([], "no rows"), ([{"prompt": "plain text"}], "list of messages")]:
        with pytest.raises(CannotRun, match=cause):
            read_rows(write(tmp_path, records), Recipe())
