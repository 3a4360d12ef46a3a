"""One pass over the weights: digests of their chunks, and what their values allow."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import xxhash
from pydantic import PositiveInt

from .. import _native
from ..runtime.documents import Document
from ..runtime.errors import InputError
from ..runtime.jobs import Jobs, Resources
from ..runtime.journal import SCANNING
from ..runtime.memory import Footprint
from ..runtime.parallel import check_wanted
from .tensor import Tensor, Values, as_matrix, dtype_of

CHUNK_WEIGHTS = 1 << 21


class Chunks(Document):
    """A tensor's bytes, as XXH3-128 digests of successive windows of rows."""

    rows: PositiveInt
    digests: tuple[str, ...]


class Scan(Document):
    largest: float
    """In magnitude, among the finite values."""
    non_finite: int
    zeros: int
    chunks: Chunks


class Extent(NamedTuple):
    largest: float
    non_finite: int
    zeros: int


def window_rows(shape: tuple[int, ...]) -> int:
    """A power of two, so that windows hold whole attention heads and whole bands of lanes."""
    return 1 << max((CHUNK_WEIGHTS // max(as_matrix(shape)[1], 1)).bit_length() - 1, 0)


def windows(rows: int, each: int) -> list[range]:
    return [range(first, min(first + each, rows)) for first in range(0, rows, each)]


def in_memory_order(values: Values) -> Values:
    return np.ascontiguousarray(values.T if values.flags.f_contiguous else values)


def digest(values: Values) -> str:
    return xxhash.xxh3_128_hexdigest(in_memory_order(values).reshape(-1).view(np.uint8).data)


def extent(values: Values) -> Extent:
    return Extent(*_native.scan(in_memory_order(values), dtype_of(values)))


def refuse_non_finite(name: str, count: int) -> None:
    if count:
        raise InputError(f"{name}: {count:,} of its values are NaN or infinite; repair or replace the checkpoint")


def _items(tensor: Tensor, run: range) -> Values:
    """A run of values, counted through the whole tensor, as a column."""
    return replace(tensor, shape=(math.prod(tensor.shape), 1)).read(run)


def _scan_chunk(job: tuple[Tensor, range]) -> tuple[str, float, int, int]:
    """A chunk is at least a row, which may be larger than memory."""
    tensor, rows = job
    hasher = xxhash.xxh3_128()
    extents = [Extent(0, 0, 0)]
    columns = as_matrix(tensor.shape)[1]
    end = rows.stop * columns
    for first in range(rows.start * columns, end, CHUNK_WEIGHTS):
        check_wanted()
        values = _items(tensor, range(first, min(first + CHUNK_WEIGHTS, end))).reshape(1, -1)
        hasher.update(values[0].view(np.uint8).data)
        if tensor.numeric:
            extents.append(extent(values))
    largest, non_finite, zeros = zip(*extents, strict=True)
    return hasher.hexdigest(), max(largest), sum(non_finite), sum(zeros)


_SCANNING = Jobs[tuple[Tensor, range]](
    "Scanning",
    _scan_chunk,
    key=lambda job: f"{job[1].start} {job[0].name}",
    size=lambda job: job[0].bytes * len(job[1]) // math.prod(job[0].shape[:-1]),
    footprint=lambda job: Footprint(min(job[0].bytes, 8 * CHUNK_WEIGHTS), f"reading {job[0].name}"),
)


def scan(tensors: Sequence[Tensor], resources: Resources) -> dict[str, Scan]:
    tensors = [tensor if tensor.numeric else tensor.raw() for tensor in tensors]
    jobs = [
        (tensor, rows) for tensor in tensors for rows in windows(as_matrix(tensor.shape)[0], window_rows(tensor.shape))
    ]
    results = _SCANNING.run(jobs, resources.section(SCANNING, as_asked=False), resources) if jobs else []
    digests: dict[str, list[str]] = defaultdict(list)
    extents: dict[str, list[Extent]] = defaultdict(list)
    for (tensor, _), (chunk_digest, *numbers) in zip(jobs, results, strict=True):
        digests[tensor.name].append(chunk_digest)
        extents[tensor.name].append(Extent(*numbers))
    if journal := resources.journal:
        by_file = defaultdict(list)
        for tensor in tensors:
            by_file[str(tensor.path)].append((tensor.name, tensor.dtype, tensor.shape, digests[tensor.name]))
        for path, contents in by_file.items():
            journal.contents.setdefault(path, xxhash.xxh3_128_hexdigest(repr(contents).encode()))
    return {
        tensor.name: Scan(
            largest=max((part.largest for part in extents[tensor.name]), default=0),
            non_finite=sum(part.non_finite for part in extents[tensor.name]),
            zeros=sum(part.zeros for part in extents[tensor.name]),
            chunks=Chunks(rows=window_rows(tensor.shape), digests=tuple(digests[tensor.name])),
        )
        for tensor in tensors
    }


def check_unchanged(tensor: Tensor, chunks: Chunks) -> None:
    tensor = tensor if tensor.numeric else tensor.raw()
    digests = (_scan_chunk((tensor, rows))[0] for rows in windows(as_matrix(tensor.shape)[0], chunks.rows))
    _compare(tensor, chunks, 0, list(digests))


def _compare(tensor: Tensor, chunks: Chunks, first: int, digests: list[str]) -> None:
    count = -(-as_matrix(tensor.shape)[0] // chunks.rows)
    if tuple(digests) != chunks.digests[first : first + len(digests)] or len(chunks.digests) != count:
        raise InputError(f"{tensor.name} in {tensor.path} has changed since it was planned; run `plan` again")


def read_run(tensor: Tensor, run: range, chunks: Chunks | None) -> Values:
    """Neighbouring values, as a column. Fails unless the chunks that cover them are the ones that were scanned.

    A chunk too large to hold is checked along with the run in which it starts.
    """
    if chunks is None or not run:
        return _items(tensor, run)
    rows, columns = as_matrix(tensor.shape)
    each = min(chunks.rows, rows) * columns
    first, last = run.start // each, -(-run.stop // each)
    if each > CHUNK_WEIGHTS:
        first = -(-run.start // each)
        started = windows(rows, chunks.rows)[first:last]
        _compare(tensor, chunks, first, [_scan_chunk((tensor, chunk))[0] for chunk in started])
        return _items(tensor, run)
    values = _items(tensor, range(first * each, min(last * each, rows * columns)))
    _compare(tensor, chunks, first, [digest(values[at : at + each]) for at in range(0, len(values), each)])
    return values[run.start - first * each : run.stop - first * each]


def read_columns(tensor: Tensor, columns: range, chunks: Chunks | None) -> Values:
    """These columns of a matrix. All its chunks are checked when the first columns are read."""
    if chunks and not columns.start:
        check_unchanged(tensor, chunks)
    starts = range(0, math.prod(tensor.shape), tensor.shape[1])
    runs = [range(start + columns.start, start + columns.stop) for start in starts]
    return replace(tensor, shape=(math.prod(tensor.shape), 1)).read(*runs).reshape(len(starts), -1)
