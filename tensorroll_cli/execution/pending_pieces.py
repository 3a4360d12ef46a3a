"""Gets every piece of a program into the unfinished file, but for those that an earlier run left there."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from functools import partial
from itertools import groupby
from threading import Lock
from typing import NamedTuple

import xxhash

from ..ir.ops import Emit
from ..planning.footprints import bookkeeping_bytes
from ..runtime.errors import TensorRollError
from ..runtime.jobs import Cluster, Resources
from ..runtime.journal import Section
from ..runtime.memory import Footprint
from ..runtime.observer import stage, warn
from ..runtime.parallel import largest
from .checksums import digest_of
from .footprints import footprint_of
from .piece_writer import PieceMaker, PieceWriter
from .pieces import Piece, PieceTrace
from .run_log import RunLog

_TASK_PIECES, _PREPARED_TASK_PIECES = 4, 32


class _Batch(NamedTuple):
    """Neighbouring pieces of one output, which are made together."""

    subgraph: int
    pieces: list[Piece]

    @property
    def bytes(self) -> int:
        return sum(piece.bytes for piece in self.pieces)


def _in_runs(pieces: list[Piece], length: int) -> list[list[Piece]]:
    return [pieces[first : first + length] for first in range(0, len(pieces), length)]


class PendingPieces:
    """The pieces that are still to be written, grouped by the subgraph of ops that makes them."""

    def __init__(self, writer: PieceWriter, pieces: Sequence[Piece], log: RunLog, resources: Resources) -> None:
        self._writer, self._log, self._resources = writer, log, resources
        by_subgraph = defaultdict(list)
        for piece in pieces:
            by_subgraph[id(writer.subgraphs[piece.seq])].append(piece)
        self._groups = list(by_subgraph.values())
        self._footprints: dict[int, Footprint] = {}
        """By the `seq` of a piece's EMIT."""
        for group in self._groups:
            self._footprints |= dict.fromkeys((piece.seq for piece in group), self._footprint(group))
        self._bookkeeping = bookkeeping_bytes(len(writer.placement) // 2, len(pieces))

    def _footprint(self, pieces: Sequence[Piece]) -> Footprint:
        writer = self._writer
        ops = writer.subgraphs[pieces[0].seq]
        share = max(len(piece.rows) / writer.types[ops[piece.seq].outputs[0]].rows for piece in pieces)
        emit = ops[pieces[0].seq]
        name = emit.tensor if isinstance(emit, Emit) else emit.outputs[0]
        return footprint_of(ops, writer.types, writer.schedule, writer.statistics, share, f"writing {name}")

    def check_memory(self) -> None:
        footprint = largest(list(self._footprints.values()))
        if workers := self._resources.cluster:
            workers.require(footprint)
        self._resources.memory.require(Footprint(0) if workers else footprint, self._bookkeeping)

    def resume(self, section: Section) -> None:
        """A piece is trusted only if the file still holds the bytes that the journal describes."""
        claimed = [piece for piece in self.left if piece.key in section.done]
        traces = {piece: PieceTrace.of(section.done[piece.key]) for piece in claimed}
        intact = self._intact(traces)
        if len(intact) < len(claimed):
            spoilt = len(claimed) - len(intact)
            warn(f"{self._writer.files[0]}: {spoilt} pieces are not as they were left, and are redone")
        self._log.traces |= {piece: traces[piece] for piece in intact}
        self._log.resumed = len(intact)
        remaining = [[piece for piece in group if piece not in intact] for group in self._groups]
        self._groups = [group for group in remaining if group]

    def _intact(self, traces: dict[Piece, PieceTrace]) -> set[Piece]:
        def is_intact(piece: Piece) -> bool:
            digest = digest_of(self._writer.files[piece.file], *piece.spans, kind=xxhash.xxh3_128)
            return digest == traces[piece].steps[-1].digest

        verdicts = self._resources.run_here("Rechecking", is_intact, list(traces), lambda piece: piece.bytes)
        return {piece for piece, intact in zip(traces, verdicts, strict=True) if intact}

    @property
    def left(self) -> list[Piece]:
        return [piece for group in self._groups for piece in group]

    def write_all(self, label: str, section: Section, written: Callable[[Piece], None] = lambda piece: None) -> None:
        """`written` is called with each piece once that can be read back."""
        if workers := self._resources.cluster:
            self._write_on_cluster(workers, label, section)
            for piece in self.left:
                written(piece)
        else:
            self._write_here(label, section, written)

    def _write_here(self, label: str, section: Section, written: Callable[[Piece], None]) -> None:
        makers: dict[int, tuple[PieceMaker, int]] = {}
        lock = Lock()

        def maker_for(batch: _Batch) -> PieceMaker:
            """A subgraph's batches share one, which is dropped with all that it holds after the last of them."""
            with lock:
                group = self._groups[batch.subgraph]
                if batch.subgraph not in makers:
                    makers[batch.subgraph] = self._writer.maker(group), len(group)
                maker, pieces_left = makers.pop(batch.subgraph)
                if pieces_left > len(batch.pieces):
                    makers[batch.subgraph] = maker, pieces_left - len(batch.pieces)
                return maker

        def write(batch: _Batch) -> None:
            traced = [(piece, self._log.traces[piece]) for piece in batch.pieces]
            maker = maker_for(batch)
            try:
                maker(traced)
            except BaseException as error:
                self._log_failure(batch.pieces, error)
                raise
            for piece, trace in traced:
                section.add(piece.key, trace.as_json())
                written(piece)

        def footprint(batch: _Batch) -> Footprint:
            of_a_piece = self._footprints[batch.pieces[0].seq]
            return of_a_piece._replace(per_job=of_a_piece.per_job * len(batch.pieces))

        room = self._resources.memory.room(largest(list(self._footprints.values())), 1, self._bookkeeping)
        batches = [
            _Batch(subgraph, pieces)
            for subgraph, group in enumerate(self._groups)
            for pieces in self._batches(group, room)
        ]
        self._resources.run_here(label, write, batches, lambda batch: batch.bytes, footprint, self._bookkeeping)

    def _log_failure(self, pieces: list[Piece], error: BaseException) -> None:
        """Each op goes through the pieces in turn, so the one at fault is the last of those that got furthest."""

        def op_reached(piece: Piece) -> int:
            running = self._log.traces[piece].running
            return -1 if running is None else running

        blamed = None if isinstance(error, CancelledError) else max(reversed(pieces), key=op_reached)
        for piece in pieces:
            self._log.stop(piece, error if piece == blamed else None)

    def _batches(self, group: list[Piece], room: int) -> Iterator[list[Piece]]:
        """For cpu a batch is one piece. For a GPU it is a whole matrix, as far as memory allows."""
        for seq, of_one_output in groupby(group, key=lambda piece: piece.seq):
            pieces = list(of_one_output)
            footprint = self._footprints[seq]
            fitting = (room - footprint.shared) // max(2 * footprint.per_job, 1)
            wanted = self._writer.batch_pieces(pieces[0]) if len(pieces) > 1 else 1
            yield from _in_runs(pieces, max(min(wanted, fitting), 1))

    def _write_on_cluster(self, workers: Cluster, label: str, section: Section) -> None:
        """A task repeats its subgraph's preparation, so where there is one it takes more pieces."""
        tasks = []
        for group in self._groups:
            is_prepared = self._footprints[group[0].seq].shared > 0
            tasks += _in_runs(group, _PREPARED_TASK_PIECES if is_prepared else _TASK_PIECES)
        footprints = [self._footprints[task[0].seq] for task in tasks]
        with stage(label, sum(piece.bytes for task in tasks for piece in task)) as advance:
            work = partial(self._writer.on_worker, workers.marks)
            for index, ((traces, error),) in workers.run(work, [[task] for task in tasks], footprints):
                self._log.traces |= zip(tasks[index], traces, strict=False)
                if error:
                    self._log.stop(tasks[index][len(traces) - 1], error)
                    raise error
                for piece, trace in zip(tasks[index], traces, strict=True):
                    section.add(piece.key, trace.as_json())
                    advance(piece.bytes)
        written = {piece: self._log.traces[piece] for task in tasks for piece in task}
        if lost := len(written) - len(self._intact(written)):
            raise TensorRollError(
                f"{self._writer.files[0]}: {lost} pieces do not read back as the workers wrote them; the file system "
                "must let several hosts write parts of one file. Run again to redo them"
            )
