"""A matrix's leading singular vectors, by subspace iteration."""

from functools import lru_cache

import numpy as np

from ...runtime.sizes import rounded
from ...sources.scan import extent
from ..arrays import Floats
from ..codebook.scales import power_above
from ..dense import product
from .seeded import signs

_SPARE, _VECTOR = 8, 16


@lru_cache(maxsize=4)
def _start(columns: int, width: int) -> Floats:
    return signs(0, columns * width).reshape(columns, -1)


def factors(matrix: Floats, rank: int, rounds: int = 2, largest: float | None = None) -> tuple[Floats, Floats]:
    """[rank, rows] and [rank, columns], the strongest first. Each has the root of the singular value as its norm."""
    if matrix.shape[1] > matrix.shape[0]:
        return factors(matrix.T, rank, rounds, largest)[::-1]
    columns = matrix.shape[1]
    unit = np.float32(1 / power_above(largest or extent(matrix).largest))
    width = rounded(rank + _SPARE, _VECTOR)
    if columns <= 2 * width:
        basis = np.eye(columns, dtype=np.float32)
    else:
        basis = _start(columns, width)
        for _ in range(rounds):
            basis = np.linalg.qr(product(matrix.T, product(matrix, basis) * unit) * unit)[0]
    seen = product(matrix, basis).astype(np.float64)
    squares, turn = np.linalg.eigh(seen.T @ seen)
    roots = np.maximum(squares[::-1][:rank], 1e-60) ** 0.25
    turn = turn[:, ::-1][:, :rank]
    return (seen @ turn / roots).T.astype(np.float32, order="C"), (basis @ turn * roots).T.astype(np.float32, order="C")
