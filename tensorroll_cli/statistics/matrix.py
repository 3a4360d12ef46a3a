"""What every source of statistics gives for one matrix, and the two forms in which encoders take that."""

from dataclasses import dataclass

import numpy as np

from ..formats.arrays import Floats
from ..formats.hessian import Hessian, Importance, added_damping, factorize
from ..formats.low_rank import AnyHessian, whole
from ..formats.metric import ErrorMetric

_LEAST_SHARE = 0.1
"""Of the mean. A row that the calibration text hardly used must not be starved of bits."""
_FEEDBACK_COLUMNS = 32


@dataclass(frozen=True)
class MatrixImportance:
    """For a format that rounds rows: a factor for error feedback, a weight for each column, or nothing."""

    importance: Importance
    shares: Floats | None = None
    note: str | None = None


@dataclass(frozen=True)
class MatrixStatistics:
    """A row's error e costs its share of e H e'."""

    hessian: AnyHessian | None = None
    """H. A vector is its diagonal alone. With None, all errors count alike."""
    shares: Floats | None = None
    """With these, the cost is an estimate of KL divergence. Without, all rows count alike."""
    damping: float = 0
    """The share of H's diagonal that is added to it, as its correlations are not fully trusted."""
    note: str | None = None
    """What was thin about the calibration."""

    @property
    def _column_weights(self) -> Floats | None:
        return self.hessian if isinstance(self.hessian, np.ndarray) and self.hessian.ndim == 1 else None

    def importance(self, group: int | None) -> MatrixImportance:
        """`group` is the `ordered_in` of the formats that it will serve."""
        if self.hessian is None or self._column_weights is not None:
            return MatrixImportance(self._column_weights, self.shares, self.note)
        diagonal = self.hessian.diagonal()
        if len(diagonal) % _FEEDBACK_COLUMNS:
            return MatrixImportance(diagonal.copy(), self.shares)
        factor = factorize(self.hessian, self.damping, group=group)
        if factor is None:
            return MatrixImportance(
                np.abs(diagonal), self.shares, "its Hessian is singular, so it gets no error feedback"
            )
        note = None
        if factor.extra_damping > 1:
            note = f"its Hessian is singular, so it gets {factor.extra_damping:g} times the damping"
        elif dead := np.count_nonzero(diagonal == 0):
            note = f"{dead} of its columns saw no input, so they rest on damping"
        return MatrixImportance(factor, self.shares, note)

    def metric(self, rows: int, transposed: bool) -> ErrorMetric | None:
        """For the roll container, which rotates H and so needs it whole and unfactored."""
        if self.hessian is None:
            return None
        weights = self._column_weights
        hessian = whole(self.hessian) if weights is None else np.diag(weights)
        diagonal = np.abs(hessian.diagonal().astype(np.float64))
        np.fill_diagonal(hessian, diagonal + added_damping(diagonal, self.damping))
        shares = np.ones(rows) if self.shares is None else self.shares + np.float64(_LEAST_SHARE / rows)
        level = hessian.diagonal().mean()
        return ErrorMetric(shares * level, Hessian(hessian / level), transposed)
