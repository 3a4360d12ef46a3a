"""A matrix's leading singular vectors, by subspace iteration."""

import numpy as np

from ..codebook.scales import power_above
from ..hessian import Floats
from .seeded import signs

_SPARE = 8


def factors(matrix: Floats, rank: int, rounds: int = 3) -> tuple[Floats, Floats]:
    """[rank, rows] and [rank, columns], the strongest first. Each has the root of the singular value as its norm."""
    if matrix.shape[1] > matrix.shape[0]:
        return factors(matrix.T, rank, rounds)[::-1]
    columns, unit = matrix.shape[1], np.float32(1 / power_above(max(float(matrix.max()), -float(matrix.min()))))
    if columns <= 2 * (rank + _SPARE):
        basis = np.eye(columns, dtype=np.float32)
    else:
        basis = signs(0, columns * (rank + _SPARE)).reshape(columns, -1)
        for _ in range(rounds):
            basis = np.linalg.qr(matrix.T @ (matrix @ basis * unit) * unit)[0]
    seen = (matrix @ basis).astype(np.float64)
    squares, turn = np.linalg.eigh(seen.T @ seen)
    roots, turn = np.maximum(squares[::-1][:rank], 1e-60) ** 0.25, turn[:, ::-1][:, :rank]
    return (seen @ turn / roots).T.astype(np.float32, order="C"), (basis @ turn * roots).T.astype(np.float32, order="C")
