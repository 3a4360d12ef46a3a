"""What `--json` prints, where that is not one of the stages' own documents."""

from typing import Literal

from ..execution.record import FormatShare, RecordedFile
from ..runtime.documents import Document
from ..sources.location import Source
from ..statistics.file import StatisticsManifest
from ..targets.artifact import Overhead


class Built(Document):
    path: str
    bytes: int
    sha256: str | None = None
    files: tuple[RecordedFile, ...] | None = None
    """In place of `sha256`, where there are several."""
    record: str
    backend: str
    weights: int
    bits_per_weight: float
    overhead: Overhead | None = None
    measured_kl: float | None = None
    formats: dict[str, FormatShare]


class RunResult(Document):
    artifacts: tuple[Built, ...]
    seconds: float


class PlanSummary(Document):
    path: str
    target: str
    budget: str
    budget_bytes: int | None
    bytes: int
    weights: int
    estimated_kl: float | None
    overhead: Overhead | None = None
    measured_kl: float | None = None
    formats: dict[str, FormatShare]


class PlanResult(Document):
    plans: tuple[PlanSummary, ...]


class BuildIrResult(Document):
    path: str
    target: str | None
    ops: dict[str, int]


class LowerResult(Document):
    path: str
    backend: str
    bytes: int
    sources: tuple[str, ...]


class CalibrateResult(StatisticsManifest):
    matrices: int  # type: ignore[assignment]
    """How many; `inspect` lists them."""
    path: str
    bytes: int
    seconds: float


class SourceTensor(Document):
    name: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int
    file: str


class CheckpointListing(Document):
    kind: Literal["checkpoint"] = "checkpoint"
    source: Source
    model_type: str | None
    note: str | None = None
    """That it is an adapter, or is quantized already."""
    tensors: tuple[SourceTensor, ...]


class ServeResult(Document):
    url: str
    """What a client takes as its base URL."""
    model: str
    context: int
