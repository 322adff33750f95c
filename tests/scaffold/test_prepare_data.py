import csv
import io
import os
import random
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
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


def truths(rows):
    return [row["reward_model"]["ground_truth"] for row in rows]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("command", [["check", "--select=E,F,UP,B,I"], ["format", "--diff"]])
def test_the_converter_passes_ruff(edit, text, command):
    ruff = [sys.executable, "-m", "ruff", *command, "--isolated", "--no-cache", converter(edit), converter(text)]
    finished = subprocess.run(ruff, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stdout


def test_rows_have_six_columns_the_template_and_a_placeholder_for_each_image(edit, tmp_path):
    Image.new("RGB", (8, 8), RED).save(tmp_path / "a.png")
    second = {"prompt": "{n} $(x)", "images": ["a.png"] * 2, "negative_prompt": "dark", "ground_truth": 7, "id": 1}
    (tmp_path / "raw.jsonl").write_text(json_lines({"prompt": "red", "image": "a.png", "ground_truth": "red"}, second))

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
        ("raw.txt", "a, b\rcafe\u0301 c"),
        ("raw.jsonl", '\ufeff{"Prompt": "a, b", "negative_prompt": null}\n\n\ufeff{"prompt": "caf\\u00e9 c"}'),
        ("RAW.CSV", '\ufeffid,Prompt ,Negative Prompt\r\n1, "a, b",\r\n,,\r\n2,café c,\r\n'),
        ("raw.csv", "My prompts\n\nsep=;\nprompt;x\na, b;1\nprompt;x\ncafé c;2\n"),
        ("raw.csv", '```csv\nprompt\na, b\n"café c"\n```\n'),
        ("raw.tsv", "x\tprompt\n1\ta, b\n2\tcafé c\n"),
        ("raw.txt", 'id\tPrompt\r\n1\t"a, b"\r\n2\tcafé c\r\n'),
        ("raw.txt", 'prompt\n"a, b"\ncafé c\n'),
        ("raw.txt", 'prompt,negative_prompt\n"a, b",\ncafé c,\n'),
        ("raw.txt", "```text\na, b\ncafé c\n```\n"),
        ("raw.csv", ',prompt\n0,"a, b"\n1,café c\n'),
        ("raw.csv", 'prompt,\n"a, b",\ncafé c\n'),
        ("raw.csv", 'prompt, id\n"a, b", 1\nPROMPT,ID\ncafé c, 2\n'),
        ("raw.csv", "prompt\t\na, b\t\ncafé c\t\n"),
        ("raw.csv", "| prompt | id |\n|:---|---|\n| a, b | 1 |\n| café c | 2 |\n"),
        ("raw.jsonl", '{"prompt": "a, b", "ground_truth": NaN, "images": []}\n{"prompt": "café c", "prompt_id": 2}'),
    ],
)
def test_files_are_read_as_people_save_them(text, run, name, content):
    rows = run(text, name, content)
    assert texts(rows) == truths(rows) == ["a, b", "café c"]
    assert texts(rows, "negative_prompt") == [stored_profile("FluxPipeline").recipe.negative_prompt] * 2
    assert rows[0]["images"] == []


@pytest.mark.parametrize(
    "rows",
    [
        [('"a cat', "1"), ("b", "2"), ("c", "3"), ('a disc of 12"', "4")],
        [("a", '"x'), ("b", 'y"')],
        [('"OPEN" on a sign', "OPEN"), ('a sign that says "SHUT"', "SHUT"), ('"a" and "b"', '"last')],
    ],
)
@pytest.mark.parametrize("name", ["raw.tsv", "raw.txt"])
def test_quotes_are_text_in_a_plain_tsv(text, run, name, rows):
    read = run(text, name, "prompt\tground_truth\n" + "".join(f"{prompt}\t{truth}\n" for prompt, truth in rows))
    assert list(zip(texts(read), truths(read), strict=True)) == rows


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(("name", "delimiter"), [("raw.csv", ","), ("raw.csv", ";"), ("raw.tsv", "\t")])
def test_what_a_spreadsheet_quotes_is_read_back(text, run, name, delimiter, quoting):
    draw = random.Random(0)
    pieces = ["cat", " dog", ", red", "; big", ' "OPEN"', ' 12"', "é", "\\"]
    ends = ["", "", "\nend", ",\n\nend", "\tend"]

    def cell():
        return "".join(draw.choices(pieces, k=3)).strip() + draw.choice(ends)

    rows = [(cell(), cell()) for _ in range(300)]
    rows = [row for row in rows if not ("\t" in "".join(row) and "\n" in "".join(row))]
    csv.writer(file := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows(
        [("prompt", "ground_truth"), *rows]
    )
    read = run(text, name, file.getvalue())
    assert list(zip(texts(read), truths(read), strict=True)) == rows


def test_a_sentence_with_the_word_prompt_is_no_header(text, run):
    prompts = ["prompt, careful delivery of a parcel", "a writing prompt", '"Hello"', "text", "prompt" * 30_000]
    assert texts(run(text, "raw.txt", "\n".join(prompts))) == prompts
    assert truths(run(text, "raw.csv", "prompt,ground_truth\na sign,prompt\n", "--force")) == ["prompt"]


def test_a_title_that_is_left_out_is_named(text, run, capsys):
    assert texts(run(text, "raw.csv", "My prompts\n\nprompt\na cat\n")) == ["a cat"]
    assert "raw.csv, line 1: left out the title 'My prompts'" in capsys.readouterr().err


def test_a_ground_truth_that_is_no_string_keeps_its_json(text, run):
    typed = ["0", "false", "1.50", "[]", '{"é": [1, 2.5]}']
    content = "".join(f'{{"prompt": "x", "ground_truth": {truth}}}\n' for truth in typed)
    assert truths(run(text, "raw.jsonl", content)) == typed


TRUE = '{"prompt": "a", "ground_truth": "x"}\n'


@pytest.mark.parametrize(
    ("name", "content", "line", "cause"),
    [
        ("raw.csv", "prompt,\na cat, on a mat\n", 2, "'on a mat' is in a column with no name"),
        ("raw.csv", ",prompt\n0,a dog\na cat,on a mat\n", 3, "'a cat' is in a column with no name"),
        ("raw.csv", "prompt,negative_prompt,ground_truth\na cat,cat\n", 2, "2 cells under 3 columns"),
        ("raw.tsv", "prompt\tid\na\t1\nrest of a\n", 3, "1 cells under 2 columns"),
        ("raw.tsv", "prompt\na cat\tcat\n", 2, "2 cells under 1 columns"),
        ("raw.csv", "prompt,negative_prompt\na,b\na cat, on a mat\n", 3, "'a cat, on a mat' one cell or two"),
        ("raw.csv", "prompt;id\na cat; a dog\n", 2, "one cell or two"),
        ("raw.csv", 'prompt,id\n"a,1\nb,2\nc,3\n12",4\n', 2, "runs on to line 5"),
        ("raw.tsv", 'prompt\n"a\nb\n12"\n', 2, "runs on to line 4"),
        ("raw.tsv", 'prompt\tid\n"a\nb\t2\n12"\t3\n', 2, "runs on to line 4"),
        ("raw.tsv", 'prompt\tid\n"STOP"\t1\na 12" disc\t2\n', 3, "around a cell on line 2"),
        ("raw.csv", 'prompt,id\n"OPEN" sign,1\n', 2, "a quote is out of place"),
        ("raw.csv", "a cat,1\nprompt,id\nzebra,2\n", 1, "above the header"),
        ("raw.csv", "a cat\nprompt\nzebra\n", 1, "above the header"),
        ("raw.csv", "prompt,id\na,1\nid,prompt\n2,b\n", 3, "header differs"),
        ("raw.csv", "Prompt\n\nid,prompt\n1,a\n", 3, "header differs"),
        ("raw.csv", "prompt,negative_promt\na,b\n", 2, "`negative_promt` meant as `negative_prompt`"),
        ("raw.csv", "prompt,Negative\na,b\n", 2, "`negative` meant as `negative_prompt`"),
        ("raw.csv", "prompt,negative_prompt\na,#NAME?\n", 2, "a spreadsheet's error"),
        ("raw.jsonl", '{"prompt": "a", "groundTruth": "b"}', 1, "`groundtruth` meant as `ground_truth`"),
        ("raw.jsonl", '{"prompt": "a", "prompt": "b"}', 1, "`prompt` is there twice"),
        ("raw.jsonl", '{"prompt": "a", "ground_truth": {"n": 1, "n": 2}}', 1, "`n` is there twice"),
        ("raw.csv", "prompt,ground_truth\na,x\nb, \n", 3, "blank at raw.csv, line 3"),
        ("raw.csv", "prompt,ground_truth\na,\nb,\nc,x\n", 4, "blank at raw.csv, line 2"),
        ("raw.jsonl", TRUE + '{"prompt": "b", "ground_truth": null}', 2, "missing or blank"),
        ("raw.jsonl", TRUE + '{"prompt": "b", "ground_truth": NaN}', 2, "missing or blank"),
        ("raw.jsonl", TRUE + '{"prompt": "b"}', 2, "missing or blank"),
        ("raw.txt", "a cat\na dog\tdog\n", 2, "suggest a table"),
        ("raw.txt", "text\tlabel\na dog\tdog\n", 1, "suggest a table"),
        ("raw.txt", 'a cat\n"it says ""OPEN"""\n', 2, "suggest a table"),
        ("raw.txt", "Prompts:\na cat\n", 1, "looks like a header"),
        ("raw.txt", "My list\nprompt,id\na,1\n", 2, "looks like a header"),
        ("raw.txt", TRUE, 1, "name the file .jsonl"),
    ],
)
def test_a_row_that_has_two_readings_is_refused(text, run, tmp_path, capsys, name, content, line, cause):
    with pytest.raises(SystemExit, match="2"):
        run(text, name, content)
    assert f"{name}, line {line}: " in (message := capsys.readouterr().err) and cause in message
    assert not (tmp_path / "out").exists()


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
        ("raw.csv", "prompt,image,image 2\n\nx,a.png,a.png\n", "`image_2` is not read"),
        ("raw.txt", "prompt\timage_path\n\nx\ta.png\n", "`image_path` is not read"),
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
    assert texts(run(text, "raw.txt", "a\nd")) == ["a", "d"]
    assert os.listdir(tmp_path / "out") == ["train.parquet"]
    assert re.search("Removed .*test.parquet", capsys.readouterr().out)


@pytest.fixture
def both(text, run, tmp_path):
    """Convert train.txt and test.txt together, and return the option that names the second."""
    (tmp_path / "test.txt").write_text("held out")
    option = ["--val-file", str(tmp_path / "test.txt")]
    run(text, "train.txt", "a\nb", *option)
    return option


def test_two_files_are_converted_together_and_again_after_an_edit(text, run, tmp_path, both):
    assert texts(records(tmp_path / "out/test.parquet")) == ["held out"]
    (tmp_path / "test.txt").write_text("edited")
    assert texts(run(text, "train.txt", "c", *both)) == ["c"]
    assert texts(records(tmp_path / "out/test.parquet")) == ["edited"]


def test_a_validation_file_has_its_own_format_and_folder(edit, run, tmp_path):
    (tmp_path / "val").mkdir()
    Image.new("RGB", (8, 8), BLUE).save(tmp_path / "val/a.png")
    (tmp_path / "val/raw.csv").write_text("prompt,image\ny,a.png\n")
    train = run(edit, "raw.jsonl", GOOD, "--size", "8x8", "--val-file", str(tmp_path / "val/raw.csv"))
    images = [row["images"][0]["bytes"] for row in train + records(tmp_path / "out/test.parquet")]
    assert [Image.open(io.BytesIO(image)).getpixel((0, 0)) for image in images] == [RED, BLUE]


@pytest.mark.parametrize(
    ("name", "options", "at_risk"),
    [
        ("test.txt", [], "train.txt"),
        ("other.txt", [], "train.txt"),
        ("train.txt", [], "test.txt"),
        ("train.txt", ["--val-fraction", "0.5"], "test.txt"),
    ],
)
def test_the_rows_of_another_file_go_only_by_force(text, run, tmp_path, capsys, both, name, options, at_risk):
    before = contents(tmp_path / "out")
    with pytest.raises(SystemExit, match="2"):
        run(text, name, "x\ny", *options)
    assert re.search(f"holds the rows of .*{at_risk}.*--val-file", capsys.readouterr().err)
    assert contents(tmp_path / "out") == before

    run(text, name, "x\ny", *options, "--force")
    assert sorted(prompt for path in (tmp_path / "out").iterdir() for prompt in texts(records(path))) == ["x", "y"]


def test_a_file_of_the_same_name_in_another_folder_is_another_file(text, run, tmp_path):
    (tmp_path / "test").mkdir()
    run(text, "raw.txt", "kept")
    with pytest.raises(SystemExit, match="2"):
        run(text, "test/raw.txt", "new")
    assert texts(records(tmp_path / "out/train.parquet")) == ["kept"]


def test_a_source_is_still_known_when_the_project_has_moved(text, tmp_path):
    (tmp_path / "here").mkdir()
    (tmp_path / "here/raw.txt").write_text("a")
    assert convert(text, tmp_path / "here/raw.txt").returncode == 0
    (tmp_path / "here").rename(tmp_path / "there")
    assert convert(text, tmp_path / "there/raw.txt").returncode == 0


@pytest.mark.parametrize(
    ("make", "options", "cause"),
    [
        (lambda path: pq.write_table(pa.table({"prompt": ["a"]}), path), [], "an unknown source"),
        (lambda path: path.write_text("no parquet"), [], "an unknown source"),
        (Path.mkdir, ["--force"], "is not a file"),
    ],
)
def test_what_the_converter_did_not_write_is_kept(text, run, tmp_path, capsys, make, options, cause):
    (tmp_path / "out").mkdir()
    make(tmp_path / "out/test.parquet")
    with pytest.raises(SystemExit, match="2"):
        run(text, "raw.txt", "a", *options)
    assert cause in capsys.readouterr().err
    assert os.listdir(tmp_path / "out") == ["test.parquet"]


@pytest.mark.parametrize(
    ("validation", "name", "options", "cause"),
    [
        ("a\nb\tc", "train.txt", [], "test.txt, line 2"),
        ("", "train.txt", [], "test.txt has too few rows"),
        ("prompt\tground_truth\na\tb", "train.txt", [], "blank at train.txt, line 1"),
        ("a", "train.txt", ["--val-fraction", "0.5"], "not both"),
        ("a", "test.txt", ["--force"], "RAW itself"),
    ],
)
def test_a_bad_validation_file_changes_neither(text, run, tmp_path, capsys, both, validation, name, options, cause):
    before = contents(tmp_path / "out")
    (tmp_path / "test.txt").write_text(validation)
    with pytest.raises(SystemExit, match="2"):
        run(text, name, "new", *both, *options)
    assert cause in capsys.readouterr().err
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize("moves", [1, 2, 3, 4])
def test_ctrl_c_while_the_files_move_brings_the_earlier_ones_back(text, run, tmp_path, both, moves):
    before, replace, done = contents(tmp_path / "out"), Path.replace, []

    def replace_and_interrupt(origin, target):
        done.append(replace(origin, target))
        if len(done) == moves:
            raise KeyboardInterrupt

    (tmp_path / "test.txt").write_text("new too")
    with patch.object(Path, "replace", replace_and_interrupt), pytest.raises(KeyboardInterrupt):
        run(text, "train.txt", "new", *both)
    assert contents(tmp_path / "out") == before


def test_being_stopped_leaves_nothing(text, tmp_path):
    os.mkfifo(raw := tmp_path / "raw.txt")
    with subprocess.Popen([sys.executable, converter(text), raw, "--out", tmp_path]) as process, raw.open("w"):
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
    assert os.listdir(tmp_path) == ["raw.txt"]


def two_frames(file_format):
    return {"format": file_format, "save_all": True, "append_images": [Image.new("RGB", (9, 9), BLUE)]}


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
        ((Image.new("I;16B", (9, 9), 100 * 257), {"format": "TIFF"}), [], *[(100,) * 3] * 3),
        ((Image.new("I", (9, 9), 100 * 257), {"format": "PPM"}), [], *[(100,) * 3] * 3),
        ((Image.new("RGB", (9, 9), RED), {"transparency": RED}), [], WHITE, WHITE, WHITE),
        ((Image.new("1", (9, 9), 1), {}), [], WHITE, WHITE, WHITE),
        ((Image.new("RGB", (9, 9), RED), two_frames("MPO")), [], RED, RED, RED),
        ((Image.new("CMYK", (9, 9), (0, 255, 255, 0)), {"format": "JPEG"}), [], RED, RED, RED),
        ((Image.new("L", (90, 9)), {}), [], WHITE, WHITE, (0, 0, 0)),
        ((Image.new("RGB", (9, 90), BLUE), {}), ["--crop"], BLUE, BLUE, BLUE),
    ],
    ids=[
        "EXIF",
        "alpha",
        "grey alpha",
        "palette",
        "16 bits",
        "big-endian",
        "PGM",
        "colour key",
        "1 bit",
        "preview",
        "CMYK",
        "wide",
        "cropped",
    ],
)
def test_photos_come_out_upright_in_rgb_at_one_size(edit, run, tmp_path, photo, options, top, bottom, side):
    photo[0].save(tmp_path / "photo", **{"format": "PNG", **photo[1]})
    [row] = run(edit, "raw.csv", "prompt,image\nx,photo\n", "--size", "48x32", *options)
    image = Image.open(io.BytesIO(row["images"][0]["bytes"]))
    assert (image.mode, image.size, dict(image.getexif())) == ("RGB", (48, 32), {})
    for point, colour in {(24, 4): top, (24, 28): bottom, (10, 16): side}.items():
        assert image.getpixel(point) == pytest.approx(colour, abs=3)


@pytest.mark.parametrize(
    ("mode", "colour", "options", "cause"),
    [
        ("F", 0.5, {"format": "TIFF"}, "no set range"),
        ("I", 100, {"format": "TIFF"}, "no set range"),
        ("I", 1 << 30, {"format": "TIFF"}, "no set range"),
        ("I;16", 255, {"format": "PNG"}, "at most 255 of 65535"),
        ("I;16", 25700, {"format": "PNG", "transparency": 25700}, "a transparent shade"),
        ("I;16", 25700, {"format": "TIFF", "tiffinfo": {ExifTags.Base.PhotometricInterpretation: 0}}, "from white"),
        ("RGB", RED, two_frames("GIF"), "several frames"),
        ("RGB", RED, two_frames("TIFF"), "several frames"),
    ],
)
def test_an_image_with_no_single_right_reading_is_refused(edit, run, tmp_path, capsys, mode, colour, options, cause):
    Image.new(mode, (9, 9), colour).save(tmp_path / "photo", **options)
    with pytest.raises(SystemExit, match="2"):
        run(edit, "raw.csv", "prompt,image\nx,photo\n")
    assert re.search(f"line 2: cannot read the image .*{cause}", capsys.readouterr().err)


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
