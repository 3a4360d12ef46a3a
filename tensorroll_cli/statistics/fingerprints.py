"""Digests of a matrix's rows and columns that survive what a converter does to it.

Values count as F16, which F32, F16 and BF16 copies of 16-bit weights all round to alike. A row's digest depends on the
order of its values. A column's does not, so it still holds when the rows have been reordered. The digest of a row's
signs holds when a factor has been folded into it, which its length then tells. Of a long row, only some blocks count.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..formats.arrays import Floats

Digests = NDArray[np.uint64]
ROUNDINGS = 3
"""As it is, through BF16, and through Q8_0: the types in which a converter may have written it."""
_BAND_WEIGHTS, _BLOCK, _BLOCKS = 1 << 18, 32, 8


class Fingerprints(NamedTuple):
    rows: Digests
    """[ROUNDINGS + 1, rows]; the last is of their signs."""
    columns: Digests
    """[ROUNDINGS - 1, columns]. The blocks of Q8_0 depend on the order of the columns, so it leaves no trace."""
    lengths: Floats


def _halves(values: Floats) -> NDArray[np.uint16]:
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(values, np.float16).view(np.uint16)


@cache
def _scrambled() -> Digests:
    return np.array([xxhash.xxh3_64_intdigest(bits.to_bytes(2, "little")) for bits in range(1 << 16)], np.uint64)


def _blocks(band: Floats) -> Floats:
    count = band.shape[1] // _BLOCK
    if count <= _BLOCKS:
        return band
    firsts = np.arange(_BLOCKS) * (count - 1) // (_BLOCKS - 1) * _BLOCK
    return np.asarray(band.take((firsts[:, None] + np.arange(_BLOCK)).reshape(-1), 1))


def row_digests(bands: Iterable[Floats]) -> Digests:
    rows = (row for band in bands for row in _halves(_blocks(band)))
    return np.array([xxhash.xxh3_64_intdigest(row.data) for row in rows], np.uint64)


def sign_digests(bands: Iterable[Floats]) -> Digests:
    rows = (row for band in bands for row in np.packbits(np.ascontiguousarray(np.signbit(_blocks(band))), axis=1))
    return np.array([xxhash.xxh3_64_intdigest(row.data) for row in rows], np.uint64)


def row_lengths(bands: Iterable[Floats]) -> Floats:
    squares = [np.square(_blocks(band), dtype=np.float64).sum(1) for band in bands]
    return np.asarray(np.sqrt(np.concatenate(squares)), np.float32)


def column_digests(bands: Iterable[Floats]) -> Digests:
    return np.add.reduce([_scrambled().take(_halves(band)).sum(0) for band in bands])  # type: ignore[no-any-return]


def in_bands(matrix: Floats) -> Iterator[Floats]:
    each = max(_BAND_WEIGHTS // matrix.shape[1], 1)
    return (np.ascontiguousarray(matrix[first : first + each]) for first in range(0, len(matrix), each))


def fingerprints(bands: Iterable[Floats]) -> Fingerprints:
    rows, columns, lengths = [], np.zeros((), np.uint64), []
    for part in (_of_band(band) for wide_band in bands for band in in_bands(wide_band)):
        rows.append(part.rows)
        lengths.append(part.lengths)
        columns = columns + part.columns
    return Fingerprints(np.hstack(rows), columns, np.concatenate(lengths))


def _of_band(band: Floats) -> Fingerprints:
    import gguf

    def through(kind: gguf.GGMLQuantizationType, values: Floats) -> list[Floats]:
        with np.errstate(all="ignore"):
            return [gguf.dequantize(gguf.quantize(values, kind), kind)]

    types, some = gguf.GGMLQuantizationType, _blocks(band)
    rows, columns = [row_digests([some])] * ROUNDINGS, [column_digests([band])] * (ROUNDINGS - 1)
    if np.bitwise_or.reduce(band.view(np.uint32), None) & 0xFFFF:
        rounded = through(types.BF16, band)
        rows[1], columns[1] = row_digests(rounded), column_digests(rounded)
    if band.shape[1] % _BLOCK == 0:
        rows[2] = row_digests(through(types.Q8_0, some))
    return Fingerprints(np.stack([*rows, sign_digests([some])]), np.stack(columns), row_lengths([some]))
