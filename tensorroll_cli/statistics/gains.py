"""Statistics for free: a column that a norm scales up has larger inputs."""

import numpy as np

from ..models import Model
from ..models.parameters import Parameter
from ..models.steps import amount_raised
from ..runtime.errors import InputError
from ..sources.tensor import widened
from .matrix import MatrixStatistics
from .references import GainRef


class NormGains:
    def __init__(self, model: Model) -> None:
        self._model = model

    def reference_for(self, parameter: Parameter) -> GainRef | None:
        norm = parameter.gain
        return GainRef(gain=norm.source.name, added=amount_raised(norm.steps) or None) if norm else None

    def read(self, reference: GainRef, shape: tuple[int, int]) -> MatrixStatistics:
        norm, columns = self._model.tensor(reference.gain), shape[1]
        if norm.shape != (columns,):
            raise InputError(f"{norm.name}: as a `gain` it must have the shape [{columns}], not {list(norm.shape)}")
        gains = widened(norm.read(range(1)))[0] + np.float32(reference.added or 0)
        squares = np.square(gains, dtype=np.float64)
        if not 0 < squares.max() < np.inf:
            return MatrixStatistics()
        return MatrixStatistics(np.asarray((squares + np.median(squares)) / squares.max(), np.float32))
