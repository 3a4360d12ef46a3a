"""Texts and chats from a user's file. It is read once, and only a sample of it is held."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from ..runtime.documents import LFS_POINTER, LFS_REMEDY, load_json
from ..runtime.errors import InputError, UnavailableError, some
from ..runtime.memory import Footprint
from ..runtime.observer import warn

_COLUMNS = "messages", "text", "tools"
_RECORDS = re.compile(r'\s*\[?\s*\{[^{}]*"(messages|text)"\s*:')
_PAGE_ROWS, _BATCH_BYTES = 1024, 1 << 18


class Record(NamedTuple):
    place: str
    """For messages."""
    text: str = ""
    messages: list[dict[str, Any]] | None = None
    tools: Any = None

    @property
    def characters(self) -> int:
        return len(self.text or str(self.messages or ""))

    def cut(self, number: int, each: int) -> "Record":
        """Each `number` gets another part of a long text. A chat keeps its start, which its template may need."""
        first, messages, left = number * each % max(len(self.text) - each, 1), [], 4 * each
        for message in self.messages or ():
            if left > 0:
                messages.append(message | {"content": str(message["content"])[:each]})
                left -= len(str(messages[-1]))
        return self._replace(text=self.text[first : first + each], messages=messages)


def is_data_set(path: Path) -> bool:
    return path.suffix.lower() in _READERS


def sample(path: Path, count: int, each: int, spread: bool) -> list[Record]:
    """Records enough for `count` runs of `each` characters: the first ones or, with `spread`, ones from all over.

    Those of a plain text are its pieces. Whenever it holds twice as much as it needs, every second record goes.
    """
    kept, held, step = list[Record](), 0, 1
    records = _READERS[path.suffix.lower()](path) if is_data_set(path) else _pieces(path, each)
    for number, record in enumerate(one for one in records if one.characters):
        if number % step == 0:
            kept.append(record.cut(number // step, each) if spread else record)
            held += min(record.characters, each)
        if not spread and held >= count * each:
            break
        if held > 2 * count * each:
            kept, step = kept[::2], 2 * step
            held = sum(min(one.characters, each) for one in kept)
    return kept


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: it is not UTF-8; save it as UTF-8 text, and not compressed") from error


def _checked(path: Path, pieces: Iterable[str]) -> Iterator[str]:
    for number, piece in enumerate(pieces):
        if "\0" in piece:
            raise InputError(f"{path}: it is binary or UTF-16; save it as UTF-8 text")
        if not number and piece.startswith(LFS_POINTER.decode()):
            raise InputError(f"{path}: {LFS_REMEDY}")
        yield piece


def _pieces(path: Path, each: int) -> Iterator[Record]:
    with _opened(path) as file:
        for number, piece in enumerate(_checked(path, iter(partial(file.read, each), ""))):
            if not number and _RECORDS.match(piece):
                warn(
                    f"{path} is taken as plain text; to have its records read, save it as .jsonl, with one on each line"
                )
            yield Record(str(path), piece)


def _lines(path: Path) -> Iterator[Record]:
    with _opened(path) as file:
        for number, line in enumerate(_checked(path, file), 1):
            if line.strip():
                yield _record(place := f"{path}, line {number}", _parsed(place, line))


@contextmanager
def _table(path: Path) -> Iterator[tuple[Any, list[str], int]]:
    """The file, the columns to read, and the most bytes that a row has in those, on the average of a row group."""
    try:
        from pyarrow import ArrowException, default_memory_pool, parquet
    except ImportError as error:
        raise UnavailableError(f"{path}: reading it needs pyarrow; run: pip install pyarrow") from error
    try:
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            names = [one for one in file.schema_arrow.names if one in _COLUMNS] or file.schema_arrow.names
            sizes = [1]
            for group in map(file.metadata.row_group, range(file.num_row_groups)):
                own = (
                    one
                    for one in map(group.column, range(group.num_columns))
                    if one.path_in_schema.split(".")[0] in names
                )
                sizes.append(sum(one.total_uncompressed_size for one in own) // max(group.num_rows, 1))
            yield file, names, max(sizes)
        default_memory_pool().release_unused()
    except (ArrowException, OSError, UnicodeDecodeError) as error:
        remedy = "check the path, or download it again"
        raise InputError(f"{path}: it cannot be read as Parquet ({error}); {remedy}") from error


def _rows(path: Path) -> Iterator[Record]:
    with _table(path) as (file, names, row_bytes):
        batches = file.iter_batches(min(_BATCH_BYTES // row_bytes + 1, 64), columns=names, use_threads=False)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield _record(f"{path}, row {number}", row)


def reading_footprint(path: Path) -> Footprint:
    """Parquet is unpacked a page at a time, and its usual writer ends one only after so many rows."""
    if _READERS.get(path.suffix.lower()) is not _rows:
        return Footprint(0)
    with _table(path) as (file, _, row_bytes):
        return Footprint(4 * row_bytes * min(file.metadata.num_rows, _PAGE_ROWS), f"reading a page of {path}")


_READERS = {".jsonl": _lines, ".ndjson": _lines, ".parquet": _rows}


def _parsed(place: str, text: str) -> Any:
    try:
        return load_json(text, place)
    except json.JSONDecodeError as error:
        raise InputError(f"{place}: not valid JSON ({error.msg}); it must hold one whole record") from error
    except ValueError as error:
        raise InputError(f"{place}: not valid JSON: {error}") from error


def _record(place: str, row: object) -> Record:
    if not isinstance(row, dict) or not row.keys() & {"messages", "text"}:
        found = f"has only {some(row)}" if row and isinstance(row, dict) else "is no object with keys"
        raise InputError(f'{place}: it {found}; each record needs "text" or "messages"')
    # Parquet needs one schema for all rows, so nested values are often kept as JSON.
    messages, tools = (
        _parsed(place, one) if one and isinstance(one, str) else one for one in map(row.get, ("messages", "tools"))
    )
    if not messages:
        if not isinstance(text := row.get("text") or "", str):
            raise InputError(f'{place}: its "text" must be a string')
        return Record(place, text)
    if not (isinstance(messages, list) and all(isinstance(one, dict) and one.get("role") for one in messages)):
        raise InputError(f'{place}: its "messages" must be a list, and each must have a "role" and a "content"')
    return Record(place, "", list(map(_message, messages)), tools or None)


def _message(given: dict[str, Any]) -> dict[str, Any]:
    """Parquet fills in what a message lacks with nulls. Not every template takes content in parts."""
    if isinstance(content := given.get("content") or "", list):
        content = "".join(str(part.get("text") or "" if isinstance(part, dict) else part) for part in content)
    return {key: value for key, value in given.items() if value is not None} | {"content": content}
