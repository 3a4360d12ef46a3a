"""A piece is a window of one output's rows. This lists a program's pieces, and schedules the ops that make them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from ..formats.protocol import RowFormat
from ..ir.ops import AnyOp, Emit, Gemm, Transpose
from ..ir.ops.data import Load
from ..ir.program import ProgramManifest
from ..ir.values import ValueType
from ..ir.windowing import Types, by_rows
from ..sources.scan import CHUNK_WEIGHTS, windows

Ops = Mapping[int, AnyOp]
"""By `seq`, in order."""
BYTE = RowFormat("U8", 1, 1, 0)


class Piece(NamedTuple):
    seq: int
    """The place of its EMIT among the ops."""
    rows: range
    file: int
    spans: tuple[range, ...]

    @property
    def bytes(self) -> int:
        return sum(map(len, self.spans))

    @property
    def key(self) -> str:
        return f"{self.seq} {self.rows.start}"


class Step(NamedTuple):
    """One op's share of one piece."""

    seq: int
    seconds: float
    digest: str
    loss: float | None
    backend: str
    device: str


@dataclass(slots=True)
class PieceTrace:
    """What the ops have done for one piece."""

    steps: list[Step] = field(default_factory=list)
    """The EMIT's is the last, and its digest is of the piece's bytes."""
    worker: str | None = None
    running: int | None = None
    """The op to blame for an exception."""

    def as_json(self) -> object:
        return self.worker, self.steps

    @classmethod
    def of(cls, kept: Any) -> Self:
        return cls([Step(*step) for step in kept[1]], kept[0])


def with_long_rows_cut(ops: Sequence[AnyOp], types: Types) -> dict[str, ValueType]:
    """A tensor that is only copied, and whose rows are too long for a piece, is taken as one column."""
    loads = {op.outputs[0]: op for op in ops if isinstance(op, Load) and op.params.tensor and not op.params.format}
    uses = Counter(name for op in ops for name in op.inputs)
    cut = dict(types)
    for op in ops:
        if not isinstance(op, Emit):
            continue
        source = op.inputs[0]
        value = types[source]
        is_only_copied = source in loads and uses[source] == 1 and not uses[op.outputs[0]]
        if is_only_copied and value.row_bytes > 4 * CHUNK_WEIGHTS:
            format = BYTE if value.form else value.format
            cut[source] = cut[op.outputs[0]] = ValueType((value.bytes // format.block_bytes, 1), format)
    return cut


def subgraphs(ops: Sequence[AnyOp]) -> list[dict[int, AnyOp]]:
    """For each op, the ops that it is connected to."""
    roots = list(range(len(ops)))
    seq_of = {op.outputs[0]: seq for seq, op in enumerate(ops)}

    def root(seq: int) -> int:
        while roots[seq] != seq:
            roots[seq] = seq = roots[roots[seq]]
        return seq

    for seq, op in enumerate(ops):
        for name in op.inputs:
            roots[root(seq)] = root(seq_of[name])
    by_root: dict[int, dict[int, AnyOp]] = defaultdict(dict)
    for seq, op in enumerate(ops):
        by_root[root(seq)][seq] = op
    return [by_root[root(seq)] for seq in range(len(ops))]


def list_pieces(manifest: ProgramManifest, types: Types) -> list[Piece]:
    pieces = []
    for output in manifest.outputs:
        value = types[manifest.ir.ops[output.seq].outputs[0]]
        for rows in windows(value.rows, output.piece_rows if value.shape == output.shape else CHUNK_WEIGHTS):
            pieces.append(Piece(output.seq, rows, output.file or 0, output.spans(value, rows)))
    return pieces


@dataclass(frozen=True)
class Schedule:
    held: frozenset[str]
    """Values that are made once, whole, and kept until their last use. The rest are made a window at a time."""
    across: frozenset[str]
    """Values whose windows are of columns, and the transposes that turn those into rows."""
    evaluations: Counter[str]
    """How often each value is made."""
    uses: Counter[str]
    """How often each is read."""


def make_schedule(
    ops: Ops, types: Types, pieces: Iterable[Piece], across: Iterable[str] = (), held: Iterable[str] = ()
) -> Schedule:
    """The values in `across` may be read by columns, and those in `held` must be made whole."""
    uses = Counter(ops[piece.seq].outputs[0] for piece in pieces)
    evaluations: Counter[str] = Counter()
    held, across = set(held), set(across)
    for op in reversed(list(ops.values())):
        name = op.outputs[0]
        if not uses[name]:
            continue
        if not (by_rows(op, types) or (isinstance(op, Transpose) and name in across)):
            held.add(name)
        evaluations[name] = 1 if name in held else uses[name]
        for position, source in enumerate(op.inputs):
            if name in held or uses[source] or (isinstance(op, Gemm) and position == 1):
                held.add(source)
            uses[source] += evaluations[name]
    return Schedule(frozenset(held), frozenset(across - held), evaluations, uses)
