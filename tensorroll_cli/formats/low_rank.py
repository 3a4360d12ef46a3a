"""A Hessian that keeps only its diagonal and its strongest directions. Most of error feedback's gain lies in those."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .arrays import Floats


@dataclass(frozen=True)
class LowRank:
    """Off its diagonal, H is V V'."""

    entries: Floats
    """On its diagonal; no less than those of V V'."""
    vectors: Floats
    """V, as [columns, rank]."""

    def __len__(self) -> int:
        return len(self.entries)

    @property
    def rank(self) -> int:
        return int(self.vectors.shape[1])

    def diagonal(self) -> Floats:
        return self.entries


AnyHessian = Floats | LowRank


def whole(hessian: AnyHessian) -> Floats:
    if not isinstance(hessian, LowRank):
        return hessian
    matrix = hessian.vectors @ hessian.vectors.T
    np.fill_diagonal(matrix, hessian.entries)
    return matrix


def reordered(hessian: AnyHessian, order: NDArray[np.intp]) -> AnyHessian:
    if isinstance(hessian, LowRank):
        return LowRank(hessian.entries[order], hessian.vectors[order])
    return hessian[np.ix_(order, order)]


def weighted_sum(terms: Sequence[tuple[float, AnyHessian]]) -> AnyHessian:
    """Its rank is the highest of theirs. Matrices that are joined have one input, and so much the same vectors."""
    low = [(np.float32(weight), hessian) for weight, hessian in terms if isinstance(hessian, LowRank)]
    if len(low) < len(terms):
        total = np.float32(terms[0][0]) * whole(terms[0][1])
        for weight, hessian in terms[1:]:
            total += np.float32(weight) * whole(hessian)
        return total
    entries = np.sum([weight * hessian.entries for weight, hessian in low], 0)
    vectors = np.hstack([np.sqrt(weight) * hessian.vectors for weight, hessian in low])
    rank = max(hessian.rank for _, hessian in low)
    if vectors.shape[1] > rank and is_finite(LowRank(entries, vectors)):
        unit = vectors / np.sqrt(np.where(entries > 0, entries, 1))[:, None]
        vectors = vectors @ np.linalg.eigh(unit.T @ unit)[1][:, -rank:]
    return LowRank(entries, vectors)


def is_finite(hessian: AnyHessian) -> bool:
    arrays = (hessian.entries, hessian.vectors) if isinstance(hessian, LowRank) else (hessian,)
    return all(np.isfinite(array).all() for array in arrays)
