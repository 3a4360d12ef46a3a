"""The files that a `--text` stands for, and how each is opened. It needs no torch."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from ..runtime.errors import InputError, UnavailableError

JSON_SUFFIXES, TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json"), (".parquet", ".arrow")
_DATA_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".txt")
_DESCRIPTION = re.compile(
    r"(readme|licen[cs]e)(\.\w+)?|(dataset_infos?|dataset_dict|state|.*\.run)\.json|cache-\w+\.arrow", re.IGNORECASE
)
"""What lies beside a data set, and is no part of it."""
_BLOCK_CHARACTERS = 1 << 20


def import_pyarrow(path: Path) -> Any:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise UnavailableError(f"{path}: reading it needs pyarrow; run: pip install pyarrow") from error
    return pyarrow


def _open_zstandard(path: Path) -> Any:
    return import_pyarrow(path).input_stream(path, compression="zstd")


_UNPACKERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstandard,
}


def content_suffix(path: Path) -> str:
    """In lower case, and without that of its compression."""
    inner = path.with_suffix("") if path.suffix.lower() in _UNPACKERS else path
    return inner.suffix.lower()


def folder_contents(folder: Path) -> tuple[list[Path], list[Path]]:
    """The files to read and those to leave out. Where there is no data set, as among source code, all are read."""
    visible = []
    for path in sorted(folder.rglob("*")):
        hidden = any(part.startswith((".", "__")) for part in path.relative_to(folder).parts)
        if not (hidden or path.is_dir() or _DESCRIPTION.fullmatch(path.name)):
            visible.append(path)
    if not visible:
        raise InputError(f"{folder}: the folder holds no text; give one with .jsonl, .json, .parquet or .txt files")
    data = [path for path in visible if content_suffix(path) in _DATA_SUFFIXES]
    others = [path for path in visible if content_suffix(path) not in _DATA_SUFFIXES]
    return (data, others) if data else (others, [])


def text_files(paths: Iterable[Path]) -> list[Path]:
    """Every file that is read for these texts, in order."""
    return [file for path in paths for file in (folder_contents(path)[0] if path.is_dir() else [path])]


@contextmanager
def opened(path: Path) -> Iterator[TextIO]:
    unpack = _UNPACKERS.get(path.suffix.lower())
    try:
        with io.TextIOWrapper(unpack(path) if unpack else path.open("rb"), encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: it is not UTF-8; save it as UTF-8 text") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"{path}: cannot be read: {error.strerror}") from error
        raise InputError(f"{path}: it cannot be unpacked ({error}); download or compress it again") from error


def unpacked_size(paths: Iterable[Path], most: int) -> int:
    """About how many characters the texts have. Counting stops at `most`, as it has to unpack them."""
    size = 0
    for path in filter(Path.is_file, text_files(paths)):
        if path.suffix.lower() not in _UNPACKERS:
            size += path.stat().st_size
            continue
        with opened(path) as file:
            while size < most and (block := file.read(_BLOCK_CHARACTERS)):
                size += len(block)
    return min(size, most)
