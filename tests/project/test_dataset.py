import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import ExifTags, Image

from adapterkit.errors import CannotRun
from adapterkit.project.dataset import image_size, read_rows
from adapterkit.records import Recipe

EDIT = Recipe(image_label="Picture {n}: <image>", min_images=1, max_images=2)


def chat(text):
    return [{"role": "system", "content": "Describe."}, {"role": "user", "content": text}]


def png(mode, colour, **options):
    file = io.BytesIO()
    Image.new(mode, (4, 2), colour).save(file, **{"format": "PNG", **options})
    return {"bytes": file.getvalue()}


def turned(**options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return png("RGB", (9, 9, 9), exif=exif, **options)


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


@pytest.mark.parametrize(
    ("entry", "loss"),
    [
        (png("I;16", 25700), "clip"),
        (png("I", 70000, format="TIFF"), "clip"),
        (png("F", 0.5, format="TIFF"), "clip"),
        (png("LA", (9, 0)), "uncover"),
        (png("P", 0, transparency=0), "uncover"),
        (png("RGB", (9, 9, 9), transparency=(9, 9, 9)), "uncover"),
        (png("RGBA", (9, 9, 9, 0)) | {"path": "a.png"}, "uncover"),
        (turned(format="JPEG"), "ignore the EXIF tag"),
        (png("L", 0, save_all=True, append_images=[Image.new("L", (4, 2), 9)]), "read only the first frame"),
    ],
)
def test_an_image_that_the_host_would_misread_is_refused(tmp_path, entry, loss):
    with pytest.raises(CannotRun, match=f"row 0: VeRL-Omni would {loss}"):
        read_rows(write(tmp_path, [{"prompt": chat("x"), "images": [entry]}]), EDIT)


@pytest.mark.parametrize(
    ("entry", "size"),
    [
        (png("LA", (9, 255)), (4, 2)),
        (png("RGB", (9, 9, 9), transparency=(1, 1, 1)), (4, 2)),
        (png("RGBA", (9, 9, 9, 255)) | {"path": "a.png"}, (4, 2)),
        (turned() | {"path": "a.png"}, (2, 4)),
        (turned(format="TIFF"), (2, 4)),
    ],
)
def test_an_image_that_the_host_reads_rightly_is_read_alike(tmp_path, entry, size):
    [row] = read_rows(write(tmp_path, [{"prompt": chat("x"), "images": [entry]}]), EDIT)
    assert (row.images[0].getpixel((0, 0)), row.images[0].size, image_size(entry)) == ((9, 9, 9), size, size)


def test_a_column_that_is_there_twice_is_refused(tmp_path):
    table = pa.table([[chat("a")], [chat("b")]], names=["prompt", "prompt"])
    pq.write_table(table, tmp_path / "data.parquet")
    with pytest.raises(CannotRun, match="`prompt` twice"):
        read_rows(tmp_path / "data.parquet", Recipe())


def test_text_in_another_encoding_is_refused(tmp_path):
    table = pa.table({"prompt": pa.array(["café".encode("cp1252")]).view(pa.string())})
    pq.write_table(table, tmp_path / "data.parquet")
    with pytest.raises(CannotRun, match="can't decode"):
        read_rows(tmp_path / "data.parquet", Recipe())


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
