"""What says which of a matrix's errors matter: measured statistics, an importance matrix, or a norm's gains.

A command opens one `Statistics`. The planner takes a reference from it for each matrix, the plan and the IR hold that
reference, and the op that encodes the matrix hands it back to get the values.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ..formats.hessian import with_idle_columns
from ..formats.metric import ErrorMetric
from ..models import Model
from ..models.parameters import Parameter
from ..runtime.errors import InputError
from ..runtime.jobs import Resources
from ..sources.scan import Scan
from ..sources.tensor import as_matrix
from ..sources.windows import shape_of, spans_of
from .factor_cache import FactorCache
from .file import rank_for
from .footprints import factor_bytes
from .gains import NormGains
from .imatrix import Imatrix
from .matrix import MatrixImportance, MatrixStatistics
from .measured import Measured
from .references import GainRef, ImatrixRef, MeasuredRef, PinnedFile, StatisticsFiles, StatisticsRef


class Statistics:
    def __init__(self, model: Model, files: StatisticsFiles | None = None, cache: FactorCache | None = None) -> None:
        """Without files there are only the norms' gains. With a cache, each Hessian is factored only once."""
        files = files or StatisticsFiles()
        self._model, self._cache, self._gains = model, cache, NormGains(model)
        self._measured = Measured(model, Path(files.statistics.path)) if files.statistics else None
        self._imatrix = Imatrix(Path(files.imatrix.path)) if files.imatrix else None
        self.files = StatisticsFiles(
            statistics=_pinned(files.statistics, self._measured), imatrix=_pinned(files.imatrix, self._imatrix)
        )

    def __reduce__(self) -> tuple[object, ...]:
        """A cluster's worker reads the files for itself."""
        return Statistics, (self._model, self.files, self._cache)

    @property
    def are_measured(self) -> bool:
        """Whether they have Hessians, which give error feedback and make losses estimates of KL divergence."""
        return self._measured is not None

    def match(self, scans: Mapping[str, Scan], matrices: Sequence[Parameter], resources: Resources) -> None:
        """Finds these matrices in the files, as `reference_for` needs. Refuses another model's statistics."""
        if self._imatrix:
            self._imatrix.check(self._model)
        if self._measured:
            self._measured.match(scans, matrices, resources)

    def reference_for(self, parameter: Parameter) -> StatisticsRef | None:
        """Where the matrix's statistics are: in the first of the three sources that has it."""
        for source in (self._measured, self._imatrix, self._gains):
            if source and (reference := source.reference_for(parameter)):
                return reference
        return None

    def _read(self, reference: StatisticsRef, shape: tuple[int, int]) -> MatrixStatistics:
        match reference:
            case GainRef():
                return self._gains.read(reference, shape)
            case ImatrixRef() if self._imatrix:
                return self._imatrix.read(reference, shape)
            case MeasuredRef() if self._measured:
                return self._measured.read(reference, shape)
        name = reference.statistics if isinstance(reference, MeasuredRef) else reference.imatrix
        raise InputError(f"{name}: its guide is in a file that `guide_files` does not name")

    def importance(
        self, reference: StatisticsRef | None, shape: tuple[int, ...], group: int | None = None
    ) -> MatrixImportance:
        """What an encoder takes: a Hessian's factor, or a weight for each column.

        `group` is the format's `ordered_in`: the longest run of columns that error feedback must keep together.
        """
        if reference is None:
            return MatrixImportance(None)
        matrix, padding = as_matrix(shape), reference.padding
        if padding:
            if matrix[padding.axis] != padding.to or padding.to < padding.length:
                raise InputError(f"its `guide` is not for a matrix that is padded to the shape {list(shape)}")
            unpadded = padding.stripped(matrix)
            bare = self.importance(reference.model_copy(update={"padding": None}), unpadded, group)
            return MatrixImportance(with_idle_columns(bare.importance, matrix[1] - unpadded[1]))
        if not (self._cache and self._measured and isinstance(reference, MeasuredRef)):
            return self._read(reference, matrix).importance(group)
        key = self._measured.digest, reference.as_json(), matrix, group
        importance = self._cache.get(key)
        if importance is None:
            importance = self._read(reference, matrix).importance(group)
            self._cache.put(key, importance)
        return importance

    def metric(self, reference: StatisticsRef | None, shape: tuple[int, ...]) -> ErrorMetric | None:
        """For a part of a tensor in the roll container. None where the calibration is too thin."""
        if reference is None:
            return None
        whole = self._model.tensor(reference.tensor).shape if reference.tensor else shape
        spans = spans_of(reference.slices, whole)
        if len(whole) != 2 or shape_of(reference.slices, whole) != shape:
            raise InputError(f"its `guide` is not for a matrix of the shape {list(shape)}")
        rows, columns = whole[::-1] if reference.transposed else whole
        metric = self._read(reference, (rows, columns)).metric(rows, bool(reference.transposed))
        return None if metric is None else metric.sliced(0, spans[0]).sliced(1, spans[1])

    def factor_bytes(self, shape: tuple[int, ...]) -> int:
        """The memory for such a matrix's factor. Before there are Hessians, for the one that calibration will write."""
        rows, columns = as_matrix(shape)
        if self._measured:
            return self._measured.factor_bytes.get(columns) or factor_bytes(columns, None)
        return factor_bytes(columns, rank_for((rows, columns), expert=False))


def _pinned(named: PinnedFile | None, opened: Measured | Imatrix | None) -> PinnedFile | None:
    if named is None or opened is None:
        return None
    if named.digest not in (None, opened.digest):
        raise InputError(f"{named.path}: it has changed since the plan was made; run `plan` again")
    return PinnedFile(path=str(opened.path.absolute()), digest=opened.digest)
