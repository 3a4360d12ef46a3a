"""What tells the encoders which errors matter: statistics, an importance matrix, or a norm's gains."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import NonNegativeInt, model_validator

from ..formats.hessian import Factor, Floats, Hessian, Importance, added_damping, factorize, with_idle_columns
from ..formats.low_rank import is_finite, reordered, whole
from ..formats.metric import ErrorMetric
from ..models import Model
from ..models.parameters import Padding, Parameter
from ..runtime.documents import Document
from ..runtime.errors import InputError, some
from ..runtime.jobs import Resources
from ..runtime.journal import Section
from ..runtime.observer import warn
from ..runtime.shelf import Shelf
from ..sources.scan import Scan
from ..sources.tensor import as_matrix, widened
from ..sources.windows import Slices, in_runs, shape_of, spans_of
from .footprints import factor_bytes
from .imatrix import Imatrix
from .matching import find, matched
from .statistics import MatrixStatistics, Statistics, rank_for

_LEAST_SHARE = 0.1
"""Of the mean. A row that the calibration text hardly used must not be starved of bits."""


class GuideFile(Document):
    path: str
    digest: str | None = None


class GuideFiles(Document):
    statistics: GuideFile | None = None
    imatrix: GuideFile | None = None

    @property
    def paths(self) -> list[Path]:
        return [Path(file.path) for file in (self.statistics, self.imatrix) if file]


class GuideRef(Document):
    """One of: a matrix of the statistics, an entry of the importance matrix, a norm's weight in the checkpoint."""

    statistics: str | None = None
    matches: tuple[str, ...] | None = None
    """With these, `statistics` names a source tensor, and its rows are found by content among these matrices."""
    imatrix: str | None = None
    expert: NonNegativeInt | None = None
    """Within the importance matrix's entry for a stack."""
    gain: str | None = None
    added: float | None = None
    """To the norm's weight, to make it the gain."""
    tensor: str | None = None
    """For forms: the source tensor that it speaks of, `transposed` or not, and the `slices` of it in use."""
    transposed: Literal[True] | None = None
    slices: Slices | None = None
    column_order: tuple[NonNegativeInt, ...] | None = None
    """How each run of that many columns has been permuted since the statistics were taken."""
    padding: Padding | None = None
    """What the matrix has gained since."""

    @model_validator(mode="after")
    def _only_one(self) -> Self:
        if [self.statistics, self.imatrix, self.gain].count(None) != 2:
            raise ValueError("`guide` is exactly one of `statistics`, `imatrix` and `gain`")
        return self


@dataclass(frozen=True)
class MatrixImportance:
    importance: Importance
    shares: Floats | None = None
    """Of each row in the loss. With them, losses are estimates of KL divergence."""
    note: str | None = None
    """What was thin about the calibration."""


_UNREACHED = MatrixImportance(None, note="no token reached it")
_UNMATCHED = MatrixImportance(None, note="most of its rows are not in the statistics, so it is encoded without them")


def damping(found: MatrixStatistics) -> float:
    """Correlations from one text carry over to another only in part, and less when few tokens back them."""
    return min(0.12 + 0.1 * len(found.hessian) / max(found.samples, 1), 10)


class Importances:
    def __init__(self, model: Model, files: GuideFiles, shelf: Shelf | None = None) -> None:
        """With a shelf, each Hessian is factored only once."""
        self._shelf = shelf
        self._model, self._matches = model, dict[str, tuple[str, ...] | None]()
        self.statistics = Statistics(Path(files.statistics.path)) if files.statistics else None
        self.imatrix = Imatrix(Path(files.imatrix.path)) if files.imatrix else None
        self.files = GuideFiles(
            statistics=_pinned(files.statistics, self.statistics), imatrix=_pinned(files.imatrix, self.imatrix)
        )

    def __reduce__(self) -> tuple[object, ...]:
        """A cluster's worker reads the files for itself."""
        return Importances, (self._model, self.files, self._shelf)

    @cached_property
    def _factor_bytes(self) -> dict[int, int]:
        """The most, for each length of row."""
        entries = self.statistics.manifest.matrices.values() if self.statistics else ()
        return dict(sorted({(one.shape[1], factor_bytes(one.shape[1], one.rank)) for one in entries if one.shape}))

    def factor_bytes(self, shape: tuple[int, ...]) -> int:
        """Without statistics, it is for those that calibration will write."""
        shape = as_matrix(shape)
        rank = None if self.statistics else rank_for(shape, expert=False)
        return self._factor_bytes.get(shape[1]) or factor_bytes(shape[1], rank)

    def measuring_section(self, resources: Resources) -> Section:
        digests = {file.path: str(file.digest) for file in (self.files.statistics, self.files.imatrix) if file}
        return resources.section(f"Measuring{' with statistics' * bool(self.statistics)}", digests)

    def match(
        self,
        scans: Mapping[str, Scan],
        parameters: Sequence[Parameter],
        matrices: Sequence[Parameter],
        resources: Resources,
    ) -> None:
        """Finds each matrix in the statistics: by its name, or else by its content. Refuses another model's."""
        self._check_imatrix()
        if not (statistics := self.statistics):
            return
        manifest, names = statistics.manifest, [one.source.name for one in matrices]
        if manifest.statistics_version == 1:
            if not self._model.family:
                raise InputError(
                    f"{statistics.path}: an older release wrote it, for its checkpoint alone; calibrate again"
                )
            exact = [
                one.source.name for one in parameters if manifest.others and not one.role.matrix and one.standard_name
            ]
            statistics.check(self._model.settings, scans, [*names, *exact])
        else:
            statistics.check(self._model.settings, scans, ())
        # Only a family tells which way round a tensor lies, so without one a name does not suffice.
        named = {name for name, one in manifest.matrices.items() if one.weights and self._model.family}
        self._matches = {name: None for name in names if name in named}
        self._matches |= find(statistics, [one for one in matrices if one.source.name not in self._matches], resources)
        if missed := [one for one in matrices if one.source.name not in self._matches]:
            share = sum(math.prod(one.shape) for one in missed) / sum(math.prod(one.shape) for one in matrices)
            if 2 * sum(one.layer is not None for one in missed) > sum(one.layer is not None for one in matrices):
                cause = f"and holds none of the rows of {missed[0].source.name} or most others"
                raise statistics.of_another_model(
                    cause, ", and give the converter's own file" * bool(self._model.converted)
                )
            listed = some(dict.fromkeys(one.source_names[-1] for one in missed))
            warn(
                f"{statistics.path} has nothing for {share:.1%} of the weights, which are encoded without it: {listed}"
            )

    def _check_imatrix(self) -> None:
        if not self.imatrix:
            return
        if not self._model.family and self._model.converted is None:
            raise InputError(
                f"{self.imatrix.path}: it names tensors as GGUF does, and those names are not known for "
                f"{self._model.source.model}; give the model as a GGUF file, or give --stats instead"
            )
        self.imatrix.check(self._model.parameters("given an importance matrix"))

    def best_for(self, parameter: Parameter) -> GuideRef | None:
        if (name := parameter.source.name) in self._matches:
            transposed = bool(self._matches[name] and parameter.transposed) or None
            order = parameter.column_order or None
            return GuideRef(statistics=name, matches=self._matches[name], transposed=transposed, column_order=order)
        if self.imatrix and parameter.standard_name in self.imatrix:
            return GuideRef(imatrix=parameter.standard_name, expert=parameter.expert and parameter.expert.number)
        return GuideRef(gain=norm.source.name, added=norm.added or None) if (norm := parameter.gain) else None

    def prepare(self, ref: GuideRef | None, shape: tuple[int, ...], group: int | None = None) -> MatrixImportance:
        """`group` is the `ordered_in` of the formats that it will serve."""
        rows, columns = as_matrix(shape)
        if ref is None:
            return MatrixImportance(None)
        if padding := ref.padding:
            if (rows, columns)[padding.axis] != padding.to or padding.to < padding.length:
                raise InputError(f"its `guide` is not for a matrix that is padded to the shape {list(shape)}")
            own = padding.stripped((rows, columns))
            bare = self.prepare(ref.model_copy(update={"padding": None}), own, group)
            return MatrixImportance(with_idle_columns(bare.importance, columns - own[1]))
        if ref.gain:
            return MatrixImportance(self._from_gain(ref.gain, ref.added or 0, columns))
        if ref.imatrix and self.imatrix:
            importance = self.imatrix.importance(ref.imatrix, columns, ref.expert)
            return MatrixImportance(importance) if importance.any() else _UNREACHED
        if ref.statistics and self.statistics:
            return self._factored(self.statistics, ref, (rows, columns), group)
        raise InputError(f"{ref.statistics or ref.imatrix}: its guide is in a file that `guide_files` does not name")

    def _factored(
        self, statistics: Statistics, ref: GuideRef, shape: tuple[int, int], group: int | None
    ) -> MatrixImportance:
        key = statistics.digest, ref.as_json(), shape, group
        if self._shelf and (kept := self._shelf.get(key)):
            kept = {name: one if one.ndim else one.item() for name, one in kept.items()}
            shares, note = kept.pop("shares"), kept.pop("note", None)
            return MatrixImportance(Factor(**kept), shares, note)
        found = self._measured(statistics, ref, shape)
        made = _from_statistics(found, group) if found else _UNMATCHED
        if self._shelf and isinstance(made.importance, Factor):
            parts = vars(made.importance) | {"shares": made.shares, "note": made.note}
            self._shelf.put(key, {name: one for name, one in parts.items() if one is not None})
        return made

    def metric(self, ref: GuideRef | None, shape: tuple[int, ...]) -> ErrorMetric | None:
        """For the roll container. None where the calibration is too thin."""
        if ref is None:
            return None
        full = self._model.tensor(ref.tensor).shape if ref.tensor else shape
        spans = spans_of(ref.slices, full)
        if len(full) != 2 or shape_of(ref.slices, full) != shape:
            raise InputError(f"its `guide` is not for a matrix of the shape {list(shape)}")
        rows, columns = full[::-1] if ref.transposed else full
        if ref.statistics and self.statistics:
            found = self._measured(self.statistics, ref, (rows, columns))
            if not found or _unusable(found):
                return None
            hessian, shares = whole(found.hessian), found.shares + np.float64(_LEAST_SHARE / rows)
            diagonal = np.abs(hessian.diagonal().astype(np.float64))
            np.fill_diagonal(hessian, diagonal + added_damping(diagonal, damping(found)))
        elif isinstance(importance := self.prepare(ref, (rows, columns)).importance, np.ndarray):
            damped = importance + added_damping(importance.astype(np.float64), 0)
            hessian, shares = np.diag(damped).astype(np.float32), np.ones(rows)
        else:
            return None
        level = hessian.diagonal().mean()
        metric = ErrorMetric(shares * level, Hessian(hessian / level), bool(ref.transposed))
        return metric.sliced(0, spans[0]).sliced(1, spans[1])

    def _measured(self, statistics: Statistics, ref: GuideRef, shape: tuple[int, int]) -> MatrixStatistics | None:
        name = ref.statistics or ""
        if ref.matches:
            if as_matrix((tensor := self._model.tensor(name)).shape) != shape[:: -1 if ref.transposed else 1]:
                raise InputError(f"{name}: its `guide` is not for a matrix of the shape {list(shape)}")
            found = matched(statistics, ref.matches, tensor, bool(ref.transposed))
        else:
            found = statistics.read(name, shape)
        if not (found and ref.column_order):
            return found
        order = in_runs(ref.column_order, shape[1])
        return replace(found, hessian=reordered(found.hessian, np.array(order)))

    def _from_gain(self, name: str, added: float, columns: int) -> Floats | None:
        tensor = self._model.tensor(name)
        if tensor.shape != (columns,):
            raise InputError(f"{name}: as a `gain` it must have the shape [{columns}], not {list(tensor.shape)}")
        squares = np.square(widened(tensor.read(range(1)))[0] + np.float32(added), dtype=np.float64)
        if not 0 < squares.max() < np.inf:
            return None
        return np.asarray((squares + np.median(squares)) / squares.max(), np.float32)


def _pinned(named: GuideFile | None, opened: Statistics | Imatrix | None) -> GuideFile | None:
    if named is None or opened is None:
        return None
    if named.digest not in (None, opened.digest):
        raise InputError(f"{named.path}: it has changed since the plan was made; run `plan` again")
    return GuideFile(path=str(opened.path.absolute()), digest=opened.digest)


def _unusable(found: MatrixStatistics) -> str | None:
    if not (is_finite(found.hessian) and np.isfinite(found.shares).all()):
        return "its statistics overflowed, so it is encoded without them"
    if not (found.hessian.diagonal().any() and found.shares.any()):
        return "no token reached it, so it is encoded without statistics"
    return None


def _from_statistics(found: MatrixStatistics, group: int | None) -> MatrixImportance:
    diagonal = found.hessian.diagonal()
    if cause := _unusable(found):
        return MatrixImportance(None, note=cause)
    if len(diagonal) % 32:
        return MatrixImportance(diagonal.copy(), found.shares)
    factor = factorize(found.hessian, damping(found), group=group)
    if factor is None:
        return MatrixImportance(np.abs(diagonal), found.shares, "its Hessian is singular, so it gets no error feedback")
    note = None
    if factor.extra_damping > 1:
        note = f"its Hessian is singular, so it gets {factor.extra_damping:g} times the damping"
    elif dead := np.count_nonzero(diagonal == 0):
        note = f"{dead} of its columns saw no input, so they rest on damping"
    return MatrixImportance(factor, found.shares, note)
