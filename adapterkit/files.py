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
