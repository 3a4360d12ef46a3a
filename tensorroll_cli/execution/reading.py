"""An artifact's weights in memory, as the ops of `restore` give them."""

from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from ..backends.protocol import Backend
from ..formats.hessian import Floats
from ..ir.ops import Emit
from ..ir.restoring import restoring_ir
from ..ir.verifier import value_types
from ..models.language import LanguageModel
from ..models.parameters import HEAD, Parameter
from ..planning.importance import GuideFiles, Importances
from ..runtime.errors import InputError
from ..sources.scan import window_rows, windows
from ..sources.tensor import ARRAY_TYPES, widened
from ..sources.windows import spans_of
from ..targets.artifact import AGAINST, Artifact, Restorable
from .evaluator import Evaluator
from .operations import Operations
from .pieces import Piece, Trace, make_schedule


class RestoredWeights:
    def __init__(self, artifact: Artifact, language: LanguageModel, backend: Backend) -> None:
        """Fails at once unless the artifact holds this model, whole."""
        self.artifact, self._language = artifact, language
        self._values = partial(restored_values, artifact.path, backend=backend)
        self._found = {language.family.bare_name(one.name): one for one in artifact.restorables(language)}
        self._stack = lru_cache(maxsize=1)(self._values)
        for parameter in language.parameters:
            self._holder(parameter)

    def _holder(self, parameter: Parameter) -> tuple[Restorable, bool]:
        """And whether that is a stack which the parameter is part of. A head that is left out is the embedding."""
        bare_name, source = self._language.family.bare_name, parameter.source
        whole = self._language.checkpoint.tensors[parameter.within.whole] if parameter.within else source
        names = {bare_name(whole.name): whole, bare_name(source.name): source, parameter.name: source}
        for name, tensor in reversed(names.items()):
            one = self._found.get(name)
            if one and one.dtype in ARRAY_TYPES and one.shape[:: -1 if one.transposed else 1] == tensor.shape:
                return one, tensor is not source
        if parameter.role == HEAD and parameter.name not in self._found:
            return self._holder(self._language.embedding)
        raise InputError(f"{self.artifact.path}: it has no {source.name} of the shape {list(source.shape)}; {AGAINST}")

    def of(self, parameter: Parameter) -> Floats:
        """As the checkpoint has it."""
        holder, stacked = self._holder(parameter)
        if not (stacked and parameter.within):
            return self._values(holder)
        return self._stack(holder)[spans_of(parameter.within.slices, holder.shape)].reshape(parameter.shape).copy()

    def of_head(self) -> Floats:
        head = self._found.get(self._language.family.head().name)
        return self._values(head) if head else self.of(self._language.embedding)


def restored_values(path: Path, tensor: Restorable, backend: Backend) -> Floats:
    ir, stored = restoring_ir(path, [tensor])
    ops, types = dict(enumerate(ir.ops)), value_types(ir.ops, stored)
    emitted = {seq: types[op.outputs[0]] for seq, op in ops.items() if isinstance(op, Emit)}
    bands = {seq: windows(one.rows, window_rows(one.shape)) for seq, one in emitted.items()}
    pieces = [Piece(seq, rows, 0, ()) for seq, own in bands.items() for rows in own]
    schedule = make_schedule(ops, types, pieces)
    operations = Operations(types, stored, Importances(stored, GuideFiles()), schedule)
    evaluator = Evaluator(ops, lambda seq: backend, types, schedule, operations)
    values = np.empty(tensor.shape[:: -1 if tensor.transposed else 1], np.float32)
    rest = values.reshape(-1)
    for piece in pieces:
        made = evaluator.rows(ops[piece.seq].outputs[0], piece.rows, Trace())
        rest[: made.size], rest = widened(made).reshape(-1), rest[made.size :]
    return values
