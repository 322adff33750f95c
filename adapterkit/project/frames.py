"""Pick the user's own code out of tracebacks and stack dumps."""

import inspect
import os
import re
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import adapterkit
from adapterkit.project.package import Package

_LIBRARIES = [Path(adapterkit.__file__).parent, Path(sysconfig.get_path("stdlib"))]
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


class Frame(NamedTuple):
    file: str
    line: int
    function: str


def is_users(frame: Frame, package: Package) -> bool:
    file = Path(frame.file)
    if file.is_relative_to(package.path):
        return True
    installed = {"site-packages", "dist-packages"} & set(file.parts) or any(map(file.is_relative_to, _LIBRARIES))
    return not installed and any(map(file.is_relative_to, package.search_path))


def culprit(frames: Iterable[Frame], package: Package) -> Frame | None:
    """The innermost frame in the package, or else the innermost in the user's other code."""
    own = [frame for frame in frames if is_users(frame, package)]
    inside = [frame for frame in own if Path(frame.file).is_relative_to(package.path)]
    return next(reversed(inside or own), None)


def of_stack(stack: traceback.StackSummary) -> list[Frame]:
    return [Frame(frame.filename, frame.lineno or 1, frame.name) for frame in stack]


def of_exception(error: BaseException) -> list[Frame]:
    frames = of_stack(traceback.extract_tb(error.__traceback__))
    if isinstance(error, SyntaxError) and error.filename:
        frames.append(Frame(error.filename, error.lineno or 1, "<module>"))
    return frames


def of_dump(dump: str) -> list[Frame]:
    """Read what faulthandler wrote. It lists the innermost frame first, and escapes all but printable ASCII."""
    return [
        Frame(_unescape(file), int(line), _unescape(function))
        for file, line, function in reversed(_DUMPED_FRAME.findall(dump))
    ]


def of_definition(where: Callable[..., object] | type) -> list[Frame]:
    try:
        definition = inspect.unwrap(where)
        return [
            Frame(os.path.abspath(inspect.getfile(definition)), inspect.getsourcelines(definition)[1], where.__name__)
        ]
    except (OSError, TypeError, AttributeError):  # built in, or made at run time
        return []


def chain(error: BaseException | None) -> Iterator[BaseException]:
    """The error, then the errors behind it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ if error.__suppress_context__ else error.__context__


def _unescape(text: str) -> str:
    return re.sub(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})", lambda escape: chr(int(escape[1][1:], 16)), text)
