"""Reading a file of the user's that should be small, whatever it really is."""

from pathlib import Path

from adapterkit.errors import CannotRun

MAX_BYTES = 1 << 20


def read_small(path: Path) -> bytes:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise CannotRun(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB")
    return content


def read_lines(path: Path) -> tuple[str, str]:
    """The text with plain line feeds, and the line ending with which to write it back."""
    text = read_small(path).decode()
    return text.replace("\r\n", "\n"), "\r\n" if "\r\n" in text else "\n"
