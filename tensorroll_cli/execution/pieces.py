"""A piece is a window of one output's rows. These are the lists that say what making them all takes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..checkpoint.scan import windows
from ..ir.ops import AnyOp, Gemm
from ..ir.program import Manifest, Output
from ..ir.values import ValueType


@dataclass(frozen=True, eq=False)
class Piece:
    output: Output
    rows: range
    offset: int
    bytes: int


@dataclass(frozen=True)
class Step:
    """One op's share of one piece."""

    seq: int
    seconds: float
    digest: str
    loss: float | None = None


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
            pieces.append(
                Piece(output, rows, output.offset + rows.start * value.row_bytes, len(rows) * value.row_bytes)
            )
    return pieces


@dataclass(frozen=True)
class Schedule:
    held: frozenset[str]
    """Values that are made once, whole, and kept until their last use. The rest are made a window at a time."""
    evaluations: Counter[str]
    uses: Counter[str]


def make_schedule(ops: Sequence[AnyOp], types: Mapping[str, ValueType], pieces: Sequence[Piece]) -> Schedule:
    uses = Counter(ops[piece.output.seq].outputs[0] for piece in pieces)
    evaluations: Counter[str] = Counter()
    held: set[str] = set()
    for op in reversed(ops):
        if not uses[name := op.outputs[0]]:
            continue
        formed = any(types[value].form for value in (name, *op.inputs))
        if formed or not op.by_rows or any(types[source].axis != -1 for source in op.inputs[:1]):
            held.add(name)
        evaluations[name] = 1 if name in held else uses[name]
        for position, source in enumerate(op.inputs):
            if name in held or uses[source] or (isinstance(op, Gemm) and position == 1):
                held.add(source)
            uses[source] += evaluations[name]
    return Schedule(frozenset(held), evaluations, uses)
