"""The rows of a Parquet or Arrow file, one at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..runtime.errors import InputError
from ..runtime.memory import Footprint
from .records import KEYS
from .text_files import import_pyarrow

_PAGE_ROWS, _BATCH_BYTES = 1024, 1 << 18


@contextmanager
def _reading(path: Path) -> Iterator[Any]:
    """Gives pyarrow."""
    pyarrow = import_pyarrow(path)
    try:
        yield pyarrow
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        kind = "Arrow" if _is_arrow(path) else "Parquet"
        raise InputError(
            f"{path}: it cannot be read as {kind} ({error}); check the path, or download it again"
        ) from error
    pyarrow.default_memory_pool().release_unused()


def _is_arrow(path: Path) -> bool:
    return path.suffix.lower() == ".arrow"


def _columns(schema: Any) -> list[str]:
    """All of them if none is known, so that the error can name them."""
    return [name for name in schema.names if name.lower() in KEYS] or list(schema.names)


def _open_parquet(pyarrow: Any, path: Path) -> Any:
    return pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)


def _row_bytes(file: Any) -> int:
    """The most that a row of a Parquet file has in the columns to read, on the average of a row group."""
    names, most = _columns(file.schema_arrow), 1
    for group in map(file.metadata.row_group, range(file.num_row_groups)):
        columns = map(group.column, range(group.num_columns))
        size = sum(column.total_uncompressed_size for column in columns if column.path_in_schema.split(".")[0] in names)
        most = max(most, size // max(group.num_rows, 1))
    return most


def _batches(path: Path) -> Iterator[Any]:
    """Each is small enough to become Python's objects."""
    with _reading(path) as pyarrow:
        if _is_arrow(path):
            with pyarrow.OSFile(str(path)) as file:
                for batch in pyarrow.ipc.open_stream(file):
                    wanted = batch.select(_columns(batch.schema))
                    yield from (wanted.slice(row, 1) for row in range(len(wanted)))
        else:
            with _open_parquet(pyarrow, path) as file:
                rows = min(_BATCH_BYTES // _row_bytes(file) + 1, 64)
                yield from file.iter_batches(rows, columns=_columns(file.schema_arrow), use_threads=False)


def _without_nulls(value: Any) -> Any:
    """A table has one schema, so each object in it has a null for every key that only others have."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def table_rows(path: Path) -> Iterator[tuple[str, object]]:
    """Each with its place."""
    rows = (row for batch in _batches(path) for row in batch.to_pylist())
    for number, row in enumerate(rows, 1):
        yield f"{path}, row {number}", {key: _without_nulls(value) for key, value in row.items()}


def table_footprint(path: Path) -> Footprint:
    """Arrow is read a batch at a time. Parquet is unpacked by pages, which its usual writer ends after so many rows."""
    with _reading(path) as pyarrow:
        if _is_arrow(path):
            with pyarrow.memory_map(str(path)) as file:
                largest = max((batch.get_total_buffer_size() for batch in pyarrow.ipc.open_stream(file)), default=0)
            return Footprint(3 * largest, f"reading a batch of {path}")
        with _open_parquet(pyarrow, path) as file:
            page = _row_bytes(file) * min(file.metadata.num_rows, _PAGE_ROWS)
        return Footprint(4 * page, f"reading a page of {path}")
