"""Makes pieces and writes them to the unfinished file: in this process, or on a cluster's worker."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from ..backends import backend_spec
from ..backends.lazy import LazyBackend
from ..backends.protocol import Backend
from ..ir.lowering import backend_of
from ..ir.ops import Gemm, Quantize
from ..ir.windowing import Types
from ..models import Model
from ..runtime.files import sync, write_at
from ..runtime.parallel import check_wanted
from ..sources.scan import digest
from ..sources.tensor import Values
from ..statistics import Statistics
from .evaluator import Evaluator
from .operations import Operations
from .pieces import Ops, Piece, PieceTrace, Schedule, make_schedule

PieceMaker = Callable[[Sequence[tuple[Piece, PieceTrace]]], None]
"""Makes some pieces of one output together."""


@dataclass(frozen=True)
class PieceWriter:
    subgraphs: Sequence[Ops]
    """For each op, those that it is connected to."""
    placement: Sequence[str]
    backends: Mapping[str, LazyBackend]
    """By name. An entry `auto` lets a cluster's worker use the best back end that it has."""
    types: Types
    schedule: Schedule
    model: Model
    statistics: Statistics
    files: Sequence[Path]

    def _backend(self, seq: int) -> Backend:
        op = self.subgraphs[seq][seq]
        placed = self.placement[seq]
        best = self.backends.get("auto")
        if best and not isinstance(op, Gemm):  # A GEMM's operands are padded for the back end that it is placed on.
            name = best.opened.name
            placed = "auto" if backend_of(op, self.types, backend_spec(name), name) == name else placed
        return self.backends[placed].opened

    def batch_pieces(self, piece: Piece) -> int:
        """How many such pieces the back end that encodes them works best on at once."""
        ops = self.subgraphs[piece.seq]
        value = self.types[ops[piece.seq].outputs[0]]
        encoders = [seq for seq, op in ops.items() if isinstance(op, Quantize)]
        most = max((self._backend(seq).batch_values for seq in encoders), default=0)
        return max(most // max(len(piece.rows) * value.columns, 1), 1)

    def maker(self, pieces: Sequence[Piece], check: Callable[[], None] = check_wanted) -> PieceMaker:
        """For exactly these pieces, which are of one subgraph."""
        ops = self.subgraphs[pieces[0].seq]
        names = {op.outputs[0] for op in ops.values()}
        schedule = make_schedule(ops, self.types, pieces, names & self.schedule.across, names & self.schedule.held)
        operations = Operations(self.types, self.model, self.statistics, schedule)
        evaluator = Evaluator(ops, self._backend, self.types, schedule, operations)

        def make(batch: Sequence[tuple[Piece, PieceTrace]]) -> None:
            name = ops[batch[0][0].seq].outputs[0]
            made = evaluator.together(name, [(piece.rows, trace) for piece, trace in batch])
            for (piece, trace), values in zip(batch, made, strict=True):
                write(name, piece, values, trace)

        def write(name: str, piece: Piece, values: Values, trace: PieceTrace) -> None:
            planes: Sequence[Values] = [values.reshape(-1).view(np.uint8)]
            format = self.types[name].format
            if len(format.plane_widths) > 1:
                planes = [plane.reshape(-1) for plane in format.planes(planes[0].reshape(len(piece.rows), -1))]
                trace.steps[-1] = trace.steps[-1]._replace(digest=digest(np.concatenate(planes)))
            descriptor = os.open(self.files[piece.file], os.O_WRONLY | os.O_NOFOLLOW)
            try:
                check()  # After opening, as a later run makes new files.
                for plane, span in zip(planes, piece.spans, strict=True):
                    write_at(descriptor, plane.data, span.start)
            finally:
                os.close(descriptor)

        return make

    def on_worker(
        self, marks: dict[Path, str], pieces: Sequence[Piece]
    ) -> tuple[list[PieceTrace], BaseException | None]:
        """The pieces are on the disk when it returns. After a failure, the last trace is of the piece that failed."""
        from distributed import get_worker

        from .worker import check_run_lives

        make = self.maker(pieces, partial(check_run_lives, marks))
        worker = get_worker()
        traces: list[PieceTrace] = []
        try:
            for piece in pieces:
                traces.append(PieceTrace(worker=str(worker.address)))
                make([(piece, traces[-1])])
            for file in {piece.file for piece in pieces}:
                sync(self.files[file])
        except Exception as error:
            return traces, error
        return traces, None
