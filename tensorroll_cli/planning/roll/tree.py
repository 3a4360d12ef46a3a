"""The recursion: a region is offered whole and as two halves, and what is never the better buy is dropped."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from ...formats.forms import (
    Balanced,
    Circuit,
    Haar,
    Leaf,
    Product,
    Routed,
    Sparse,
    StorageForm,
    Sum,
    decision_of,
    first_half,
)
from ...sources.tensor import Tensor
from ...sources.windows import Slices, band_axis, halves
from ..document import CostParams, Group, TensorPlan
from .candidates import Candidate, together, unbeaten
from .leaves import Leaves
from .search import Search
from .structure import are_unlike
from .trials import Stage

IndexBytes = Callable[[Slices | None, StorageForm, bool], int]
"""What a part adds to the header; less if it shares another's bytes."""
_LEAST_HALF = 1 << 10


def entry_of(form: StorageForm, dtype: str) -> TensorPlan:
    """The plan that compiles to this form."""
    fields: dict[str, object] = {"decision": decision_of(form, dtype)}
    params: dict[str, object] = {}
    while fields["decision"] != "PRESERVE":
        match form:
            case Sum():
                fields["first"] = entry_of(form.parts[0], dtype)
            case Product():
                params["rank"] = form.rank
            case Sparse():
                params["keep"] = form.keep
            case Balanced():
                fields["balance"], params["seed"] = "rows" if form.transposed else "columns", form.seed
            case Haar():
                fields["rotation"], params["size"], params["seed"] = "haar", form.size, form.seed
            case Circuit():
                fields["rotation"] = "circuit"
                params |= form.model_dump(include={"n_qubits", "angles", "shots", "seed"}, exclude_none=True)
            case Routed():
                leaves = zip(form.counts, form.parts, strict=True)
                fields["groups"] = [
                    Group(rows=rows, format=leaf.format) for rows, leaf in leaves if isinstance(leaf, Leaf)
                ]
                break
            case Leaf():
                fields["format"] = form.format
        if not form.parts:
            break
        form = form.parts[-1]
    return TensorPlan.model_validate(fields | {"cost_params": CostParams.model_validate(params) if params else None})


def leaf_candidate(candidate: Candidate[StorageForm], dtype: str) -> Candidate[TensorPlan]:
    def make() -> TensorPlan:
        return entry_of(candidate.make(), dtype).model_copy(update={"bytes": candidate.bytes, "loss": candidate.loss})

    return Candidate(candidate.bytes, candidate.loss, make)


def split_entry(axis: int, parts: list[TensorPlan]) -> TensorPlan:
    if parts[1].decision == "MERGED":
        parts = [parts[0], parts[1].model_copy(update={"loss": parts[0].loss})]
    size, loss = sum(part.bytes or 0 for part in parts), sum(part.loss or 0 for part in parts)
    return TensorPlan(decision="SPLIT", axis=axis, halves=(parts[0], parts[1]), bytes=size, loss=loss)


class Tree:
    def __init__(self, tensor: Tensor, search: Search, index_bytes: IndexBytes, many: bool) -> None:
        """Among `many` bands, halves are not needed to fill a budget, and are measured only if they are unlike."""
        self._screened = many and not search.halves_asked
        self._tensor, self._search, self._index_bytes = tensor, search, index_bytes
        self._leaves = Leaves(search, tensor.dtype)

    def candidates(
        self, stage: Stage, slices: Slices | None, depth: int, copies: int = 0
    ) -> list[Candidate[TensorPlan]]:
        """`copies` is how many other places of the tensor will share these bytes."""

        def index_bytes(form: StorageForm) -> int:
            # No slices are longer to write than the tensor's far corner.
            corner = tuple((length, length) for length in self._tensor.shape)
            return self._index_bytes(slices, form, False) + (copies and copies * self._index_bytes(corner, form, True))

        values, metric = stage.values, stage.metric
        whole = unbeaten(self._leaves.candidates(stage, index_bytes))
        unsplit = [leaf_candidate(candidate, self._tensor.dtype) for candidate in whole]
        axis = self._axis(values.shape)
        if not depth or axis is None or not whole[0].loss or "SPLIT" in self._search.without:
            return unsplit

        middle, places = first_half(values.shape[axis]), halves(slices, self._tensor.shape, axis)
        first, second = (np.ascontiguousarray(half) for half in np.split(values, [middle], axis))
        same = first.shape == second.shape and first.flat[0] == second.flat[0] and first.tobytes() == second.tobytes()
        if self._screened and not (same or are_unlike(first, second)):
            return unsplit
        metrics = [
            metric.sliced(axis, span) if metric.hessian else metric for span in (slice(middle), slice(middle, None))
        ]
        if same and "MERGED" not in self._search.without:
            once = self.candidates(Stage.of(stage.encoder, first, metrics[0]), places[0], depth - 1, 2 * copies + 1)
            merged = Candidate(0, 0.0, partial(TensorPlan, decision="MERGED", bytes=0))
            items = [[candidate._replace(loss=2 * candidate.loss) for candidate in once], [merged]]
        else:
            items = [
                self.candidates(Stage.of(stage.encoder, half, metric), place, depth - 1, copies)
                for half, metric, place in zip((first, second), metrics, places, strict=True)
            ]
        return unbeaten(unsplit + together(items, partial(split_entry, axis)))

    def _axis(self, shape: tuple[int, ...]) -> int | None:
        wanted = self._search.axis
        axes = [axis for axis, length in enumerate(shape) if length > 1 and wanted in (None, axis, axis - len(shape))]
        return axes[0] if axes and math.prod(shape) >= 2 * _LEAST_HALF else None


def of_bands(
    shape: tuple[int, ...], entries: dict[Slices | None, TensorPlan], slices: Slices | None = None
) -> TensorPlan:
    if slices in entries:
        return entries[slices]
    axis = band_axis(slices, shape)
    return split_entry(axis, [of_bands(shape, entries, half) for half in halves(slices, shape, axis)])
