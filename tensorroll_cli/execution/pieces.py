"""A piece is a window of one output's rows. Making it pulls just those rows back through the ops."""

import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from threading import Lock

import numpy as np

from ..backends.protocol import Backend
from ..checkpoint import Checkpoint
from ..checkpoint.safetensors_file import ARRAY_TYPES, Values
from ..checkpoint.scan import digest, extent, read_checked, refuse_non_finite, windows
from ..formats.feedback import Guide
from ..ir.ops import AnyOp, Emit, Gather, Load, Quantize, Transpose, ValueType
from ..ir.program import Manifest, Output
from ..planning.guides import Guides


@dataclass(frozen=True)
class Piece:
    output: Output
    rows: range
    offset: int


@dataclass(frozen=True)
class Step:
    """One op's share of one piece."""

    seq: int
    seconds: float
    digest: str
    loss: float | None


@dataclass
class Trace:
    steps: list[Step] = field(default_factory=list)
    running: int | None = None
    """The op to blame for an exception."""


def list_pieces(manifest: Manifest, types: Mapping[str, ValueType]) -> list[Piece]:
    pieces = []
    for output in manifest.outputs:
        value = types[manifest.ir.ops[output.seq].outputs[0]]
        for rows in windows(value.rows, output.piece_rows):
            pieces.append(Piece(output, rows, output.offset + rows.start * value.row_bytes))
    return pieces


class Preparations:
    """An op's prepare step runs once, for the first piece that needs it, and is dropped after the last."""

    def __init__(self, guides: Guides, uses: Mapping[str, int]) -> None:
        self._guides, self._left = guides, dict(uses)
        self._locks = {name: Lock() for name in uses}
        self._ready: dict[str, Guide] = {}

    def guide(self, op: Quantize, shape: tuple[int, ...]) -> Guide:
        name = op.outputs[0]
        with self._locks[name]:
            if name not in self._ready:
                self._ready[name] = self._guides.prepare(op.params.guide, shape).guide
            self._left[name] -= 1
            return self._ready[name] if self._left[name] else self._ready.pop(name)


def times_needed(ops: Sequence[AnyOp], pieces: Sequence[Piece]) -> Counter[str]:
    """How often each value is evaluated."""
    needed = Counter(ops[piece.output.seq].outputs[0] for piece in pieces)
    for op in reversed(ops):
        for name in op.inputs:
            needed[name] += needed[op.outputs[0]]
    return needed


class Evaluator:
    def __init__(
        self,
        ops: Sequence[AnyOp],
        placed: Sequence[Backend],
        types: Mapping[str, ValueType],
        checkpoint: Checkpoint,
        preparations: Preparations,
    ) -> None:
        self._preparations = preparations
        self._ops, self._placed, self._types, self._checkpoint = ops, placed, types, checkpoint
        self._seq_of = {op.outputs[0]: seq for seq, op in enumerate(ops)}

    def rows(self, name: str, rows: range, trace: Trace) -> Values:
        """These rows of a value, as a matrix: of floats, or of bytes once it is packed."""
        seq = self._seq_of[name]
        op = self._ops[seq]
        wanted = [self._wanted(op, position, rows) for position in range(len(op.inputs))]
        inputs = [self.rows(source, window, trace) for source, window in zip(op.inputs, wanted, strict=True)]
        trace.running, started = seq, time.perf_counter()
        values, loss = self._apply(op, self._placed[seq], inputs, rows, wanted)
        trace.steps.append(Step(seq, time.perf_counter() - started, digest(values), loss))
        return values

    def _wanted(self, op: AnyOp, position: int, rows: range) -> range:
        """The rows of an input that these rows of the result depend on."""
        source = self._types[op.inputs[position]]
        if isinstance(op, Transpose):
            return range(source.rows)
        if isinstance(op, Gather) and len(source.shape) == 2:
            run = len(op.params.order)
            return range(rows.start // run * run, -(-rows.stop // run) * run)
        return rows

    def _apply(
        self, op: AnyOp, backend: Backend, inputs: list[Values], rows: range, wanted: list[range]
    ) -> tuple[Values, float | None]:
        result = self._types[op.outputs[0]]
        match op:
            case Load(params=params):
                if params.tensor is None:
                    return params.array().reshape(result.rows, result.columns)[rows.start : rows.stop], None
                tensor = self._checkpoint.tensor(params.tensor)
                return read_checked(tensor, rows, params.chunks) if params.chunks else tensor.read(rows), None
            case Transpose():
                return inputs[0].T[rows.start : rows.stop], None
            case Gather(params=params):
                vector, run = len(result.shape) == 1, len(params.order)
                at = np.arange(result.columns) if vector else np.array(rows) - wanted[0].start
                return inputs[0].take(at - at % run + np.take(params.order, at % run), axis=int(vector)), None
            case Quantize():
                found, format = extent(inputs[0]), result.format
                if format.name != "F32":
                    refuse_non_finite(op.inputs[0], found.non_finite)
                format.check(op.inputs[0], result.columns, found.largest)
                encoded = backend.encode(inputs[0], format, self._preparations.guide(op, result.shape))
                return encoded.blocks.view(ARRAY_TYPES.get(format.name, np.uint8)), math.fsum(encoded.losses.tolist())
            case Emit():
                return np.ascontiguousarray(inputs[0]), None
