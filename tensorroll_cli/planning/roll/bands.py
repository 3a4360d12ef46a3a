"""Measures one band of a tensor, and packs its candidates so that thousands can be kept, journalled and sent."""

import math
import zlib
from base64 import b64decode, b64encode
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ...formats.forms import Leaf, Raw, StorageForm
from ...formats.forms.encoder import SQUARED_ERROR, FormEncoder
from ...formats.protocol import Kernels
from ...runtime.memory import Footprint
from ...sources.scan import CHUNK_WEIGHTS
from ...sources.tensor import Tensor, widened
from ...sources.windows import Slices, read_window, shape_of
from ...statistics import Statistics
from ...statistics.footprints import metric_bytes
from ...statistics.references import StatisticsRef
from ...targets.target import TreeTarget
from ..document import TensorPlan
from ..footprints import MEASURING_BYTES, SAMPLING_BYTES
from ..solver import Cost
from .candidates import Candidate, convex, given, spaced
from .search import Search
from .survey import BAND_WEIGHTS, exact_form
from .tree import Tree, leaf_candidate
from .trials import Stage

_STEP_BITS = 0.09
"""Among many bands, candidates closer than this add nothing: half a step from the best costs 0.2% of the loss."""


@dataclass(frozen=True)
class Band:
    """An item for the solver."""

    tensor: Tensor
    slices: Slices | None
    search: Search | None
    """None for a tensor that is kept exactly."""

    @property
    def weights(self) -> int:
        return math.prod(shape_of(self.slices, self.tensor.shape))

    @property
    def read(self) -> bool:
        """What is kept exactly may be a mask, which has a smaller form, unless it is small or huge."""
        return self.tensor.numeric and bool(
            self.search or (self.tensor.bytes > 1 << 18 and self.weights <= BAND_WEIGHTS)
        )

    @property
    def key(self) -> str:
        return f"{self.slices} {self.search and self.search.why and self.search.formats[0].name} {self.tensor.name}"


def band_footprint(tensor: Tensor, weights: int, input_axis: int | None, shots: int | None) -> Footprint:
    """No less than encoding it will take. `input_axis` is that of its Hessian, if it has one."""
    size = (MEASURING_BYTES + (SAMPLING_BYTES if shots else 0)) * weights + 8 * CHUNK_WEIGHTS
    if input_axis is None:
        return Footprint(size, f"encoding {tensor.name}")
    return Footprint(size + metric_bytes(tensor.shape[input_axis]), f"encoding {tensor.name}, with its Hessian,")


class Measured(NamedTuple):
    candidates: list[Candidate[TensorPlan]]
    energy: float = 0
    calibrated: bool = False


class Packed(NamedTuple):
    costs: str
    entries: str
    energy: float
    """The loss of leaving it out."""
    calibrated: bool

    def options(self, scale: float) -> list[Cost]:
        return [
            Cost(int(size), loss * scale) for size, loss in np.frombuffer(b64decode(self.costs)).reshape(-1, 2).tolist()
        ]

    def entry(self, index: int) -> TensorPlan:
        return TensorPlan.model_validate_json(zlib.decompress(b64decode(self.entries)).splitlines()[index])


@dataclass(frozen=True)
class Measurer:
    _target: TreeTarget
    _copies: dict[Tensor, list[Tensor]]
    _references: dict[str, StatisticsRef]
    _statistics: Statistics
    _kernels: Callable[[], Kernels]
    _many: bool

    def __call__(self, band: Band) -> Packed:
        measured = self._measure(band)
        candidates = (
            spaced(convex(measured.candidates), _STEP_BITS * band.weights / 8) if self._many else measured.candidates
        )
        costs = np.array([(candidate.bytes, candidate.loss) for candidate in candidates], np.float64).tobytes()
        entries = zlib.compress(
            "\n".join(candidate.make().model_dump_json(exclude_none=True) for candidate in candidates).encode(), 3
        )
        return Packed(b64encode(costs).decode(), b64encode(entries).decode(), measured.energy, measured.calibrated)

    def _index_bytes(self, tensor: Tensor, slices: Slices | None, form: StorageForm, shared: bool) -> int:
        target = self._target
        native = not slices and (isinstance(form, Raw) or form == Leaf.model_construct(format=tensor.dtype))
        its_bytes = target.index_bytes(tensor, slices, None if native else form, tensor if shared else None)
        return its_bytes + sum(target.index_bytes(copy, slices, form, tensor) for copy in self._copies[tensor])

    def _measure(self, band: Band) -> Measured:
        tensor, search, encoder = band.tensor, band.search, FormEncoder(self._kernels())
        index_bytes = partial(self._index_bytes, tensor)

        def exactly(*forms: StorageForm) -> Measured:
            shape = shape_of(band.slices, tensor.shape)
            candidates = [
                Candidate(form.bytes_of(shape) + index_bytes(band.slices, form, False), 0, given(form))
                for form in forms
            ]
            return Measured([leaf_candidate(min(candidates, key=lambda candidate: candidate.bytes), tensor.dtype)])

        if not tensor.numeric:
            return exactly(Raw(dtype=tensor.dtype))
        if not band.read:
            return exactly(Leaf(format=tensor.dtype))
        values = read_window(tensor, band.slices)
        open_to_it = search is None or (
            search.free and search.quantum_policy != "force" and (values.flat[0] or values.any())
        )
        if open_to_it and (form := exact_form(values, tensor.dtype, encoder)):
            return exactly(Leaf(format=tensor.dtype), form)
        if search is None:
            return exactly(Leaf(format=tensor.dtype))
        reference, values = self._references.get(tensor.name), widened(values)
        reference = reference and reference.model_copy(update={"tensor": tensor.name, "slices": band.slices})
        metric = self._statistics.metric(reference, values.shape)
        stage = Stage.of(encoder, values, metric or SQUARED_ERROR)
        candidates = Tree(tensor, search, index_bytes, self._many).candidates(stage, band.slices, search.depth)
        rows = metric.row_weights(stage.matrix.T) if metric and metric.transposed else stage.weights
        # A few huge values must not make the errors of all the other rows look small.
        energy = min(rows.sum(), 4 * len(rows) * np.quantile(rows, 0.9) or math.inf)
        return Measured(candidates, float(energy), metric is not None)
