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
    np.fill_diagonal(matrix := hessian.vectors @ hessian.vectors.T, hessian.entries)
    return matrix


def reordered(hessian: AnyHessian, order: NDArray[np.intp]) -> AnyHessian:
    if isinstance(hessian, LowRank):
        return LowRank(hessian.entries[order], hessian.vectors[order])
    return hessian[np.ix_(order, order)]


def weighted_sum(terms: Sequence[tuple[float, AnyHessian]]) -> AnyHessian:
    """Its rank is the highest of theirs. Matrices that are joined have one input, and so much the same vectors."""
    low = [(np.float32(weight), one) for weight, one in terms if isinstance(one, LowRank)]
    if len(low) < len(terms):
        total = np.float32(terms[0][0]) * whole(terms[0][1])
        for weight, one in terms[1:]:
            total += np.float32(weight) * whole(one)
        return total
    entries = np.sum([weight * one.entries for weight, one in low], 0)
    vectors, rank = np.hstack([np.sqrt(w) * one.vectors for w, one in low]), max(one.rank for _, one in low)
    if vectors.shape[1] > rank and is_finite(LowRank(entries, vectors)):
        unit = vectors / np.sqrt(np.where(entries > 0, entries, 1))[:, None]
        vectors = vectors @ np.linalg.eigh(unit.T @ unit)[1][:, -rank:]
    return LowRank(entries, vectors)


def is_finite(hessian: AnyHessian) -> bool:
    arrays = (hessian.entries, hessian.vectors) if isinstance(hessian, LowRank) else (hessian,)
    return all(np.isfinite(one).all() for one in arrays)
