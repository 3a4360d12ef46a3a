"""Statistics that `calibrate` measured: a Hessian for each matrix, found by its name or by its content."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from ..formats.low_rank import is_finite
from ..models import Model
from ..models.parameters import Parameter
from ..models.steps import column_order
from ..runtime.errors import InputError, some
from ..runtime.jobs import Resources
from ..runtime.observer import warn
from ..sources.scan import Scan
from ..sources.tensor import as_matrix
from .file import MeasuredMatrix, StatisticsFile
from .footprints import factor_bytes
from .matching import find, matched
from .matrix import MatrixStatistics
from .references import MeasuredRef


def _damping(measured: MeasuredMatrix) -> float:
    """Correlations from one text carry over to another only in part, and less when few tokens back them."""
    return min(0.12 + 0.1 * len(measured.hessian) / max(measured.samples, 1), 10)


class Measured:
    def __init__(self, model: Model, path: Path) -> None:
        self._model, self._file = model, StatisticsFile(path)
        self.path, self.digest = path, self._file.digest
        self._matches: dict[str, tuple[str, ...] | None] = {}
        """For each source tensor in the file: None if under its own name, or else the matrices it is made of."""

    @cached_property
    def factor_bytes(self) -> dict[int, int]:
        """The most that a factor takes, for each length of row."""
        entries = self._file.manifest.matrices.values()
        sizes = {(entry.shape[1], factor_bytes(entry.shape[1], entry.rank)) for entry in entries if entry.shape}
        return dict(sorted(sizes))

    def match(self, scans: Mapping[str, Scan], matrices: Sequence[Parameter], resources: Resources) -> None:
        """Refuses another model's."""
        self._check(scans, matrices)
        # Only a family tells which way round a tensor lies, so without one a name does not suffice.
        entries = self._file.manifest.matrices if self._model.has_family else {}
        named = {name for name, entry in entries.items() if entry.weights}
        self._matches = {matrix.source.name: None for matrix in matrices if matrix.source.name in named}
        self._matches |= find(self._file, self._unmatched(matrices), resources)
        if missed := self._unmatched(matrices):
            self._report(missed, matrices)

    def _unmatched(self, matrices: Sequence[Parameter]) -> list[Parameter]:
        return [matrix for matrix in matrices if matrix.source.name not in self._matches]

    def _check(self, scans: Mapping[str, Scan], matrices: Sequence[Parameter]) -> None:
        manifest, description = self._file.manifest, self._model.description("measured")
        needed = []
        if manifest.statistics_version == 1:  # It has no fingerprints, so every tensor must be there by name.
            if not self._model.has_family:
                raise InputError(f"{self.path}: an older release wrote it, for its checkpoint alone; calibrate again")
            others = [parameter for parameter in description.parameters if not parameter.role.matrix]
            needed = [parameter.source.name for parameter in (*matrices, *(others if manifest.others else ()))]
        self._file.check(description.settings, scans, needed)

    def _report(self, missed: Sequence[Parameter], matrices: Sequence[Parameter]) -> None:
        def in_layers(parameters: Sequence[Parameter]) -> int:
            return sum(parameter.layer is not None for parameter in parameters)

        def weights(parameters: Sequence[Parameter]) -> int:
            return sum(math.prod(parameter.shape) for parameter in parameters)

        if 2 * in_layers(missed) > in_layers(matrices):
            cause = f"and holds none of the rows of {missed[0].source.name} or most others"
            more = "" if self._model.runs_in_transformers else ", and give the converter's own file"
            raise self._file.of_another_model(cause, more)
        share = weights(missed) / weights(matrices)
        listed = some(dict.fromkeys(matrix.source_names[-1] for matrix in missed))
        warn(f"{self.path} has nothing for {share:.1%} of the weights, which are encoded without it: {listed}")

    def reference_for(self, parameter: Parameter) -> MeasuredRef | None:
        name = parameter.source.name
        if name not in self._matches:
            return None
        matches = self._matches[name]
        transposed = bool(matches and parameter.transposed) or None
        order = column_order(parameter.steps)
        return MeasuredRef(statistics=name, matches=matches, transposed=transposed, column_order=order)

    def read(self, reference: MeasuredRef, shape: tuple[int, int]) -> MatrixStatistics:
        measured = (
            self._by_content(reference, shape) if reference.matches else self._file.read(reference.statistics, shape)
        )
        if measured is None:
            return MatrixStatistics(note="most of its rows are not in the statistics, so it is encoded without them")
        hessian = measured.hessian
        if not (is_finite(hessian) and np.isfinite(measured.shares).all()):
            return MatrixStatistics(note="its statistics overflowed, so it is encoded without them")
        if not (hessian.diagonal().any() and measured.shares.any()):
            return MatrixStatistics(note="no token reached it, so it is encoded without statistics")
        for step in reference.steps:
            hessian = step.on_hessian(hessian)
        return MatrixStatistics(hessian, measured.shares, _damping(measured))

    def _by_content(self, reference: MeasuredRef, shape: tuple[int, int]) -> MeasuredMatrix | None:
        tensor, transposed = self._model.tensor(reference.statistics), bool(reference.transposed)
        if as_matrix(tensor.shape) != (shape[::-1] if transposed else shape):
            raise InputError(f"{tensor.name}: its `guide` is not for a matrix of the shape {list(shape)}")
        return matched(self._file, reference.matches or (), tensor, transposed)
