"""The one reader of a user's texts and training records. Each file is read once, and only a sample is held."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..runtime import limits
from ..runtime.documents import LFS_POINTER, LFS_REMEDY
from ..runtime.errors import InputError, some
from ..runtime.memory import Footprint, Memory, resident
from ..runtime.observer import note, warn
from .json_rows import JsonRows
from .records import LEADING_KEYS, Record, record_of
from .table_rows import table_footprint, table_rows
from .text_files import JSON_SUFFIXES, TABLE_SUFFIXES, content_suffix, folder_contents, opened, text_files

MOST_CHARACTERS_A_TOKEN = 16
_STARTS_WITH_RECORDS = re.compile(rf'\s*\[?\s*\{{[^{{}}]*"({"|".join(LEADING_KEYS)})"\s*:')
_BYTES_A_CHARACTER = 32
"""The most that JSON text takes once it is parsed, as a list of empty objects does."""
_SHORT_RECORD = 4 << 20
"""Characters that fit in what every cap leaves spare."""
_TOOL_CHARACTERS = 1 << 18


class Excerpt(NamedTuple):
    text: str
    ends_document: bool
    """A chat needs no mark after it, as its template writes one."""


def reading_footprint(path: Path) -> Footprint:
    tables = [file for file in text_files([path]) if file.suffix.lower() in TABLE_SUFFIXES]
    return max(map(table_footprint, tables), default=Footprint(0))


def sample(
    path: Path,
    count: int,
    each: int,
    spread: bool,
    chat_text: Callable[[Record], str | None],
    memory: Memory | None = None,
) -> list[Excerpt]:
    """Enough for `count` runs of `each` characters: from the start or, with `spread`, from all over.

    `chat_text` renders a record's messages, or gives None if its plain text is to be taken.
    Whenever the sample is twice as large as it needs to be, every second excerpt goes.
    """
    kept, held, step = list[Excerpt](), 0, 1
    longest = each if spread else count * each
    for number, record in enumerate(records(path, each, memory)):
        if number % step:
            continue
        chat = chat_text(_shortened(record, longest)) if record.messages else None
        text = record.text if chat is None else chat
        # Each excerpt of a long text is another part of it.
        first = number // step * each % (len(text) - each) if spread and len(text) > each else 0
        kept.append(Excerpt(text[first : first + longest], chat is None and not record.runs_on))
        held += _weight(kept[-1])
        if not spread and held >= count * each:
            break
        if held > 2 * count * each:
            kept, step = kept[::2], 2 * step
            held = sum(map(_weight, kept))
    return kept


def _weight(excerpt: Excerpt) -> int:
    """The shortest gives a token."""
    return max(len(excerpt.text), MOST_CHARACTERS_A_TOKEN)


def records(path: Path, each: int, memory: Memory | None = None) -> Iterator[Record]:
    """Of a file, or of a folder's files one after another. A plain text comes in pieces of `each` characters."""
    files, left_out = folder_contents(path) if path.is_dir() else ([path], [])
    if left_out:
        names = some(str(file.relative_to(path)) for file in left_out)
        note(f"{path}: only its data files are read; to have these read too, give each as a --text: {names}")
    room = memory.cap - resident() if memory else 0
    longest = max(room // _BYTES_A_CHARACTER, _SHORT_RECORD)
    if memory and (footprint := reading_footprint(path)).bytes > longest * _BYTES_A_CHARACTER:
        memory.require(footprint)
    for file in files:
        for record in _records_of_file(file, each, longest, is_alone=len(files) == 1):
            if record.text or record.messages:
                yield record


def _records_of_file(path: Path, each: int, longest: int, is_alone: bool) -> Iterator[Record]:
    if path.suffix.lower() in TABLE_SUFFIXES:
        yield from (record_of(place, row) for place, row in table_rows(path))
        return
    with opened(path) as file:

        def read(characters: int) -> str:
            text = file.read(characters)
            if "\0" in text:
                raise InputError(f"{path}: it is binary or UTF-16; save it as UTF-8 text")
            return text

        piece = read(each)
        if piece.startswith(LFS_POINTER.decode()):
            raise InputError(f"{path}: {LFS_REMEDY}")
        if _holds_records(path, piece):
            yield from (record_of(place, row) for place, row in JsonRows(path, read, piece, longest))
            return
        while piece:
            following = read(each)
            yield Record(str(path), piece, runs_on=is_alone or bool(following))
            piece = following


def _holds_records(path: Path, start: str) -> bool:
    """A log or a file of the Hub's cache has no suffix that says so."""
    suffix, looks_so = content_suffix(path), bool(_STARTS_WITH_RECORDS.match(start))
    if suffix == ".txt" and looks_so:
        warn(f"{path} is taken as plain text; to have its records read, end its name in .jsonl")
        return False
    return suffix in JSON_SUFFIXES or looks_so


def _shortened(record: Record, longest: int) -> Record:
    """A chat keeps its start, which its template may need."""
    try:
        messages = _first_items(record.messages or [], longest, 4 * longest)
        tools = _first_items(record.tools or [], _TOOL_CHARACTERS, _TOOL_CHARACTERS)
    except RecursionError:
        raise limits.NESTING.refusal(record.place) from None
    return record._replace(text=record.text[:longest], messages=messages, tools=tools or None)


def _first_items(items: list[dict[str, Any]], longest: int, total: int) -> list[dict[str, Any]]:
    kept = []
    for item in items:
        if total <= 0:
            break
        kept.append(_with_short_texts(item, longest))
        total -= len(json.dumps(kept[-1], ensure_ascii=False, default=str))
    return kept


def _with_short_texts(value: Any, longest: int) -> Any:
    if isinstance(value, dict):
        return {key: _with_short_texts(item, longest) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_short_texts(item, longest) for item in value]
    return value[:longest] if isinstance(value, str) else value
