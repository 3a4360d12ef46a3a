"""A Hessian that keeps only its diagonal and its strongest directions. Most of error feedback's gain lies in those."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class LowRank:
    """Off its diagonal, H is V V'."""

    entries: Floats
    """On its diagonal; no less than those of V V'."""
    vectors: Floats
    """V, as [columns, rank]."""

    def __len__(self) -> int:
        return len(self.entries)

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
    low = [(np.float32(weight), one) for weight, one in terms if isinstance(one, LowRank)]
    if len(low) < len(terms):
        return np.asarray(sum(np.float32(weight) * whole(one) for weight, one in terms))
    entries = np.sum([weight * one.entries for weight, one in low], 0)
    return LowRank(entries, np.hstack([np.sqrt(weight) * one.vectors for weight, one in low]))


def is_finite(hessian: AnyHessian) -> bool:
    arrays = (hessian.entries, hessian.vectors) if isinstance(hessian, LowRank) else (hessian,)
    return all(np.isfinite(one).all() for one in arrays)
