"""Set or remove strings in a TOML text, and leave every other byte as it is.

TOML can spell one table in many ways, and where a key may go depends on the spelling. So each edit tries the possible
places, and takes the first at which the text parses to exactly the old content with that one change.
"""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Key = tuple[str, ...]
"""The tables that lead to a value, and its name. Each is a bare word."""

_BOM = "\ufeff"
_STRING = r"""(?:"{3}[\s\S]*?"{3}|'{3}[\s\S]*?'{3}|"(?:\\.|[^"\\\n])*"|'[^'\n]*')"""
_DOTTED_START = r"""(?:["']?[\w-]+["']?[ \t]*\.[ \t]*)*"""


def values(text: str) -> dict[Key, Any]:
    """What the text means. Raises `ValueError` if it is not TOML."""
    # Floats stay text, since nan is unequal to itself.
    return dict(_flattened(tomllib.loads(text.removeprefix(_BOM), parse_float=lambda number: (number,)), ()))


def _flattened(table: Mapping[str, Any], path: Key) -> Iterator[tuple[Key, Any]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _flattened(value, (*path, name))
        else:
            yield (*path, name), value


def with_value(text: str, key: Key, value: str) -> str:
    before = values(text)
    if before.get(key) == value:
        return text
    literal = json.dumps(value, ensure_ascii=False)
    edits = _replacements(text, key, literal) if key in before else _insertions(text, key, literal)
    return _proven(edits, before | {key: value}, key)


def without_value(text: str, key: Key) -> str:
    wanted = {other: value for other, value in values(text).items() if other != key}
    return _proven(_removals(text, key), wanted, key)


def _proven(edits: Iterable[str], wanted: Mapping[Key, Any], key: Key) -> str:
    for edited in edits:
        with suppress(ValueError):
            if values(edited) == wanted:
                return edited
    raise ValueError(f"`{'.'.join(key)}` must be a string, with only tables above it")


def _insertions(text: str, key: Key, literal: str) -> Iterator[str]:
    newline = "\r\n" if "\r\n" in text else "\n"
    is_empty = not text.removeprefix(_BOM)
    if not is_empty and not text.endswith("\n"):
        text += newline
    pairs = [f"{'.'.join(key[start:])} = {literal}" for start in reversed(range(len(key)))]
    table_ends = [match.end() for match in re.finditer(r"\n(?=(?:[ \t]*(?:#.*)?\r?\n)*[ \t]*(?:\[|\Z))", text)]
    for end in table_ends:
        yield text[:end] + pairs[0] + newline + text[end:]
    gap = "" if is_empty else newline
    yield f"{text}{gap}[{'.'.join(key[:-1])}]{newline}{pairs[0]}{newline}"
    for pair in pairs:
        for end in table_ends:
            yield text[:end] + pair + newline + text[end:]
        for brace in re.finditer(r"[ \t]*\}", text):
            for separator in (", ", ""):
                yield text[: brace.start()] + separator + pair + text[brace.start() :]


def _assignment(key: Key) -> str:
    return rf"""{_DOTTED_START}["']?{key[-1]}["']?[ \t]*=[ \t]*"""


def _replacements(text: str, key: Key, literal: str) -> Iterator[str]:
    for match in re.finditer(f"{_assignment(key)}({_STRING})", text):
        yield text[: match.start(1)] + literal + text[match.end(1) :]


def _removals(text: str, key: Key) -> Iterator[str]:
    pair = _assignment(key) + _STRING
    for pattern in (rf"(?m)^[ \t]*{pair}[ \t]*\r?\n", rf",[ \t]*{pair}", rf"{pair}[ \t]*,?[ \t]*"):
        for match in re.finditer(pattern, text):
            yield text[: match.start()] + text[match.end() :]
