"""One pass over the weights: digests of their chunks, and what their values allow."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xxhash
from pydantic import PositiveInt

from .. import _native
from ..documents import Document
from ..errors import InputError
from ..parallel import run_jobs
from .safetensors_file import Tensor, Values, as_matrix, dtype_of

_CHUNK_WEIGHTS = 1 << 21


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


@dataclass(frozen=True)
class Extent:
    largest: float
    non_finite: int
    zeros: int


def window_rows(shape: tuple[int, ...]) -> int:
    """A power of two, so that windows hold whole attention heads and whole bands of lanes."""
    return 1 << max((_CHUNK_WEIGHTS // max(as_matrix(shape)[1], 1)).bit_length() - 1, 0)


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


def scan(tensors: Sequence[Tensor], threads: int | None) -> dict[str, Scan]:
    def scan_chunk(job: tuple[Tensor, range]) -> tuple[str, Extent]:
        values = job[0].read(job[1])
        return digest(values), extent(values) if job[0].numeric else Extent(0, 0, 0)

    def size(job: tuple[Tensor, range]) -> int:
        return job[0].bytes * len(job[1]) // math.prod(job[0].shape[:-1])

    tensors = [tensor if tensor.numeric else tensor.raw() for tensor in tensors]
    jobs = [(one, rows) for one in tensors for rows in windows(as_matrix(one.shape)[0], window_rows(one.shape))]
    found: dict[str, list[tuple[str, Extent]]] = {tensor.name: [] for tensor in tensors}
    for (tensor, _), result in zip(jobs, run_jobs("Scanning", scan_chunk, jobs, size, threads), strict=True):
        found[tensor.name].append(result)
    return {
        tensor.name: Scan(
            largest=max((part.largest for _, part in found[tensor.name]), default=0),
            non_finite=sum(part.non_finite for _, part in found[tensor.name]),
            zeros=sum(part.zeros for _, part in found[tensor.name]),
            chunks=Chunks(rows=window_rows(tensor.shape), digests=tuple(text for text, _ in found[tensor.name])),
        )
        for tensor in tensors
    }


def check_unchanged(tensor: Tensor, chunks: Chunks) -> None:
    tensor = tensor if tensor.numeric else tensor.raw()
    for rows in windows(as_matrix(tensor.shape)[0], chunks.rows):
        read_checked(tensor, rows, chunks)


def read_checked(tensor: Tensor, rows: range, chunks: Chunks) -> Values:
    """Reads the chunks that cover these rows, and fails unless they are the ones that were scanned."""
    total, each = as_matrix(tensor.shape)[0], chunks.rows
    first, last = rows.start // each, -(-rows.stop // each)
    values = tensor.read(range(first * each, min(last * each, total)))
    found = tuple(digest(values[at : at + each]) for at in range(0, len(values), each))
    if found != chunks.digests[first:last] or len(chunks.digests) != -(-total // each):
        raise InputError(f"{tensor.name} in {tensor.path} has changed since it was planned; run `plan` again")
    return values[rows.start - first * each : rows.stop - first * each]
