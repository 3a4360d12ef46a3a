"""What errors cost inside a form: a row's error e costs its share times e H e'."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from .arrays import Doubles, Floats
from .dense import row_squares
from .hessian import Hessian


@dataclass(frozen=True)
class ErrorMetric:
    shares: Doubles | float = 1.0
    hessian: Hessian | None = None
    transposed: bool = False
    """Whether its rows and columns are those of the matrix's transpose."""

    def blurred(self) -> Self:
        """For values whose rows and columns it no longer knows: every error costs the average."""
        return type(self)(float(np.mean(self.shares)) * (self.hessian.level if self.hessian else 1))

    def facing(self, transposed: bool) -> Self:
        """For the matrix or for its transpose. Turned the other way than it was measured, it knows only averages."""
        return type(self)(self.shares, self.hessian) if transposed == self.transposed else self.blurred()

    def of_rows(self, rows: NDArray[np.intp] | slice) -> Self:
        shares = self.shares[rows] if isinstance(self.shares, np.ndarray) else self.shares
        return type(self)(shares, self.hessian, self.transposed)

    def sliced(self, axis: int, span: slice) -> Self:
        """For part of a matrix, as it is stored."""
        if axis == int(self.transposed) or not self.hessian:
            return self.of_rows(span if axis == int(self.transposed) else slice(None))
        return type(self)(self.shares, Hessian(self.hessian.matrix[span, span]), self.transposed)

    def row_losses(self, errors: Floats) -> Doubles:
        if not self.hessian:
            return self.row_weights(errors)
        return np.asarray((errors * (errors @ self.hessian.matrix)).sum(1), np.float64) * self.shares

    def row_weights(self, matrix: Floats) -> Doubles:
        """In proportion to what each row will lose, once scaled and rounded like the others."""
        return row_squares(matrix) * self.shares
