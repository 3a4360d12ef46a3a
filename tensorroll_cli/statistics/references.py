"""How a plan or an IR refers to statistics: their files under `guide_files`, and one matrix's under `guide`."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Discriminator, NonNegativeInt, Tag

from ..models.parameters import Padding, Parameter
from ..models.steps import Steps, column_order, reordering_columns
from ..runtime.documents import Document
from ..sources.windows import Slices


class PinnedFile(Document):
    path: str
    digest: str | None = None


class StatisticsFiles(Document):
    statistics: PinnedFile | None = None
    imatrix: PinnedFile | None = None

    @classmethod
    def at(cls, statistics: str | Path | None = None, imatrix: str | Path | None = None) -> Self:
        return cls(
            statistics=PinnedFile(path=str(statistics)) if statistics else None,
            imatrix=PinnedFile(path=str(imatrix)) if imatrix else None,
        )

    @property
    def paths(self) -> list[Path]:
        return [Path(file.path) for file in (self.statistics, self.imatrix) if file]

    @property
    def digests(self) -> dict[str, str]:
        return {file.path: str(file.digest) for file in (self.statistics, self.imatrix) if file}


class _Placement(Document):
    """How the matrix that is encoded differs in layout from the one that the statistics describe."""

    tensor: str | None = None
    """For forms: the source tensor that they speak of, `transposed` or not, and the `slices` of it in use."""
    transposed: Literal[True] | None = None
    slices: Slices | None = None
    column_order: tuple[NonNegativeInt, ...] | None = None
    """How each run of that many columns has been permuted since the statistics were taken."""
    padding: Padding | None = None
    """What the matrix has gained since."""

    @property
    def steps(self) -> Steps:
        """Those that matter to a Hessian."""
        return reordering_columns(self.column_order or ())

    def following(self, parameter: Parameter) -> Self:
        """As a target lays the parameter out, which may not be the one that was planned for."""
        order = self.column_order if column_order(parameter.steps) else None
        return self.model_copy(update={"column_order": order, "padding": parameter.padding or self.padding})


class _InMeasured(Document):
    statistics: str
    """A matrix of the statistics file."""
    matches: tuple[str, ...] | None = None
    """With these, `statistics` names a source tensor, and its rows are found by content among these matrices."""


class _InImatrix(Document):
    imatrix: str
    """An entry of the importance matrix."""
    expert: NonNegativeInt | None = None
    """Within the entry for a stack."""


class _InNorm(Document):
    gain: str
    """A norm's weight in the checkpoint."""
    added: float | None = None
    """To that weight, to make it the gain."""


# The last base's keys are written first, and the signatures of stored plans depend on that order.
class MeasuredRef(_Placement, _InMeasured):
    pass


class ImatrixRef(_Placement, _InImatrix):
    pass


class GainRef(_Placement, _InNorm):
    pass


def _source_key(reference: object) -> str | None:
    keys = reference if isinstance(reference, dict) else getattr(reference, "__dict__", {})
    present = [key for key in ("statistics", "imatrix", "gain") if key in keys]
    return present[0] if len(present) == 1 else None


StatisticsRef = Annotated[
    Annotated[MeasuredRef, Tag("statistics")] | Annotated[ImatrixRef, Tag("imatrix")] | Annotated[GainRef, Tag("gain")],
    Discriminator(
        _source_key,
        custom_error_type="guide",
        custom_error_message="`guide` is exactly one of `statistics`, `imatrix` and `gain`",
    ),
]
