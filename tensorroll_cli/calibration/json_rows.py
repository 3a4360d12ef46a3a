"""The rows of a JSON file, one at a time: those on its lines, or the items of its array."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from ..runtime import limits
from ..runtime.errors import InputError
from ..runtime.sizes import show_size
from .records import LEADING_KEYS, is_message

_BLOCK_CHARACTERS, _INDENT_CHARACTERS = 1 << 15, 256
_LONGEST_WORD = 16
"""A fault that near the end of what has been read may be only a number, a keyword or an escape that is cut in two."""
_SPACE = re.compile(r"\s*")
_LABEL = rf'\s*"(?!(?:{"|".join(LEADING_KEYS)})")[^"]*"\s*:\s*("[^"]*"|[\w.+-]+)\s*,'
_WRAPPER = re.compile(rf'\{{({_LABEL})*\s*"(data|instances|examples|records|rows|train)"\s*:\s*(?=\[\s*\{{)')
"""The start of an object that only names the array of rows."""
_DECODER = json.JSONDecoder()


class JsonRows:
    """Yields each row with its place. It holds no more of the file than one row of `longest` characters."""

    def __init__(self, path: Path, read: Callable[[int], str], start: str, longest: int) -> None:
        """`start` is what has been read already."""
        self._path, self._read, self._longest = path, read, longest
        self._buffer, self._at, self._line = start + read(_BLOCK_CHARACTERS), 0, 1

    def __iter__(self) -> Iterator[tuple[str, object]]:
        while character := self._next_character():
            if wrapper := _WRAPPER.match(self._buffer, self._at):
                self._advance(wrapper.end())
                yield from self._items()
                self._leave_wrapper()
            elif character == "[" and not self._starts_a_chat():
                yield from self._items()
            else:
                yield self._place, self._take(self._place)

    @property
    def _place(self) -> str:
        return f"{self._path}, line {self._line}"

    def _leave_wrapper(self) -> None:
        """Passes over its other keys and their values."""
        while self._next_character() in (",", ":"):
            self._advance(self._at + 1)
            self._next_character()
            self._take(self._place)
        if self._next_character() != "}":
            raise InputError(f"{self._place}: not valid JSON, as a }} is missing; check that the file is whole")
        self._advance(self._at + 1)

    def _starts_a_chat(self) -> bool:
        """Whether the array here is one row, a list of messages."""
        self._fill(_INDENT_CHARACTERS)
        rest = self._buffer[self._at + 1 : self._at + _INDENT_CHARACTERS]
        if not rest.lstrip().startswith("{"):
            return False
        return is_message(self._peek(f"{self._place}, record 1", 1 + rest.index("{"))[0])

    def _items(self) -> Iterator[tuple[str, object]]:
        self._advance(self._at + 1)
        number = 0
        while self._next_character() != "]":
            number += 1
            place = f"{self._place}, record {number}"
            yield place, self._take(place)
            separator = self._next_character()
            if separator == ",":
                self._advance(self._at + 1)
            elif separator != "]":
                raise InputError(f"{place}: not valid JSON, as no , or ] follows it; check that the file is whole")
        self._advance(self._at + 1)

    def _take(self, place: str) -> object:
        row, end = self._peek(place, 0)
        self._advance(end)
        return row

    def _peek(self, place: str, offset: int) -> tuple[object, int]:
        """The value that starts so far ahead, and where it ends."""
        while True:
            try:
                return _DECODER.raw_decode(self._buffer, self._at + offset)
            except RecursionError:
                raise limits.NESTING.refusal(place) from None
            except json.JSONDecodeError as error:
                cause = error.msg
                unfinished = cause.startswith("Unterminated") or error.pos > len(self._buffer) - _LONGEST_WORD
            except ValueError as error:
                cause, unfinished = str(error), False
            held = len(self._buffer) - self._at
            if unfinished and held >= self._longest:
                raise InputError(
                    f"{place}: the record is longer than {show_size(self._longest)}, the most that the memory cap "
                    "leaves room for; divide it into shorter records, or give a larger --memory"
                )
            if not (unfinished and self._fill(min(2 * held + _BLOCK_CHARACTERS, self._longest))):
                raise InputError(f"{place}: not valid JSON ({cause}); correct that record, or check that it is whole")

    def _fill(self, characters: int) -> bool:
        """Reads on until so many lie ahead. It tells whether there was more to read."""
        lacking = characters - (len(self._buffer) - self._at)
        more = self._read(lacking) if lacking > 0 else ""
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _next_character(self) -> str:
        """After white space; none at the end of the file."""
        while True:
            space = _SPACE.match(self._buffer, self._at)
            assert space, "it also matches nothing"
            self._advance(space.end())
            if self._at < len(self._buffer) or not self._fill(_BLOCK_CHARACTERS):
                return self._buffer[self._at : self._at + 1]
