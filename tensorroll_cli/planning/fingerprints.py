"""Digests of a matrix's rows and columns that survive what a converter does to it.

Values count as F16, which F32, F16 and BF16 copies of 16-bit weights all round to alike. A row's digest depends on the
order of its values. A column's does not, so it still holds when the rows have been reordered. The digest of a row's
signs holds when a factor has been folded into it, which its length then tells.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..formats.hessian import Floats

Digests = NDArray[np.uint64]
ROUNDINGS = 3
"""As it is, through BF16, and through Q8_0: the types in which a converter may have written it."""
_BAND_WEIGHTS = 1 << 18


class Fingerprints(NamedTuple):
    rows: Digests
    """[ROUNDINGS + 1, rows]; the last is of their signs."""
    columns: Digests
    """[ROUNDINGS, columns]."""
    lengths: Floats


def _halves(values: Floats) -> NDArray[np.uint16]:
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(values, np.float16).view(np.uint16)


@cache
def _scrambled() -> Digests:
    return np.array([xxhash.xxh3_64_intdigest(bits.to_bytes(2, "little")) for bits in range(1 << 16)], np.uint64)


def row_digests(bands: Iterable[Floats]) -> Digests:
    return np.array([xxhash.xxh3_64_intdigest(row.data) for band in bands for row in _halves(band)], np.uint64)


def sign_digests(bands: Iterable[Floats]) -> Digests:
    rows = (row for band in bands for row in np.packbits(np.ascontiguousarray(np.signbit(band)), axis=1))
    return np.array([xxhash.xxh3_64_intdigest(row.data) for row in rows], np.uint64)


def row_lengths(bands: Iterable[Floats]) -> Floats:
    return np.concatenate([np.sqrt(np.square(band, dtype=np.float64).sum(1)) for band in bands]).astype(np.float32)


def column_digests(bands: Iterable[Floats]) -> Digests:
    return np.add.reduce([_scrambled().take(_halves(band)).sum(0) for band in bands])  # type: ignore[no-any-return]


def in_bands(matrix: Floats) -> Iterator[Floats]:
    each = max(_BAND_WEIGHTS // matrix.shape[1], 1)
    return (np.ascontiguousarray(matrix[first : first + each]) for first in range(0, len(matrix), each))


def fingerprints(matrix: Floats) -> Fingerprints:
    import gguf

    def through(kind: gguf.GGMLQuantizationType) -> Iterator[Floats]:
        with np.errstate(all="ignore"):
            yield from (gguf.dequantize(gguf.quantize(band, kind), kind) for band in in_bands(matrix))

    types = gguf.GGMLQuantizationType
    rows, columns = [row_digests(in_bands(matrix))] * ROUNDINGS, [column_digests(in_bands(matrix))] * ROUNDINGS
    if any((band.view(np.uint32) & 0xFFFF).any() for band in in_bands(matrix)):
        rows[1], columns[1] = row_digests(through(types.BF16)), column_digests(through(types.BF16))
    if matrix.shape[1] % 32 == 0:  # Its blocks depend on the order of the columns, so those cannot be traced.
        rows[2] = row_digests(through(types.Q8_0))
    return Fingerprints(
        np.stack([*rows, sign_digests(in_bands(matrix))]), np.stack(columns), row_lengths(in_bands(matrix))
    )
