"""An artifact's weights in memory, as the ops of `restore` give them."""

from collections import defaultdict
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from ..backends.protocol import Backend
from ..formats.arrays import Floats
from ..ir.ops import Emit
from ..ir.restoring import restoring_ir
from ..ir.verifier import value_types
from ..models import Model
from ..models.families.base import Family
from ..models.parameters import HEAD, Parameter, View
from ..sources.scan import window_rows, windows
from ..sources.tensor import ARRAY_TYPES, Tensor, as_matrix, widened
from ..sources.windows import spans_of
from ..statistics import Statistics
from ..targets.artifact import Artifact, OtherModelError, Restorable
from .evaluator import Evaluator
from .operations import Operations
from .pieces import Piece, PieceTrace, make_schedule


class RestoredWeights:
    def __init__(self, artifact: Artifact, model: Model, backend: Backend) -> None:
        """Fails at once unless the artifact holds this model, whole. Without a family, it must keep the names."""
        self.artifact = artifact
        self._language = model.language("evaluated") if model.has_family else None
        self._values = partial(restored_values, artifact.path, backend=backend)
        self._bare_name = (self._language.family if self._language else Family).bare_name
        self._stored = {self._bare_name(tensor.name): tensor for tensor in artifact.restorables(self._language)}
        self._stack = lru_cache(maxsize=1)(self._values)
        self._tensors = model.tensors
        self._parts = defaultdict[str, list[Parameter]](list)
        for parameter in model.description("evaluated").parameters:
            self._holder(parameter)
            self._parts[parameter.source_names[-1]].append(parameter)

    def differences(self) -> list[str]:
        return self.artifact.differences(self._language) if self._language else []

    def _holder(self, parameter: Parameter) -> tuple[Restorable, bool]:
        """The stored tensor that holds it, and whether that is a stack. A head that is left out is the embedding."""
        source = parameter.source
        whole = self._tensors.get(parameter.source_names[-1], source)
        names = {self._bare_name(whole.name): whole, self._bare_name(source.name): source, parameter.name: source}
        for name, tensor in reversed(names.items()):
            stored = self._stored.get(name)
            if stored and stored.dtype in ARRAY_TYPES and stored.restored_shape == tensor.shape:
                return stored, tensor is not source
        if self._language and parameter.role == HEAD and parameter.name not in self._stored:
            return self._holder(self._language.embedding)
        raise OtherModelError(f"{self.artifact.path}: it has no {source.name} of the shape {list(source.shape)}")

    def as_stored(self, tensor: Tensor) -> Restorable | None:
        """The forms in which a container holds a tensor of the checkpoint. None for any other artifact."""
        stored = self._stored.get(self._bare_name(tensor.name)) if self.artifact.target.holds_trees else None
        return stored if stored and stored.shape == tensor.shape else None

    def of(self, tensor: Tensor) -> Floats:
        """The values that stand for a tensor of the checkpoint. If the artifact has no place for it, its own."""
        parts = self._parts[tensor.name]
        if len(parts) == 1 and parts[0].source.shape == tensor.shape:
            return self._of_parameter(parts[0])
        values = widened(tensor.read(range(as_matrix(tensor.shape)[0]))).reshape(tensor.shape)
        for part in parts:
            place = _place(part.within, values) if part.within else values
            place[...] = self._of_parameter(part).reshape(place.shape)
        return values

    def _of_parameter(self, parameter: Parameter) -> Floats:
        holder, stacked = self._holder(parameter)
        if not (stacked and parameter.within):
            return self._values(holder)
        return _place(parameter.within, self._stack(holder))

    def own_head(self) -> Floats | None:
        """Another tool may store a head where the source ties it to the embedding."""
        if not self._language or self._language.head:
            return None
        head = self._stored.get(self._language.family.head().name)
        return self._values(head) if head else None


def _place(view: View, whole: Floats) -> Floats:
    """The part of `whole` that the view marks, sharing its memory."""
    box = whole[spans_of(view.slices, whole.shape)]
    box = box if view.parity is None else box[..., view.parity :: 2]
    return box.swapaxes(-1, -2) if view.transposed else box


def restored_values(path: Path, tensor: Restorable, backend: Backend) -> Floats:
    ir, stored = restoring_ir(path, [tensor])
    ops = dict(enumerate(ir.ops))
    types = value_types(ir.ops, stored)
    emitted = {seq: types[op.outputs[0]] for seq, op in ops.items() if isinstance(op, Emit)}
    bands = {seq: windows(value.rows, window_rows(value.shape)) for seq, value in emitted.items()}
    pieces = [Piece(seq, rows, 0, ()) for seq, row_windows in bands.items() for rows in row_windows]
    schedule = make_schedule(ops, types, pieces)
    operations = Operations(types, stored, Statistics(stored), schedule)
    evaluator = Evaluator(ops, lambda seq: backend, types, schedule, operations)
    values = np.empty(tensor.restored_shape, np.float32)
    rest = values.reshape(-1)
    for piece in pieces:
        made = evaluator.rows(ops[piece.seq].outputs[0], piece.rows, PieceTrace())
        rest[: made.size] = widened(made).reshape(-1)
        rest = rest[made.size :]
    return values
