"""How a tensor's layout changes between a checkpoint and a runtime. A family lists these steps for each tensor.

Each step names the IR op that makes it, has an inverse that `restore` runs, and says what it does to a Hessian.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ..formats.low_rank import AnyHessian, reordered
from ..sources.tensor import Values
from ..sources.windows import in_runs

Shape = tuple[int, ...]


class Step(ABC):
    op: ClassVar[str]
    label: ClassVar[str]
    """Ends the name of the op's result."""
    changes_values: ClassVar[bool] = False
    """Otherwise it only moves them. One that does is computed in F32."""

    @property
    def params(self) -> dict[str, object]:
        """Those of its op."""
        return {}

    @property
    @abstractmethod
    def inverse(self) -> "Step": ...

    def shape_after(self, shape: Shape) -> Shape:
        return shape

    def on_hessian(self, hessian: AnyHessian) -> AnyHessian:
        """Of a matrix's inputs, which are its columns once it is [outputs, inputs]."""
        return hessian

    def on_sample(self, rows: Values) -> Values:
        """What it does to some rows of such a matrix, as far as that matters to their rounding."""
        return rows


Steps = tuple[Step, ...]


@dataclass(frozen=True)
class Transposed(Step):
    """The checkpoint has [inputs, outputs]. It is always the first step, and every runtime takes it."""

    op, label = "TRANSPOSE", "transposed"

    @property
    def inverse(self) -> Step:
        return self

    def shape_after(self, shape: Shape) -> Shape:
        return shape[::-1]


@dataclass(frozen=True)
class Reshaped(Step):
    op, label = "RESHAPE", "reshaped"

    before: Shape
    after: Shape

    @property
    def params(self) -> dict[str, object]:
        return {"shape": self.after}

    @property
    def inverse(self) -> Step:
        return Reshaped(self.after, self.before)

    def shape_after(self, shape: Shape) -> Shape:
        return self.after


def _undoing(order: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(np.argsort(order).tolist())


@dataclass(frozen=True)
class RowsReordered(Step):
    op, label = "GATHER", "reordered"

    order: tuple[int, ...]
    """A permutation of each run of that many rows; of values, in a vector."""

    @property
    def params(self) -> dict[str, object]:
        return {"order": self.order}

    @property
    def inverse(self) -> Step:
        return RowsReordered(_undoing(self.order))


@dataclass(frozen=True)
class ColumnsReordered(Step):
    op, label = "GATHER", "columns"

    order: tuple[int, ...]
    """A permutation of each run of that many columns."""

    @property
    def params(self) -> dict[str, object]:
        return {"order": self.order, "columns": True}

    @property
    def inverse(self) -> Step:
        return ColumnsReordered(_undoing(self.order))

    def on_hessian(self, hessian: AnyHessian) -> AnyHessian:
        return reordered(hessian, np.array(in_runs(self.order, len(hessian))))

    def on_sample(self, rows: Values) -> Values:
        return rows[:, in_runs(self.order, rows.shape[1])]


@dataclass(frozen=True)
class Raised(Step):
    op, label, changes_values = "ADD", "raised", True

    by: float

    @property
    def params(self) -> dict[str, object]:
        return {"value": self.by}

    @property
    def inverse(self) -> Step:
        return Raised(-self.by)


@dataclass(frozen=True)
class NegativeExponential(Step):
    """From x to -exp(x) or, `undone`, back."""

    op, label, changes_values = "NEG_EXP", "exponential", True

    undone: bool = False

    @property
    def params(self) -> dict[str, object]:
        return {"inverse": True} if self.undone else {}

    @property
    def inverse(self) -> Step:
        return NegativeExponential(not self.undone)


def reordering_rows(order: tuple[int, ...]) -> Steps:
    """No step, for an empty order."""
    return (RowsReordered(order),) if order else ()


def reordering_columns(order: tuple[int, ...]) -> Steps:
    return (ColumnsReordered(order),) if order else ()


def undoing(steps: Steps) -> Steps:
    return tuple(step.inverse for step in reversed(steps))


def shape_before(steps: Steps, shape: Shape) -> Shape:
    for step in undoing(steps):
        shape = step.shape_after(shape)
    return shape


def amount_raised(steps: Steps) -> float:
    return sum(step.by for step in steps if isinstance(step, Raised))


def column_order(steps: Steps) -> tuple[int, ...] | None:
    return next((step.order for step in steps if isinstance(step, ColumnsReordered)), None)
