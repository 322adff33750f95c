"""Read a parquet file in VeRL-Omni's layout, a few rows at a time."""

import io
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, overload

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from adapterkit.errors import CannotRun
from adapterkit.records import Recipe, Row

Record = Mapping[str, Any]
Chat = list[dict[str, str]]

MOST_ROW_BYTES = 64 << 20
MOST_CHARACTERS = 1_000_000

_BATCH_ROWS = 32
_BUFFER_BYTES = 1 << 20
_TURNED = range(2, 9)


class BadRow(Exception):
    """One row cannot be used. The message says why, and leaves the row's number to the caller."""


class Table:
    """A parquet file's raw records. It keeps no file open, so it survives a fork."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as file:
            self.columns: list[str] = file.schema_arrow.names
            groups = [file.metadata.row_group(group) for group in range(file.num_row_groups)]
        if any(group.total_byte_size > MOST_ROW_BYTES * max(group.num_rows, 1) for group in groups):
            raise CannotRun(f"{path} has rows of more than {MOST_ROW_BYTES >> 20} MiB, which is the limit")
        if repeated := [column for column in self.columns if self.columns.count(column) > 1]:
            raise CannotRun(f"{path} has the column `{repeated[0]}` twice")
        self._group_starts = [0, *accumulate(group.num_rows for group in groups)]

    def __len__(self) -> int:
        return self._group_starts[-1]

    def __iter__(self) -> Iterator[Record]:
        with self._open() as file:
            for group in range(file.num_row_groups):
                for batch in file.iter_batches(_BATCH_ROWS, [group], use_threads=False):
                    yield from batch.to_pylist()

    def __getitem__(self, index: int) -> Record:
        group = bisect_right(self._group_starts, index) - 1
        skipped, offset = divmod(index - self._group_starts[group], _BATCH_ROWS)
        with self._open() as file:
            batch = next(islice(file.iter_batches(_BATCH_ROWS, [group], use_threads=False), skipped, None))
            return dict(batch.slice(offset, 1).to_pylist()[0])

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        try:
            with self.path.open("rb") as stream:
                yield pq.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        except (OSError, UnicodeDecodeError, pa.ArrowException) as error:
            raise CannotRun(f"cannot read {self.path} as a parquet file: {error}") from error


def read_rows(path: Path, recipe: Recipe) -> Sequence[Row]:
    """The file's rows, each read and decoded when it is asked for. A row that cannot be used raises `CannotRun`."""
    table = Table(path)
    if not len(table):
        raise CannotRun(f"{path} has no rows")
    rows = _Rows(table, recipe)
    rows[0]  # A file of the wrong kind fails now, before any model is loaded.
    return rows


class _Rows(Sequence[Row]):
    def __init__(self, table: Table, recipe: Recipe) -> None:
        self._table, self._recipe = table, recipe

    def __len__(self) -> int:
        return len(self._table)

    def __iter__(self) -> Iterator[Row]:
        return (self._row(index, record) for index, record in enumerate(self._table))

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        chosen = range(len(self))[index]
        return self._row(chosen, self._table[chosen]) if isinstance(chosen, int) else [self[each] for each in chosen]

    def _row(self, index: int, record: Record) -> Row:
        try:
            return as_row(record, self._recipe)
        except BadRow as error:
            raise CannotRun(f"{self._table.path}, row {index}: {error}") from error


def as_row(record: Record, recipe: Recipe) -> Row:
    check_image_count(record, recipe)
    images = tuple(map(decode_image, image_entries(record)))
    words = user_words(record, recipe)
    reward = record.get("reward_model")
    truth = reward.get("ground_truth") if isinstance(reward, dict) else None
    return Row(words["prompt"], words.get("negative_prompt"), images, truth, columns=record)


def user_words(record: Record, recipe: Recipe) -> dict[str, str]:
    """By column, what the user wrote: the last message, without its image labels."""
    labels = image_labels(recipe, len(image_entries(record)))
    return {column: chat[-1]["content"].removeprefix(labels) for column, chat in chats(record).items()}


def image_labels(recipe: Recipe, count: int) -> str:
    """What stands before the user's words in a prompt with `count` images."""
    return "".join(recipe.image_label.replace("{n}", str(n + 1)) for n in range(count))


def chats(record: Record) -> dict[str, Chat]:
    """The prompt, and the negative prompt if the row has one, by column."""

    def is_message(message: Any) -> bool:
        return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))

    found: dict[str, Any] = {"prompt": record.get("prompt")}
    if record.get("negative_prompt") is not None:
        found["negative_prompt"] = record["negative_prompt"]
    for column, chat in found.items():
        if not (isinstance(chat, list) and chat and all(map(is_message, chat))):
            raise BadRow(f"`{column}` must be a list of messages with the strings role and content, not {chat!r:.80}")
        if (length := sum(len(message["content"]) for message in chat)) > MOST_CHARACTERS:
            raise BadRow(f"`{column}` has {length:,} characters, and the limit is {MOST_CHARACTERS:,}")
    return found


def image_entries(record: Record) -> list[Any]:
    entries = record.get("images") or []
    if not isinstance(entries, list):
        raise BadRow(f"`images` must be a list, not {entries!r:.80}")
    return entries


def check_image_count(record: Record, recipe: Recipe) -> None:
    count, least, most = len(image_entries(record)), recipe.min_images, recipe.max_images
    if not least <= count <= most:
        wanted = f"{least} to {most}" if least < most else most
        raise BadRow(f"it has {count} condition image(s), and the model takes {wanted}")


def decode_image(entry: Any) -> Image.Image:
    """As RGB, on white. An image that VeRL-Omni would not read as a viewer shows it is a `BadRow`."""
    with _open_image(entry) as image:
        if loss := _loss_in_host(image, entry):
            raise BadRow(f"VeRL-Omni would {loss}: write the file with the package's prepare_data.py")
        if image.mode != "RGBA":
            return image.convert("RGB")
        white = Image.new("RGB", image.size, "white")
        white.paste(image, mask=image)
        return white


def _loss_in_host(image: Image.Image, entry: Any) -> str | None:
    if image.mode.startswith(("I", "F")):
        return f"clip the values of an image in mode {image.mode} to 8 bits"
    if getattr(image, "is_animated", False) and image.format not in ("MPO", "PSD"):  # previews and layers
        return "read only the first frame of an image"
    image.load()  # A TIFF turns upright as it loads.
    if image.getexif().get(ExifTags.Base.Orientation) in _TURNED:
        return "ignore the EXIF tag that turns an image upright"
    is_laid_on_white = image.mode == "RGBA" and not _is_image_feature(entry)
    if not is_laid_on_white and _has_transparent_pixels(image):
        return "uncover the colours under an image's transparent pixels"
    return None


def _has_transparent_pixels(image: Image.Image) -> bool:
    if image.mode not in ("RGBA", "LA", "PA") and "transparency" not in image.info:
        return False
    return image.convert("RGBA").getchannel("A").getextrema() != (255, 255)


def _is_image_feature(entry: Any) -> bool:
    """Whether the `datasets` library wrote the entry. It then decodes it too, and turns it upright."""
    return isinstance(entry, dict) and entry.keys() == {"bytes", "path"}


def image_size(entry: Any) -> tuple[int, int]:
    """(width, height), from the header where that is enough."""
    with _open_image(entry) as image:
        return image.size


@contextmanager
def _open_image(entry: Any) -> Iterator[Image.Image]:
    """Read an image's header. A failure to decode it later is a `BadRow` too."""
    source = entry.get("bytes", entry.get("image")) if isinstance(entry, dict) else entry
    if not isinstance(source, bytes | str):
        raise BadRow(f'an image must be {{"bytes": ...}}, {{"image": path}} or a path, not {entry!r:.80}')
    try:
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source.removeprefix("file://")) as image:
            if _is_image_feature(entry):
                ImageOps.exif_transpose(image, in_place=True)
            yield image
    except UnidentifiedImageError as error:
        raise BadRow("an image does not decode: it is in no format that Pillow knows") from error
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise BadRow(f"an image does not decode: {error}") from error
