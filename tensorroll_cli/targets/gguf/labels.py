"""`general.file_type`, the one word that runtimes and the Hub show for a file."""

from ...formats.block import BLOCK_FORMATS
from ...formats.presets import PRESETS
from ...runtime.errors import InputError, nearest

KEY = "general.file_type"
_NUMBERS = {name: entry.file_type for table in (PRESETS, BLOCK_FORMATS) for name, entry in table.items()}


def file_type_named(text: str) -> int:
    word = text.strip().upper().removeprefix("INT:")
    number = (_NUMBERS | {str(number): number for number in _NUMBERS.values()}).get(word)
    if number is None:
        raise InputError(f"--metadata {KEY}={text}: give a preset's name or its number; {nearest(word, _NUMBERS)}")
    return number


def label_of(file_type: object) -> str | None:
    return next((name for name, number in _NUMBERS.items() if number == file_type), None)
