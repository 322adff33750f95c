"""Tell a refusal, which is an error that a package raises on purpose, from a crash."""

from __future__ import annotations

import dis
from pathlib import Path
from types import FrameType, TracebackType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from adapterkit.contracts.subject import Subject

REFUSAL_TYPES = (ValueError, TypeError, NotImplementedError)
HELPER_LIBRARIES = ("vllm_omni.", "unirl.")
"""A package or its port may have one of their helpers check a setting for it."""
_SHOWN_CHARACTERS = 300


def is_deliberate(error: BaseException) -> bool:
    """Whether a `raise` statement made this error and gave it a message, and no crash lies behind it."""
    if not isinstance(error, REFUSAL_TYPES) or not str(error).strip() or error.__traceback__ is None:
        return False
    origin = _entries(error)[-1]
    instruction = dis.opname[origin.tb_frame.f_code.co_code[origin.tb_lasti]]
    return instruction == "RAISE_VARARGS" and not _wraps_a_crash(error)


def is_refusal(error: BaseException, subject: Subject, in_port: bool = True) -> bool:
    """Whether the package raised this on purpose or, with `in_port`, the pipeline that it builds on."""

    def is_own(frame: FrameType) -> bool:
        in_package = Path(frame.f_code.co_filename).is_relative_to(subject.setup.package.path)
        return in_package or (in_port and _module_of(frame) in subject.inherited_modules)

    if not is_deliberate(error):
        return False
    *callers, origin = (entry.tb_frame for entry in _entries(error))
    is_helper = _module_of(origin).startswith(HELPER_LIBRARIES)
    return is_own(origin) or (is_helper and any(map(is_own, callers[-1:])))


def note_refusal(subject: Subject, what: object, error: BaseException) -> None:
    """Have the report say that the package refused `what`."""
    reason = str(error).strip().splitlines()[0]
    subject.refused.append(f"{what}: {reason[:_SHOWN_CHARACTERS]}")


def _wraps_a_crash(error: BaseException) -> bool:
    behind = error.__cause__ or error.__context__
    if behind is None or behind.__traceback__ is None:
        return False
    # Python also chains an error that we were handling when we called the package.
    catcher = behind.__traceback__.tb_frame
    if error.__cause__ is None and all(entry.tb_frame is not catcher for entry in _entries(error)):
        return False
    # `except KeyError: raise ValueError(...) from None` is how a table of supported values is looked up.
    is_hidden = error.__suppress_context__ and error.__cause__ is None
    is_lookup = is_hidden and isinstance(behind, KeyError) and len(_entries(behind)) == 1
    return not is_lookup and not is_deliberate(behind)


def _entries(error: BaseException) -> list[TracebackType]:
    """The traceback, from the outermost call to the innermost."""
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
