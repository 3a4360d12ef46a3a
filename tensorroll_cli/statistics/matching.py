"""Statistics find their tensors by content, so that those of a checkpoint serve its GGUF under any names.

A matrix may be part of a measured one, or several of them end to end, with its rows in any order and times any
factor. Its columns may be in another order too, if it is exactly one measured matrix. Last, it may be a part that is
used from the other side.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from ..formats.arrays import Floats
from ..formats.low_rank import AnyHessian, reordered, weighted_sum
from ..models.parameters import Parameter
from ..runtime.jobs import Resources
from ..runtime.memory import Footprint
from ..sources.scan import CHUNK_WEIGHTS, window_rows, windows
from ..sources.tensor import Tensor, as_matrix, widened
from .file import MeasuredMatrix, StatisticsFile
from .fingerprints import Digests, column_digests, in_bands, row_digests, row_lengths, sign_digests

_PROBES = 32
"""Rows or columns of each matrix that are looked for at first."""


def _bands(tensor: Tensor, transposed: bool) -> Iterator[Floats]:
    rows = as_matrix(tensor.shape)[0]
    if transposed:
        return in_bands(widened(tensor.read(range(rows))).T)
    return (
        band for window in windows(rows, window_rows(tensor.shape)) for band in in_bands(widened(tensor.read(window)))
    )


def _spread(count: int) -> list[int]:
    return sorted(set(np.linspace(0, count - 1, _PROBES).astype(int).tolist()))


def _probed_rows(matrix: Parameter, digests: Callable[[list[Floats]], Digests] = row_digests) -> Digests:
    """Rows of one sign, such as padding, are found in any model."""
    picked = _spread(matrix.shape[0])
    if matrix.transposed:
        rows = widened(matrix.source.read(range(as_matrix(matrix.source.shape)[0]))).T[picked]
    else:
        rows = widened(matrix.source.read(*(range(row, row + 1) for row in picked)))
    return digests([rows[(rows.min(1) < 0) & (rows.max(1) > 0)]])


def _probed_signs(matrix: Parameter) -> Digests:
    return _probed_rows(matrix, sign_digests)


def _probed_columns(matrix: Parameter) -> Digests:
    picked = _spread(matrix.shape[1])
    return column_digests(band[:, picked] for band in _bands(matrix.source, matrix.transposed))


def _probed_as_turned(matrix: Parameter) -> Digests:
    picked = _spread(matrix.shape[1])
    rows = np.concatenate([band[:, picked] for band in _bands(matrix.source, matrix.transposed)]).T
    return row_digests([rows[rows.min(1) < rows.max(1)]])


def _places(wanted: Digests, among: Digests) -> NDArray[np.intp]:
    """Of each wanted digest along the last axis of `among`; -1 where it is not there."""
    flat = among.reshape(-1)
    order = np.argsort(flat, kind="stable")
    places = order[np.searchsorted(flat, wanted, sorter=order).clip(max=len(flat) - 1)]
    return np.where(flat[places] == wanted, places % among.shape[-1], -1)


def _search(statistics: StatisticsFile, probes: Mapping[str, Digests], axis: int) -> dict[str, tuple[str, ...]]:
    """One pass over the file's digests. Of the matrices that hold a probe, the one that holds most is credited."""
    sought, holders = np.unique(np.concatenate([np.empty(0, np.uint64), *probes.values()])), defaultdict(list)
    for name in statistics.manifest.matrices if len(sought) else ():
        digests = np.unique(statistics.fingerprints(name)[axis])
        for digest in digests[sought[np.searchsorted(sought, digests).clip(max=len(sought) - 1)] == digests].tolist():
            holders[digest].append(name)
    matches = {}
    for tensor, digests in probes.items():
        hits = [holders[digest] for digest in digests.tolist() if digest in holders]
        if 2 * len(hits) > len(digests):
            counts = Counter(name for names in hits for name in names)
            matches[tensor] = tuple(dict.fromkeys(max(names, key=counts.__getitem__) for names in hits))
    return matches


def find(statistics: StatisticsFile, matrices: Sequence[Parameter], resources: Resources) -> dict[str, tuple[str, ...]]:
    """For each tensor that can be traced, the measured matrices that it is made of."""

    def footprint(matrix: Parameter) -> Footprint:
        return Footprint(
            3 * matrix.source.bytes if matrix.transposed else 12 * CHUNK_WEIGHTS, f"reading {matrix.source.name}"
        )

    matches: dict[str, tuple[str, ...]] = {}
    for axis, probe in ((0, _probed_rows), (1, _probed_columns), (0, _probed_as_turned), (0, _probed_signs)):
        if left := [matrix for matrix in matrices if matrix.source.name not in matches]:
            probes = resources.run_here("Matching", probe, left, lambda matrix: matrix.source.bytes, footprint)
            matches |= _search(
                statistics, dict(zip((matrix.source.name for matrix in left), probes, strict=True)), axis
            )
    return matches


def matched(
    statistics: StatisticsFile, names: Sequence[str], tensor: Tensor, transposed: bool
) -> MeasuredMatrix | None:
    """The statistics of a tensor that `find` traced to these matrices; None if most of its rows are not theirs."""
    if measured := _from_rows(statistics, names, tensor, transposed):
        return measured
    measured = _from_rows(statistics, names, tensor, not transposed)
    if not measured:
        return None
    # Its rows were the measured columns. Each value costs what it did, but how its columns go together is unknown.
    diagonal = measured.hessian.diagonal()
    return MeasuredMatrix(np.diag(measured.shares * diagonal.sum()), diagonal / (diagonal.sum() or 1), measured.samples)


def _from_rows(
    statistics: StatisticsFile, names: Sequence[str], tensor: Tensor, transposed: bool
) -> MeasuredMatrix | None:
    rows, columns = as_matrix(tensor.shape)[:: -1 if transposed else 1]
    names = [name for name in names if statistics.shape(name)[1] == columns]
    if not names:
        return None
    prints, order = [statistics.fingerprints(name) for name in names], None
    digests, lengths = row_digests(_bands(tensor, transposed)), row_lengths(_bands(tensor, transposed))
    places = [_places(digests, fingerprints.rows) for fingerprints in prints]
    unplaced = np.max(places, 0) < 0
    if unplaced.any():
        signs = sign_digests(_bands(tensor, transposed))
        places = [
            np.where(unplaced, _places(signs, fingerprints.rows), place)
            for fingerprints, place in zip(prints, places, strict=True)
        ]
    if len(names) == 1 and 2 * np.count_nonzero(places[0] >= 0) <= rows:
        order = _places(column_digests(_bands(tensor, transposed)), prints[0].columns)
        back = np.argsort(order)
        places = [_places(row_digests(band[:, back] for band in _bands(tensor, transposed)), prints[0].rows)]

    # A row costs its share of its matrix's Hessian. So the rows from each matrix bring their part of that along.
    terms, masses, samples = list[tuple[float, AnyHessian]](), np.full(rows, np.nan), 0.0
    for name, place, fingerprints in zip(names, places, prints, strict=True):
        measured, is_placed = statistics.read(name, statistics.shape(name)), (place >= 0) & np.isnan(masses)
        # An error counts for less in a row that has been scaled up.
        before, now = fingerprints.lengths[place[is_placed]].astype(np.float64), lengths[is_placed]
        shares = (
            measured.shares[place[is_placed]] * np.divide(before, now, out=np.ones_like(before), where=now > 0) ** 2
        )
        masses[is_placed], samples = (
            shares * measured.hessian.diagonal().sum(dtype=np.float64),
            max(samples, measured.samples),
        )
        terms = [(1, weighted_sum([*terms, (shares.sum(), measured.hessian)]))]
        del measured
    missed = np.isnan(masses)
    if 2 * np.count_nonzero(missed) >= rows:
        return None
    masses[missed] = np.median(masses[~missed])
    shares = (masses / (masses.sum() or 1)).astype(np.float32)
    return MeasuredMatrix(terms[0][1] if order is None else reordered(terms[0][1], order), shares, samples)
