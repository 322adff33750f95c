"""The package that the user asked for, and the names that follow from it."""

import keyword
import os
import re
from dataclasses import dataclass
from pathlib import Path

from adapterkit.errors import CannotRun

MAX_NAME = 60
_EDIT_WORDS = "edit(s|ing|or)?|kontext|inpaint(ing)?|i2[iv]|img2_?img|image_?(to_|2)(image|video)"


@dataclass(frozen=True)
class Target:
    architecture: str
    """NAME: the `_class_name` in model_index.json."""
    out: Path
    command: str
    """The command line, without the options that do not change what is written."""

    @property
    def stem(self) -> str:
        """`MyEdit` for `MyEditPipeline`."""
        return self.architecture.removesuffix("Pipeline").rstrip("_") or self.architecture

    @property
    def slug(self) -> str:
        """`my_edit` for `MyEditPipeline`."""
        return re.sub("(?<=[a-z])(?=[A-Z])|(?<=[A-Z0-9])(?=[A-Z][a-z])", "_", self.stem).lower()

    @property
    def suggests_editing(self) -> bool:
        return bool(re.search(f"(^|_)({_EDIT_WORDS})(?![a-z])", self.slug))


def is_hub_id(source: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source)) and not os.path.exists(source)


def check_name(name: str) -> None:
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name) or keyword.iskeyword(name):
        raise CannotRun(f"NAME must be a class name in ASCII, such as MyEditPipeline, and {name!r:.100} is not")
    if len(name) > MAX_NAME:
        raise CannotRun(f"NAME has {len(name)} characters; the limit is {MAX_NAME}")
