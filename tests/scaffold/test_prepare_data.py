import io
import os
import runpy
import signal
import subprocess
import sys
from unittest.mock import patch

import pyarrow.parquet as pq
import pytest
from PIL import ExifTags, Image

from adapterkit.project.dataset import read_rows
from adapterkit.reference_models.twins.profile import stored_profile
from tests.scaffold.examples import convert, converter, generate, json_lines

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


@pytest.fixture(scope="module")
def edit(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("edit"), "QwenImageEditPlusPipeline")


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("text"), "FluxPipeline")


@pytest.fixture
def run(tmp_path):
    """Convert `content` in this process, which saves starting Python, and return the training rows."""
    Image.new("RGB", (8, 8), RED).save(tmp_path / "a.png")

    def run(project, name, content, *options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        argv = ["prepare_data.py", str(tmp_path / name), "--out", str(tmp_path / "out"), *options]
        with patch.object(sys, "argv", argv), patch.object(signal, "signal"):
            runpy.run_path(str(converter(project)), run_name="__main__")
        return records(tmp_path / "out/train.parquet")

    return run


def records(path):
    return pq.ParquetFile(path).read(use_threads=False).to_pylist()


def texts(rows, column="prompt"):
    return [row[column][-1]["content"] for row in rows]


def test_rows_have_six_columns_the_template_and_a_placeholder_for_each_image(edit, tmp_path):
    Image.new("RGB", (8, 8), RED).save(tmp_path / "a.png")
    second = {"prompt": "{n} $(x)", "images": ["a.png"] * 2, "negative_prompt": "dark", "ground_truth": 7, "id": 1}
    (tmp_path / "raw.jsonl").write_text(json_lines({"prompt": "red", "image": "a.png"}, second))

    finished = convert(edit, tmp_path / "raw.jsonl")

    assert finished.returncode == 0, finished.stderr
    assert "left out the fields ['id']" in finished.stderr and "different numbers of images" in finished.stderr
    assert os.listdir(tmp_path / "out") == ["train.parquet"]
    rows, recipe = records(tmp_path / "out/train.parquet"), stored_profile("QwenImageEditPlusPipeline").recipe
    assert list(rows[0]) == ["prompt", "negative_prompt", "images", "data_source", "reward_model", "extra_info"]
    assert rows[0]["prompt"][0] == {"role": "system", "content": recipe.system_message}
    assert texts(rows) == ["Picture 1: <image>red", "Picture 1: <image>Picture 2: <image>{n} $(x)"]
    assert texts(rows, "negative_prompt") == ["Picture 1: <image> ", "Picture 1: <image>Picture 2: <image>dark"]
    read = [
        (row.prompt, row.ground_truth, len(row.images)) for row in read_rows(tmp_path / "out/train.parquet", recipe)
    ]
    assert read == [("red", "red", 1), ("{n} $(x)", "7", 2)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("raw.txt", "\ufeffa, b\r\n\r\n  café\xa0c  \r\n"),
        ("raw.txt", "a, b\rcafé c"),
        ("raw.jsonl", '\ufeff{"Prompt": "a, b", "negative_prompt": null}\n\n\ufeff{"prompt": "caf\\u00e9 c"}'),
        ("RAW.CSV", '\ufeffid,Prompt ,Negative Prompt\r\n1, "a, b",\r\n,,\r\n2,café c\r\n'),
        ("raw.csv", "My prompts\n\nsep=;\nprompt;x\na, b;1\nprompt;x\ncafé c;2\n"),
        ("raw.csv", '```csv\nprompt\na, b\n"café c"\n```\n'),
        ("raw.tsv", "x\tprompt\n1\ta, b\n2\tcafé c\n"),
    ],
)
def test_files_are_read_as_people_save_them(text, run, name, content):
    rows = run(text, name, content)
    assert texts(rows) == ["a, b", "café c"]
    assert texts(rows, "negative_prompt") == [stored_profile("FluxPipeline").recipe.negative_prompt] * 2
    assert rows[0]["images"] == []


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_refused_until_it_is_named(text, run, encoding, capsys):
    with pytest.raises(SystemExit):
        run(text, "raw.txt", "café".encode(encoding))
    assert "line 1" in (message := capsys.readouterr().err) and "--encoding" in message
    assert texts(run(text, "raw.txt", "café".encode(encoding), "--encoding", encoding)) == ["café"]


@pytest.mark.parametrize("cell", ['"[""a.png"", ""a.png""]"', "\"['a.png', '.\\\\a.png']\""])
def test_a_csv_cell_holds_a_list_of_images(edit, run, cell):
    assert len(run(edit, "raw.csv", f"prompt,images\nx,{cell}\n", "--size", "8x8")[0]["images"]) == 2


GOOD = '{"prompt": "x", "image": "a.png"}\n\n'


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("raw.jsonl", GOOD + '{"prompt": "x", "image": "b.png"}', "b.png': No such file"),
        ("raw.jsonl", GOOD + '{"prompt": "x", "image": "raw.jsonl"}', "cannot read the image"),
        ("raw.jsonl", GOOD + '{"prompt": "x"}', "0 paths"),
        ("raw.jsonl", GOOD + json_lines({"prompt": "x", "images": ["a.png"] * 4}), "4 paths"),
        ("raw.jsonl", GOOD + '{"prompt": "x", "image": "a.png", "images": ["a.png"]}', "not both"),
        ("raw.jsonl", GOOD + '{"prompt": "x", "image": 1}', "by their paths"),
        ("raw.jsonl", GOOD + '{"prompt": " ", "image": "a.png"}', "missing or blank"),
        ("raw.jsonl", GOOD + '{"prompt": ["x"], "image": "a.png"}', "expected text"),
        ("raw.jsonl", GOOD + '{"prompt": "\\ud83d", "image": "a.png"}', "expected text"),
        ("raw.jsonl", GOOD + '{"prompt": "<image> x", "image": "a.png"}', "remove <image>"),
        ("raw.jsonl", GOOD + '{"prompt": "x", "ima', "one JSON object"),
        ("raw.jsonl", GOOD + "[1]", "one JSON object"),
        ("raw.csv", "prompt,image\n\na, b,a.png\n", "3 cells under 2 columns"),
        ("raw.csv", 'prompt,image\n\n"x,a.png\ny,a.png\n', "unexpected end of data"),
        ("raw.csv", "prompt,images\n\nx,[a.png]\n", "write `images` as"),
        ("raw.csv", "\nprompt,image,Prompt\nx,a.png,y\n", "twice"),
    ],
)
def test_a_bad_row_is_named_by_its_line_and_nothing_is_left(edit, run, tmp_path, capsys, name, content, cause):
    with pytest.raises(SystemExit, match="2"):
        run(edit, name, content, "--size", "8x8")
    assert f"{name}, line 3: " in (message := capsys.readouterr().err) and cause in message
    assert sorted(os.listdir(tmp_path)) == ["a.png", name]


def test_lines_are_counted_through_a_quoted_line_break(text, run, capsys):
    with pytest.raises(SystemExit):
        run(text, "raw.csv", 'prompt,image\n"a\nb",\nc,a.png\n')
    assert "line 4: this model takes no condition image" in capsys.readouterr().err


def test_an_endless_line_is_refused(text, run, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(text, "raw.txt", "short\n" + "a" * 16_000_001)
    assert "line 2: a line may have at most 16,000,000 characters" in capsys.readouterr().err


def test_a_failed_run_keeps_the_earlier_files(text, run, tmp_path, capsys):
    run(text, "raw.txt", "kept")
    with pytest.raises(SystemExit):
        run(text, "raw.txt", "new", "--val-fraction", "0.1")
    assert "test.parquet gets none" in capsys.readouterr().err
    assert texts(records(tmp_path / "out/train.parquet")) == ["kept"]


def test_the_validation_split_takes_its_share_and_nothing_twice(text, run, tmp_path, capsys):
    train = run(text, "raw.txt", "\n".join("abcdefgh"), "--val-fraction", "0.25")
    assert (texts(train), texts(records(tmp_path / "out/test.parquet"))) == (list("abcefg"), list("dh"))
    run(text, "raw.txt", "a")
    assert "test.parquet is from an earlier run" in capsys.readouterr().err


def test_being_stopped_leaves_nothing(text, tmp_path):
    os.mkfifo(raw := tmp_path / "raw.txt")
    with subprocess.Popen([sys.executable, converter(text), raw, "--out", tmp_path]) as process, raw.open("w"):
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
    assert os.listdir(tmp_path) == ["raw.txt"]


def rotated_photo():
    """Stored with red on the left, and marked to be shown with red on top."""
    image = Image.new("RGB", (32, 16), BLUE)
    image.paste(RED, (0, 0, 16, 16))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return image, {"format": "JPEG", "exif": exif, "subsampling": 0}


@pytest.mark.parametrize(
    ("photo", "options", "top", "bottom", "side"),
    [
        (rotated_photo(), [], RED, BLUE, WHITE),
        ((Image.new("RGBA", (9, 9), (255, 0, 0, 0)), {}), [], WHITE, WHITE, WHITE),
        ((Image.new("LA", (9, 9), (0, 128)), {}), [], *[(127,) * 3] * 3),
        ((Image.new("P", (9, 9)), {"transparency": 0}), [], WHITE, WHITE, WHITE),
        ((Image.new("I;16", (9, 9), 100 * 257), {}), [], *[(100,) * 3] * 3),
        ((Image.new("CMYK", (9, 9), (0, 255, 255, 0)), {"format": "JPEG"}), [], RED, RED, RED),
        ((Image.new("L", (90, 9)), {}), [], WHITE, WHITE, (0, 0, 0)),
        ((Image.new("RGB", (9, 90), BLUE), {}), ["--crop"], BLUE, BLUE, BLUE),
    ],
    ids=["EXIF", "alpha", "grey alpha", "palette", "16 bits", "CMYK", "wide", "cropped"],
)
def test_photos_come_out_upright_in_rgb_at_one_size(edit, run, tmp_path, photo, options, top, bottom, side):
    photo[0].save(tmp_path / "photo", **{"format": "PNG", **photo[1]})
    [row] = run(edit, "raw.csv", "prompt,image\nx,photo\n", "--size", "48x32", *options)
    image = Image.open(io.BytesIO(row["images"][0]["bytes"]))
    assert (image.mode, image.size, dict(image.getexif())) == ("RGB", (48, 32), {})
    for point, colour in {(24, 4): top, (24, 28): bottom, (10, 16): side}.items():
        assert image.getpixel(point) == pytest.approx(colour, abs=3)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_memory_stays_flat_from_a_thousand_rows_to_a_hundred_thousand(edit, tmp_path):
    Image.effect_noise((32, 32), 64).save(tmp_path / "a.png")
    report = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    script = f"import runpy; runpy.run_path({str(converter(edit))!r}, run_name='__main__'); {report}"

    def peak_kib(count):
        (tmp_path / "raw.csv").write_text("prompt,image\n" + "".join(f"prompt {n},a.png\n" for n in range(count)))
        command = [sys.executable, "-c", script, tmp_path / "raw.csv", "--out", tmp_path, "--size", "32x32"]
        return int(subprocess.check_output(command).split()[-1])

    assert peak_kib(100_000) < 1.2 * peak_kib(1_000)
